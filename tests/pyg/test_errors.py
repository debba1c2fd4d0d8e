"""Bad input fails at construction, and the message names the cause."""

import importlib.util
import re
import sys
import warnings

import pytest
import torch
from torch_geometric.sampler import NegativeSampling

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from gpusample.backends.select import choose_device
from gpusample.engine.engine import Engine
from support.graphs import CITES, HOSTS, WRITES, WRITTEN, random_graph, random_hetero, ring
from support.processes import run_python
from support.requirements import need


def graph_with(**attributes):
    data = ring()
    for key, value in attributes.items():
        data[key] = value
    return data


def hetero_with(kind, **attributes):
    data = random_hetero()
    data[kind].update(attributes)
    return data


def weights(value):
    return {"data": graph_with(w=torch.tensor([1.0] * 11 + [value])), "weight_attr": "w"}


TIMED = {"data": graph_with(t=torch.arange(6)), "time_attr": "t"}
HETERO = {"data": random_hetero(), "input_nodes": "paper"}
ALL = {CITES: [1], WRITES: [1], WRITTEN: [1], HOSTS: [1]}
NODE_CASES = [
    ({"data": ring().edge_index}, TypeError, "data must be a Data"),
    (
        {"data": graph_with(edge_index=torch.zeros(2, 3))},
        TypeError,
        "data.edge_index must hold integers",
    ),
    ({"data": graph_with(edge_index=torch.zeros(3, 2).long())}, ValueError, "shape [2, num_edges]"),
    (
        {"data": graph_with(edge_index=torch.tensor([[0], [6]]))},
        IndexError,
        "id 6, but the graph has 6",
    ),
    ({"data": graph_with(edge_index=torch.tensor([[-1], [0]]))}, IndexError, "id -1"),
    ({"data": graph_with(edge_index=torch.tensor([[2**32], [0]]))}, IndexError, "id 4294967296"),
    ({"data": graph_with(adj_t=torch.eye(6))}, TypeError, "data.adj_t must be a sparse"),
    ({"input_nodes": [6]}, IndexError, "input_nodes holds the id 6, but the graph has 6 nodes"),
    ({"input_nodes": [-1]}, IndexError, "id -1"),
    ({"input_nodes": ring().x}, TypeError, "torch.float32 of shape [6, 1]"),
    ({"input_nodes": [1.5]}, TypeError, "node ids or a boolean mask"),
    ({"input_nodes": {1, 2}}, TypeError, "input_nodes must be a dense tensor"),
    ({"input_nodes": [True] * 5}, ValueError, "must have shape [6]"),
    ({"input_nodes": "paper"}, ValueError, "the graph has no types"),
    ({"input_nodes": [1], "input_id": [1, 2]}, ValueError, "input_id must have shape [1]"),
    ({"num_neighbors": 15}, TypeError, "one fanout per hop"),
    ({"num_neighbors": [1.5]}, TypeError, "must be an integer, not 1.5"),
    ({"num_neighbors": [-2]}, ValueError, "not -2"),
    ({"num_neighbors": {CITES: [1]}}, TypeError, "no edge types"),
    ({"subgraph_type": "full"}, ValueError, "subgraph_type='full'"),
    ({"temporal_strategy": "first"}, ValueError, "temporal_strategy='first'"),
    ({"time_attr": "t"}, ValueError, "time_attr='t' is not an attribute"),
    (TIMED | {"data": graph_with(t=torch.rand(6) > 0)}, TypeError, "data.t must hold integers"),
    (TIMED | {"data": graph_with(t=torch.zeros(6, 1).long())}, ValueError, "not [6, 1]"),
    (TIMED | {"data": graph_with(t=torch.arange(12))}, ValueError, "pass input_time"),
    (TIMED | {"input_nodes": [True] + [False] * 5, "input_time": range(6)}, ValueError, "per seed"),
    (TIMED | {"time_window": -1}, ValueError, "time_window must be at least 0"),
    ({"input_time": range(6)}, ValueError, "'time_attr' is not set"),
    ({"time_window": 3}, ValueError, "time_window needs time_attr"),
    ({"weight_attr": "w"}, ValueError, "weight_attr='w' is not an edge attribute"),
    ({"weight_attr": "x"}, ValueError, "one entry per edge"),
    (weights(-0.5), ValueError, "the weight -0.5"),
    (weights(float("nan")), ValueError, "the weight nan"),
    (weights(float("inf")), ValueError, "the weight inf"),
    (weights(1) | {"data": graph_with(w=torch.arange(12))}, TypeError, "must hold floats"),
    (
        HETERO | {"input_nodes": "papre"},
        ValueError,
        "node type 'papre', but the graph has ['paper'",
    ),
    (HETERO | {"input_nodes": None}, ValueError, "must be a node type"),
    (HETERO | {"input_nodes": ("author", [25])}, IndexError, "25 nodes of type 'author'"),
    (
        HETERO | {"data": hetero_with(HOSTS, edge_index=torch.tensor([[5] * 30, [0] * 30]))},
        IndexError,
        "5 nodes of type 'venue'",
    ),
    (
        HETERO | {"num_neighbors": ALL | {("a", "b", "c"): [1]}},
        ValueError,
        "edge type ('a', 'b', 'c')",
    ),
    (
        HETERO | {"num_neighbors": {CITES: [1]}},
        ValueError,
        "no fanouts for the edge type ('author'",
    ),
    (
        HETERO | {"num_neighbors": ALL | {CITES: [1, 1]}},
        ValueError,
        "hops must be the same across all",
    ),
    (
        HETERO | {"data": hetero_with(CITES, time=torch.arange(200)), "time_attr": "time"},
        ValueError,
        "keep one kind",
    ),
    ({"batch_size": None}, TypeError, "batch_size must be an integer"),
    ({"batch_size": 0}, ValueError, "batch_size must be at least 1, not 0"),
    ({"shuffle": True, "sampler": [0]}, ValueError, "mutually exclusive"),
    ({"num_worker": 2}, TypeError, "unexpected keyword argument 'num_worker'"),
    ({"neighbor_sampler": object()}, TypeError, "cannot run on the device"),
    ({"device": "gpu"}, ValueError, "device='gpu'"),
    ({"device": "meta"}, ValueError, "device='meta'"),
    ({"seed": 0.5}, TypeError, "seed must be an integer"),
    ({"prefetch": -1}, ValueError, "prefetch must be from 0"),
    ({"memory_budget": "lots"}, ValueError, "memory_budget='lots'"),
    ({"memory_budget": 0.5}, ValueError, "memory_budget=0.5"),
    ({"shard": (2, 2)}, ValueError, "shard's rank must be from 0 to 1"),
    ({"shard": True}, RuntimeError, "needs a process group"),
    ({"pad": [5, 5]}, TypeError, "pad must be True, False or a dict"),
    (
        {"pad": {"num_sampled_nodes": [2], "num_sampled_edges": [2]}},
        ValueError,
        "must list 2 sizes",
    ),
    ({"pad": True, "num_neighbors": [1] * 30}, ValueError, "pad takes at most 29 hops"),
    ({"pad": True, "batch_sampler": [[0]]}, ValueError, "pad needs the batch size"),
    ({"pad": True, "transform_sampler_output": id}, ValueError, "transform_sampler_output"),
]
LINK_CASES = [
    ({"edge_label_index": torch.tensor([[0], [6]])}, IndexError, "edge_label_index holds the id 6"),
    ({"edge_label_index": torch.zeros(3)}, TypeError, "edge_label_index must hold integers"),
    ({"edge_label_index": WRITES}, ValueError, "the graph has no types"),
    ({"edge_label": torch.ones(3)}, ValueError, "edge_label must have 12 rows"),
    ({"edge_label": torch.ones(12, requires_grad=True)}, ValueError, "requires a gradient"),
    (
        {"edge_label": torch.ones(12), "neg_sampling": "triplet"},
        ValueError,
        "needs to be undefined",
    ),
    (TIMED, ValueError, "'edge_label_time' is not set"),
    ({"edge_label_time": range(12)}, ValueError, "'time_attr' is not set"),
    ({"neg_sampling": "hard"}, ValueError, "neg_sampling='hard'"),
    ({"neg_sampling": ("triplet", 1.5)}, ValueError, "needs to be an integer"),
    (
        {"neg_sampling": NegativeSampling("binary", 1, torch.ones(5))},
        ValueError,
        "src_weight must have shape [6]",
    ),
    (
        {"neg_sampling": NegativeSampling("binary", 1, None, torch.zeros(6))},
        ValueError,
        "zero everywhere",
    ),
    ({"exclude_edges": True}, ValueError, "exclude_edges=True"),
    ({"data": random_hetero()}, ValueError, "must be an edge type"),
    ({"data": random_hetero(), "edge_label_index": "likes"}, ValueError, "matches 0"),
    (
        {"data": random_hetero(), "edge_label_index": ("paper", "likes", "paper")},
        ValueError,
        "pass (edge type, links)",
    ),
    (
        {"data": random_hetero(), "edge_label_index": (WRITES, [[30], [0]])},
        IndexError,
        "25 nodes of type 'author'",
    ),
]


