"""Random layers give the plain model's results under `trim` and under `inference`."""

import copy
import functools

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from gpusample import inference, trim
from gpusample.nn.operators import buffers, linear
from gpusample.nn.tracing.fusion import dense
from support.random_layers import RandomModel, programs
from support.trimming import one_batch, outcome, shaken, sparse_graph

FIELDS = "x", "edge_index", "edge_attr", "edge_weight"
BATCHES = {
    "by hop": {},
    "padded": {"seeds": (0, 3), "pad": True},
    "no edges": {"seeds": (399, 398, 397, 396, 395, 394, 393, 392), "batch_size": 8},
    "induced": {"subgraph_type": "induced"},
}


@pytest.fixture(autouse=True)
def _small_tensors_take_the_fused_steps(monkeypatch):
    for module in (buffers, linear, dense):
        monkeypatch.setattr(module, "SMALLEST", 256)


@functools.cache
def batch_of(kind):
    return one_batch(**BATCHES[kind])


@functools.cache
def graph_with_a_hub():
    data = sparse_graph(40, 130)
    data.edge_index[1, 60:] = 7
    return data


def made(program):
    torch.manual_seed(0)
    return shaken(RandomModel(program))


def whole(model, data):
    return model(*[data[key] for key in FIELDS])


def check_trim(program, batch):
    model, seeds = made(program), len(batch.get("pad_input_mask", batch.input_id))
    try:
        expected = outcome(model, batch, lambda batch: whole(model, batch)[:seeds])
    except RuntimeError as error:
        if "inplace" not in str(error) and "in-place" not in str(error):
            raise
        reject()
    fast = trim(model)
    for _ in range(2):  # The stand-ins for PyG's layers are only used from the second call on.
        found = outcome(model, batch, fast)
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7, equal_nan=True)


def check_inference(program, budget, device="cpu"):
    model, data = made(program).eval(), graph_with_a_hub()
    with torch.no_grad():
        expected = whole(model, copy.deepcopy(data))
    found = inference(model.to(device), data, FIELDS, memory_budget=budget)
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-7, atol=1e-7, equal_nan=True)


@settings(max_examples=80)
@given(programs(), st.sampled_from([*BATCHES]))
def test_trim_gives_the_outputs_and_gradients_of_random_layers(program, kind):
    check_trim(program, batch_of(kind))


@given(programs(), st.sampled_from([2**15, 2**17, None]))
def test_inference_gives_the_outputs_of_random_layers(program, budget):
    check_inference(program, budget)


@settings(max_examples=5)
@given(programs())
def test_inference_gives_them_when_the_edges_and_rows_stay_on_the_host(cuda, program):
    check_inference(program, 2**15, cuda)
