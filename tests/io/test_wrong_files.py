"""A file of the wrong kind gets its cause and its fix, from every reader and command."""

import gzip
import pickle
import zipfile

import numpy as np
import pytest
import torch

from gpusample import datasets, prepare
from gpusample.cli import main
from support.graphs import ring

EDGES = np.array([[0, 1], [1, 2]])
PICKLED = "from pickle.*give the Data to gpusample.prepare"


def zipped(name, content):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(name, content)

    return write


def cut(write, size):
    def write_part(file):
        write(file)
        file.truncate(size)

    return write_part


def archive(file):
    np.savez(file, edge_index=EDGES)


def array(file):
    np.save(file, EDGES)


def locked(file):
    archive(file)
    file.seek(0)
    file.seek(file.read().index(b"PK\x01\x02") + 8)  # the flags in the archive's directory
    file.write(b"\1")


NEITHER = {
    "pickle": (lambda file: pickle.dump(ring(), file), PICKLED),
    "csv": (lambda file: file.write(b"source,target\n0,1\n"), "is text.*datasets.tables.*csv"),
    "parquet": (lambda file: file.write(b"PAR1\0"), "is a Parquet table.*datasets.tables"),
    "gzip": (lambda file: file.write(gzip.compress(b"0,1\n")), "compressed.*unpack"),
    "hdf5": (lambda file: file.write(b"\x89HDF\r\n\x1a\n\0"), "unknown.*numpy.savez"),
    "empty": (lambda file: None, "is empty.*again"),
    "3 bytes of npz": (cut(archive, 3), "cut short.*again"),
    "3 bytes of npy": (cut(array, 3), "cut short.*again"),
}
NO_ARCHIVE = NEITHER | {
    "npy": (array, "one array.*numpy.savez"),
    "half an npz": (cut(archive, 150), "cut short.*again"),
    "zip": (zipped("edges.csv", "0,1"), "'edges.csv' is no array; unpack it"),
    "false member": (zipped("x.npy", "0,1\n" * 9), "'x' .it is not from numpy.save.*again"),
    "password": (locked, "cannot read 'edge_index'.*password"),
}
NO_ARRAY = NEITHER | {
    "torch.save": (lambda file: torch.save(ring(), file), "from torch.save.*gpusample.prepare"),
    "npz": (archive, "zip archive.*end its name in .npz"),
    "7 bytes of npy": (cut(array, 7), "cut short.*again"),
    "half an npy": (cut(array, 140), "cut short.*again"),
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name, writer):
        with (tmp_path / name).open("wb+") as file:
            writer(file)

    monkeypatch.chdir(tmp_path)
    return write


@pytest.mark.parametrize(("writer", "message"), NO_ARCHIVE.values(), ids=NO_ARCHIVE)
@pytest.mark.parametrize("name", ["mine.npz", "mine.pt"])
def test_a_wrong_file_in_place_of_an_archive_is_explained(write, tmp_path, name, writer, message):
    write(name, writer)
    for read in (datasets.npz, datasets.resolve, lambda file: prepare(file, "graph")):
        with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
            read(name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(("writer", "message"), NO_ARRAY.values(), ids=NO_ARRAY)
def test_a_wrong_file_in_place_of_an_array_is_explained(write, tmp_path, writer, message):
    (tmp_path / "arrays").mkdir()
    write(file := "arrays/edge_index.npy", writer)
    for source in (file, "arrays", {"edge_index": file}):
        with pytest.raises(ValueError, match=f"edge_index.*{message}"):
            prepare(source, "graph")


def test_an_array_needs_no_suffix_in_an_archive(write, tmp_path):
    write("array", array)
    write("mine.npz", zipped("edge_index", (tmp_path / "array").read_bytes()))
    assert datasets.npz("mine.npz").data.edge_index.tolist() == EDGES.tolist()


@pytest.mark.parametrize("command", ["demo --dataset mine", "prepare mine graph --no-progress"])
@pytest.mark.parametrize(
    ("writer", "message"),
    [
        (lambda file: torch.save([ring()] * 3, file), "holds a list"),
        (lambda file: np.savez(file, edge_index=EDGES, train_idx=[0.5]), "list of node ids"),
    ],
)
def test_the_commands_report_a_wrong_file_in_one_line(write, capsys, command, writer, message):
    write("mine", writer)
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
