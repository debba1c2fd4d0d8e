import pytest

from virtual_gpu import VirtualGPU


@pytest.fixture(autouse=True)
def _every_test_here(needs_compiler):
    """All of these tests build kernels."""


@pytest.fixture
def gpu():
    with VirtualGPU(memory=2**24, count=2) as gpu:
        yield gpu
