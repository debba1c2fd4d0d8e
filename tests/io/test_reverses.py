"""Reverse edges, in memory and on disk: a later edge never changes the graph of an earlier time."""

import copy

import numpy as np
import pandas
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData

from gpusample import GPUNeighborLoader, datasets, load, prepare
from gpusample.cli import train
from gpusample.io.reverses import add_reverse_edges

LIKES, LIKED = ("a", "likes", "b"), ("b", "rev_likes", "a")
KNOWS, KNOWN = ("a", "knows", "a"), ("a", "rev_knows", "a")
SCHEMAS = [(None,), (KNOWS, LIKES), (LIKES, LIKED), (KNOWS, KNOWN)]
# The number of an edge's type, its source, its target and its time
ROWS = st.lists(st.tuples(*(st.integers(0, most) for most in (1, 2, 2, 3))), max_size=14)


def graph_of(rows, schema, unit):
    data = Data(num_nodes=20) if schema == (None,) else HeteroData()
    for number, edge_type in enumerate(schema):
        own = [row[1:] for row in rows if row[0] % len(schema) == number]
        columns = torch.tensor(own, dtype=torch.int64).view(-1, 3).T
        edges = data if edge_type is None else data[edge_type]
        edges.edge_index, edges.edge_time = columns[:2], columns[2] * unit
        for node_type in edge_type[::2] if edge_type else ():
            data[node_type].num_nodes = 20
    return data


def in_memory(data, _):
    data = copy.copy(data)
    add_reverse_edges(data, undirected=True)
    return data


def on_disk(data, folder):
    return prepare(data, folder, undirected=True, time_attr="edge_time").to_data()


def listed(data):
    """Return each type's edges with their times, in order."""
    return {
        edges._key: [*zip(*edges.edge_index.tolist(), edges.edge_time.tolist(), strict=True)]
        for edges in data.edge_stores
    }


@pytest.mark.parametrize("undirected", [in_memory, on_disk])
@given(ROWS, st.integers(0, 2), st.sampled_from(SCHEMAS), st.sampled_from([1, 2**60, 0.25]))
@example([(0, 0, 1, 1), (0, 1, 0, 3)], 2, (None,), 1)
def test_later_rows_never_change_the_earlier_edges(
    tmp_path, tune, undirected, rows, now, schema, unit
):
    tune(CHUNK_EDGES=4)
    data = graph_of(rows, schema, unit)
    whole = listed(undirected(data, tmp_path))
    earlier = graph_of([row for row in rows if row[3] <= now], schema, unit)
    assert listed(undirected(earlier, tmp_path)) == {
        edge_type: [edge for edge in edges if edge[2] <= now * unit]
        for edge_type, edges in whole.items()
    }
    assert whole == listed(in_memory(data, None))
    everything = {edge for edges in whole.values() for edge in edges}
    assert everything == {(target, source, time) for source, target, time in everything}
    assert listed(undirected(in_memory(data, None), tmp_path)) == whole


def test_a_later_reply_does_not_replace_the_reverse_of_an_earlier_edge(files):
    files({"e.csv": "from,to,when\nann,bob,1\nbob,ann,9\n"})
    read = datasets.tables("e.csv", time="when", undirected=True)
    stored = prepare("e.csv", "graph", columns={"time": "when"}, undirected=True)
    for graph in read.data, stored:
        when = {"time_attr": "edge_time", "input_time": torch.tensor([5])}
        (batch,) = GPUNeighborLoader(graph, [-1], torch.tensor([0]), **when, device="cpu")
        assert read.node_ids[batch.n_id] == ["ann", "bob"] and batch.edge_time.tolist() == [1]


def test_times_of_tables_differ_by_their_fractions(files):
    files({"e.csv": "from,to,when\nann,bob,0.2\nbob,ann,0.9\n"})
    read = datasets.tables("e.csv", time="when", undirected=True)
    stored = prepare("e.csv", "graph", columns={"time": "when"}, undirected=True)
    again = prepare(datasets.tables("e.csv", time="when"), "again", undirected=True)
    for graph in read.data, stored, again:
        assert graph.edge_time.tolist() == [0.2, 0.9, 0.2, 0.9]


def test_the_times_of_arrays_are_those_of_time_attr(files):
    np.savez("g.npz", edge_index=[[0, 1], [1, 0]], num_nodes=3, year=[1, 9])
    assert prepare("g.npz", "graph", undirected=True, time_attr="year").year.tolist() == [1, 9] * 2
    assert prepare("g.npz", "graph", undirected=True).year.tolist() == [1, 9]
    with pytest.raises(ValueError, match="prepare it again with time_attr='year'"):
        GPUNeighborLoader(load("graph"), [-1], [0], 5, time_attr="year")
    np.savez("g.npz", edge_index=[[0, 1], [1, 0]], num_nodes=3, year=[1, 1])
    graph = prepare("g.npz", "graph", undirected=True)
    assert GPUNeighborLoader(graph, [-1], [0], 5, time_attr="year")([0]).n_id.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("key", "count"),
    [
        *[(key, 2) for key in ("time", "t", "edge_year", "Timestamp", "created_at", "when")],
        *[(key, 1) for key in ("edge_weight", "sentiment")],
    ],
)
def test_reverse_relations_know_times_by_their_name(key, count):
    data = graph_of([(0, 0, 1, 1), (1, 1, 0, 9)], (LIKES, LIKED), 1)
    for edges in data.edge_stores:
        edges[key] = edges.pop("edge_time")
    add_reverse_edges(data)
    assert data[LIKES][key].tolist() == [1, 9][:count]


def test_reverse_relations_complete_an_existing_rev_type():
    add_reverse_edges(data := graph_of([(0, 0, 1, 1), (1, 1, 0, 9)], (LIKES, LIKED), 1))
    assert listed(data) == {LIKES: [(0, 1, 1), (0, 1, 9)], LIKED: [(1, 0, 9), (1, 0, 1)]}


@pytest.mark.parametrize("undirected", [in_memory, on_disk])
def test_a_reverse_needs_the_attributes_of_its_type(tmp_path, undirected):
    data = graph_of([(0, 0, 1, 1), (1, 1, 0, 1)], (LIKES, LIKED), 1)
    data[LIKES].edge_attr = torch.ones(1)
    assert undirected(data, tmp_path).num_edges == 2
    data[LIKED].edge_time += 1
    with pytest.raises(ValueError, match=r"'likes'.* no 'edge_attr' of the same form"):
        undirected(data, tmp_path)


def test_train_adds_reverses_at_the_times_of_tables(run, files, monkeypatch):
    graphs, fit = [], train.fit

    def watched(task, *args, **options):
        graphs.append(task.data)
        return fit(task, *args, **options)

    monkeypatch.setattr(train, "fit", watched)
    files({"e.csv": "from,to,day\n0,1,2024-01-01\n1,0,2024-01-09\n"})
    pandas.DataFrame({"id": range(5), "kind": [*"ababa"]}).to_csv("n.csv", index=False)
    options = "--nodes", "n.csv", "--label", "kind", "--epochs", "1", "--device", "cpu"
    assert run("train", "e.csv", "--undirected", *options)[0] == 0
    assert graphs[0].edge_index.tolist() == [[0, 1, 1, 0], [1, 0, 0, 1]]
    assert "edge_time" not in graphs[0]
