"""What to sample, resolved down to numbered node types and relations."""

from dataclasses import dataclass

# Bits of `Step.exclude`.
TARGETS = 1
REVERSES = 2


@dataclass(frozen=True)
class Step:
    """One relation's part of one hop: draw edges into the frontier of its target type."""

    relation: int
    source: int  # node type
    target: int
    fanout: int  # -1 takes all
    salt: int  # separates this step's random numbers from the others'
    exclude: int = 0  # drop the batch's target links, their reverses, or both
    edge_ids: bool = True  # whether anything reads them
    ranged: bool = False  # whether time narrows the rows
    weighted: bool = False
    closed: bool = False  # keep only edges from nodes that the batch already has


@dataclass(frozen=True)
class Mirror:
    """Merge the reversed edges of `partner` into `relation`, ordered by (target, source)."""

    relation: int
    partner: int
    mutual: bool = False  # `partner` then becomes the reverse of the result
    edge_ids: bool = False


@dataclass(frozen=True)
class Plan:
    hops: tuple[tuple[Step, ...], ...]
    replace: bool = False
    disjoint: bool = False
    newest: bool = False  # of the eligible edges, consider the `fanout` latest only
    window: int = -1  # how much older than its seed an edge may be; -1 for no limit
    induced: tuple[Step, ...] | None = None  # closed steps whose edges replace the hops'
    mirrors: tuple[Mirror, ...] | None = None
    exact: bool = False  # size every step by reading its count: less memory, more waiting

    @property
    def keeps_hops(self) -> bool:
        """Whether the edges of a batch are still grouped by hop."""
        return self.induced is None and self.mirrors is None
