"""A training step through `trim` on padded batches, captured as a CUDA graph and replayed."""

import copy
import dataclasses
import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GraphSAGE

from benchmarks import contenders, graphs, model, on_gpu
from benchmarks.options import Options
from benchmarks.report import Report, Section
from benchmarks.timing import epochs
from benchmarks.workload import Workload
from gpusample import trim

_STEPS, _WARM_UPS, _RATE = 24, 3, 0.1
_TOLERANCE = 1e-3  # relative. Atomic sums round differently in each run.
_INPUTS = ("n_id", "pad_node_mask", "edge_index", "y")  # `x` is read in place, by the first two


class _Eager:
    """Calling it takes a step on a batch, and returns the loss.

    It has no dropout and is plain SGD, since Adam would enlarge the differences in rounding.
    """

    def __init__(self, network: GraphSAGE) -> None:
        self._network = trim(copy.deepcopy(network))

    def __call__(self, batch: Any) -> Tensor:
        weights = list(self._network.parameters())
        scores = self._network(batch)
        loss = functional.cross_entropy(scores, batch.y[: len(scores)])
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.sub_(gradient, alpha=_RATE)
        return loss.detach()


class _Replayed(_Eager):
    """The same from a graph for each shape. The loss lasts until the next call."""

    def __init__(self, network: GraphSAGE) -> None:
        super().__init__(network)
        self.graphs: dict[tuple[int, ...], tuple[Any, Tensor, Callable[[], None]]] = {}

    def __call__(self, batch: Any) -> Tensor:
        shape = (*batch.num_sampled_nodes, *batch.num_sampled_edges)
        if shape not in self.graphs:
            self.graphs[shape] = self._capture(batch)  # whose tensors are its inputs
        static, loss, replay = self.graphs[shape]
        for key in _INPUTS:
            static[key].data.copy_(batch[key])  # `data`, as it is no edit
        replay()
        return loss

    def _capture(self, static: Any) -> tuple[Any, Tensor, Callable[[], None]]:
        loss, saved = (
            torch.zeros((), device=static.y.device),
            copy.deepcopy(self._network.state_dict()),
        )

        def work() -> None:
            loss.copy_(_Eager.__call__(self, static))

        side, current = torch.cuda.Stream(), torch.cuda.current_stream()
        side.wait_stream(current)
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                work()
        current.wait_stream(side)
        self._network.load_state_dict(saved)  # in place, which undoes the warm-up
        gc.collect()  # a finalizer that waits for the GPU would break the capture
        return static, loss, on_gpu.captured(work, side)


def run(options: Options, report: Report) -> None:
    """A training step as a CUDA graph, timed; fails unless replay gives the eager losses."""
    with report.section("losses", "Losses from replay, against eager ones") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.products_folder(options))
        report.describe(workload)
        data, loader = workload.data, workload.loader(options.device, pad=True, seed=0, defer="x")
        sizes = data.num_features, model.WIDTH["cuda"], len(workload.fanouts), int(data.y.max()) + 1
        network = GraphSAGE(*sizes).to(options.device)
        eager, replayed = _Eager(network), _Replayed(network)
        _compare(section, loader, eager, replayed, options.scaled(_STEPS, 3))
    if not section.error:
        title = f"Training a {model.title(workload, options.device)} through trim, per batch"
        with report.section("training", title) as section:
            _time(section, loader, {"eager": eager, "CUDA graph": replayed}, workload, options)


def _compare(section: Section, loader: Any, eager: _Eager, replayed: _Replayed, steps: int) -> None:
    """The capture comes in mid-epoch, while the loader has batches in flight."""
    batches = itertools.islice(epochs(loader), steps)
    pairs = [torch.stack([replayed(batch), eager(batch)]) for batch in batches]
    found, wanted = torch.stack(pairs).cpu().t()
    errors = (found - wanted).abs() / wanted
    if not (errors <= _TOLERANCE).all():
        raise RuntimeError(f"replay gives the losses {found.tolist()}, not {wanted.tolist()}")
    detail = f"over {steps} steps, with losses from {wanted[0]:.4f} to {wanted[-1]:.4f}"
    section.add("largest difference", [100 * float(errors.max())], "%", detail)
    section.notes.append(f"Graphs captured, one for each shape: {len(replayed.graphs)}.")


def _time(
    section: Section, loader: Any, steps: dict[str, _Eager], workload: Workload, options: Options
) -> None:
    padded = dataclasses.replace(contenders.ours(loader), as_data=None)  # the check takes none
    field = [dataclasses.replace(padded, name=name, step=step) for name, step in steps.items()]
    contenders.compete(section, field, workload, options)
    section.baseline = field[0].name
    section.notes.append("Both include the loader, and replay includes copying its inputs.")
