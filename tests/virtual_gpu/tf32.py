"""TF32: matrix products and cuDNN's convolutions that keep 10 bits of their inputs' mantissas.

The libraries choose a kernel by shape, so a row's result depends on how many rows come with it.
"""

import torch

_FEWEST_ROWS = 16  # for which tensor cores are used here
_FACTORS = {
    "mm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "convolution": ("input", "weight"),
}


def _allowed(name):
    backends = torch.backends
    by_cudnn = name == "convolution" and backends.cudnn.enabled
    if hasattr(backends, "fp32_precision"):  # from torch 2.9
        return (backends.cudnn.conv if by_cudnn else backends.cuda.matmul).fp32_precision == "tf32"
    return (backends.cudnn if by_cudnn else backends.cuda.matmul).allow_tf32


def shortened(name, arguments):
    """Return the arguments of an operator that TF32 changes, by name."""
    factors = {key: arguments[key] for key in _FACTORS.get(name, ())}
    first = next(iter(factors.values()), None)
    if first is None or first.dtype != torch.float32 or len(first) < _FEWEST_ROWS:
        return {}
    if not _allowed(name):
        return {}
    return {key: (t.view(torch.int32) & -(2**13)).view(t.dtype) for key, t in factors.items()}
