"""What is known of PyG's layers. It holds for these very classes, and not for their subclasses."""

import functools
import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric.nn import MessagePassing, aggr

from gpusample.nn.tracing.modules import is_intercepted, walk
from gpusample.nn.tracing.nodes import Constant, Node
from gpusample.nn.tracing.rules import is_dense
from gpusample.nn.tracing.tracer import Proxy
from gpusample.pyg.private import has_message_hooks, is_lazy


def _classes(home: object, names: str) -> frozenset[type]:
    return frozenset(getattr(home, name) for name in names.split())


# Their message is the source's row, times any edge weight.
SUMMING = _classes(gnn, "SAGEConv GINConv GraphConv")
NORMALISING = _classes(gnn, "GCNConv LGConv")
# A target's row depends on its own and on the edges into it. These take (sources, targets).
ON_PAIRS = SUMMING | _classes(
    gnn,
    """CGConv EdgeConv FeaStConv FiLMConv GATConv GATv2Conv GENConv GeneralConv GINEConv GMMConv
    LEConv MFConv NNConv ResGatedGraphConv TransformerConv WLConvContinuous""",
)
# The same holds for these, which take one tensor.
ON_ONE = _classes(gnn, "AGNNConv ClusterGCNConv FastRGCNConv PNAConv RGCNConv SimpleConv")
REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "amax",
    aggr.MinAggregation: "amin",
}
# With `exact=False`, these take their statistics from the rows that are kept.
STATISTICS = _classes(nn, "BatchNorm1d") | _classes(
    gnn,
    """BatchNorm DiffGroupNorm GraphNorm GraphSizeNorm InstanceNorm LayerNorm MeanSubtractionNorm
    PairNorm""",
)
_ROW_WISE = (
    _classes(
        nn,
        """CELU Dropout ELU GELU Identity LayerNorm LeakyReLU Linear Mish ModuleList PReLU ReLU
        ReLU6 SELU Sequential Sigmoid SiLU Softplus Tanh""",
    )
    | _classes(gnn, "BatchNorm Linear MessageNorm MLP")
    | _classes(
        aggr,
        """DegreeScalerAggregation MulAggregation MultiAggregation PowerMeanAggregation
        SoftmaxAggregation StdAggregation VarAggregation""",
    )
    | {*REDUCTIONS, aggr.fused.FusedAggregation, gnn.conv.gen_conv.MLP}
)


class LayerCall(NamedTuple):
    """The arguments of a message-passing layer, with values for tensors."""

    sources: Node
    targets: Node
    paired: bool  # they were given as a tuple
    edge_index: Any
    attributes: dict[str, Node]  # with a row for each edge
    origin: Any = None  # of the targets, and so of the layer's output


