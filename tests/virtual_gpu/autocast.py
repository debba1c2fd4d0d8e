"""The operators that CUDA's autocast runs in float32, and the CPU's in their input's dtype."""

import contextlib
import functools

import torch

from .memory import HOST
from .tensors import device_of

# The overloads that layers use, from ATen/autocast_mode.h.
_IN_FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm
    cosine_similarity dist pdist renorm logsumexp norm.Scalar norm.ScalarOpt_dim softmax.int
    log_softmax.int cumprod cumsum linalg_vector_norm sum sum.dim_IntList"""
_KEY = torch._C.DispatchKey.AutocastCPU


@contextlib.contextmanager
def widening_as_on_cuda():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _IN_FLOAT32.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(op, functools.partial(_run, op), _KEY.name)
        yield


def _run(op, *args, **kwargs):
    with (
        torch._C.DisableTorchFunction(),
        torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)),
    ):
        has_dtype = any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values()))
        if not has_dtype and device_of(args) != HOST:
            args = [_widened(arg) for arg in args]
        return op(*args, **kwargs)


def _widened(arg):
    is_half = isinstance(arg, torch.Tensor) and arg.dtype in (torch.float16, torch.bfloat16)
    return arg.float() if is_half else arg
