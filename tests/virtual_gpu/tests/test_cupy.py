"""The CuPy stand-in: modules, argument packing, and the memory a kernel may touch."""

import ctypes
import importlib
import sys
import types

import numpy as np
import pytest
import torch

from virtual_gpu import KernelError, NotModelledError, StreamError, VirtualGPU, fake_cupy

from .launcher import COPY, copy, get_kernel, launch, longs

KERNELS = """
struct Slice { const long long* data; int offset; };
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(64) name##_kernel
KERNEL(scalars)(double* out, long long a, int b, double c, float d, bool e, const int* null) {
  *out = a + b + c + d + e + (null != nullptr);
}
KERNEL(from_struct)(Slice slice, long long* out) { *out = slice.data[slice.offset]; }
KERNEL(from_table)(const long long* const* table, long long* out) { *out = table[0][3]; }
"""
SLICE = np.dtype([("data", np.uint64), ("offset", np.int32)], align=True)
SCALARS = (2**40, np.int32(-1), 0.5, np.float32(0.25), True, None)


@pytest.fixture
def cupy(gpu):
    return importlib.import_module("cupy")


def test_scalars_are_packed_as_cupy_does(gpu):
    out = torch.zeros(1, dtype=torch.float64, device="cuda")
    launch(KERNELS, "scalars_kernel", 1, 1, out, *SCALARS)
    assert out.item() == 2**40 + 0.75


def test_packing_agrees_with_the_real_cupy():
    real = pytest.importorskip("cupy._core._scalar")
    struct = np.array([(7, 5)], [("data", np.uint64), ("offset", np.int64)])[0]
    for value in (-1, 2**63, 0.5, True, np.int32(-2), np.uint8(3), np.float32(0.25), struct):
        ours, theirs = fake_cupy._pack(value), real.CScalar(value)
        assert ours.tobytes() == ctypes.string_at(theirs.ptr, ours.itemsize)
    for value in (torch.ones(1), ctypes.c_void_p(8), "text"):
        for pack in (fake_cupy._pack, real.CScalar):
            with pytest.raises(TypeError):
                pack(value)
    with VirtualGPU():
        assert importlib.import_module("cupy") is fake_cupy.MODULES["cupy"]
    assert importlib.import_module("cupy._core._scalar") is real


@pytest.mark.parametrize(
    ("position", "value"), [(0, np.int32(1)), (0, 1.0), (1, 1), (2, 1), (3, 1.0), (4, 1)]
)
def test_a_mismatched_argument_raises(gpu, position, value):
    scalars = [value if index == position else old for index, old in enumerate(SCALARS)]
    with pytest.raises(KernelError, match=f"argument {position + 1} is"):
        launch(KERNELS, "scalars_kernel", 1, 1, longs(), *scalars)


def test_bad_launches_raise(gpu):
    kernel, values = get_kernel(COPY, "copy"), longs()
    pointers = (values.data_ptr(),) * 2
    with pytest.raises(KernelError, match="takes 2 arguments, got 1"):
        kernel((1,), (1,), pointers[:1])
    for bad in (values, np.zeros(2)):
        with pytest.raises(TypeError):
            kernel((1,), (1,), (bad, bad))
    with pytest.raises(TypeError, match="tuple"):
        kernel(1, 1, pointers)
    for grid, block in [((1,), (1025,)), ((1, 65536), (1,))]:
        with pytest.raises(KernelError, match="invalid configuration"):
            kernel(grid, block, pointers)
    with pytest.raises(KernelError, match="NOT_FOUND"):
        get_kernel(COPY, "missing")


def test_an_empty_grid_runs_one_block(gpu):
    values, out = longs(), longs() * 0
    launch(COPY, "copy", 0, 8, values, out)
    assert torch.equal(values, out)


def test_a_struct_is_passed_by_value(gpu):
    values, out = longs(), longs(1)
    array = np.array([(values.data_ptr(), 5)], SLICE)
    for argument in (array, array[0]):
        launch(KERNELS, "from_struct_kernel", 1, 1, argument, out.zero_())
        assert out.item() == 5
    del values
    with pytest.raises(KernelError, match=r"kernel\.cu:7,.*freed memory"):
        launch(KERNELS, "from_struct_kernel", 1, 1, array, out)


def test_a_pointer_may_point_inside_a_tensor(gpu):
    values, host_values, out = longs(), longs(device="cpu"), longs(1)
    table = torch.tensor([values.data_ptr(), host_values.data_ptr()], device="cuda")
    launch(KERNELS, "from_table_kernel", 1, 1, table, out)
    assert out.item() == 3
    with pytest.raises(KernelError, match=r"kernel\.cu:8,.*pageable host memory"):
        launch(KERNELS, "from_table_kernel", 1, 1, table[1:], out)


