"""Runs launches of the virtual GPU a second time, from PTX in the simulator, and compares them.

Both start from the same bytes, and every allocation that the arguments point into is compared
afterwards. The simulator's bytes are the ones kept, so the batches are the simulator's.
"""

import contextlib
import ctypes
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.simulator.gpgpusim import Memory, Simulator
from gpusample.backends.cuda import sources
from virtual_gpu import fake_cupy, machine

_FIRST_ADDRESS, _ALIGNMENT = 0x7F0000000000, 512


class Replay:
    """What the simulator has run, what that cost, and where it differed from the virtual GPU."""

    def __init__(self, simulator: Simulator, edits: Sequence[Sequence[str]] = ()) -> None:
        """Each of `edits` replaces one text by another, in the simulator's source alone."""
        self.simulator, self._edits = simulator, edits
        self.costs: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by kernel
        self.differences: list[str] = []
        self._addresses: dict[tuple[int, int], int] = {}
        self._top = _FIRST_ADDRESS

    @contextlib.contextmanager
    def of(self, kernels: str, timed: bool) -> Iterator[None]:
        """Covers the launches of the kernels whose names match a pattern."""
        emulate = fake_cupy.RawKernel.__call__

        def call(kernel: Any, grid: Any, block: Any, arguments: Any, **options: Any) -> None:
            def run() -> None:
                emulate(kernel, grid, block, arguments, **options)

            if re.fullmatch(kernels, kernel.name):
                self._both(run, kernel, (*grid, *block), arguments, timed)
            else:
                run()

        with mock.patch.object(fake_cupy.RawKernel, "__call__", call):
            yield

    def _both(
        self, emulate: Callable[[], None], kernel: Any, shape: Any, arguments: Any, timed: bool
    ) -> None:
        name, code = kernel.name, kernel._module.code
        for old, new in self._edits:
            code = code.replace(old, new)
        entry = self.simulator.load(code, kernel._module.options)[name]
        values = [
            np.frombuffer(bytearray(fake_cupy._pack(a).tobytes()), np.uint8) for a in arguments
        ]
        memory = self._relocate(values)
        before = {address: array.copy() for address, array in memory.items()}
        emulate()
        expected = {address: array.copy() for address, array in memory.items()}
        for address, array in memory.items():
            if not np.array_equal(array, before[address]):  # the others may be read-only
                array[:] = before[address]

        self.costs[name].update(self.simulator.launch(entry, shape, values, memory, timed))
        loose = _left_to_races(name, values)
        for address, array in memory.items():
            settled = loose.get(address, np.asarray)
            if wrong := np.count_nonzero(settled(array) != settled(expected[address])):
                self.differences.append(f"{name}: {wrong} places in {len(array)} bytes")

    def _relocate(self, values: Sequence[np.ndarray]) -> Memory:
        """Moves the arguments' pointers to addresses aligned as CUDA's. Returns what they reach."""
        live, reached = machine.current().memory.live(), {}
        for value in values:
            words = value[: len(value) // 8 * 8].view(np.uint64)
            for at, word in enumerate(words.tolist()):
                if found := next((a for a in live if a.begin <= word < a.end), None):
                    size = found.end - found.begin
                    if (found.begin, size) not in self._addresses:
                        self._addresses[found.begin, size] = self._top
                        self._top += (size // _ALIGNMENT + 2) * _ALIGNMENT
                    address = self._addresses[found.begin, size]
                    words[at] = address + word - found.begin
                    content = (ctypes.c_uint8 * size).from_address(found.begin)
                    reached[address] = np.ctypeslib.as_array(content)
        return dict(sorted(reached.items()))


def _left_to_races(
    kernel: str, values: Sequence[np.ndarray]
) -> dict[int, Callable[[np.ndarray], np.ndarray]]:
    """The arrays that depend on the order of threads, each with the part of it that does not."""
    found: dict[int, Callable[[np.ndarray], np.ndarray]] = {}
    _, parameters = sources.kernels().get(kernel, (None, ()))
    for parameter, value in zip(parameters, values, strict=False):
        if parameter.type == "Table":
            table = _members("Table", value)
            if table["front"]:
                found |= dict.fromkeys((table["front"], table["words"]), _nothing)
            elif table["mask"]:
                found[table["words"]] = _sorted_cells(table["mask"] + 1)
        if parameter.type == "Slots" and kernel == "sample_edges":
            slots = _members("Slots", value)
            found[slots["sources"]] = _nothing
            found[slots["marks"]] = _settled_marks(slots["mark_width"], slots["first_claim"] // 32)
    return found


def _members(name: str, value: np.ndarray) -> dict[str, int]:
    from gpusample.backends.cuda.launcher import struct_format  # needs the virtual GPU's CuPy

    names = (field.name for field in sources.structs()[name])
    return dict(zip(names, struct.unpack(struct_format(name), value.tobytes()), strict=True))


def _nothing(array: np.ndarray) -> np.ndarray:
    """For an array that is checked only through what later launches make of it."""
    return array[:0]


def _sorted_cells(count: int) -> Callable[[np.ndarray], np.ndarray]:
    """Each batch's hash table, without the order of its cells."""
    return lambda array: np.sort(array.view([("key", "u8"), ("value", "u8")]).reshape(-1, count))


def _settled_marks(width: int, first: int) -> Callable[[np.ndarray], np.ndarray]:
    """The marks from word `first` on, without those that were made and then taken back."""

    def settle(array: np.ndarray) -> np.ndarray:
        words = array.view(np.uint32).reshape(-1, width, 4).copy()
        words[:, first:, 1] ^= words[:, first:, 2]
        words[:, first:, 2] = 0
        return words

    return settle
