"""Tools that a developer's machine may lack, and CI may not."""

import importlib
import os

import pytest


def need(present, what):
    if not present:
        if os.environ.get("CI"):
            pytest.fail(f"this test needs {what}, and CI may not skip it")
        pytest.skip(f"needs {what}")


def pyg_extension(name):
    """Imports pyg_lib or torch_sparse, which only the environment of .ci/oldest has to have."""
    if os.environ.get("GPUSAMPLE_TEST_PYG"):
        return importlib.import_module(name)
    return pytest.importorskip(name)
