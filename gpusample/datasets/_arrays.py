"""Arrays from NumPy's files, read into a sink a chunk at a time.

With a `limit`, only that many leading rows of the result are sure to be filled in.
"""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from gpusample.core import tuning
from gpusample.datasets._kinds import SAVE, wrong_kind
from gpusample.datasets._sink import Sink
from gpusample.memory.host import from_numpy

_MAGIC = np.lib.format.MAGIC_PREFIX
# zipfile's RuntimeError is for a password, or for a compression that it lacks.
_DAMAGE = ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError


@contextlib.contextmanager
def reading(key: str) -> Iterator[None]:
    """Turns a failure to read an array into an error that names it."""
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(
            f"cannot read {key!r} ({error}); if {key!r} is not an array of numbers, leave it out, "
            "and otherwise save it again"
        ) from error


def check_numeric(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(f"it holds {dtype}")


def open_archive(file: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        fault = "it is cut short or damaged; write or copy it again"
        raise wrong_kind(file, "an .npz archive", fault) from None


def array_keys(file: Path, archive: zipfile.ZipFile) -> list[str]:
    """The names of an archive's arrays. It must hold nothing else."""
    for name in archive.namelist():
        if not name.endswith(".npy"):
            with reading(name), archive.open(name) as stream:
                is_array = stream.read(len(_MAGIC)) == _MAGIC
            if not is_array:
                fault = f"it is a zip archive in which {name!r} is no array; unpack it, or {SAVE}"
                raise wrong_kind(file, "an .npz archive", fault)
    return [name.removesuffix(".npy") for name in archive.namelist()]


def map_array(file: Path, key: str) -> np.ndarray:
    """The array in an `.npy` file, mapped."""
    with file.open("rb") as stream:
        if stream.read(len(_MAGIC)) != _MAGIC:
            fault = "it is a zip archive; if it is from numpy.savez, end its name in .npz"
            raise ValueError(f"{file.name} is {wrong_kind(file, 'an .npy file', fault)}")
        with reading(key):
            shape, _, dtype = _header(stream)
            if file.stat().st_size < stream.tell() + math.prod(shape) * dtype.itemsize:
                raise ValueError("it is cut short")
            return np.lib.format.open_memmap(file, "r")


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An array's shape, whether it is column-major, and its type, which must be a number's."""
    stream.seek(0)
    if (start := stream.read(len(_MAGIC) + 2))[:-2] != _MAGIC:
        raise ValueError("it is not from numpy.save, or is cut short")
    old = start[-2:] == b"\1\0"
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, transposed, dtype = read(stream)
    check_numeric(dtype)
    return shape, transposed, dtype


def unpack(archive: zipfile.ZipFile, key: str, sink: Sink, limit: int | None) -> np.ndarray:
    """One array of an `.npz` archive."""
    name = f"{key}.npy" if f"{key}.npy" in archive.namelist() else key
    with reading(key), archive.open(name) as stream:
        shape, transposed, dtype = _header(stream)
        if transposed:
            shape, limit = shape[::-1], None
        wanted = shape if limit is None or not shape else (min(limit, shape[0]), *shape[1:])
        size, step = math.prod(wanted) * dtype.itemsize, _chunk_length(dtype) * dtype.itemsize

        def parts() -> Iterator[np.ndarray]:
            for left in range(size, 0, -step):
                if len(block := stream.read(min(step, left))) < min(step, left):
                    raise ValueError("it is cut short")
                yield np.frombuffer(block, dtype)

        counted = sink.counted(f"Unpacking {key}", parts(), size)
        array = sink.collect(counted, dtype.newbyteorder("="), shape)
    return array.T if transposed else array


def convert(
    key: str, array: np.ndarray, sink: Sink, to: type | None = None, limit: int | None = None
) -> Tensor:
    """`array` as a row-major tensor of the type `to` or its own, with a copy only if needed."""
    dtype = np.dtype(to or array.dtype.name)
    if array.dtype == dtype and array.flags.c_contiguous:
        return from_numpy(array)
    wanted = array if limit is None else array[:limit]
    parts = np.nditer(
        wanted,
        ["external_loop", "buffered", "zerosize_ok"],
        op_dtypes=[dtype],
        order="C",
        casting="unsafe",
        buffersize=_chunk_length(dtype),
    )
    size = wanted.size * dtype.itemsize
    counted = sink.counted(f"Converting {key}", map(np.asarray, parts), size)
    return from_numpy(sink.collect(counted, dtype, array.shape))


def _chunk_length(dtype: np.dtype) -> int:
    """The elements in a chunk: few enough to stay in the cache between two copies."""
    return max(1, min(2**20, tuning.CHUNK_BYTES // 4) // dtype.itemsize)
