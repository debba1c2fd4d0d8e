"""Runs a forward pass on handles, which stand in for tensors that are not computed yet.

The model's own Python runs at every call, so its branches and attributes are always current. A
row-wise call only makes a new value. Any other call first has all rows of its arguments computed.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpusample.nn.rules import OF_ONE_VALUE, REDUCTIONS, RULES, Args, Function, Kwargs
from gpusample.nn.values import RowOp, Untraceable, Value, ancestry, evaluate, found, mapped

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
_FOREIGN = "it gives a tensor to code that torch cannot follow, such as an autograd.Function"


class Handle(Tensor):
    """What the model holds in place of a tensor. After the call it acts as the computed one."""

    stands_for: Value

    @classmethod
    def __torch_function__(
        cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        def computed(handle: Handle) -> Tensor:
            tensor = handle.stands_for.tensor
            if tensor is None or not handle.stands_for.whole:
                raise Untraceable("it uses a tensor outside the call or the thread that made it")
            if tensor.requires_grad and _in_autograd_function():
                raise Untraceable(f"{_FOREIGN}; pass a clone() of it")
            return tensor

        args, kwargs = mapped((args, kwargs or {}), Handle, computed)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Any:  # type: ignore[override]
        raise Untraceable(_FOREIGN)


class Recording(TorchFunctionMode):
    """One forward pass. Subclasses say what becomes of message passing, and of other calls."""

    def __init__(self) -> None:
        super().__init__()
        self._handles: list[weakref.ref[Handle]] = []
        self._paused = False
        self._needs_gradients = torch.is_grad_enabled() and not _in_autograd_function()
        self._partial: list[Tensor] = []  # tensors that views may take for a whole value's

    def handle(self, value: Value) -> Handle:
        handle: Handle = Tensor._make_wrapper_subclass(Handle, (0,))  # type: ignore[assignment]
        handle.stands_for = value
        self._handles.append(weakref.ref(handle))
        return handle

    def held(self) -> list[Value]:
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

    def other_rule(self, function: Function, args: Args, kwargs: Kwargs) -> Value | None:
        """A last chance for a call that no rule takes."""
        return None

    def before_call(self, function: Function, written: bool) -> None:
        """Is told of each call that runs at once."""

    def force(self, values: Sequence[Value], why: Callable[[], str]) -> None:
        """Computes all rows of some values."""
        if missing := [(value, value.rows) for value in values if not value.whole]:
            partial = ancestry(values, lambda value: not value.whole)
            old = [value.tensor for value in partial if value.tensor is not None]
            # Only those with views are kept: holding the rest would keep their memory.
            partial = [value for value in partial if value.aliased]
            extended = [value.tensor is not None for value in partial]
            self.quietly(evaluate, missing, why())
            self._partial += old + [
                value.tensor
                for value, was in zip(partial, extended, strict=True)
                if value.tensor is not None and (was or not value.whole)
            ]

    def computed(self, item: Any, why: Callable[[], str]) -> Any:
        """`item` with whole tensors in place of its handles and values."""
        item = mapped(item, Handle, _value_of)
        self.force(found(item, Value), why)
        return mapped(item, Value, lambda value: value.tensor)

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        handles: list[Handle] = []
        args = _opened(args, handles)
        if kwargs:
            kwargs = dict(zip(kwargs, _opened(kwargs.values(), handles), strict=True))
        written = _written(func, args, kwargs)
        if handles:
            if self._needs_gradients and _in_autograd_function():
                raise Untraceable(_FOREIGN)
            if (result := self._put_off(func, args, kwargs, handles, written)) is not None:
                return result
        if written:  # whole first, so that its views are views of what is written
            self.force(ancestry(found(written, Value), _is_alias), lambda: self.why(func))
        if handles:
            args, kwargs, written = self.computed((args, kwargs, written), lambda: self.why(func))
        if written:
            self._before_writing(found(written, Tensor), func)
        self.before_call(func, bool(written))
        return func(*args, **kwargs)

    def _put_off(
        self, func: Function, args: Args, kwargs: Kwargs, handles: list[Handle], written: Args
    ) -> Any:
        """The call's result without computing any rows, or None."""
        first, rule = args[0] if args else None, RULES.get(func)
        for handle in handles:
            if not (handle.stands_for.by_rows or func in REDUCTIONS):
                return None
        if func in _RANKS:
            return handles[0].stands_for.rank
        if func in _SIZES and isinstance(first, Value):
            return _size(func, first, (*args[1:], *kwargs.values()))
        if func in _OF_THE_SAMPLE and isinstance(first, Value) and len(handles) == 1:
            return func(first.sample(), *args[1:], **kwargs)
        if func in (Tensor.to, Tensor.type_as) and len(args) > 1 and isinstance(args[1], Value):
            args, handles = (first, args[1].sample(), *args[2:]), handles[:-1]
            if not isinstance(first, Value):
                return func(*args, **kwargs)
        if func in OF_ONE_VALUE and not (len(handles) == 1 and isinstance(first, Value)):
            return None
        result = rule and rule(func, args, kwargs)
        if result is first and result is not None:
            return handles[0]
        if written:
            return self._rewritten(handles[0], result) if written[0] is first else None
        if result is None:
            result = self.other_rule(func, args, kwargs)
        if isinstance(result, Value):
            return self.handle(result)
        return result and type(result)([self.handle(part) for part in result])

    @staticmethod
    def _rewritten(handle: Handle, result: object) -> Handle | None:
        """Lets a handle stand for the result of an in-place call, if nothing else can see it."""
        old = handle.stands_for
        if not isinstance(result, RowOp) or old.tensor is not None or old.aliased:
            return None
        if result.inputs[0] is not old or result.modes != old.modes:
            return None
        function = result.function
        result.function = lambda first, *args, **kwargs: function(first.clone(), *args, **kwargs)
        handle.stands_for = result
        return handle

    def _before_writing(self, tensors: list[Tensor], function: Function) -> None:
        """Computes whatever would otherwise see the new contents of some tensors."""
        pending = ancestry(self.held(), lambda value: not value.whole)
        memory = _memory(tensors)
        if memory & _memory(self._partial):
            raise Untraceable("it writes into a tensor after using some of its rows")
        readers = [
            value
            for value in pending
            if memory & _memory([*value.constants(), *(part.tensor for part in value.inputs)])
        ]
        self.force(readers, lambda: self.why(function))


def _opened(items: Iterable[Any], handles: list[Handle]) -> tuple[Any, ...]:
    """Some arguments with values in place of their handles, which are added to a list."""
    opened = []
    for item in items:
        kind = type(item)
        if kind is Handle:
            handles.append(item)
            item = item.stands_for
        elif kind is tuple or kind is list:
            item = kind(_opened(item, handles))
        opened.append(item)
    return tuple(opened)


def _value_of(handle: Handle) -> Value:
    return handle.stands_for


def _is_alias(value: Value) -> bool:
    return value.aliased and not value.whole


def _size(function: Function, value: Value, dims: tuple[Any, ...]) -> Any:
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


def _memory(tensors: Iterable[Tensor | None]) -> set[int]:
    """A number for each storage. Tensors that have none to show all get the same."""
    return {
        t.untyped_storage()._cdata if t.layout == torch.strided and not _is_lazy(t) else 0
        for t in tensors
        if t is not None
    }


def _is_lazy(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, torch.nn.Parameter)


def _in_autograd_function() -> bool:
    """Its forward runs with both kinds of differentiation off, and `no_grad` with only one."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
