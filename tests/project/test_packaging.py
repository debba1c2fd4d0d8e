"""What gets installed, and which CuPy build comes with it."""

import configparser
import runpy
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

CHECKOUT = Path(__file__).parents[2]
INSTALL = runpy.run_path(str(CHECKOUT / "scripts/install.py"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """An unpacked wheel, built from the sdist so that a file missing from either one shows."""
    folder = tmp_path_factory.mktemp("dist")
    (sdist,) = SdistBuilder(str(CHECKOUT)).build(directory=str(folder))
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "source", filter="data")
    (source,) = (folder / "source").iterdir()
    (wheel,) = WheelBuilder(str(source)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def listing(folder):
    files = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in files if path.is_file()}


def test_the_wheel_holds_the_package_and_the_kernels(site):
    kernels = {f"kernels/{name}" for name in listing(CHECKOUT / "kernels")}
    assert any(name.endswith(".cu") for name in kernels)
    assert listing(site / "gpusample") == listing(CHECKOUT / "gpusample") | kernels | {"py.typed"}
    (metadata,) = set(site.iterdir()) - {site / "gpusample"}
    assert (metadata / "licenses/LICENSE").is_file()


def test_the_installed_package_has_its_command_and_finds_its_kernels(site):
    entry_points = configparser.ConfigParser()
    entry_points.read(site.glob("*.dist-info/entry_points.txt"))
    script = f"""
import pkgutil
from gpusample.backends.cuda import sources
assert callable(pkgutil.resolve_name({entry_points["console_scripts"]["gpusample"]!r}))
print(sources.FOLDER)
"""
    found = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)
    assert Path(found.strip()).samefile(site / "gpusample/kernels")


@pytest.mark.parametrize(
    ("torch_cuda", "dev", "platform", "extras"),
    [
        ("12.8", False, "linux", ["ogb", "tables", "cuda12"]),
        ("12.6", True, "linux", ["dev", "cuda12"]),
        ("13.0", True, "linux", ["dev", "cuda13"]),
        ("11.8", False, "linux", ["ogb", "tables"]),
        ("", False, "linux", ["ogb", "tables"]),
        ("", True, "linux", ["dev", "cuda13", "nvrtc"]),
        ("", True, "darwin", ["dev"]),
    ],
)
def test_the_cupy_build_follows_torch(torch_cuda, dev, platform, extras):
    assert INSTALL["choose_extras"](torch_cuda, dev, platform) == extras


@pytest.mark.parametrize(
    ("installed", "removed"),
    [
        ({"numpy", "cupy-cuda12x"}, set()),
        ({"numpy", "cupy-cuda13x"}, {"cupy-cuda13x"}),
        ({"cupy-cuda12x", "cupy-cuda13x"}, {"cupy-cuda12x", "cupy-cuda13x"}),
    ],
)
def test_two_cupy_builds_never_stay_together(installed, removed):
    assert INSTALL["builds_to_remove"](installed, ["dev", "cuda12"]) == removed
