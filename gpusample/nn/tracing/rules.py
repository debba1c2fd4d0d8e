"""Which calls of torch work row by row. Whatever has no rule here is given all rows.

A rule takes a call with values among its arguments. It returns a value or several, or None if this
use of the function mixes rows.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpusample.nn.tracing.nodes import Constant, Node, Plan, RowOp, flattened, found

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]
Rule = Callable[[Function, Args, Kwargs], Any]
RULES: dict[Function, Rule] = {}
OF_ONE_VALUE: set[Function] = set()  # their rules take a value first, and no other


class Stacked(RowOp):
    """Values stacked along a new first dimension, which a reduction may take away again."""

    by_rows = False

    def __init__(self, parts: Sequence[Node]) -> None:
        super().__init__(lambda *tensors: torch.stack(tensors), parts, {}, parts[0].rank + 1)
        self.rows = len(parts)

    def plan(self, rows: int) -> Plan:
        return self, [part.rows for part in self.inputs]


class Head(RowOp):
    """The leading rows of a value."""

    def __init__(self, value: Node, rows: int) -> None:
        super().__init__(lambda tensor: tensor, (value,), {}, value.rank, view=True)
        self.rows = min(rows, value.rows)


def _named(names: str) -> list[Function]:
    functions = (vars(home).get(name) for name in names.split() for home in (torch, F))
    methods = (getattr(Tensor, name, None) for name in names.split())
    return [function for function in (*functions, *methods) if callable(function)]


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(_named(names), rule))
        return rule

    return register


def _first(names: str) -> Callable[[Rule], Rule]:
    """For functions of which only the first argument may be a value."""

    OF_ONE_VALUE.update(_named(names))
    return _rule(names)


def argument(args: Args, kwargs: Kwargs, place: int, name: str, default: object = None) -> Any:
    return args[place] if len(args) > place else kwargs.get(name, default)


def _spares_rows(dims: object, rank: int) -> bool:
    """Whether `dims` is one or more dimensions, none of which is the first."""
    listed = dims if isinstance(dims, list | tuple) else [dims]
    return bool(listed) and all(type(d) is int and d != 0 and -rank < d < rank for d in listed)


def _aligned(operands: Sequence[Any], broadcast: bool) -> tuple[list[Any], int] | None:
    """The operands, with values for tensors that have the same rows, and the highest rank."""
    values = [operand for operand in operands if isinstance(operand, Node)]
    if not values:
        return None
    rows, rank, result = values[0].rows, values[0].rank, list(operands)
    for place, operand in enumerate(operands):
        if isinstance(operand, Node):
            if operand.rank != rank or operand.rows != rows:
                return None
        elif isinstance(operand, Tensor):
            if not is_dense(operand) or operand.dim() > rank:
                return None
            if operand.dim() == rank and operand.size(0) == rows:
                result[place] = Constant(operand)
            elif not broadcast or (operand.dim() == rank and operand.size(0) != 1):
                return None
        elif hasattr(operand, "shape") or isinstance(operand, list | tuple):
            return None
    return result, rank


def is_dense(value: object) -> bool:
    """Whether it is an ordinary tensor, or what torch.compile puts in the place of one."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    return type(value) is Tensor or type(value).__module__.startswith("torch.")


_POINTWISE = """abs absolute add addcdiv addcmul asinh atan atan2 ceil celu clamp clamp_max
    clamp_min clip cos cosh div divide elu eq erf exp expm1 floor fmod ge gelu gt hardshrink
    hardsigmoid hardswish hardtanh isfinite isinf isnan le leaky_relu lerp log log10 log1p log2
    logaddexp logical_and logical_not logical_or logit logsigmoid lt masked_fill maximum minimum
    mish mul multiply nan_to_num ne neg negative pow reciprocal relu relu6 remainder round rsqrt
    selu sigmoid sign silu sin sinh softplus softshrink softsign sqrt square sub subtract tan tanh
    tanhshrink threshold true_divide trunc"""
_OPERATORS = """add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv div rdiv idiv
    floordiv mod pow rpow ipow neg abs invert and or xor eq ne lt le gt ge"""


