"""Runs a forward pass on handles, which stand in for tensors that are not computed yet.

The model's own Python runs at every call, so its branches and attributes are always current. A
row-wise call only makes a new value. Any other call first has all rows of its arguments computed.
The pass is never run again, since its effects cannot be undone: where handles will not do, the
recording stops, and the rest of the pass runs on whole tensors.

They are wrapped while a model is recorded, so that its handles can be computed before they enter.
Once inside, it would be too late: autograd has then tied its graph to the handles.
"""

import contextlib
import contextvars
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch import apis
from torch.overrides import TorchFunctionMode

from gpusample.nn.tracing.modules import Undo, assign, switched
from gpusample.nn.tracing.nodes import (
    UNSEEN,
    Node,
    RowOp,
    Untraceable,
    ancestry,
    evaluate,
    found,
    leading,
    mapped,
    memory_of,
)
from gpusample.nn.tracing.rules import OF_ONE_VALUE, REDUCTIONS, RULES, Args, Function, Kwargs

T = TypeVar("T")
_OF_THE_SAMPLE = {
    *(
        getattr(Tensor, name).__get__
        for name in ("dtype", "device", "layout", "is_cuda", "is_cpu", "is_sparse", "is_nested")
    ),
    *(getattr(Tensor, f"new_{name}") for name in ("zeros", "ones", "full", "empty", "tensor")),
    Tensor.is_floating_point,
    torch.is_floating_point,
}
_SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.__len__, Tensor.numel}  # type: ignore[attr-defined]
_RANKS = {Tensor.ndim.__get__, Tensor.dim}  # type: ignore[attr-defined]
_AUGMENTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = {"__setitem__", "__set__", *(f"__i{n}__" for n in (*_AUGMENTED, "lshift", "rshift"))}
_ESCAPES = {Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__}  # may be written
_FOREIGN = "it gives a tensor to code that torch cannot follow, such as a C++ extension"
_FUNCTION = "it uses a tensor inside a custom autograd.Function"
_stopping = threading.RLock()
_SCRIPT = "it calls TorchScript"


class Proxy(Tensor):
    """What the model holds in place of a tensor. After the call it acts as the computed one."""

    stands_for: Node
    recording: "weakref.ref[Tracer]"

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        def computed(handle: Proxy) -> Tensor:
            if not handle.stands_for.whole and (recording := handle.recording()):
                recording.stop("another thread uses one of its tensors")
            tensor = handle.stands_for.tensor
            if tensor is None or not handle.stands_for.whole:
                raise Untraceable("it uses a tensor from a call that did not compute it")
            if tensor.requires_grad and _in_autograd_function():
                raise Untraceable(f"{_FUNCTION}, and an earlier call made it; pass its clone()")
            return tensor

        args, kwargs = mapped((args, kwargs or {}), Proxy, computed)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Any:  # type: ignore[override]
        raise Untraceable(_FOREIGN)


