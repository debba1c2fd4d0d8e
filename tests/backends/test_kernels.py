"""The kernels as NVRTC sees them, and the launcher in front of them. No driver is needed."""

import functools
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from gpusample.backends.cuda import sources
from support.requirements import need

MODULES = sorted({module for module, _ in sources.kernels().values()})
WIDTHS = [(4, 4), (4, 8), (8, 8)]
VARIANTS = [
    (module, widths) for module in MODULES for widths in WIDTHS[: 1 if module == "finish" else 3]
]
AS_CUPY_DOES = ["-ftz=true", "--device-as-default-execution-space"]


@functools.cache
def compiled(module, widths, architecture):
    """Return the compiler's log and the binary."""
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        need(False, f"NVRTC, through CuPy ({error})")
    need(architecture < 100 or nvrtc.getVersion() >= (12, 8), "NVRTC 12.8")
    program = nvrtc.createProgram(sources.source(module), f"{module}.cu", [], [])
    options = [*sources.options(*widths), *AS_CUPY_DOES, f"-arch=sm_{architecture}"]
    try:
        nvrtc.compileProgram(program, [*options, "--ptxas-options=-v"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc.getProgramLog(program), nvrtc.getCUBIN(program) + b"\0"


@pytest.mark.parametrize("architecture", [75, 80, 90, 100, 120])
@pytest.mark.parametrize(("module", "widths"), VARIANTS, ids=str)
def test_compiles_without_spills_or_local_arrays(module, widths, architecture):
    log, _ = compiled(module, widths, architecture)
    assert "warning" not in log
    pattern = r"properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+)"
    found = {name: [*map(int, sizes)] for name, *sizes in re.findall(pattern, log, re.S)}
    assert set(found) == {name for name, (home, _) in sources.kernels().items() if home == module}
    for name, (stack, spills, registers) in found.items():
        assert (stack, spills) == (0, 0), name
        assert registers <= 64, f"a block of 1024 threads of {name} would not launch"


def test_the_gather_has_four_wide_loads_in_flight(tmp_path):
    folders = Path(sysconfig.get_paths()["purelib"]).glob("nvidia/*/bin")
    tool = shutil.which("nvdisasm", path=":".join(map(str, folders))) or shutil.which("nvdisasm")
    need(tool, "nvdisasm")
    (tmp_path / "finish.cubin").write_bytes(compiled("finish", (4, 4), 90)[1])
    sass = subprocess.run(
        [tool, tmp_path / "finish.cubin"], capture_output=True, text=True, check=True
    )
    _, *parts = re.split(r"^\.text\.(\w+):", sass.stdout, flags=re.M)
    wide = {
        name: "".join(re.findall(r"\b([LS])[DT]G\.E\.128", code))
        for name, code in zip(parts[::2], parts[1::2], strict=True)
    }
    assert wide["fetch_rows"].startswith("LLLLSSSS")  # the rest is for a warp that has diverged
    # Rows of 8, 4, 2 and 1-byte units have 4, 4, 2 and 1 wide stores at a time too.
    assert wide["finish_batch"].replace("LLLLSSSS", "", 1) == "S" * 11


def test_an_included_file_is_part_of_the_source():
    assert "#include" not in sources.source("sample")
    assert sources.source("sample").count("INLINE u64 derive(") == 1


def test_the_launcher_refuses_wrong_arguments(cuda):
    from gpusample.backends.cuda import structs
    from gpusample.backends.cuda.launcher import Launcher

    launcher = Launcher(cuda, torch.int32, torch.int32)
    ids, counts = (
        torch.tensor([1, 1, 0], device=cuda),
        torch.zeros(2, dtype=torch.int32, device=cuda),
    )
    for arguments, error, message in [
        ((ids, 3), TypeError, "takes 3 arguments"),
        ((ids.int(), 3, counts), TypeError, "ids must be a tensor of torch.int64"),
        ((ids.data_ptr(), 3, counts), TypeError, "not int"),
        ((ids.cpu(), 3, counts), ValueError, "cannot reach a tensor on cpu"),
        ((ids[::2], 2, counts), ValueError, "strides"),
        ((ids, 3.0, counts), TypeError, "size must be an int"),
        ((ids, 2**31, counts), OverflowError, "does not fit i32"),
    ]:
        with pytest.raises(error, match=message):
            launcher.over("count_ids", 3, 1, *arguments)
    with pytest.raises(ValueError, match="cannot run as"):
        launcher.launch("count_ids", (0, 1), 32, ids, 3, counts)

    group, nodes, table = (
        structs.Group(0, 0, counts, 2),
        structs.Nodes(counts, None, 2),
        structs.Table(),
    )
    slots = structs.Slots(0, 0, 0)
    with pytest.raises(TypeError, match="nodes must be a Nodes"):
        launcher.over("enroll_nodes", 1, 1, group, table, 0, table, slots, 0)
    with pytest.raises(TypeError, match=r"nodes\.ids must be a tensor of torch\.int32"):
        launcher.over("enroll_nodes", 1, 1, group, nodes._replace(ids=ids), 0, table, slots, 0)
    with pytest.raises(OverflowError, match=r"table\.mask is -1"):
        launcher.over("enroll_nodes", 1, 1, group, nodes, 0, table._replace(mask=-1), slots, 0)
    with pytest.raises(TypeError, match="must be a packed Jobs"):
        launcher.over("finish_batch", 1, 1, group)
    with pytest.raises(ValueError, match="has 1 bytes"):
        launcher.over("finish_batch", 1, 1, structs.Packed("Jobs", b"0"))

    launcher.over("count_ids", 3, 1, ids, 3, counts)
    assert counts.tolist() == [1, 2]


def test_a_failed_compile_says_what_to_check(cuda, monkeypatch):
    from gpusample.backends.cuda.launcher import Launcher

    monkeypatch.setattr(sources, "source", lambda module: "not a kernel")
    with pytest.raises(Exception, match="CuPy must be the build for torch's CUDA"):
        Launcher(cuda, torch.int32, torch.int32).over("count_ids", 1, 1, None, 0, None)
