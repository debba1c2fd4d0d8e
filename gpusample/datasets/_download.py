"""Fetching a zipped folder, all or nothing."""

import http.client
import sys
import urllib.request
import zipfile
import zlib
from pathlib import Path

from tqdm.auto import tqdm

from gpusample.core.files import replacing

_TIMEOUT_SECONDS = 60  # of silence, not for the whole transfer
_BLOCK_BYTES = 1 << 20


def download_folder(url: str, member: str, target: Path) -> None:
    """Make `target` the folder `member` of the zip archive at `url`.

    `target` must be absent or hold no files. It appears by one rename, so whatever stops a download
    leaves nothing that the next one could take for the dataset.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    print(f"Downloading {url} to {target}", file=sys.stderr)
    with replacing(target) as draft:
        archive, scratch = draft.with_name("archive.zip"), draft.with_name("unpacked")
        unpacked = scratch / member
        try:
            _fetch(url, archive)
            with zipfile.ZipFile(archive) as contents:
                contents.extractall(scratch)
            if not unpacked.is_dir():
                raise OSError(f"the archive has no folder {member!r}")
        except (OSError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
            raise OSError(
                f"cannot download {url} ({error}); try again, or unpack it yourself as {target}"
            ) from error
        for empty in sorted(target.rglob("*"), reverse=True):
            empty.rmdir()
        unpacked.rename(draft)


def _fetch(url: str, file: Path) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, file.open("wb") as out:
        size = int(response.headers.get("Content-Length", 0))
        with tqdm(total=size or None, unit="B", unit_scale=True, disable=None) as bar:
            while block := response.read(_BLOCK_BYTES):
                bar.update(out.write(block))
        if out.tell() < size:
            raise OSError(f"the connection closed after {out.tell():,} of {size:,} bytes")
