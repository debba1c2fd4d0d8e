"""The fields of a batch that are gathered when they are first read."""

from collections import UserDict
from typing import Any

from gpusample.features.deferred import Deferred


class DeferringFields(UserDict[str, Any]):
    """What a storage keeps its fields in. No `Deferred` ever comes out of it, except by `data`."""

    def __getitem__(self, key: str) -> Any:
        item = self.data[key]
        return item.read() if isinstance(item, Deferred) else item

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and deep copies hold the rows, and not the graph's whole attribute."""
        return dict, (dict(self),)
