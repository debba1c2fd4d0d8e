"""Rules for products of dense tensors."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpusample.nn.tracing.calls import Call, rule
from gpusample.nn.tracing.nodes import Linear, Node
from gpusample.nn.tracing.rules.edges import sparse_product
from gpusample.nn.tracing.tensors import is_dense

Labels = Sequence[Hashable]  # a name for each dimension, as in einsum


@rule("linear")
def _linear(call: Call) -> Any:
    x = call.args[0]
    if not isinstance(x, Node) or x.axis == x.ndim - 1:
        return None
    weight, bias = call.real((call.get(1, "weight"), call.get(2, "bias")))
    if not is_dense(weight) or not (bias is None or (is_dense(bias) and bias.dim() <= 1)):
        return None
    if x.ndim == weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return Linear(call.site, x, weight, bias)
    node = call.of_first()
    if node:
        node.row_work = node.width * x.shape[-1]
    return node


@rule("matmul __matmul__ __rmatmul__ mm bmm mv spmm _sparse_mm")
def _matmul(call: Call) -> Any:
    first, second, *rest = call.args
    if call.name == "__rmatmul__":
        first, second = second, first
    if isinstance(first, Tensor) and first.layout != torch.strided:
        return sparse_product(call, first, second, call.get(2, "reduce", default="sum"))
    if rest or call.kwargs or (call.name in ("mm", "spmm", "_sparse_mm") and first.ndim != 2):
        return None
    if isinstance(first, Node) and first.ndim == second.ndim == 2 and not first.axis:
        weight = call.real(second)
        return Linear(call.site, first, weight.t(), None) if is_dense(weight) else None
    left = [*range(2 - first.ndim, 0), "row", "inner"][-first.ndim :]
    right = [*range(2 - second.ndim, 0), "inner", "column"] if second.ndim > 1 else ["inner"]
    kept = {*left, *right} - {"inner"}
    return _contraction(call, torch.matmul, [], [first, second], [left, right], kept)


@rule("addmm baddbmm")
def _addmm(call: Call) -> Any:
    bias, x, weight = call.args
    bias_dtype = bias.sample.dtype if isinstance(bias, Node) else bias.dtype
    beta, alpha = call.kwargs.get("beta", 1), call.kwargs.get("alpha", 1)
    product = beta != 0 and call.other(torch.matmul, x, weight)  # 0 would ignore even a NaN
    if not product or product.sample.dtype != bias_dtype:
        return None
    product = product if alpha == 1 else call.other(torch.mul, product, alpha)
    return call.other(torch.add, product, bias, **({} if beta == 1 else {"alpha": beta}))


@rule("einsum")
def _einsum(call: Call) -> Any:
    equation, *operands = call.args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = [*operands[0]]
    if not isinstance(equation, str):
        return None
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    labels = []
    for term, operand in zip(inputs.split(","), operands, strict=True):
        before, _, after = term.partition("...")
        labels.append([*before, *range(len(before) + len(after) - operand.ndim, 0), *after])
    kept: set[Hashable] = {*output} if arrow else {own for own in inputs if inputs.count(own) == 1}
    if "..." in output or not arrow:
        kept |= {label for own in labels for label in own if type(label) is int}
    if len(labels) == 1 and kept.issuperset(labels[0]):  # the result is a view
        return None
    return _contraction(call, torch.einsum, [equation], operands, labels, kept)


@rule("outer inner tensordot")
def _tensordot(call: Call) -> Any:
    first, second = call.args[:2]
    implied = {"outer": 0, "inner": ([-1], [-1])}
    dims: Any = implied.get(call.name, call.get(2, "dims", default=2))
    left, right = [*range(first.ndim)], [*range(first.ndim, first.ndim + second.ndim)]
    pairs = zip(*((range(-dims, 0), range(dims)) if type(dims) is int else dims), strict=True)
    for own, other in pairs:
        right[other] = left[own]
    function = functools.partial(torch.tensordot, dims=dims)
    return _contraction(call, function, [], [first, second], [left, right], {*left} ^ {*right})


def _contraction(
    call: Call,
    function: Any,
    before: list[Any],
    operands: list[Any],
    labels: Sequence[Labels],
    kept: set[Hashable],
) -> Node | None:
    """Return a product of which each row takes the same row of the operands that have it."""
    pairs = [*zip(operands, labels, strict=True)]
    leads = [(x, own[x.axis]) for x, own in pairs if isinstance(x, Node) and own[x.axis] in kept]
    if not leads:
        return None
    lead, label = min(leads, key=lambda pair: pair[0].whole)
    if any(own.count(label) > 1 for own in labels):
        return None
    converted = []
    sizes: dict[Hashable, int] = {}
    for x, own in pairs:
        has_rows = label in own and x.shape[own.index(label)] == lead.rows
        if label in own and not has_rows and x.shape[own.index(label)] != 1:
            return None
        converted.append(call.along(x, own.index(label)) if has_rows else call.real(x))
        sizes |= {name: size for name, size in zip(own, x.shape, strict=True) if name != label}
    return call.row_op(function, [*before, *converted], {}, row_work=math.prod(sizes.values()))
