"""SplitFeatures, in real processes. Each `on_*` function runs on every rank."""

import contextlib
import copy
import os
import pickle
import re
import signal
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch_geometric.data import HeteroData

from gpusample import GPUNeighborLoader, SplitFeatures
from gpusample.storage.stores import DenseStore
from support.ranks import contents, graph, launcher
from support.split_graphs import (
    NODES,
    SHORT,
    assert_same_batches,
    error_of,
    own,
    sharded,
    split,
    watching,
)

launch = pytest.fixture(launcher, scope="module")


def on_options(rank, world):
    whole = graph()
    for cache_rows in (0, None, 5 * rank, 10**9):
        assert_same_batches(split(whole, rank, world, cache_rows=cache_rows), whole)
    data = split(whole, rank, world)
    assert (data.x.shape, data.x.dtype) == (whole.x.shape, whole.x.dtype)
    for options in (
        {"kind": "link"},
        {"disjoint": True},
        {"pad": True},
        {"prefetch": 0},
        {"prefetch": 2 * rank},
        {"defer": ["x", "y"]},
        {"count": 1},
        {"shard": False},
        {"transform_sampler_output": lambda out: out},
    ):
        assert_same_batches(data, whole, **options)
    with torch.inference_mode():
        assert_same_batches(split(whole, rank, world), whole)
    for batch in (sharded(data)([rank, 9]), next(iter(copy.deepcopy(sharded(data))))):
        assert torch.equal(batch.x, whole.x[batch.n_id])


@pytest.mark.parametrize("world", [1, 2, 4])
def test_split_features_give_the_same_batches_as_unsplit_ones(launch, world):
    assert launch(on_options, world) == [None] * world


def on_values(rank, world, folder):
    whole, generator = graph(), torch.Generator().manual_seed(0)
    bits = torch.randint(256, (NODES, 48), dtype=torch.uint8, generator=generator)  # NaNs too
    dtypes = (torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.complex64)
    whole.update({f"as_{number}": bits.view(dtype) for number, dtype in enumerate(dtypes)})
    whole.flag, whole.cube, whole.hollow = bits[:, 0] > 99, bits.view(-1, 2, 3, 8), bits[:, :0]
    whole.by_column = whole.x.T.contiguous().T
    np.save(folder / f"{rank}.npy", whole.x.numpy())
    whole.mapped = np.load(folder / f"{rank}.npy", mmap_mode="r")
    whole.edge_index = whole.edge_index.int()
    data = copy.copy(whole)
    for key in sorted(set(whole.keys()) - {"edge_index"}):
        data[key] = SplitFeatures(own(whole[key], rank, world), cache_rows=20)
    assert_same_batches(data, whole)


def test_split_features_take_any_dtype_shape_and_memory(launch, tmp_path):
    assert launch(on_values, 4, tmp_path) == [None] * 4


def on_hetero(rank, world):
    plain, whole = graph(), HeteroData()
    whole["a"].x, whole["b"].x, whole["unreached"].x = plain.x, plain.x.double() * 2, plain.y
    whole["a", "to", "b"].edge_index = plain.edge_index
    whole["b", "to", "a"].edge_index = plain.edge_index[:, ::2]
    data = copy.copy(whole)
    for kind in whole.node_types:
        data[kind].x = SplitFeatures(own(whole[kind].x, rank, world))
    ours, theirs = (
        GPUNeighborLoader(d, [2, 2], "b", batch_size=16, shard=True, seed=0, device="cpu")
        for d in (data, whole)
    )
    return [*map(contents, ours)], [*map(contents, theirs)]


def test_split_features_work_on_heterogeneous_graphs(launch):
    for ours, theirs in launch(on_hetero, 2):
        assert len(ours) == 4
        assert ours == theirs


def on_subgroups(rank, world):
    group, _ = dist.new_subgroups(2)
    whole = graph()
    whole.x += rank // 2  # so that a row from the other pair would show
    assert_same_batches(split(whole, rank % 2, 2, group=group), whole)
    assert_same_batches(split(graph(), rank, world), graph())


