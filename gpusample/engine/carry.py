"""What an epoch on a GPU leaves to the next, so that it starts warm.

Only the loaders that came to an epoch's last group most recently keep anything, however many
are alive.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from gpusample.backends.protocol import Sampled, Workspace
from gpusample.core import tuning
from gpusample.core.ranges import SAMPLE, ranged
from gpusample.core.seeds import Group
from gpusample.engine.writer import BatchWriter

T = TypeVar("T")


class Carry:
    """A workspace, and perhaps a group that is being sampled in it before it is asked for."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._early: dict[Group, Sampled] = {}
        weakref.finalize(self, _abandon, self._early, workspace).atexit = False

    def start_early(self, group: Group) -> None:
        # If the group is ever asked for, it meets the error then.
        with contextlib.suppress(torch.OutOfMemoryError, OverflowError):
            self._early[group] = ranged(SAMPLE, self.workspace.sample)(group)

    def start(self, group: Group) -> Sampled:
        """The group, which is sampled now unless it is the early one."""
        found = self._early.pop(group, None)
        _abandon(self._early, self.workspace)
        return found or ranged(SAMPLE, self.workspace.sample)(group)


def _abandon(early: dict[Group, Sampled], workspace: Workspace) -> None:
    """`workspace` only keeps the graph alive until the GPU is done with it."""
    while early:
        early.popitem()[1].release()


_carries: "weakref.WeakKeyDictionary[BatchWriter, Carry]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_inherited: list[Carry] = []


def leave(writer: BatchWriter, workspace: Workspace, coming: Group | None) -> None:
    """Keeps a workspace that its epoch is done with, and starts to sample `coming` in it."""
    left = Carry(workspace)
    if coming:
        left.start_early(coming)
    with _lock:
        _carries[writer] = left
        for oldest in list(_carries)[: max(len(_carries) - tuning.WARM_LOADERS, 0)]:
            del _carries[oldest]


def take(writer: BatchWriter) -> Carry | None:
    with _lock:
        return _carries.pop(writer, None)


def free_all() -> bool:
    """Gives the memory of all loaders' carries back. Returns whether there was any."""
    with _lock:
        found = len(_carries) > 0
        _carries.clear()
    return found


def making_room(work: Callable[[], T]) -> T:
    """Calls `work`, and if it runs out of memory that carries hold, frees them and calls again."""
    try:
        return work()
    except torch.OutOfMemoryError:
        if not free_all():
            raise
    return work()


def _keep_for_ever() -> None:
    """A forked child may not call CUDA, as letting go of a carry would."""
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_carries.values())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_ever)
