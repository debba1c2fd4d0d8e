"""Tools that a developer's machine may lack, and CI may not."""

import os

import pytest


def need(present, what):
    if not present:
        if os.environ.get("CI"):
            pytest.fail(f"this test needs {what}, and CI may not skip it")
        pytest.skip(f"needs {what}")
