"""Checks on the plain arguments that several parts of the adapter take."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusample.features.attributes import dense_view
from gpusample.memory.sharing import read_once

_CPU = torch.device("cpu")


def describe_value(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} of shape {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def whole_number(value: Any, name: str, least: int, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {describe_value(value)}")
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {number}")
    return number


def as_tensor(value: Any, name: str) -> Tensor:
    """A plain tensor, without a copy where `value` is an array already."""
    if isinstance(value, Tensor) and value.requires_grad:
        value = value.detach()
    if isinstance(value, range):
        return torch.arange(len(value), device=_CPU) * value.step + value.start
    if isinstance(value, list | tuple):
        if not value:
            return torch.empty(0, dtype=torch.int64, device=_CPU)
        if all(isinstance(item, Tensor) for item in value):
            return torch.stack(list(value))
        try:
            return (
                torch.tensor(value, device=_CPU)
                if np.isscalar(value[0])
                else as_tensor(np.array(value), name)
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} is not an array of numbers: {error}") from None
    if (tensor := dense_view(value)) is None:
        raise TypeError(
            f"{name} must be a dense tensor, array or list, not {describe_value(value)}"
        )
    return tensor


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def own_copy(tensor: Tensor) -> Tensor:
    """Contiguous int64 on the host, safe from the user's later edits."""
    with torch.inference_mode(False):
        return tensor.to(_CPU, torch.int64, copy=True).contiguous()


@read_once
def read_times(value: object, name: str, length: int, per: str) -> Tensor:
    times = as_tensor(value, name)
    if not is_integer(times):
        raise TypeError(
            f"{name} must hold integers, not {times.dtype}: scale the times and call .long()"
        )
    check_length(times, name, length, per)
    return times if times.dtype == torch.int64 else times.long()


@read_once
def read_weights(value: object, name: str, length: int, per: str) -> Tensor:
    weights = as_tensor(value, name)
    if not weights.is_floating_point():
        raise TypeError(f"{name} must hold floats, not {weights.dtype}: call .float()")
    check_length(weights, name, length, per)
    low, high = torch.stack(torch.aminmax(weights)).tolist() if length else (0, 0)
    if not 0 <= low <= high < float("inf"):
        raise ValueError(
            f"{name} holds the weight {high if low >= 0 else low}: weights must be finite and "
            "not negative"
        )
    return weights


def check_length(tensor: Tensor, name: str, length: int, per: str) -> None:
    if tensor.shape != (length,):
        raise ValueError(
            f"{name} must have shape [{length}], one entry per {per}, not {list(tensor.shape)}"
        )
