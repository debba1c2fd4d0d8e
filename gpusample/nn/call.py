"""One call of a model on a batch."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch_geometric.data import Data, HeteroData

from gpusample.adapter import pyg_private
from gpusample.features.deferred import Deferred
from gpusample.nn.foreign import stopping_at_foreign_code
from gpusample.nn.layout import Layout, Owner
from gpusample.nn.modules import intercepting, walk
from gpusample.nn.origins import Origins, Other
from gpusample.nn.recording import Handle
from gpusample.nn.report import Note
from gpusample.nn.rules import is_dense
from gpusample.nn.switches import Undo, switched
from gpusample.nn.trimming import Trimming
from gpusample.nn.values import Given, Unread, Value, evaluate, leading, mapped

_KEPT = "the model or a hook keeps a tensor that it feeds"


class Call(NamedTuple):
    """A model with its arguments, among which may be the batch and its deferred fields."""

    model: nn.Module
    layout: Layout
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Wanted:
    """The place of some leading rows in the output."""

    def __init__(self, value: Value, rows: int) -> None:
        self.value, self.rows = value, rows


def run_trimmed(call: Call, exact: bool) -> tuple[Any, list[Note], bool]:
    """The output, what each layer computed, and whether a tensor has outlived the call."""
    modules = walk(call.model)
    origins = Origins(call.layout, modules)
    recording = Trimming(call.model, call.layout, origins, exact)
    wanted: list[tuple[Value, int]] = []

    def place(tensor: Tensor, types: list[Owner] | None) -> Tensor:
        if not isinstance(tensor, Handle):
            if not tensor.dim():
                return tensor
            rows = origins.rows_to_keep(origins.of(tensor), tensor.size(0), types)
            return tensor if rows == tensor.size(0) else tensor[:rows]
        value = tensor.stands_for
        origin = value.origin or origins.of(value.tensor)
        wanted.append((value, origins.rows_to_keep(origin, value.rows, types)))
        return _Wanted(*wanted[-1])  # type: ignore[return-value]

    try:
        with intercepting(filter(recording.intercepts, modules), recording.call):
            out = call.layout.cut(_run_model(call, recording), place)
    except Exception:
        with contextlib.suppress(Exception):  # the model's own error is the one to show
            _settle_assigned(recording, modules, call)
        raise
    if kept := recording.held():
        recording.force(kept, lambda: _KEPT)
        _settle_assigned(recording, modules, call)
    evaluate(wanted, last=True)
    return _filled(out), recording.notes, bool(kept) and not recording.stopped


def _filled(item: Any) -> Any:
    if isinstance(item, _Wanted):
        return leading(item.value, item.rows)
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)(*map(_filled, item))
    if isinstance(item, list | tuple):
        return type(item)([_filled(part) for part in item])
    return {key: _filled(part) for key, part in item.items()} if type(item) is dict else item


def _run_model(call: Call, recording: Trimming) -> Any:
    handles: dict[int, object] = {}
    batches: list[Callable[[], None]] = []

    def stand_in(item: Any) -> object:
        if id(item) not in handles:
            if isinstance(item, Data | HeteroData):
                handles[id(item)] = _with_handles(item, stand_in, batches)
            else:
                handles[id(item)] = _handle(item, recording)
        return handles[id(item)]

    try:
        kinds = Tensor, Deferred, Data, HeteroData
        args, kwargs = mapped((call.args, call.kwargs), kinds, stand_in)
        # A compiled part of the model would try to compile the recording.
        eager = switched(_set_stance, [] if call.layout.fixed else ["force_eager"])
        with eager, stopping_at_foreign_code(recording), recording:
            if _is_transformed():
                recording.stop("it is called under torch.func or forward-mode differentiation")
            return call.model(*args, **kwargs)
    finally:
        for write_back in batches:
            write_back()
        handles.clear()  # a function that calls itself is in a cycle, which would keep them
        batches.clear()


def _is_transformed() -> bool:
    """Whether derivatives are taken in a way that the aggregations do not implement."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _set_stance(stance: str) -> Undo:
    setting = torch.compiler.set_stance(stance)  # which takes effect at once
    return lambda: setting.__exit__(None, None, None)


def _handle(item: Tensor | Deferred, recording: Trimming) -> object:
    origins = recording.origins
    if isinstance(item, Deferred):
        if item.rows is None and item.table is not None:
            item.check()
            value = Unread(item)
            value.origin = origins.of(item)
            return recording.handle(value)
        origins.note(item.read(), origins.of(item))
        item = item.read()
    if not (isinstance(item, Tensor) and is_dense(item) and item.dim()):
        return item
    if item.dim() == 2 and item.size(0) == 2 and not item.is_floating_point():
        origins.note(item, origins.of(item) or Other.ENDS)
        return item
    return recording.handle(Given(item))


def _with_handles(
    batch: Any, stand_in: Callable[[Any], object], write_backs: list[Callable[[], None]]
) -> Any:
    """A copy of a batch, whose fields are handles. What the model assigns reaches the batch."""
    other = copy.copy(batch)
    before = {}
    for owner, fields in pyg_private.raw_stores(other).items():
        for key, item in fields.items():
            if isinstance(item, Tensor) or (isinstance(item, Deferred) and item.table is not None):
                fields[key] = stand_in(item)
        before[owner] = dict(fields)

    def write_back() -> None:
        stores = pyg_private.raw_stores(batch)
        for owner, fields in pyg_private.raw_stores(other).items():
            old = before.get(owner, {})
            for key in [key for key in fields if fields[key] is not old.get(key)]:
                (batch if owner is None else batch[owner])[key] = fields[key]
            for key in old.keys() - fields.keys():
                del stores[owner][key]

    write_backs.append(write_back)
    return other


def _settle_assigned(recording: Trimming, modules: list[nn.Module], call: Call) -> None:
    """Puts tensors in the place of the handles that the model has left in itself or the batch."""
    batches = [item for item in (*call.args, *call.kwargs.values()) if hasattr(item, "stores")]
    places = [own for module in modules for own in (vars(module), module._buffers)]
    places += [fields for batch in batches for fields in pyg_private.raw_stores(batch).values()]
    for place in places:
        for name, item in place.items():
            if isinstance(item, Handle):
                place[name] = recording.computed(item, lambda: _KEPT)
