"""Takes a PyG graph apart for storing, by the same rules as the loaders."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gpusample.adapter.attributes import ADJACENCY_VALUES, read_attributes
from gpusample.adapter.structure import label, read_structure, storages_of
from gpusample.adapter.values import as_tensor, describe_value, is_integer
from gpusample.core.reporting import warn_once
from gpusample.datasets._dataset import Dataset
from gpusample.features.attributes import Attribute, dense_view
from gpusample.graph.csr import check_ids
from gpusample.prepared.contents import SPLITS, Contents, Edges, Nodes, Value


def with_task(name: str, data: Data | HeteroData) -> Dataset:
    """Finds the split and the class count among a graph's attributes."""
    stores = storages_of(data)[0]
    splits = {kind: _split_of(store) for kind, store in stores.items()}
    kinds = [kind for kind in stores if any(map(len, splits[kind]))]
    kinds = kinds or [kind for kind in stores if "y" in stores[kind]]
    target = kinds[0] if len(kinds) == 1 else None

    store = stores.get(target, {})
    num_classes = store.get("num_classes", data.stores[0].get("num_classes"))
    if num_classes is None:
        y = dense_view(store.get("y"))
        labels = y is not None and y.numel() and y.shape[1:] in ((), (1,))
        whole = y is not None and (is_integer(y) or y.dtype == torch.bool)
        num_classes = max(0, int(y.long().max()) + 1) if y is not None and labels and whole else 0
    train, val, test = splits.get(target) or _split_of({})
    return Dataset(name, data, train, val, test, int(num_classes), target)


def _split_of(store: Any) -> list[Tensor]:
    parts = []
    for key in SPLITS:
        mask = dense_view(store.get(key.replace("_idx", "_mask")))
        if key in store:
            parts.append(as_tensor(store[key], key))
        elif mask is not None and mask.dim() == 1:
            parts.append(mask.bool())
        else:
            if mask is not None:
                shape = list(mask.shape)
                warn_once(f"{key} is empty, because its mask has shape {shape}: keep one column")
            parts.append(torch.empty(0, dtype=torch.int64, device="cpu"))
    return parts


def contents_of(dataset: Dataset) -> Contents:
    data = dataset.data
    structure = read_structure(data)
    levels = read_attributes(data, structure)
    node_stores, edge_stores = storages_of(levels.template)

    def values(kind: Any, sliced: dict[str, Attribute], stores: dict[Any, Any]) -> dict[str, Value]:
        rest = {} if kind is None else _whole(stores.get(kind, {}), kind)
        if ADJACENCY_VALUES in sliced:
            if "edge_weight" in sliced:
                name = label("edge_weight", kind)
                raise ValueError(f"the adjacency matrix has values, and so has {name}: keep one")
            sliced["edge_weight"] = sliced.pop(ADJACENCY_VALUES)
        return rest | {key: _sliced(key, kind, attribute) for key, attribute in sliced.items()}

    nodes = {
        kind: Nodes(count, values(kind, sliced, node_stores))
        for kind, count, sliced in zip(
            structure.node_types, structure.shape.num_nodes, levels.parts, strict=False
        )
    }
    edges = {}
    for kind, found, sliced in zip(
        structure.edge_types, structure.edges, levels.parts[len(nodes) :], strict=True
    ):
        assert isinstance(found.content, tuple)
        edges[kind] = Edges(*found.content, values(kind, sliced, edge_stores))

    target = dataset.target_type
    splits = {key: _node_ids(getattr(dataset, key), key) for key in SPLITS}
    if target is not None or any(map(len, splits.values())):
        structure.node_type(target, "target_type")
        for key, ids in splits.items():
            check_ids(ids, nodes[target].count, key, target)
    rest = _whole(levels.template.stores[0], None)
    task = splits, int(dataset.num_classes), target
    return Contents(str(dataset.name), nodes, edges, rest, structure.dtype, *task)


def _node_ids(value: Any, name: str) -> Tensor:
    ids = as_tensor(value, name).cpu()
    if ids.dim() != 1 or not (is_integer(ids) or ids.dtype == torch.bool or not len(ids)):
        raise TypeError(f"{name} must be a list of node ids or a mask, not {describe_value(ids)}")
    return ids.nonzero()[:, 0] if ids.dtype == torch.bool else ids.long()


def _whole(store: Any, kind: Any) -> dict[str, Value]:
    counts = ("num_nodes", "num_edges")
    return {key: Value(_storable(store[key], key, kind)) for key in store if key not in counts}


def _sliced(key: str, kind: Any, attribute: Attribute) -> Value:
    content = _storable(attribute.value, key, kind)
    if not isinstance(content, Tensor):
        return Value(content, True)
    plain = Data() if kind is None else HeteroData()
    store = plain.stores[0] if kind is None else plain[kind]
    if plain.__cat_dim__(key, content, store) % content.dim() != attribute.axis:
        raise ValueError(
            f"{label(key, kind)} is sliced along axis {attribute.axis} by a __cat_dim__ that "
            "cannot be stored: transpose it, and use a plain Data or HeteroData"
        )
    return Value(content.movedim(attribute.axis, 0), True, attribute.axis)


def _storable(value: Any, key: str, kind: Any) -> Any:
    tensor = dense_view(value.detach() if isinstance(value, Tensor) else value)
    if tensor is not None and not tensor.is_meta:
        return tensor
    plain = value.item() if isinstance(value, np.generic) else value
    plain = list(plain) if isinstance(plain, tuple) else plain
    try:
        if json.loads(json.dumps(plain, allow_nan=False)) == plain:
            return plain
    except (TypeError, ValueError):
        pass
    layout = f" with layout {value.layout}" if isinstance(value, Tensor) else ""
    raise TypeError(
        f"{label(key, kind)} is {describe_value(value)}{layout}, which cannot be stored without "
        "pickle. Make it a dense tensor or a list of numbers or strings, or delete it."
    )
