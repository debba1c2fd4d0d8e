"""Reads the argument `host_ids`."""

import numpy as np

from gpusample.adapter.values import describe_value

_NAMES = ("n_id", "e_id", "input_id")


def read_host_ids(value: object, edge_ids: bool) -> frozenset[str]:
    """The names of the ids that are wanted on the host."""
    if value is None or isinstance(value, bool | np.bool_):
        return frozenset(_NAMES if value else ())
    names = [value] if isinstance(value, str) else value
    allowed = f"True, False, or one or more of {', '.join(map(repr, _NAMES))}"
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(f"host_ids must be {allowed}, not {describe_value(value)}")
    for name in names:
        if not isinstance(name, str) or name not in _NAMES:
            raise ValueError(f"host_ids has {describe_value(name)}, and must be {allowed}")
    if "e_id" in names and not edge_ids:
        raise ValueError("host_ids names 'e_id', which edge_ids=False leaves out: drop one of them")
    return frozenset(names)
