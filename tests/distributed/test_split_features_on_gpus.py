"""Split features with GPU loaders: on virtual GPUs, and over NCCL if there are two real ones."""

import contextlib
import copy
import gc
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gpusample import SplitFeatures
from gpusample.distributed.exchange import nccl_keeps_order
from gpusample.distributed.fetch import Fetch
from gpusample.loader.base import engine_of
from support.nccl import gloo_for_nccl
from support.ranks import contents, graph, launcher
from support.split_graphs import assert_same_batches, assert_whole, own, sharded, split, watching
from virtual_gpu import VirtualGPU, machine

launch = pytest.fixture(launcher, scope="module")


def on_gpus(rank, world, backend):
    whole = graph()
    for home, cache_rows in (("cuda", 20), ("cpu", 20), ("cuda", 0)):
        data = copy.copy(whole)
        rows = whole.x[: 0 if rank else None] if cache_rows == 0 else own(whole.x, rank, world)
        data.x = SplitFeatures(rows.clone().to(home), cache_rows=cache_rows)
        data.y = SplitFeatures(whole.y[: 0 if rank else None].clone())
        torch.cuda.synchronize()
        loader = assert_same_batches(data, whole, 1, "cuda", count=12)
        assert f"split over 2 ranks by {backend}" in loader.describe()
        batches, streams = iter(loader), [torch.cuda.Stream() for _ in range(len(loader))]
        for stream in streams:
            with torch.cuda.stream(stream):
                batch = next(batches)
                assert_whole(batch, whole)
        next(iter(loader))  # which leaves a fetch under way
    assert_same_batches(data, whole, 1, "cpu")
    assert_same_batches(data, whole, 1, "cuda", count=12, prefetch=None if rank else 0, pad=True)
    if backend == "gloo":
        assert_same_batches(data, whole, 1, "cuda" if rank else "cpu", count=20)
    if backend == "NCCL":
        with pytest.raises(RuntimeError, match="only one has its loader on a GPU"):
            list(sharded(data, device="cuda" if rank else "cpu"))


def on_virtual_gpus(rank, world, backend):
    with VirtualGPU(), gloo_for_nccl() if backend == "NCCL" else contextlib.nullcontext():
        on_gpus(rank, world, backend)


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("backend", ["gloo", "NCCL"])
def test_split_features_on_virtual_gpus(launch, needs_compiler, backend):
    assert launch(on_virtual_gpus, 2, backend) == [None] * 2


def virtually(rank, world, backend, function, *args):
    """All that `function` has made is freed while the virtual GPU still watches."""
    with VirtualGPU(), gloo_for_nccl() if backend == "NCCL" else contextlib.nullcontext() as sent:
        result = function(rank, world, sent, *args)
        gc.collect()
    return result


def includes(clock, event):
    """Whether all that came before an event is known to have finished."""
    return all(tick <= clock.get(stream, 0) for stream, tick in event._clock.items())


def on_streams(rank, world, launches, home):
    """The program never waits for a step, so each is still running when the next is queued."""
    whole = graph()
    whole.z = whole.x * 2
    data, host = copy.copy(whole), machine.current().ordering.host
    for key in "xz":
        data[key] = SplitFeatures(own(whole[key], rank, world).clone().to(home), cache_rows=20)
    loader, steps, sums = sharded(data, device="cuda", count=48), [], []
    for number, batch in enumerate(loader):
        assert len(launches) == 4 * min(number + 2, len(loader))  # ids and rows, of x and z
        sums.append(batch.x.sum() + batch.z.sum())
        steps.append(torch.cuda.current_stream().record_event())
        for rows in launches[-2:] if 1 < number < len(loader) - 1 else ():
            earlier, before, step = steps[-3:]
            assert not includes(rows._clock, before)  # they do not wait for the last step,
            assert not includes(step._clock, rows)  # this one does not wait for them,
            assert not includes(host, rows)  # and the host waits for neither
            assert not includes(host, before)
            assert includes(host, earlier)  # or it would run off, and fill the GPU with batches
    plain = [batch.x.sum() + batch.z.sum() for batch in sharded(whole, count=48)]
    assert torch.equal(torch.stack(sums).cpu(), torch.stack(plain))
    assert not [thread for thread in threading.enumerate() if "gpusample" in thread.name]


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_nccl_moves_the_next_batchs_rows_beside_the_step(launch, needs_compiler, home):
    assert launch(virtually, 2, "NCCL", on_streams, home) == [None] * 2


