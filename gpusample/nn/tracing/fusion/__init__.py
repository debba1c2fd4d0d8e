"""Plans several nodes as one step, wherever that spares a tensor or a pass over memory.

Nodes mirror the model's own calls, so a pattern is found whoever wrote the layer. A fusion that
does not apply returns None, and the node then plans itself.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gpusample.nn.tracing.fusion.attention import plan_row_sums, plan_scores
from gpusample.nn.tracing.fusion.dense import plan_activation, plan_affine
from gpusample.nn.tracing.fusion.messages import plan_scatter
from gpusample.nn.tracing.nodes import Node, Step, base_of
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
    if not (step := fusion and fusion(node, rows, planner)):
        return node.plan(rows, planner)
    return _on_copies(step) if node.sample.requires_grad else step


def _on_copies(step: Step) -> Step:
    """Return a step that copies the rows which the model may yet write into.

    A fused step saves those rows for its backward pass, where the model saves what it has gathered.
    """
    compute, shared = step.compute, [base_of(source).is_shared for source, _ in step.needs]
    if not any(shared):
        return step

    def on_copies(*tensors: Tensor) -> Tensor:
        pairs = zip(tensors, shared, strict=True)
        return compute(*(tensor.clone() if is_shared else tensor for tensor, is_shared in pairs))

    return step._replace(compute=on_copies)
