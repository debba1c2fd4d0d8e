"""`trim`, the module that it returns, and one call of that on a batch."""

import contextlib
import copy
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data, HeteroData

from gpusample.nn.tracing.modules import Undo, intercepting, switched, walk
from gpusample.nn.tracing.nodes import (
    Constant,
    DeferredInput,
    Node,
    Untraceable,
    evaluate,
    found,
    leading,
    mapped,
)
from gpusample.nn.tracing.rules import is_dense
from gpusample.nn.tracing.tracer import Proxy, stopping_at_foreign_code
from gpusample.nn.trim import compiled
from gpusample.nn.trim.compiled import StateWatch
from gpusample.nn.trim.layout import BatchLayout, Owner, default_arguments
from gpusample.nn.trim.origins import Note, Origins, OtherRows, line_of, names_in, table
from gpusample.nn.trim.tracer import TrimTracer
from gpusample.pyg.private import raw_stores
from gpusample.pyg.values import describe_value
from gpusample.storage.other_stores import Deferred

_KEPT = "the model or a hook keeps a tensor that it feeds"
_BATCHES = (Data, HeteroData)


class Call(NamedTuple):
    """A model with its arguments, among which may be the batch and its deferred fields."""

    model: nn.Module
    layout: BatchLayout
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Wanted:
    """The place of some leading rows in the output."""

    def __init__(self, value: Node, rows: int) -> None:
        self.value, self.rows = value, rows


def run_trimmed(call: Call, exact: bool) -> tuple[Any, list[Note], bool]:
    """The output, what each layer computed, and whether a tensor has outlived the call."""
    modules = walk(call.model)
    origins = Origins(call.layout, modules)
    recording = TrimTracer(call.model, call.layout, origins, exact)
    wanted: list[tuple[Node, int]] = []

    def place(tensor: Tensor, types: list[Owner] | None) -> Tensor:
        if not isinstance(tensor, Proxy):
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


def _run_model(call: Call, recording: TrimTracer) -> Any:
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


def _handle(item: Tensor | Deferred, recording: TrimTracer) -> object:
    origins = recording.origins
    if isinstance(item, Deferred):
        if item.rows is None and item.table is not None:
            item.check()
            value = DeferredInput(item)
            value.origin = origins.of(item)
            return recording.handle(value)
        origins.note(item.read(), origins.of(item))
        item = item.read()
    if not (isinstance(item, Tensor) and is_dense(item) and item.dim()):
        return item
    if item.dim() == 2 and item.size(0) == 2 and not item.is_floating_point():
        origins.note(item, origins.of(item) or OtherRows.ENDS)
        return item
    return recording.handle(Constant(item))


def _with_handles(
    batch: Any, stand_in: Callable[[Any], object], write_backs: list[Callable[[], None]]
) -> Any:
    """A copy of a batch, whose fields are handles. What the model assigns reaches the batch."""
    other = copy.copy(batch)
    before = {}
    for owner, fields in raw_stores(other).items():
        for key, item in fields.items():
            if isinstance(item, Tensor) or (isinstance(item, Deferred) and item.table is not None):
                fields[key] = stand_in(item)
        before[owner] = dict(fields)

    def write_back() -> None:
        stores = raw_stores(batch)
        for owner, fields in raw_stores(other).items():
            old = before.get(owner, {})
            for key in [key for key in fields if fields[key] is not old.get(key)]:
                (batch if owner is None else batch[owner])[key] = fields[key]
            for key in old.keys() - fields.keys():
                del stores[owner][key]

    write_backs.append(write_back)
    return other


def _settle_assigned(recording: TrimTracer, modules: list[nn.Module], call: Call) -> None:
    """Puts tensors in the place of the handles that the model has left in itself or the batch."""
    batches = [item for item in (*call.args, *call.kwargs.values()) if hasattr(item, "stores")]
    places = [own for module in modules for own in (vars(module), module._buffers)]
    places += [fields for batch in batches for fields in raw_stores(batch).values()]
    for place in places:
        for name, item in place.items():
            if isinstance(item, Proxy):
                place[name] = recording.computed(item, lambda: _KEPT)


