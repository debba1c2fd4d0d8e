"""The loaders' arguments as the user has given them, not yet checked.

A loader inherits these attributes, because scripts read them and Lightning rebuilds a loader from
them. A new one needs a default here, which is what a loader from an older pickle will have.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, ParamSpec

from torch_geometric.sampler import NegativeSampling

P = ParamSpec("P")


class Arguments:
    """The arguments that both loaders take."""

    _arguments: ClassVar[frozenset[str]]  # the names of all, which `keeping` finds

    data: Any
    num_neighbors: object
    replace: bool
    subgraph_type: object
    disjoint: bool
    temporal_strategy: str
    time_attr: str | None
    weight_attr: str | None
    transform: Callable[[Any], Any] | None
    transform_sampler_output: Callable[[Any], Any] | None
    is_sorted: bool
    filter_per_worker: bool | None
    neighbor_sampler: object
    directed: bool
    seed: int | None
    prefetch: int | None
    edge_ids: bool
    progress: bool | None
    memory_budget: int | str | None
    pad: object
    shard: object
    time_window: float | None
    input_id: object
    custom_cls: type | None
    defer: object = None
    host_ids: object = False
    strategy: str = "uniform"
    strict_time: bool | None = None


class NodeArguments(Arguments):
    """The node loader's arguments."""

    input_nodes: object
    input_time: object


class LinkArguments(Arguments):
    """The link loader's arguments."""

    edge_label_index: object
    edge_label: object
    edge_label_time: object
    neg_sampling: NegativeSampling | None
    neg_sampling_ratio: float | None
    exclude_edges: str | None
    true_negatives: bool = False


class WalkArguments(Arguments):
    """The arguments of GraphSAINT's loader, with the values that stand for those it lacks."""

    batch_size: Any
    walk_length: int
    num_steps: int
    sample_coverage: int
    save_dir: Any
    log: bool

    num_neighbors, filter_per_worker = (), True
    time_attr = transform_sampler_output = neighbor_sampler = custom_cls = None


def keeping(kind: type[Arguments]) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Has a constructor first assign each attribute of `kind` that it has a parameter for."""
    declared = *inspect.get_annotations(Arguments), *inspect.get_annotations(kind)

    def decorate(init: Callable[P, None]) -> Callable[P, None]:
        signature = inspect.signature(init)
        names = [name for name in declared if name in signature.parameters]
        kind._arguments = frozenset(names)

        @functools.wraps(init)
        def keep(*args: P.args, **kwargs: P.kwargs) -> None:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            for name in names:
                setattr(call.arguments["self"], name, call.arguments[name])
            init(*args, **kwargs)

        return keep

    return decorate
