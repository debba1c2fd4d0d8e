"""Records what a release gives for the cases that have no record yet.

Existing records are never regenerated: they stand for what users have stored, and for the batches
that their seeds gave. If one fails, mend the package. This script only adds.

The records of release_0_2.py are from commit b192560, and the others from fac0d01, all with torch
2.7.1 and NumPy 1.26. Use the oldest torch, since newer ones open its pickles and the reverse is not
promised. With the release checked out in RELEASE, and the environment that .ci/oldest makes, to
which PyTorch Frame has been added:

    PYTHONPATH=RELEASE:tests .conda/bin/python -P -m released.record
"""

import io
import json
import sys
import tempfile
from pathlib import Path

import torch

import gpusample
from gpusample import cli
from released import release_0_2, stored
from released.catalog import CASES, PICKLES, STATES, file_of
from released.digests import digest
from released.stored import HERE


def record_batches(name):
    with tempfile.TemporaryDirectory() as folder:
        return CASES[name].batches("cpu", Path(folder, "graph"))


def record_state(name):
    """What must follow comes from the loader that was saved, and not from a restored one."""
    case, batches = STATES[name]
    torch.manual_seed(3)
    loader, rest = stored.interrupted(case, batches)
    saved = io.BytesIO()
    torch.save(loader.state_dict(), saved)
    following = stored.following(loader, None if batches is None else rest)
    _create(file_of("states", name), saved)
    return following


def record_pickle(name):
    thing, saved = PICKLES[name](), io.BytesIO()
    stored.Pickler(saved, protocol=4).dump(thing)
    following = release_0_2.following(thing)
    _create(file_of("pickles", name), saved)
    return following


def record_files_of_0_2():
    if (folder := release_0_2.FOLDER).exists():
        return
    gpusample.prepare(release_0_2.framed(), folder / "prepared_v2", time_attr="edge_time")
    (folder / "prepared_v2" / ".gpusample-lock").unlink()
    release_0_2.with_saved_norms("cpu", folder / "norms")
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in release_0_2.MODELS.items():
            graph, file = release_0_2.labelled(Path(scratch)), folder / f"model_{name}.pt"
            cli.main(["train", str(graph), "--epochs=3", f"--save={file}", *options])
            torch.save(release_0_2.scores_of(name), folder / f"scores_{name}.pt")


def _create(path, content):
    path.parent.mkdir(exist_ok=True)
    with path.open("xb") as file:
        file.write(content.getvalue())


def extend(path, names, record):
    records = json.loads(path.read_text()) if path.exists() else {}
    for name in [name for name in names if name not in records]:
        print(f"{path.name}: {name}")
        records[name] = digest(record(name))
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in records.items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    package = Path(gpusample.__file__).resolve().parent
    if package.parent == HERE.parents[1]:
        sys.exit("this is the working tree's gpusample: put a release first on PYTHONPATH")
    print(f"recording {package} with torch {torch.__version__}")
    for name, graph in stored.FOLDERS.items():
        if not (folder := HERE / "pickles" / name).exists():
            gpusample.prepare(graph(), folder)
            (folder / ".gpusample-lock").unlink()
    extend(HERE / "batches.json", CASES, record_batches)
    extend(HERE / "states.json", STATES, record_state)
    extend(HERE / "pickles.json", PICKLES, record_pickle)
    record_files_of_0_2()


if __name__ == "__main__":
    main()
