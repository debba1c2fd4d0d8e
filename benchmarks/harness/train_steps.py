"""A training step through `trim` in three ways: eager, compiled, and captured as a CUDA graph."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._triton import has_triton

from benchmarks.harness.workload import Workload
from gpusample import trim

_WARM_UPS = 3
_INPUTS = ("n_id", "pad_node_mask", "edge_index", "y")  # `x` is read in place, by the first two


class Eager:
    """A training step through `trim`. Calling it on a batch updates the model.

    The call returns the loss, in a tensor that the next call may reuse.
    """

    name, pad = "eager", False

    def __init__(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._forward: Callable[[Any], Tensor] = trim(network)
        self._weights, self._optimizer = list(network.parameters()), optimizer

    @classmethod
    def loader(cls, workload: Workload, device: torch.device) -> Any:
        return workload.loader(device, pad=cls.pad, seed=0, defer="x")

    def __call__(self, batch: Any) -> Tensor:
        loss, *gradients = self._loss_and_gradients(batch)
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def _loss_and_gradients(self, batch: Any) -> list[Tensor]:
        scores = self._forward(batch)
        loss = functional.cross_entropy(scores, batch.y[: len(scores)])
        return [loss.detach(), *torch.autograd.grad(loss, self._weights)]


class Compiled(Eager):
    """A step whose operators torch.compile fuses, and whose passes it replays as CUDA graphs."""

    name, pad = "torch.compile", True

    def __init__(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(network, optimizer)
        self._forward = torch.compile(
            self._forward, mode="reduce-overhead", fullgraph=True, dynamic=False
        )


class Captured(Eager):
    """A step whose two passes are one CUDA graph for each shape. The optimizer stays outside."""

    name, pad = "captured", True

    def __init__(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(network, optimizer)
        self._graphs: dict[tuple[int, ...], tuple[Any, list[Tensor], Callable[[], None]]] = {}

    def _loss_and_gradients(self, batch: Any) -> list[Tensor]:
        shape = (*batch.num_sampled_nodes, *batch.num_sampled_edges)
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(batch)
        static, outputs, replay = self._graphs[shape]
        for key in _INPUTS:
            static[key].data.copy_(batch[key])  # through `data`, so that it counts as no edit
        replay()
        return outputs

    def _capture(self, static: Any) -> tuple[Any, list[Tensor], Callable[[], None]]:
        """Record the step on a batch, whose tensors become the graph's inputs."""
        outputs: list[Tensor] = []

        def work() -> None:
            outputs[:] = Eager._loss_and_gradients(self, static)

        side_stream, current = torch.cuda.Stream(), torch.cuda.current_stream()
        side_stream.wait_stream(current)
        with torch.cuda.stream(side_stream):
            for _ in range(_WARM_UPS):
                work()
        current.wait_stream(side_stream)
        gc.collect()  # a finalizer that waits for the GPU would break the capture
        return static, outputs, captured(work, side_stream)


def available_steps(missing: dict[str, str]) -> list[type[Eager]]:
    """Return the kinds of step that this machine can run. Note in `missing` what others need."""
    if can_compile():
        return [Eager, Captured, Compiled]
    missing[Compiled.name] = "It needs the package triton, and a GPU that Triton supports."
    return [Eager, Captured]


def captured(work: Callable[[], None], stream: torch.cuda.Stream) -> Callable[[], None]:
    """Record the launches of `work` as a CUDA graph, and return a function that replays them."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def can_compile() -> bool:
    """Return whether torch.compile can make kernels for this GPU."""
    return has_triton()


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
