"""The trial of a layer, where libraries round differently for different numbers of rows."""

import pytest
import torch
from test_inference import make_graph
from torch import nn

from gpusample import inference

backends = torch.backends
NEW_FLAGS = hasattr(backends, "fp32_precision")
FLAGS = {
    "default": [],
    "old matmul": [(backends.cuda.matmul, "allow_tf32", True)],
    "old cuDNN off": [(backends.cudnn, "allow_tf32", False)],
}
if NEW_FLAGS:
    FLAGS |= {
        "new matmul": [(backends.cuda.matmul, "fp32_precision", "tf32")],
        "new cuDNN in part": [(backends.cudnn.rnn, "fp32_precision", "ieee")],
        "mixed": [*FLAGS["old matmul"], (backends.cuda.matmul, "fp32_precision", "ieee")],
    }


@pytest.fixture(params=FLAGS)
def flags(request):
    """The old flags are restored first, since setting one also sets the new."""
    kept = [(owner, "allow_tf32") for owner in (backends.cuda.matmul, backends.cudnn)]
    if NEW_FLAGS:
        owners = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
        kept += [(owner, "fp32_precision") for owner in owners]
    before = [getattr(*flag) for flag in kept]
    for setting in FLAGS[request.param]:
        setattr(*setting)
    yield
    for flag, value in zip(kept, before, strict=True):
        setattr(*flag, value)


def test_tf32_is_no_reason_to_refuse_a_layer(cuda, flags):
    torch.manual_seed(0)
    data = make_graph(dtype=torch.float32)
    layer = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 4, 2, bias=False), nn.Flatten())
    layers = nn.Sequential(layer, nn.Linear(8, 4, bias=False))
    expected = layers(data.x).detach()
    out = inference(list(layers.to(cuda)), data)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0.01)
    assert backends.cudnn.enabled and backends.mkldnn.enabled


def test_a_weak_dependence_on_the_batch_is_still_refused(device):
    """It lies within TF32's tolerance, and NaNs do not show it."""
    layers = [nn.Linear(6, 6).to(device), lambda x: x * (1 + 1e-4 * len(x))]
    with pytest.raises(ValueError, match="depends on other nodes"):
        inference(layers, make_graph(dtype=torch.float32))
    assert backends.cudnn.enabled and backends.mkldnn.enabled


def test_a_cpu_that_multiplies_in_bfloat16():
    def layer(x):  # as oneDNN may, under torch.set_float32_matmul_precision("medium")
        return x.bfloat16().float() if backends.mkldnn.enabled and len(x) > 16 else x

    data = make_graph(dtype=torch.float32)
    out = inference([nn.Linear(6, 6).cpu(), layer], data)
    assert torch.equal(out, out.bfloat16().float())
