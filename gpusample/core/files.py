"""The one way to write a user's file: whole or not at all, and never over an input.

An output is written as a draft, flushed to the disk, and renamed into place. Whatever stops that,
the path holds either the earlier file or all of the new one.
"""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

import torch


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield the path at which to make a file or a folder, which then takes the place of `path`.

        with replacing(Path("out.csv")) as draft:
            draft.write_text("id\\n")

    The draft lies in a private folder beside `path`. That folder may also hold scratch files, and
    is removed afterwards. If `path` is a link, what it points at is replaced.
    """
    target = _real(path)
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(f"cannot write {path}, which is a device or a pipe; name an ordinary file")
    try:
        with tempfile.TemporaryDirectory(prefix=".gpusample-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            yield draft
            commit(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(
            error.errno,
            f"cannot write {path} ({error.strerror}). Check that its folder has free space and may "
            "be written to; any earlier file there is unharmed.",
        ) from error


def save(value: object, path: Path) -> None:
    """Save a value as `torch.save` does, but whole or not at all."""
    # Given a path, torch does not report a write that fails as it closes the file.
    with replacing(path) as draft, draft.open("wb") as stream:
        try:
            torch.save(value, stream)
        except RuntimeError as error:  # torch's own complaint about a write that has failed
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def commit(draft: Path, target: Path) -> None:
    """Flush a finished draft to the disk, and rename it over `target` on the same disk."""
    for path in (*draft.rglob("*"), draft):
        sync(path)
    copy_permissions(target, draft)
    draft.replace(target)
    with contextlib.suppress(PermissionError):  # a folder that may be written but not listed
        sync(target.parent)


def copy_permissions(earlier: Path, new: Path) -> None:
    """Give `new` the mode of `earlier`, if that exists, and its group and owner where allowed."""
    try:
        wanted, found = earlier.stat(), new.stat()
    except FileNotFoundError:
        return
    if wanted.st_gid != found.st_gid:
        with contextlib.suppress(OSError):
            os.chown(new, -1, wanted.st_gid)
    if wanted.st_mode != found.st_mode:
        new.chmod(stat.S_IMODE(wanted.st_mode))
    if wanted.st_uid != found.st_uid:
        with contextlib.suppress(OSError):
            os.chown(new, wanted.st_uid, -1)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def check_apart(output: Path, inputs: Iterable[Path], name: str) -> None:
    """Refuse an output that is an input, holds one, or lies in an input folder, by any path.

    `name` is what the user calls the output, such as an option.
    """
    own, *around = _lineage(output)
    for path in _with_links(inputs):
        lineage = _lineage(path)
        if own in lineage:
            raise ValueError(f"{name} would overwrite {path}; choose another path than {output}")
        if lineage[0] in around:
            raise ValueError(
                f"{name} would be written into the input {path}; choose another path than {output}"
            )


def _with_links(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the paths, and the links in the folders among them, at any depth."""
    waiting, seen = list(paths), set()
    while waiting:
        path = waiting.pop().expanduser()
        yield path
        if path.is_dir() and _real(path) not in seen:
            seen.add(_real(path))
            waiting += filter(Path.is_symlink, path.rglob("*"))


def _lineage(path: Path) -> list[Hashable]:
    """Return what identifies a path, however it is spelled, and each of the folders above it."""
    real = _real(path)
    return [_identity(own) for own in (real, *real.parents)]


def _identity(path: Path) -> Hashable:
    try:
        status = path.stat()
    except OSError:
        return path
    return status.st_dev, status.st_ino


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path.expanduser()))
