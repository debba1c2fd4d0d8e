from gpusample.core.graph import is_reverse, named_reverses, reverse_of, running_back

WRITES, REV_WRITES = ("author", "writes", "paper"), ("paper", "rev_writes", "author")
THANKS, CITES = ("paper", "thanks", "author"), ("paper", "cites", "paper")
ALL = [WRITES, THANKS, REV_WRITES, CITES, ("paper", "rev_writes", "venue")]


def test_the_reverse_swaps_the_ends_and_takes_a_prefix():
    assert reverse_of(WRITES) == REV_WRITES
    assert is_reverse(REV_WRITES) and not is_reverse(WRITES)


def test_named_reverses_match_by_name_and_by_endpoints_both_ways():
    assert [named_reverses(edge_type, ALL) for edge_type in ALL] == [
        [REV_WRITES],
        [],
        [WRITES],
        [],
        [],
    ]


def test_running_back_ignores_names():
    assert running_back(WRITES, ALL) == [THANKS, REV_WRITES]
    assert running_back(CITES, ALL) == [CITES]
