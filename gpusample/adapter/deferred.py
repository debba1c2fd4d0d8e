"""The `defer` argument, and the fields of a batch that are gathered when they are first read."""

from collections import UserDict
from collections.abc import Collection, Sequence
from typing import Any

from gpusample.adapter.frames import users_key
from gpusample.adapter.values import describe_value
from gpusample.features.deferred import Deferred


def read_defer(value: object) -> frozenset[str]:
    names = () if value is None else (value,) if isinstance(value, str) else value
    if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
        raise TypeError(
            "defer must be the name of a node attribute or a list of them, not "
            f"{describe_value(value)}"
        )
    return frozenset(names)


def check_deferred(names: frozenset[str], node_attributes: Sequence[Collection[str]]) -> None:
    present = {users_key(name) for attributes in node_attributes for name in attributes}
    if missing := names - present:
        raise ValueError(
            f"defer names {min(missing)!r}, but the data's node attributes are {sorted(present)}"
        )


class DeferringFields(UserDict[str, Any]):
    """What a storage keeps its fields in. No `Deferred` ever comes out of it, except by `data`."""

    def __getitem__(self, key: str) -> Any:
        item = self.data[key]
        return item.read() if isinstance(item, Deferred) else item

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and deep copies hold the rows, and not the graph's whole attribute."""
        return dict, (dict(self),)
