"""A graph whose CSR exists already, which loaders take in place of a `Data` object."""

from typing import Any

from gpusample.core.graph import Relation


class IndexedGraph:
    """`data` holds the attributes, and `relations` the edges, by edge type or under None.

    The relations lie on the host, have edge ids, and have been checked: kernels will trust them.
    """

    def __init__(self, data: Any, relations: dict[Any, Relation]) -> None:
        self.data, self._relations = data, relations
