"""A stand-in for NCCL, which the virtual GPU cannot run."""

import contextlib
import ctypes
import threading
from unittest import mock

import torch
import torch.distributed as dist

from gpusample.distributed import split


@contextlib.contextmanager
def gloo_for_nccl(keeps_order=True):
    """The group that would be NCCL's takes only GPU tensors, and the other only host ones.

    A transfer is work on the current stream, for which the host does not wait. Gives a list with an
    event after each. Only this thread may launch one, or ranks could disagree on their order.
    `keeps_order` plays NCCL_LAUNCH_ORDER_IMPLICIT=1.
    """
    new_group, all_to_all, groups = dist.new_group, dist.all_to_all_single, {}
    caller, launches = threading.current_thread(), []

    def make(ranks, timeout, backend, **options):
        groups[backend] = new_group(ranks, timeout, "gloo", **options)
        return groups[backend]

    def swap(into, out, due, sent, group, async_op):
        assert into.is_cuda == out.is_cuda == (group is groups["nccl"])
        if not into.is_cuda:
            return all_to_all(into, out, due, sent, group, async_op)
        assert threading.current_thread() is caller
        assert not async_op
        leaving, arriving = (torch.empty(len(t), dtype=torch.uint8) for t in (out, into))
        read = out.clone()
        ctypes.memmove(leaving.data_ptr(), read.data_ptr(), len(out))
        all_to_all(arriving, leaving, due, sent, group)
        ctypes.memmove(into.zero_().data_ptr(), arriving.data_ptr(), len(into))
        launches.append(torch.cuda.current_stream().record_event())
        return None

    with (
        mock.patch.object(split, "nccl_keeps_order", lambda: keeps_order),
        mock.patch.multiple(
            dist, new_group=make, all_to_all_single=swap, get_backend_config=lambda _: "cuda:nccl"
        ),
    ):
        yield launches
