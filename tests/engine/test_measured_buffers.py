"""Jobs whose bounds are far above their needs, and batches that outgrow what calibration found."""

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler
from torch_geometric.data import Data, HeteroData

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from gpusample.core.capacity import BufferSizes
from gpusample.loader.base import engine_of
from support.compare import assert_same, assert_same_epochs
from support.crowding import KIB, table
from support.graphs import WRITES, random_graph, random_hetero, star

pytestmark = pytest.mark.filterwarnings(
    "ignore:gpusample has too little memory", "ignore:.*(ran out of memory|has no reverse type)"
)


def power_law(nodes, count, generator):
    return torch.multinomial(torch.arange(1.0, nodes + 1) ** -0.6, count, True, generator=generator)


def reviews(generator):
    data = HeteroData()
    data["review"].num_nodes = 20_000
    data["review"].time = torch.randint(1000, (20_000,), generator=generator)
    for kind, count in (("user", 4000), ("product", 2000)):
        data[kind].x = torch.zeros(count, 16)
        edges = torch.stack([torch.arange(20_000), power_law(count, 20_000, generator)])
        data["review", "of", kind].edge_index = edges
        data[kind, "rev_of", "review"].edge_index = edges.flip(0)
    times = {"time_attr": "time", "input_time": torch.randint(1000, (512,), generator=generator)}
    return data, [128, 64, 32, 16], {"input_nodes": ("user", torch.arange(512) * 7), **times}


