"""Marks on a batch's index tensors, which vouch for their order without a look at the device."""

from torch import Tensor

from gpusample.core.changes import edit_count

_NAME = "_gpusample_mark"


def mark(tensor: Tensor) -> None:
    """Notes that the sampler has just written it. A copy's mark is another tensor's, and void."""
    tensor.__dict__[_NAME] = id(tensor)


def is_as_sampled(tensor: Tensor) -> bool:
    """Whether it is marked, and torch has counted no edit since."""
    marked = tensor.__dict__.get(_NAME) == id(tensor)
    return marked and edit_count(tensor) == 0