def between_steps(rank, world, ranks_in_order, own_stream):
    """DDP's all-reduce is part of the step, so each transfer has to come before or after that."""
    whole, steps = graph(), []
    with VirtualGPU(), gloo_for_nccl(rank in ranks_in_order) as transfers:
        data = copy.copy(whole)
        data.x = SplitFeatures(own(whole.x, rank, world).cuda(), cache_rows=20)
        loader = sharded(data, device="cuda", count=32, prefetch=None if rank else 0)
        batches, default = iter(loader), torch.cuda.current_stream()
        loading, training = (torch.cuda.Stream() if own_stream else default for _ in range(2))
        torch.cuda.synchronize()
        for _ in range(len(loader)):
            with torch.cuda.stream(loading):
                next(batches)
            with torch.cuda.stream(training):
                torch.ones(1, device="cuda")
            steps.append(training.record_event())
        assert len(transfers) >= 2 * len(steps)
        ordered = all(
            includes(step._clock, transfer) or includes(transfer._clock, step)
            for step in steps
            for transfer in transfers
        )
        return ordered, "fetched ahead" in loader.describe()


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("ranks_in_order", [(), (1,)], ids=["default", "one rank"])
def test_transfers_and_steps_take_turns_unless_nccl_orders_them_on_all_ranks(
    launch, needs_compiler, ranks_in_order, own_stream
):
    assert launch(between_steps, 2, ranks_in_order, own_stream) == [(True, False)] * 2


@pytest.mark.parametrize(
    ("at_start", "now", "version", "expected"),
    [
        ("1", "1", (2, 26, 2), True),
        ("", "", (2, 30, 0), False),
        ("", "1", (2, 30, 0), False),
        ("1", "0", (2, 30, 0), False),
        ("1", "1", (2, 25, 1), False),
    ],
)
def test_nccl_keeps_order_only_if_told_from_the_start(
    monkeypatch, at_start, now, version, expected
):
    name = "NCCL_LAUNCH_ORDER_IMPLICIT"
    monkeypatch.setenv(name, now)
    monkeypatch.setattr("psutil.Process.environ", lambda process: {name: at_start})
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: version)
    assert nccl_keeps_order() is expected


def on_two_loaders(rank, world, launches):
    """Nothing makes the host wait, so a missing event or `record_stream` shows."""
    whole, made = graph(), []
    data = copy.copy(whole)
    data.x = SplitFeatures(own(whole.x, rank, world).cuda(), cache_rows=50)
    data.y = whole.y.cuda()
    train = sharded(data, device="cuda", count=32)
    other = sharded(data, device="cuda", count=16, seed=2, prefetch=None if rank else 0)
    batches = iter(train)
    for number in range(len(train)):
        with torch.cuda.stream(torch.cuda.Stream()):
            batch = next(batches)
            made.append((batch.n_id.clone(), batch.x.clone()))
        if number % 2:
            made += [(b.n_id.clone(), b.x.clone()) for b in (next(iter(other)), other([0, 5]))]
    torch.cuda.synchronize()
    assert all(torch.equal(x.cpu(), whole.x[n_id.cpu()]) for n_id, x in made)
    for number, batch in enumerate(train):
        assert torch.equal(batch.y.cpu(), whole.y[batch.n_id.cpu()] + number * rank)
        if rank:
            data.y += 1


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("backend", ["gloo", "NCCL"])
def test_loaders_share_a_cache_across_streams(launch, needs_compiler, backend):
    assert launch(virtually, 2, backend, on_two_loaders) == [None] * 2


