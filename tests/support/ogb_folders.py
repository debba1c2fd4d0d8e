"""OGB's datasets as five-node folders in its layout, and a fixture that keeps tests offline."""

import gzip
import importlib
import sys

import numpy as np
import pytest

from gpusample.io import ogb

EDGES = [[0, 1], [1, 2], [4, 0]]


X = (np.arange(15).reshape(5, 3) / 4).tolist()


Y = [3, 0, 1, 2, 1]


YEARS = [2001, 2002, 2003, 2004, 2005]


SPLIT = {"train": [0, 3], "valid": [1], "test": [2]}


RELATIONS = [("author", "writes", "paper"), ("paper", "cites", "paper")]


def write_folder(root, name):
    tables = {}
    if name == "ogbn-mag":
        tables["raw/num-node-dict"] = [["author", "paper"], [7, 5]]
        tables["raw/triplet-type-list"] = RELATIONS
        for relation in map("___".join, RELATIONS):
            tables[f"raw/relations/{relation}/edge"] = EDGES
            tables[f"raw/relations/{relation}/num-edge-list"] = [3]
            tables[f"raw/relations/{relation}/edge_reltype"] = [0, 0, 0]
        tables["raw/node-feat/paper/node-feat"] = X
        tables["raw/node-feat/paper/node_year"] = YEARS
        tables["raw/node-label/paper/node-label"] = Y
        tables["raw/nodetype-has-label"] = [["author", "paper"], [False, True]]
        tables["split/time/nodetype-has-split"] = tables["raw/nodetype-has-label"]
    elif name != "ogbn-papers100M":
        tables = {"raw/edge": EDGES, "raw/node-feat": X, "raw/node-label": Y}
        tables |= {"raw/num-node-list": [5], "raw/num-edge-list": [3]}
        if name == "ogbn-arxiv":
            tables["raw/node_year"] = YEARS
    split = {"ogbn-products": "sales_ranking", "ogbn-mag": "time/paper"}.get(name, "time")
    tables |= {f"split/{split}/{part}": ids for part, ids in SPLIT.items()}

    folder = root / name.replace("-", "_")
    for stem, rows in tables.items():
        file = folder / f"{stem}.csv.gz"
        file.parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(file, "wt") as table:
            table.writelines(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows)
    if name == "ogbn-papers100M":
        (folder / "raw").mkdir()
        np.savez(
            folder / "raw/data.npz",
            edge_index=np.array(EDGES).T,
            num_nodes_list=[5],
            num_edges_list=[3],
            node_feat=np.float32(X),
            node_year=np.array(YEARS)[:, None],
        )
        np.savez(folder / "raw/node-label.npz", node_label=np.array([*Y[:4], np.nan])[:, None])
    (folder / f"RELEASE_v{2 if name == 'ogbn-mag' else 1}.txt").touch()
    return folder


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def their_class():
    """OGB's own dataset class. Call this only under the `offline` fixture."""
    return importlib.import_module("ogb.nodeproppred").PygNodePropPredDataset


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """No test here may prompt, or reach the address in OGB's table."""
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("prompted"))
    monkeypatch.setattr(ogb, "download_folder", lambda *_: pytest.fail("downloaded"))
    monkeypatch.setitem(sys.modules, "outdated", None)  # or importing ogb goes online
    monkeypatch.setattr(
        "ogb.nodeproppred.dataset_pyg.decide_download", lambda *_: pytest.fail("ogb downloaded")
    )
