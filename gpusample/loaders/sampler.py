"""The part of PyG's `NeighborSampler` that scripts and PyG itself reach through a loader."""

from typing import Any

from torch_geometric.sampler import EdgeSamplerInput, NodeSamplerInput, NumNeighbors

from gpusample.adapter.arguments import Arguments

_OPTIONS = (
    *("num_neighbors", "replace", "subgraph_type", "disjoint", "directed"),
    *("temporal_strategy", "time_attr", "time_window", "weight_attr"),
)


class SamplerView:
    """What `loader.node_sampler` and `loader.link_sampler` are: the loader's own options."""

    __slots__ = ("_loader",)
    edge_permutation = None  # edge ids already are columns of the user's edge_index

    def __init__(self, loader: Arguments) -> None:
        self._loader = loader

    @property
    def num_neighbors(self) -> NumNeighbors:
        value: Any = self._loader.num_neighbors
        if isinstance(value, NumNeighbors):
            return value
        return NumNeighbors(value if isinstance(value, dict) else [int(fanout) for fanout in value])

    @num_neighbors.setter
    def num_neighbors(self, value: object) -> None:
        self._loader.num_neighbors = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("sample_from_"):
            raise AttributeError(
                f"a gpusample loader's sampler has no {name}, because PyG's NodeLoader, LinkLoader "
                "and Lightning data modules would gather on the CPU. Use the loader in their place."
            )
        if name not in _OPTIONS:
            raise AttributeError(f"a gpusample loader's sampler has no attribute {name!r}")
        return getattr(self._loader, name)

    @staticmethod
    def options_of(sampler: object) -> dict[str, object]:
        """The arguments that `neighbor_sampler=` stands for."""
        if not isinstance(sampler, SamplerView):
            raise TypeError(
                f"neighbor_sampler is a {type(sampler).__name__}, which cannot run on the device. "
                "Pass its options to the loader; loaders over the same data share one graph anyway."
            )
        return {name: getattr(sampler._loader, name) for name in _OPTIONS}


class _ReadOnly:
    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"input_data.{name} cannot be assigned: make a new loader, which will share the graph"
        )


class _NodeInputs(_ReadOnly, NodeSamplerInput):
    pass


class _EdgeInputs(_ReadOnly, EdgeSamplerInput):
    pass


def read_only(inputs: Any) -> Any:
    """A loader's `input_data` is a copy, so an assignment to it would be lost."""
    view = object.__new__(_NodeInputs if isinstance(inputs, NodeSamplerInput) else _EdgeInputs)
    vars(view).update(vars(inputs))
    return view
