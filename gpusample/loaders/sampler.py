"""The sampler and the `input_data` that scripts reach through a loader."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NodeSamplerInput, NumNeighbors

from gpusample.adapter.fanouts import ShownFanouts
from gpusample.adapter.source import Current, Source
from gpusample.core.changes import Watch
from gpusample.sampler.neighbor import OPTIONS, GPUNeighborSampler
from gpusample.sampler.reading import Reading

_PARAMETERS = inspect.signature(GPUNeighborSampler).parameters


class _Loader(Protocol):
    num_neighbors: Any
    _shown: "Shown"
    _source: Source
    _lock: Any

    def _refresh(self) -> Current: ...


class Shown:
    """The copies that a loader has handed out in PyG's forms, kept to notice edits of them."""

    def __init__(self) -> None:
        self.requests = itertools.count()  # of its sampler
        self.forget_fanouts()
        self.forget_inputs()

    def forget_fanouts(self) -> None:
        self._fanouts = ShownFanouts()

    def forget_inputs(self) -> None:
        self._inputs: object = None
        self._watches: dict[str, Watch] = {}

    def fanouts(self, loader: _Loader) -> NumNeighbors:
        self._take_fanouts(loader)
        value = loader.num_neighbors
        return value if isinstance(value, NumNeighbors) else self._fanouts.show(value)

    def inputs(self, make: Callable[[], NodeSamplerInput | EdgeSamplerInput]) -> Any:
        """A copy that refuses assignments, since they would be lost."""
        if self._inputs is None:
            with torch.inference_mode(False):  # so that edits are counted
                inputs = make()
                own = {k: v.clone() for k, v in vars(inputs).items() if isinstance(v, Tensor)}
            kind = _NodeInputs if isinstance(inputs, NodeSamplerInput) else _EdgeInputs
            self._inputs = object.__new__(kind)
            vars(self._inputs).update(vars(inputs) | own)
            self._watches = {name: Watch(tensor) for name, tensor in own.items()}
        return self._inputs

    def take_edits(self, loader: _Loader) -> None:
        """Edited fanouts become the loader's. Edited inputs are refused, and thrown away."""
        self._take_fanouts(loader)
        for name, watch in self._watches.items():
            if watch.is_edited():
                self.forget_inputs()
                raise ValueError(f"input_data.{name} is a copy, and has been edited: {_INSTEAD}")

    def _take_fanouts(self, loader: _Loader) -> None:
        if (edited := self._fanouts.take()) is not None:
            loader.num_neighbors = edited


class SamplerView(GPUNeighborSampler):
    """A loader's `node_sampler` or `link_sampler`, which has the loader's options and engine."""

    _loader: _Loader

    @classmethod
    def of(cls, loader: _Loader) -> Self:
        view = object.__new__(cls)
        view._loader = loader
        return view

    @property
    def _requests(self) -> Iterator[int]:  # type: ignore[override]
        return self._loader._shown.requests

    def _read(self) -> Reading:
        with self._loader._lock:
            current, source = self._loader._refresh(), self._loader._source
        return Reading(source, current, source.settings.structure)

    def _arguments(self) -> dict[str, Any]:
        self._loader._shown.take_edits(self._loader)
        return {name: getattr(self._loader, name, own.default) for name, own in _PARAMETERS.items()}

    def refresh(self, nodes: object = None) -> None:
        self._loader.refresh(nodes)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name == "num_neighbors":
            return self._loader._shown.fanouts(self._loader)
        if name not in _PARAMETERS:
            raise AttributeError(f"a gpusample loader's sampler has no attribute {name!r}")
        return getattr(self._loader, name, _PARAMETERS[name].default)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_loader":
            object.__setattr__(self, name, value)
        elif name in OPTIONS:
            setattr(self._loader, name, value)
        else:
            raise AttributeError(
                f"{name} cannot be assigned on a gpusample loader's sampler, which takes only "
                f"{', '.join(OPTIONS)}. For another graph, assign loader.data."
            )

    def __copy__(self) -> GPUNeighborSampler:  # type: ignore[override]
        """A sampler of its own, since Lightning assigns other options to a copy."""
        return GPUNeighborSampler(**self._arguments())

    def __getstate__(self) -> Any:
        return None, vars(self)

    def __setstate__(self, saved: Any) -> None:
        self.__dict__.update(saved[1])


def options_of(sampler: object) -> dict[str, object]:
    """The arguments that `neighbor_sampler=` stands for."""
    methods = "sample_from_nodes", "sample_from_edges"
    own = (getattr(type(sampler), m, None) is getattr(GPUNeighborSampler, m) for m in methods)
    if not (isinstance(sampler, GPUNeighborSampler) and all(own)):
        raise TypeError(
            f"neighbor_sampler is a {type(sampler).__name__}, which cannot run on the device. "
            "Pass its options to the loader; loaders over the same data share one graph anyway."
        )
    arguments = sampler._arguments()
    if arguments["sample_direction"] != "forward":
        raise ValueError(
            "neighbor_sampler samples backward, which the GPU loaders do not: flip edge_index, or "
            "give the sampler to PyG's NodeLoader or LinkLoader"
        )
    return {name: arguments[name] for name in OPTIONS}


_INSTEAD = "assign the loader's own argument, such as input_nodes or edge_label_index"


class _ReadOnly:
    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"input_data.{name} cannot be assigned: {_INSTEAD}")


class _NodeInputs(_ReadOnly, NodeSamplerInput):
    pass


class _EdgeInputs(_ReadOnly, EdgeSamplerInput):
    pass
