"""The manifest: which arrays make up a graph. Every later release must read what this writes."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash

NAME = "manifest.json"
FORMAT = "gpusample prepared graph"
VERSION = 1
NEWEST = 2  # written only for a graph with a `TensorFrame`, which version 1 cannot hold
ARRAYS_FOLDER = re.compile(r"arrays-[0-9a-f]{8}")
LOCK = ".gpusample-lock"
SPILL = "~spill"  # in the arrays' folder, while tables are read
_OPENING = f'{{\n "format": "{FORMAT}"'.encode()

Manifest = dict[str, Any]  # JSON, which anyone may have written
Entry = dict[str, Any]  # one of its objects


class ForeignManifest(ValueError):
    """Raised for a `manifest.json` from another program, or from a newer release."""


def damaged(folder: Path, reason: str) -> ValueError:
    """Return the error for a damaged prepared graph."""
    return ValueError(
        f"the prepared graph in {folder} is damaged: {reason}. Copy or prepare it again."
    )


def checksum(manifest: Manifest) -> str:
    """Return the manifest's checksum. It omits the arrays' folder, so equal graphs share it."""
    fields = {key: manifest[key] for key in manifest.keys() - {"checksum", "folder"}}
    return xxhash.xxh3_64_hexdigest(
        json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
    )


def encode(fields: Manifest) -> bytes:
    """Return the bytes of a manifest with these fields, its format and its checksum."""
    manifest = {"format": FORMAT, "version": VERSION, **fields}
    return (json.dumps(manifest | {"checksum": checksum(manifest)}, indent=1) + "\n").encode()


def read(folder: Path) -> Manifest:
    """Read a folder's manifest.

    Raise `FileNotFoundError` if the folder has none, and `ValueError` if it is damaged.
    """
    file = folder / NAME
    text = file.read_bytes()
    try:
        manifest = json.loads(text)
    except ValueError as error:
        cut_early = _OPENING.startswith(text) and (folder / LOCK).exists()
        if cut_early or FORMAT.encode() in text[:100]:
            raise damaged(folder, f"{NAME} is cut short or garbled ({error})") from None
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ForeignManifest(f"{file} is not the manifest of a graph from gpusample.prepare")
    version = manifest.get("version")
    if isinstance(version, int) and version > NEWEST:
        raise ForeignManifest(
            f"{folder} has format version {version}, and this gpusample reads up to version "
            f"{NEWEST}: upgrade it"
        )
    if manifest.get("checksum") != checksum(manifest) or version not in (VERSION, NEWEST):
        raise damaged(folder, f"{NAME} has been altered")
    if not ARRAYS_FOLDER.fullmatch(str(manifest.get("folder"))):
        raise damaged(folder, f"{NAME} names the folder {manifest.get('folder')!r}")
    return manifest
