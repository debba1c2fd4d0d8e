"""Matches the parameters of a model's `forward` with a graph's fields, by their names."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gpusample.pyg.graph import TypeName

Stores = dict[TypeName, dict[str, Any]]  # a batch's fields, with the deferred ones unread
_USUAL = ("x", "edge_index")
GRAPH_PARAMETERS = ("data", "batch", "graph")


def parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a module's `forward` or of a function, by name."""
    forward = getattr(model, "forward", model)
    if inspect.ismethod(forward):
        return _cached_signature(forward.__func__, 1)
    return _read_signature(forward, 0)


def _read_signature(function: Callable[..., Any], skipped: int) -> Mapping[str, inspect.Parameter]:
    try:
        return dict([*inspect.signature(function).parameters.items()][skipped:])
    except (TypeError, ValueError):  # built-ins, such as torch.relu
        return {}


_cached_signature = functools.lru_cache(64)(_read_signature)


def wanted_fields(model: Any, stores: Stores, named: Collection[str]) -> dict[str, str | None]:
    """Return the name of the field for each required parameter that is not `named`.

    A parameter gets the field of its own name, less any `_dict`. Failing that, the first two get
    `x` and `edge_index`, and a lone one gets the whole batch, which is None here.
    """
    declared = [*parameters(model).values()]
    required = [p.name for p in declared if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if not required and (not declared or declared[0].kind is declared[0].VAR_POSITIONAL):
        required = [] if named else [*_USUAL]
    else:
        required = required or [p.name for p in declared if p.name in _USUAL]
    present = {key for fields in stores.values() for key in fields}
    wanted: dict[str, str | None] = {}
    for place, name in enumerate(required):
        if name in named:
            continue
        key = name.removesuffix("_dict")
        if len(required) == 1 and (key in GRAPH_PARAMETERS or key not in present):
            wanted[name] = None
        elif key in present:
            wanted[name] = key
        elif place < len(_USUAL) and _USUAL[place] in present:
            wanted[name] = _USUAL[place]
        elif place == 1 and "adj_t" in present:
            wanted[name] = "adj_t"
        else:
            raise TypeError(
                f"{type(model).__name__}.forward takes {name!r}, but the graph has no such field. "
                f"Its fields are {', '.join(sorted(present))}"
            )
    return wanted


def default_arguments(
    model: Any, stores: Stores, whole: object, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a model's arguments by `wanted_fields`, by position where possible, with `kwargs`."""
    wanted = wanted_fields(model, stores, kwargs)
    filled = {name: whole if key is None else field(stores, key) for name, key in wanted.items()}
    if kwargs.keys().isdisjoint([*parameters(model)][: len(filled)]):
        return tuple(filled.values()), kwargs
    return (), filled | kwargs


def field(stores: Stores, key: str) -> Any:
    """Return a graph's field, as a dict by type if the graph has types."""
    if len(stores) == 1 and None in stores:
        return stores[None].get(key)
    by_type = {owner: fields[key] for owner, fields in stores.items() if owner and key in fields}
    return by_type or stores.get(None, {}).get(key, by_type)
