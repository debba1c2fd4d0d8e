"""The benchmarks of the step and of inference against their limits. No real time is asserted."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.nn import GraphSAGE

from benchmarks.baselines import sparse_product
from benchmarks.baselines.matrix_products import MatrixProducts
from benchmarks.harness import model, timing
from benchmarks.harness.operator_bytes import OperatorBytes
from benchmarks.harness.own_layer import OwnSAGE
from benchmarks.harness.report import Section
from benchmarks.harness.workload import Workload
from benchmarks.suites import inference, limits, traffic
from gpusample import datasets
from gpusample.core.graph import CPU
from support.benchmark_runs import errors, medians


@pytest.fixture(scope="module")
def workload():
    data = datasets.synthetic(400, 4000, 4, 3).data
    return Workload("test", data, [4, 3, 2], torch.arange(0, 400, 5), 16)


@pytest.fixture
def slow_loading(monkeypatch):
    """Return a contender's fields, on a clock by which a batch takes 3 s and its step 1 s."""
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def batches():
        while True:
            clock[0] += 3
            yield

    def step(batch):
        clock[0] += 1

    return {"name": "test", "batches": batches, "device": CPU, "step": step}


def test_loading_can_be_left_out_of_a_time(slow_loading):
    assert timing.turn(timing.Contender(**slow_loading), 5) == 4
    assert timing.turn(timing.Contender(**slow_loading, times_loading=False), 5) == 1


def test_a_whole_epoch_takes_every_step(slow_loading, workload):
    section = Section("key", "Title")
    model.add_whole_epochs(section, [timing.Contender(**slow_loading)], workload)
    assert section.median("test") == timing.time.perf_counter() == 4 * workload.epoch


def test_training_can_time_a_whole_epoch(bench, no_compiler):
    sections = bench("training", "--whole-epoch")
    assert medians(sections["epoch"]).keys() == medians(sections["training"]).keys()
    assert all(row["detail"].endswith("steps") for row in sections["epoch"]["rows"])


def test_the_limit_has_the_products_of_a_step_written_by_hand(workload):
    network = model.network(workload, 8)
    by_hand, limit = model.handwritten_forward(network, workload), MatrixProducts(network)
    for seeds in (2, 64):  # the second batch outgrows the buffers
        loader = Workload("test", workload.data, workload.fanouts, workload.seeds, seeds).loader(
            CPU
        )
        batch = next(iter(loader))
        with FlopCounterMode(display=False) as expected:
            by_hand(batch).sum().backward()
        with FlopCounterMode(display=False) as found:
            limit(batch)
        assert found.get_total_flops() == expected.get_total_flops() > 0


def test_the_layer_written_by_hand_equals_sage_conv(workload):
    stock, own = (model.network(workload, 8, kind).eval() for kind in (GraphSAGE, OwnSAGE))
    own.load_state_dict(stock.state_dict())
    inputs = workload.data.x, workload.data.edge_index
    torch.testing.assert_close(own(*inputs), stock(*inputs))


@pytest.mark.parametrize("mean", ["mean_by_product", "mean_by_bags"])
def test_inference_by_hand_equals_the_model(workload, mean):
    x, edge_index = workload.data.x, workload.data.edge_index
    edge_index = torch.cat([edge_index, edge_index[:, :50]], 1)  # repeated edges
    edge_index = edge_index[:, edge_index[1] % 7 > 0]  # isolated nodes, the last one included
    network, graph = model.network(workload, 8).eval(), sparse_product.WholeGraph(edge_index, 400)
    found = sparse_product.scores(network, x, getattr(graph, mean))
    torch.testing.assert_close(found, network(x, edge_index))


def test_inference_runs_without_graphbolt_and_fails_on_wrong_scores(bench, monkeypatch):
    section = bench("inference")["inference"]
    assert medians(section).keys() == {inference.OURS, inference.PRODUCT, inference.BAGS}
    assert "--graphbolt" in section["missing"]["GraphBolt"]
    right = inference.inference
    monkeypatch.setattr(inference, "inference", lambda *given, **named: -right(*given, **named))
    assert "scores of gpusample" in errors(bench("inference", status=1))["inference"]


def test_the_limits_suite_has_a_row_for_each_model(bench, children_run_here):
    rows = {key: medians(section) for key, section in bench("limits").items()}
    assert rows["step"].keys() == {"trim", limits.PRODUCTS}
    for key in ("models", "small"):
        assert rows[key].keys() >= {limits.SAGE, limits.OWN, "GCN", "GIN", "GAT"}
    assert rows["hetero"][limits.SAGE] > 0 and rows["memory"]["tensors"] > 0


@pytest.mark.parametrize(
    ("work", "floats", "ids"),
    [
        (lambda x, index: x + x, 3 * 800, 0),
        (lambda x, index: x.relu_(), 2 * 800, 0),
        (lambda x, index: x.zero_(), 800, 0),
        (lambda x, index: torch.zeros_like(x), 800, 0),
        (lambda x, index: torch.neg(x, out=x), 2 * 800, 0),
        (lambda x, index: x * x[0].expand(100, 8), 2 * 800 + 8, 0),
        (lambda x, index: x.index_select(0, index), 2 * 40, 5),
        (lambda x, index: x[:50].index_add_(0, index, x[95:]), 3 * 40, 5),
        (lambda x, index: torch.empty_like(x).T[1:], 0, 0),
        (lambda x, index: torch.ones(100) + 1, 0, 0),
    ],
)
@pytest.mark.virtual_gpu
def test_the_bytes_of_an_operator_follow_from_its_tensors(virtual_gpu, work, floats, ids):
    gpu = virtual_gpu(check=False)
    x, index = torch.ones(100, 8, device="cuda"), torch.arange(5, device="cuda")
    with OperatorBytes(lambda: gpu.stats.ops.total()) as counted:
        work(x, index)
    assert counted.by_name.total() == 4 * floats + 8 * ids


@pytest.mark.virtual_gpu
def test_traffic_counts_a_step_on_the_virtual_gpu(bench, needs_compiler):
    rows = medians(bench("traffic")["traffic"])
    assert rows[traffic.LAUNCHES] > 8  # the step's matrix products alone
    weights = 4 * 2 * (100 + 256 + 47) * 256 / 2**20  # are read, and their gradients written
    assert min(rows[traffic.REQUESTED], rows[traffic.DISTINCT]) > 2 * weights
    assert rows["host waits"] == 0
