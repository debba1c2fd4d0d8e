"""The tracer of a forward pass on the whole graph, whose nodes are computed in blocks."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from gpusample.core.graph import CPU
from gpusample.core.reporting import format_bytes, progress_bar
from gpusample.nn.inference.evaluator import Evaluator
from gpusample.nn.inference.memory import Memory
from gpusample.nn.tracing import layers
from gpusample.nn.tracing.calls import ESCAPES, Args, Function, Kwargs, operation
from gpusample.nn.tracing.modules import shallow_copy
from gpusample.nn.tracing.nodes import Node, Untraceable, ancestry
from gpusample.nn.tracing.tensors import find_nested, is_dense, map_nested, memory_of
from gpusample.nn.tracing.tracer import Tracer, Why

_COPIES = 4  # of its arguments, that a call without a rule is taken to need


class GraphTracer(Tracer):
    """One call of a model on the whole graph. A call without a rule runs whole if that fits."""

    defers_mixing, splits_hubs = False, True

    def __init__(self, counts: Iterable[int], memory: Memory, progress: bool | None) -> None:
        super().__init__(counts, tuple)
        self.memory, self.device, self._progress = memory, memory.device, progress
        self.protected: set[int] = set()  # the memory of the user's edge lists

    def call(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Stand in for a layer's `forward`. One that caches its first graph gets no cache."""
        if self.is_paused:
            return type(layer).forward(layer, *args, **kwargs)
        if vars(layer).get("cached"):
            caches = {name: None for name in vars(layer) if name.startswith("_cached")}
            layer = shallow_copy(layer, cached=False, **caches)
        return layers.call_layer(self, layer, args, kwargs)

    def why(self, function: Function) -> str:
        return f"{operation(function).name} needs all rows at once"

    def compute(self, nodes: Sequence[Node], why: Why) -> None:
        size = sum(math.prod(node.shape) * node.sample.itemsize for node in nodes)
        if not (self.memory.fits_device(_COPIES * size) or self.memory.fits_host(_COPIES * size)):
            raise Untraceable(f"{why()}, which take {format_bytes(size)} and do not fit in memory")
        self.store([*nodes], False if self._progress is False else None, _COPIES)

    def store(self, nodes: list[Node], progress: bool | None, copies: int = 1) -> None:
        """Compute some nodes whole, with a bar for their share of the plain model's work."""
        total, done = sum(node.plain_work for node in ancestry(nodes)) or 1, 0.0

        def advance(work: float) -> None:
            nonlocal done
            before, done = done, min(done + work, total)
            bar.update(int(done) - int(before))

        evaluator = Evaluator([*nodes, *(own.node for own in self.held())], self.memory, advance)
        with progress_bar(progress, "Inference", total, "") as bar:
            for node in sorted(nodes, key=lambda own: own.number):
                if copies > 1 and node.is_view and node.inputs[0].whole:
                    evaluator.view(node)
                else:
                    evaluator.store(node, copies)
            advance(total)

    def run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        own = operation(function)
        tensors = [t for t in find_nested((args, kwargs), Tensor) if is_dense(t)]
        if own.writes and own.name not in ESCAPES and memory_of(tensors[:1]) & self.protected:
            raise Untraceable("the model edits the graph's edges in place; have it edit a clone()")
        if self.memory.device == CPU:
            return function(*args, **kwargs)
        if len({tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}) > 1:
            place = tensors[0].device if own.writes else CPU  # some did not fit the device
            args, kwargs = map_nested((args, kwargs), Tensor, lambda tensor: tensor.to(place))
        result = function(*args, **kwargs)
        is_new = not own.writes and own.name not in ("cpu", "to")
        return result.to(self.memory.device) if is_new and self._is_summary(result) else result

    def _is_summary(self, result: Any) -> bool:
        """Return whether a result is small and has no rows, so that blocks may use all of it."""
        if not (is_dense(result) and result.dim() and result.is_floating_point()):
            return False
        is_small = result.numel() * result.itemsize < self.memory.work // 16
        return is_small and result._base is None and not any(map(self.is_count, result.shape))
