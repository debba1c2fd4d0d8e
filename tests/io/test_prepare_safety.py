"""Kills, full disks, concurrent runs, other people's folders and damaged files."""

import errno
import fcntl
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash

from gpusample import GPUNeighborLoader, load, prepare
from gpusample.core import tuning
from gpusample.io.prepared import manifest, npy, reader, writer
from support.compare import assert_same, assert_same_epochs
from support.disks import snapshot
from support.graphs import random_graph, random_hetero, ring
from support.prepared_folders import as_data, file_of, manifest_of

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")  # a fresh interpreter would take seconds to import


@pytest.fixture
def path(tmp_path):
    prepare(ring(), tmp_path / "graph")
    return tmp_path / "graph"


def start(function, *arguments):
    def alone():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        function(*arguments)

    process = FORK.Process(target=alone, daemon=True)
    process.start()
    return process


def status_of(process):
    process.join(120)
    return process.exitcode


def check_is_tidy(path):
    fields = manifest_of(path)
    assert set(os.listdir(path)) == {".gpusample-lock", "manifest.json", fields["folder"]}
    assert set(os.listdir(path / fields["folder"])) == fields["arrays"].keys()


@pytest.mark.parametrize("replacing", [True, False])
def test_a_kill_before_any_file_operation_leaves_the_old_graph_or_the_new(path, replacing):
    new = ring()
    new.x += 1

    def die_at(step):
        def hook(event, arguments):
            changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "open")
            mine = changes and str(arguments[0]).startswith(str(path))
            if mine and (event != "open" or arguments[2] & os.O_CREAT) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        steps = itertools.count()
        sys.addaudithook(hook)
        prepare(new, path)

    outcomes = []
    for step in itertools.count():
        if not replacing:
            shutil.rmtree(path)
        if (status := status_of(start(die_at, step))) == 0:
            break
        assert status == -signal.SIGKILL
        try:
            found = as_data(load(path, verify=True))
            outcomes.append("new" if found.x[0] else "old")
            assert_same(found, new if found.x[0] else ring(), ["num_nodes"])
        except FileNotFoundError as error:
            assert "gpusample.prepare" in str(error)
            outcomes.append("none")
        prepare(ring(), path)
        check_is_tidy(path)
    assert len(outcomes) > 12
    order = [outcome for outcome, _ in itertools.groupby(outcomes)]
    assert order == (["old", "new"] if replacing else ["none"])


def test_ctrl_c_during_prepare_leaves_no_files(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = snapshot(path.parent)
    monkeypatch.setattr(writer, "publish", interrupt)
    for target in (path, path.with_name("new")):
        with pytest.raises(KeyboardInterrupt):
            prepare(random_graph(), target)
    assert snapshot(path.parent) == before


@pytest.mark.parametrize(("nodes", "edges"), [(60, 5000), (5000, 60)])
def test_a_limit_on_file_size_leaves_the_earlier_graph(path, nodes, edges):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        with pytest.raises(OSError, match="not enough disk space to prepare"):
            prepare(random_graph(nodes, edges), path)

    before = snapshot(path)
    assert status_of(start(limited)) == 0
    assert snapshot(path) == before


def test_a_full_disk_leaves_the_earlier_graph(tmp_path):
    mount = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=256k none "$0" && "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("cannot mount a private file system")
    script = """
import os, sys, pytest
from gpusample import load, prepare
from gpusample.io.prepared.scratch import Scratch
from support.graphs import random_graph, ring

prepare(ring(), path := sys.argv[1])
before = sorted(os.listdir(path))
with pytest.raises(OSError, match="KiB is free"):
    prepare(random_graph(60, 20_000), path)
Scratch.need = lambda *_: None  # as if something else filled the disk after the check
for sizes in (60, 50_000), (20_000, 60):
    with pytest.raises(OSError, match="No space left"):
        prepare(random_graph(*sizes), path)
assert sorted(os.listdir(path)) == before and load(path, verify=True).num_edges == 12
"""
    tests = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}"}
    subprocess.run([*mount, sys.executable, "-c", script, tmp_path], env=environment, check=True)


@pytest.mark.parametrize("locks", [True, False])
def test_two_writers_and_a_reader_can_share_a_folder(tmp_path, monkeypatch, locks):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def write(number):
        data = random_graph(edges=500 + number)
        data.x.fill_(number)
        for _ in range(10):
            graph = prepare(data, path)
            assert not locks or graph.num_edges == 500 + number

    path = tmp_path / "graph"
    prepare(ring(), tmp_path / "compiled")
    if not locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    writers = [start(write, number) for number in (1, 2)]
    while any(process.is_alive() for process in writers):
        if (path / "manifest.json").exists():
            graph = load(path)
            assert bool((graph.x == graph.num_edges - 500).all())
    assert [status_of(process) for process in writers] == [0, 0]
    load(path, verify=True)
    if locks:
        check_is_tidy(path)


def test_load_starts_again_if_the_graph_is_replaced_meanwhile(path, monkeypatch):
    def replace_first(*arguments):
        monkeypatch.undo()
        prepare(random_graph(), path)
        return reader._interpret(*arguments)

    monkeypatch.setattr(reader, "_interpret", replace_first)
    assert load(path).num_nodes == 60


