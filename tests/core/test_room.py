"""How the room for batches grows and shrinks, on numbers that can be checked by eye."""

import pytest

from gpusample.core.capacity import BufferSizes, larger, with_margin


@pytest.fixture(autouse=True)
def _round_margins(tune):
    tune(BUFFER_MARGIN=2, BUFFER_SPARE=0)


def up_to(total):
    return lambda limits, group_size: sum(limits.values()) * group_size <= total


def test_arithmetic(tune):
    tune(BUFFER_MARGIN=1.5, BUFFER_SPARE=3)
    assert with_margin({7: 10, 8: 0}) == {7: 18, 8: 3}
    assert larger({1: 5, 2: 5}, {2: 9, 3: 1, 1: 4}) == {1: 5, 2: 9, 3: 1}


def test_it_grows_with_a_margin_unless_tight():
    assert BufferSizes({1: 10, 2: 10}, 4, up_to(1000)).grow({2: 30}) == {1: 10, 2: 60}
    assert BufferSizes({1: 10, 2: 10}, 4, up_to(1000), tight=True).grow({2: 30}) == {1: 10, 2: 30}


def test_rare_giants_change_nothing():
    room = BufferSizes({1: 10}, 8, up_to(100))
    for _ in range(100):
        room.batches += 20
        assert (room.grow({1: 20}), room.group_size) == ({1: 10}, 8)


def test_frequent_ones_make_groups_smaller():
    room = BufferSizes({1: 10}, 8, up_to(100))
    for _ in range(20):
        room.batches += 1
        room.grow({1: 20})
    assert (room.max_edges, room.group_size) == ({1: 40}, 2)


def test_what_never_fits_is_never_kept():
    room = BufferSizes({1: 10}, 8, up_to(100))
    for _ in range(100):
        assert (room.grow({1: 200}), room.group_size) == ({1: 10}, 8)


def test_shrinking_ends_with_no_slots_in_advance():
    room, seen = BufferSizes({1: 10}, 4), []
    while room.shrink([1, 2]):
        seen.append((room.group_size, room.max_edges))
    assert seen == [(2, {1: 10}), (1, {1: 10}), (1, {1: 0, 2: 0})]


def test_batches_from_before_it_grew_do_not_count_again():
    room = BufferSizes({1: 10}, 4, up_to(100))
    room.grow({1: 12})
    for _ in range(32):
        assert (room.grow({1: 20}), room.group_size) == ({1: 24}, 4)
