"""A stand-in for NCCL, which the virtual GPU cannot run."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist


@contextlib.contextmanager
def gloo_for_nccl():
    """The group that would be NCCL's takes only GPU tensors, and the other only host ones."""
    new_group, all_to_all, groups = dist.new_group, dist.all_to_all_single, {}

    def make(ranks, timeout, backend, **options):
        groups[backend] = new_group(ranks, timeout, "gloo", **options)
        return groups[backend]

    def swap(into, out, due, sent, group):
        assert into.is_cuda == out.is_cuda == (group is groups["nccl"])
        staged = torch.empty(into.shape, dtype=into.dtype)
        all_to_all(staged, out.cpu(), due, sent, group)
        into.copy_(staged)

    with mock.patch.multiple(
        dist, new_group=make, all_to_all_single=swap, get_backend_config=lambda _: "cuda:nccl"
    ):
        yield
