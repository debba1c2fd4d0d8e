"""What a case's batches must hold, in plain Python. Batches here are dicts, as from `fields`."""

import functools
import math

import torch
from torch_geometric.sampler import HeteroSamplerOutput

from support.combinations.graphs import EDGE_KEYS, NODE_KEYS, ends, storages


def pairs(edge_index):
    return list(zip(*edge_index.tolist(), strict=True))


def positions_by_type(case, batch):
    found, first = {}, 0
    for kind, count in (case.counts or {case.kind: case.count}).items():
        found[kind], first = (batch[kind, "input_id"] + first).tolist(), first + count
    return found


def positions(case, batch):
    return [place for places in positions_by_type(case, batch).values() for place in places]


def _by_type(case, places):
    """In the order that a batch lists them in."""
    types = [number for number, count in enumerate(case.counts.values()) for _ in range(count)]
    return sorted(places, key=types.__getitem__) if types else places


def banned_edges(case, places):
    """A function from an input's number to the edges it may not see. With time, only its own."""

    def banned(number):
        own = places if case.times is None else [places[number]]
        links = pairs(case.inputs[:, own]) if case.banned else []
        return {(kind, *link[:: -1 if back else 1]) for kind, back in case.banned for link in links}

    return functools.cache(banned)


def is_strict(case):
    """Whether seeds see only what is earlier: if asked, or if all positive links are edges."""
    if "strict_time" in case.plain or not case.links or case.times is None:
        return case.plain.get("strict_time", False)
    nodes, edges = storages(case.data)
    key, known = case.plain["time_attr"], set()
    for kind, storage in edges.items():
        owner = nodes[ends(kind)[0]] if key == "node_time" else storage
        for edge, link in enumerate(pairs(storage.edge_index) if key in owner else ()):
            time = owner[key][link[0] if key == "node_time" else edge].item()
            known.add((frozenset(zip(ends(kind), link, strict=True)), time))
    links = [*zip(pairs(case.inputs), case.times.tolist(), strict=True)]
    labels = case.plain.get("edge_label", torch.zeros(0))
    if "neg_sampling" not in case.plain and labels.dim() == 1 and labels.any():
        links = [link for link, label in zip(links, labels, strict=True) if label > 0]
    return all(
        (frozenset(zip(ends(case.kind), link, strict=True)), time) in known for link, time in links
    )


def check_order(case, batches):
    """Each input of one epoch comes once, in batches of the right sizes."""
    order, found = case.order, [positions(case, batch) for batch in batches]
    if "batch_sampler" in order:
        assert found == [_by_type(case, places) for places in order["batch_sampler"]]
        return
    (rank, ranks), size = order.get("shard", (0, 1)), order["batch_size"]
    listed = list(order.get("sampler", range(case.count)))
    total = math.ceil(len(listed) / ranks)
    total -= total % size * order.get("drop_last", False)
    assert [*map(len, found)] == [min(size, total - first) for first in range(0, total, size)]
    own, expected = [], listed[rank::ranks][:total]
    cuts = [_by_type(case, expected[first : first + size]) for first in range(0, total, size)]
    expected = [place for places in cuts for place in places]
    for batch in batches:
        for kind, places in positions_by_type(case, batch).items():
            own += places[: batch.get((kind, "num_own_inputs"))]
    assert len(set(own)) == len(own) == len(expected)
    assert own == expected or "shuffle" in order


def _check_seeds_by_type(case, batch):
    by_type, first = positions_by_type(case, batch), 0
    for kind in storages(case.data)[0]:
        assert batch[kind, "num_sampled_nodes"][0] == len(by_type.get(kind, ()))
    for kind, places in by_type.items():
        size = len(places)
        assert batch[kind, "batch_size"] == size
        assert batch[kind, "n_id"][:size].tolist() == case.inputs[places].tolist()
        assert ((kind, "seed_time") in batch) == ("input_time" in case.plain)
        if "input_time" in case.plain:
            assert batch[kind, "seed_time"].tolist() == case.times[places].tolist()
        if case.disjoint:
            assert batch[kind, "batch"][:size].tolist() == [*range(first, first + size)]
        first += size


