"""Opens the pickles of earlier releases, which name other modules and hold other fields.

Since 0.3.0, a pickled loader or sampler is a dict of its version, its arguments and its state.
"""

import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

PICKLE_VERSION = 1

# The classes and functions that stored pickles name, each with the place where it is now.
_MOVED = {
    "loaders.node:GPUNeighborLoader": "loader:GPUNeighborLoader",
    "loaders.link:GPULinkNeighborLoader": "loader:GPULinkNeighborLoader",
    "loaders.saint:GPUGraphSAINTLoader": "loader:GPUGraphSAINTLoader",
    "loaders.base:_EpochNote": "loader.state:AnnouncedEpoch",
    "loaders.sampler:SamplerView": "loader:GPUNeighborSampler",
    "sampler.neighbor:GPUNeighborSampler": "loader:GPUNeighborSampler",
    "nn.trimmed:trim": "nn.trim.module:trim",
    "datasets._dataset:Dataset": "datasets:Dataset",
    "datasets._ids:NodeIds": "datasets:NodeIds",
    "datasets._prepared:PreparedGraph": "io.prepared.graph:PreparedGraph",
    "datasets._prepared:_InFile": "io.prepared.graph:_InFile",
    "prepared.graph:PreparedGraph": "io.prepared.graph:PreparedGraph",
    "prepared.graph:_InFile": "io.prepared.graph:_InFile",
}
# What releases before 0.3.0 pickled of a loader beside its arguments and the user's attributes.
_OLD_LOADER_FIELDS = {
    *("_order", "_device_asked", "_epoch", "_calls", "_note", "_live", "_pending"),
    *("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "generator", "shuffle"),
}
_ORDER_OPTIONS = ("sampler", "batch_sampler")


def register_old_modules() -> None:
    """Let the unpickler find each moved name in the module that it was in."""
    for old, new in _MOVED.items():
        (old_module, old_name), (new_module, new_name) = old.split(":"), new.split(":")
        path = "gpusample"
        for component in old_module.split("."):
            path += f".{component}"
            if path not in sys.modules:
                sys.modules[path] = types.ModuleType(path, "Names that stored pickles refer to.")
                sys.modules[path].__path__ = []
        moved = getattr(importlib.import_module(f"gpusample.{new_module}"), new_name)
        setattr(sys.modules[path], old_name, moved)


def loader_pickle(saved: dict[str, Any], constructor: Callable[..., None]) -> dict[str, Any]:
    """Return a pickled loader in today's form."""
    if "_pending" not in saved:
        return _checked(saved)
    parameters = inspect.signature(constructor).parameters
    named = {name: saved[name] for name in parameters if name in saved}
    for name in _ORDER_OPTIONS:  # these were torch's own, and `_order` has any that were given
        named.pop(name, None)
    if saved["_order"].get("batch_sampler") is not None:
        named.pop("batch_size")
    known = _OLD_LOADER_FIELDS | parameters.keys()
    state = {
        "epoch": saved["_epoch"],
        "calls": saved["_calls"],
        "announced": saved["_note"].epoch,
        "resumed": saved["_pending"],
        "attributes": {name: value for name, value in saved.items() if name not in known},
    }
    arguments = named | saved["_order"] | {"device": saved["_device_asked"]}
    return {"version": PICKLE_VERSION, "arguments": arguments, "state": state}


def sampler_pickle(saved: Any) -> dict[str, Any]:
    """Return a pickled sampler in today's form."""
    if isinstance(saved, dict):
        return _checked(saved)
    arguments, attributes = saved
    if arguments is None:  # a loader's sampler held that loader
        loader = attributes["_loader"]
        sampler = loader.node_sampler if hasattr(loader, "node_sampler") else loader.link_sampler
        return sampler.__getstate__()
    return {"version": PICKLE_VERSION, "arguments": arguments, "state": {"attributes": attributes}}


def _checked(saved: dict[str, Any]) -> dict[str, Any]:
    if saved["version"] > PICKLE_VERSION:
        raise ValueError(
            f"the pickle has version {saved['version']}, and this gpusample reads up to version "
            f"{PICKLE_VERSION}: upgrade it"
        )
    return saved
