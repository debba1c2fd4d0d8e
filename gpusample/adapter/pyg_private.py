"""The private parts of PyG that gpusample relies on. No other module may touch any.

They are here for speed: through PyG's public ways, making a batch object takes four times as long.
"""

import weakref
from collections.abc import Mapping
from typing import Any

from torch_geometric.data import Data

DATA_ATTRIBUTES = ("_store",)  # of a Data object
STORAGE_ATTRIBUTES = ("_mapping", "_parent", "_cached_attr")  # the last once it is asked for levels
ORIGINAL_EDGES = "_orig_edge_index"  # the key under which PyG's loaders keep one-way edges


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