def test_each_subgroup_holds_a_whole_copy(launch):
    assert launch(on_subgroups, 4) == [None] * 4


def on_traffic(rank, world):
    whole = graph()
    mine = set(own(range(NODES), rank, world))
    degrees = whole.edge_index[0].bincount(minlength=NODES).tolist()
    hot = {node for node in range(NODES) if degrees[node] >= 7} - mine
    loader = sharded(split(whole, rank, world, cache_rows=len(hot)), disjoint=True)
    with watching() as traffic:
        batches = [batch.n_id.tolist() for _ in range(2) for batch in loader]
    assert any(len(set(ids)) < len(ids) for ids in batches)
    cached, hits, remote = set(), 0, 0
    for ids, requested in zip(map(set, batches), traffic.requests, strict=True):
        assert requested == sorted(ids - cached)
        hits, remote = hits + len(ids & cached), remote + len(ids - mine)
        cached |= ids & hot
    assert hits
    assert f"{len(hot) / NODES:.0%} of rows, hit rate {hits / remote:.1%}" in loader.describe()
    assert "split over 2 ranks by gloo" in loader.describe()


def test_rows_are_requested_once_a_batch_and_hot_ones_once_in_all(launch):
    assert launch(on_traffic, 2) == [None] * 2


def on_building_alone(rank, world):
    data = split(graph(), rank, world, timeout=SHORT)
    if rank == 0:
        with watching() as traffic:
            loader = sharded(data, pad=True)
            iter(loader), loader.describe(), loader.load_state_dict(loader.state_dict())
        assert not traffic.messages
    dist.barrier()
    assert_same_batches(data, graph())


def test_one_rank_can_build_a_loader_alone(launch):
    assert launch(on_building_alone, 2) == [None] * 2


def on_killed(rank, world):
    batches = iter(sharded(split(graph(), rank, world)))
    next(batches)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return error_of(batches.__next__), error_of(batches.__next__)


@pytest.mark.parametrize("world", [2, 4])
def test_a_killed_rank_gives_the_others_an_error(launch, world):
    results = launch(on_killed, world, timeout=20)
    assert results.pop(1) == -signal.SIGKILL
    for first, again in results:
        assert re.search("for batch 1 of epoch 0(, ahead)?: another rank has died", first)
        assert "out of step since an earlier read failed" in again


def on_leaving(rank, world, inherited):
    options = {"group": dist.new_group(timeout=SHORT)} if inherited else {"timeout": SHORT}
    batches = iter(sharded(split(graph(), rank, world, **options)))
    next(batches)
    error = error_of(batches.__next__) if rank else None
    total = torch.ones(1)
    dist.all_reduce(total)  # where rank 0 waits meanwhile, as it would in DDP
    assert total == world
    assert_same_batches(split(graph(), rank, world, **options), graph())
    return error


@pytest.mark.parametrize(("world", "inherited"), [(2, True), (4, False)])
def test_a_rank_that_leaves_the_epoch_gives_the_others_an_error(launch, world, inherited):
    for error in launch(on_leaving, world, inherited)[1:]:
        assert "has left the epoch, or is over 3 s behind" in error


def on_disagreeing(rank, world):
    whole = graph()
    first, second = split(whole, rank, world), split(whole, rank, world)
    loader = sharded(first)
    batches = iter(loader)
    next(batches)
    errors = [error_of((iter(loader) if rank else batches).__next__)]
    errors.append(error_of(lambda: list(sharded(second if rank else first))))
    assert_same_batches(first, whole)
    if rank:
        whole.x[-1] += 1
    return [*errors, error_of(lambda: list(sharded(first)))]


def test_ranks_at_different_places_all_raise(launch):
    (batch, attribute, edit), others = launch(on_disagreeing, 2)
    assert re.search("rank 0 .* batch 1 of epoch 0, but rank 1 .* batch 0 of epoch 1", batch)
    assert re.search("rank 1 .* batch 0 of epoch 1, but rank 0 .* batch 1 of epoch 0", others[0])
    assert re.search("rank 0 reads SplitFeatures number 0 .* rank 1 .* number 1", attribute)
    assert re.search("rank 1 reads SplitFeatures number 1 .* rank 0 .* number 0", others[1])
    assert "rank 1 has edited its slice" in edit
    assert edit == others[2]


