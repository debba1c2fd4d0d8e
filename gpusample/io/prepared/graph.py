"""`load`, which maps a folder from `prepare` as a `PreparedGraph`."""

import copy
import os
import warnings
from collections.abc import Hashable, Iterator, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from gpusample.core.changes import Watch
from gpusample.io.dataset import Id, NodeIds, describe_task
from gpusample.io.prepared import reader
from gpusample.pyg.frames import is_plain_frame, tensors_of
from gpusample.pyg.graph import EDGES_ELSEWHERE, IndexedGraph, TypeName, storages_of
from gpusample.storage import host

# The rest of PyG's methods would treat the graph as one without edges, or return one.
_FORWARDED = (
    "num_nodes",
    "num_features",
    "num_node_features",
    "num_edge_features",
    "keys",
    "node_types",
    "edge_types",
    "metadata",
)
# Only graphs from tables have these. In any other, they may be attributes of the data.
_FROM_TABLES = ("node_ids", "class_names")


def load(
    path: str | os.PathLike[str], *, verify: bool = False, progress: bool | None = None
) -> "PreparedGraph":
    """Map a graph that `prepare` has written. Loaders take the result in place of `data`.

        graph = load("prepared/arxiv")
        loader = GPUNeighborLoader(graph, [15, 10], input_nodes=graph.train_idx, batch_size=1024)

    Args:
        path: The folder.
        verify: Check every byte. Otherwise an attribute over 256 MiB is spot-checked, unless
            its file is newer than the manifest. The edges and the split are always checked in full.
        progress: Show a bar. None shows one on a terminal or in a notebook, after a second.

    Raises:
        FileNotFoundError: There is no finished graph at `path`.
        ValueError: It is truncated or altered, or has a newer format.
    """
    folder = Path(path).expanduser().absolute()
    with torch.inference_mode(False):  # or edits to the tensors would go unnoticed
        return PreparedGraph(folder, reader.read(folder, verify, progress))


class _InFile(NamedTuple):
    """A placeholder in a pickle for a tensor or frame that is stored in the graph's folder."""

    number: int


def _tensors(value: Any) -> list[Tensor]:
    return tensors_of(value) if is_plain_frame(value) else [value]


def _version(value: object) -> Hashable:
    """Return a key that changes if a stored tensor, or any tensor of a stored frame, is edited."""
    columns = repr(getattr(value, "col_names_dict", None))
    return id(value), columns, *(Watch(tensor).version for tensor in _tensors(value))


