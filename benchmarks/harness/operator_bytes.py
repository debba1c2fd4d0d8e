"""Counting the bytes that torch's operators read and write, from the sizes of their tensors."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_GATHERS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_"}
_SCATTERS |= {"index_reduce_", "scatter_reduce_"}
_OVERWRITES = {"bernoulli_", "copy_", "fill_", "normal_", "random_", "uniform_", "zero_"}


class OperatorBytes(TorchDispatchMode):
    """Inside it, `by_name` sums the bytes of each operator that does work on the device.

    An operator reads each argument once and writes each result once. A gather reads only the rows
    that it takes, and a scatter in place touches only the rows that it changes.

    Args:
        launches: Returns a count that grows when the device does work. Views and `empty` do none.
    """

    def __init__(self, launches: Callable[[], int]) -> None:
        super().__init__()
        self._launches = launches
        self.by_name: Counter[str] = Counter()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, before = kwargs or {}, self._launches()
        with torch._C.DisableTorchFunction():  # or autograd's own calls would seem to be the user's
            result = operator(*args, **kwargs)
        if self._launches() > before:
            name = operator.overloadpacket.__name__
            outputs = {spec.name for spec in operator._schema.arguments if spec.is_out}
            inputs = [*args, *(value for key, value in kwargs.items() if key not in outputs)]
            with torch._C.DisableTorchFunction():
                self.by_name[name] += _moved(name, inputs, result)
        return result


def _moved(name: str, inputs: list[Any], result: Any) -> int:
    if name in _GATHERS:
        return _size(inputs[1:]) + 2 * _size(result)
    if name in _SCATTERS:  # it reads the values, and reads and writes as many of the target's
        values = [value for value in inputs[1:] if isinstance(value, Tensor)][-1]
        return _size(inputs[1:]) + 2 * _size(values)
    if name in _OVERWRITES or name.startswith("new_") or name.endswith("_like"):
        return _size(inputs[1:]) + _size(result)
    return _size(inputs) + _size(result)


def _size(values: Any) -> int:
    """Return the bytes of the tensors among the values. An expanded dimension counts once."""
    total = 0
    for tensor in tree_leaves(values):
        if isinstance(tensor, Tensor):
            sizes = zip(tensor.shape, tensor.stride(), strict=True)
            total += tensor.itemsize * math.prod(size if step else 1 for size, step in sizes)
    return total
