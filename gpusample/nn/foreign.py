"""The entrances to the parts of torch that need real tensors, and that no recording sees.

They are wrapped while a model is recorded, so that its handles can be computed before they enter.
Once inside, it would be too late: autograd has then tied its graph to the handles.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch._functorch import apis

from gpusample.nn.recording import Handle, Recording
from gpusample.nn.switches import Undo, assign, switched
from gpusample.nn.values import found


class _Entrance(NamedTuple):
    owner: Any
    name: str
    reason: str
    always: bool = False  # it matters even if no handle is among its arguments


_SCRIPT = "it calls TorchScript"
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
_recording: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("own", default=None)


@contextlib.contextmanager
def stopping_at_foreign_code(recording: Recording) -> Iterator[None]:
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
        if recording and (entrance.always or found((args, kwargs), Handle)):
            recording.stop(entrance.reason)
            args, kwargs = recording.computed((args, kwargs), lambda: entrance.reason)
        return original(*args, **kwargs)

    return assign(owner, name, classmethod(enter) if name == "apply" else enter)
