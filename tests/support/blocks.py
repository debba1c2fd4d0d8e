"""Blocks by their definition, in plain Python."""

from collections import defaultdict


def hops_of(batch):
    """Return a batch's blocks as a list, from the first hop to the last."""
    adjs = batch[2]
    return adjs[::-1] if isinstance(adjs, list) else [adjs]


def listed(batch):
    """Return a batch as plain lists, with its blocks from the first hop to the last."""
    hops = [
        (edge_index.t().tolist(), None if e_id is None else e_id.tolist(), size)
        for edge_index, e_id, size in hops_of(batch)
    ]
    return batch[0], batch[1].tolist(), hops


def epoch_of(loader):
    return [*map(listed, loader)]


def whole_blocks(edge_index, seeds, hops):
    """Return what `listed` gives for a batch that takes all neighbors."""
    into, nodes, blocks = defaultdict(list), list(seeds), []
    for number, (source, target) in enumerate(edge_index.t().tolist()):
        into[target].append((source, number))
    for _ in range(hops):
        local, targets, edges = {node: at for at, node in enumerate(nodes)}, len(nodes), []
        for target in range(targets):
            for source, number in sorted(into[nodes[target]]):
                if source not in local:
                    local[source] = len(nodes)
                    nodes.append(source)
                edges.append((target, local[source], number))
        edges.sort()
        pairs = [[source, target] for target, source, _ in edges]
        blocks.append((pairs, [number for *_, number in edges], (len(nodes), targets)))
    return len(seeds), nodes, blocks


def assert_valid(batch, edge_index, seeds, sizes):
    """Check all that holds for any draw."""
    (batch_size, nodes, blocks), graph = listed(batch), edge_index.t().tolist()
    assert nodes[:batch_size] == seeds and len(set(nodes)) == len(nodes) - len(seeds) + len(
        {*seeds}
    )
    known, last = batch_size, {node: at for at, node in enumerate(nodes)}
    for (pairs, e_id, size), fanout in zip(blocks, sizes, strict=True):
        assert size[1] == known and pairs == sorted(pairs, key=lambda pair: pair[::-1])
        assert [[nodes[s], nodes[t]] for s, t in pairs] == [graph[edge] for edge in e_id]
        assert all(last[nodes[source]] == source and target < known for source, target in pairs)
        for target in range(known):
            own = [edge for edge, pair in zip(e_id, pairs, strict=True) if pair[1] == target]
            degree = sum(pair[1] == nodes[target] for pair in graph)
            assert len({*own}) == len(own) == (degree if fanout < 0 else min(degree, fanout))
        assert {source for source, _ in pairs if source >= known} == {*range(known, size[0])}
        known = size[0]
    assert known == len(nodes)
