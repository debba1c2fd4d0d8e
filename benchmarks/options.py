"""What a run was asked for."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from gpusample.core.devices import CPU

SMALLEST_SCALE = 0.0001  # of the twin


@dataclass(frozen=True)
class Options:
    scale: float
    root: Path  # of OGB's datasets and the cached graphs
    download: bool
    device: torch.device  # where batches must arrive
    rounds: int
    seconds: float  # of one contender's turn in a round
    processes: int  # for each measure that needs a fresh one
    npz: tuple[Path, ...]

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def back_ends(self) -> list[torch.device]:
        return [self.device, CPU] if self.on_gpu else [CPU]

    def scaled(self, size: int, least: int = 100) -> int:
        return max(least, round(size * self.scale))


def scale(text: str) -> float:
    if not SMALLEST_SCALE <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be {SMALLEST_SCALE} or more, not {text}")
    return float(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
    return float(text)
