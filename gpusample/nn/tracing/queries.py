"""Answers the calls that ask only for a handle's shape, dtype or device, and none of its rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gpusample.nn.tracing.calls import Args, Function, Kwargs, operation
from gpusample.nn.tracing.nodes import Node

_NEW = ["zeros", "ones", "full", "empty"]
_OF_THE_SAMPLE = """dtype device layout is_cuda is_cpu is_meta is_sparse is_sparse_csr is_nested
    is_quantized is_mkldnn is_floating_point is_complex requires_grad element_size itemsize
    get_device new new_tensor"""
_OF_ANOTHER = "expand_as", "view_as", "reshape_as", "type_as", "to"
OF_THE_SHAPE = {*(f"new_{name}" for name in _NEW), *(f"{name}_like" for name in _NEW)}


class Instead(NamedTuple):
    """A call that gives the same, and takes one handle fewer."""

    function: Function
    args: Args
    kwargs: Kwargs


def _size(function: Function, given: Args, args: Args, kwargs: Kwargs) -> Any:
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    if not isinstance(args[0], Node) or (dim is not None and type(dim) is not int):
        return NotImplemented
    return args[0].shape if dim is None else args[0].shape[dim]


def _of_the_shape(answer: Callable[[Node], int]) -> Callable[..., Any]:
    return lambda function, given, args, kwargs: answer(args[0]) if args else NotImplemented


def _of_the_sample(function: Function, given: Args, args: Args, kwargs: Kwargs) -> Any:
    if not args or not isinstance(args[0], Node):
        return NotImplemented
    return Instead(function, (args[0].sample, *given[1:]), kwargs)


def _like_another(function: Function, given: Args, args: Args, kwargs: Kwargs) -> Any:
    """Replace the second argument of `expand_as`, `to` and the like with what is read of it."""
    name = operation(function).name
    if len(args) < 2 or not isinstance(args[1], Node | Tensor):
        return NotImplemented
    if name in ("expand_as", "view_as", "reshape_as"):
        return Instead(getattr(Tensor, name.removesuffix("_as")), (given[0], args[1].shape), {})
    if not isinstance(args[1], Node):
        return NotImplemented
    return Instead(function, (given[0], args[1].sample, *given[2:]), kwargs)


def without_rows(function: Function, args: Args, kwargs: Kwargs) -> Instead:
    """Return one of the calls in `OF_THE_SHAPE` with a real tensor in the place of its node."""
    node, *rest = args
    like = node.sample
    if operation(function).name.endswith("_like"):
        like = like.new_empty(()).expand(node.shape)
    return Instead(function, (like, *rest), kwargs)


QUERIES: dict[str, Callable[[Function, Args, Args, Kwargs], Any]] = {
    **dict.fromkeys(["shape", "size"], _size),
    **dict.fromkeys(["dim", "ndim", "ndimension"], _of_the_shape(lambda node: node.ndim)),
    **dict.fromkeys(["numel", "nelement"], _of_the_shape(lambda node: math.prod(node.shape))),
    "__len__": _of_the_shape(lambda node: node.shape[0]),
    **dict.fromkeys(_OF_THE_SAMPLE.split(), _of_the_sample),
    **dict.fromkeys(_OF_ANOTHER, _like_another),
}
HARMLESS = QUERIES.keys() - {*_OF_ANOTHER, "new", "new_tensor"}
