"""Graphs given as named arrays, read without holding them in memory."""

import contextlib
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from gpusample.datasets import _npz
from gpusample.datasets._dataset import Dataset
from gpusample.memory.host import from_numpy
from gpusample.prepared import npy
from gpusample.prepared.from_data import with_task
from gpusample.prepared.scratch import Scratch

_UNREADABLE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def from_archive(file: Path, limit: int | None, scratch: Scratch) -> Dataset:
    """What `npz` gives, over scratch files. Features beyond `limit` rows may be left as zeros."""
    with _naming(file), open_archive(file) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        features = _feature_keys(keys)
        arrays = {k: unpack(archive, k, limit if k in features else None, scratch) for k in keys}
        return _dataset(file.stem, arrays, limit, scratch)


def from_folder(folder: Path, limit: int | None, scratch: Scratch) -> Dataset:
    files = {file.stem: file for file in sorted(folder.glob("[!.]*.npy"))}
    with _naming(folder):
        return from_arrays(folder.resolve().name, files, limit, scratch)


def from_arrays(
    name: str, values: Mapping[str, Any], limit: int | None, scratch: Scratch
) -> Dataset:
    arrays = {}
    for key, value in values.items():
        with _reading(key):
            if isinstance(value, str | os.PathLike):
                value = np.lib.format.open_memmap(Path(value).expanduser(), "r")
            arrays[key] = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
            _check_numeric(arrays[key].dtype)
    return _dataset(name, arrays, limit, scratch)


def open_archive(file: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise ValueError("not an .npz archive, or cut short; write it with numpy.savez") from None


def unpack(archive: zipfile.ZipFile, key: str, rows: int | None, scratch: Scratch) -> np.ndarray:
    """A member as a scratch file. With `rows`, the rest may be left as zeros."""
    name = f"{key}.npy" if f"{key}.npy" in archive.namelist() else key
    with _reading(key), archive.open(name) as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read(stream)
        _check_numeric(dtype)
        if by_column:
            shape, rows = shape[::-1], None
        size = math.prod(shape if rows is None or not shape else (min(rows, shape[0]), *shape[1:]))
        scratch.need(size * dtype.itemsize)
        with scratch.bar(f"Unpacking {key}", size * dtype.itemsize, "B") as bar:
            parts = _stream(stream, dtype, size, bar)
            array = scratch.write(parts, _torch_type(dtype), shape).numpy()
    return array.T if by_column else array


def _stream(stream: IO[bytes], dtype: np.dtype, size: int, bar: Any) -> Iterator[Tensor]:
    step = npy.rows_per_block(dtype, (size,))
    for begin in range(0, size, step):
        wanted = min(step, size - begin) * dtype.itemsize
        if len(block := stream.read(wanted)) < wanted:
            raise ValueError("it is cut short")
        yield from_numpy(np.frombuffer(block, dtype))
        bar.update(wanted)


def _dataset(name: str, arrays: _npz.Arrays, limit: int | None, scratch: Scratch) -> Dataset:
    """Does, in files, each conversion that `npz` would do in memory, and then follows its rules."""
    features = _feature_keys(list(arrays))
    for key, array in arrays.items():
        dtype = array.dtype.newbyteorder("=")
        if key in features and dtype != np.float16:
            dtype = np.dtype(np.float32)
        elif key.endswith("edge_index") and dtype.kind in "iu":
            dtype = np.dtype(np.int64)
        if array.ndim and not (dtype == array.dtype and array.flags.c_contiguous):
            array = _converted(key, array, dtype, limit if key in features else None, scratch)
        # torch warns of arrays that are marked read-only, although nothing will write to them.
        arrays[key] = from_numpy(array).numpy()
    read = _npz._homogeneous if "edge_index" in arrays else _npz._heterogeneous
    return with_task(name, read(name, arrays).data)


def _converted(
    key: str, array: np.ndarray, dtype: np.dtype, rows: int | None, scratch: Scratch
) -> np.ndarray:
    def parts(values: np.ndarray) -> Iterator[Tensor]:
        step = npy.rows_per_block(dtype, values.shape)
        for begin in range(0, len(values), step):
            if step == 1 and values.ndim > 1:  # one row may be too long, as an edge_index's is
                yield from parts(values[begin])
            else:
                yield (part := torch.from_numpy(values[begin : begin + step].astype(dtype, "C")))
                bar.update(part.nbytes)

    size = array[:rows].size * dtype.itemsize
    scratch.need(size)
    with scratch.bar(f"Converting {key}", size, "B") as bar:
        result = scratch.write(parts(array[:rows]), _torch_type(dtype), array.shape)
    return result.numpy()


def _feature_keys(keys: list[str]) -> set[str]:
    if "edge_index" in keys:
        return {"x"}
    return {f"{key.removesuffix('num_nodes')}x" for key in keys if key.endswith("_num_nodes")}


def _torch_type(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def _check_numeric(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(f"it holds {dtype}")


@contextlib.contextmanager
def _reading(key: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise ValueError(
            f"cannot read {key!r} ({error}); save it again as an array of numbers, or leave it out"
        ) from error


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
