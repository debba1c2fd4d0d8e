"""Handles, which a model holds in place of tensors that are not computed yet."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpusample.nn.tracing.calls import ESCAPES
from gpusample.nn.tracing.nodes import Node, RowOp, Slice, Untraceable, base_of
from gpusample.nn.tracing.tensors import map_nested, with_modes

NOT_EDITS = {*ESCAPES, "__set__", "requires_grad_"}  # they count as writes, and change no element


class Aliases:
    """The handles that would share their memory in the plain model."""

    __slots__ = ("_references", "is_private", "is_shared")

    def __init__(self, is_private: bool = True) -> None:
        self._references: list[weakref.ref[Handle]] = []
        self.is_private = is_private  # nothing but these handles can see a write
        self.is_shared = False  # their tensors are whole and do share it, so they act as tensors

    def add(self, handle: "Handle") -> None:
        handle.aliases = self
        self._references.append(weakref.ref(handle))

    def handles(self) -> list["Handle"]:
        return alive(self._references)


class Handle(Tensor):
    """What the model holds in place of a tensor. After the call it acts as the computed one."""

    node: Node
    aliases: Aliases
    tracer: "weakref.ref[Any]"

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = map_nested((args, kwargs or {}), Handle, _computed)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Any:  # type: ignore[override]
        raise Untraceable(
            "it gives a tensor to code that torch cannot follow, such as a C++ extension"
        )


def alive(references: Sequence["weakref.ref[Handle]"]) -> list[Handle]:
    """Return the handles that some weak references still point to."""
    return [handle for reference in references if (handle := reference()) is not None]


def move_to_a_copy(handle: Handle) -> None:
    """Give a handle that is about to be edited, and its aliases, memory of their own.

    A fused step may have saved the old memory for its backward pass, where the model saves another.
    """
    aliases, old = handle.aliases, base_of(handle.node)
    if aliases.is_shared or not (aliases.is_private and handle.node.sample.requires_grad):
        return
    moved: dict[float, Node] = {
        old.number: RowOp(old.site, Tensor.clone, [old], old.sample, old.axis)
    }
    for member in aliases.handles():
        for view in _views(member.node)[::-1]:
            if view.number not in moved:
                node = moved[view.number] = copy.copy(view)
                source = moved[view.inputs[0].number]
                Node.__init__(node, view.site, [source], view.sample, view.axis, view.rows)
                node.forget()
        member.node = moved[member.node.number]
    for node in moved.values():
        node.row_work = 0


def can_rewrite(handle: Handle) -> bool:
    """Return whether a write into all of a handle can be put off, since all aliases are known."""
    if not handle.aliases.is_private:
        return False
    members = handle.aliases.handles()
    if len(members) == 1:
        return True
    is_whole = all(view.kind == "reshape" for view in _views(handle.node))
    views = [view for own in members for view in _views(own.node)]
    return is_whole and all(
        not view.may_copy and view.site.modes[0] == torch.is_grad_enabled() for view in views
    )


def rewritten(handle: Handle, result: Node) -> list[tuple[Handle, Node]]:
    """Return the node of each alias of a handle, once the handle's own contents are `result`."""
    others = [other for other in handle.aliases.handles() if other is not handle]
    base = result
    if others and handle.node.is_view:
        tail = base_of(handle.node).shape[1:]
        base = _view(result, result, lambda x: x.reshape(x.size(0), *tail), 0)
        base.kind = "reshape"
    changes = [(handle, result)]
    for other in others:
        node = base
        for old in _views(other.node)[::-1]:
            if isinstance(old, Slice):
                node = Slice(old.site, node, old.start, old.start + old.rows)
            else:
                node = _view(old, node, old.function, old.axis)  # type: ignore[attr-defined]
            node.kind, node.origin = old.kind, old.origin
        changes.append((other, node))
    return changes


def _views(node: Node) -> list[Node]:
    """Return a node and all between it and its base, if it is a view."""
    return [node, *_views(node.inputs[0])] if node.is_view else []


def _view(like: Node, x: Node, function: Callable[[Tensor], Tensor], axis: int) -> Node:
    with with_modes(like.site.modes):
        node = RowOp(like.site, function, [x], function(x.sample), axis)
    node.is_view, node.row_work = True, 0
    return node


def in_autograd_function() -> bool:
    """Return whether the forward pass of a custom `autograd.Function` is running.

    That pass has both kinds of differentiation off, whereas `no_grad` turns off only one.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _computed(handle: Handle) -> Tensor:
    """Return the tensor of a handle that is used where its tracer does not see the calls."""
    if not handle.aliases.is_shared and (tracer := handle.tracer()):
        tracer.stop("another thread uses one of its tensors")
    tensor = handle.node.tensor
    if tensor is None or not handle.node.whole:
        raise Untraceable("it uses a tensor from a call that did not compute it")
    if tensor.requires_grad and in_autograd_function():
        raise Untraceable(
            "it gives a custom autograd.Function a tensor that an earlier call made; "
            "pass its clone()"
        )
    return tensor
