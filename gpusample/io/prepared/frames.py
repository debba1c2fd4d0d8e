"""Stores a `TensorFrame` in a prepared graph, as its tensors and its column names."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch_geometric.typing import WITH_TORCH_FRAME, TensorFrame, torch_frame

from gpusample.core import tuning
from gpusample.io.prepared.manifest import Entry
from gpusample.io.prepared.scratch import Scratch
from gpusample.pyg import frames
from gpusample.pyg.frames import Block
from gpusample.storage.attributes import dense_view
from gpusample.storage.other_stores import INDEX_BYTES, check_offsets


def storable(frame: TensorFrame, name: str) -> TensorFrame:
    """Check that a frame can be stored, and return it with dense, detached tensors."""

    def dense(tensor: Tensor, key: str) -> Tensor:
        view = dense_view(tensor.detach())
        if view is None or view.is_meta:
            raise TypeError(f"{name}.{key} is no dense tensor with values, so it cannot be stored")
        return view

    def checked(key: str, block: Block) -> Block:
        if isinstance(block, Tensor):
            return dense(block, key)
        if frames.is_ragged(block):
            sizes = len(block), block.num_cols, len(block.values)
            check_offsets(block.offset, *sizes, f"{name}.{key}")
        return frames.with_values(block, len(block), dense(block.values, key), block.offset)

    frames.check_frame(frame, name)
    for column in itertools.chain(*frame.col_names_dict.values()):
        if not isinstance(column, str | int):
            raise TypeError(
                f"{name} has a column named {column!r}: only text and integers can be stored"
            )
    return frames.with_blocks(frame, len(frame), checked)


def describe(frame: TensorFrame, add: Callable[[Tensor, str], str]) -> Entry:
    """Return a frame's manifest entry. `add` stores a named tensor and returns its file's name."""

    def entry(key: str, block: Block) -> Entry:
        if isinstance(block, Tensor):
            return {"kind": "dense", "values": add(block, key)}
        return {
            "kind": "ragged" if frames.is_ragged(block) else "embedding",
            "cells": block.num_cols,
            "values": add(block.values, key),
            "offset": add(block.offset, f"{key}.offset"),
        }

    described = frames.with_blocks(frame, len(frame), entry)
    groups = [
        {"stype": str(stype), "names": frame.col_names_dict[stype]}
        | {"blocks" if isinstance(frame.feat_dict[stype], dict) else "block": held}
        for stype, held in described.feat_dict.items()
    ]
    return {"rows": len(frame), "columns": groups, "y": described.y}


def restore(entry: Entry, open_array: Callable[[str], Tensor]) -> TensorFrame:
    """Rebuild a frame from its manifest entry. Raise `ValueError` if its arrays do not fit."""
    if not WITH_TORCH_FRAME:
        raise ImportError(
            "this prepared graph holds a TensorFrame, which needs PyTorch Frame: "
            "pip install 'gpusample[frame]'",
            name="torch_frame",
        )
    rows, kinds = entry["rows"], torch_frame.data

    def block(fields: Entry) -> Block:
        values = open_array(fields["values"])
        if fields["kind"] == "dense":
            return values
        kind = {"ragged": kinds.MultiNestedTensor, "embedding": kinds.MultiEmbeddingTensor}
        try:
            return kind[fields["kind"]](rows, fields["cells"], values, open_array(fields["offset"]))
        except AssertionError:
            raise ValueError(f"{fields['offset']} does not fit {fields['values']}") from None

    blocks, names = {}, {}
    for group in entry["columns"]:
        stype = torch_frame.stype(group["stype"])
        names[stype] = group["names"]
        if "blocks" in group:
            blocks[stype] = {key: block(fields) for key, fields in group["blocks"].items()}
        else:
            blocks[stype] = block(group["block"])
    y = block(entry["y"]) if entry["y"] else None
    return TensorFrame(blocks, names, y, rows)


def selected(
    frame: TensorFrame,
    selections: list[Tensor | None],
    copied: Callable[[Tensor], Tensor],
    scratch: Scratch,
) -> TensorFrame:
    """Return a frame of the rows that each selection picks in turn, in scratch files.

    A selection of None picks all rows. `copied` makes the same selection from one tensor.
    """
    count = sum(len(frame if picks is None else picks) for picks in selections)

    def chunks(block: Block) -> Iterator[Block]:
        if not count:
            return
        row_bytes = (INDEX_BYTES * len(block.values) + block.offset.nbytes) // len(block)
        step = tuning.CHUNK_BYTES // 4 // row_bytes + 1
        for picks in selections:
            for at in range(0, len(block if picks is None else picks), step):
                rows = slice(at, min(at + step, len(block)))
                yield block[rows if picks is None else picks[rows].to(block.device)]

    def offsets(block: Block) -> Iterator[Tensor]:
        end = 0
        yield torch.zeros(1, dtype=torch.int64)
        for chunk in chunks(block):
            yield chunk.offset[1:].long() + end
            end += len(chunk.values)

    def cut(_: str, block: Block) -> Block:
        if isinstance(block, Tensor):
            return copied(block)
        if frames.is_embedding(block):
            return frames.with_values(block, count, copied(block.values), block.offset)
        entries = (chunk.values for chunk in chunks(block))
        values = scratch.write(entries, block.dtype, [None, *block.values.shape[1:]])
        offset = scratch.write(offsets(block), torch.int64, [None])
        return frames.with_values(block, count, values, offset)

    return frames.with_blocks(frame, count, cut)


def first_rows(frame: TensorFrame, limit: int) -> TensorFrame:
    """Return `frame[:limit]`, as views of the frame's tensors."""
    rows = min(len(frame), limit)

    def cut(_: str, block: Block) -> Block:
        if isinstance(block, Tensor):
            return block[:rows]
        if frames.is_embedding(block):
            return frames.with_values(block, rows, block.values[:rows], block.offset)
        offset = block.offset[: rows * block.num_cols + 1]
        return frames.with_values(block, rows, block.values[: int(offset[-1])], offset)

    return frames.with_blocks(frame, rows, cut)