def on_bad_request(rank, world, message, value):
    loader = sharded(split(graph(), rank, world, cache_rows=0))
    real, calls = dist.all_to_all_single, []

    def garble(into, out, due, sent, *rest):
        if rank == 1 and len(calls) == message:  # the last number of what goes to rank 0
            out = out.clone()
            out.view(torch.int64)[sent[0] // 8 - 1] = value
        calls.append(None)
        return real(into, out, due, sent, *rest)

    with mock.patch.object(dist, "all_to_all_single", garble):
        return error_of(lambda: list(loader))


@pytest.mark.parametrize(
    ("message", "value", "words"),
    [
        (0, 31, "rank 1 asks for 31 distinct rows"),
        (1, 30, "a rank asks for row 30"),
        (1, -1, "a rank asks for row -1"),
        (3, 31, "rank 1 asks for 31 distinct rows"),  # in the fetch ahead
        (4, 30, "a rank asks for row 30"),
    ],
)
def test_requests_are_checked_before_the_gather(launch, message, value, words):
    owner, asker = launch(on_bad_request, 2, message, value, timeout=20)
    assert f"{words}, but rank 0 holds the rows [0, 30)" in owner
    assert "could not read" in asker


def on_failing_gather(rank, world):
    batches = iter(sharded(split(graph(), rank, world), prefetch=0))
    next(batches)
    failing = mock.patch.object(DenseStore, "read", side_effect=RuntimeError("full"))
    with failing if rank else contextlib.nullcontext():
        first = error_of(batches.__next__)
    return first, error_of(batches.__next__)


def test_a_read_that_is_cut_short_is_not_tried_again(launch):
    (waiting, _), (first, again) = launch(on_failing_gather, 2, timeout=20)
    assert "could not read" in waiting
    assert first == "RuntimeError: full"
    assert "an earlier read failed (RuntimeError: full)" in again


ROWS = torch.zeros(3, 2)
BAD_ARGUMENTS = {
    "TypeError: .* rank 1: rows must be a dense tensor .* this list": {"rows": [1.0]},
    "TypeError: .* rank 1: rows must be a dense tensor": {"rows": ROWS.to_sparse()},
    "ValueError: .* rank 1: rows requires a gradient": {"rows": ROWS.clone().requires_grad_()},
    "ValueError: .* rank 1: .* it is a scalar": {"rows": torch.tensor(1.0)},
    "ValueError: .*float32 .* on rank 0, but torch.float16 .* on rank 1": {"rows": ROWS.half()},
    r"ValueError: .* shape \[2\] .* rank 0, but .* shape \[\] .* rank 1": {"rows": torch.zeros(0)},
    "TypeError: .* rank 1: cache_rows must be .* not 0.1": {"cache_rows": 0.1},
    "ValueError: .* rank 1: cache_rows must be 0 or more, not -1": {"cache_rows": -1},
    "TypeError: .* rank 1: timeout must be a datetime.timedelta": {"timeout": 5},
    "ValueError: .* rank 1: timeout must be positive": {"timeout": timedelta(0)},
    "ValueError: .* timeout 0:00:03 on rank 1": {"timeout": SHORT},
}


def on_bad_arguments(rank, world):
    for pattern, arguments in BAD_ARGUMENTS.items():
        given = {"rows": ROWS} | (arguments if rank else {})
        assert re.match(pattern, error := error_of(lambda g=given: SplitFeatures(**g))), error
    assert "group must be a process group" in error_of(lambda: SplitFeatures(ROWS, group=[0, 1]))
    data = graph()
    data.x = SplitFeatures(ROWS)
    data.num_nodes = NODES
    assert "data.x has 6 rows, and not one per node" in error_of(lambda: sharded(data))
    assert "cannot be pickled" in error_of(lambda: pickle.dumps(data))


def test_bad_arguments_on_one_rank_raise_on_all(launch):
    assert launch(on_bad_arguments, 2) == [None] * 2


def test_split_features_need_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        SplitFeatures(ROWS)