def fifty_relations(generator):
    data = HeteroData()
    for kind in "abcde":
        data[kind].x = torch.zeros(2**16, 1)
    for number in range(50):
        hub = torch.zeros(15, dtype=torch.long)  # so that every row might be full
        targets = torch.cat([hub, torch.randint(2**16, (4000,), generator=generator)])
        edges = torch.stack([torch.randint(2**16, (4015,), generator=generator), targets])
        data["abcde"[number % 5], f"r{number}", "abcde"[number // 10]].edge_index = edges
    return data, [15, 10, 5], {"input_nodes": ("a", range(256)), "disjoint": True}


@pytest.mark.parametrize("job", [reviews, fifty_relations])
def test_huge_bounds_neither_refuse_a_job_nor_slow_it(virtual_gpu, job):
    gpu = virtual_gpu(memory=2**26, check=False)
    data, fanouts, options = job(torch.Generator().manual_seed(0))
    options |= {"batch_size": 16, "shuffle": True, "seed": 0}
    loader = GPUNeighborLoader(data, fanouts, device="cuda", **options)
    assert table(loader)["workspace"] == "cuda:0, measured"
    gpu.stats.reset()
    batches = list(loader)
    assert gpu.stats.waits.total() <= 0.25 * len(batches)
    assert engine_of(loader).buffer_sizes.group_size == 16
    assert_same_epochs(batches, GPUNeighborLoader(data, fanouts, device="cpu", **options))


@pytest.fixture
def small_buffers(tune, monkeypatch):
    """Give every step half of what calibration batches needed, and never let it grow for good."""
    tune(SHORT_ROW_SLOTS=0, LONG_ROW_SLOTS=0, BUFFER_MARGIN=0.5, BUFFER_SPARE=0)
    needs = []
    monkeypatch.setattr(
        BufferSizes, "grow", lambda sizes, need: needs.append(need) or sizes.max_edges
    )
    return needs


@pytest.mark.parametrize(
    "options",
    [
        {"replace": True, "pad": True},
        {"time_attr": "time", "weight_attr": "w", "prefetch": 0},
        {"subgraph_type": "induced"},
        {"subgraph_type": "induced", "disjoint": True},
        {"subgraph_type": "bidirectional"},
        {"edge_label_index": WRITES, "neg_sampling": "binary", "exclude_edges": "target"},
    ],
    ids=str,
)
def test_a_batch_that_is_drawn_again_is_the_same(cuda, small_buffers, options):
    data = random_hetero()

    def make(device):
        settings = options | {"batch_size": 3, "seed": 0, "device": device}
        if "edge_label_index" in options:
            return GPULinkNeighborLoader(data, [2, -1], sampler=range(8), **settings)
        return GPUNeighborLoader(data, [2, -1], ("paper", range(8)), **settings)

    loader, expected = make(cuda), make("cpu")
    assert_same_epochs(loader, expected)
    assert small_buffers
    assert_same(loader([0, 1, 2, 3, 4]), expected([0, 1, 2, 3, 4]))


def test_buffers_that_have_grown_stay_large(virtual_gpu, tune):
    gpu, data = virtual_gpu(), random_graph()
    tune(SHORT_ROW_SLOTS=0, LONG_ROW_SLOTS=0, BUFFER_MARGIN=0, BUFFER_SPARE=0, GROUP_SIZE=4)
    options = {"batch_size": 1, "seed": 0}
    loader = GPUNeighborLoader(data, [-1, -1], device="cuda", **options)
    tune(BUFFER_MARGIN=1)
    waits = []
    for _ in range(2):
        gpu.stats.reset()
        batches = list(loader)
        waits.append(gpu.stats.waits.total())
    assert waits[0] > waits[1] == 60 / 4
    assert_same_epochs(batches, GPUNeighborLoader(data, [-1, -1], device="cpu", **options))


def test_only_a_real_need_is_refused(virtual_gpu, tune):
    virtual_gpu(memory=400 * KIB + 8 * 20_000)
    tune(LONG_ROW_SLOTS=0)
    data = star(20_000)
    with pytest.raises(torch.OutOfMemoryError, match="lower batch_size or num_neighbors"):
        GPUNeighborLoader(data, [-1], [0], device="cuda")

    # Calibration batches may meet the hub, but this sampler's batches do not.
    loader = GPUNeighborLoader(data, [-1], [0, 1, 2], sampler=[1, 2], device="cuda")
    assert [batch.n_id.tolist() for batch in loader] == [[1], [2]]
    before = vars(engine_of(loader).buffer_sizes).copy()
    with pytest.raises(torch.OutOfMemoryError, match=r"more than .* planned .* for this batch"):
        loader([0])
    assert loader([2]).n_id.tolist() == [2]
    for name in ("group_size", "max_edges", "has_shrunk"):  # a failure does not slow later epochs
        assert getattr(engine_of(loader).buffer_sizes, name) == before[name]


def test_a_sampler_does_not_silently_lift_the_budget(cuda):
    def load(**order):
        return GPUNeighborLoader(
            star(20_000), [-1], [0, 1], device=cuda, memory_budget=2**18, **order
        )

    for sampler in (DistributedSampler(range(2), 2, 0), RandomSampler(range(2))):
        with pytest.raises(torch.OutOfMemoryError, match="raise memory_budget"):
            load(sampler=sampler)
    with pytest.warns(UserWarning, match="will exceed memory_budget"):
        load(sampler=[1])


@pytest.mark.parametrize(
    ("order", "size"),
    [
        ({"batch_sampler": [[0], [1, 2, 3]]}, 3),
        ({"batch_sampler": torch.arange(2000).split(1500)}, 1500),
        ({"batch_size": 2000, "shard": (0, 8)}, 250),
    ],
)
def test_the_plan_is_for_batches_of_the_real_size(order, size):
    loader = GPUNeighborLoader(random_graph(2000), [1], device="cpu", **order)
    assert engine_of(loader).config.planned_size == size


def test_a_second_loader_shares_the_index_in_its_plan_too(virtual_gpu):
    gpu, data = virtual_gpu(check=False), star(20_000)
    options = {"subgraph_type": "induced", "disjoint": True, "device": "cuda"}
    first = GPUNeighborLoader(data, [1], [1], **options)
    gpu.occupy(0, torch.cuda.mem_get_info()[0] - 200 * KIB)  # less than the graph
    assert engine_of(GPUNeighborLoader(data, [1], [2], **options)).graph.relations == (
        engine_of(first).graph.relations
    )


@pytest.mark.parametrize(("budget", "fits"), [(800 * KIB, False), (12_000 * KIB, True)])
def test_explicit_padding_is_in_the_plan(cuda, budget, fits):
    data = Data(x=torch.zeros(100, 256), edge_index=random_graph(100).edge_index)
    pad = {"num_sampled_nodes": [8, 5000], "num_sampled_edges": [16]}
    options = {"pad": pad, "memory_budget": budget, "batch_size": 4}
    if not fits:
        with pytest.raises(torch.OutOfMemoryError, match="lower the capacities in pad"):
            GPUNeighborLoader(data, [2], range(12), device=cuda, **options)
        return
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    loader = GPUNeighborLoader(data, [2], range(12), device=cuda, **options)
    assert [len(batch.x) for batch in loader] == [5008] * 3
    assert 2 * 5008 * KIB < torch.cuda.max_memory_allocated() - before <= budget


def test_prefetching_is_given_up_last_when_memory_is_short(cuda):
    data = Data(x=torch.randn(2000, 256), edge_index=random_graph(2000).edge_index)
    pad = {"num_sampled_nodes": [8, 200], "num_sampled_edges": [16]}
    options = {"pad": pad, "memory_budget": 500 * KIB, "batch_size": 4, "seed": 0}
    expected = list(GPUNeighborLoader(data, [2], range(20), device="cpu", **options))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with pytest.warns(UserWarning, match="1 batch when it is asked for"):
        loader = GPUNeighborLoader(data, [2], range(20), device=cuda, **options)
    for batch, wanted in zip(loader, expected, strict=True):
        assert_same(batch, wanted)
    assert torch.cuda.max_memory_allocated() - before <= 500 * KIB


@pytest.mark.parametrize(
    ("edge_ids", "attributes", "advised"),
    [(True, False, True), (False, False, False), (True, True, False)],
)
def test_an_out_of_memory_error_gives_only_hints_that_apply(cuda, edge_ids, attributes, advised):
    data = random_graph() if attributes else star(100)
    with pytest.raises(torch.OutOfMemoryError, match="raise memory_budget") as caught:
        GPUNeighborLoader(data, [2], device=cuda, memory_budget=100, edge_ids=edge_ids)
    assert ("edge_ids=False" in str(caught.value)) == advised
    assert "pad" not in str(caught.value)
