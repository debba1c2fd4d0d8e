"""Values, which are the tensors that a forward pass has asked for, and how they are computed.

A value can compute any number of its leading rows, and says how many of its inputs' that takes.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from gpusample.storage.other_stores import Deferred

Compute = Callable[..., Tensor]
# A function of the inputs' tensors, and the rows that it takes of each. None passes the value.
Plan = tuple[Compute, Sequence[int | None]]
Modes = tuple[bool, torch.dtype | None, torch.dtype | None]  # gradients, and autocast by device
_numbers = itertools.count()
UNSEEN = 0  # stands for the memory of every tensor that has no storage to show
_WITH_STORAGE = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


class Untraceable(Exception):
    """The forward pass does something that values cannot stand in for."""


class Node:
    """A tensor of `rank` dimensions and `rows` rows, of which `tensor` holds the first so far."""

    tensor: Tensor | None = None
    whole = False  # `tensor` has all rows
    by_rows = True  # it can compute some rows without the others
    aliased = False  # it may share its memory with another value
    origin: Any = None  # what its rows stand for, which `origins.py` follows
    _sample: Tensor | None = None

    def __init__(self, inputs: Sequence["Node"], rows: int, rank: int | None) -> None:
        self.inputs, self.rows, self.number, self.modes = inputs, rows, next(_numbers), _modes()
        self.rank: int = self.sample().dim() if rank is None else rank

    def plan(self, rows: int) -> Plan:
        """How to compute at least so many rows."""
        raise NotImplementedError

    def constants(self) -> Iterable[Tensor]:
        """What it will read besides its inputs."""
        return ()

    def is_view(self) -> bool:
        """Whether the rows that it has so far lie in its input's memory."""
        return False

    def keep(self, tensor: Tensor, why: str) -> None:
        """Takes newly computed rows. `why` names what wanted them, unless the seeds did."""
        if self.tensor is not None:  # the old rows may be random, and have been used
            tensor = torch.cat([self.tensor, tensor[self.tensor.size(0) :]])
        self.tensor, self.whole = tensor, bool(tensor.shape[0] == self.rows)

    def sample(self) -> Tensor:
        """Its first zero rows, which have its dtype, device and other dimensions."""
        if self._sample is None:
            for value in ancestry([self], lambda v: v._sample is None, lambda v: v.tensor is None):
                with under(value.modes):  # autocast would cache weights that have no gradient
                    known = value.tensor
                    value._sample = (value.try_out() if known is None else known[:0]).detach()
        assert self._sample is not None
        return self._sample

    def try_out(self) -> Tensor:
        compute, needs = self.plan(0)
        pairs = zip(self.inputs, needs, strict=True)
        return compute(*(value if rows is None else value.sample() for value, rows in pairs))


class Constant(Node):
    """A tensor that exists already."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__((), tensor.size(0), tensor.dim())
        self.tensor, self.whole = tensor, True


class DeferredInput(Node):
    """A deferred attribute whose table lies on the batch's device."""

    aliased = True  # with the batch's own field, once that is read

    def __init__(self, deferred: Deferred) -> None:
        assert deferred.table is not None
        super().__init__((), deferred.index.size(0), deferred.table.dim())
        self.deferred = deferred

    def plan(self, rows: int) -> Plan:
        deferred = self.deferred
        return deferred.read if rows == self.rows else lambda: deferred.leading(rows), ()

    def constants(self) -> Iterable[Tensor]:
        return [t for t in (self.deferred.table, self.deferred.index) if t is not None]

    def keep(self, tensor: Tensor, why: str) -> None:
        self.tensor = None
        super().keep(tensor, why)


