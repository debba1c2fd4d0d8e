"""Checks of a batch against its graph, so that no loader is timed on less or different work."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from benchmarks.harness.workload import Workload

_ENOUGH_DRAWS = 2000  # for the mean weight to tell a weighted sample from a uniform one


class WrongBatchError(Exception):
    """A batch is not a correct sample of its graph, or differs from the expected one."""


def check(batch: Any, workload: Workload) -> None:
    """Raise WrongBatchError unless an unpadded CPU batch is a correct sample of the workload."""
    data = workload.data
    hetero = isinstance(data, HeteroData)

    def store_of(graph: Any, kind: Any) -> Any:
        return graph[kind] if hetero else graph

    for kind in data.node_types if hetero else [None]:
        nodes, whole = store_of(batch, kind), store_of(data, kind)
        expect(_distinct(nodes.n_id, _seed_index(nodes)), "a node is listed twice")
        for key in {"x", "y", "a0"} & set(whole.keys()):
            same = key in nodes and torch.equal(nodes[key], whole[key][nodes.n_id])
            expect(same, f"{key} is not the graph's {key}[n_id]")
        if "tf" in whole:
            expect(nodes.get("tf") == whole.tf[nodes.n_id], "tf is not the graph's tf[n_id]")
    _check_seeds(store_of(batch, workload.seed_type), workload)

    kinds = data.edge_types if hetero else [(None, None, None)]
    for kind, degrees in zip(kinds, workload.degrees, strict=True):
        edges, targets = store_of(batch, kind), store_of(batch, kind[2])
        rows, columns = edges.edge_index
        ends = torch.stack([store_of(batch, kind[0]).n_id[rows], targets.n_id[columns]])
        real = torch.equal(ends, store_of(data, kind).edge_index[:, edges.e_id])
        expect(real, "an edge is not the graph's edge e_id")
        expect(_distinct(edges.e_id, columns), "an edge was drawn twice")

        fanouts = torch.tensor([*workload.fanouts, 0])
        allowed = fanouts.repeat_interleave(torch.as_tensor(targets.num_sampled_nodes))
        wanted = degrees[targets.n_id].minimum(allowed)
        drawn = torch.bincount(columns, minlength=len(wanted))
        if "time_attr" in workload.sampling and hetero:
            _check_node_times(batch, workload, kind, drawn, allowed)
        elif "time_attr" in workload.sampling:
            _check_times(batch, workload, drawn, wanted)
        else:
            expect(torch.equal(drawn, wanted), "a node has not min(fanout, degree) neighbors")
        if key := workload.sampling.get("weight_attr"):
            chosen = (degrees[targets.n_id] > 4 * allowed)[columns]
            _check_weights(data[key], edges.e_id[chosen])


def check_star(batch: Any, workload: Workload) -> None:
    """Check an induced batch of an undirected star, in which each leaf has two edges."""
    ends = workload.data.edge_index[:, batch.e_id]
    expect(torch.equal(batch.n_id[batch.edge_index], ends), "an edge is not the graph's edge e_id")
    expect(_distinct(batch.e_id, batch.edge_index[1]), "an edge is listed twice")
    expect(batch.num_edges == 2 * int((batch.n_id > 0).sum()), "an induced edge is missing")
    _check_seeds(batch, workload)


def check_equal(batch: Any, expected: Any, label: str) -> None:
    """Raise WrongBatchError unless two batches are equal bit for bit.

    Both are homogeneous, and `expected` is on the CPU. `label` names the batch in the error.
    """
    found, wanted = batch.to_dict(), expected.to_dict()
    expect(found.keys() == wanted.keys(), f"{label} has {sorted(found)}, not {sorted(wanted)}")
    # Sizes come before tensors, and ids before features, so that the error is near its cause.
    for key in sorted(wanted, key=lambda key: (isinstance(wanted[key], Tensor), key)):
        one, other = found[key], wanted[key]
        if not isinstance(other, Tensor):
            expect(one == other, f"{label}: {key} is {one}, not {other}")
            continue
        forms = [f"{tensor.dtype} of shape {list(tensor.shape)}" for tensor in (one, other)]
        expect(forms[0] == forms[1], f"{label}: {key} is {forms[0]}, not {forms[1]}")
        one, other = one.cpu().flatten(), other.flatten()
        bits, wanted_bits = one.view(torch.uint8), other.view(torch.uint8)
        if not torch.equal(bits, wanted_bits):
            wrong = (bits != wanted_bits).view(len(one), -1).any(1)
            first = int(wrong.byte().argmax())
            raise WrongBatchError(
                f"{label}: {int(wrong.sum()):,} of the {len(one):,} values of {key} differ. "
                f"Number {first:,} is the first: {one[first].item()}, not {other[first].item()}"
            )


def _check_seeds(batch: Any, workload: Workload) -> None:
    expect(len(batch.input_id) == workload.batch_size, "the batch size is wrong")
    places = batch.edge_label_index if workload.links else torch.arange(workload.batch_size)
    found = batch.n_id[places[..., : workload.batch_size]]
    expect(torch.equal(found, workload.seeds[..., batch.input_id]), "the seeds are not first")
    if "neg_sampling" in workload.inputs:
        expect(places.size(-1) > workload.batch_size, "there are no negatives")


def _check_times(batch: Any, workload: Workload, drawn: Tensor, most: Tensor) -> None:
    """Check that no edge is later than its seed, and that each node has the right count."""
    data, size = workload.data, workload.batch_size
    times, limits = data[workload.sampling["time_attr"]], workload.inputs["input_time"]
    limits = limits[batch.input_id]
    seed_index = batch.batch[batch.edge_index[1]]
    expect(bool((times[batch.e_id] <= limits[seed_index]).all()), "an edge is from the future")

    latest = torch.full((data.num_nodes,), -1).index_put_((batch.n_id[:size],), limits)
    targets = data.edge_index[1]
    past = torch.bincount(targets[times <= latest[targets]], minlength=data.num_nodes)
    exact = torch.equal(drawn[:size], past[batch.n_id[:size]].minimum(most[:size]))
    expect(exact and bool((drawn <= most).all()), "a node has the wrong number of past neighbors")


def _check_node_times(
    batch: Any, workload: Workload, kind: tuple[str, str, str], drawn: Tensor, allowed: Tensor
) -> None:
    """Check the times and counts of one edge type, whose source nodes may have times."""
    data, key, targets = workload.data, workload.sampling["time_attr"], batch[kind[2]]
    limits = workload.inputs["input_time"][batch[workload.seed_type].input_id]
    times = data[kind[0]].get(key, torch.zeros(data[kind[0]].num_nodes, dtype=torch.int64))
    sources = batch[kind[0]]
    expect(bool((times[sources.n_id] <= limits[sources.batch]).all()), "a node is from the future")

    ends, span = data[kind].edge_index, int(max(times.max(), limits.max())) + 1
    ranked, rows = (ends[1] * span + times[ends[0]]).sort().values, targets.n_id * span
    last = torch.searchsorted(ranked, rows + limits[targets.batch], right=True)
    past = last - torch.searchsorted(ranked, rows)
    expect(torch.equal(drawn, past.minimum(allowed)), "a node has the wrong number of neighbors")


def _check_weights(weights: Tensor, drawn: Tensor) -> None:
    if len(drawn) >= _ENOUGH_DRAWS:
        some = weights[: 2**20]
        uniform, weighted = some.mean(), some.square().mean() / some.mean()
        expect(bool(weights[drawn].mean() > (uniform + weighted) / 2), "the weights are ignored")


def _seed_index(nodes: Any) -> Tensor:
    """Return the index of each node's seed, which is 0 throughout unless batches are disjoint."""
    return nodes["batch"] if "batch" in nodes else torch.zeros_like(nodes.n_id)


def _distinct(ids: Tensor, groups: Tensor) -> bool:
    """Return whether no id appears twice within one group."""
    num_groups = int(groups.max()) + 1 if len(groups) else 0
    return len((ids * num_groups + groups).unique()) == len(ids)


def expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise WrongBatchError(otherwise)
