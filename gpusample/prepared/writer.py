"""Writes a graph's arrays, and then the manifest that makes them count."""

import re
from collections.abc import Hashable, Iterator

from torch import Tensor

from gpusample.adapter.frames import is_plain_frame
from gpusample.adapter.structure import OwnerType
from gpusample.core.files import sync
from gpusample.datasets._sink import Bar
from gpusample.prepared import frames, manifest, npy, scan, time_order
from gpusample.prepared.contents import Contents, Edges, Nodes, Value, widths
from gpusample.prepared.folder import publish
from gpusample.prepared.scratch import Scratch, view_key
from gpusample.prepared.sorting import sort_edges


class _Arrays:
    """The tensors to store, by file name. One that appears twice is stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.has_frames = False
        self._names: dict[Hashable, str] = {}

    def add(self, tensor: Tensor, owner_type: OwnerType, key: str) -> str:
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

    def describe(self, values: dict[str, Value], owner_type: OwnerType) -> dict[str, object]:
        """Adds the tensors among some attributes, and returns the manifest's entries for all."""
        return {key: self._describe(value, owner_type, key) for key, value in values.items()}

    def _describe(self, value: Value, owner_type: OwnerType, key: str) -> dict[str, object]:
        if isinstance(value.content, Tensor):
            return {"array": self.add(value.content, owner_type, key), "axis": value.axis}
        if not is_plain_frame(value.content):
            return {"value": value.content}
        self.has_frames = True
        entry = frames.describe(value.content, lambda t, n: self.add(t, owner_type, f"{key}.{n}"))
        return {"frame": entry}

    def entry(self, owner_type: OwnerType, part: Nodes | Edges) -> dict[str, object]:
        attributes = self.describe(part.values, owner_type)
        entry: dict[str, object] = {
            "type": owner_type,
            "count": part.count,
            "attributes": attributes,
        }
        if isinstance(part, Nodes) and part.ids is not None:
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
    contents: Contents, scratch: Scratch, options: dict[str, object], time_attr: str | None = None
) -> None:
    """Sorts and publishes a graph. `options` are recorded for whoever wonders how it was made."""
    arrays = _Arrays()
    timed = {} if time_attr is None else time_order.times_of(contents, time_attr)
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
            times, files = time_order.sort_rows(relation, values, of_nodes, scratch, label)
            named = zip(("by", "times", *keys), (values, times, *files), strict=True)
            names = {key: arrays.add(file, edge_type, f"time_order.{key}") for key, file in named}
            entry["time_order"] = {"of_nodes": of_nodes, **names}

    with scratch.bar("Copying attributes", arrays.to_copy(scratch), "B") as bar:
        stored = {name: _filed(tensor, scratch, bar) for name, tensor in arrays.tensors.items()}
    for name, tensor in stored.items():
        scratch.release(tensor).rename(scratch.folder / name)
    scratch.clear()

    with scratch.bar("Saving", sum(tensor.nbytes for tensor in stored.values()), "B") as bar:
        fields["block_bytes"] = scan.BLOCK_BYTES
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
    content, step = npy.raw_bytes(tensor), scan.BLOCK_BYTES
    blocks = [scan.Block(content[at : at + step]) for at in range(0, len(content), step)]
    return {
        "dtype": npy.dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "checksums": [found.checksum for found in scan.scan(blocks, bar.update)],
    }
