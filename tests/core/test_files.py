"""An output appears whole or not at all, with the permissions that it should have."""

import errno
import multiprocessing
import os
import signal
import stat

import pytest
import torch

from gpusample.core import files
from support.disks import full_disk, snapshot


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").write_text("earlier")
    return tmp_path / "out"


def write(path):
    with files.replacing(path) as draft:
        draft.write_text("new")


@pytest.mark.parametrize("count", [1, 100_000])
@pytest.mark.parametrize("share", [0, 0.5, 0.9999])
def test_a_full_disk_is_an_error_wherever_it_strikes(path, count, share):
    files.save(torch.ones(count), path)
    before = snapshot(path.parent)
    with (
        pytest.raises(OSError, match=r"cannot write .*out .*earlier file") as caught,
        full_disk(int(path.stat().st_size * share)),
    ):
        files.save(torch.zeros(count), path)
    assert caught.value.errno == errno.EFBIG and snapshot(path.parent) == before
    assert torch.load(path).equal(torch.ones(count))


def test_an_error_that_only_the_flush_reports_keeps_the_earlier_file(path, monkeypatch):
    def fail(_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="quota"):
        write(path)
    assert snapshot(path.parent) == {path: b"earlier"}


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("step", "left"), [("fsync", "earlier"), ("replace", "earlier"), ("rmdir", "new")]
)
def test_a_kill_leaves_the_earlier_file_or_the_new(path, step, left):
    def die():
        setattr(os, step, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        write(path)

    process = multiprocessing.get_context("fork").Process(target=die)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL and path.read_text() == left
    write(path)
    assert path.read_text() == "new"


@pytest.mark.parametrize(("earlier", "mode"), [(None, 0o640), (0o600, 0o600), (0o464, 0o464)])
def test_permissions_are_the_earlier_ones_or_follow_the_umask(path, earlier, mode):
    if earlier is None:
        path.unlink()
    else:
        path.chmod(earlier)
    umask = os.umask(0o027)
    try:
        write(path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert snapshot(path.parent) == {path: b"new"}


def test_a_link_stays_a_link(path):
    (link := path.with_name("link")).symlink_to(path)
    write(link)
    assert link.is_symlink() and path.read_text() == "new"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="a device or a pipe"):
        write(pipe)
    assert pipe.is_fifo()


def test_links_are_followed_through_folders_and_circles(path):
    parts, far = path.with_name("parts"), path.with_name("far")
    for folder in parts, far:
        folder.mkdir()
    (parts / "day=1").symlink_to(far)
    (far / "back").symlink_to(parts)
    files.check_apart(path, [parts], "--out")
    (far / "0.csv").symlink_to(path)
    with pytest.raises(ValueError, match=r"--out would overwrite .*parts/day=1/0\.csv"):
        files.check_apart(path, [parts], "--out")
