"""Handles, which a model holds in place of tensors that are not computed yet."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpusample.nn.tracing.nodes import Node, Untraceable
from gpusample.nn.tracing.tensors import mapped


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
        args, kwargs = mapped((args, kwargs or {}), Handle, _computed)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Any:  # type: ignore[override]
        raise Untraceable(
            "it gives a tensor to code that torch cannot follow, such as a C++ extension"
        )


def alive(references: Sequence["weakref.ref[Handle]"]) -> list[Handle]:
    return [handle for reference in references if (handle := reference()) is not None]


def in_autograd_function() -> bool:
    """Its forward runs with both kinds of differentiation off, and `no_grad` with only one."""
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
            "it gives a custom autograd.Function a tensor that an earlier call made; pass its clone()"
        )
    return tensor