def trim(model: nn.Module, exact: bool = True) -> "Trimmed":
    """A module that gives the model's output on a batch's seeds, and computes no other rows.

        fast = trim(model)
        out = fast(batch)  # model(batch.x, batch.edge_index)[: batch.batch_size]

    It has the model's own parameters, buffers and mode. Outputs and gradients equal the model's to
    rounding: whatever is not known to work row by row gets all rows. `fast.describe()` shows what
    each layer computed.

    Args:
        model: Any module. Wrap the result, and not the model, in `torch.compile` or DDP.
        exact: False lets batch norm and the like take their statistics from the rows that are
            kept, which is faster and gives other results.
    """
    if isinstance(model, DistributedDataParallel | Trimmed) or hasattr(model, "_orig_mod"):
        raise TypeError(
            f"trim takes the model itself, not a {type(model).__name__} around it: write "
            "DistributedDataParallel(trim(model)) or torch.compile(trim(model))"
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"trim takes a torch.nn.Module, not {describe_value(model)}")
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, not {describe_value(exact)}")
    return Trimmed(model, exact)


class Trimmed(nn.Module):
    """A model that is called with a batch. Its `state_dict` has the model's own keys."""

    _model: nn.Module
    kept_a_tensor = False  # in the last call
    last_form: compiled.Form  # of its output, while it is being compiled
    batch_class: type  # of its batch, likewise

    def __init__(self, model: nn.Module, exact: bool) -> None:
        vars(self)["_model"], mode = model, model.training
        super().__init__()
        model.training = mode
        shared = "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"
        vars(self).update({name: vars(model)[name] for name in shared})
        self._exact, self._key = exact, uuid.uuid4().hex
        self._notes: list[Note] | None = None
        self.watches: list[StateWatch] = []  # the state that each compiled step was made for
        compiled.register(self._key, self)

    def forward(self, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The model's output on the seeds. Any other arguments are the model's.

        With none, or only keywords, its parameters get the batch's fields of their names.
        """
        if not isinstance(batch, _BATCHES):
            raise TypeError(
                "a trimmed model takes the batch first, as in fast(batch) or "
                f"fast(batch, batch.x, batch.edge_index), not {describe_value(batch)}"
            )
        if torch.compiler.is_dynamo_compiling():
            return compiled.forward(self._key, self._model, batch, args, kwargs)
        stores = raw_stores(batch)
        held = (value for fields in stores.values() for value in fields.values())
        # Every field is asked, since `n_id` may be on the host.
        on_gpu = any(isinstance(value, Tensor) and value.is_cuda for value in held)
        fixed = on_gpu and torch.cuda.is_current_stream_capturing()
        for deferred in found(stores, Deferred) if fixed else ():
            deferred.forget()  # what a warm-up has gathered would stay the same in every replay
        return _tied(self.run(batch, args, kwargs, fixed), self)

    @torch.compiler.disable
    def run(self, batch: Any, args: tuple[Any, ...], kwargs: dict[str, Any], fixed: bool) -> Any:
        """One call. With `fixed`, it is being compiled or captured, and the host cannot wait."""
        model, stores = self._model, raw_stores(batch)
        layout = BatchLayout(stores, fixed)
        if not args:
            args, kwargs = default_arguments(model, stores, batch, kwargs)
        call = Call(model, layout, args, kwargs)
        try:
            out, self._notes, self.kept_a_tensor = run_trimmed(call, self._exact)
        except Untraceable as error:
            raise RuntimeError(
                f"trim cannot trace {type(model).__name__} at {line_of(error)}: {error}. "
                "Wrap such code in an autograd.Function or a torch.library operator, or call the "
                "model itself and keep the seeds' rows"
            ) from error
        return out

    def describe(self) -> str:
        """Each layer's rows and edges in the last batch, and why any layer ran whole."""
        name = type(self._model).__name__
        if self._notes is None:
            return f"{name} has not been given a batch yet."
        return table(self._notes, names_in(self._model))

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self._model.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._model.training = mode

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._model._apply(fn) if recurse else self._model._apply(fn, recurse)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return trim, (self._model, self._exact)


def _tied(out: Any, module: nn.Module) -> Any:
    """Under DDP, which waits for every parameter's gradient, ties the output to them all."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or wrapper.find_unused_parameters or not torch.is_grad_enabled():
        return out
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    return mapped(out, Tensor, lambda t: _Tie.apply(t, *weights) if t.requires_grad else t)


class _Tie(torch.autograd.Function):
    """A copy of a tensor, whose backward pass visits some parameters and gives them nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count
