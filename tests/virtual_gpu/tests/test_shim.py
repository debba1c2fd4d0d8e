"""The CUDA built-ins that kernels can use."""

import numpy as np
import pytest
import torch

from virtual_gpu import CompileError, KernelError

from .launcher import launch, longs

# Evaluated by thread t of 64.
EXPRESSIONS = {
    "__popcll(~0ull << t)": lambda t: 64 - t,
    "__ffsll(1ull << t)": lambda t: t + 1,
    "__clzll((1ull << t) - 1)": lambda t: 64 - t,
    "__syncthreads_count(t % 4 == 0)": lambda t: 16,
    "__syncthreads_or(t == 63) + 2 * __syncthreads_or(0)": lambda t: 1,
    "__syncthreads_and(t < 63) + 2 * __syncthreads_and(1)": lambda t: 2,
    "__reduce_add_sync(~0u, t - 40)": lambda t: -784 if t < 32 else 240,
    "__reduce_min_sync(~0u, t - 40)": lambda t: -40 if t < 32 else -8,
    "__reduce_max_sync(~0u, unsigned(t - 40))": lambda t: 2**32 - (9 if t < 32 else 1),
    "__reduce_or_sync(t & 16 ? 0xffff0000 : 0xffff, t)": lambda t: t | 15,
    "__shfl_down_sync(~0u, t, 2, 8)": lambda t: t + 2 if t % 8 < 6 else t,
    "__shfl_xor_sync(~0u, t, 5)": lambda t: t ^ 5,
    "__any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t < 40)": lambda t: 2 if t < 32 else 1,
}


def kernel(parameters, body):
    return f'extern "C" __global__ void run({parameters}) {{ int t = threadIdx.x;\n{body}\n}}'


def test_cuda_intrinsics_give_the_right_values(gpu):
    body = "\n".join(f"out[{row} * 64 + t] = {code};" for row, code in enumerate(EXPRESSIONS))
    out = torch.empty(len(EXPRESSIONS), 64, dtype=torch.int64, device="cuda")
    launch(kernel("long long* out", body), "run", 1, 64, out)
    for (code, expected), row in zip(EXPRESSIONS.items(), out.tolist(), strict=True):
        assert row == [expected(t) for t in range(64)], code


def test_cuda_atomics_give_the_right_values(gpu):
    cells = torch.tensor([-1, 100], dtype=torch.int32, device="cuda")
    body = "atomicAnd(cells, ~(1 << t)); atomicSub(cells + 1, 2);"
    launch(kernel("int* cells", body), "run", 2, 8, cells)
    assert cells.tolist() == [-256, 68]


def test_an_atomic_that_cuda_lacks_does_not_compile(gpu):
    with pytest.raises(CompileError, match=r"kernel\.cu:2"):
        launch(kernel("long long* cell", "atomicAdd(cell, 1ll);"), "run", 1, 1, longs())


def test_three_dimensional_grid(gpu):
    body = """int cell = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
              out[cell] = 100 * blockIdx.z + 10 * blockIdx.y + blockIdx.x;"""
    out = longs(24)
    launch(kernel("long long* out", body), "run", (2, 3, 4), 1, out)
    assert out.tolist() == [100 * z + 10 * y + x for z, y, x in np.ndindex(4, 3, 2)]


@pytest.mark.parametrize(
    "statement",
    [
        "((int2*)to)[t] = ((const int2*)from)[t];",
        "uint2 v = __ldcg((const uint2*)from + t); ((uint2*)to)[t] = make_uint2(v.x, v.y);",
        "__stcs((int4*)to + t, __ldcs((const int4*)from + t));",
        "((uint4*)to)[t] = __ldg((const uint4*)from + t);",
        "((longlong2*)to)[t] = ((const longlong2*)from)[t];",
    ],
)
def test_vector_access_must_be_aligned(gpu, statement):
    source = kernel("const int* from, int* to", statement)
    values = longs(32).int()
    out = torch.zeros_like(values)
    launch(source, "run", 1, 4, values, out)
    assert out[:8].tolist() == list(range(8))
    for arguments in [(values[1:], out), (values, out[1:])]:
        with pytest.raises(KernelError, match=r"kernel\.cu:2,.*misaligned"):
            launch(source, "run", 1, 4, *arguments)


def test_neighbouring_bytes_do_not_race(gpu):
    flags = torch.zeros(64, dtype=torch.uint8, device="cuda")
    body = "__shared__ char s[64]; s[t] = t; __syncthreads(); flags[t] += s[63 - t];"
    launch(kernel("char* flags", body), "run", 1, 64, flags)
    assert flags.tolist() == list(range(63, -1, -1))


def test_local_and_constant_arrays(gpu):
    body = """static const int steps[] = {3, 1, 4, 1}; long long local[40] = {};
              for (int i = 0; i <= t; ++i) local[i] = steps[i % 4];
              out[t] = local[t] + local[t + 1];"""
    out = longs()
    launch(kernel("long long* out", body), "run", 1, 8, out)
    assert out.tolist() == [3, 1, 4, 1] * 2


def test_a_line_directive_names_the_file(gpu):
    with pytest.raises(KernelError, match=r"sample\.cu:7,.*__trap"):
        launch(kernel("", '#line 7 "sample.cu"\n__trap();'), "run", 1, 1)