def read_call(
    layer: MessagePassing, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> LayerCall | str:
    """A layer's arguments, or what is unusual about them."""
    names = _parameters(type(layer).forward)
    if names[1:2] != ("edge_index",) or len(args) > len(names):
        return "its arguments are not (x, edge_index, ...)"
    given = dict(zip(names, args, strict=False), **kwargs)
    x, edge_index = given.pop(names[0], None), given.pop("edge_index", None)
    paired = isinstance(x, tuple | list) and len(x) == 2
    sources = _as_value(x[0] if paired else x)
    targets = _as_value(x[1]) if paired else sources
    if sources is None or targets is None:
        return "its input is not one or two dense tensors"
    if (size := given.pop("size", None)) is not None and tuple(size) != (
        sources.rows,
        targets.rows,
    ):
        return "its size is not that of its input"
    attributes = {}
    for name, argument in given.items():
        if argument is not None:
            if not name.startswith("edge_") or (value := _as_value(argument)) is None:
                return f"it is given {name}"
            attributes[name] = value
    edge_index = edge_index.stands_for if type(edge_index) is Proxy else edge_index
    return LayerCall(sources, targets, paired, edge_index, attributes)


def _as_value(argument: object) -> Node | None:
    if type(argument) is Proxy:
        return argument.stands_for if argument.stands_for.by_rows else None
    dense = isinstance(argument, Tensor) and is_dense(argument) and argument.dim()
    return Constant(argument) if dense else None  # type: ignore[arg-type]


@functools.cache
def _parameters(forward: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def obstacle(layer: MessagePassing) -> str | None:
    """Why a layer's own message passing needs all rows, if it does."""
    kind = type(layer)
    if kind not in ON_PAIRS and kind not in ON_ONE and kind not in NORMALISING:
        return "it is not known to read only the edges into each node"
    if layer.flow != "source_to_target":
        return f"its flow is {layer.flow!r}"
    if vars(layer).get("cached"):
        return "it caches the first graph that it sees"
    if vars(layer).get("is_sorted"):
        return "it takes its edges to be sorted by type"
    if layer.explain:
        return "it is being explained"
    if layer.node_dim not in (0, -2) or layer.decomposed_layers != 1:
        return "it has another node_dim or decomposed_layers"
    if has_message_hooks(layer) or is_hooked(layer.aggr_module):
        return "it has a hook on its messages"
    if not vars(layer).keys().isdisjoint(("propagate", "message", "aggregate", "update")):
        return "one of its methods has been replaced"
    return None


def inner_obstacle(layer: nn.Module, exact: bool) -> str | None:
    """Why the modules and functions inside a layer need all rows, if they do."""
    for module in walk(layer):
        name = type(module).__name__
        for key, value in vars(module).items():
            if callable(value) and not (key == "forward" and is_intercepted(module)):
                return f"its {key} is a function, which may mix rows"
        if module is layer:
            continue
        if is_hooked(module):
            return f"its {name} has a hook"
        if type(module) in STATISTICS and type(module) is not gnn.BatchNorm:
            if exact and mixes_rows(module):
                return f"its {name} takes statistics over all rows"
        elif type(module) not in _ROW_WISE:
            return f"its {name} is not known to work row by row"
    return None


def linear_maps(layer: MessagePassing) -> tuple[nn.Module, nn.Module] | None:
    """For SAGE and GraphConv, the maps of the aggregate and of a node's own row, if that is all."""
    parts: dict[str, Any] = layer._modules
    if type(layer) is gnn.GraphConv:
        maps = parts["lin_rel"], parts["lin_root"]
    elif (
        type(layer) is gnn.SAGEConv and layer.root_weight and not (layer.project or layer.normalize)
    ):
        maps = parts["lin_l"], parts["lin_r"]
    else:
        return None
    return maps if all(is_linear(part) and not is_lazy(part) for part in maps) else None


def is_linear(module: nn.Module) -> bool:
    """Whether calling it is `F.linear` with its parameters, and nothing else."""
    if type(module) is not gnn.Linear or "forward" in vars(module) or is_hooked(module):
        return False
    return module._parameters.keys() == {"weight", "bias"}


def mixes_rows(norm: nn.Module) -> bool:
    """Whether one of `STATISTICS` does so at present."""
    norm = norm.module if type(norm) is gnn.BatchNorm else norm  # type: ignore[assignment]
    if type(norm) is nn.BatchNorm1d:
        return norm.training or norm.running_mean is None
    return type(norm) is not gnn.LayerNorm or norm.mode != "node"


def is_hooked(module: nn.Module | None) -> bool:
    """Whether a hook would see it run, other than the one that sizes a lazy PyG layer."""
    if module is None:
        return False
    shared = nn.modules.module
    return bool(
        len(module._forward_pre_hooks) > is_lazy(module)
        or module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
    )


def loop_weight(layer: object, weighted: bool) -> float | None:
    """The weight of the self-loops that a layer adds before it normalises by degree.

    It is 0 if it adds none, and None if it does not normalise.
    """
    if not (isinstance(layer, gnn.GCNConv | gnn.LGConv) and layer.normalize):
        return None
    if not getattr(layer, "add_self_loops", False):
        return 0.0
    return 2.0 if layer.improved and weighted else 1.0  # as in gcn_norm