class RowOp(Node):
    """A call whose every row depends on the same row of each value in `args`."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[object],
        kwargs: dict[str, object],
        rank: int | None,
        view: bool = False,
    ) -> None:
        self.function, self._args, self._kwargs = function, list(args), kwargs
        self._places: list[int] = []
        inputs = []
        for place, argument in enumerate(args):
            if isinstance(argument, Node):
                inputs.append(argument)
                self._places.append(place)
                self._args[place] = None
        super().__init__(inputs, inputs[0].rows, rank)
        self._may_view, self._views = view, False
        if view:
            self.aliased = inputs[0].aliased = True

    def is_view(self) -> bool:
        return self._views

    def keep(self, tensor: Tensor, why: str) -> None:
        if self._may_view:
            self._views = memory_of([tensor]) == memory_of([self.inputs[0].tensor]) != {UNSEEN}
        if self._views:  # and so it stays a view, where joining old and new rows would copy them
            self.tensor = None
        super().keep(tensor, why)

    def __call__(self, *tensors: Tensor) -> Tensor:
        args = self._args.copy()
        for place, tensor in zip(self._places, tensors, strict=True):
            args[place] = tensor
        return self.function(*args, **self._kwargs)

    def plan(self, rows: int) -> Plan:
        return self, [rows] * len(self.inputs)

    def constants(self) -> Iterable[Tensor]:
        return found((self._args, self._kwargs), Tensor)


def flattened(
    function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object]
) -> tuple[Callable[..., Any], list[object], dict[str, object]]:
    """The same call, with every value and tensor in it as a positional argument."""
    parts: list[object] = []

    def slot(part: object) -> _Slot:
        parts.append(part)
        return _Slot(len(parts) - 1)

    form = mapped((tuple(args), kwargs), (Node, Tensor), slot)

    def call(*given: object) -> Any:
        args, kwargs = mapped(form, _Slot, given.__getitem__)
        return function(*args, **kwargs)

    return call, parts, {}


class _Slot(int):
    """The place of an argument."""


def mapped(item: Any, kind: Any, change: Callable[[Any], object]) -> Any:
    """`item` with every instance of `kind` changed, however deep in lists, tuples and dicts."""
    if isinstance(item, kind):
        return change(item)
    form = type(item)
    if form is tuple or form is list:
        return form([mapped(part, kind, change) for part in item])
    if form is dict:
        return {key: mapped(part, kind, change) for key, part in item.items()}
    return item


def found(item: Any, kind: Any) -> list[Any]:
    """The instances of `kind` that `mapped` would change."""
    parts: list[Any] = []
    mapped(item, kind, parts.append)
    return parts


def ancestry(
    values: Iterable[Node],
    wanted: Callable[[Node], bool],
    follow: Callable[[Node], bool] = lambda value: True,
) -> list[Node]:
    """The wanted ones among some values and, where `follow` says so, their inputs. Oldest first."""
    seen: dict[int, Node] = {}
    stack = list(values)
    while stack:
        value = stack.pop()
        if value.number not in seen and wanted(value):
            seen[value.number] = value
            if follow(value):
                stack += value.inputs
    return [seen[number] for number in sorted(seen)]


def evaluate(wanted: Iterable[tuple[Node, int]], why: str = "", last: bool = False) -> None:
    """Computes so many rows of each value. After the `last` time, none can be extended."""
    steps, now = _plans(list(wanted)), _modes()
    while steps:  # a value lives no longer than what reads it
        value, (compute, needs) = steps.pop()
        if value.modes == now:
            value.keep(compute(*map(leading, value.inputs, needs)), why)
        else:
            with under(value.modes):
                value.keep(compute(*map(leading, value.inputs, needs)), why)
        if last or value.whole:
            value.inputs = ()


def _plans(wanted: list[tuple[Node, int]]) -> list[tuple[Node, Plan]]:
    """What has to be computed, the newest first."""
    needs: dict[int, int] = {}
    for value, rows in wanted:
        needs[value.number] = max(needs.get(value.number, 0), rows)
    steps = []
    for value in reversed(ancestry([value for value, _ in wanted], lambda v: not v.whole)):
        need = needs.get(value.number)
        if need is not None and (value.tensor is None or value.tensor.size(0) < need):
            steps.append((value, plan := value.plan(need)))
            for source, count in zip(value.inputs, plan[1], strict=True):
                if count is not None:
                    needs[source.number] = max(needs.get(source.number, 0), count)
    return steps


def replay(values: Sequence[Node], reads: Sequence[Node]) -> Compute:
    """The last of some row-wise values, as a function of any rows of those that they read."""

    def compute(*tensors: Tensor) -> Tensor:
        known = {read.number: tensor for read, tensor in zip(reads, tensors, strict=True)}
        last_reader = {part.number: value for value in values for part in value.inputs}
        for value in values:
            with under(value.modes):
                known[value.number] = value.plan(1)[0](*(known[p.number] for p in value.inputs))
            for done in [number for number in known if last_reader.get(number) is value]:
                del known[done]
        return known[values[-1].number]

    return compute


def leading(value: Node, rows: int | None) -> Any:
    """So many of a value's computed rows."""
    if rows is None:
        return value
    assert value.tensor is not None
    return value.tensor if value.tensor.shape[0] == rows else value.tensor[:rows]


def memory_of(tensors: Iterable[Tensor | None]) -> set[int]:
    """A number for each storage."""
    shown = [t for t in tensors if t is not None]
    return {t.untyped_storage()._cdata if _has_storage(t) else UNSEEN for t in shown}


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in _WITH_STORAGE and torch._C._has_storage(tensor)


def _modes() -> Modes:
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return (
        torch.is_grad_enabled(),
        dtype("cpu") if enabled("cpu") else None,
        dtype("cuda") if enabled("cuda") else None,
    )


@contextlib.contextmanager
def under(modes: Modes) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, dtype, now in zip(("cpu", "cuda"), modes[1:], _modes()[1:], strict=True):
            if dtype != now:
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        stack.enter_context(torch.set_grad_enabled(modes[0]))
        yield
