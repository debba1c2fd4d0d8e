"""Reads the times of a graph and of its seeds, which are integers or floats."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from gpusample.core.graph import CPU
from gpusample.core.seeds import Seeds
from gpusample.core.times import TimeRule, keys_of
from gpusample.pyg.values import (
    as_scalar,
    as_tensor,
    check_length,
    describe_value,
    flat,
    is_integer,
    refuse_dates,
    whole_number,
)
from gpusample.storage.sharing import by_content

S = TypeVar("S", bound=Seeds)
_EXACT_INTEGERS = 2**53  # in float64


def read_times(value: object, name: str) -> Tensor:
    """Return a tensor of integers or floats. Python's floats keep all of their 64 bits."""
    refuse_dates(value, name)
    times = as_tensor(value, name)
    if times.is_floating_point() and isinstance(value, list | tuple) and np.isscalar(value[0]):
        times = torch.tensor(value, dtype=torch.float64, device=CPU)
    if not (is_integer(times) or times.is_floating_point()):
        raise TypeError(f"{name} must hold integers or floats, not {times.dtype}")
    return times


def check_times(times: Tensor, name: str) -> None:
    """Refuse NaN, which has no place in an order, and unsigned times that int64 cannot hold."""
    if times.is_floating_point() and bool(times.isnan().any()):
        raise ValueError(f"{name} holds NaN: give each entry a time, or leave it out")
    if times.dtype == torch.uint64 and bool((times.view(torch.int64) < 0).any()):
        raise ValueError(f"{name} holds a time of 2**63 or more: subtract the earliest from all")


def common_dtype(times: Mapping[str, Tensor]) -> torch.dtype:
    """Return int64 if all of a graph's times are integers, and else the coarsest of its floats."""
    floats = [own.dtype for own in times.values() if own.is_floating_point()]
    return min(floats, key=lambda dtype: dtype.itemsize) if floats else torch.int64


def shared_keys(value: object, times: Tensor, name: str, floating: bool) -> Tensor:
    """Return the keys of a graph's `times`, which were read from `value`, for all loaders."""

    def make() -> Tensor:
        check_times(times, name)
        if not floating or times.is_floating_point():
            return keys_of(times)
        if len(times) and int(times.long().abs().max()) > _EXACT_INTEGERS:
            raise ValueError(
                f"{name} holds integers beyond 2**53, while another type's times are floats: "
                "give all types integer times"
            )
        return keys_of(times.double())

    return by_content(("times", floating), value, times, make)


def read_seed_times(value: object, name: str, length: int, per: str, rule: TimeRule) -> Tensor:
    """Return a checked copy on the host, as int64, float32 or float64. One time serves for all."""
    refuse_dates(value, name)
    if isinstance(value, int):
        whole_number(value, name, -(2**63))
    if isinstance(value, int | float) or getattr(value, "ndim", None) == 0:
        value = [value.item() if isinstance(value, np.generic | np.ndarray) else value]
        times = read_times(value, name).expand(length)
    else:
        times = flat(read_times(value, name))
    check_length(times, name, length, per)
    check_times(times, name)
    dtype = torch.promote_types(times.dtype, torch.float32) if times.is_floating_point() else None
    if dtype and not rule.dtype.is_floating_point:
        finite = times[times.isfinite()]
        if bool((finite.abs() >= 2 / torch.finfo(times.dtype).eps).any()):
            raise TypeError(
                f"{name} is {times.dtype}, which may have rounded times as large as these, and "
                "the graph's times are integers: pass integers"
            )
        if len(finite) == len(times) and bool((times == times.round()).all()):
            dtype = None
    with torch.inference_mode(False):
        return times.to(CPU, dtype or torch.int64, copy=True).contiguous()


def read_window(value: object) -> int | float | None:
    """Check `time_window`, and return it as an integer if it is whole."""
    refuse_dates(value, "time_window")
    value = as_scalar(value)
    if value is None or not isinstance(value, float) or value.is_integer():
        whole = int(value) if isinstance(value, float) else value
        return None if value is None else whole_number(whole, "time_window", 0)
    if not 0 <= value < math.inf:
        raise ValueError(f"time_window must be finite and at least 0, not {describe_value(value)}")
    return value


def at_times(seeds: S, times: Tensor | None, rule: TimeRule, strict: bool) -> S:
    """Return the seeds with their times, and with the period that each may sample from."""
    if times is None:
        return seeds
    if times.dtype == rule.dtype == torch.int64 and rule.window is None and not strict:
        return seeds if seeds.times is times else dataclasses.replace(seeds, times=times)
    # Strict time is about edges. A negative may still be as new as the positive beside it.
    timed_pools = any(
        seed_list.pool and seed_list.pool.times is not None for seed_list in seeds.seed_lists
    )
    with torch.inference_mode(False):
        return dataclasses.replace(
            seeds,
            times=times.view(torch.int32 if times.itemsize == 4 else torch.int64).long(),
            time_dtype=times.dtype,
            earliest=rule.earliest(times, strict),
            latest=rule.latest(times, strict),
            newest_negative=rule.latest(times, False) if strict and timed_pools else None,
        )
