"""Modules that mix their rows without edges, such as graph norms and global attention.

With `exact=False`, such a module is put off as a whole, and is later given the rows that are kept.
An exact call can note the same on the side, to tell the user what `exact=False` would save.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing, aggr

from gpusample.nn.tracing.calls import Args, Kwargs
from gpusample.nn.tracing.modules import frozen_copy, is_hooked, walk
from gpusample.nn.tracing.nodes import Mixed, Node, ancestry
from gpusample.nn.tracing.rows import Rows
from gpusample.nn.tracing.tensors import PLAIN, find_nested, is_dense, map_nested
from gpusample.nn.tracing.tracer import Tracer

_TRIAL_ROWS = 3


def candidates(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the modules that have a `forward` of their own and no message passing inside."""

    def is_candidate(module: nn.Module) -> bool:
        if type(module).__module__.startswith("torch.") or isinstance(module, aggr.Aggregation):
            return False
        parts = walk(module)
        if any(isinstance(part, MessagePassing) for part in parts):
            return False
        return not any(map(is_hooked, parts[1:]))

    return [module for module in modules[1:] if is_candidate(module)]


@dataclass(eq=False)
class ModuleCall:
    """A running call of a candidate, all of whose tensors have the same rows."""

    module: nn.Module
    form: tuple[Args, Kwargs]  # with nodes for its tensors
    rows: int
    is_tried: bool = False
    node: Mixed | None = None  # if it has been found to mix rows


class Mixes(BaseException):
    """Ends a module's `forward`, past any `except Exception`, so that it can be put off whole."""

    def __init__(self, call: ModuleCall) -> None:
        self.call = call


def read_call(tracer: Tracer, module: nn.Module, args: Args, kwargs: Kwargs) -> ModuleCall | None:
    """Return a record of a module's call, or None unless all its tensors have the same rows."""
    parts = [tracer.opened(part, []) for part in (*args, *kwargs.values())]
    tensors = [part for part in parts if not isinstance(part, PLAIN)]
    if not tensors or not all(isinstance(t, Node) or (is_dense(t) and t.dim()) for t in tensors):
        return None
    rows = tensors[0].shape[0]
    if not tracer.is_count(rows) or any(
        t.shape[0] != rows or getattr(t, "axis", 0) for t in tensors
    ):
        return None
    form = map_nested(
        tracer.opened((tuple(args), kwargs), []), Tensor, lambda t: tracer.constant(t, 0)
    )
    return ModuleCall(module, form, rows) if rows > _TRIAL_ROWS else None


def as_mixed(tracer: Tracer, call: ModuleCall) -> Mixed | None:
    """Return a call as one node, if a trial on a few rows gives as many."""
    nodes: list[Node] = find_nested(call.form, Node)
    module = frozen_copy(call.module)
    form = map_nested(call.form, Node, lambda node: slice(nodes.index(node)))

    def compute(*tensors: Tensor, module: nn.Module = module) -> Any:
        args, kwargs = map_nested(form, slice, lambda place: tensors[place.stop])
        return type(module).forward(module, *args, **kwargs)

    def made_up(node: Node) -> Tensor:
        if node.whole:
            return node.read(Rows.between(0, _TRIAL_ROWS)).detach().clone()
        return node.sample.new_zeros((_TRIAL_ROWS, *node.shape[1:]))

    if any(map(nn.parameter.is_lazy, module.parameters())):
        return None
    try:
        with torch.no_grad(), torch.autocast(nodes[0].sample.device.type, enabled=False):
            out = compute(*map(made_up, nodes), module=frozen_copy(module).eval())
    except Exception:  # the module is then traced as usual
        return None
    if not is_dense(out) or out.shape[:1] != (_TRIAL_ROWS,) or not out.is_floating_point():
        return None
    weights, dtype = [*module.parameters()], out.dtype
    sample = out[:0].clone().requires_grad_(torch.is_grad_enabled())
    node = Mixed(tracer.site(), lambda *given: compute(*given).to(dtype), nodes, sample, 0, weights)
    node.row_work += sum(weight.numel() for weight in weights)
    return node


class Survey:
    """Copies of an exact call's nodes as they were before any was computed."""

    def __init__(self) -> None:
        self._copies: dict[float, Node] = {}
        self._outputs: dict[int, tuple[Node, Tensor]] = {}
        self.forced: list[Node] = []  # the copies that `exact=False` would compute whole too
        self.has_mixed = False

    def copied(self, nodes: Iterable[Node]) -> list[Node]:
        nodes = list(nodes)
        for node in ancestry(nodes):
            if node.number not in self._copies:
                other = self._copies[node.number] = copy.copy(node)
                other.inputs = [*map(self._copy_of, node.inputs)]
        return [*map(self._copy_of, nodes)]

    def _copy_of(self, node: Node) -> Node:
        if node.number in self._copies:
            return self._copies[node.number]
        return self._outputs.get(id(node.tensor), (node,))[0] if not node.axis else node

    def replace(self, output: Any, node: Mixed) -> None:
        """Let later copies read a module's own node in place of its output, a node or a tensor."""
        if getattr(output, "shape", None) == node.shape:
            (other,) = self.copied([node])
            other.row_work = node.row_work
            if isinstance(output, Node):
                self._copies[output.number] = other
            else:
                self._outputs[id(output)] = other, output
