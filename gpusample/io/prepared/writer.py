"""Writes a graph's sorted arrays, and then the manifest that makes them count."""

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


def times_of(contents: GraphContents, key: str) -> dict[EdgeType | None, tuple[Tensor, bool]]:
    """For each edge type that has them, its checked times, and whether they are its sources'."""
    kinds = [
        {owner: part.values[key] for owner, part in parts.items() if key in part.values}
        for parts in (contents.nodes, contents.edges)
    ]
    for owner, value in itertools.chain(*(kind.items() for kind in kinds)):
        times = value.content
        if not (value.sliced and isinstance(times, Tensor) and times.dim() == 1):
            raise ValueError(
                f"{label(key, owner)} must be a tensor with one time for each node or edge, not "
                f"{describe_value(times)}"
            )
        for piece in read_times(times, label(key, owner)).split(tuning.CHUNK_EDGES):
            check_times(piece, label(key, owner))
    if not any(kinds):
        parts = *contents.nodes.values(), *contents.edges.values()
        keys = sorted({name for part in parts for name in part.values})  # type: ignore[attr-defined]
        raise ValueError(f"time_attr={key!r} is no attribute of nodes or edges, which have {keys}")
    if all(kinds):
        raise ValueError(f"time_attr={key!r} is on node types and on edge types: keep one kind")
    of_nodes, found = bool(kinds[0]), kinds[0] or kinds[1]
    owners = {own: own and own[0] if of_nodes else own for own in contents.edges}
    return {
        own: (found[owner].content, of_nodes)  # type: ignore[misc, index]
        for own, owner in owners.items()
        if owner in found and contents.edges[own].count
    }


def sort_rows(
    relation: Relation, times: Tensor, of_nodes: bool, scratch: Scratch, title: str
) -> tuple[Tensor, list[Tensor]]:
    """The files of the sorted times, and of the edges in their order, as from `sort_edges`."""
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

    def add(self, tensor: Tensor, owner_type: TypeName, key: str) -> str:
        """Notes a tensor to store, and returns the name of its file."""
        owner = "-".join(owner_type) if isinstance(owner_type, tuple) else owner_type
        words = key if owner is None else f"{owner}.{key}"
        if view_key(tensor) not in self._names:
            stem = re.sub(r"[^a-z0-9_.-]|^\.", "_", words.lower())[:100] or "_"
            while f"{stem}.npy" in self.tensors:
                stem += f"-{len(self.tensors)}"
            self._names[view_key(tensor)] = f"{stem}.npy"
            self.tensors[f"{stem}.npy"] = tensor
        return self._names[view_key(tensor)]

    def describe(
        self, values: dict[str, AttributeValue], owner_type: TypeName
    ) -> dict[str, object]:
        """Adds the tensors among some attributes, and returns the manifest's entries for all."""
        return {key: self._describe(value, owner_type, key) for key, value in values.items()}

    def _describe(self, value: AttributeValue, owner_type: TypeName, key: str) -> dict[str, object]:
        if isinstance(value.content, Tensor):
            return {"array": self.add(value.content, owner_type, key), "axis": value.axis}
        if not is_plain_frame(value.content):
            return {"value": value.content}
        self.has_frames = True
        entry = frames.describe(value.content, lambda t, n: self.add(t, owner_type, f"{key}.{n}"))
        return {"frame": entry}

    def entry(self, owner_type: TypeName, part: NodeContents | EdgeContents) -> dict[str, object]:
        attributes = self.describe(part.values, owner_type)
        entry: dict[str, object] = {
            "type": owner_type,
            "count": part.count,
            "attributes": attributes,
        }
        if isinstance(part, NodeContents) and part.ids is not None:
            arrays = {"values": part.ids.values, "offsets": part.ids.offsets}
            entry["ids"] = {
                key: self.add(tensor, owner_type, f"id_{key}")
                for key, tensor in arrays.items()
                if tensor is not None
            }
        return entry

    def to_copy(self, scratch: Scratch) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values() if not scratch.holds(tensor))


def write(
    contents: GraphContents,
    scratch: Scratch,
    options: dict[str, object],
    time_attr: str | None = None,
) -> None:
    """Sorts and publishes a graph. `options` are recorded for whoever wonders how it was made."""
    arrays = _ArrayFiles()
    timed = {} if time_attr is None else times_of(contents, time_attr)
    nodes = [arrays.entry(node_type, part) for node_type, part in contents.nodes.items()]
    edges = [arrays.entry(edge_type, part) for edge_type, part in contents.edges.items()]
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

    counts = [part.count for part in contents.edges.values()]
    dtypes = widths([part.count for part in contents.nodes.values()], counts)
    width = sum(dtype.itemsize for dtype in dtypes)
    by_time = sum(contents.edges[edge_type].count for edge_type in timed) * (width + 8)
    scratch.need(arrays.to_copy(scratch) + sum(counts) * width + by_time)
    for entry, (edge_type, part) in zip(edges, contents.edges.items(), strict=True):
        label = "Sorting edges" if edge_type is None else f"Sorting {' '.join(edge_type)}"
        relation, files = sort_edges(*part.ends(), dtypes, scratch, label)
        keys = ["pairs"] if relation.stride == 2 else ["sources", "edge_ids"]
        offsets = scratch.write([relation.offsets], dtypes[1], relation.offsets.shape)
        for key, file in zip(("offsets", *keys), (offsets, *files), strict=True):
            entry[key] = arrays.add(file, edge_type, key)
        if part.unpaired:
            entry["unpaired"] = list(part.unpaired)
        if edge_type in timed:
            values, of_nodes = timed[edge_type]
            times, files = sort_rows(relation, values, of_nodes, scratch, label)
            named = zip(("by", "times", *keys), (values, times, *files), strict=True)
            names = {key: arrays.add(file, edge_type, f"time_order.{key}") for key, file in named}
            entry["time_order"] = {"of_nodes": of_nodes, **names}

    with scratch.bar("Copying attributes", arrays.to_copy(scratch), "B") as bar:
        stored = {name: _filed(tensor, scratch, bar) for name, tensor in arrays.tensors.items()}
    for name, tensor in stored.items():
        scratch.release(tensor).rename(scratch.folder / name)
    scratch.clear()

    with scratch.bar("Saving", sum(tensor.nbytes for tensor in stored.values()), "B") as bar:
        fields["block_bytes"] = npy.BLOCK_BYTES
        fields["arrays"] = {name: _seal(name, stored[name], scratch, bar) for name in stored}
    publish(scratch.folder, fields)


def _filed(tensor: Tensor, scratch: Scratch, bar: Bar) -> Tensor:
    """`tensor` as a scratch file: itself, if it is one already."""

    def parts() -> Iterator[Tensor]:
        for block in npy.blocks(tensor):
            yield block
            bar.update(block.nbytes)

    return tensor if scratch.holds(tensor) else scratch.write(parts(), tensor.dtype, tensor.shape)


def _seal(name: str, tensor: Tensor, scratch: Scratch, bar: Bar) -> dict[str, object]:
    """Gets a file onto the disk, and returns its entry in the manifest."""
    sync(scratch.folder / name)
    content, step = npy.raw_bytes(tensor), npy.BLOCK_BYTES
    blocks = [npy.ChecksumBlock(content[at : at + step]) for at in range(0, len(content), step)]
    return {
        "dtype": npy.dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "checksums": [found.checksum for found in npy.scan(blocks, bar.update)],
    }
