"""Reads explicit capacities from `pad`."""

from typing import Any

from gpusample.adapter.structure import Structure
from gpusample.adapter.values import describe_value, whole_number
from gpusample.core.capacity import LARGEST_BATCH
from gpusample.engine.padding import Sizes

_KEYS = ("num_sampled_nodes", "num_sampled_edges")


def read_capacities(pad: Any, structure: Structure, levels: tuple[int, int]) -> Sizes:
    """They are given as a padded batch reports them: lists, or dicts of lists by type."""
    if not isinstance(pad, dict) or set(pad) != set(_KEYS):
        raise TypeError(
            f"pad must be True, False or a dict with the keys {list(_KEYS)}, "
            f"not {describe_value(pad)}"
        )
    shape, capacities = structure.shape, []
    parts = (structure.node_types, shape.num_nodes), (structure.edge_types, shape.num_edges)
    for key, (kinds, totals), count in zip(_KEYS, parts, levels, strict=True):
        given = pad[key] if structure.hetero else {None: pad[key]}
        if not isinstance(given, dict) or set(given) != set(kinds):
            raise ValueError(f"pad[{key!r}] must be a dict with a list for each of {list(kinds)}")
        for kind, total in zip(kinds, totals, strict=True):
            name = f"pad[{key!r}]" + ("" if kind is None else f"[{kind!r}]")
            if not isinstance(given[kind], list | tuple) or len(given[kind]) != count:
                raise ValueError(
                    f"{name} must list {count} sizes, not {describe_value(given[kind])}"
                )
            least = int(key == _KEYS[0] and total > 0)  # padding edges need a node to end on
            most = LARGEST_BATCH if total else 0
            capacities.append(
                [whole_number(size, f"each size in {name}", least, most) for size in given[kind]]
            )
    return capacities
