"""A disk that fills up, and what lies on one."""

import contextlib
import resource


@contextlib.contextmanager
def full_disk(size):
    """No file of this process can grow beyond `size` bytes. It also decorates a function."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def snapshot(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}
