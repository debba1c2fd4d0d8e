"""Building the two files of torch-sparse that PyG's loaders need, if no sampler is installed."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch_geometric.typing

VERSION = "0.6.18"
VARIABLE = "GPUSAMPLE_BENCHMARK_SAMPLER"  # tells a child process which library its parent loaded
_SHA256 = "2f14c510a6e93f404c6ea357210615b3c15a71731f9dbd86f25434e34fb5a741"
_SOURCES = "csrc/neighbor_sample.cpp", "csrc/cpu/neighbor_sample_cpu.cpp"
_TORCH = Path(torch.__file__).parent


class UnavailableError(Exception):
    """This machine lacks the compiler or the archive."""


def library_under(root: Path) -> Path:
    """Return the path of the built library under the data folder `root`."""
    return root / "benchmarks" / f"torch-sparse-{VERSION}-for-torch-{torch.__version__}.so"


def load(library: Path) -> None:
    """Make PyG sample with a built library, in this process and in its children."""
    torch.ops.load_library(library)
    torch_geometric.typing.WITH_TORCH_SPARSE = True
    os.environ[VARIABLE] = str(library)


def build(archive: Path | None, library: Path) -> None:
    """Compile `library` from torch-sparse's source archive, which pip downloads if it is None."""
    if (compiler := shutil.which(os.environ.get("CXX", "c++"))) is None:
        raise UnavailableError("It needs a C++ compiler, as c++ on PATH or in CXX.")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=library.parent) as name:
        scratch = Path(name)
        source = _unpack(archive or _download(scratch), scratch / "source")
        includes = [_TORCH / "include", _TORCH / "include/torch/csrc/api/include"]
        includes.append(source / "third_party/parallel-hashmap")
        flags = ["-std=c++20", "-O3", "-DNDEBUG", "-fPIC", *(f"-I{path}" for path in includes)]
        flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")

        def compile_file(file: str) -> Path:
            output = scratch / f"{Path(file).stem}.o"
            subprocess.run([compiler, *flags, "-w", "-c", source / file, "-o", output], check=True)
            return output

        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(compile_file, _SOURCES))
        links = f"-L{_TORCH / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10"
        built = scratch / library.name
        subprocess.run([compiler, "-shared", *objects, *links, "-o", built], check=True)
        built.replace(library)


def _download(folder: Path) -> Path:
    """Download the source archive into `folder`, and return its path.

    pip checks the hash before it runs the archive's setup.py, which imports torch.
    """
    wanted = folder / "requirements.txt"
    wanted.write_text(f"torch-sparse=={VERSION} --hash=sha256:{_SHA256}\n", "utf-8")
    options = ["--no-deps", "--no-binary=:all:", "--no-build-isolation", "--retries=0"]
    command = [sys.executable, "-m", "pip", "download", *options, f"-r{wanted}", f"-d{folder}"]
    if subprocess.call(command):
        raise UnavailableError(
            f"pip could not download torch-sparse {VERSION}. Bring its source archive, "
            f"torch_sparse-{VERSION}.tar.gz, and name it with --torch-sparse."
        )
    return next(folder.glob("*.tar.gz"))


def _unpack(archive: Path, folder: Path) -> Path:
    """Unpack the archive, and return the folder that holds `csrc`."""
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
    for source in folder.glob("*"):
        if all((source / file).is_file() for file in _SOURCES):
            return source
    raise ValueError(f"{archive} is not torch-sparse's source archive: it has no {_SOURCES[0]}")
