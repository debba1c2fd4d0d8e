"""The sampling rules in plain Python, sharing nothing with the product.

It takes the batch's word for which edges each node drew, checks that those draws were allowed,
and works out everything else for itself.
"""

import torch
from torch_geometric.data import HeteroData

from support.compare import fields


def check_batch(batch, data, fanouts, seed_times=None, excluded=(), **options):
    """`seed_times` is by input, and the options are the loader's.

    `excluded` holds (edge type, source, target), or is a function from an input to those.
    """
    hetero = isinstance(data, HeteroData)
    node_types, edge_types = (data.node_types, data.edge_types) if hetero else ([None], [None])
    ends = {kind: (kind[0], kind[2]) if hetero else (None, None) for kind in edge_types}
    given, got = fields(data), fields(batch)
    disjoint = options.get("disjoint") or options.get("time_attr")
    hops = len(next(iter(fanouts.values())) if isinstance(fanouts, dict) else fanouts)
    if not isinstance(fanouts, dict):
        fanouts = dict.fromkeys(edge_types, fanouts)

    nodes, local, sizes = {}, {kind: {} for kind in node_types}, {}
    for kind in node_types:  # a node is (id, root, input)
        ids = got[kind, "n_id"][: got[kind, "num_sampled_nodes"][0]].tolist()
        inputs = got[kind, "batch"].tolist() if disjoint else [0] * len(ids)
        nodes[kind] = [(n, (kind, i) if disjoint else None, inputs[i]) for i, n in enumerate(ids)]
        for place, node in enumerate(nodes[kind]):
            local[kind].setdefault(node[:2], place)
        sizes[kind] = [len(ids)]

    edges, counts = {kind: [] for kind in edge_types}, {kind: [] for kind in edge_types}
    for hop in range(hops):
        frontiers = {k: range(len(nodes[k]) - sizes[k][-1], len(nodes[k])) for k in node_types}
        for kind, (source_type, target_type) in ends.items():
            sources, targets = given[kind, "edge_index"].tolist()
            drawn = list(
                zip(got[kind, "edge_index"][1].tolist(), got[kind, "e_id"].tolist(), strict=True)
            )
            before = len(edges[kind])
            for row in frontiers[target_type]:
                target, root, number = nodes[target_type][row]
                picks = [edge for place, edge in drawn if place == row]
                now = seed_times[number] if options.get("time_attr") else None
                row_edges = [edge for edge, end in enumerate(targets) if end == target]
                eligible = _in_time(row_edges, sources, now, given, kind, source_type, options)
                links = excluded(number) if callable(excluded) else excluded
                banned = {edge for edge in row_edges if (kind, sources[edge], target) in links}
                weights = given.get((kind, options.get("weight_attr")))
                _check_draw(picks, eligible, banned, weights, fanouts[kind][hop], options)
                for edge in picks:
                    if (sources[edge], root) not in local[source_type]:
                        local[source_type][sources[edge], root] = len(nodes[source_type])
                        nodes[source_type].append((sources[edge], root, number))
                    edges[kind].append([local[source_type][sources[edge], root], row, edge])
            counts[kind].append(len(edges[kind]) - before)
        for kind in node_types:
            sizes[kind].append(len(nodes[kind]) - sum(sizes[kind]))

    for kind in node_types:
        assert got[kind, "n_id"].tolist() == [node[0] for node in nodes[kind]]
        assert got[kind, "num_sampled_nodes"] == sizes[kind]
        if disjoint:
            assert got[kind, "batch"].tolist() == [node[2] for node in nodes[kind]]
        _check_rows(got, given, kind, "n_id", ("x", "y", "time"))
    for kind in edge_types:
        found = torch.cat([got[kind, "edge_index"], got[kind, "e_id"][None]]).T.tolist()
        assert found == edges[kind]
        assert got[kind, "num_sampled_edges"] == counts[kind]
        _check_rows(got, given, kind, "e_id", ("w", "stamp", "edge_attr"))


def _check_rows(got, given, kind, index, keys):
    for key in keys:
        if (kind, key) in given:
            assert torch.equal(got[kind, key], given[kind, key][got[kind, index]]), key


def _in_time(edges, sources, now, given, kind, source_type, options):
    """The edges that a seed at `now` may see, and whether they are now ordered by time."""
    name = options.get("time_attr")
    if name in ("stamp", "edge_time") and (kind, name) in given:
        times = {edge: given[kind, name][edge].item() for edge in edges}
    elif name in ("time", "node_time") and (source_type, name) in given:
        times = {edge: given[source_type, name][sources[edge]].item() for edge in edges}
    else:
        return edges, False
    window = options.get("time_window")
    seen = [e for e in edges if times[e] <= now and (window is None or now - times[e] <= window)]
    seen = [e for e in seen if times[e] < now or not options.get("strict_time")]
    return sorted(seen, key=times.get), True


def _check_draw(picks, eligible, banned, weights, fanout, options):
    eligible, timed = eligible
    if fanout >= 0 and timed and options.get("temporal_strategy") == "last":
        eligible = eligible[max(len(eligible) - fanout, 0) :]
    if fanout >= 0 and weights is not None:
        eligible = [edge for edge in eligible if weights[edge] > 0]
    allowed = [edge for edge in eligible if edge not in banned]
    if fanout < 0 or (len(eligible) <= fanout and not options.get("replace")):
        assert picks == allowed
        return
    assert set(picks) <= set(allowed)
    if options.get("replace"):
        assert len(picks) == (fanout if eligible else 0) or (
            allowed != eligible and len(picks) < fanout
        )
    else:
        assert fanout - (len(eligible) - len(allowed)) <= len(set(picks)) == len(picks) <= fanout