def test_defines_and_name_expressions(cupy):
    code = "template <class T, int N> __global__ void put(T* out) { *out = N * SCALE; }"
    module = cupy.RawModule(code=code, options=("-DSCALE=7",), name_expressions=["put<long, 3>"])
    out = longs(1)
    module.get_function("put<long, 3>")((1,), (1,), (out.data_ptr(),))
    assert out.item() == 21


@pytest.mark.parametrize("check", [True, False])
def test_a_kernel_that_reads_unreachable_memory_raises(check):
    with VirtualGPU(count=2, check=check):
        out = longs()
        with pytest.raises(KernelError, match="pageable host memory"):
            copy(longs(device="cpu"), out)
        with pytest.raises(KernelError, match="another device's memory"):
            copy(longs(device="cuda:1"), out)
        with pytest.raises(KernelError, match="freed memory"):
            copy(longs().data_ptr(), out)


def test_a_new_tensor_does_not_hide_a_dangling_pointer(gpu):
    for _ in range(50):
        dangling = longs(4096).data_ptr()
        successor = longs(4096)  # malloc would often give it the same address
        assert successor.data_ptr() != dangling
        assert successor[-1] == 4095


def test_a_kernel_that_follows_a_null_pointer_raises(gpu):
    with pytest.raises(KernelError, match=r"kernel\.cu:2,.*null pointer"):
        copy(longs(0), longs())


def test_pinned_and_registered_memory(cupy):
    out, host = longs(), longs(device="cpu") + 1
    cudart, attributes = torch.cuda.cudart(), cupy.cuda.runtime.pointerGetAttributes
    pinned = host.pin_memory()
    copy(pinned, out)
    assert out.tolist() == host.tolist()
    assert [attributes(t.data_ptr()).type for t in (host, pinned, out)] == [0, 1, 2]

    torch.cuda.check_error(cudart.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert cudart.cudaHostRegister(host.data_ptr(), host.nbytes, 0) == 712
    assert host.is_pinned()
    copy(attributes(host.data_ptr()).devicePointer, out)
    torch.cuda.synchronize()
    assert cudart.cudaHostUnregister(host.data_ptr()) == cudart.cudaError.success
    with pytest.raises(KernelError, match="pageable"):
        copy(host, out)


def test_cupy_does_not_follow_the_torch_stream(cupy):
    kernel = cupy.RawKernel(COPY, "copy")
    with torch.cuda.stream(torch.cuda.Stream()):
        values, out = longs(), longs()
        arguments = (1,), (8,), (values.data_ptr(), out.data_ptr())
        with pytest.raises(StreamError, match=r"kernel copy .* on the default stream"):
            kernel(*arguments)
        with pytest.deprecated_call():
            stream = cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream)
        kernel(*arguments, stream=stream)


def test_launch_uses_the_current_device(cupy):
    values, out = longs(device="cuda:1"), longs(device="cuda:1")
    with cupy.cuda.Device(1):
        assert torch.cuda.current_device() == 1
        copy(values, out)
    with pytest.deprecated_call():
        foreign = cupy.cuda.ExternalStream(torch.cuda.Stream(1).cuda_stream)
    with pytest.raises(KernelError, match="invalid resource handle"):
        get_kernel(COPY, "copy")((1,), (1,), (0, 0), stream=foreign)


def test_other_cupy_calls_raise_as_not_modelled(cupy):
    for attempt in (
        lambda: cupy.zeros,
        lambda: cupy.cuda.runtime.malloc,
        lambda: cupy.cuda.Stream(),
        lambda: cupy.RawModule(path="kernels.cubin"),
        lambda: cupy.RawKernel(COPY, "copy", options=("-rdc=true",)).compile(),
        lambda: get_kernel(COPY, "copy")((1,), (1,), (0, 0), shared_mem=64),
        lambda: get_kernel(COPY, "copy")((1,), (8, 8), (0, 0)),
    ):
        with pytest.raises(NotModelledError):
            attempt()


def test_a_module_that_has_imported_cupy_follows_the_block(monkeypatch):
    real, user = pytest.importorskip("cupy"), types.ModuleType("user")
    user.cupy = real
    monkeypatch.setitem(sys.modules, "user", user)
    with VirtualGPU():
        assert user.cupy is sys.modules["cupy"] is not real
    assert user.cupy is real
