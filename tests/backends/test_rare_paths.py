"""Paths of the CUDA back end that ordinary graphs and healthy machines do not take."""

import pytest
import torch

from gpusample import GPUNeighborLoader, prepare
from gpusample.backends import gpus
from gpusample.backends.cuda import sources
from support.compare import assert_same_epochs
from support.crowding import KIB, graph, load, table
from support.graphs import random_graph

pytestmark = pytest.mark.filterwarnings("ignore:gpusample has too little memory")


@pytest.mark.parametrize(
    ("fanouts", "options"),
    [([0], {"subgraph_type": "bidirectional"}), ([3], {"weight_attr": "w", "edge_ids": False})],
    ids=str,
)
def test_rare_options_on_a_gpu_equal_the_cpu(cuda, fanouts, options):
    data = random_graph()
    del data.stamp, data.edge_attr
    loaders = (
        GPUNeighborLoader(data, fanouts, batch_size=30, seed=0, device=device, **options)
        for device in (cuda, "cpu")
    )
    assert_same_epochs(*loaders)


def test_the_stream_handle_is_found_without_torchs_quick_call(virtual_gpu, monkeypatch):
    virtual_gpu()
    with monkeypatch.context() as patch, torch.cuda.stream(stream := torch.cuda.Stream()):
        patch.delattr(torch._C, "_cuda_getCurrentRawStream")
        assert gpus.current_handle(0) == stream.cuda_stream


def test_the_launcher_refuses_declarations_that_it_cannot_follow(virtual_gpu, monkeypatch):
    virtual_gpu()
    from gpusample.backends.cuda import structs
    from gpusample.backends.cuda.launcher import Launcher

    launcher = Launcher(torch.device("cuda", 0), torch.int32, torch.int32)
    assert launcher.address(torch.empty(0)) == 0
    monkeypatch.setattr(structs, "Nodes", structs.Edges)
    with pytest.raises(TypeError, match=r"Nodes is .* in the source"):
        launcher.over("enroll_nodes", 1, 1)
    with pytest.raises(SyntaxError, match="i32 a, b"):
        sources._fields(["i32 a, b"])


def test_memory_that_overlaps_a_pin_is_copied(virtual_gpu):
    virtual_gpu()
    data = graph()
    rows = data.x.repeat(2, 1).numpy().copy()
    data.x, data.z = rows[:2000], torch.from_numpy(rows[1000:3000])
    loader = load(data, "cuda", memory_budget=900 * KIB)
    assert {table(loader)["x"], table(loader)["z"]} == {"host, pinned", "host, pinned, copy"}
    assert_same_epochs(loader, load(data, "cpu"))


def test_a_graph_file_that_cannot_be_pinned_is_copied(virtual_gpu, tmp_path):
    virtual_gpu(read_only_pins=False)
    prepared = prepare(graph(), tmp_path / "graph")
    loader = load(prepared, "cuda", memory_budget=330 * KIB)
    assert table(loader)["graph (CSR)"] == "host, pinned"
    assert_same_epochs(loader, load(prepared, "cpu"))


def test_a_driver_that_pins_nothing_gives_a_memory_error(virtual_gpu, monkeypatch):
    virtual_gpu()
    monkeypatch.setattr("gpusample.storage.host.pin", lambda tensor, backend, own: None)
    with pytest.raises(MemoryError, match="refuses to pin"):
        load(graph(), "cuda", memory_budget=330 * KIB)


@pytest.mark.parametrize("call", ["nvmlInit", "nvmlDeviceGetMemoryInfo", "a MIG instance"])
def test_the_survey_is_none_when_nvml_cannot_tell(virtual_gpu, monkeypatch, call):
    virtual_gpu(count=2)
    import pynvml

    def fail(*arguments):
        raise pynvml.NVMLError

    if hasattr(pynvml, call):
        monkeypatch.setattr(pynvml, call, fail)
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-unknown")
    assert gpus.survey() is None
