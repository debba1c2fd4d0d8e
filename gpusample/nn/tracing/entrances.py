"""The ways into code that a tracer cannot see, which are wrapped while a model is traced.

Handles have to be computed before they enter such code. Once inside, it would be too late, since
autograd has then tied its graph to the handles.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._functorch import apis
from torch.utils import checkpoint, module_tracker

from gpusample.nn.tracing.handles import Handle
from gpusample.nn.tracing.modules import Undo, assign, switched
from gpusample.nn.tracing.tracer import Tracer

Original = Callable[..., Any]
_current: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("tracer", default=None)


class _Entrance(NamedTuple):
    owner: Any
    name: str
    enter: Callable[..., Any]  # takes the tracer, the original and its arguments


def _foreign(reason: str) -> Callable[..., Any]:
    def enter(tracer: Tracer, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        return tracer.run_foreign(reason, original, args, kwargs)

    return enter


def _apply(tracer: Tracer, original: Original, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if kind is not checkpoint.CheckpointFunction:
        reason = "it calls a custom autograd.Function"
        return tracer.run_foreign(reason, original, (kind, *args), kwargs)
    function, preserve_rng_state, *rest = args
    has_gradient = any(isinstance(part, torch.Tensor) and part.requires_grad for part in rest)
    with (
        torch.set_grad_enabled(has_gradient and torch.is_grad_enabled()),
        tracer.checkpointed(preserve_rng_state),
    ):
        return function(*rest)


def _checkpoint(tracer: Tracer, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the generator that `checkpoint` advances before and after its function."""
    if len(args) < 3 or args[2] is not checkpoint.noop_context_fn:
        tracer.stop("it gives torch.utils.checkpoint a context_fn")
        args, kwargs = tracer.computed((args, kwargs), lambda: tracer.stopped)
        return original(*args, **kwargs)

    def around() -> Iterator[None]:
        with tracer.checkpointed(preserve_rng_state=args[1]):
            yield

    return around()


def _hooks(tracer: Tracer, original: Original, /, *args: Any) -> Any:
    tracer.stop("it sets hooks on saved tensors")
    return original(*args)


def _track(tracer: Tracer, original: Original, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keep handles from FlopCounterMode, which hooks tensors only to name the modules."""
    real = [tensor for tensor in tensors if type(tensor) is not Handle]
    return original(real, *args, **kwargs)


_ENTRANCES = [
    # `Function.apply` calls this one, and does so also if it has been bound to a name before.
    _Entrance(torch.autograd.Function.__base__, "apply", _apply),
    _Entrance(checkpoint, "_checkpoint_without_reentrant_generator", _checkpoint),
    _Entrance(torch.autograd.graph.saved_tensors_hooks, "__enter__", _hooks),
    _Entrance(torch.jit.ScriptFunction, "__call__", _foreign("it calls TorchScript")),
    _Entrance(torch._C.ScriptMethod, "__call__", _foreign("it calls TorchScript")),
    _Entrance(torch.nn.Parameter, "__new__", _foreign("it makes a Parameter")),
    _Entrance(apis, "vmap_impl", _foreign("it calls torch.vmap")),
    _Entrance(module_tracker, "register_multi_grad_hook", _track),
]


@contextlib.contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    """Send this thread's calls of torch to a tracer. Other threads pass as usual."""
    token = _current.set(tracer)
    try:
        with switched(_wrap_all, [_ENTRANCES]), tracer:
            yield
    finally:
        _current.reset(token)


def _wrap_all(entrances: list[_Entrance]) -> Undo:
    """Wrap each entrance that this release of torch has, and return what unwraps them."""
    undos = []
    for owner, name, enter in entrances:
        for home in getattr(owner, "__mro__", [owner]):
            if name in vars(home):
                undos.append(
                    assign(owner, name, _wrapper(vars(home)[name], enter, name == "apply"))
                )
                break
    return lambda: [undo() for undo in undos]


def _wrapper(original: Original, enter: Callable[..., Any], is_of_class: bool) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tracer = _current.get()
        if tracer is None or tracer.is_paused:
            return original(*args, **kwargs)
        if not tracer.defers:
            return tracer.run_foreign(tracer.stopped, original, args, kwargs)
        return enter(tracer, original, *args, **kwargs)

    return classmethod(wrapper) if is_of_class else wrapper
