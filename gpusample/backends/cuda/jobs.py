"""Packs a batch's jobs into the argument of `finish_batch`. This runs once per batch."""

import struct
from collections.abc import Iterator, Sequence

from gpusample.backends.cuda import sources
from gpusample.backends.cuda.launcher import struct_format
from gpusample.backends.cuda.structs import Packed
from gpusample.backends.protocol import GATHER, Job, Layout

_IN_FLIGHT = 4  # as in finish.cu
_WIDEST = 16
_JOB = struct.Struct(struct_format("Job"))
_MOST_JOBS, _, _LAYOUT_WORDS = (field.length for field in sources.structs()["Jobs"])
_NO_LAYOUTS = bytes(4 * _LAYOUT_WORDS)


def pack_jobs(jobs: Sequence[Job], threads: int) -> Iterator[tuple[int, Packed]]:
    """Yields the number of tiles and the argument of each launch; usually there is one."""
    tile = _IN_FLIGHT * threads
    packed: list[bytes] = []
    ends: list[int] = []
    layouts = _Layouts()
    tiles = 0
    for kind, out, rows, row_bytes, index, source, layout, nodes, shift, cache, _ in jobs:
        if len(packed) == _MOST_JOBS or (layout and not layouts.has_room(layout, nodes)):
            yield tiles, _join(packed, ends, layouts)
            packed, ends, layouts, tiles = [], [], _Layouts(), 0
        unit = row_bytes
        if kind == GATHER:
            bits = row_bytes | out | source | cache[1] | _WIDEST
            unit = bits & -bits
        tiles += -(-(rows * row_bytes // unit) // tile)
        ends.append(tiles)
        places = (layouts.place(layout), layouts.place(nodes)) if layout else (0, 0)
        pointers = (out, index.address, source, *cache)
        packed.append(
            _JOB.pack(*pointers, kind, rows, row_bytes, index.width, unit, *places, shift)
        )
    if packed:
        yield tiles, _join(packed, ends, layouts)


class _Layouts:
    """The layouts of one launch, each stored once."""

    def __init__(self) -> None:
        self.words = [0]
        self._places: dict[Layout, int] = {(): 0}

    def has_room(self, *layouts: Layout) -> bool:
        new = sum(1 + len(layout) for layout in layouts if layout not in self._places)
        return len(self.words) + new <= _LAYOUT_WORDS

    def place(self, layout: Layout) -> int:
        if layout not in self._places:
            self._places[layout] = len(self.words)
            self.words += (len(layout) // 2, *layout)
        return self._places[layout]


def _join(packed: list[bytes], ends: list[int], layouts: _Layouts) -> Packed:
    jobs = b"".join(packed).ljust(_MOST_JOBS * _JOB.size, b"\0")
    tail = _NO_LAYOUTS if len(layouts.words) == 1 else _words(layouts.words, _LAYOUT_WORDS)
    return Packed("Jobs", jobs + _words(ends, _MOST_JOBS) + tail)


def _words(values: list[int], length: int) -> bytes:
    return struct.pack(f"{len(values)}i", *values).ljust(4 * length, b"\0")
