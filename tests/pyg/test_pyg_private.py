"""The private parts of PyG that gpusample relies on are still there, and still mean the same."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch_geometric
from torch_geometric.loader import node_loader

import gpusample
from gpusample.pyg import private
from support.graphs import random_graph, random_hetero

GONE = f"PyG {torch_geometric.__version__} has changed: fix gpusample/pyg/private.py"
DATA_ATTRIBUTES = ("_store",)
# A storage has "_cached_attr" once it has been asked which attributes are per node or per edge.
STORAGE_ATTRIBUTES = ("_mapping", "_parent", "_cached_attr")


@pytest.fixture
def data():
    graph = random_graph()
    assert graph.is_node_attr("x")  # which fills its cache
    return graph


def test_pygs_private_attributes_exist(data):
    assert set(DATA_ATTRIBUTES) <= vars(data).keys(), GONE
    assert set(STORAGE_ATTRIBUTES) <= vars(data.stores[0]).keys(), GONE


def test_the_quick_copy_is_pygs_own(data):
    (copied, entries), expected = private.copy_data(data), copy.copy(data)
    for ours, theirs in ((copied, expected), (copied.stores[0], expected.stores[0])):
        assert vars(ours).keys() == vars(theirs).keys(), GONE
    entries["x"] = torch.zeros(data.num_edges)
    copied.num_nodes = data.num_nodes
    assert copied.is_edge_attr("x") and data.is_node_attr("x") and data.x.dim() == 2, GONE
    assert copied.stores[0]._parent() is copied, GONE


def test_a_typed_storage_shows_its_entries():
    hetero = copy.copy(random_hetero())
    private.entries(hetero["paper"])["new"] = 7
    assert hetero["paper"].new == 7, GONE


def test_pyg_keeps_one_way_edges_under_the_same_key():
    if not hasattr(torch_geometric.sampler.SamplerOutput, "orig_row"):
        pytest.skip("this PyG keeps none")
    assert private.ORIGINAL_EDGES in Path(node_loader.__file__).read_text("utf-8"), GONE


def test_no_other_module_touches_pygs_private_attributes():
    names = (*DATA_ATTRIBUTES, *STORAGE_ATTRIBUTES, private.ORIGINAL_EDGES)
    pattern = re.compile(rf"""(?<!self)[."']({"|".join(names)})\b""")
    files = Path(gpusample.__file__).parent.rglob("*.py")
    assert [f.name for f in files if pattern.search(f.read_text("utf-8"))] == ["private.py"]
