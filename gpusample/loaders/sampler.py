"""The part of PyG's `NeighborSampler` that scripts and PyG itself reach through a loader."""

from typing import Any

from torch_geometric.sampler import NumNeighbors

_OPTIONS = (
    *("num_neighbors", "replace", "subgraph_type", "disjoint", "directed"),
    *("temporal_strategy", "time_attr", "weight_attr"),
)


class SamplerView:
    __slots__ = ("_loader",)
    edge_permutation = None  # edge ids already are columns of the user's edge_index

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    @property
    def num_neighbors(self) -> Any:
        value = self._loader.num_neighbors
        if isinstance(value, NumNeighbors):
            return value
        return NumNeighbors(value if isinstance(value, dict) else [int(fanout) for fanout in value])

    @num_neighbors.setter
    def num_neighbors(self, value: Any) -> None:
        self._loader.num_neighbors = value

    def __getattr__(self, name: str) -> Any:
        if name not in _OPTIONS:
            raise AttributeError(f"a gpusample loader's sampler has no attribute {name!r}")
        return getattr(self._loader, name)

    @staticmethod
    def options_of(sampler: object) -> dict[str, Any]:
        """The arguments that `neighbor_sampler=` stands for."""
        if not isinstance(sampler, SamplerView):
            raise TypeError(
                f"neighbor_sampler is a {type(sampler).__name__}, which cannot run on the device. "
                "Pass its options to the loader; loaders over the same data share one graph anyway."
            )
        return {name: getattr(sampler._loader, name) for name in _OPTIONS}
