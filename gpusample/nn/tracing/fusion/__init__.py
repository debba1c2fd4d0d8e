"""Plans several nodes as one step, wherever that spares a tensor or a pass over memory.

Nodes mirror the model's own calls, so a pattern is found whoever wrote the layer. A fusion that
does not apply returns None, and the node then plans itself.
"""

from collections.abc import Callable
from typing import Any

from gpusample.nn.tracing.fusion.attention import plan_row_sums, plan_scores
from gpusample.nn.tracing.fusion.dense import plan_activation, plan_affine
from gpusample.nn.tracing.fusion.messages import plan_scatter
from gpusample.nn.tracing.nodes import Node, Step
from gpusample.nn.tracing.planner import Planner
from gpusample.nn.tracing.rows import Rows

_FUSIONS: dict[str, Callable[[Any, Rows, Planner], Step | None]] = {
    "scatter": plan_scatter,
    **dict.fromkeys(["linear", "add", "stacked_sum"], plan_affine),
    **dict.fromkeys(["relu", "dropout"], plan_activation),
    "sum": plan_row_sums,
    "scores": plan_scores,
}


def plan(node: Node, rows: Rows, planner: Planner) -> Step:
    """Return the step that computes at least some rows of a node."""
    fusion = _FUSIONS.get(node.kind)
    return (fusion and fusion(node, rows, planner)) or node.plan(rows, planner)
