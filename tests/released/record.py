"""Records what a release gives for the cases that have no record yet.

Existing records are never regenerated: they stand for what users have stored, and for the batches
that their seeds gave. If one fails, mend the package. This script only adds.

Every record so far is from commit fac0d01, with torch 2.7.1 and NumPy 1.26. Use the oldest torch,
since newer ones open its pickles and the reverse is not promised. With the release checked out in
RELEASE, and the environment that .ci/oldest makes:

    PYTHONPATH=RELEASE:tests .conda/bin/python -P -m released.record
"""

import io
import json
import sys
import tempfile
from pathlib import Path

import torch

import gpusample
from released import stored
from released.cases import CASES
from released.digests import digest
from released.stored import HERE


def record_batches(name):
    with tempfile.TemporaryDirectory() as folder:
        return CASES[name].batches("cpu", Path(folder, "graph"))


def record_state(name):
    """What must follow comes from the loader that was saved, and not from a restored one."""
    case, batches = stored.STATES[name]
    torch.manual_seed(3)
    loader, rest = stored.interrupted(case, batches)
    saved = io.BytesIO()
    torch.save(loader.state_dict(), saved)
    following = stored.following(loader, None if batches is None else rest)
    _create(HERE / "states" / f"{name}.pt", saved)
    return following


def record_pickle(name):
    thing, saved = stored.PICKLES[name](), io.BytesIO()
    stored.Pickler(saved, protocol=4).dump(thing)
    following = stored.following(thing)
    _create(HERE / "pickles" / f"{name}.pickle", saved)
    return following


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
    extend(HERE / "states.json", stored.STATES, record_state)
    extend(HERE / "pickles.json", stored.PICKLES, record_pickle)


if __name__ == "__main__":
    main()
