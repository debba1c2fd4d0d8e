"""Reads arrays from NumPy's files a chunk at a time, and explains a file of the wrong kind.

A function that takes a `limit` may fill in only that many leading rows of its result.
"""

import contextlib
import errno
import math
import mmap
import platform
import sys
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Protocol

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from torch import Tensor

from gpusample.core import tuning
from gpusample.core.reporting import progress_bar
from gpusample.storage.host import from_numpy

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # errors of writing, not of the input
_ZIP = b"PK\x03\x04"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # torch.save's old magic number
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and zstd
_HEAD_BYTES = 512
# Without it, Linux refuses a private mapping larger than RAM. Python names it from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x40 if "ppc" in platform.machine() else 0x4000)
_SAVE_HINT = "write the graph's arrays with numpy.savez(path, edge_index=..., x=...)"
TRUST_HINT = "if you trust it, load it yourself and give the Data to gpusample.prepare or a loader"
_TABLE_HINT = "read it with datasets.tables, or end its name in {} for gpusample to know it"
# zipfile's RuntimeError is for a password, or for a compression that it lacks.
_READ_ERRORS = (
    ValueError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


class Bar(Protocol):
    """A progress bar, such as tqdm's."""

    def update(self, done: int, /) -> object: ...


class Sink:
    """Where readers put the arrays that they make chunk by chunk.

    This class keeps them in memory. Its subclass `Scratch`, which `prepare` uses, writes files.

    With a `limit`, only that many nodes are wanted, and readers may leave the rest unread.
    """

    in_memory = True

    def __init__(self, progress: bool | None = False, limit: int | None = None) -> None:
        self._progress, self.limit = progress, limit

    def bar(self, label: str, total: int | None, unit: str = "") -> AbstractContextManager[Bar]:
        """Return a progress bar: a plain counter if `total` is None, and hidden if it is 0."""
        return progress_bar(False if total == 0 else self._progress, label, total or 0, unit)

    def need(self, size: int) -> None:
        """Raise at once, and not after an hour, if `size` more bytes are known not to fit."""

    def counted(self, label: str, chunks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
        """Check that `size` bytes fit, and yield `chunks` under a progress bar."""
        self.need(size)
        with self.bar(label, size, "B") as bar:
            for chunk in chunks:
                yield chunk
                bar.update(chunk.nbytes)

    def collect(
        self, chunks: Iterable[np.ndarray], dtype: np.dtype, shape: Sequence[int]
    ) -> np.ndarray:
        """Return a row-major array that begins with `chunks`. Its other elements are arbitrary."""
        array = np.empty(shape, dtype)
        flat, done = array.reshape(-1), 0
        for chunk in chunks:
            flat[done : done + chunk.size] = chunk.reshape(-1)
            done += chunk.size
        return array

    def spool(self, chunks: Iterable[np.ndarray], dtype: np.dtype, *row_shape: int) -> np.ndarray:
        """Concatenate `chunks` into an array whose number of rows is not known beforehand."""
        return np.concatenate([np.empty((0, *row_shape), dtype), *chunks], dtype=dtype)

    @contextlib.contextmanager
    def spill_folder(self) -> Iterator[Path]:
        """Yield a temporary folder for what does not fit in a reader's memory."""
        with tempfile.TemporaryDirectory(prefix="gpusample-") as folder:
            yield Path(folder)


def is_torch_file(file: Path) -> bool:
    """Return whether a file is from `torch.save`, in its zip format or its older one."""
    head = _head(file)
    return _OLD_TORCH in head[:32] or (head.startswith(_ZIP) and b"/data.pkl" in head)


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_HEAD_BYTES)


def _wrong_kind_error(file: Path, wanted: str, zip_problem: str) -> ValueError:
    """Return the error for a file that is not of the `wanted` kind, saying what it is instead.

    `zip_problem` says what is wrong if the file is a zip archive.
    """
    head = _head(file)
    if not head:
        problem = "it is empty; write or copy it again"
    elif is_torch_file(file):
        problem = "it is from torch.save; give its path to gpusample.prepare or datasets.resolve"
    elif head.startswith(_PICKLES):
        problem = f"it is from pickle, and loading it could run code; {TRUST_HINT}"
    elif head.startswith(_ZIP):
        problem = zip_problem
    elif head.startswith(MAGIC_PREFIX):
        problem = f"it is one array from numpy.save; {_SAVE_HINT}"
    elif _ZIP.startswith(head) or MAGIC_PREFIX.startswith(head):
        problem = "it is cut short; write or copy it again"
    elif head.startswith(_COMPRESSED):
        hint = _TABLE_HINT.format(".csv.gz")
        problem = f"it is a compressed file; unpack it, or for a gzipped table {hint}"
    elif head.startswith(b"PAR1"):
        problem = f"it is a Parquet table; {_TABLE_HINT.format('.parquet')}"
    elif b"\0" not in head:
        problem = f"it is text; if it is a table, {_TABLE_HINT.format('.csv')}"
    else:
        problem = f"its format is unknown; {_SAVE_HINT}"
    return ValueError(f"not {wanted}: {problem}")


@contextlib.contextmanager
def naming_array(key: str) -> Iterator[None]:
    """Turn a failure to read the array `key` into a `ValueError` that names it."""
    try:
        yield
    except _READ_ERRORS as error:
        raise ValueError(
            f"cannot read {key!r} ({error}); if {key!r} is not an array of numbers, leave it out, "
            "and otherwise save it again"
        ) from error


def check_numeric(dtype: np.dtype) -> None:
    """Raise unless `dtype` is a bool, an integer or a float of at most 64 bits."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(f"it holds {dtype}")


def open_archive(file: Path) -> zipfile.ZipFile:
    """Open an `.npz` file, or raise a `ValueError` that says what the file is instead."""
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        problem = "it is cut short or damaged; write or copy it again"
        raise _wrong_kind_error(file, "an .npz archive", problem) from None


def array_keys(file: Path, archive: zipfile.ZipFile) -> list[str]:
    """Return the names of an archive's arrays, and raise if it holds anything else."""
    for name in archive.namelist():
        if not name.endswith(".npy"):
            with naming_array(name), archive.open(name) as stream:
                is_array = stream.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX
            if not is_array:
                problem = (
                    f"it is a zip archive in which {name!r} is no array; unpack it, or {_SAVE_HINT}"
                )
                raise _wrong_kind_error(file, "an .npz archive", problem)
    return [name.removesuffix(".npy") for name in archive.namelist()]


def map_array(file: Path, key: str, writable: bool) -> np.ndarray:
    """Memory-map the array in an `.npy` file. Errors call it `key`.

    If it is `writable`, writes stay in this process and never change the file.
    """
    with file.open("rb") as stream:
        if stream.read(len(MAGIC_PREFIX)) != MAGIC_PREFIX:
            problem = "it is a zip archive; if it is from numpy.savez, end its name in .npz"
            raise ValueError(f"{file.name} is {_wrong_kind_error(file, 'an .npy file', problem)}")
        with naming_array(key):
            shape, transposed, dtype = _header(stream)
            if file.stat().st_size < stream.tell() + math.prod(shape) * dtype.itemsize:
                raise ValueError("it is cut short")
            if not writable:
                return np.lib.format.open_memmap(file, "r")
            pages = map_copy_on_write(stream)
            return np.ndarray(shape, dtype, pages, stream.tell(), order="F" if transposed else "C")


def map_copy_on_write(file: IO[bytes]) -> mmap.mmap:
    """Map a whole file, which may be larger than RAM. A write goes to a copy of its page."""
    if sys.platform == "linux":
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an array's shape, whether it is column-major, and its dtype, which must be numeric."""
    stream.seek(0)
    try:
        version = np.lib.format.read_magic(stream)
    except ValueError:
        raise ValueError("it is not from numpy.save, or is cut short") from None
    if version == (1, 0):
        shape, transposed, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, transposed, dtype = np.lib.format.read_array_header_2_0(stream)
    check_numeric(dtype)
    return shape, transposed, dtype


def unpack(archive: zipfile.ZipFile, key: str, sink: Sink, limit: int | None) -> np.ndarray:
    """Read the array `key` of an `.npz` archive into `sink`."""
    name = f"{key}.npy" if f"{key}.npy" in archive.namelist() else key
    with naming_array(key), archive.open(name) as stream:
        shape, transposed, dtype = _header(stream)
        if transposed:
            shape, limit = shape[::-1], None
        wanted = shape if limit is None or not shape else (min(limit, shape[0]), *shape[1:])
        size, step = math.prod(wanted) * dtype.itemsize, _chunk_length(dtype) * dtype.itemsize

        def chunks() -> Iterator[np.ndarray]:
            for left in range(size, 0, -step):
                block = stream.read(min(step, left))
                if len(block) < min(step, left):
                    raise ValueError("it is cut short")
                yield np.frombuffer(block, dtype)

        counted = sink.counted(f"Unpacking {key}", chunks(), size)
        array = sink.collect(counted, dtype.newbyteorder("="), shape)
    return array.T if transposed else array


def convert(
    key: str, array: np.ndarray, sink: Sink, to: type | None = None, limit: int | None = None
) -> Tensor:
    """Return `array` as a row-major tensor, of dtype `to` if given. Copy it only if needed."""
    dtype = np.dtype(to or array.dtype.name)
    if array.dtype == dtype and array.flags.c_contiguous:
        return from_numpy(array)
    wanted = array if limit is None else array[:limit]
    chunks = np.nditer(
        wanted,
        ["external_loop", "buffered", "zerosize_ok"],
        op_dtypes=[dtype],
        order="C",
        casting="unsafe",
        buffersize=_chunk_length(dtype),
    )
    size = wanted.size * dtype.itemsize
    counted = sink.counted(f"Converting {key}", map(np.asarray, chunks), size)
    return from_numpy(sink.collect(counted, dtype, array.shape))


def _chunk_length(dtype: np.dtype) -> int:
    """Return how many elements a chunk has: few enough to stay in the cache between two copies."""
    return max(1, min(2**20, tuning.CHUNK_BYTES // 4) // dtype.itemsize)