def test_a_reader_keeps_the_graph_that_it_mapped(path):
    graph = load(path)
    prepare(random_graph(), path)
    check_is_tidy(path)
    loaders = (GPUNeighborLoader(g, [1, 1], seed=0, device="cpu") for g in (graph, ring()))
    assert_same_epochs(*loaders, ["num_nodes"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.txt", "mine"),
        ("arrays-0123abcd/x.npy", "mine"),
        ("manifest.json", ""),
        ("manifest.json", '{"version": 1}'),
        ("manifest.json", '{"format": "gpusample prepared graph", "version": 3}'),
    ],
)
def test_a_foreign_folder_is_left_alone(tmp_path, name, content):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    before = snapshot(tmp_path)
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match="new or empty"):
            prepare(ring(), target)
    assert snapshot(tmp_path) == before


def test_files_that_the_user_added_survive(path):
    mine = [path / "mine.npy", file_of(path, "notes.txt")]
    for file in mine:
        file.write_text("mine")
    (link := path.with_name("link")).symlink_to(path)
    prepare(random_graph(), link)
    assert link.is_symlink() and load(path).num_nodes == 60 and all(map(Path.exists, mine))


def test_damage_to_any_file_is_named_and_preparing_again_fixes_it(path):
    prepare(random_hetero(), path)
    for file in (*file_of(path, "").iterdir(), path / "manifest.json"):
        good = file.read_bytes()
        flips = (good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (70, len(good) - 9))
        for bad in (b"", good[:10], good[:-4], good + b"0", *flips):
            file.write_bytes(bad)
            with pytest.raises(ValueError, match=f"is damaged: .*{file.name}"):
                load(path)
        file.unlink()
        with pytest.raises((ValueError, FileNotFoundError), match=file.name):
            load(path)
        file.write_bytes(good)
    file.write_bytes(good[:200])
    assert prepare(ring(), path).num_nodes == 6
    check_is_tidy(path)


def test_load_refuses_a_newer_format_version(path):
    (path / "manifest.json").write_text(json.dumps(manifest_of(path) | {"version": 3}))
    with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
        load(path)


def test_a_large_attribute_is_spot_checked_unless_it_is_newer(path, monkeypatch):
    monkeypatch.setattr(npy, "BLOCK_BYTES", 16)
    prepare(random_graph(), path)
    file, sealed = file_of(path, "x.npy"), (path / "manifest.json").stat().st_mtime
    np.load(file, mmap_mode="r+")[1] = 7
    os.utime(file, (sealed, sealed - 10))
    load(path)
    with pytest.raises(ValueError, match=r"x\.npy has been altered"):
        load(path, verify=True)
    os.utime(file, (sealed, sealed + 10))
    with pytest.raises(ValueError, match=r"x\.npy has been altered"):
        load(path)


def reseal(path, fields):
    """Give the folder the right checksums, by the documented recipe."""
    for name, entry in fields["arrays"].items():
        content, step = np.load(file_of(path, name)).tobytes(), fields["block_bytes"]
        starts = range(0, len(content), step)
        entry["checksums"] = [xxhash.xxh3_64_hexdigest(content[at : at + step]) for at in starts]
    covered = {key: value for key, value in fields.items() if key not in ("checksum", "folder")}
    text = json.dumps(covered, sort_keys=True, separators=(",", ":"))
    fields["checksum"] = xxhash.xxh3_64_hexdigest(text.encode())
    (path / manifest.NAME).write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        *[("pairs", (at, 0), node) for at in (1, 4096, -1) for node in (60, -1)],
        *[("pairs", (at, 1), edge) for at in (1, 4096, -1) for edge in (5000, -1)],
        *[("sources", 7, 60), ("sources", 8, -1), ("edge_ids", 7, 5000), ("edge_ids", 8, -(2**40))],
        *[("offsets", 0, 1), ("offsets", 16, 0), ("offsets", 30, -1), ("offsets", -1, 5001)],
        ("train_idx", 0, 60),
    ],
)
def test_bad_ids_are_caught_even_with_the_right_checksums(path, monkeypatch, name, place, value):
    monkeypatch.setattr(npy, "BLOCK_BYTES", 2**14)
    monkeypatch.setattr(tuning, "CHUNK_EDGES", 16 if name == "offsets" else 5000)
    monkeypatch.setattr(
        tuning, "WIDE_OFFSETS_FROM", 1 if name in ("sources", "edge_ids") else 2**31
    )
    prepare(random_graph(60, 5000).update({"train_idx": torch.tensor([59])}), path)
    np.load(file_of(path, f"{name}.npy"), mmap_mode="r+")[place] = value
    reseal(path, manifest_of(path))
    with pytest.raises(ValueError, match=f"{name}.npy (holds an id outside|does not rise)"):
        load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["nodes"][0].update(count=5),
        lambda fields: fields["nodes"][0].update(count=6.0),
        lambda fields: fields["edges"][0].update(count=13),
        lambda fields: fields["edges"][0].update(offsets="x.npy"),
        lambda fields: fields["edges"][0].update(type=["a", "to", "b"]),
        lambda fields: fields["edges"].clear(),
        lambda fields: fields["arrays"]["pairs.npy"].update(dtype="int64"),
        lambda fields: fields.update(folder=".."),
        lambda fields: fields.pop("splits"),
    ],
)
def test_load_refuses_a_manifest_that_does_not_fit_its_arrays(path, change):
    reseal(path, fields := manifest_of(path))
    load(path)
    change(fields)
    reseal(path, fields)
    with pytest.raises(ValueError, match="is damaged"):
        load(path)