def check_seeds(case, batch):
    """A plain batch starts from its inputs and their negatives, and has their labels."""
    if case.counts:
        return _check_seeds_by_type(case, batch)
    places = positions(case, batch)
    size, negatives = len(places), case.plain.get("neg_sampling")
    extra = math.ceil(size * negatives.amount) if negatives else 0
    if not case.links:
        sides = [(case.kind, torch.arange(size), case.inputs)]
        assert batch[case.kind, "batch_size"] == size
        times = batch.get((case.kind, "seed_time"))
        assert (times is not None) == ("input_time" in case.plain)
    elif negatives and negatives.is_triplet():
        source, target = ends(case.kind)
        drawn = batch[target, "dst_neg_index"].view(size, -1).T.flatten()
        local = batch[source, "src_index"], torch.cat([batch[target, "dst_pos_index"], drawn])
        sides = list(zip(ends(case.kind), local, case.inputs, strict=True))
        times = batch.get((source, "seed_time"))
    else:
        local = batch[case.kind, "edge_label_index"]
        sides = list(zip(ends(case.kind), local, case.inputs, strict=True))
        times = batch.get((case.kind, "edge_label_time"))
        labels = case.plain.get("edge_label", torch.ones(case.count) if negatives else None)
        if labels is not None:
            labels = (labels + 1 if negatives and labels.min() == 0 else labels)[places]
            expected = torch.cat([labels, labels.new_zeros(extra, *labels.shape[1:])])
            assert batch[case.kind, "edge_label"].tolist() == expected.tolist()
    assert len(sides[-1][1]) == size + extra
    if times is not None or (case.links and case.times is not None):
        assert times.tolist() == case.times[places][torch.arange(len(times)) % size].tolist()

    nodes = storages(case.data)[0]
    listed = {node_type: [] for node_type in nodes}
    for (node_type, local, given), side in zip(sides, ("src", "dst"), strict=False):
        ids, owners = batch[node_type, "n_id"][local], torch.arange(len(local)) % size
        listed[node_type] += ids.tolist()
        assert ids[:size].tolist() == given[places].tolist()
        if case.disjoint:
            assert batch[node_type, "batch"][local].tolist() == owners.tolist()
        if (weights := getattr(negatives, f"{side}_weight", None)) is not None:
            assert weights[ids[size:]].all()
        if case.plain.get("time_attr") == "node_time" and "node_time" in nodes[node_type]:
            born = nodes[node_type].node_time  # the oldest node stands in if none is old enough
            assert (born[ids] <= case.times[places][owners].clamp(min=born.min()))[size:].all()
    if case.plain.get("true_negatives"):
        edges = storages(case.data)[1]
        known = pairs(edges[case.kind].edge_index) if case.kind in edges else []
        sources, targets = (batch[kind, "n_id"][local].tolist() for kind, local, _ in sides)
        sources = sources * len(targets) if negatives.is_triplet() else sources
        drawn = list(zip(sources, targets, strict=False))[size:]
        assert not set(drawn) & {*known, *pairs(case.inputs)}
    for node_type, ids in listed.items():
        seeds = batch[node_type, "n_id"][: batch[node_type, "num_sampled_nodes"][0]].tolist()
        assert seeds == (sorted(set(ids)) if case.links and not case.disjoint else ids)


def check_rows(case, batch):
    """Each attribute has the rows that the batch's ids name."""
    nodes, edges = storages(case.data)
    for owners, keys, index in ((nodes, NODE_KEYS, "n_id"), (edges, EDGE_KEYS, "e_id")):
        for owner, storage in owners.items():
            for key in (key for key in keys if key in storage and (owner, index) in batch):
                expected, found = storage[key][batch[owner, index]], batch[owner, key]
                assert found.dtype == expected.dtype and torch.equal(found, expected), (owner, key)


def allowed_edges(case, places):
    """A function that lists the edges of a type that one input may see, with their ids."""
    nodes, edges = storages(case.data)
    banned, key = banned_edges(case, places), case.plain.get("time_attr")
    window, strict = case.plain.get("time_window", math.inf), is_strict(case)

    def allowed(kind, number):
        listed, storage = pairs(edges[kind].edge_index), nodes[ends(kind)[0]]
        links = banned(number)
        found = [(s, t, edge) for edge, (s, t) in enumerate(listed) if (kind, s, t) not in links]
        if key == "node_time" and key in storage:
            times = storage[key][edges[kind].edge_index[0]].tolist()
        elif key == "edge_time" and key in edges[kind]:
            times = edges[kind][key].tolist()
        else:
            return found
        now = case.times[places[number]].item()
        found = [edge for edge in found if 0 <= now - times[edge[2]] <= window]
        found = [edge for edge in found if times[edge[2]] < now or not strict]
        return sorted(found, key=lambda edge: times[edge[2]])

    return functools.cache(allowed)


def _nodes(batch, node_type):
    ids = batch[node_type, "n_id"]
    return pairs(torch.stack([ids, batch.get((node_type, "batch"), ids * 0)]))


def check_no_leak(case, batch, places):
    """No edge is excluded, from the future or between two inputs' subgraphs, whatever made it."""
    allowed, banned = allowed_edges(case, places), banned_edges(case, places)

    @functools.cache
    def legal(kind, number):
        found = {edge[:2] for edge in allowed(kind, number)}
        for other in case.fanouts if case.subgraph_type == "bidirectional" else ():
            if ends(other) == ends(kind)[::-1]:
                found |= {edge[1::-1] for edge in allowed(other, number)}
        return found

    for kind in case.fanouts:
        sources, targets = (_nodes(batch, end) for end in ends(kind))
        for row, column in pairs(batch[kind, "edge_index"]):
            (source, number), (target, same) = sources[row], targets[column]
            assert number == same, f"an edge of {kind} joins two inputs' subgraphs"
            assert (kind, source, target) not in banned(number), (
                "an excluded link is a message edge"
            )
            assert (source, target) in legal(kind, number), f"{kind} has an edge it may not have"


