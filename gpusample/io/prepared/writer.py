"""Writes a graph's sorted arrays, and then the manifest that publishes them."""

import itertools
import re
from collections.abc import Hashable, Iterator

from torch import Tensor

from gpusample.backends.cpu.backend import CpuBackend
from gpusample.core import tuning
from gpusample.core.files import sync
from gpusample.core.graph import EdgeType, Relation
from gpusample.io.arrays import Bar
from gpusample.io.prepared import frames, manifest, npy
from gpusample.io.prepared.contents import (
    AttributeValue,
    EdgeContents,
    GraphContents,
    NodeContents,
    widths,
)
from gpusample.io.prepared.folder import publish
from gpusample.io.prepared.scratch import Scratch, view_key
from gpusample.io.prepared.sorting import allocator, sort_edges
from gpusample.pyg.frames import is_plain_frame
from gpusample.pyg.graph import TypeName, label
from gpusample.pyg.times import check_times, read_times
from gpusample.pyg.values import describe_value
from gpusample.storage.csr import sort_by_time


def write(
    contents: GraphContents,
    scratch: Scratch,
    options: dict[str, object],
    time_attr: str | None = None,
) -> None:
    """Sort and publish a graph. `options` go into the manifest, only as a record."""
    arrays = _ArrayFiles()
    timed = {} if time_attr is None else _times_by_edge_type(contents, time_attr)
    nodes = [arrays.entry(*item) for item in contents.nodes.items()]
    edges = [arrays.entry(*item) for item in contents.edges.items()]
    fields = {
        "name": contents.name,
        "options": options,
        "id_dtype": npy.dtype_name(contents.id_dtype),
        "num_classes": contents.num_classes,
        "target_type": contents.target_type,
        "splits": {key: arrays.add(ids, None, key) for key, ids in contents.splits.items()},
        "nodes": nodes,
        "edges": edges,
        "attributes": arrays.describe(contents.values, None),
    }
    if arrays.has_frames:
        fields["version"] = manifest.NEWEST
    if contents.class_names is not None:
        fields["class_names"] = contents.class_names
    if contents.table_schema is not None:
        fields["table_schema"] = contents.table_schema

    counts = [of_type.count for of_type in contents.edges.values()]
    dtypes = widths([of_type.count for of_type in contents.nodes.values()], counts)
    width = sum(dtype.itemsize for dtype in dtypes)
    by_time = sum(contents.edges[edge_type].count for edge_type in timed) * (width + 8)
    scratch.need(arrays.to_copy(scratch) + sum(counts) * width + by_time)
    for entry, (edge_type, of_type) in zip(edges, contents.edges.items(), strict=True):
        label = "Sorting edges" if edge_type is None else f"Sorting {' '.join(edge_type)}"
        relation, files = sort_edges(*of_type.ends(), dtypes, scratch, label)
        keys = ["pairs"] if relation.stride == 2 else ["sources", "edge_ids"]
        offsets = scratch.write([relation.offsets], dtypes[1], relation.offsets.shape)
        for key, file in zip(("offsets", *keys), (offsets, *files), strict=True):
            entry[key] = arrays.add(file, edge_type, key)
        if of_type.unpaired:
            entry["unpaired"] = list(of_type.unpaired)
        if edge_type in timed:
            values, of_nodes = timed[edge_type]
            times, files = sort_rows(relation, values, of_nodes, scratch, label)
            named = zip(("by", "times", *keys), (values, times, *files), strict=True)
            names = {key: arrays.add(file, edge_type, f"time_order.{key}") for key, file in named}
            entry["time_order"] = {"of_nodes": of_nodes, **names}

    with scratch.bar("Copying attributes", arrays.to_copy(scratch), "B") as bar:
        stored = {name: _as_file(tensor, scratch, bar) for name, tensor in arrays.tensors.items()}
    for name, tensor in stored.items():
        scratch.release(tensor).rename(scratch.folder / name)
    scratch.clear()

    with scratch.bar("Saving", sum(tensor.nbytes for tensor in stored.values()), "B") as bar:
        fields["block_bytes"] = npy.BLOCK_BYTES
        fields["arrays"] = {
            name: _sync_and_checksum(name, stored[name], scratch, bar) for name in stored
        }
    publish(scratch.folder, fields)


