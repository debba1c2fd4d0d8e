"""What a file is, when it is not the `.npz` or `.npy` file that was wanted, and what to do."""

from pathlib import Path

from numpy.lib.format import MAGIC_PREFIX

_ZIP = b"PK\x03\x04"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # the number that it pickles first
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and zstd
_HEAD_BYTES = 512
SAVE = "write the graph's arrays with numpy.savez(path, edge_index=..., x=...)"
TRUSTED = "if you trust it, load it yourself and give the Data to gpusample.prepare or a loader"
_TABLE = "read it with datasets.tables, or end its name in {} for gpusample to know it"


def is_torch_file(file: Path) -> bool:
    """Whether a file is from `torch.save`, in its zip format or its older one."""
    head = _head(file)
    return _OLD_TORCH in head[:32] or (head.startswith(_ZIP) and b"/data.pkl" in head)


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_HEAD_BYTES)


def wrong_kind(file: Path, wanted: str, zip_fault: str) -> ValueError:
    """The error for a file that is no `wanted`. `zip_fault` says what is wrong if it is a zip."""
    if not (head := _head(file)):
        fault = "it is empty; write or copy it again"
    elif is_torch_file(file):
        fault = "it is from torch.save; give its path to gpusample.prepare or datasets.resolve"
    elif head.startswith(_PICKLES):
        fault = f"it is from pickle, and loading it could run code; {TRUSTED}"
    elif head.startswith(_ZIP):
        fault = zip_fault
    elif head.startswith(MAGIC_PREFIX):
        fault = f"it is one array from numpy.save; {SAVE}"
    elif _ZIP.startswith(head) or MAGIC_PREFIX.startswith(head):
        fault = "it is cut short; write or copy it again"
    elif head.startswith(_COMPRESSED):
        fault = (
            f"it is a compressed file; unpack it, or for a gzipped table {_TABLE.format('.csv.gz')}"
        )
    elif head.startswith(b"PAR1"):
        fault = f"it is a Parquet table; {_TABLE.format('.parquet')}"
    elif b"\0" not in head:
        fault = f"it is text; if it is a table, {_TABLE.format('.csv')}"
    else:
        fault = f"its format is unknown; {SAVE}"
    return ValueError(f"not {wanted}: {fault}")
