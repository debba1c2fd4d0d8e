"""How the buffer sizes for batches grow and shrink, on numbers that can be checked by eye."""

import pytest

from gpusample.core.capacity import BufferSizes, larger, with_margin


@pytest.fixture(autouse=True)
def _round_margins(tune):
    tune(BUFFER_MARGIN=2, BUFFER_SPARE=0)


def up_to(total):
    return lambda limits, group_size: sum(limits.values()) * group_size <= total


def test_with_margin_and_larger_work_step_by_step(tune):
    tune(BUFFER_MARGIN=1.5, BUFFER_SPARE=3)
    assert with_margin({7: 10, 8: 0}) == {7: 18, 8: 3}
    assert larger({1: 5, 2: 5}, {2: 9, 3: 1, 1: 4}) == {1: 5, 2: 9, 3: 1}


def test_buffers_grow_with_a_margin_unless_tight():
    assert BufferSizes({1: 10, 2: 10}, 4, up_to(1000)).grow({2: 30}) == {1: 10, 2: 60}
    assert BufferSizes({1: 10, 2: 10}, 4, up_to(1000), tight=True).grow({2: 30}) == {1: 10, 2: 30}


def test_rare_large_batches_leave_the_buffer_sizes_alone():
    sizes = BufferSizes({1: 10}, 8, up_to(100))
    for _ in range(100):
        sizes.batches += 20
        assert (sizes.grow({1: 20}), sizes.group_size) == ({1: 10}, 8)


def test_frequent_large_batches_make_groups_smaller():
    sizes = BufferSizes({1: 10}, 8, up_to(100))
    for _ in range(20):
        sizes.batches += 1
        sizes.grow({1: 20})
    assert (sizes.max_edges, sizes.group_size) == ({1: 40}, 2)


def test_buffer_sizes_that_never_fit_are_never_kept():
    sizes = BufferSizes({1: 10}, 8, up_to(100))
    for _ in range(100):
        assert (sizes.grow({1: 200}), sizes.group_size) == ({1: 10}, 8)


def test_shrinking_ends_with_no_slots_in_advance():
    sizes, seen = BufferSizes({1: 10}, 4), []
    while sizes.shrink([1, 2]):
        seen.append((sizes.group_size, sizes.max_edges))
    assert seen == [(2, {1: 10}), (1, {1: 10}), (1, {1: 0, 2: 0})]


def test_batches_from_before_the_buffers_grew_do_not_count_again():
    sizes = BufferSizes({1: 10}, 4, up_to(100))
    sizes.grow({1: 12})
    for _ in range(32):
        assert (sizes.grow({1: 20}), sizes.group_size) == ({1: 24}, 4)
