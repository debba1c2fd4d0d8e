"""Host memory that is pinned in place, and then moves or is copied in part."""

import ctypes
import mmap

import numpy as np
import pytest
import torch

from virtual_gpu import KernelError, StreamError, VirtualGPU, VirtualGPUError

from .launcher import copy, longs

LONGS = ctypes.c_int64 * 8


def register(tensor):
    address = tensor.data_ptr()
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, tensor.nbytes, 0))
    return address


def owned():
    return longs(device="cpu")


def borrowed():
    return torch.from_numpy(np.arange(16)[8:])


def mapped():
    return torch.frombuffer(mmap.mmap(-1, 64), dtype=torch.int64)


@pytest.mark.parametrize(
    ("make", "change", "loss"),
    [
        (owned, torch.Tensor.share_memory_, "moved"),
        (owned, lambda host: host.resize_(1000), "moved"),
        (owned, torch.Tensor.set_, "freed"),
        (borrowed, torch.Tensor.share_memory_, "freed"),
        (mapped, torch.Tensor.share_memory_, "unmapped"),
    ],
)
def test_a_kernel_cannot_read_a_range_that_has_lost_its_memory(make, change, loss):
    with pytest.raises(StreamError, match=f"{loss} without cudaHostUnregister"), VirtualGPU():
        host, out = make(), longs()
        address = register(host)
        copy(address, out)
        torch.cuda.synchronize()
        change(host)
        with pytest.raises(KernelError, match=f"stale pages: .* was {loss}"):
            copy(address, out)


def test_a_later_tensor_at_a_stale_address_cannot_be_uploaded():
    with pytest.raises(StreamError, match="without cudaHostUnregister"), VirtualGPU():
        first, out = owned(), longs()  # made later, `out` could itself land at that address
        # As if the allocator had given the address out again. Its bytes are never looked at.
        later = torch.from_numpy(np.ctypeslib.as_array(LONGS.from_address(register(first))))
        first.share_memory_()
        assert later.is_pinned()
        with pytest.raises(VirtualGPUError, match="a copy would use stale pages"):
            out.copy_(later)


def test_unregistering_after_the_move_is_too_late():
    with pytest.raises(StreamError, match="moved without cudaHostUnregister"), VirtualGPU():
        address = register(host := owned())
        host.share_memory_()
        torch.cuda.cudart().cudaHostUnregister(address)


def test_a_copy_is_all_pinned_or_not_at_all(gpu):
    host = longs(24, "cpu")
    address = register(host[8:16])
    for part in (host[:8], host[9:15], host[16:]):
        assert part.cuda().tolist() == part.tolist()
    for part in (host, host[:9], host[15:]):
        with pytest.raises(RuntimeError, match="invalid argument"):
            part.cuda()
        with pytest.raises(RuntimeError, match="invalid argument"):
            part.copy_(longs(len(part)))
    torch.cuda.cudart().cudaHostUnregister(address)
