"""The private parts of PyG that gpusample relies on. No other module may touch any.

They are here for speed: through PyG's public ways, making a batch object takes four times as long.
"""

import weakref
from collections import UserDict
from collections.abc import Mapping
from typing import Any

from torch_geometric.data import Data

from gpusample.storage.other_stores import Deferred

DATA_ATTRIBUTES = ("_store",)  # of a Data object
STORAGE_ATTRIBUTES = ("_mapping", "_parent", "_cached_attr")  # the last once it is asked for levels
ORIGINAL_EDGES = "_orig_edge_index"  # the key under which PyG's loaders keep one-way edges
MESSAGE_HOOKS = tuple(
    f"_{stage}_forward_{when}hooks"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("pre_", "")
)


class DeferringFields(UserDict[str, Any]):
    """What a storage keeps its fields in. No `Deferred` ever comes out of it, except by `data`."""

    def __getitem__(self, key: str) -> Any:
        item = self.data[key]
        return item.read() if isinstance(item, Deferred) else item

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and deep copies hold the rows, and not the graph's whole attribute."""
        return dict, (dict(self),)


def copy_data(data: Data) -> tuple[Data, dict[str, Any]]:
    """`copy.copy` of a plain `Data` object, and the copy's `entries`."""
    old = data._store
    twin, storage = object.__new__(type(data)), object.__new__(type(old))
    own, mapping = vars(storage), old._mapping.copy()
    vars(twin).update(vars(data), _store=storage)
    own.update(vars(old), _mapping=mapping, _parent=weakref.ref(twin))
    own.pop("_cached_attr", None)
    return twin, mapping


def entries(storage: Mapping[str, Any]) -> dict[str, Any]:
    """The dict inside a storage. Only a fresh copy, which has cached nothing, may be filled so."""
    return storage._mapping  # type: ignore[attr-defined]


def defer(storage: Any) -> dict[str, Any]:
    """Lets a fresh storage hold `Deferred` fields, and returns the dict to put them in."""
    fields = DeferringFields()
    fields.data = storage._mapping
    vars(storage)["_mapping"] = fields
    return fields.data


def raw_stores(data: Any) -> dict[Any, dict[str, Any]]:
    """The dicts inside a batch, by type or under None, with the deferred fields unread."""
    if isinstance(data, Data):
        storages = {None: data._store}
    else:
        storages = {None: data._global_store, **data._node_store_dict, **data._edge_store_dict}
    mappings = {type_name: storage._mapping for type_name, storage in storages.items()}
    return {o: m.data if isinstance(m, DeferringFields) else m for o, m in mappings.items()}


def has_message_hooks(layer: Any) -> bool:
    """Whether a `MessagePassing` layer has hooks on any stage of its `propagate`."""
    return any(map(vars(layer).__getitem__, MESSAGE_HOOKS))


def is_lazy(module: object) -> bool:
    """Whether one of PyG's layers still has the hook that sizes its parameters."""
    return "_hook" in vars(module) and type(module).__module__.startswith("torch_geometric.")
