"""Packs jobs into the argument of finish.cu's kernels: once what is fixed, then each batch's."""

import struct
from collections.abc import Iterator, Sequence

from gpusample.backends.cuda import sources
from gpusample.backends.cuda.launcher import struct_format
from gpusample.backends.cuda.structs import Packed
from gpusample.backends.protocol import GATHER, Extent, Job
from gpusample.core.subgraph import IdArray

_IN_FLIGHT = 4  # as in finish.cu
_WIDEST = 16
_JOB = struct.Struct(struct_format("Job"))
_CHANGING = struct.Struct("QQQii")  # the first members of a Job
_MOST_JOBS, _, _LAYOUT_WORDS = (field.length for field in sources.structs()["Jobs"])
_ENDS_AT = _MOST_JOBS * _JOB.size
_SIZE = _ENDS_AT + 4 * (_MOST_JOBS + _LAYOUT_WORDS)


class Launch:
    """The jobs that share one launch. Usually a batch has one."""

    def __init__(self, levels: Sequence[int]) -> None:
        self._levels, self._content = levels, bytearray(_SIZE)
        self._layouts: dict[int, int] = {}  # by extent: where it lies among the words
        self._words = 1
        self.jobs: list[tuple[int, int, int, int, int, int, int | None, int, int]] = []

    def add(self, job: Job) -> bool:
        """Whether there was room for the job."""
        padded = {e for e in (job.extent, job.nodes) if e is not None and self._levels[e]}
        new = {e: 1 + 2 * self._levels[e] for e in padded - self._layouts.keys()}
        if len(self.jobs) == _MOST_JOBS or self._words + sum(new.values()) > _LAYOUT_WORDS:
            return False
        for extent, words in new.items():
            self._layouts[extent], self._words = self._words, self._words + words
        unit = piece = size = job.row_bytes
        if job.operation == GATHER:
            bits = size | job.alignment | job.source | job.cache[1] | _WIDEST
            unit = bits & -bits
            piece = unit if size < _WIDEST or job.alignment % _WIDEST else _WIDEST
        layouts = (0 if e is None else self._layouts.get(e, 0) for e in (job.extent, job.nodes))
        at, fixed = len(self.jobs) * _JOB.size, (job.operation, size, unit, piece, *layouts)
        _JOB.pack_into(self._content, at, 0, 0, 0, 0, 0, *job.cache, *fixed, job.shift)
        numbers = job.output, job.extent, job.array, job.source, job.half * size, job.table
        self.jobs.append((at, *numbers, size, piece * _IN_FLIGHT))
        self._tail = struct.Struct(
            f"{len(self.jobs)}i{4 * (_MOST_JOBS - len(self.jobs) + 1)}x{self._words - 1}i"
        )
        return True

    def pack(
        self,
        outputs: Sequence[int],
        arrays: Sequence[IdArray],
        extents: Sequence[Extent],
        threads: int,
    ) -> tuple[int, Packed]:
        """The number of tiles and the argument, for one batch."""
        content, put, tiles, tail = self._content.copy(), _CHANGING.pack_into, 0, []
        for at, output, extent, array, source, skipped, table, size, step in self.jobs:
            rows, (index, width) = extents[extent][0], arrays[array]
            source = source if table is None else arrays[table][0]
            put(content, at, outputs[output] + skipped * rows, index, source, rows, width)
            tiles -= -rows * size // (step * threads)
            tail.append(tiles)
        for extent in self._layouts:
            tail += (self._levels[extent], *extents[extent][1])
        self._tail.pack_into(content, _ENDS_AT, *tail)
        return tiles, Packed("Jobs", content)


def launches(jobs: Sequence[Job], levels: Sequence[int]) -> Iterator[Launch]:
    launch = Launch(levels)
    for job in jobs:
        if not launch.add(job):
            yield launch
            (launch := Launch(levels)).add(job)
    if jobs:
        yield launch
