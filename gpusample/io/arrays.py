"""Reads arrays from NumPy's files a chunk at a time, and says what a file of another kind is.

With a `limit`, only that many leading rows of the result are sure to be filled in.
"""

import contextlib
import errno
import math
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

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a sink's faults, and not its source's
_ZIP = b"PK\x03\x04"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # the number that it pickles first
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and zstd
_HEAD_BYTES = 512
SAVE = "write the graph's arrays with numpy.savez(path, edge_index=..., x=...)"
TRUSTED = "if you trust it, load it yourself and give the Data to gpusample.prepare or a loader"
_TABLE = "read it with datasets.tables, or end its name in {} for gpusample to know it"
_MAGIC = np.lib.format.MAGIC_PREFIX
# zipfile's RuntimeError is for a password, or for a compression that it lacks.
_DAMAGE = ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError


class Bar(Protocol):
    def update(self, done: int, /) -> object: ...


class Sink:
    """A place for arrays that arrive in parts. This one is memory; `prepare` has one on disk.

    With a `limit`, only that many nodes are wanted, and readers may leave the rest unread.
    """

    in_memory = True

    def __init__(self, progress: bool | None = False, limit: int | None = None) -> None:
        self._progress, self.limit = progress, limit

    def bar(self, label: str, total: int | None, unit: str = "") -> AbstractContextManager[Bar]:
        """A bar, or just a count if `total` is None. No work gets neither."""
        return progress_bar(False if total == 0 else self._progress, label, total or 0, unit)

    def need(self, size: int) -> None:
        """Fails now, and not after an hour, if `size` more bytes are known not to fit."""

    def counted(self, label: str, parts: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
        """The same parts, of `size` bytes in all, with a check for room and a progress bar."""
        self.need(size)
        with self.bar(label, size, "B") as bar:
            for part in parts:
                yield part
                bar.update(part.nbytes)

    def collect(
        self, parts: Iterable[np.ndarray], dtype: np.dtype, shape: Sequence[int]
    ) -> np.ndarray:
        """A row-major array that begins with the parts' elements. Any others are arbitrary."""
        array = np.empty(shape, dtype)
        flat, done = array.reshape(-1), 0
        for part in parts:
            flat[done : done + part.size] = part.reshape(-1)
            done += part.size
        return array

    def spool(self, parts: Iterable[np.ndarray], dtype: np.dtype, *row_shape: int) -> np.ndarray:
        """The parts' rows, whose number is not known beforehand."""
        return np.concatenate([np.empty((0, *row_shape), dtype), *parts], dtype=dtype)

    @contextlib.contextmanager
    def spill_folder(self) -> Iterator[Path]:
        """A folder for what does not fit in a reader's memory. It is removed afterwards."""
        with tempfile.TemporaryDirectory(prefix="gpusample-") as folder:
            yield Path(folder)


def is_torch_file(file: Path) -> bool:
    """Whether a file is from `torch.save`, in its zip format or its older one."""
    head = _head(file)
    return _OLD_TORCH in head[:32] or (head.startswith(_ZIP) and b"/data.pkl" in head)


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_HEAD_BYTES)


def wrong_kind(file: Path, wanted: str, zip_fault: str) -> ValueError:
    """The error for a file that is no `wanted`. `zip_fault` says what is wrong if it is a zip."""
    if not (head := _head(file)):
        fault = "it is empty; write or copy it again"
    elif is_torch_file(file):
        fault = "it is from torch.save; give its path to gpusample.prepare or datasets.resolve"
    elif head.startswith(_PICKLES):
        fault = f"it is from pickle, and loading it could run code; {TRUSTED}"
    elif head.startswith(_ZIP):
        fault = zip_fault
    elif head.startswith(MAGIC_PREFIX):
        fault = f"it is one array from numpy.save; {SAVE}"
    elif _ZIP.startswith(head) or MAGIC_PREFIX.startswith(head):
        fault = "it is cut short; write or copy it again"
    elif head.startswith(_COMPRESSED):
        fault = (
            f"it is a compressed file; unpack it, or for a gzipped table {_TABLE.format('.csv.gz')}"
        )
    elif head.startswith(b"PAR1"):
        fault = f"it is a Parquet table; {_TABLE.format('.parquet')}"
    elif b"\0" not in head:
        fault = f"it is text; if it is a table, {_TABLE.format('.csv')}"
    else:
        fault = f"its format is unknown; {SAVE}"
    return ValueError(f"not {wanted}: {fault}")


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
