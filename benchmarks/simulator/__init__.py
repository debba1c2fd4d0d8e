"""Runs the kernels' real PTX on GPGPU-Sim. docs/simulator.md says what that shows and needs."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))  # for the virtual GPU