@_rule(_POINTWISE)
@_rule(" ".join(f"{name}_" for name in _POINTWISE.split()))
@_rule(" ".join(f"__{name}__" for name in _OPERATORS.split()))
@_rule("clone zeros_like ones_like full_like rand_like randn_like")
def _pointwise(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    if not (aligned := _aligned([*args, *kwargs.values()], broadcast=True)):
        return None
    operands, rank = aligned
    if not any(isinstance(operand, Node) for operand in operands[len(args) :]):
        return RowOp(function, operands[: len(args)], kwargs, rank)
    named = dict(zip(kwargs, operands[len(args) :], strict=True))
    return RowOp(*flattened(function, operands[: len(args)], named), rank)


@_rule("where")
def _where(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    return _pointwise(function, args, kwargs) if len(args) + len(kwargs) == 3 else None


@_first("to type_as float double half bfloat16 long int bool contiguous detach cpu cuda")
def _conversion(function: Function, args: Args, kwargs: Kwargs) -> Node:
    value = args[0]
    if not value.inputs and function is not Tensor.contiguous:  # its sample costs nothing
        sample = value.sample()
        if function(sample, *args[1:], **kwargs) is sample:
            return value
    return RowOp(function, args, kwargs, value.rank, view=True)


@_first("dropout alpha_dropout")
def _dropout(function: Function, args: Args, kwargs: Kwargs) -> Node:
    training = argument(args, kwargs, 2, "training", kwargs.get("train"))
    if not training or argument(args, kwargs, 1, "p") == 0:
        return args[0]
    return RowOp(function, args, kwargs, args[0].rank)


@_first("linear matmul __matmul__ mm")
def _product(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    if args[0].rank < 2 or len(args) < 2 or not is_dense(args[1]) or args[1].dim() > 2:
        return None
    bias = argument(args, kwargs, 2, "bias")
    if isinstance(bias, Tensor) and bias.dim() > 1:
        return None
    return RowOp(function, args, kwargs, args[0].rank + args[1].dim() - 2)


@_first("layer_norm rms_norm")
def _layer_norm(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    shape = argument(args, kwargs, 1, "normalized_shape")
    return RowOp(function, args, kwargs, args[0].rank) if len(shape) < args[0].rank else None


@_first("prelu group_norm")
def _by_channel(function: Function, args: Args, kwargs: Kwargs) -> Node:
    return RowOp(function, args, kwargs, args[0].rank)


@_first("batch_norm")
def _batch_norm(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    fixed = function is F.batch_norm and not argument(args, kwargs, 5, "training")
    return RowOp(function, args, kwargs, args[0].rank) if fixed else None


@_first("embedding")
def _embedding(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    # These options make the table, or what an optimizer does with it, depend on all the ids.
    options = kwargs.get("max_norm"), kwargs.get("scale_grad_by_freq"), kwargs.get("sparse")
    if function is not F.embedding or any(options):
        return None
    return RowOp(function, args, kwargs, args[0].rank + 1)


@_first("one_hot")
def _one_hot(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    sized = argument(args, kwargs, 1, "num_classes", -1) > 0
    return RowOp(function, args, kwargs, args[0].rank + 1) if sized else None


@_first("softmax log_softmax softmin cumsum glu normalize")
def _along(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    dim = argument(args, kwargs, 2 if function is F.normalize else 1, "dim")
    return RowOp(function, args, kwargs, args[0].rank) if _spares_rows(dim, args[0].rank) else None


@_rule("cosine_similarity")
def _cosine(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    aligned = _aligned(args[:2], broadcast=True) if len(args) > 1 else None
    if not (aligned and _spares_rows(argument(args, kwargs, 2, "dim", 1), aligned[1])):
        return None
    return RowOp(function, [*aligned[0], *args[2:]], kwargs, aligned[1] - 1)


_REDUCING = "sum mean prod amax amin argmax argmin logsumexp std var any all norm"
REDUCTIONS = {*_named(f"{_REDUCING} max min")}  # these alone may be given a `Stacked`


@_first(_REDUCING)
def _reduction(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    value, place = args[0], 2 if function in (torch.norm, Tensor.norm) else 1
    dims, keep = argument(args, kwargs, place, "dim"), kwargs.get("keepdim")
    plain = len(args) <= place + 1  # so `keep` is known
    if isinstance(value, Stacked):
        if value.whole or not plain or keep or type(dims) is not int or dims != 0:
            return None
        rest = args[1:]
        return RowOp(
            lambda *parts: function(torch.stack(parts), *rest, **kwargs),
            value.inputs,
            {},
            value.rank - 1,
        )
    if not _spares_rows(dims, value.rank):
        return None
    rank = value.rank - (not keep) if plain and type(dims) is int else None
    return RowOp(function, args, kwargs, rank)


@_rule("max min")
def _extreme(function: Function, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(argument(args, kwargs, 1, "other"), Tensor | Node):
        by_rows = all(value.by_rows for value in found((args, kwargs), Node))
        return _pointwise(function, args, kwargs) if by_rows else None
    if not args or found((args[1:], kwargs), Node):
        return None
    parts = [_reduction(_part(function, place), args, kwargs) for place in range(2)]
    return None if parts[0] is None else getattr(torch.return_types, function.__name__)(parts)


def _part(function: Function, place: int) -> Function:
    return lambda *args, **kwargs: function(*args, **kwargs)[place]


@_rule("cat concat concatenate stack")
def _joined(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    if not (args and (aligned := _aligned(args[0], broadcast=False))):
        return None
    (parts, rank), dim = aligned, argument(args, kwargs, 1, "dim", kwargs.get("axis", 0))
    if function is torch.stack and dim == 0:
        return Stacked(parts)
    rank += function is torch.stack
    if not _spares_rows(dim, rank):
        return None
    return RowOp(lambda *tensors: function(tensors, dim), parts, {}, rank)


@_first("chunk split unbind")
def _pieces(function: Function, args: Args, kwargs: Kwargs) -> tuple[Node, ...] | None:
    dim = argument(args, kwargs, 1 if function.__name__ == "unbind" else 2, "dim", 0)
    if not _spares_rows(dim, args[0].rank):
        return None
    samples = function(args[0].sample(), *args[1:], **kwargs)
    return tuple(
        RowOp(_part(function, place), args, kwargs, sample.dim(), view=True)
        for place, sample in enumerate(samples)
    )


@_first("unsqueeze squeeze flatten unflatten transpose narrow select")
def _other_dimensions(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    value, name = args[0], function.__name__
    dims = argument(args, kwargs, 1, "start_dim" if name == "flatten" else "dim")
    if name == "transpose":
        dims = [argument(args, kwargs, place + 1, f"dim{place}") for place in range(2)]
    if name == "squeeze" and dims is None and value.rows != 1:
        return _with_tail(value, [size for size in value.sample().shape[1:] if size != 1])
    if name == "narrow" and dims == 0 and argument(args, kwargs, 2, "start") == 0:
        length = argument(args, kwargs, 3, "length")
        return Head(value, length) if type(length) is int and 0 <= length <= value.rows else None
    rank = value.rank + 1 if name == "unsqueeze" else None
    if not _spares_rows(dims, rank or value.rank):
        return None
    return RowOp(function, args, kwargs, rank, view=True)


@_first("view reshape")
def _reshape(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    value, shape = args[0], args[1] if len(args) == 2 and hasattr(args[1], "__len__") else args[1:]
    if kwargs or not shape or not all(isinstance(size, int | torch.SymInt) for size in shape):
        return None
    width, (rows, *tail) = math.prod(value.sample().shape[1:]), shape
    if rows == value.rows and -1 in tail and math.prod(tail):
        tail[tail.index(-1)] = width // -math.prod(tail)
    keeps_rows = rows in (-1, value.rows) and math.prod(tail) == width
    return _with_tail(value, tail) if keeps_rows else None


def _with_tail(value: Node, tail: list[int]) -> Node:
    return RowOp(lambda t: t.reshape(t.size(0), *tail), (value,), {}, len(tail) + 1, view=True)


@_rule("__getitem__")
def _item(function: Function, args: Args, kwargs: Kwargs) -> Node | None:
    value, index = args
    if isinstance(index, Node):  # a table's rows by id
        by_id = index.sample().dtype in (torch.int32, torch.int64)
        return RowOp(operator.getitem, args, {}, None) if by_id and is_dense(value) else None
    parts = index if type(index) is tuple else (index,)
    if not (isinstance(value, Node) and parts and all(map(_is_basic, parts))):
        return None
    first, *rest = parts
    if first is ...:
        if sum(part is not None for part in rest) >= value.rank:
            return None
    elif not isinstance(first, slice) or first.start or first.step not in (None, 1):
        return None
    elif first.stop is not None:
        if first.stop < 0:
            return None
        value, parts = Head(value, first.stop), (slice(None), *rest)
        if not rest:
            return value
    return RowOp(operator.getitem, (value, parts), {}, None, view=True)


def _is_basic(part: object) -> bool:
    if isinstance(part, slice):
        ends = part.start, part.stop, part.step
        return all(end is None or isinstance(end, int | torch.SymInt) for end in ends)
    return part is None or part is ... or type(part) is int
