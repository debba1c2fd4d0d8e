"""Build the sampler that PyG's loaders need, to be taken along to a machine with no network.

It builds pyg-lib from the source that --pyg-lib names, since PyPI has none. Without one, or if that
fails, it builds torch-sparse and torch-scatter from PyPI's source archives. Only their CPU halves
are built, into a folder of .pyg-sampler/, where `python -m benchmarks.gpu_check` finds them. The
other machine needs the same Python, torch and processor type, and a libc at least as new.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

HOME = Path(__file__).resolve().parents[1] / ".pyg-sampler"
TORCH_SPARSE = ("torch-sparse==0.6.18", "torch-scatter==2.1.2")  # the first imports the second
_TARGET = """
import json, platform, sys, torch
print(json.dumps({
    "python": sys.implementation.cache_tag,
    "torch": torch.__version__.partition("+")[0],
    "machine": platform.machine(),
}))
"""
# A build for the wrong torch fails only when it is loaded.
_LOADS = {
    "pyg-lib": "import torch, pyg_lib; torch.ops.pyg.neighbor_sample",
    "torch-sparse": "import torch, torch_sparse; torch.ops.torch_sparse.neighbor_sample",
}


def with_torch(python: str, version: str, scratch: Path) -> str:
    """A Python that has this torch. The one given stays as it is, and lends what it has."""
    subprocess.run([python, "-m", "venv", "--system-site-packages", scratch / "venv"], check=True)
    made = str(scratch / "venv" / "bin" / "python")
    needs = f"torch=={version}", "setuptools", "wheel", "ninja", "scipy"
    subprocess.run([made, "-m", "pip", "install", *needs], check=True)
    return made


def build(python: str, sampler: str, sources: Sequence[str], folder: Path, jobs: int) -> bool:
    """Whether `folder` now holds a sampler that loads."""
    variables = os.environ | {
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "FORCE_ONLY_CPU": "1",
        "FORCE_CUDA": "0",
        "MAX_JOBS": str(jobs),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs),
        "CXXFLAGS": f"{os.environ.get('CXXFLAGS', '')} -O3 -DNDEBUG -g0",  # symbols are too large
        "PYTHONPATH": str(folder),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    # pip's cache would hand out a wheel that was built for another torch.
    install = ["install", "--no-cache-dir", "--no-binary", ":all:", "--no-build-isolation"]
    install += ["--no-deps", "--no-compile", "--target", str(folder), *sources]
    commands = [python, "-m", "pip", *install], [python, "-c", _LOADS[sampler]]
    return not any(subprocess.call(command, env=variables) for command in commands)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--python", default=sys.executable, help="the interpreter to build for (default: this one)")
    add("--torch", metavar="VERSION", help="fetched for the build (default: the interpreter's own)")
    add("--pyg-lib", metavar="SOURCE", help="a folder, an archive or a URL, as pip takes them")
    add("--jobs", type=int, default=1, help="compilers at a time, 2 GiB each (default: 1)")
    add("--into", type=Path, default=HOME, metavar="DIR", help="default: .pyg-sampler")
    args = parser.parse_args(argv)
    if (python := shutil.which(args.python)) is None:
        parser.error(f"--python {args.python} is not a program")
    if args.jobs < 1:
        parser.error(f"--jobs must be 1 or more, not {args.jobs}")
    choices = {"pyg-lib": [args.pyg_lib]} if args.pyg_lib else {}

    with tempfile.TemporaryDirectory(prefix="pyg-sampler-") as name:
        try:
            python = with_torch(python, args.torch, Path(name)) if args.torch else python
            target = json.loads(subprocess.check_output([python, "-W", "ignore", "-c", _TARGET]))
        except subprocess.CalledProcessError:
            parser.error(f"there is no torch for {args.python}; name a version that pip finds")
        for sampler, sources in (choices | {"torch-sparse": list(TORCH_SPARSE)}).items():
            print(f"Building {sampler} for {target}", flush=True)
            if build(python, sampler, sources, built := Path(name, sampler), args.jobs):
                break
            print(f"{sampler} could not be built.", file=sys.stderr)
        else:
            return 1
        folder = args.into / "{python}-torch-{torch}-{machine}".format(**target)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(built, folder)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{sampler} is in {folder} ({size / 2**20:.1f} MiB).")
    return 0


if __name__ == "__main__":
    sys.exit(main())
