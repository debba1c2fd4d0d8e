"""The tracer of a forward pass on a batch, which computes only the rows that are needed."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from gpusample.core.reporting import warn_once
from gpusample.nn.operators.buffers import Buffers
from gpusample.nn.tracing import layers
from gpusample.nn.tracing.calls import Args, Function, Kwargs, operation
from gpusample.nn.tracing.evaluate import plan_steps, run_steps
from gpusample.nn.tracing.handles import Aliases, Handle
from gpusample.nn.tracing.lines import (
    current_line,
    current_module,
    format_line,
    module_label,
    names_in,
)
from gpusample.nn.tracing.nodes import Fill, Mixed, Node, Scatter, Slice, ancestry
from gpusample.nn.tracing.rows import Rows
from gpusample.nn.tracing.tensors import is_dense, is_on_host
from gpusample.nn.tracing.tracer import Tracer, Why
from gpusample.nn.trim import mixing
from gpusample.nn.trim.layout import BatchLayout
from gpusample.nn.trim.origins import Origins
from gpusample.nn.trim.planner import BatchPlanner
from gpusample.nn.trim.report import LayerCall, Report

_BRANCHES = {"__bool__", "__int__", "__float__", "item", "tolist"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm"}


class TrimTracer(Tracer):
    """One call of a model on one batch. With `surveys`, it notes what `exact=False` would do."""

    def __init__(
        self,
        modules: list[nn.Module],
        layout: BatchLayout,
        exact: bool,
        buffers: Buffers | None,
        surveys: bool,
    ) -> None:
        super().__init__(layout.counts(), modules[0].buffers)
        self._modules, self._layout, self._exact, self._pool = modules, layout, exact, buffers
        self.origins = Origins(layout, modules)
        self.report = Report(all(type(count) is int for count in layout.nodes.values()))
        self._survey = mixing.Survey() if surveys else None
        self._running: list[mixing.ModuleCall] = []
        self._counted = -1.0  # the number of the last node whose plain work is in the report
        self._is_mixing = False  # `exact=False` would not need what is being computed
        self._costly_line = "", 0  # the last for which a layer ran whole
        layout.promise_facts(self.indexes)

    def intercepted(self) -> list[nn.Module]:
        """Return the modules whose `forward` should go through `call`."""
        modules = [*filter(layers.is_intercepted, self._modules)]
        return (
            modules
            if self._exact and not self._survey
            else modules + mixing.candidates(self._modules)
        )

    def call(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.is_paused:
            return type(module).forward(module, *args, **kwargs)
        if not layers.is_intercepted(module):
            return self._call_candidate(module, args, kwargs)
        if not isinstance(module, MessagePassing):
            return layers.call_layer(self, module, args, kwargs)
        outer, self.layer = self.layer, LayerCall(module)
        self.report.notes.append(note := self.layer)
        try:
            return layers.call_layer(self, module, args, kwargs)
        finally:
            self.layer = outer
            if note.all_rows is None:
                note.why = self.stopped or note.why or "no rule covers its aggregation"

    def _call_candidate(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        work = self.report.plain
        call = self.quietly(mixing.read_call, self, module, args, kwargs) if self.defers else None
        if call is None:
            return type(module).forward(module, *args, **kwargs)
        self._running.append(call)
        try:
            out = type(module).forward(module, *args, **kwargs)
            if call.node and self._survey:
                call.node.row_work = (self.report.plain - work) // call.rows
                self.quietly(self._survey.replace, self.opened(out, []), call.node)
            return out
        except mixing.Mixes as signal:
            if signal.call is not call or call.node is None:
                raise
            self.report.plain = work + call.node.plain_work
            return self.handle(call.node)
        finally:
            self._running.pop()

    def before_computing(self, nodes: Sequence[Node]) -> None:
        if self._running and not all(node.whole or type(node) is Fill for node in nodes):
            self._note_mixing()

    def _note_mixing(self) -> None:
        """Find the innermost running module that can take the kept rows in place of all."""
        for call in reversed(self._running):
            if not call.is_tried:
                call.is_tried, call.node = True, self.quietly(mixing.as_mixed, self, call)
            if call.node and self._survey:
                self._survey.has_mixed = True
                self._survey.copied([call.node])
                return
            if call.node:
                raise mixing.Mixes(call)

    def handle(self, node: Node, aliases: Aliases | None = None) -> Handle:
        self._count(node)
        return super().handle(node, aliases)

    def made(self, node: Node, function: Function) -> None:
        self._count(node)
        if type(node) is Scatter and self._running and node.rows < node.index.length:
            self._note_mixing()  # in a module without edges, it pools
        elif type(node) is Mixed and self._exact:
            if self._survey:
                self._survey.has_mixed = True
            self._is_mixing = True
            try:
                self.force([node], lambda: self.why(function))
            finally:
                self._is_mixing = False

    def origin_of(self, node: Node) -> object:
        return self.origins.of_node(node)

    def _count(self, node: Node) -> None:
        for new in ancestry([node], after=self._counted):
            if type(new) is Slice:  # whose length later scatters may have
                self.origins.of_node(new)
            self.report.add_plain(new.plain_work)
            if (
                isinstance(new, Scatter)
                and (note := new.site.layer)
                and note.all_rows is None
                and new.how != "assign"
            ):
                note.all_rows, note.all_edges, note.why = new.rows, new.index.length, ""
        self._counted = max(self._counted, node.number)

    def compute(self, nodes: Sequence[Node], why: Why) -> None:
        if self._survey:
            copies = self._survey.copied(nodes)
            if not (self._is_mixing or any(call.node for call in self._running)):
                self._survey.forced += copies
        before, reason = self.report.whole_layers, why()
        held = [*nodes, *(handle.node for handle in self.held())]
        planner = self._planner(held, self.report, self._exact, reason, False)
        steps = plan_steps([(node, Rows.between(0, node.rows)) for node in nodes], planner)
        run_steps(steps)
        for node, _ in steps:
            if node.whole:
                self.origins.note(node.tensor, self.origins.of_node(node))
                node.inputs = node.inputs if node.is_view else ()
        if self.layer is not None and self.layer.all_rows is None:
            self.layer.why = self.layer.why or reason
        if self.report.whole_layers > before:
            self._costly_line = current_line()

    def finish(self, wanted: list[tuple[Node, Rows]]) -> float | None:
        """Compute the rows of the output. Returns the share of the work that a survey has found."""
        nodes, share = [node for node, _ in wanted], None
        if self._survey and self._survey.has_mixed:
            needs = [(own, Rows.between(0, own.rows)) for own in self._survey.forced]
            needs += zip(self._survey.copied(nodes), [rows for _, rows in wanted], strict=True)
            share = self._dry_share(needs)
        self._survey = None
        steps = plan_steps(wanted, self._planner(nodes, self.report, self._exact, "", True))
        run_steps(steps, {node.number for node in nodes})
        return share

    def _dry_share(self, needs: list[tuple[Node, Rows]]) -> float:
        report, kept = Report(), [node for node, _ in needs]
        for node in ancestry(kept):
            node.site = node.site._replace(layer=None)
        plan_steps(needs, self._planner(kept, report, False, "", False))
        report.plain = self.report.plain
        report.add_done(("", 0), self.report.at_once)
        return report.share

    def _planner(
        self, kept: list[Node], report: Report, exact: bool, why: str, last: bool
    ) -> BatchPlanner:
        return BatchPlanner(kept, report, exact, self._may_read, self._pool, why, last)

    def _may_read(self, ids: Tensor) -> bool:
        has_waited = self.indexes.has_waited or self._layout.has_other_edges
        return not self._layout.fixed and (is_on_host(ids) or has_waited)

    def run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        name = operation(function).name
        if name in _BRANCHES and self._costly_line[0] and self._costly_line == current_line():
            warn_once(
                f"trim cannot trace {self._name} past {format_line(self._costly_line)}, where "
                "Python reads a tensor's value. The layers before that line run whole."
            )
        result = function(*args, **kwargs)
        self.origins.follow(function, args, kwargs, result)
        if is_dense(result) and result.dim() > 1 and result.is_floating_point():
            self._count_at_once(name, args, result)
        return result

    def _count_at_once(self, name: str, args: Args, result: Tensor) -> None:
        if result._base is None and not (args and result is args[0]):
            work = result.numel() * (args[0].size(-1) if name in _PRODUCTS and args else 1)
            self.report.add_plain(work)
            self.report.add_done(current_line(), work)
            if not any(call.node for call in self._running):
                self.report.at_once += work

    def run_foreign(self, reason: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        before = self.report.whole_layers
        line = format_line(current_line())
        result = super().run_foreign(f"{reason}, at {line}", function, args, kwargs)
        if self.report.whole_layers > before:
            warn_once(
                f"trim cannot trace {self._name} past {line}, where {reason}. "
                "The layers before that line run whole."
            )
        return result

    def stop(self, why: str) -> None:
        if not self.stopped:
            why = f"{why}, at {format_line(current_line())}"
            warn_once(f"trim cannot trace {self._name}, so it runs whole: {why}")
        super().stop(why)

    def why(self, function: Function) -> str:
        module, model = current_module(), self._modules[0]
        place = (
            ""
            if module is None or module is model
            else f" in {module_label(module, names_in(model))}"
        )
        return f"{operation(function).name}{place} needs all rows, at {format_line(current_line())}"

    @property
    def _name(self) -> str:
        return type(self._modules[0]).__name__
