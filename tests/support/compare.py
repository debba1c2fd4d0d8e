"""Equality of whole batches."""

import numpy as np
import torch
from torch_geometric.data import HeteroData


def fields(batch):
    """Every field by (type, key), with tensors on the host."""
    stores = {None: batch}
    if isinstance(batch, HeteroData):
        stores = dict(batch.node_items()) | dict(batch.edge_items()) | {None: batch._global_store}
    return {
        (kind, key): value.cpu() if isinstance(value, torch.Tensor) else value
        for kind, store in stores.items()
        for key, value in store.to_dict().items()
    }


def assert_same(actual, expected, ignore=()):
    actual, expected = (
        {name: value for name, value in fields(batch).items() if name[1] not in ignore}
        for batch in (actual, expected)
    )
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(actual[name], value, rtol=0, atol=0, msg=f"{name} differs")
        elif isinstance(value, np.ndarray):
            assert np.array_equal(actual[name], value), name
        else:
            assert actual[name] == value, name


def assert_same_epochs(actual, expected, ignore=()):
    actual, expected = list(actual), list(expected)
    assert len(actual) == len(expected) > 0
    for one, other in zip(actual, expected, strict=True):
        assert_same(one, other, ignore)
