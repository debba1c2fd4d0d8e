"""The private parts of PyG that gpusample relies on. No other module may touch any.

They are here for speed: through PyG's public ways, making a batch object takes four times as long.
"""

import weakref
from collections import UserDict
from collections.abc import Mapping
from typing import Any

from torch_geometric.data import Data

from gpusample.storage.other_stores import Deferred

ORIGINAL_EDGES = "_orig_edge_index"  # the key under which PyG's loaders keep one-way edges
_MESSAGE_HOOKS = tuple(
    f"_{stage}_forward_{when}hooks"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("pre_", "")
)


class DeferringFields(UserDict[str, Any]):
    """A storage's dict of fields, which reads a `Deferred` on access. `data` has it unread."""

    def __getitem__(self, key: str) -> Any:
        item = self.data[key]
        return item.read() if isinstance(item, Deferred) else item

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and deep-copy the batch's rows, and not the graph's whole attribute."""
        return dict, (dict(self),)


def copy_data(data: Data) -> tuple[Data, dict[str, Any]]:
    """Return `copy.copy` of a plain `Data` object, and the copy's `entries`."""
    old = data._store
    copied, storage = object.__new__(type(data)), object.__new__(type(old))
    own, mapping = vars(storage), old._mapping.copy()
    vars(copied).update(vars(data), _store=storage)
    own.update(vars(old), _mapping=mapping, _parent=weakref.ref(copied))
    own.pop("_cached_attr", None)
    return copied, mapping


def entries(storage: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dict inside a storage.

    Only a fresh copy, which has cached nothing, may be filled through it.
    """
    return storage._mapping  # type: ignore[attr-defined]


def defer(storage: Any) -> dict[str, Any]:
    """Let a fresh storage hold `Deferred` fields, and return the dict to put them in."""
    fields = DeferringFields()
    fields.data = storage._mapping
    vars(storage)["_mapping"] = fields
    return fields.data


def raw_stores(data: Any) -> dict[Any, dict[str, Any]]:
    """Return the dicts inside a batch, by type or under None, with the deferred fields unread."""
    if isinstance(data, Data):
        storages = {None: data._store}
    else:
        storages = {None: data._global_store, **data._node_store_dict, **data._edge_store_dict}
    mappings = {type_name: storage._mapping for type_name, storage in storages.items()}
    return {
        type_name: mapping.data if isinstance(mapping, DeferringFields) else mapping
        for type_name, mapping in mappings.items()
    }


def has_message_hooks(layer: Any) -> bool:
    """Return whether a `MessagePassing` layer has hooks on any stage of its `propagate`."""
    return any(map(vars(layer).__getitem__, _MESSAGE_HOOKS))


def is_lazy(module: object) -> bool:
    """Return whether one of PyG's layers still has the hook that sizes its parameters."""
    return "_hook" in vars(module) and type(module).__module__.startswith("torch_geometric.")
