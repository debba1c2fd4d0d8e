"""Tensors without contents, each of which knows where its rows are and what they depend on."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.core.devices import CPU
from gpusample.nn.values import Untraceable


class Ids(enum.Enum):
    """The node ids that a tensor holds. A batch numbers its nodes anew, so ids are not values."""

    SOURCES = "of the edges' sources"
    TARGETS = "of the edges' targets"
    ENDS = "of both, as in an edge_index"
    OWN = "each node's own, as in self-loops"


class Rows(NamedTuple):
    """A tensor has a row for each of some nodes or edges along `dim`."""

    dim: int
    # The lengths of the sets that are joined there. No two sets have one length, so it names them.
    sets: tuple[int, ...]
    step: int = 1  # from one row to the next, where another dimension has been merged into `dim`
    aggregated: bool = False  # it depends on a node's in-edges, which a batch's sources lack
    ids: Ids | None = None

    @property
    def length(self) -> int:
        return sum(self.sets)


class Plain(enum.Enum):
    """A tensor without such rows."""

    WEIGHT = "one of the layer's own tensors"
    FIXED = "made from those alone"
    UNIFORM = "one number throughout, and so it fits any rows"
    LAST_ID = "the largest of some ids, which is only good for counting the nodes"
    UNKNOWN = "written through a view in a way that is not followed"
    SEALED = "edges or weights that only `propagate` may read"


Kind = Rows | Plain


class Shadow(Tensor):
    """It claims to be on the CPU, so that a layer takes the same path for any device."""

    kind: Kind
    family: list["Shadow"]  # all that may share its memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Any:  # type: ignore[override]
        raise Untraceable("a tensor is used outside the call of the layer that it was given to")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Shadow({list(self.shape)}, {self.kind})"

    @property
    def rows(self) -> Rows | None:
        return self.kind if isinstance(self.kind, Rows) else None

    def write(self, kind: Kind) -> None:
        """Takes what an in-place operator has put into it, and so into its views and its base."""
        for other in [other for other in self.family if other is not self]:
            other.kind = _after_write(other, self, kind)
        self.kind = kind


def shadow(shape: Sequence[int], dtype: torch.dtype, kind: Kind, base: Any = None) -> Shadow:
    """A new shadow, which is a view of `base` if there is one."""
    made: Shadow = Tensor._make_wrapper_subclass(Shadow, shape, dtype=dtype, device=CPU)  # type: ignore[assignment]
    made.kind, made.family = kind, [] if base is None else base.family
    made.family.append(made)
    return made


def _after_write(other: Shadow, written: Shadow, kind: Kind) -> Kind:
    old = other.kind
    if isinstance(old, Rows):
        if old.ids or not isinstance(kind, Rows) or kind.ids or kind.sets != old.sets:
            return Plain.UNKNOWN
        return old._replace(aggregated=old.aggregated or kind.aggregated)
    if old not in (Plain.UNIFORM, Plain.FIXED):
        return Plain.UNKNOWN
    if not isinstance(kind, Rows):
        return Plain.FIXED
    lengths = [dim for dim, size in enumerate(other.shape) if size == written.size(kind.dim)]
    if old is Plain.UNIFORM and len(lengths) == 1 and not kind.ids:  # as in out[:, :4] = rows
        return kind._replace(dim=lengths[0])
    return Plain.UNKNOWN


def reshaped(rows: Rows, old: Sequence[int], new: Sequence[int]) -> Rows | None:
    """Where the rows are in another shape of the same elements, unless it splits them."""
    stride = rows.step * math.prod(old[rows.dim + 1 :])
    for dim, size in enumerate(new):
        inner = math.prod(new[dim + 1 :])
        if inner and stride >= inner and not stride % inner:
            step = stride // inner
            if not size % (rows.length * step):
                return rows._replace(dim=dim, step=step)
    return None
