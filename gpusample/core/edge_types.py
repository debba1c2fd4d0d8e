"""Which edge type is the reverse of which, by PyG's rule of a `rev_` prefix."""

from collections.abc import Iterable

EdgeType = tuple[str, str, str]  # the sources' node type, a name, and the targets' node type
_PREFIX = "rev_"


def reverse_of(edge_type: EdgeType) -> EdgeType:
    """The type for the reverses of a type's edges: (b, rev_r, a) for (a, r, b)."""
    source, name, target = edge_type
    return target, _PREFIX + name, source


def is_reverse(edge_type: EdgeType) -> bool:
    """Whether its name says that it reverses another type."""
    return edge_type[1].startswith(_PREFIX)


def twins(edge_type: EdgeType, among: Iterable[EdgeType]) -> list[EdgeType]:
    """The types that are named as its reverse, or whose reverse it is named as."""
    return [t for t in among if t == reverse_of(edge_type) or reverse_of(t) == edge_type]


def running_back(edge_type: EdgeType, among: Iterable[EdgeType]) -> list[EdgeType]:
    """The types from its targets to its sources, of any name. It is one if its ends match."""
    source, _, target = edge_type
    return [other for other in among if other[::2] == (target, source)]