@pytest.mark.parametrize(
    ("loader", "arguments", "error", "message"),
    [pytest.param(GPUNeighborLoader, *case, id=case[2]) for case in NODE_CASES]
    + [pytest.param(GPULinkNeighborLoader, *case, id=case[2]) for case in LINK_CASES],
)
def test_bad_arguments_are_refused(device, loader, arguments, error, message, monkeypatch):
    if not (error is IndexError and "data" in arguments):
        # Only the graph's own ids are checked on their way to the device.
        monkeypatch.setattr(Engine, "__init__", lambda *_: pytest.fail("it began to upload"))
    with pytest.raises(error, match=re.escape(message)):
        loader(**{"data": ring(), "num_neighbors": [2], "device": device} | arguments)


@pytest.mark.parametrize(
    ("positions", "error", "message"),
    [
        ([2], IndexError, "position 2, but there are 2"),
        ([-1], IndexError, "position -1"),
        ([0.5], TypeError, "integer positions"),
        ([[0]], TypeError, "flat list"),
        (["a"], TypeError, "integer positions"),
    ],
)
def test_bad_positions_are_refused(device, positions, error, message):
    with pytest.raises(error, match=message):
        GPUNeighborLoader(ring(), [2], [4, 5], device=device)(positions)
    for options in ({"sampler": positions}, {"batch_sampler": [positions]}):
        with pytest.raises(error, match=message):
            list(GPUNeighborLoader(ring(), [2], [4, 5], device=device, **options))


