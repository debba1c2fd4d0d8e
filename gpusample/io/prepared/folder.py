"""Replaces a prepared graph all at once, or not at all.

Each run writes its arrays to a new subfolder, and then renames its manifest over the old one. So
whatever stops it, the manifest names a whole set of arrays, and no file is ever written twice.
"""

import contextlib
import errno
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from gpusample.core import files
from gpusample.io.arrays import DISK_FULL
from gpusample.io.prepared import manifest

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextlib.contextmanager
def new_arrays_folder(folder: Path) -> Iterator[Path]:
    """Lock `folder` and yield a new subfolder for arrays, which is removed unless published."""
    is_new = not folder.exists()
    try:
        with _lock(folder) as locked:
            arrays = folder / f"arrays-{secrets.token_hex(4)}"
            earlier = {arrays.name, _published(folder)}

            def remove_unused() -> None:
                # Without a lock, a subfolder that no manifest names may belong to a running job.
                found = {path.name for path in folder.iterdir()} if locked else earlier
                published = _published(folder)
                unused = {arrays.name} if published is None else found - {published}
                for name in unused:
                    if name and manifest.ARRAYS_FOLDER.fullmatch(name):
                        _remove(folder / name)

            try:
                remove_unused()
                arrays.mkdir()
                if published := _published(folder):
                    files.copy_permissions(folder / published, arrays)
                    arrays.chmod(arrays.stat().st_mode | stat.S_IRWXU)
                yield arrays
            finally:
                remove_unused()
                if os.listdir(folder) == [manifest.LOCK]:
                    (folder / manifest.LOCK).unlink()
                    if is_new:
                        with contextlib.suppress(OSError):  # another run has begun to use it
                            folder.rmdir()
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise OSError(
            error.errno,
            f"not enough disk space to prepare {folder} ({error.strerror}). Free some space or "
            "choose another path; any earlier graph there is unharmed.",
        ) from error


def publish(arrays: Path, fields: manifest.Manifest) -> None:
    """Make `arrays`, whose files must be on the disk already, the folder's graph.

    Each file gets the permissions of the earlier graph's file of its name, or else of its manifest.
    """
    folder, draft = arrays.parent, arrays / manifest.NAME
    if published := _published(folder):
        for file in arrays.iterdir():
            earlier = folder / published / file.name
            files.copy_permissions(earlier if earlier.exists() else folder / manifest.NAME, file)
    draft.write_bytes(manifest.encode({"folder": arrays.name, **fields}))
    files.sync(arrays)
    files.sync(folder)
    files.commit(draft, folder / manifest.NAME)


def _check_is_ours(folder: Path) -> None:
    """Raise unless `folder` is empty or holds a prepared graph, finished or not."""
    hint = "Choose a path that is new or empty."
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a prepared graph is a folder. {hint}")
    names = sorted(set(os.listdir(folder)) - {"lost+found"})
    if manifest.NAME in names:
        try:
            manifest.read(folder)
        except manifest.ForeignManifest as error:
            raise FileExistsError(f"{error}. It will not be overwritten. {hint}") from None
        except ValueError:
            pass  # damaged, and preparing again is the fix
    elif names and manifest.LOCK not in names:
        raise FileExistsError(
            f"{folder} holds {names[0]!r} and no prepared graph, so it is left alone. {hint}"
        )


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Lock `folder`, waiting for other runs, and yield whether the file system has locks.

    A killed run holds no lock.

    The lock file is the first thing in the folder, so it also marks an unfinished one as ours.
    """
    import fcntl  # POSIX only, and loading must work without it

    file = folder / manifest.LOCK
    while True:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
        with contextlib.ExitStack() as stack:
            try:
                _check_is_ours(folder)
                stream = stack.enter_context(file.open("ab"))
                try:
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    print(f"Waiting for another process to prepare {folder}", file=sys.stderr)
                    fcntl.flock(stream, fcntl.LOCK_EX)
                    _check_is_ours(folder)
                locked = True
                if not os.path.samestat(os.fstat(stream.fileno()), file.stat()):
                    continue
            except FileNotFoundError:
                if file.is_symlink():
                    raise
                continue  # a run that failed has cleared up meanwhile
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                locked = False
            yield locked
            return


def _published(folder: Path) -> str | None:
    """Return the subfolder that the manifest names: "" with no manifest, None with a bad one."""
    try:
        return manifest.read(folder)["folder"]
    except FileNotFoundError:
        return ""
    except ValueError:
        return None


def _remove(arrays: Path) -> None:
    """Remove a subfolder of arrays, except for files that `prepare` did not write.

    Processes that have the arrays mapped keep them.
    """
    if arrays.is_symlink():
        return
    shutil.rmtree(arrays / manifest.SPILL, ignore_errors=True)
    with contextlib.suppress(OSError):
        for file in (*arrays.glob("*.npy"), arrays / manifest.NAME):
            file.unlink(missing_ok=True)
        arrays.rmdir()
