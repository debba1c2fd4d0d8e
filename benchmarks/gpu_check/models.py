"""Whether `trim` and `inference` compute what the plain model does, in the precisions people use.

The truth is the plain model in float64. The error of each result may be a few times that of the
plain model at the same precision, and that of an output has a cap too. A ReLU that rounding
switches off would change a gradient by more than rounding. So activations are smooth, except in
one model, whose plain version is given the masks of ReLU and dropout that the kernel used.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GAT, GCN, GIN, GraphConv, GraphSAGE, MessagePassing, to_hetero
from torch_geometric.utils import softmax

from benchmarks.harness import contenders, graphs
from benchmarks.harness.gpu_metrics import counted_launches
from benchmarks.harness.model import on_all_nodes
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.workload import Workload
from gpusample import inference, trim
from gpusample.backends.layers import ActivationJob
from gpusample.nn.operators.sums import kernels_for

_SHARE = 0.02  # of the graphs, so that the plain model can run on all nodes in float64
_WIDTH, _CLASSES, _HEADS = 64, 8, 2
BY_HAND, WITH_DROPOUT = "Dot-product attention by hand", "GraphSAGE with ReLU and dropout"
_KERNELS = {BY_HAND: "edge_dots", WITH_DROPOUT: "activate"}  # which their checks must launch
# The autocast dtype, the error that is always allowed, and the most for an output. Errors are
# relative to a result's largest value. On a GPU, the plain model adds up a hub in bfloat16, which
# can make its own error as large as the result.
_PRECISIONS = {"float32": (None, 1e-4, 1e-3), "bfloat16 autocast": (torch.bfloat16, 2e-2, 5e-2)}
_TIMES_THE_PLAIN_ERROR = 4
# GAT's leaky ReLU is not smooth, and the gradients of its attention vectors are sums that nearly
# cancel. They may have this error in float32. In bfloat16, rounding alone moves them by a tenth or
# more, with or without trim, so they are not compared.
_ATTENTION_VECTOR, _ATTENTION_ERROR = ".att_", 1e-2
_OUTPUT, _RATE = "the output", 0.3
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


class DotConv(MessagePassing):
    """Attention by the dot product of an edge's ends, written by hand."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(aggr="sum", node_dim=0)
        self.query, self.value = (nn.Linear(in_channels, out_channels) for _ in range(2))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        query, value = (own(x).unflatten(1, (_HEADS, -1)) for own in (self.query, self.value))
        return (self.propagate(edge_index, query=query, value=value) + query).flatten(1)

    def message(self, query_i: Tensor, value_j: Tensor, index: Tensor, size_i: int) -> Tensor:
        scores = (query_i * value_j).sum(-1) / query_i.size(-1)
        return softmax(scores, index, num_nodes=size_i).unsqueeze(-1) * value_j


class DotAttention(GraphSAGE):
    """PyG's `GraphSAGE` with `DotConv` in place of `SAGEConv`."""

    def init_conv(self, in_channels: int, out_channels: int, **options: Any) -> MessagePassing:
        return DotConv(in_channels, out_channels)


class _Masks(nn.Module):
    """Stands in for ReLU and dropout, with the masks that the kernel used on the first rows."""

    def __init__(self, masks: list[Tensor]) -> None:
        super().__init__()
        self._masks = iter(masks)

    def forward(self, x: Tensor) -> Tensor:
        mask = next(self._masks)
        return x * functional.pad(mask, (0, 0, 0, len(x) - len(mask))) / (1 - _RATE)


def run(options: Options, report: Report) -> None:
    """Check on a GPU that trim and inference give the plain model's outputs and gradients."""
    checked: dict[str, tuple[nn.Module, Workload]] = {}
    with report.section("graphs", "The graphs") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.twin_folder(options, _SHARE))
        workload.data.edge_attr = torch.rand(workload.data.num_edges, 1)
        report.describe(workload)
        typed = graphs.mag_with_features(dataclasses.replace(options, scale=options.scale * _SHARE))
        section.notes.append(f"to_hetero runs on a {typed}.")
        checked = _networks(workload, typed)

    for name, (network, workload) in checked.items():
        checks = {"trim": _check_trim, "inference": _check_inference}
        for key, check in ({"trim": _check_dropout} if name == WITH_DROPOUT else checks).items():
            with report.section(f"{key} {name}", f"{name} through {key}") as section:
                with counted_launches() as launches:
                    check(section, network.to(options.device), workload, options.device)
                if not launches[kernel := _KERNELS.get(name, "sum_rows")]:
                    raise RuntimeError(f"the check proves nothing, as it did not launch {kernel}")


