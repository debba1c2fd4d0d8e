"""The room that batches are sampled in on a GPU, and how it grows."""

from collections.abc import Callable

from gpusample.core import tuning
from gpusample.core.capacity import SlotCounts

_TOLERATED = 16  # one batch in so many may be drawn again before groups shrink to prevent it


def with_margin(needs: SlotCounts) -> SlotCounts:
    """Enough for nearly all batches like those that had these needs."""
    margin, spare = tuning.ROOM_MARGIN, tuning.ROOM_SPARE
    return {salt: int(need * margin) + spare for salt, need in needs.items()}


def larger(slots: SlotCounts, needs: SlotCounts) -> SlotCounts:
    return {**slots, **{salt: max(need, slots.get(salt, 0)) for salt, need in needs.items()}}


class Room:
    """The limits on each step's slots, and the number of batches that are sampled together.

    A batch that needs more is noticed and drawn again, so neither changes any batch.
    """

    def __init__(
        self,
        limits: SlotCounts,
        group_size: int = 1,
        fits: Callable[[SlotCounts, int], bool] = lambda limits, group_size: False,
        tight: bool = False,
    ) -> None:
        """`fits` says whether the memory plan allows some room. A `tight` one has no margin."""
        self.limits, self.group_size, self._fits, self._tight = limits, group_size, fits, tight
        self.batches = self.redraws = 0
        self.has_shrunk = False

    def grow(self, needs: SlotCounts) -> SlotCounts:
        """Takes note of a batch that needs more, and returns the limits for all from now on.

        A rare giant changes nothing if making room for its like would take smaller groups.
        """
        if larger(self.limits, needs) == self.limits:  # it was sampled before the room grew
            return self.limits
        self.redraws += 1
        limits = larger(self.limits, needs if self._tight else with_margin(needs))
        often = self.redraws > _TOLERATED + self.batches // _TOLERATED
        size = self.group_size
        while size and not self._fits(limits, size):
            size = size // 2 if often else 0
        if size:
            self.batches, self.redraws = (0, 0) if often else (self.batches, self.redraws)
            self.limits, self.group_size = limits, size
        return self.limits

    def shrink(self, salts: list[int]) -> bool:
        """Halves the groups, or at last gives steps only what they prove to need, if it can."""
        self.has_shrunk = True
        if self.group_size > 1:
            self.group_size //= 2
        elif not self._tight:
            self.limits, self._tight = dict.fromkeys(salts, 0), True
        else:
            return False
        return True