def _times_by_edge_type(
    contents: GraphContents, key: str
) -> dict[EdgeType | None, tuple[Tensor, bool]]:
    """Return each timed edge type's checked times, and whether they are its source nodes'."""
    node_values = {
        t: nodes.values[key] for t, nodes in contents.nodes.items() if key in nodes.values
    }
    edge_values = {
        t: edges.values[key] for t, edges in contents.edges.items() if key in edges.values
    }
    checked: dict[TypeName, Tensor] = {}
    for type_name, value in itertools.chain(node_values.items(), edge_values.items()):
        times, name = value.content, label(key, type_name)
        if not (value.sliced and isinstance(times, Tensor) and times.dim() == 1):
            raise ValueError(
                f"{name} must be a tensor with one time for each node or edge, not "
                f"{describe_value(times)}"
            )
        for chunk in read_times(times, name).split(tuning.CHUNK_EDGES):
            check_times(chunk, name)
        checked[type_name] = times
    if not checked:
        keys = {name for nodes in contents.nodes.values() for name in nodes.values}
        keys |= {name for edges in contents.edges.values() for name in edges.values}
        raise ValueError(
            f"time_attr={key!r} is no attribute of nodes or edges, which have {sorted(keys)}"
        )
    if node_values and edge_values:
        raise ValueError(f"time_attr={key!r} is on node types and on edge types: keep one kind")

    of_nodes, result = bool(node_values), {}
    for edge_type, edges in contents.edges.items():
        source_type = None if edge_type is None else edge_type[0]
        timed_type = source_type if of_nodes else edge_type
        if timed_type in checked and edges.count:
            result[edge_type] = checked[timed_type], of_nodes
    return result


def sort_rows(
    relation: Relation, times: Tensor, of_nodes: bool, scratch: Scratch, title: str
) -> tuple[Tensor, list[Tensor]]:
    """Sort each CSR row by time, and return the file of the times and the files of the edges."""
    files: list[Tensor] = []
    allocate = allocator(scratch, relation.num_edges, files)
    with scratch.bar(f"{title} by time", relation.num_edges) as bar:
        sort_by_time(relation, times, of_nodes, True, CpuBackend(), bar.update, False, allocate)
    return files[0], files[1:]


class _ArrayFiles:
    """The tensors to store, by file name. One that appears twice is stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.has_frames = False
        self._names: dict[Hashable, str] = {}

    def add(self, tensor: Tensor, type_name: TypeName, key: str) -> str:
        """Add a tensor to store, and return the name of its file."""
        prefix = "-".join(type_name) if isinstance(type_name, tuple) else type_name
        words = key if prefix is None else f"{prefix}.{key}"
        if view_key(tensor) not in self._names:
            stem = re.sub(r"[^a-z0-9_.-]|^\.", "_", words.lower())[:100] or "_"
            while f"{stem}.npy" in self.tensors:
                stem += f"-{len(self.tensors)}"
            self._names[view_key(tensor)] = f"{stem}.npy"
            self.tensors[f"{stem}.npy"] = tensor
        return self._names[view_key(tensor)]

    def describe(self, values: dict[str, AttributeValue], type_name: TypeName) -> dict[str, object]:
        """Add the tensors among `values`, and return a manifest entry for each attribute."""
        return {key: self._describe(value, type_name, key) for key, value in values.items()}

    def _describe(self, value: AttributeValue, type_name: TypeName, key: str) -> dict[str, object]:
        if isinstance(value.content, Tensor):
            return {"array": self.add(value.content, type_name, key), "axis": value.axis}
        if not is_plain_frame(value.content):
            return {"value": value.content}
        self.has_frames = True
        entry = frames.describe(value.content, lambda t, n: self.add(t, type_name, f"{key}.{n}"))
        return {"frame": entry}

    def entry(self, type_name: TypeName, of_type: NodeContents | EdgeContents) -> dict[str, object]:
        """Add the tensors of one node type or edge type, and return its manifest entry."""
        attributes = self.describe(of_type.values, type_name)
        entry: dict[str, object] = {
            "type": type_name,
            "count": of_type.count,
            "attributes": attributes,
        }
        if isinstance(of_type, NodeContents) and of_type.ids is not None:
            arrays = {"values": of_type.ids.values, "offsets": of_type.ids.offsets}
            entry["ids"] = {
                key: self.add(tensor, type_name, f"id_{key}")
                for key, tensor in arrays.items()
                if tensor is not None
            }
        return entry

    def to_copy(self, scratch: Scratch) -> int:
        """Return the bytes of the tensors that are not scratch files yet."""
        return sum(tensor.nbytes for tensor in self.tensors.values() if not scratch.holds(tensor))


def _as_file(tensor: Tensor, scratch: Scratch, bar: Bar) -> Tensor:
    """Return `tensor` as a scratch file, copying it unless it is one already."""

    def chunks() -> Iterator[Tensor]:
        for block in npy.blocks(tensor):
            yield block
            bar.update(block.nbytes)

    return tensor if scratch.holds(tensor) else scratch.write(chunks(), tensor.dtype, tensor.shape)


def _sync_and_checksum(name: str, tensor: Tensor, scratch: Scratch, bar: Bar) -> dict[str, object]:
    """Flush a file to the disk, and return its manifest entry with its checksums."""
    sync(scratch.folder / name)
    content, step = npy.raw_bytes(tensor), npy.BLOCK_BYTES
    blocks = [npy.ChecksumBlock(content[at : at + step]) for at in range(0, len(content), step)]
    return {
        "dtype": npy.dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "checksums": [found.checksum for found in npy.scan(blocks, bar.update)],
    }
