"""The command-line options that the benchmarks and `gpu_check` share."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from gpusample.core.graph import CPU
from gpusample.io.ogb import DEFAULT_ROOT

SMALLEST_SCALE = 0.0001  # of the products twin


@dataclass(frozen=True)
class Options:
    """The settings of one run, which every suite receives."""

    scale: float
    root: Path  # of OGB's datasets and the cached graphs
    download: bool
    device: torch.device  # where batches must arrive
    rounds: int
    seconds: float  # of one contender's turn in a round
    processes: int  # for each measure that needs a fresh one
    npz: tuple[Path, ...]
    torch_sparse: Path | None = None  # torch-sparse's source archive
    graphbolt: Path | None = None  # the environment that has DGL
    whole_epoch: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def back_ends(self) -> list[torch.device]:
        return [self.device, CPU] if self.on_gpu else [CPU]

    def scaled(self, size: int, least: int = 100) -> int:
        """Return `size` times the run's scale, and no less than `least`."""
        return max(least, round(size * self.scale))


def scale(text: str) -> float:
    if not SMALLEST_SCALE <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be {SMALLEST_SCALE} or more, not {text}")
    return float(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
    return float(text)


def absolute(text: str) -> Path:
    """Return a path that also holds in a child process, which starts in the checkout."""
    return Path(text).expanduser().resolve()


def file(text: str) -> Path:
    if not (path := absolute(text)).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return path


def add_inputs(parser: argparse.ArgumentParser) -> None:
    """Add the options that name real graphs and torch-sparse's source."""
    add = parser.add_argument
    about = f"OGB's datasets; graphs are cached in its benchmarks/ (default: {DEFAULT_ROOT})"
    add("--root", type=absolute, default=absolute(DEFAULT_ROOT), metavar="DIR", help=about)
    add("--npz", type=file, nargs="+", default=[], metavar="FILE", help="real graphs to train on")
    add("--download", action="store_true", help="fetch ogbn-products if it is not under --root")
    about = "torch-sparse's source archive, for a machine with no network"
    add("--torch-sparse", type=file, metavar="ARCHIVE", help=about)
