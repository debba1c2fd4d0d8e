"""What a file is, when it is not the `.npz` or `.npy` file that was wanted, and what to do."""

from pathlib import Path

from numpy.lib.format import MAGIC_PREFIX

_ZIP = b"PK\x03\x04"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, bzip2, xz and zstd
_HEAD_BYTES = 512
SAVE = "write the graph's arrays with numpy.savez(path, edge_index=..., x=...)"


def wrong_kind(file: Path, wanted: str, zip_fault: str) -> ValueError:
    """The error for a file that is no `wanted`. `zip_fault` says what is wrong if it is a zip."""
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    if not head:
        fault = "it is empty; write or copy it again"
    elif head.startswith(_PICKLES) or (head.startswith(_ZIP) and b"/data.pkl" in head):
        fault = (
            "it is from torch.save or pickle, and loading it could run code; if you trust it, load "
            f"it yourself and give the Data to gpusample.prepare or a loader, or {SAVE}"
        )
    elif head.startswith(_ZIP):
        fault = zip_fault
    elif head.startswith(MAGIC_PREFIX):
        fault = f"it is one array from numpy.save; {SAVE}"
    elif _ZIP.startswith(head) or MAGIC_PREFIX.startswith(head):
        fault = "it is cut short; write or copy it again"
    elif head.startswith(_COMPRESSED):
        fault = "it is a compressed file; unpack it first"
    elif b"\0" not in head:
        fault = f"it is text; if it is a table, read it with numpy.loadtxt, and {SAVE}"
    else:
        fault = f"its format is unknown; {SAVE}"
    return ValueError(f"not {wanted}: {fault}")
