"""A pytest plugin for a machine that lacks packages, and whose time may run out."""

import importlib.util
from pathlib import Path
from typing import Any

import pytest

# The files whose tests compare a GPU's batches with the CPU's or with a plain Python sampler's.
EQUALITY_TESTS = (
    "test_sampling.py",
    "test_rare_paths.py",
    "test_subgraph_types.py",
    "test_padding.py",
    "test_links.py",
)


class _Module(pytest.Module):
    """Is skipped if it imports a package that is not installed. Any other error stays one."""

    def collect(self) -> Any:
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name:
                package = cause.name.partition(".")[0]
                if importlib.util.find_spec(package) is None:
                    reason = f"{self.path.name} needs {package}, which is not installed"
                    pytest.skip(reason, allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module:
    return _Module.from_parent(parent, path=module_path)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--equality", action="store_true", help="run only the equality tests")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    if config.getoption("equality") and collection_path.match("test_*.py"):
        return collection_path.name not in EQUALITY_TESTS or None
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    places = {name: place for place, name in enumerate(EQUALITY_TESTS)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