class Tracer(TorchFunctionMode):
    """One forward pass. Subclasses say what becomes of message passing, and of other calls."""

    def __init__(self) -> None:
        super().__init__()
        self._handles: list[weakref.ref[Proxy]] = []
        self._paused = False
        self._needs_gradients = torch.is_grad_enabled() and not _in_autograd_function()
        self._reference = weakref.ref(self)
        # Leading rows that were computed early. Their views do not share the whole value's memory.
        self._partial: dict[int, tuple[Tensor, Node]] = {}
        self.stopped = ""  # why nothing is put off any more

    def handle(self, value: Node) -> Proxy:
        handle: Proxy = Tensor._make_wrapper_subclass(Proxy, (0,))  # type: ignore[assignment]
        handle.stands_for, handle.recording = value, self._reference
        self._handles.append(weakref.ref(handle))
        return handle

    def held(self) -> list[Node]:
        """The values whose handles something still holds."""
        handles = [reference() for reference in self._handles]
        return [handle.stands_for for handle in handles if handle is not None]

    def quietly(self, function: Callable[..., T], *args: object) -> T:
        """Calls a function with torch's calls let through."""
        before, self._paused = self._paused, True
        try:
            return function(*args)
        finally:
            self._paused = before

    def why(self, function: Function) -> str:
        """Names a call that needs all rows."""
        raise NotImplementedError

    def other_rule(self, function: Function, args: Args, kwargs: Kwargs) -> Node | None:
        """A last chance for a call that no rule takes."""
        return None

    def before_call(self, function: Function, written: bool) -> None:
        """Is told of each call that runs at once."""

    def run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Makes a call whose arguments are all computed."""
        return function(*args, **kwargs)

    def stop(self, why: str) -> None:
        """Computes all that the model holds, and lets each later call run at once."""
        with _stopping:
            self.stopped = self.stopped or why
            self.force(self.held(), lambda: why)

    def force(self, values: Sequence[Node], why: Callable[[], str]) -> None:
        """Computes all rows of some values."""
        if missing := [(value, value.rows) for value in values if not value.whole]:
            # Only those with views are kept: holding the rest would keep their memory.
            viewed = [v for v in ancestry(values, lambda value: not value.whole) if v.aliased]
            self._note_partial(viewed)
            self.quietly(evaluate, missing, why())
            self._note_partial(viewed)

    def _note_partial(self, values: list[Node]) -> None:
        for value in values:
            if value.tensor is not None and not (value.whole or value.is_view()):
                self._partial[id(value.tensor)] = value.tensor, value

    def computed(self, item: Any, why: Callable[[], str]) -> Any:
        """`item` with whole tensors in place of its handles and values."""
        item = mapped(item, Proxy, _value_of)
        self.force(found(item, Node), why)
        return mapped(item, Node, lambda value: value.tensor)

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        handles: list[Proxy] = []
        args = _opened(args, handles)
        if kwargs:
            kwargs = dict(zip(kwargs, _opened(kwargs.values(), handles), strict=True))
        written = _written(func, args, kwargs)
        if handles and not self.stopped:
            if self._needs_gradients and _in_autograd_function():
                self.stop(_FUNCTION)
            elif (result := self._put_off(func, args, kwargs, handles, written)) is not None:
                return result
        if written:  # whole first, so that its views are views of what is written
            self.force(ancestry(found(written, Node), _is_alias), lambda: self.why(func))
        if handles:
            args, kwargs, written = self.computed((args, kwargs, written), lambda: self.why(func))
        copies = self._before_writing(found(written, Tensor), func) if written else ()
        self.before_call(func, bool(written))
        result = self.run(func, args, kwargs)
        for source, target in () if func in _ESCAPES else copies:
            target.copy_(source)
        return result

    def _put_off(
        self, func: Function, args: Args, kwargs: Kwargs, handles: list[Proxy], written: Args
    ) -> Any:
        """The call's result without computing any rows, or None."""
        first, rule = args[0] if args else None, RULES.get(func)
        for handle in handles:
            if not (handle.stands_for.by_rows or func in REDUCTIONS):
                return None
        if func in _RANKS:
            return handles[0].stands_for.rank
        if func in _SIZES and isinstance(first, Node):
            return _size(func, first, (*args[1:], *kwargs.values()))
        if func in _OF_THE_SAMPLE and isinstance(first, Node) and len(handles) == 1:
            return func(first.sample(), *args[1:], **kwargs)
        if func in (Tensor.to, Tensor.type_as) and len(args) > 1 and isinstance(args[1], Node):
            args, handles = (first, args[1].sample(), *args[2:]), handles[:-1]
            if not isinstance(first, Node):
                return func(*args, **kwargs)
        if func in OF_ONE_VALUE and not (len(handles) == 1 and isinstance(first, Node)):
            return None
        result = rule and rule(func, args, kwargs)
        if result is first and result is not None:
            return handles[0]
        if written:
            return self._rewritten(handles[0], result) if written[0] is first else None
        if result is None:
            result = self.other_rule(func, args, kwargs)
        if isinstance(result, Node):
            return self.handle(result)
        return result and type(result)([self.handle(part) for part in result])

    @staticmethod
    def _rewritten(handle: Proxy, result: object) -> Proxy | None:
        """Lets a handle stand for the result of an in-place call, if nothing else can see it."""
        old = handle.stands_for
        if not isinstance(result, RowOp) or old.tensor is not None or old.aliased:
            return None
        if result.inputs[0] is not old or result.modes != old.modes:
            return None
        function = result.function
        result.function = lambda first, *args, **kwargs: function(first.clone(), *args, **kwargs)
        handle.stands_for, result.origin = result, old.origin
        return handle

    def _before_writing(
        self, tensors: list[Tensor], function: Function
    ) -> list[tuple[Tensor, Tensor]]:
        """Computes whatever would otherwise see the new contents of some tensors.

        Rows that were computed early exist twice, where the plain model has them once. This returns
        the copies, from and to, that make both the same again after the write.
        """
        memory = memory_of(tensors)
        copies: list[tuple[Tensor, Tensor]] = []
        linked: set[int] = set()
        while True:
            readers = [
                value
                for value in ancestry(self.held(), lambda value: not value.whole)
                if memory & memory_of([*value.constants(), *(p.tensor for p in value.inputs)])
            ]
            self.force(readers, lambda: self.why(function))
            for key, (early, value) in self._partial.items():
                if key not in linked and memory & memory_of([early, value.tensor]):
                    break
            else:
                return copies
            if memory_of([early]) == {UNSEEN}:
                raise Untraceable("it writes into a tensor after using some of its rows")
            self.force([value], lambda: self.why(function))
            late = leading(value, early.size(0))
            copies.append((early, late) if memory_of([early]) <= memory else (late, early))
            memory |= memory_of([early, late])
            linked.add(key)