class PreparedGraph(IndexedGraph):
    """A graph that is mapped from a folder, with its edges sorted for sampling.

    It has the fields of a `Dataset`, and attributes as on its `data`: `graph.x`,
    `graph["paper"].x`. `data` has no `edge_index`. Writes to its tensors stay in this process. A
    pickle holds the path and any attributes that have been changed.
    """

    data: Data | HeteroData
    path: Path
    name: str
    train_idx: Tensor
    val_idx: Tensor
    test_idx: Tensor
    num_classes: int
    target_type: str | None
    node_ids: NodeIds | dict[str, NodeIds] | None
    class_names: list[Id] | None
    _checksum: str
    _mapped: list[tuple[object, Hashable]]

    def __init__(self, path: Path, stored: reader.Stored) -> None:
        fields = vars(stored.dataset)
        absent = [key for key in _FROM_TABLES if fields[key] is None]
        vars(self).update(vars(stored.indexed), **{k: fields[k] for k in fields if k not in absent})
        vars(self).update(path=path, _checksum=stored.checksum)
        values = (mapping[key] for mapping, key in self._slots())
        mapped = (value for value in values if isinstance(value, Tensor) or is_plain_frame(value))
        vars(self)["_mapped"] = [(value, _version(value)) for value in mapped]

    @property
    def num_edges(self) -> int:
        """Return the number of edges, over all edge types."""
        return sum(relation.num_edges for relation in self._relations.values())

    def to_data(self) -> Data | HeteroData:
        """Return the graph with its `edge_index` in RAM, so that it can be extended or transformed.

        Edges have their original order and ids. The attributes are the same mapped tensors.
        """
        data = copy.copy(self.data)
        nodes, edges = storages_of(data)
        for storage in nodes.values():
            _drop_inferable_num_nodes(storage)
        for edge_type, relation in self._relations.items():
            pairs = torch.full((2, relation.num_edges), -1, dtype=self._id_dtype, device="cpu")
            vars(edges[edge_type]).pop(EDGES_ELSEWHERE, None)
            edges[edge_type].edge_index = relation.write_edge_index(pairs)
        return data

    def __getattr__(self, key: str) -> Any:
        if not key.startswith("_"):
            if key in self.data.stores[0]:
                return self.data.stores[0][key]
            if key in _FROM_TABLES:
                return None
            if key in ("edge_index", "edge_index_dict"):
                raise AttributeError(
                    f"a prepared graph has no {key}: its edges are sorted for sampling, and each "
                    "batch from a loader has one, as does graph.to_data()"
                )
            by_type = key.endswith("_dict") and not hasattr(type(self.data), key)
            if key in _FORWARDED or (by_type and key.removesuffix("_dict") in self.data):
                return getattr(self.data, key)
        raise AttributeError(f"the prepared graph has no attribute {key!r}")

    def __setattr__(self, key: str, value: object) -> None:
        if key in vars(self):
            vars(self)[key] = value
        else:
            setattr(self.data, key, value)

    def __delattr__(self, key: str) -> None:
        delattr(self.data, key)

    def __getitem__(self, key: str | tuple[str, ...]) -> Any:
        probe = copy.copy(self.data)  # asking a HeteroData for a type that it lacks adds the type
        probe[key]
        if len(probe.stores) > len(self.data.stores):
            raise KeyError(f"{key!r} is not among the graph's types, {self.data.metadata()}")
        return self.data[key]

    def __setitem__(self, key: str, value: object) -> None:
        self.data[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self.data

    def __iter__(self) -> Iterator[tuple[TypeName, Any]]:
        return iter(self.data.to_dict().items())

    def __repr__(self) -> str:
        task = describe_task(self.num_classes, self.train_idx, self.val_idx, self.test_idx)
        return (
            f"{self.name}: {self.num_nodes:,} nodes, {self.num_edges:,} edges, "
            f"{task}, prepared in {self.path}"
        )

    def __copy__(self) -> "PreparedGraph":
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), data=copy.copy(self.data))
        return clone

    def __getstate__(self) -> dict[str, object]:
        clone = copy.copy(self)
        numbers = {
            id(value): number
            for number, (value, version) in enumerate(self._mapped)
            if _version(value) == version and not any(map(host.has_private_pages, _tensors(value)))
        }
        for mapping, key in clone._slots():
            number = numbers.get(id(mapping[key]))
            if number is not None:
                mapping[key] = _InFile(number)
        in_files = {"_relations", "_mapped", "node_ids"}
        return {key: vars(clone)[key] for key in vars(clone).keys() - in_files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fresh = load(state["path"])
        if fresh._checksum != state["_checksum"]:
            raise ValueError(
                f"{fresh.path} now holds another graph than the one that was pickled. Prepare "
                "that one again, or call gpusample.load for the new one."
            )
        vars(self).update(vars(fresh) | state)
        for mapping, key in self._slots():
            if isinstance(mapping[key], _InFile):
                mapping[key] = self._mapped[mapping[key].number][0]

    def _slots(self) -> list[tuple[MutableMapping[str, Any], str]]:
        """Return each (mapping, key) that may hold a stored tensor, in a fixed order."""
        return [(mapping, key) for mapping in (vars(self), *self.data.stores) for key in mapping]


def _drop_inferable_num_nodes(storage: BaseStorage) -> None:
    """Drop `num_nodes` if PyG infers the same from the attributes, so that it grows with them."""
    count = storage.pop("num_nodes", None)
    if count is None:
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to accurately infer")
        if storage.num_nodes != count:
            storage.num_nodes = count
