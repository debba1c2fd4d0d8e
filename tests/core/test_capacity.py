"""Bounds on a batch, worked out by hand."""

import pytest

from gpusample.core.capacity import Bound, Capacity, hash_size
from gpusample.core.graph import Shape
from gpusample.core.plan import Freeze, Plan, Step


def capacity(fanouts, nodes=1000, edges=50_000, degree=100, limits=None, **options):
    """Return the capacity for 10 seeds and one relation. A step's RNG stream is its hop."""
    steps = ((Freeze(), Step(0, 0, 0, fanout, hop)) for hop, fanout in enumerate(fanouts))
    plan = Plan(tuple(operation for pair in steps for operation in pair), **options)
    found = Capacity(Shape((nodes,), ((0, 0),), (edges,), (degree,)), plan, [10], limits or {})
    plan.run(found)
    return found


def test_fanouts_multiply():
    found = capacity([3, 2])
    assert [bound for _, bound in found.steps] == [Bound(10, 3, 30), Bound(30, 2, 60)]
    assert (found.nodes, found.edges, found.loose) == ([100], [90], False)


@pytest.mark.parametrize(("replace", "edges"), [(False, 20), (True, 50)])
def test_only_replacement_draws_more_than_the_degree(replace, edges):
    assert capacity([5], degree=2, replace=replace).edges == [edges]


@pytest.mark.parametrize(("disjoint", "nodes"), [(False, 30), (True, 210)])
def test_a_small_graph_caps_the_nodes(disjoint, nodes):
    assert capacity([10, 10], nodes=20, disjoint=disjoint).nodes == [nodes]


def test_a_limit_packs_the_rows_and_narrows_the_next_hop():
    found = capacity([3, 2], limits={0: 20})
    assert [bound for _, bound in found.steps] == [Bound(10, 0, 20), Bound(20, 2, 40)]


def test_a_loose_bound_gets_no_slots_until_it_is_measured(tune):
    tune(LONG_ROW_SLOTS=999)
    loose, measured = capacity([-1]), capacity([-1], limits={0: 700})
    assert (loose.loose, loose.edges, measured.loose, measured.edges) == (True, [0], False, [700])


def test_hash_tables_are_never_over_two_thirds_full():
    for keys in range(200):
        size = hash_size(keys)
        assert size.bit_count() == 1 and 3 * keys <= 2 * size
