"""The part of PyG's `NeighborSampler` and `input_data` that scripts reach through a loader."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NodeSamplerInput, NumNeighbors

_OPTIONS = (
    *("num_neighbors", "replace", "subgraph_type", "disjoint", "directed"),
    *("temporal_strategy", "time_attr", "time_window", "weight_attr"),
)


class _Loader(Protocol):
    num_neighbors: Any
    _shown: "Shown"


class Shown:
    """The copies that a loader has handed out in PyG's forms, kept to notice edits of them."""

    def __init__(self) -> None:
        self.forget_fanouts()
        self.forget_inputs()

    def forget_fanouts(self) -> None:
        self._fanouts: NumNeighbors | None = None
        self._text = repr(None)

    def forget_inputs(self) -> None:
        self._inputs: object = None
        self._versions: dict[str, int] = {}

    def fanouts(self, loader: _Loader) -> NumNeighbors:
        self._take_fanouts(loader)
        if isinstance(value := loader.num_neighbors, NumNeighbors):
            return value
        fresh = NumNeighbors(value if isinstance(value, dict) else [*map(int, value)])
        if self._fanouts is None or repr(fresh) != self._text:
            self._fanouts, self._text = fresh, repr(fresh)
        return self._fanouts

    def inputs(self, make: Callable[[], NodeSamplerInput | EdgeSamplerInput]) -> Any:
        """A copy that refuses assignments, since they would be lost."""
        if self._inputs is None:
            with torch.inference_mode(False):  # so that edits are counted
                inputs = make()
                own = {k: v.clone() for k, v in vars(inputs).items() if isinstance(v, Tensor)}
            kind = _NodeInputs if isinstance(inputs, NodeSamplerInput) else _EdgeInputs
            self._inputs = object.__new__(kind)
            vars(self._inputs).update(vars(inputs) | own)
            self._versions = {name: tensor._version for name, tensor in own.items()}
        return self._inputs

    def take_edits(self, loader: _Loader) -> None:
        """Edited fanouts become the loader's. Edited inputs are refused, and thrown away."""
        self._take_fanouts(loader)
        for name, version in self._versions.items():
            if getattr(self._inputs, name)._version != version:
                self.forget_inputs()
                raise ValueError(f"input_data.{name} is a copy, and has been edited: {_INSTEAD}")

    def _take_fanouts(self, loader: _Loader) -> None:
        if repr(self._fanouts) != self._text:
            loader.num_neighbors = self._fanouts


class SamplerView:
    """What `loader.node_sampler` and `loader.link_sampler` are: the loader's own options."""

    __slots__ = ("_loader",)
    _loader: _Loader
    edge_permutation = None  # edge ids already are columns of the user's edge_index

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self._loader._shown.fanouts(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("sample_from_"):
            raise AttributeError(
                f"a gpusample loader's sampler has no {name}, because PyG's NodeLoader, LinkLoader "
                "and Lightning data modules would gather on the CPU. Use the loader in their place."
            )
        if name not in _OPTIONS:
            raise AttributeError(f"a gpusample loader's sampler has no attribute {name!r}")
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_loader":
            object.__setattr__(self, name, value)
        elif name in _OPTIONS:
            setattr(self._loader, name, value)
        else:
            raise AttributeError(
                f"{name} cannot be assigned on a gpusample loader's sampler, which takes only "
                f"{', '.join(_OPTIONS)}. For another graph, assign loader.data."
            )

    @staticmethod
    def options_of(sampler: object) -> dict[str, object]:
        """The arguments that `neighbor_sampler=` stands for."""
        if not isinstance(sampler, SamplerView):
            raise TypeError(
                f"neighbor_sampler is a {type(sampler).__name__}, which cannot run on the device. "
                "Pass its options to the loader; loaders over the same data share one graph anyway."
            )
        sampler._loader._shown.take_edits(sampler._loader)
        return {name: getattr(sampler._loader, name) for name in _OPTIONS}


_INSTEAD = "assign the loader's own argument, such as input_nodes or edge_label_index"


class _ReadOnly:
    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"input_data.{name} cannot be assigned: {_INSTEAD}")


class _NodeInputs(_ReadOnly, NodeSamplerInput):
    pass


class _EdgeInputs(_ReadOnly, EdgeSamplerInput):
    pass