def on_gloo_beside_a_gpu(rank, world, launches):
    whole = graph()
    with watching() as traffic:
        loader = sharded(split(whole, rank, world), device="cuda", count=24)
        for number, batch in enumerate(loader):
            traffic.await_rows(min(number + 2, len(loader)))
            assert_whole(batch, whole)
    return [message.on_callers_thread for message in traffic.of("rows")]


@pytest.mark.virtual_gpu
def test_gloo_moves_a_gpus_rows_beside_the_step(launch, needs_compiler):
    assert launch(virtually, 2, "gloo", on_gloo_beside_a_gpu) == [[True, False, False]] * 2


def on_memory(rank, world, launches):
    whole = graph(features=1024)
    data = copy.copy(whole)
    data.x = SplitFeatures(own(whole.x, rank, world).cuda(), cache_rows=0)
    plain, ample = (sharded(data, device="cuda", pad=True, prefetch=p) for p in (0, None))
    least, most = (engine_of(loader).memory_plan.placement for loader in (plain, ample))
    (stats := machine.current().stats).reset()
    resident = torch.cuda.memory_allocated()
    for _ in ample:
        pass
    peak = stats.peak_memory - resident
    assert least.workspace + least.batches < peak <= most.workspace + most.batches

    # Only one rank is short of memory, and still serves what the other asks for ahead.
    budget = None if rank else (least.batches + most.batches) // 2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader = assert_same_batches(data, whole, 1, "cuda", pad=True, memory_budget=budget)
    assert ("fetched ahead" in loader.describe()) == bool(rank)

    sort, failures = Fetch._sort, []

    def fail_ahead(fetch, index):
        if rank and fetch._turn.ahead and fetch._turn.batch % 2:
            failures.append(fetch._turn.batch)
            raise torch.OutOfMemoryError
        sort(fetch, index)

    with mock.patch.object(Fetch, "_sort", fail_ahead):
        batches = [*map(contents, sharded(data, device="cuda"))]
    assert batches == [*map(contents, sharded(whole))]
    return failures


@pytest.mark.virtual_gpu
def test_the_memory_plan_counts_the_fetch_and_gives_it_up(launch, needs_compiler):
    assert launch(virtually, 2, "NCCL", on_memory) == [[], [1, 3]]


def leaving_tensors_to_gloo(rank, world):
    with VirtualGPU():
        for _ in range(2000):
            dist.all_to_all_single(torch.empty(8, pin_memory=True), torch.zeros(8), async_op=True)
        dist.all_to_all_single(last := torch.empty(8), torch.ones(8))
    return last.tolist()


def test_the_virtual_gpu_lets_gloos_threads_free_memory(launch, needs_compiler):
    assert launch(leaving_tensors_to_gloo, 1) == [[1.0] * 8]


def on_an_unset_device(rank, world):
    """Under NCCL, torch sends objects through the current GPU."""
    gather, current = dist.all_gather_object, []

    def watched(*arguments):
        current.append(torch.cuda.current_device())
        gather(*arguments)

    with VirtualGPU(count=2), mock.patch.object(dist, "all_gather_object", watched):
        SplitFeatures(torch.zeros(3, 2, device=f"cuda:{rank}"))
    return current


def test_the_ranks_meet_on_the_gpus_of_their_slices(launch, needs_compiler):
    assert launch(on_an_unset_device, 2) == [[0], [1]]


def on_a_bound_device(rank, world):
    """A new NCCL group would then wait for the ranks outside it."""
    part = dist.new_subgroups(1)[0]
    dist.group.WORLD.bound_device_id = torch.device("cuda", rank)
    with (
        mock.patch.object(dist, "get_backend_config", lambda group: "cuda:nccl"),
        mock.patch.object(dist, "new_group", return_value=part) as new_group,
    ):
        SplitFeatures(torch.zeros(3, 2), group=part)
    return [call.args[2] for call in new_group.call_args_list]


def test_a_subgroup_splits_no_communicator_off_the_world(launch):
    assert launch(on_a_bound_device, 2) == [["gloo"]] * 2


@pytest.mark.real_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_split_features_on_real_gpus(launch):
    assert launch(on_gpus, 2, "NCCL", backend="nccl") == [None] * 2