def _networks(workload: Workload, typed: Workload) -> dict[str, tuple[nn.Module, Workload]]:
    features = workload.data.num_features
    sizes = features, _WIDTH, 3, _CLASSES
    networks = {kind.__name__: kind(*sizes, act="elu") for kind in (GraphSAGE, GCN, GIN)}
    networks["GAT"] = GAT(*sizes, act="elu", heads=_HEADS)
    networks["GraphConv with learned edge weights"] = LearnedWeights(features)
    networks[BY_HAND] = DotAttention(features, _WIDTH, 2, _CLASSES, act="elu")
    networks[WITH_DROPOUT] = GraphSAGE(*sizes, dropout=_RATE)
    untyped = GraphSAGE(typed.data["paper"].num_features, _WIDTH, 2, _CLASSES, act="elu")
    hetero = {"to_hetero GraphSAGE": (to_hetero(untyped, typed.data.metadata()), typed)}
    return {name: (network, workload) for name, network in networks.items()} | hetero


def _first_batch(workload: Workload, device: torch.device, **arguments: Any) -> Any:
    return next(iter(workload.loader(device, seed=0, prefetch=0, **arguments)))


def _check_trim(
    section: Section, network: nn.Module, workload: Workload, device: torch.device
) -> None:
    first_batch = functools.partial(_first_batch, workload, device)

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


def _check_dropout(
    section: Section, network: nn.Module, workload: Workload, device: torch.device
) -> None:
    masks: list[Tensor] = []
    kernels = kernels_for(torch.empty(0, device=device))
    launch = kernels.activate

    def recording(job: ActivationJob) -> None:
        is_positive = job.x > 0
        launch(job)
        if job.relu:
            masks.append(job.out > 0)
            ones = torch.ones(job.x.shape)
            kernels_for(ones).activate(job._replace(x=ones, out=ones))
            if not torch.equal(masks[-1].cpu(), is_positive.cpu() & (ones > 0)):
                raise RuntimeError("the kernel's mask is not that of a ReLU and the CPU's dropout")

    def plain(model: nn.Module, graph: Any) -> Results:
        model = copy.deepcopy(model)
        model.act, model.dropout = nn.Identity(), _Masks(masks)
        return _with_gradients(model, _plain_call(model, graph, workload)[: workload.batch_size])

    def trimmed(**arguments: Any) -> Results:
        batch = _first_batch(workload, device, **arguments)
        masks.clear()
        with mock.patch.object(kernels, "activate", recording):
            out = trim(network)(batch)
        return _with_gradients(network, out)

    candidates = {"a plain batch": trimmed, 'defer="x"': lambda: trimmed(defer="x")}
    _compare(section, network, _first_batch(workload, device), plain, candidates, is_random=True)


def _check_inference(
    section: Section, network: nn.Module, workload: Workload, device: torch.device
) -> None:
    @torch.no_grad()
    def plain(model: nn.Module, graph: Any) -> Results:
        return {_OUTPUT: _plain_call(model, graph, workload)}

    def layer_by_layer() -> Results:
        out: Any = inference(network, workload.data, progress=False)
        return {_OUTPUT: out[workload.seed_type] if workload.seed_type else out}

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
    return {_OUTPUT: out.detach(), **named}


def _compare(
    section: Section,
    network: nn.Module,
    graph: Any,
    plain: Callable[[nn.Module, Any], Results],
    candidates: dict[str, Callable[[], Results]],
    is_random: bool = False,
) -> None:
    """If `is_random`, what `plain` computes depends on the candidate that ran last."""
    widened = copy.copy(graph).apply(lambda t: t.double() if t.is_floating_point() else t)
    exact, truth = copy.deepcopy(network).double(), None
    for precision, (dtype, allowed, cap) in _PRECISIONS.items():
        for name, candidate in candidates.items():
            with torch.autocast("cuda", dtype) if dtype else contextlib.nullcontext():
                found, plainly = candidate(), plain(network, graph)
            if truth is None or is_random:
                truth = plain(exact, widened)
            usual, errors = _errors(plainly, truth), _errors(found, truth)
            if dtype:
                errors = {key: own for key, own in errors.items() if _ATTENTION_VECTOR not in key}
            for key, error in errors.items():
                least = _ATTENTION_ERROR if _ATTENTION_VECTOR in key else allowed
                bound = max(least, _TIMES_THE_PLAIN_ERROR * usual[key])
                if not error <= (min(bound, cap) if key == _OUTPUT else bound):
                    raise RuntimeError(
                        f"in {precision}, on {name}, {key} has an error of {error:.2g}, where the "
                        f"plain model's has {usual[key]:.2g}"
                    )
            detail = f"the plain model's is {max(usual[key] for key in errors):.2g}"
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
