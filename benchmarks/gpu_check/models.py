"""Whether `trim` and `inference` compute what the plain model does, in the precisions people use.

The truth is the plain model in float64. The error of each result may be a few times that of the
plain model at the same precision. Activations are smooth, because a ReLU that rounding switches
off would change a gradient by more than rounding.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GAT, GCN, GIN, GraphConv, GraphSAGE, to_hetero

from benchmarks.harness import contenders, graphs
from benchmarks.harness.model import on_all_nodes
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.workload import Workload
from gpusample import inference, trim

_SHARE = 0.02  # of the graphs, so that the plain model can run on all nodes in float64
_WIDTH, _CLASSES = 64, 8
# The autocast dtype, and the error that is always allowed, relative to a result's largest value.
_PRECISIONS = {"float32": (None, 1e-4), "bfloat16 autocast": (torch.bfloat16, 2e-2)}
_TIMES_THE_PLAIN_ERROR = 4
Results = dict[str, Tensor]


class LearnedWeights(nn.Module):
    """A model whose edge weights need a gradient. Under autocast they and the rows are bfloat16."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.encoder, self.gate = nn.Linear(features, _WIDTH), nn.Linear(1, 1)
        self.first, self.second = GraphConv(_WIDTH, _WIDTH, "mean"), GraphConv(_WIDTH, _CLASSES)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        weights = self.gate(edge_attr).sigmoid().view(-1)
        hidden = functional.elu(self.first(self.encoder(x), edge_index, weights))
        return self.second(hidden, edge_index, weights)


def run(options: Options, report: Report) -> None:
    """Check on a GPU that trim and inference give the plain model's outputs and gradients."""
    checked = []
    with report.section("graphs", "The graphs") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.twin_folder(options, _SHARE))
        workload.data.edge_attr = torch.rand(workload.data.num_edges, 1)
        report.describe(workload)
        typed = graphs.mag_with_features(dataclasses.replace(options, scale=options.scale * _SHARE))
        section.notes.append(f"to_hetero runs on a {typed}.")
        features, metadata = workload.data.num_features, typed.data.metadata()
        for kind in (GraphSAGE, GCN, GIN, GAT):
            checked.append(
                (kind.__name__, kind(features, _WIDTH, 3, _CLASSES, act="elu"), workload)
            )
        checked.append(("GraphConv with learned edge weights", LearnedWeights(features), workload))
        untyped = GraphSAGE(typed.data["paper"].num_features, _WIDTH, 2, _CLASSES, act="elu")
        checked.append(("to_hetero GraphSAGE", to_hetero(untyped, metadata), typed))

    for name, network, workload in checked:
        for key, check in (("trim", _check_trim), ("inference", _check_inference)):
            with report.section(f"{key} {name}", f"{name} through {key}") as section:
                check(section, network.to(options.device), workload, options.device)


def _check_trim(
    section: Section, network: nn.Module, workload: Workload, device: torch.device
) -> None:
    def first_batch(**arguments: Any) -> Any:
        return next(iter(workload.loader(device, seed=0, prefetch=0, **arguments)))

    def plain(model: nn.Module, graph: Any) -> Results:
        return _with_gradients(model, _plain_call(model, graph, workload)[: workload.batch_size])

    def trimmed(**arguments: Any) -> Results:
        out = trim(network)(first_batch(**arguments))
        return _with_gradients(network, out[workload.seed_type] if workload.seed_type else out)

    candidates = {
        "a plain batch": trimmed,
        'defer="x"': lambda: trimmed(defer="x"),
        'defer="x" and pad=True': lambda: trimmed(defer="x", pad=True),
    }
    _compare(section, network, first_batch(), plain, candidates)


def _check_inference(
    section: Section, network: nn.Module, workload: Workload, device: torch.device
) -> None:
    @torch.no_grad()
    def plain(model: nn.Module, graph: Any) -> Results:
        return {"the output": _plain_call(model, graph, workload)}

    def layer_by_layer() -> Results:
        out: Any = inference(network, workload.data, progress=False)
        return {"the output": out[workload.seed_type] if workload.seed_type else out}

    whole = copy.copy(workload.data).to(device)
    _compare(section, network, whole, plain, {"the whole graph": layer_by_layer})


def _plain_call(model: nn.Module, graph: Any, workload: Workload) -> Tensor:
    if isinstance(model, LearnedWeights):
        return model(graph.x, graph.edge_index, graph.edge_attr)
    return on_all_nodes(model, graph, workload)


def _with_gradients(model: nn.Module, out: Tensor) -> Results:
    names, weights = zip(*model.named_parameters(), strict=True)
    with torch.autocast("cuda", enabled=False):
        loss = (out.double() + 1).square().mean()
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    named = {f"the gradient of {name}": own for name, own in zip(names, gradients, strict=True)}
    return {"the output": out.detach(), **named}


def _compare(
    section: Section,
    network: nn.Module,
    graph: Any,
    plain: Callable[[nn.Module, Any], Results],
    candidates: dict[str, Callable[[], Results]],
) -> None:
    widened = copy.copy(graph).apply(lambda t: t.double() if t.is_floating_point() else t)
    truth = plain(copy.deepcopy(network).double(), widened)
    for precision, (dtype, allowed) in _PRECISIONS.items():
        for name, candidate in candidates.items():
            with torch.autocast("cuda", dtype) if dtype else contextlib.nullcontext():
                usual, errors = _errors(plain(network, graph), truth), _errors(candidate(), truth)
            for key, error in errors.items():
                if not error <= max(allowed, _TIMES_THE_PLAIN_ERROR * usual[key]):
                    raise RuntimeError(
                        f"in {precision}, on {name}, {key} has an error of {error:.2g}, where the "
                        f"plain model's has {usual[key]:.2g}"
                    )
            detail = f"the plain model's is {max(usual.values()):.2g}"
            section.add(f"{precision}, {name}", [max(errors.values())], "largest error", detail)


def _errors(found: Results, truth: Results) -> dict[str, float]:
    """Return each result's largest error, relative to its largest true value."""
    errors = {}
    for key, exact in truth.items():
        if found[key].shape != exact.shape:
            raise RuntimeError(f"{key} has the shape {found[key].shape}, not {exact.shape}")
        difference = (found[key].to(exact) - exact).abs().max()
        errors[key] = float(difference / exact.abs().max().clamp(min=1e-30))
    return errors
