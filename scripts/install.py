"""Install torch, then this checkout with the CuPy build that matches, into the running Python."""

import argparse
import importlib.metadata
import shlex
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CUPY_BUILDS = {"cuda12": "cupy-cuda12x", "cuda13": "cupy-cuda13x"}


def choose_extras(torch_cuda: str, dev: bool, platform: str) -> list[str]:
    """Return the extras to install. `torch_cuda` is `torch.version.cuda`, or empty without CUDA."""
    extras = ["dev"] if dev else ["ogb", "tables"]
    matching = f"cuda{torch_cuda.partition('.')[0]}"
    if matching in CUPY_BUILDS:
        return [*extras, matching]
    if dev and platform == "linux":  # the tests compile every kernel, which needs no GPU
        return [*extras, "cuda13", "nvrtc"]
    return extras


def builds_to_remove(installed: set[str], extras: list[str]) -> set[str]:
    """Return the CuPy builds to uninstall. Builds share their files, so only one can stay."""
    wanted = {CUPY_BUILDS[extra] for extra in extras if extra in CUPY_BUILDS}
    present = installed & set(CUPY_BUILDS.values())
    return present if wanted and present - wanted else set()


def pip(*arguments: str) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", *arguments]):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="torch>=2.7", help="pip's arguments for torch")
    parser.add_argument("--dev", action="store_true", help="add what the tests need")
    args = parser.parse_args()

    pip("install", *shlex.split(args.torch))
    ask = [sys.executable, "-W", "ignore", "-c", "import torch; print(torch.version.cuda or '')"]
    torch_cuda = subprocess.check_output(ask, text=True).strip()
    extras = choose_extras(torch_cuda, args.dev, sys.platform)

    installed = {package.name.replace("_", "-") for package in importlib.metadata.distributions()}
    if stale := builds_to_remove(installed, extras):
        pip("uninstall", "--yes", *stale)
    pip("install", "--editable", f"{CHECKOUT}[{','.join(extras)}]")
    if torch_cuda and not torch_cuda.startswith(("12.", "13.")):
        print(f"Sampling stays on the CPU: it needs torch with CUDA 12 or 13, not {torch_cuda}.")


if __name__ == "__main__":
    main()
