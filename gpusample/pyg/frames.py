"""PyTorch Frame's `TensorFrame`, taken apart into plain attributes and put together for a batch.

PyTorch Frame is optional. PyG has imported it if it is installed, and else there are no frames.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from torch import Tensor
from torch_geometric.typing import TensorFrame, torch_frame

from gpusample.engine.writer import Fields
from gpusample.storage.attributes import Attribute, Role
from gpusample.storage.other_stores import BOUNDS, bounds_of

# The columns of one semantic type: a Tensor, a MultiEmbeddingTensor or a MultiNestedTensor.
Block: TypeAlias = Any
_OFFSET = ".offset"  # appended to the key of a block of embeddings
_APART = "\0"  # between a frame's key and a block's, so that no attribute of the user's has both


def users_key(key: str) -> str:
    """Return an attribute's key in the user's data: its frame's key, if it belongs to one."""
    return key.partition(_APART)[0]


def is_ragged(block: Block) -> bool:
    return type(block) is torch_frame.data.MultiNestedTensor


def is_embedding(block: Block) -> bool:
    return type(block) is torch_frame.data.MultiEmbeddingTensor


def blocks_of(frame: TensorFrame) -> Iterator[tuple[str, Block]]:
    """Yield each block with its name, such as "numerical", "text_tokenized.input_ids" or "y"."""
    for stype, held in frame.feat_dict.items():
        if isinstance(held, dict):
            yield from ((f"{stype}.{key}", block) for key, block in held.items())
        else:
            yield str(stype), held
    if frame.y is not None:
        yield "y", frame.y


def with_blocks(frame: TensorFrame, rows: int, change: Callable[[str, Block], Block]) -> Any:
    """Return a frame of `rows` rows, with each block replaced by what `change` returns.

    No constructor runs, since PyTorch Frame's constructors wait for the GPU.
    """
    made = copy.copy(frame)
    for stype, held in frame.feat_dict.items():
        if isinstance(held, dict):
            made.feat_dict[stype] = {k: change(f"{stype}.{k}", block) for k, block in held.items()}
        else:
            made.feat_dict[stype] = change(str(stype), held)
    if frame.y is not None:
        made.y = change("y", frame.y)
    if frame._num_rows is not None:
        made._num_rows = rows
    return made


def with_values(block: Block, rows: int, values: Tensor, offset: Tensor) -> Block:
    """Return a copy of a ragged block, or of a block of embeddings, with other contents."""
    made = object.__new__(type(block))
    vars(made).update(vars(block), num_rows=rows, values=values, offset=offset)
    return made


def is_plain_frame(value: object) -> bool:
    """Return whether `value` is a frame that slices its blocks, with no indexing of its own."""
    if not isinstance(value, TensorFrame) or type(value).__getitem__ is not TensorFrame.__getitem__:
        return False
    return all(
        isinstance(block, Tensor) or is_ragged(block) or is_embedding(block)
        for _, block in blocks_of(value)
    )


def tensors_of(frame: TensorFrame) -> list[Tensor]:
    """Return all the tensors that a plain frame is made of."""
    return [
        tensor
        for _, block in blocks_of(frame)
        for tensor in ([block] if isinstance(block, Tensor) else [block.values, block.offset])
    ]


def check_frame(frame: TensorFrame, title: str) -> None:
    """Check that each block has as many rows as its frame.

    The frame's constructor has checked as much, but blocks can be replaced afterwards.
    """
    for name, block in blocks_of(frame):
        rows = block.values if is_embedding(block) else block
        if (count := len(rows) if rows.dim() else 0) != len(frame):
            raise ValueError(
                f"{title}.{name} has {count:,} rows, and its TensorFrame has {len(frame):,}"
            )


class FrameForm:
    """What stands for a frame in the template of batches, while its blocks are attributes."""

    def __init__(self, key: str, title: str, frame: TensorFrame, per_edge: bool) -> None:
        check_frame(frame, title)
        self.per_edge = per_edge
        self._prefix, self._title, self._frame = key + _APART, title, copy.copy(frame)

    def attributes(self, uncopied: Collection[str]) -> dict[str, Attribute]:
        """Return the frame's tensors, by key. The ones that `uncopied` names are never copied."""
        found: dict[str, Attribute] = {}
        rows = len(self._frame)

        def add(name: str, value: Tensor, role: Role, **more: int) -> None:
            title = f"{self._title}.{name}"
            attribute = Attribute.of(
                title, value, uncopied=title in uncopied and role is not Role.WHOLE
            )
            found[self._prefix + name] = replace(attribute, role=role, **more)  # type: ignore[arg-type]

        column = Role.COLUMN if rows else Role.ROWS  # without rows, padding has none to repeat
        for name, block in blocks_of(self._frame):
            if is_ragged(block):
                sizes = rows, block.num_cols, len(block.values)
                bounds = bounds_of(block.offset, *sizes, f"{self._title}.{name}")
                add(name + BOUNDS, bounds, column)
                add(name, block.values, Role.ENTRIES, num_rows=rows)
            elif is_embedding(block):
                add(name, block.values, column)
                add(name + _OFFSET, block.offset, Role.WHOLE)
            else:
                add(name, block, column)
        return found

    def build(self, gathered: Fields, rows: int) -> TensorFrame | None:
        """Return a batch's frame, and take its tensors out of `gathered`.

        The result is None if they are not there.
        """

        def block_of(name: str, block: Block) -> Block:
            key = self._prefix + name
            values = gathered.pop(key)
            if isinstance(block, Tensor):
                return values
            offset = gathered.pop(key + (BOUNDS if is_ragged(block) else _OFFSET))
            return with_values(block, rows, values, offset)

        if self._prefix + next(blocks_of(self._frame))[0] not in gathered:
            return None
        return with_blocks(self._frame, rows, block_of)
