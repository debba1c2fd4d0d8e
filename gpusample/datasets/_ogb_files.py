"""Parses the raw files of an OGB dataset."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusample.core.edge_types import EdgeType
from gpusample.datasets._arrays import open_archive, unpack
from gpusample.datasets._ogb_tables import naming, read_table, read_words
from gpusample.datasets._sink import Sink

PARTS = ("train", "valid", "test")
TARGET_TYPE = "paper"  # of ogbn-mag, the one heterogeneous dataset
TYPED_KEYS = {"x": "x_dict", "y": "y_dict", "node_year": "node_year"}  # and its names for fields
Fields = dict[str, Any]  # the attributes of the `Data` that OGB's own class gives


@dataclass(frozen=True)
class RawFiles:
    """A dataset's folder, read into `sink`."""

    folder: Path
    facts: dict[str, str]  # the dataset's column in OGB's table
    sink: Sink

    @property
    def archive(self) -> Path:
        """What a dataset has in place of tables, if it is too large for them."""
        return self.folder / "raw" / "data.npz"

    def graph(self) -> Fields:
        if self.facts["binary"] == "True":
            return self._binary()
        if self.facts["is hetero"] == "True":
            return self._heterogeneous()
        count = int(self._integers("raw/num-node-list", 1))
        nodes = self._nodes("raw", "raw", count)
        return {"num_nodes": count, "edge_index": self._edges("raw"), **nodes}

    def split(self) -> list[Tensor]:
        node_type = TARGET_TYPE if self.facts["is hetero"] == "True" else ""
        stems = (f"split/{self.facts['split']}/{node_type}/{part}" for part in PARTS)
        return [self._integers(stem) for stem in stems]

    def unused(self, graph: Fields) -> Fields:
        """What OGB's class gives besides `graph`, and so expects in its cache."""
        tables = {
            edge_type: self._table(f"{_stem(edge_type)}/edge_reltype", np.int64, ids.size(1))
            for edge_type, ids in graph.get("edge_index_dict", {}).items()
        }
        return {"edge_reltype": tables} if tables else {}

    def _binary(self) -> Fields:
        def member(file: Path, key: str, limit: int | None = None) -> Tensor:
            with open_archive(file) as archive:
                return torch.from_numpy(unpack(archive, key, self.sink, limit))

        limit, edge_index = self.sink.limit, member(self.archive, "edge_index")
        if edge_index.shape != (shape := (2, int(member(self.archive, "num_edges_list")[0]))):
            raise ValueError(f"edge_index has shape {(*edge_index.shape,)}, and not {shape}")
        return {
            "num_nodes": int(member(self.archive, "num_nodes_list")[0]),
            "edge_index": edge_index,
            "x": member(self.archive, "node_feat", limit),
            "node_year": member(self.archive, "node_year", limit),
            "y": _whole(member(self.archive.with_stem("node-label"), "node_label", limit)),
        }

    def _heterogeneous(self) -> Fields:
        counts = self._node_counts()
        edge_types = self._edge_types(counts)
        folders = f"raw/node-feat/{TARGET_TYPE}", f"raw/node-label/{TARGET_TYPE}"
        nodes = self._nodes(*folders, counts[TARGET_TYPE])
        return {
            "num_nodes_dict": counts,
            "edge_index_dict": {t: self._edges(_stem(t)) for t in edge_types},
            **{theirs: {TARGET_TYPE: nodes[key]} for key, theirs in TYPED_KEYS.items()},
        }

    def _node_counts(self) -> dict[str, int]:
        rows = read_words(file := self.folder / "raw/num-node-dict.csv.gz")
        with naming(file):
            if len(rows) != 2 or len(rows[0]) != len(rows[1]) or TARGET_TYPE not in rows[0]:
                raise ValueError(f"it needs a row of types with {TARGET_TYPE!r}, and one of counts")
            counts = _whole(torch.from_numpy(np.array(rows[1], float))).tolist()
            return dict(sorted(zip(rows[0], map(int, counts), strict=True)))

    def _edge_types(self, counts: dict[str, int]) -> list[EdgeType]:
        rows = read_words(file := self.folder / "raw/triplet-type-list.csv.gz")
        for row in rows or [[]]:
            if len(row) < 3 or not {row[0], row[2]} <= counts.keys():
                raise ValueError(f"{file.name}: {row} does not join two of the types {[*counts]}")
        return sorted((source, name, target) for source, name, target, *_ in rows)

    def _nodes(self, features: str, labels: str, count: int) -> Fields:
        """One node type's attributes, from the folders of its features and of its labels."""
        table = functools.partial(self._table, count=count, limit=self.sink.limit)
        nodes = {"x": table(f"{features}/node-feat", np.float32)}
        if self.facts["additional node files"] == "node_year":
            nodes["node_year"] = _whole(table(f"{features}/node_year", np.float64))
        return nodes | {"y": _whole(table(f"{labels}/node-label", np.float64))}

    def _edges(self, stem: str) -> Tensor:
        """An `edge_index`. Where OGB adds the reverses, each follows its edge."""
        count = int(self._integers(f"{stem}/num-edge-list", 1))
        columns = [0, 1, 1, 0] if self.facts["add_inverse_edge"] == "True" else [0, 1]
        file = self.folder / f"{stem}/edge.csv.gz"
        return read_table(file, np.int64, self.sink, count, columns=columns).view(-1, 2).t()

    def _integers(self, stem: str, count: int | None = None) -> Tensor:
        """A table of one column."""
        file = self.folder / f"{stem}.csv.gz"
        return read_table(file, np.int64, self.sink, count, columns=[0]).view(-1)

    def _table(
        self, stem: str, dtype: type, count: int | None = None, limit: int | None = None
    ) -> Tensor:
        return read_table(self.folder / f"{stem}.csv.gz", dtype, self.sink, count, limit)


def _stem(edge_type: EdgeType) -> str:
    return f"raw/relations/{'___'.join(edge_type)}"


def _whole(values: Tensor) -> Tensor:
    """Whole numbers as OGB types them: int64, or float32 if some are missing."""
    if values.is_floating_point() and (values.frac().nan_to_num_().any() or values.isinf().any()):
        raise ValueError("a label, a year or a count is not a whole number")
    return values.float() if values.isnan().any() else values.long()
