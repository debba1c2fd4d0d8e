"""GPGPU-Sim, through driver.cpp: a simulated GPU that launches PTX and counts what it costs."""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.simulator.ptx import Compiler, Entry

LIBRARY, CONFIG = "driver.so", "source/configs/tested-cfgs/SM7_QV100/gpgpusim.config"
NVRTC, PTXAS = "cuda/lib/libnvrtc.so.12", "cuda/bin/ptxas"
_SECTOR = 32
# Counts of sectors in the simulator's log, where they run on from launch to launch.
_TOTALS = {"dram_read": r"\bn_rd(?:_L2_A)?", "dram_written": r"\bn_(?:write|wr_bk)"}
Memory = dict[int, np.ndarray]  # bytes, by rising device address


class Chip(NamedTuple):
    """A V100, or a part of one: its SMs, L2 cache and DRAM shrink alike."""

    share: int = 1  # 16 is a sixteenth
    large_l2: bool = False  # 40 MB for the whole chip, as on an A100, in place of 6 MB

    @property
    def processors(self) -> int:
        return 80 // self.share

    @property
    def channels(self) -> int:
        return 32 // self.share

    @property
    def dram_bytes_per_cycle(self) -> float:
        return self.channels * _SECTOR * 850 / 1132  # the memory's clock over the cores'

    def settings(self) -> list[str]:
        lines = ["-gpgpu_kernel_launch_latency 0", "-enable_ptx_file_line_stats 0"]
        lines += [f"-gpgpu_n_clusters {self.processors}", f"-gpgpu_n_mem {self.channels}"]
        if self.channels < 8:  # the stock hash of addresses to L2 slices needs 16 of them
            lines.append("-gpgpu_memory_partition_indexing 0")
        if self.large_l2:
            lines.append("-gpgpu_cache:dl2 S:64:128:80,L:B:m:L:P,A:192:4,32:0,32")
        return lines


class Simulator:
    """One for each process, since GPGPU-Sim keeps its state in globals."""

    def __init__(self, home: Path, chip: Chip, compiler: Compiler) -> None:
        self.chip, self._compiler = chip, compiler
        self._scratch = tempfile.TemporaryDirectory(prefix="gpusample-simulator-")
        self._folder = Path(self._scratch.name)
        settings = [(home / CONFIG).read_text(), *chip.settings(), ""]
        (self._folder / "gpgpusim.config").write_text("\n".join(settings))
        self._library = ctypes.CDLL(str(home / LIBRARY))
        self._library.launch.restype = ctypes.c_uint64
        self._modules: dict[tuple[str, tuple[str, ...]], dict[str, Entry]] = {}
        self._totals: Counter[str] = Counter()

    def load(self, code: str, options: tuple[str, ...]) -> dict[str, Entry]:
        if (code, options) not in self._modules:
            path = self._folder / f"_m{len(self._modules)}.ptx"
            self._modules[code, options] = self._compiler.compile(code, options, path)
            with self._at_home():
                self._library.load(path.name.encode())
            if error := re.search(r".*Syntax error(.*\n){0,4}", self._log()):  # it would go on
                raise RuntimeError(f"the simulator cannot read this PTX:\n{error[0]}")
        return self._modules[code, options]

    def launch(
        self,
        entry: Entry,
        shape: tuple[int, int, int],
        arguments: Sequence[np.ndarray],
        memory: Memory,
        timed: bool,
    ) -> Counter[str]:
        """Runs a grid of (x, y, threads). If it is `timed`, blocks run concurrently."""
        regions = np.array([(at, len(a), a.ctypes.data) for at, a in memory.items()], np.uint64)
        with self._at_home():
            instructions = self._library.launch(
                entry.name.encode(),
                (ctypes.c_int * 5)(*shape, entry.registers, entry.shared_bytes),
                (ctypes.c_void_p * len(arguments))(*(value.ctypes.data for value in arguments)),
                ctypes.c_void_p(regions.ctypes.data),
                len(regions),
                timed,
            )
        return Counter(launches=1, instructions=instructions, **(self._costs() if timed else {}))

    def _log(self) -> str:
        """What the last call printed."""
        return (self._folder / "log").read_text(errors="replace")

    def _costs(self) -> dict[str, int]:
        log = self._log()

        def total(name: str) -> int:
            return sum(map(int, re.findall(name + r" ?= ?(\d+)", log)))

        before = self._totals
        self._totals = Counter({key: _SECTOR * total(name) for key, name in _TOTALS.items()})
        return {"cycles": total("gpu_sim_cycle"), **(self._totals - before)}

    @contextlib.contextmanager
    def _at_home(self) -> Iterator[None]:
        """The simulator works in the current folder, and prints its counters."""
        sys.stdout.flush()
        output = os.dup(1)
        with contextlib.chdir(self._folder), open("log", "wb") as log:
            os.dup2(log.fileno(), 1)
            try:
                yield
            finally:
                ctypes.CDLL(None).fflush(None)
                os.dup2(output, 1)
                os.close(output)
