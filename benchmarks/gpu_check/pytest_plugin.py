"""A pytest plugin for a machine that lacks packages, and whose time may run out."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from benchmarks.harness.environment import missing_package

# The files whose tests compare a GPU's results with the CPU's or with a plain reference.
EQUALITY_TESTS = (
    "test_sampling.py",
    "test_rare_paths.py",
    "test_subgraph_types.py",
    "test_padding.py",
    "test_links.py",
    "test_sums.py",
    "test_activation.py",
)


class _Module(pytest.Module):
    """A test file that is skipped if it imports a missing package. Other errors stay errors."""

    def collect(self) -> Any:
        try:
            return super().collect()
        except self.CollectError as error:
            if package := missing_package(error):
                pytest.skip(_reason(self.path.name, package), allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module:
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Skip a test that turns out to need a package that is not installed."""
    try:
        return (yield)
    except Exception as error:
        if package := missing_package(error):
            pytest.skip(_reason(item.name.partition("[")[0], package))
        raise


pytest_runtest_setup = pytest_runtest_call  # a fixture may need one too


def _reason(test: str, package: str) -> str:
    return f"{test} needs {package}, which is not installed"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--equality", action="store_true", help="run only the equality tests")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    if config.getoption("equality") and collection_path.match("test_*.py"):
        return None if collection_path.name in EQUALITY_TESTS else True
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    places = {name: place for place, name in enumerate(EQUALITY_TESTS)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
