"""One call of a model on a batch, from its arguments to the seeds' rows of its output."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch_geometric.data import Data, HeteroData

from gpusample.nn.operators.buffers import Buffers
from gpusample.nn.tracing.entrances import tracing
from gpusample.nn.tracing.handles import Aliases, Handle
from gpusample.nn.tracing.modules import Undo, intercepting, switched, walk
from gpusample.nn.tracing.nodes import Field, Node
from gpusample.nn.tracing.rows import Rows
from gpusample.nn.tracing.tensors import like_sequence, map_nested, once
from gpusample.nn.trim.layout import BatchLayout
from gpusample.nn.trim.report import Report
from gpusample.nn.trim.tracer import TrimTracer
from gpusample.pyg.graph import TypeName
from gpusample.pyg.private import raw_stores
from gpusample.storage.other_stores import Deferred

_KEPT = "the model or a hook keeps a tensor that it feeds"


class ModelCall(NamedTuple):
    """A model or one of its methods, with arguments that may hold the batch or deferred fields."""

    model: nn.Module
    function: Callable[..., Any]
    layout: BatchLayout
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Outcome(NamedTuple):
    """What a trimmed call gives."""

    output: Any
    report: Report
    kept_a_tensor: bool  # one has outlived the call
    inexact_share: float | None  # of the work, if a survey has found that `exact` matters


class _Wanted:
    """The place of some leading rows in the output."""

    def __init__(self, node: Node, count: int) -> None:
        self.node, self.count = node, count
        self.rows = Rows.between(0, node.rows if node.axis else count)

    def read(self) -> Tensor:
        tensor = self.node.read(self.rows)
        return tensor if tensor.size(0) == self.count else tensor[: self.count]


def run_trimmed(call: ModelCall, exact: bool, buffers: Buffers | None, surveys: bool) -> Outcome:
    """Trace a call of a model, and compute the seeds' rows of its output.

    With `surveys`, also estimate the share of the work that `exact=False` would do.
    """
    modules = walk(call.model)
    tracer = TrimTracer(modules, call.layout, exact, buffers, surveys)
    origins = tracer.origins
    wanted: list[_Wanted] = []

    def place(tensor: Tensor, types: list[TypeName] | None) -> Any:
        item = tracer.opened(tensor, [])
        if isinstance(item, Node):
            origin = origins.of_node(item) or origins.of(item.tensor)
            wanted.append(_Wanted(item, origins.rows_to_keep(origin, item.shape[0], types)))
            return wanted[-1]
        if not item.dim():
            return item
        count = origins.rows_to_keep(origins.of(item), item.size(0), types)
        return item if count == item.size(0) else item[:count]

    try:
        with intercepting(tracer.intercepted(), tracer.call):
            out = call.layout.cut(_run_model(call, tracer), place)
    except Exception:
        with contextlib.suppress(Exception):  # the model's own error is the one to show
            _replace_kept_handles(tracer, modules, call)
        raise
    if kept := tracer.held():
        tracer.share(kept, lambda: _KEPT)
        _replace_kept_handles(tracer, modules, call)
    share = tracer.finish([(own.node, own.rows) for own in wanted])
    return Outcome(_filled(out), tracer.report, bool(kept) and not tracer.stopped, share)


def _filled(item: Any) -> Any:
    if isinstance(item, _Wanted):
        return item.read()
    if isinstance(item, list | tuple):
        return like_sequence(item, [_filled(part) for part in item])
    return {key: _filled(part) for key, part in item.items()} if type(item) is dict else item


def _run_model(call: ModelCall, tracer: TrimTracer) -> Any:
    handles: dict[int, Tensor] = {}
    batches: dict[int, tuple[Any, Callable[[], None]]] = {}

    def handle(deferred: Deferred) -> Tensor:
        if id(deferred) not in handles:
            handles[id(deferred)] = _handle(deferred, tracer)
        return handles[id(deferred)]

    def stand_in(item: Any) -> object:
        if isinstance(item, Deferred):
            return handle(item)
        if id(item) not in batches:
            batches[id(item)] = _with_handles(item, handle)
        return batches[id(item)][0]

    try:
        args, kwargs = map_nested((call.args, call.kwargs), (Deferred, Data, HeteroData), stand_in)
        # A compiled part of the model would try to compile the tracer.
        with switched(_set_stance, [] if call.layout.fixed else ["force_eager"]), tracing(tracer):
            if _is_transformed():
                tracer.stop("it is called under torch.func or forward-mode differentiation")
            return call.function(*args, **kwargs)
    finally:
        for _, write_back in batches.values():
            write_back()


def _is_transformed() -> bool:
    """Return whether derivatives are taken in a way that the aggregations do not implement."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _set_stance(stance: str) -> Undo:
    setting = torch.compiler.set_stance(stance)  # which takes effect at once
    return lambda: setting.__exit__(None, None, None)


def _handle(deferred: Deferred, tracer: TrimTracer) -> Tensor:
    """Return a deferred field, of which only the rows that are needed will be gathered."""
    origin, table, index = tracer.origins.of(deferred), deferred.table, deferred.index
    if deferred.rows is not None or table is None:
        tracer.origins.note(deferred.read(), origin)
        return deferred.read()
    deferred.check()

    def read(rows: Rows) -> Tensor:
        if rows.count == index.size(0):
            return deferred.read()
        return Deferred(
            table, rows.take(index), map_nested(deferred.real, Tensor, rows.take)
        ).read()

    @once
    def in_place() -> tuple[Tensor, Tensor]:
        return table, index if deferred.real is None else index.masked_fill(~deferred.real, -1)

    node = Field(tracer.site(), table[:0], index.size(0), read, [table, index])
    node.origin, node.in_place = origin, in_place
    return tracer.handle(node, Aliases(is_private=False))  # the batch has to see a write


def _with_handles(
    batch: Any, handle: Callable[[Deferred], Tensor]
) -> tuple[Any, Callable[[], None]]:
    """Return a copy of a batch with handles for deferred fields, and what writes edits back."""
    other = copy.copy(batch)
    before = {}
    for owner, fields in raw_stores(other).items():
        for key, item in fields.items():
            if isinstance(item, Deferred) and item.table is not None:
                fields[key] = handle(item)
        before[owner] = dict(fields)

    def write_back() -> None:
        stores = raw_stores(batch)
        for owner, fields in raw_stores(other).items():
            old = before.get(owner, {})
            for key in [key for key in fields if fields[key] is not old.get(key)]:
                (batch if owner is None else batch[owner])[key] = fields[key]
            for key in old.keys() - fields.keys():
                del stores[owner][key]

    return other, write_back


def _replace_kept_handles(tracer: TrimTracer, modules: list[nn.Module], call: ModelCall) -> None:
    """Put tensors in the place of the handles that the model has left in itself or the batch."""
    batches = [item for item in (*call.args, *call.kwargs.values()) if hasattr(item, "stores")]
    places = [own for module in modules for own in (vars(module), module._buffers)]
    places += [fields for batch in batches for fields in raw_stores(batch).values()]
    for place in places:
        for name, item in place.items():
            if isinstance(item, Handle):
                place[name] = tracer.computed(item, lambda: _KEPT)