def _opened(items: Iterable[Any], handles: list[Proxy]) -> tuple[Any, ...]:
    """Some arguments with values in place of their handles, which are added to a list."""
    opened = []
    for item in items:
        kind = type(item)
        if kind is Proxy:
            handles.append(item)
            item = item.stands_for
        elif kind is tuple or kind is list:
            item = kind(_opened(item, handles))
        opened.append(item)
    return tuple(opened)


def _value_of(handle: Proxy) -> Node:
    return handle.stands_for


def _is_alias(value: Node) -> bool:
    return value.aliased and not value.whole


def _size(function: Function, value: Node, dims: tuple[Any, ...]) -> Any:
    if function is Tensor.__len__ or dims == (0,):
        return value.rows
    shape = torch.Size((value.rows, *value.sample().shape[1:]))
    if function is Tensor.numel:
        return math.prod(shape)
    return shape[dims[0]] if dims and dims[0] is not None else shape


def _written(function: Function, args: Args, kwargs: Kwargs) -> Args:
    """The arguments that a call may write into."""
    if _writes_first(function) or kwargs.get("inplace"):
        return args[:1] or [*kwargs.values()][:1]
    if not kwargs:
        return ()
    if kwargs.get("out") is not None:
        return [kwargs["out"]]
    if function is F.embedding and kwargs.get("max_norm") is not None:
        return args[1:2]
    return args[1:3] if function is F.batch_norm and kwargs.get("training") else ()


@functools.lru_cache(1024)
def _writes_first(function: Function) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]
    return (name[-1:] == "_" and name[-2:] != "__") or name in _WRITERS or function in _ESCAPES


def _in_autograd_function() -> bool:
    """Its forward runs with both kinds of differentiation off, and `no_grad` with only one."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class _Entrance(NamedTuple):
    owner: Any
    name: str
    reason: str
    always: bool = False  # it matters even if no handle is among its arguments


_ENTRANCES = [
    # `Function.apply` calls this one, and does so also if it has been bound to a name before.
    _Entrance(torch.autograd.Function.__base__, "apply", "it calls a custom autograd.Function"),
    _Entrance(
        torch.utils.checkpoint,
        "_checkpoint_without_reentrant_generator",
        "it calls torch.utils.checkpoint",
    ),
    _Entrance(
        torch.autograd.graph.saved_tensors_hooks,
        "__enter__",
        "it sets hooks on saved tensors, as torch.utils.checkpoint does",
        always=True,
    ),
    _Entrance(torch.jit.ScriptFunction, "__call__", _SCRIPT),
    _Entrance(torch._C.ScriptMethod, "__call__", _SCRIPT),
    _Entrance(apis, "vmap_impl", "it calls torch.vmap"),
]
_recording: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("own", default=None)


@contextlib.contextmanager
def stopping_at_foreign_code(recording: Tracer) -> Iterator[None]:
    """Stops this thread's recording at any of the entrances. Other threads pass as usual."""
    token = _recording.set(recording)
    try:
        with switched(_wrap, _ENTRANCES):
            yield
    finally:
        _recording.reset(token)


def _wrap(entrance: _Entrance) -> Undo:
    owner, name = entrance.owner, entrance.name
    homes = getattr(owner, "__mro__", [owner])
    original = next((vars(home)[name] for home in homes if name in vars(home)), None)
    if original is None:  # in another release of torch, a handle that gets there is refused
        return lambda: None

    def enter(*args: Any, **kwargs: Any) -> Any:
        recording = _recording.get()
        if recording and (entrance.always or found((args, kwargs), Proxy)):
            recording.stop(entrance.reason)
            args, kwargs = recording.computed((args, kwargs), lambda: entrance.reason)
        return original(*args, **kwargs)

    return assign(owner, name, classmethod(enter) if name == "apply" else enter)