def test_a_batch_too_large_for_its_ids_is_refused(device):
    with pytest.raises(
        (OverflowError, torch.OutOfMemoryError), match="lower batch_size or num_neighbors"
    ):
        GPUNeighborLoader(ring(), [2**31 - 1], replace=True, device=device)([0, 1])


def test_the_message_for_a_gpu_without_cupy(virtual_gpu, monkeypatch):
    virtual_gpu()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        with pytest.warns(UserWarning, match="pip install cupy-cuda13x") as caught:
            loaders = [GPUNeighborLoader(ring(), [2]) for _ in range(2)]
        assert len(caught) == 1 and caught[0].filename == __file__
        assert loaders[0]([0]).n_id.device == torch.device("cpu")
        assert "CuPy is not installed" in loaders[0].describe()
        with pytest.raises(ImportError, match="pip install cupy-cuda13x"):
            GPUNeighborLoader(ring(), [2], device="cuda")


NO_HEADERS = RuntimeError("Failed to find CUDA headers. Please install CUDA toolkit headers.")


@pytest.mark.parametrize(
    ("cuda_version", "error", "hint"),
    [
        ("13.0", NO_HEADERS, "pip install 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-nvrtc=="),
        ("12.8", NO_HEADERS, "pip install 'nvidia-cuda-runtime-cu12==12.8.*'"),
        ("12.8", RuntimeError("CuPy failed to load libnvrtc.so.13"), "cupy-cuda12x"),
        ("13.0", PermissionError(13, "Permission denied", "cache"), "CUPY_CACHE_DIR"),
    ],
)
def test_the_message_for_a_cupy_that_cannot_compile(
    virtual_gpu, monkeypatch, cuda_version, error, hint
):
    gpu = virtual_gpu()
    gpu.break_compiler(error)
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", cuda_version)
        with pytest.warns(UserWarning, match="CuPy cannot compile") as caught:
            loaders = [GPUNeighborLoader(ring(), [2], device=d) for d in (None, "auto", None)]
        assert len(caught) == 1 and hint in str(caught[0].message)
        assert all(loader([0]).n_id.is_cpu for loader in loaders)
        assert str(error).split(". ")[0] in loaders[0].describe()
        with pytest.raises(ImportError, match="'cuda' was asked for, but CuPy cannot") as raised:
            GPUNeighborLoader(ring(), [2], device="cuda")
        assert hint in str(raised.value) and type(raised.value.__cause__) is type(error)
    gpu.break_compiler(None)
    assert GPUNeighborLoader(ring(), [2]).device.type == "cuda"


@pytest.mark.parametrize("device", [None, "auto", "cuda:1"])
def test_the_compiler_is_tried_on_the_chosen_gpu_alone(virtual_gpu, device):
    gpu = virtual_gpu(count=2)
    gpu.occupy(0, 2**20)
    assert choose_device(device, torch.device("cuda:1")).device == torch.device("cuda:1")
    assert gpu.contexts == {1}
    assert not (gpu.stats.launches or gpu.stats.waits or gpu.stats.peak_memory)


def test_a_full_gpu_is_not_taken_for_a_broken_compiler(virtual_gpu):
    virtual_gpu().break_compiler(RuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory"))
    assert choose_device(None).device.type == "cuda"


def test_the_message_for_a_gpu_that_is_not_there(virtual_gpu, monkeypatch):
    virtual_gpu(count=2)
    with pytest.raises(ValueError, match="the last GPU is cuda:1"):
        GPUNeighborLoader(ring(), [2], device=2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        assert GPUNeighborLoader(ring(), [2], device="auto").device == torch.device("cpu")
        with pytest.raises(RuntimeError, match="finds no CUDA GPU"):
            GPUNeighborLoader(ring(), [2], device="cuda")


def test_good_input_gets_no_warning(device):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (
            len(
                list(
                    GPUNeighborLoader(
                        random_graph(), [2], batch_size=30, num_workers=64, device=device
                    )
                )
            )
            == 2
        )


@pytest.mark.parametrize("headers", [True, False])
def test_the_real_cupy_needs_headers(tmp_path, monkeypatch, headers):
    need(importlib.util.find_spec("cupy"), "CuPy")
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    printed = run_python(f"""
from support import driverless
import contextlib, cuda.pathfinder, torch
from gpusample.backends.select import choose_device
if not {headers}:
    cuda.pathfinder.find_nvidia_header_directory = lambda name: None
torch.version.cuda, torch.cuda.device = "13.0", contextlib.nullcontext
torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
print(*choose_device(None))
""")
    assert printed.startswith("cuda:0" if headers else "cpu CuPy cannot compile (Failed to ")
