"""Reads `pad`."""

from gpusample.adapter.structure import Structure
from gpusample.adapter.values import describe_value, whole_number
from gpusample.backends.protocol import MOST_LEVELS
from gpusample.core.limits import LARGEST_BATCH
from gpusample.engine.padding import Sizes
from gpusample.engine.request import SamplerConfig

_KEYS = ("num_sampled_nodes", "num_sampled_edges")


def read_pad(pad: object, structure: Structure, config: SamplerConfig) -> bool | Sizes:
    """Check `pad`, whose capacities are as a padded batch reports them: lists, or dicts of them."""
    if not config.schedule.usual_size:
        raise ValueError("pad needs the batch size: give the batch sampler a batch_size attribute")
    if any(structure.adjacencies):
        raise ValueError("pad needs edge_index: a sparse adjacency matrix has no fixed shape")
    if (hops := len(config.fanouts)) >= MOST_LEVELS:
        raise ValueError(f"pad takes at most {MOST_LEVELS - 1} hops, not {hops}")
    if pad is True:
        return True
    if not isinstance(pad, dict) or set(pad) != set(_KEYS):
        raise TypeError(
            f"pad must be True, False or a dict with the keys {list(_KEYS)}, "
            f"not {describe_value(pad)}"
        )
    shape, capacities = config.mirrored_shape, []
    parts = (structure.node_types, shape.num_nodes), (structure.edge_types, shape.num_edges)
    for key, (owners, totals), count in zip(_KEYS, parts, config.levels, strict=True):
        given = pad[key] if structure.hetero else {None: pad[key]}
        if not isinstance(given, dict) or set(given) != set(owners):
            raise ValueError(f"pad[{key!r}] must be a dict with a list for each of {list(owners)}")
        for owner, total in zip(owners, totals, strict=True):
            name = f"pad[{key!r}]" + ("" if owner is None else f"[{owner!r}]")
            if not isinstance(given[owner], list | tuple) or len(given[owner]) != count:
                raise ValueError(
                    f"{name} must list {count} sizes, not {describe_value(given[owner])}"
                )
            least = int(key == _KEYS[0] and total > 0)  # padding edges need a node to end on
            most = LARGEST_BATCH if total else 0
            capacities.append(
                [whole_number(size, f"each size in {name}", least, most) for size in given[owner]]
            )
    return capacities
