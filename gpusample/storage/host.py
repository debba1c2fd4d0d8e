"""Facts about host memory, and copies out of it that need little extra room."""

from collections.abc import Callable
from pathlib import Path

import psutil
from torch import Tensor

from gpusample.backends.protocol import Backend
from gpusample.core import tuning

_PINNED_SHARE = 0.6  # of the available RAM, for a file's pages


def is_file_backed(tensor: Tensor) -> bool:
    """Whether a CPU tensor lies in a memory-mapped file. Only Linux tells."""
    try:
        mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return False
    address = tensor.untyped_storage().data_ptr()
    for line in mappings:
        span, _, _, _, inode, *path = line.split(maxsplit=5)
        begin, end = (int(bound, 16) for bound in span.split("-"))
        if begin <= address < end:
            return inode != "0" and not path[0].startswith(("/dev/zero", "/dev/nvidia"))
    return False


def pin(tensor: Tensor, backend: Backend) -> object | None:
    """Makes a CPU tensor readable by a GPU for as long as the result lives, if that is possible.

    Pinning a file keeps all of it in RAM, so a file that would crowd the machine is refused.
    """
    from gpusample.backends.cuda import pinning

    mapped = is_file_backed(tensor)
    room = _PINNED_SHARE * psutil.virtual_memory().available
    if mapped and tensor.untyped_storage().nbytes() > room:
        return None
    return pinning.pin(tensor, backend.device, read_only=mapped)


def copy_rows(
    tensor: Tensor, backend: Backend, advance: Callable[[int], object] = lambda done: None
) -> Tensor:
    """A row-major copy on the back end's device, made a chunk at a time."""
    out = backend.empty(tuple(tensor.shape), tensor.dtype)
    if tensor.numel():
        step = max(1, tuning.CHUNK_BYTES // (out.nbytes // len(out)))
        for begin in range(0, len(out), step):
            advance(out[begin : begin + step].copy_(tensor[begin : begin + step]).nbytes)
    return out
