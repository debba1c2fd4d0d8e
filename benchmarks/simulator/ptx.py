"""CUDA source to PTX, by NVIDIA's own compiler."""

import ctypes
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_AS_CUPY_DOES = ("-ftz=true", "--device-as-default-execution-space")
_DEFAULTS = r"(?<=atom)\.relaxed|\.ptr \.align 1 "  # spelled out from sm_100 on, and not parsed


class Entry(NamedTuple):
    """A kernel as the simulator knows it, with what decides how many of its blocks fit an SM."""

    name: str
    registers: int
    shared_bytes: int


class Compiler(NamedTuple):
    nvrtc: Path
    ptxas: Path
    architecture: int

    def compile(self, code: str, options: Sequence[str], path: Path) -> dict[str, Entry]:
        """Writes PTX to `path`, whose stem is added to each kernel's name to keep it unique."""
        ptx = re.sub(r"(\.entry \w+)", rf"\1{path.stem}", self._ptx(code, options))
        path.write_text(re.sub(_DEFAULTS, "", ptx))
        command = [str(self.ptxas), "-v", f"-arch=sm_{self.architecture}", str(path)]
        command += ["-o", str(path.with_suffix(".cubin"))]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        used = re.findall(rf"for (\w+){path.stem}\n.*?Used (\d+) registers([^\n]*)", log, re.S)
        return {
            name: Entry(
                name + path.stem, int(count), sum(map(int, re.findall(r"(\d+) bytes smem", rest)))
            )
            for name, count, rest in used
        }

    def _ptx(self, code: str, options: Sequence[str]) -> str:
        nvrtc, program = ctypes.CDLL(str(self.nvrtc)), ctypes.c_void_p()

        def fetch(what: str) -> str:
            getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
            text = ctypes.create_string_buffer(size.value)
            getattr(nvrtc, f"nvrtcGet{what}")(program, text)
            return text.value.decode()

        nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), b"kernel.cu", 0, None, None)
        flags = (*options, *_AS_CUPY_DOES, f"-arch=compute_{self.architecture}")
        words = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
        if nvrtc.nvrtcCompileProgram(program, len(flags), words):
            raise RuntimeError(f"NVRTC refuses the source:\n{fetch('ProgramLog')}")
        return fetch("PTX")
