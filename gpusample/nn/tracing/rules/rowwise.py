"""Rules for calls of which each row depends on the same row of their arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpusample.nn.tracing.calls import POINTWISE, Call, Function, leader, rule, spares_rows
from gpusample.nn.tracing.nodes import Mixed, Node, RowOp, resized
from gpusample.nn.tracing.tensors import find_nested, is_dense, is_same_size, map_nested

_KINDS = {
    **dict.fromkeys(["add", "__add__", "__radd__"], "add"),
    **dict.fromkeys(["mul", "multiply", "__mul__", "__rmul__"], "mul"),
    **dict.fromkeys(["div", "divide", "true_divide", "__truediv__", "__div__"], "div"),
}
_RANDOM = "rand_like randn_like bernoulli normal rrelu"
# torch does not tag these as pointwise in every release.
_UNTAGGED = """absolute arccos arcsin arctan celu clip divide elu expit fix floor_divide gelu
    greater greater_equal hardshrink hardsigmoid hardswish hardtanh isclose isfinite leaky_relu less
    less_equal log_sigmoid masked_fill mish multiply negative not_equal relu6 rsub selu softplus
    softshrink softsign subtract tanhshrink threshold _threshold true_divide"""
_OPERATORS = """add radd sub rsub mul rmul truediv rtruediv div rdiv floordiv rfloordiv mod rmod pow
    rpow neg pos abs invert and rand or ror xor rxor eq ne lt le gt ge"""
_REDUCTIONS = """sum nansum mean nanmean prod amax amin aminmax argmax argmin logsumexp std var
    std_mean var_mean any all median nanmedian count_nonzero cumsum cumprod cummax cummin
    logcumsumexp flip"""
# The place of each function's dimensions, and their default. None stands for all of them.
_DIMS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(_REDUCTIONS.split(), (1, None)),
    **dict.fromkeys(["norm", "vector_norm", "roll"], (2, None)),
    **dict.fromkeys(["glu", "sort", "argsort", "mode"], (1, -1)),
    **dict.fromkeys(["topk", "kthvalue", "diff"], (2, -1)),
    "normalize": (2, 1),
}
# How many of the last dimensions each function works on.
_TRAILING = {
    **dict.fromkeys(["max_pool1d", "avg_pool1d", "adaptive_max_pool1d", "adaptive_avg_pool1d"], 1),
    **dict.fromkeys(["max_pool2d", "avg_pool2d", "adaptive_max_pool2d", "adaptive_avg_pool2d"], 2),
    **dict.fromkeys(["tril", "triu"], 2),
}


def aligned(call: Call, operands: Sequence[Any]) -> tuple[list[Any], Node] | None:
    """Return broadcast operands, with nodes for those that have the rows, and the leading one."""
    lead = leader(operands)
    if lead is None:
        return None
    from_end, result = lead.ndim - lead.axis, [*operands]
    for place, operand in enumerate(operands):
        if operand is lead:
            continue
        if isinstance(operand, Node) or is_dense(operand):
            size = operand.shape[-from_end] if operand.ndim >= from_end else None
            if size is not None and size == lead.rows:
                result[place] = call.along(operand, operand.ndim - from_end)
            elif size is None or size == 1:
                result[place] = call.real(operand)
            else:
                return None
        elif getattr(operand, "shape", None) or isinstance(operand, Tensor | list | tuple):
            return None
    return result, lead


@rule(f"{POINTWISE} {_UNTAGGED} {_RANDOM} clone")
@rule(" ".join(f"__{name}__" for name in _OPERATORS.split()))
def pointwise(call: Call) -> Any:
    """Put off a call that works element by element on broadcast operands."""
    kind, args = _KINDS.get(call.name, ""), call.args
    if len(args) == 2 and kind in ("mul", "div") and is_dense(args[1]):
        args = args[0], _unexpanded(args[1], args[0])
    if not (both := aligned(call, [*args, *call.kwargs.values()])):
        return None
    operands = both[0][: len(args)]
    named = dict(zip(call.kwargs, both[0][len(args) :], strict=True))
    node = call.row_op(call.function, operands, named, is_random=call.name in _RANDOM.split())
    if type(node) is RowOp and node.sample is both[1].sample:  # as `+x` gives `x` itself
        return both[1]
    if kind and type(node) is RowOp and len(operands) == 2 and not named:
        places = iter(range(2))
        node.detail = [next(places) if isinstance(own, Node) else (own,) for own in operands]
        node.kind = kind if node.sample.is_floating_point() else ""
    return node


def _unexpanded(tensor: Tensor, other: Any) -> Tensor:
    """Undo the `expand_as` of a factor, so that it is seen to be narrow."""
    if isinstance(other, Node) and tensor.shape == other.shape:
        for dim, stride in enumerate(tensor.stride()):
            if is_same_size(stride, 0) and dim != other.axis and tensor.size(dim):
                tensor = tensor.narrow(dim, 0, 1)
    return tensor


@rule("relu")
def _relu(call: Call) -> Any:
    return call.like_first("relu")


@rule("where")
def _where(call: Call) -> Any:
    return pointwise(call) if len(call.args) + len(call.kwargs) == 3 else None


@rule("dropout alpha_dropout dropout1d dropout2d dropout3d feature_alpha_dropout")
def _dropout(call: Call) -> Any:
    rate = call.get(1, "p", default=0.5)
    if rate == 0 or not call.get(2, "training", "train"):
        return call.args[0]
    if call.name not in ("dropout", "alpha_dropout") and call.args[0].axis:  # it drops channels
        return None
    node = (
        call.like_first("dropout") if call.name == "dropout" and 0 < rate < 1 else call.of_first()
    )
    if node is not None:
        node.is_random, node.detail = True, rate
    return node


@rule("to type type_as float double half bfloat16 long int bool cpu cuda", starts=False)
def _conversion(call: Call) -> Any:
    x = call.args[0]
    if call.name == "type" and call.get(1, "dtype") is None:
        return None
    return (
        x if call.function(x.sample, *call.args[1:], **call.kwargs) is x.sample else call.of_first()
    )


@rule(" ".join(_DIMS))
def along_dims(call: Call) -> Any:
    """Put off a reduction, a scan or a sort, unless it runs along the rows."""
    x, (place, default) = call.args[0], _DIMS.get(call.name, (1, None))
    dims = call.get(place, "dim", "dims", "axis", default=default)
    if call.name == "flip" and len(call.args) > 2:
        dims = call.args[1:]
    if not spares_rows(dims, x) or find_nested((call.args[1:], call.kwargs), (Node, Tensor)):
        return None
    node = call.of_first()
    if call.name == "sum" and node and type(dims) is int and node.sample.dtype == x.sample.dtype:
        if x.kind == "stack" and dims % x.ndim == x.detail and node.ndim < x.ndim:
            node.kind = "stacked_sum"
        elif dims % x.ndim == x.ndim - 1:
            node.kind = "sum"
    return node


@rule("softmax log_softmax softmin")
def _softmax(call: Call) -> Any:
    x, dim = call.args[0], call.get(1, "dim", "axis")
    if dim is None:  # torch's own choice, of which it warns
        dim = 0 if x.ndim in (1, 3) else 1
    return call.of_first() if spares_rows(dim, x) else None


@rule("gumbel_softmax")
def _gumbel_softmax(call: Call) -> Any:
    is_by_row = spares_rows(call.get(4, "dim", default=-1), call.args[0])
    return call.of_first(is_random=True) if is_by_row else None


@rule("renorm")
def _renorm(call: Call) -> Any:
    """Put off `renorm` if its `dim`, which the norms are not taken over, has the rows."""
    x = call.args[0]
    return call.of_first() if call.get(2, "dim") % x.ndim == x.axis else None


@rule("max min")
def _extreme(call: Call) -> Any:
    return pointwise(call) if isinstance(call.get(1, "other"), Tensor | Node) else along_dims(call)


@rule("cosine_similarity pairwise_distance cross vecdot")
def _of_two_along_dims(call: Call) -> Any:
    default = {F.cosine_similarity: 1, torch.cross: None, Tensor.cross: None}.get(call.function, -1)
    dim = -1 if call.name == "pairwise_distance" else call.get(2, "dim", default=default)
    both = aligned(call, call.args[:2]) if len(call.args) > 1 and type(dim) is int else None
    if not both:
        return None
    rank, lead = max(operand.ndim for operand in both[0]), both[1]
    if dim % rank - rank == lead.axis - lead.ndim:
        return None
    return call.row_op(call.function, [*both[0], *call.args[2:]], call.kwargs)


@rule(" ".join([*_TRAILING, "layer_norm rms_norm pad"]))
def _trailing(call: Call) -> Any:
    x, count = call.args[0], _TRAILING.get(call.name)
    if call.name == "pad":
        count = len(call.get(1, "pad")) // 2
    elif count is None:
        count = len(call.get(1, "normalized_shape"))
    if x.axis >= x.ndim - count:
        return None
    if "pool" in call.name and not x.axis:
        return call.on_rows({0: 0}, function=_padded(call.function, [0], [0, 0]))
    return call.of_first()


@rule("group_norm prelu conv1d conv2d conv3d conv_transpose1d conv_transpose2d")
def _by_sample(call: Call) -> Any:
    x, is_convolution = call.args[0], call.name.startswith("conv")
    if x.axis or (is_convolution and x.ndim != call.get(1, "weight").ndim):
        return None
    node = call.of_first()
    if node and is_convolution:
        node.row_work = node.width * node.tensors[0][0].numel()
    return node


@rule("instance_norm")
def _instance_norm(call: Call) -> Any:
    """Put off an instance norm. One that updates running statistics never gets here."""
    if call.function is not F.instance_norm or call.args[0].axis:
        return None
    return call.on_rows({0: 0}, function=_padded(call.function, [0], [0]))


@rule("cdist")
def _cdist(call: Call) -> Any:
    x = call.args[0]
    return call.of_first() if x.axis == x.ndim - 2 else None


@rule("bucketize")
def _bucketize(call: Call) -> Any:
    return call.of_first()


@rule("index_fill")
def _index_fill(call: Call) -> Any:
    return call.of_first() if spares_rows(call.get(1, "dim"), call.args[0]) else None


@rule("one_hot")
def _one_hot(call: Call) -> Any:
    return call.of_first() if call.get(1, "num_classes", default=-1) > 0 else None


@rule("cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits")
@rule("mse_loss l1_loss smooth_l1_loss huber_loss")
def _loss(call: Call) -> Any:
    is_by_row = call.kwargs.get("reduction") == "none" and len(call.args) == 2
    has_weights = find_nested(call.kwargs, (Node, Tensor))
    if not is_by_row or has_weights or call.args[0].axis:
        return None
    x, target = call.args
    has_classes = call.name in ("cross_entropy", "nll_loss")
    is_aligned = x.ndim > 1 if has_classes else x.shape == target.shape
    return call.on_rows({0: 0, 1: 0}) if is_aligned else None


@rule("batch_norm")
def _batch_norm(call: Call) -> Any:
    x = call.args[0]
    if call.function is not F.batch_norm or x.axis == 1:
        return None
    if not call.get(5, "training"):
        return call.of_first()
    statistics, rest, named = call.real((call.args[1:3], call.args[3:], call.kwargs))

    def normalise(statistics: Sequence[Tensor | None], rows: Tensor) -> Tensor:
        mean, variance = statistics
        return F.batch_norm(rows, mean, variance, *rest, **named)

    again, tensors = functools.partial(normalise, (None, None)), find_nested((rest, named), Tensor)
    compute = functools.partial(normalise, statistics)
    node = Mixed(call.site, compute, [x], again(x.sample), x.axis, tensors)
    node.again = again
    return node


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell bilinear")
def _cell(call: Call) -> Any:
    if any(x.ndim < 2 for x in find_nested(call.args[:2], (Node, Tensor))) or len(call.args) < 3:
        return None
    return _with_weights(
        call.on_rows({0: 0, 1: 0}, function=_padded(call.function, [0, 0], [0, 0]))
    )


@rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(call: Call) -> Any:
    if len(call.args) != 9 or type(call.args[3]) is not bool:  # a packed sequence
        return None
    x, (rate, training, _, batch_first) = call.args[0], call.args[5:]
    axis = 0 if batch_first else 1
    if (rate and training) or getattr(x, "axis", axis) != axis:
        return None
    function = _padded(call.function, [axis, 1], [axis, 1, 1])
    return _with_weights(call.on_rows({0: axis, 1: 1}, function=function), x.shape[1 - axis])


@rule("scaled_dot_product_attention")
def _attention(call: Call) -> Any:
    if len(call.args) < 3 or not (lead := leader(call.args[:3])):
        return None
    if call.get(3, "attn_mask") is not None or any(x.ndim != lead.ndim for x in call.args[:3]):
        return None
    if lead.axis == lead.ndim - 1 or (call.kwargs.get("enable_gqa") and lead.axis == lead.ndim - 3):
        return None
    function = _padded(call.function, [lead.axis] * 3, [lead.axis])
    is_random = bool(call.get(4, "dropout_p"))
    node = call.on_rows(dict.fromkeys(range(3), lead.axis), function=function, is_random=is_random)
    return _mixed(node) if node and lead.axis == lead.ndim - 2 else node


@rule("multi_head_attention_forward")
def _multi_head_attention(call: Call) -> Any:
    lead, named = leader(call.args[:3]), call.kwargs
    is_random = bool(call.args[10] and named.get("training", True))
    masks = [named.get(key) for key in ("attn_mask", "static_k", "static_v")]
    if lead is None or lead.axis == lead.ndim - 1 or any(mask is not None for mask in masks):
        return None
    has_weights = named.get("need_weights", True)
    if has_weights and (is_random or lead.axis == 0):  # they would not match the output
        return None
    padded = _padded(call.function, [lead.axis] * 3, [lead.axis, 0])
    axis = lead.axis

    def function(*args: Any, **kwargs: Any) -> Any:
        return padded(*args, **kwargs | ({} if args[0].size(axis) else {"key_padding_mask": None}))

    axes: dict[int | str, int] = {"key_padding_mask": lead.ndim - 2 - axis}
    nodes = call.on_rows(
        axes | dict.fromkeys(range(3), axis), function=function, is_random=is_random
    )
    nodes = _with_weights(nodes, lead.width // lead.shape[-1])
    return (_mixed(nodes[0]), None) if nodes and lead.axis == 0 else nodes


def _mixed(node: RowOp) -> Mixed:
    """Return an attention whose sequence is the rows."""
    mixed = Mixed(node.site, node.function, node.inputs, node.sample, node.axis, node.tensors)
    mixed.row_work = node.row_work
    return mixed


def _with_weights(result: Any, uses: int = 1) -> Any:
    """Count the products with a call's weights, of which each row has so many, as its work."""
    first = result[0] if isinstance(result, tuple) else result
    if first:
        first.row_work = uses * sum(tensor.numel() for tensor in first.tensors)
    return result


def _padded(function: Function, axes: Sequence[int], result_axes: Sequence[int]) -> Function:
    """Return a function that also takes no rows, as some of torch's do not."""

    def one_row(axis: int, tensor: Tensor) -> Tensor:
        return torch.cat([tensor, tensor.new_zeros(resized(tensor.shape, axis, 1))], axis)

    def compute(*args: Any, **kwargs: Any) -> Any:
        if args[0].size(axes[0]):
            return function(*args, **kwargs)
        pairs = zip(args, axes, strict=False)
        padded = [
            map_nested(part, Tensor, functools.partial(one_row, axis)) for part, axis in pairs
        ]
        out = function(*padded, *args[len(axes) :], **kwargs)
        if isinstance(out, Tensor):
            return out.narrow(result_axes[0], 0, 0)
        parts = zip(out, result_axes, strict=False)
        return tuple(None if part is None else part.narrow(axis, 0, 0) for part, axis in parts)

    return compute
