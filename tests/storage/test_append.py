"""A CSR with edges merged in is the one that a plain sort of all the edges gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusample.backends.select import backend_for
from gpusample.core import changes
from gpusample.core.graph import Shape
from gpusample.storage import append
from gpusample.storage.append import extended
from gpusample.storage.csr import End
from gpusample.storage.relations import EdgeList, relation_on

WIDTHS = [{}, {"WIDE_IDS_FROM": 0}, {"WIDE_OFFSETS_FROM": 0}]


def listed(pairs, nodes, times, of_nodes, weights, edge_ids=True):
    pairs, count = pairs.clone(), pairs.size(1)
    ends = End(pairs[0], nodes, "sources"), End(pairs[1], nodes, "targets")
    times = None if times is None else times[: nodes if of_nodes else count].clone()
    weights = None if weights is None else weights[:count].clone()
    edges = EdgeList(pairs, count, nodes, nodes, ends, times, of_nodes, weights, edge_ids)
    return edges, Shape((nodes,), ((0, 0),), (count,), (count,))


def check(device, seed, nodes, more_nodes, count, added, timing, weighted, edge_ids):
    generator, backend = torch.Generator().manual_seed(seed), backend_for(device)
    old = torch.randint(nodes, (2, count), generator=generator)
    new = torch.randint(nodes + more_nodes, (2, min(added, count)), generator=generator)
    pairs = torch.cat([old, new], 1)
    times = torch.randint(-2, 3, (99,), generator=generator) if timing else None
    weights = 2.0 ** torch.randint(-9, 9, (99,), generator=generator) if weighted else None
    rest = times, timing == "node", weights, edge_ids or weighted
    was, shape = listed(old, nodes, *rest)
    before = relation_on(backend, was, shape, False)
    kept = before.sources.cpu().clone()
    grown = extended(before, was, *listed(pairs, nodes + more_nodes, *rest))

    sources, targets = pairs.tolist()
    when = [
        int(times[s if timing == "node" else e]) if timing else 0 for e, s in enumerate(sources)
    ]
    order = sorted(range(len(sources)), key=lambda edge: (targets[edge], when[edge], edge))
    degrees = [targets.count(node) for node in range(nodes + more_nodes)]
    assert grown.offsets.diff().tolist() == degrees and grown.max_degree == max(degrees)
    assert grown.sources[:: grown.stride].tolist() == [sources[edge] for edge in order]
    if edge_ids:
        assert grown.edge_ids[:: grown.stride].tolist() == order
    if timing:
        assert grown.times.tolist() == [when[edge] for edge in order]
    if weighted:
        built = relation_on(backend, *listed(pairs, nodes + more_nodes, *rest), False)
        assert built is not grown and torch.equal(grown.weights, built.weights)
    assert torch.equal(before.sources.cpu(), kept)


@pytest.mark.parametrize("widths", WIDTHS, ids=str)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    sizes=st.tuples(st.integers(1, 9), st.integers(0, 2), st.integers(1, 40), st.integers(0, 12)),
    options=st.tuples(st.sampled_from([None, "edge", "node"]), st.booleans(), st.booleans()),
)
def test_any_append_equals_a_csr_built_from_scratch(
    tune, monkeypatch, widths, seed, sizes, options
):
    monkeypatch.setattr(append, "_LONG_RUN", 99 * (seed % 2))
    tune(CHUNK_EDGES=20, **widths)
    check(torch.device("cpu"), seed, *sizes, *options)


@pytest.mark.parametrize("timing", [None, "edge", "node"])
def test_appending_edges_on_a_gpu(cuda, tune, timing):
    tune(CHUNK_EDGES=64)
    check(cuda, 0, 7, 2, 30, 9, timing, timing != "node", timing != "node")


@pytest.mark.parametrize("role", range(3))
def test_a_list_whose_beginning_has_changed_is_no_append(role):
    arrays = torch.randint(9, (3, 40), generator=torch.Generator().manual_seed(0))
    was, shape = listed(arrays[:2, :30], 9, arrays[2], False, None)
    before = relation_on(backend_for(torch.device("cpu")), was, shape, False)
    assert extended(before, was, *listed(arrays[:2], 9, arrays[2], False, None))
    arrays[role, 29] = (arrays[role, 29] + 1) % 9
    assert extended(before, was, *listed(arrays[:2], 9, arrays[2], False, None)) is None


@pytest.mark.parametrize("length", [0, 7, 8, 9, 16])
def test_checksums_continue_from_those_of_a_prefix(monkeypatch, length):
    monkeypatch.setattr(changes, "_BLOCK", 8)
    line = torch.arange(30)
    whole = changes.content_hash(line)
    assert len(set(whole)) == 4
    assert changes.content_hash(line, changes.content_hash(line[:length])) == whole