def with_subgraph_type(case, plain):
    """The batch that has the nodes of a directional one, and the edges of the case's type."""
    if case.subgraph_type == "directional":
        return dict(plain)
    batch = {name: value for name, value in plain.items() if not name[1].startswith("num_sampled")}
    edges = (_induced if case.subgraph_type == "induced" else _mirrored)(case, plain)
    for kind, (edge_index, ids) in edges.items():
        storage = storages(case.data)[1][kind]
        for key in ("e_id", *EDGE_KEYS):
            if batch.pop((kind, key), None) is not None and ids is not None:
                batch[kind, key] = ids if key == "e_id" else storage[key][ids]
        batch[kind, "edge_index"] = edge_index
    return batch


def _subgraphs(case, batch):
    """By node type, each node with the seed that it descends from, and that seed's input."""
    roots = {}
    for node_type in storages(case.data)[0]:
        count = batch[node_type, "num_sampled_nodes"][0]
        roots[node_type] = {row: (node_type, row) for row in range(count)}
    for hop in range(case.hops):
        for kind in case.fanouts:
            first, last = (sum(batch[kind, "num_sampled_edges"][:end]) for end in (hop, hop + 1))
            source, target = ends(kind)
            for row, column in pairs(batch[kind, "edge_index"][:, first:last]):
                roots[source].setdefault(row, roots[target][column])
    return {
        node_type: [
            (node, own[row] if case.disjoint else None, number)
            for row, (node, number) in enumerate(_nodes(batch, node_type))
        ]
        for node_type, own in roots.items()
    }


def _induced(case, batch):
    allowed, nodes, found = allowed_edges(case, positions(case, batch)), _subgraphs(case, batch), {}
    for kind in case.fanouts:
        sources, targets = (nodes[end] for end in ends(kind))
        local = {node[:2]: row for row, node in reversed(list(enumerate(sources)))}
        edges = [
            (local[source, root], column, edge)
            for column, (node, root, number) in enumerate(targets)
            for source, target, edge in allowed(kind, number)
            if target == node and (source, root) in local
        ]
        edges = torch.tensor(edges, dtype=torch.int64).view(-1, 3).T
        found[kind] = edges[:2], edges[2]
    return found


def _mirrored(case, batch):
    """PyG's own code pairs up the types, and needs no pyg-lib for that."""
    if case.hetero:
        rows, columns = ({k: batch[k, "edge_index"][side] for k in case.fanouts} for side in (0, 1))
        ids = {kind: batch[kind, "e_id"] for kind in case.fanouts}
        out = HeteroSamplerOutput({}, rows, columns, ids).to_bidirectional()
        return {k: (torch.stack([out.row[k], out.col[k]]), out.edge[k]) for k in case.fanouts}
    edge_index, first = batch[None, "edge_index"], {}
    both = pairs(edge_index) + pairs(edge_index.flip(0))
    for (source, target), edge in zip(both, batch[None, "e_id"].tolist() * 2, strict=True):
        first.setdefault((target, source), edge)
    edges = [(source, target, first[target, source]) for target, source in sorted(first)]
    edges = torch.tensor(edges, dtype=torch.int64).view(-1, 3).T
    return {None: (edges[:2], edges[2])}


def without_padding(padded):
    """Also checks that padding is zero, and that its edges keep to its nodes."""
    batch = {name: value for name, value in padded.items() if not name[1].startswith("pad_")}
    inputs = next(mask for (_, key), mask in padded.items() if key == "pad_input_mask")
    for (owner, key), value in list(batch.items()):
        if key.startswith("num_sampled"):
            levels = padded[owner, f"pad_{key[12:-1]}_mask"].split(value) if value else ()
            batch[owner, key] = [int(level.sum()) for level in levels]
        elif key == "edge_index":
            real, rows = padded[owner, "pad_edge_mask"], []
            for end, ids in zip(ends(owner), value, strict=True):
                nodes = padded[end, "pad_node_mask"]
                assert torch.equal(nodes[ids], real), "an edge joins a real node and padding"
                rows.append((nodes.cumsum(0) - 1)[ids[real]])
            batch[owner, key] = torch.stack(rows)
        elif torch.is_tensor(value):
            noun = "node" if key in (*NODE_KEYS, "n_id", "batch") else None
            noun = "edge" if key in (*EDGE_KEYS, "e_id") else noun
            noun = "label" if key.startswith("edge_label") else noun
            real = (
                padded[owner, f"pad_{noun}_mask"]
                if noun
                else padded.get((owner, "pad_input_mask"), inputs)
            )
            rows = value.T if key == "edge_label_index" else value
            assert not rows[~real].any(), f"the padding of {key} is not zero"
            batch[owner, key] = rows[real].T if key == "edge_label_index" else rows[real]
    return batch
