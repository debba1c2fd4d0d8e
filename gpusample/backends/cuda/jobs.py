"""Packs a batch's jobs into the argument of finish.cu's kernels. This runs once per batch."""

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
_ENDS_AT = _MOST_JOBS * _JOB.size
_LAYOUTS_AT = _ENDS_AT + 4 * _MOST_JOBS
_SIZE = _LAYOUTS_AT + 4 * _LAYOUT_WORDS


def pack_jobs(jobs: Sequence[Job], threads: int) -> Iterator[tuple[int, int, Packed]]:
    """Yields the tiles, the number of jobs and the argument of each launch: usually one."""
    tile = _IN_FLIGHT * threads
    content, layouts = bytearray(_SIZE), _Layouts()
    ends: list[int] = []
    tiles = 0
    for kind, out, rows, size, (index, width), source, layout, nodes, shift, cache, _ in jobs:
        full = layout and len(layouts.words) + len(layout) + len(nodes) + 2 > _LAYOUT_WORDS
        if full or len(ends) == _MOST_JOBS:
            yield tiles, len(ends), _sealed(content, ends, layouts)
            content, layouts, ends, tiles = bytearray(_SIZE), _Layouts(), [], 0
        unit = piece = size
        if kind == GATHER:
            bits = size | out | source | cache[1] | _WIDEST
            unit = bits & -bits
            piece = unit if size < _WIDEST or out % _WIDEST else _WIDEST
        own, others = (layouts[layout], layouts[nodes]) if layout else (0, 0)
        fields = out, index, source, *cache, kind, rows, size, width, unit, piece, own, others
        _JOB.pack_into(content, len(ends) * _JOB.size, *fields, shift)
        tiles += -(-rows * size // (piece * tile))
        ends.append(tiles)
    if ends:
        yield tiles, len(ends), _sealed(content, ends, layouts)


class _Layouts(dict[Layout, int]):
    """Where each layout of one launch lies among its words. Looking one up adds it."""

    def __init__(self) -> None:
        self.words, self[()] = [0], 0

    def __missing__(self, layout: Layout) -> int:
        self[layout] = len(self.words)
        self.words += (len(layout) // 2, *layout)
        return self[layout]


def _sealed(content: bytearray, ends: list[int], layouts: _Layouts) -> Packed:
    struct.pack_into(f"{len(ends)}i", content, _ENDS_AT, *ends)
    struct.pack_into(f"{len(layouts.words)}i", content, _LAYOUTS_AT, *layouts.words)
    return Packed("Jobs", content)
