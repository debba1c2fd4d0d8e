"""Looks inside prepared graphs, knowing only their documented format."""

import copy
import json

import numpy as np
import torch


def manifest_of(path):
    return json.loads((path / "manifest.json").read_text())


def file_of(path, name):
    return path / manifest_of(path)["folder"] / name


def as_data(graph):
    """The graph's data, with the `edge_index` that NumPy finds in its files."""
    data = copy.copy(graph.data)
    for entry in manifest_of(graph.path)["edges"]:
        keys = entry.keys() & {"offsets", "pairs", "sources", "edge_ids"}
        arrays = {key: np.load(file_of(graph.path, entry[key])) for key in keys}
        if "pairs" in arrays:
            arrays["sources"], arrays["edge_ids"] = arrays["pairs"].T
        degrees = np.diff(arrays["offsets"])
        targets = np.repeat(np.arange(len(degrees)), degrees)
        edge_index = np.full((2, entry["count"]), -1, np.int64)
        edge_index[:, arrays["edge_ids"]] = arrays["sources"], targets
        store = data[tuple(entry["type"])] if entry["type"] else data
        store.edge_index = torch.from_numpy(edge_index)
    return data
