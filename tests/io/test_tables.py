"""Forms of tables, choices of columns, types, and the ids."""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas
import polars
import pyarrow
import pytest
import torch

from gpusample import GPUNeighborLoader, datasets
from gpusample.io import dataset as _ids
from gpusample.io.arrays import Sink
from gpusample.io.tables import database, values
from gpusample.io.tables.database import Column, connected
from support.tables import EDGES, GRAPH, LONG, NODES, named_edges, plain

PAIR = pandas.DataFrame({"from": ["a"], "to": ["b"]})


def frame(text):
    types = dict.fromkeys(["id", "from", "to"], str)
    found = pandas.read_csv(io.StringIO(text), dtype=types, keep_default_na=False, na_values=[""])
    return found.assign(joined=pandas.to_datetime(found.joined)) if "joined" in found else found


def parquet(table, name):
    table.to_parquet(name)
    return name


def spark(suffix, write):
    def save(table, name):
        Path(name).mkdir()
        for file in "_SUCCESS", ".part-0.crc":
            Path(name, file).write_text("x")
        for number, rows in (2, table[:2]), (3, table[:0]), (10, table[2:]):
            write(rows, f"{name}/part-{number}{suffix}", index=False)
        return name

    return save


FORMS = {
    "pandas": lambda table, _: table,
    "Polars": lambda table, _: polars.from_pandas(table),
    "lazy Polars": lambda table, _: polars.from_pandas(table).lazy(),
    "Arrow": lambda table, _: pyarrow.Table.from_pandas(table),
    "Parquet": parquet,
    "Parquet parts": spark(".snappy.parquet", pandas.DataFrame.to_parquet),
    "CSV parts": spark(".csv.gz", pandas.DataFrame.to_csv),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_table_gives_the_same_graph(files, form):
    dataset = datasets.tables(form(frame(EDGES), "e"), form(frame(NODES), "n"), label="kind")
    assert plain(dataset) == GRAPH
    assert dataset.num_classes == 3 and dataset.data.x.dtype == torch.float32


def test_partitions_are_columns(files):
    files({"run=1/n/kind=a%2Fb/0.csv": "id\nb\n", "run=1/n/kind=[x]/0.csv": "id\na\n"})
    dataset = datasets.tables(PAIR, "run=1/n", label="kind")
    assert plain(dataset) == {
        **{"ids": ["a", "b"], "classes": ["[x]", "a/b"], "y": [0, 1], "edge_index": [[0], [1]]}
    }


def test_the_files_of_one_table_must_share_their_header(files):
    files({"e/0.csv": "from,to\na,b\n", "e/1.csv": "to,from\nb,c\n"})
    with pytest.raises(ValueError, match=r"1.csv begins with \['to', 'from'\]"):
        datasets.tables("e")


def test_a_partition_replaces_no_column(files):
    files({"e/c1=x/0.csv": "from,to\na,b\n"})
    assert named_edges(datasets.tables("e")) == [("a", "b")]


@pytest.mark.parametrize(
    ("folder", "message"), [("day=1/more", "more is a folder"), ("_delta_log", "a Delta table")]
)
def test_a_folder_must_hold_only_the_files_of_its_table(files, folder, message):
    files({"e/0.csv": "from,to\na,b\n", f"e/{folder}/1.csv": "from,to\nb,c\n"})
    with pytest.raises(ValueError, match=f"^e: .*{message}"):
        datasets.tables("e")


@pytest.mark.parametrize("reach", [1, 3000, 20_000])
def test_rows_are_put_back_in_order(tune, monkeypatch, reach):
    tune(CHUNK_BYTES=1)
    monkeypatch.setattr(database, "_MOST_WAITING", 4000)
    places = np.argsort(np.arange(20_000) + np.random.default_rng(0).integers(reach, size=20_000))
    with connected(Sink()) as db:
        query = f"SELECT place, -place FROM {db.register(pandas.DataFrame({'place': places}))}"
        found = np.concatenate([part for (part,) in db.ordered_chunks(query, 2)])
    assert np.array_equal(found, -np.arange(20_000))


def test_features_are_read_with_no_join():
    """Features are matched with the nodes by their order, which a join need not keep."""
    cells = values.number(Column(0, "", "VARCHAR"), ",")
    with connected(Sink()) as db:
        ((_, plan),) = db.rows(f"EXPLAIN SELECT {cells} FROM (SELECT range::TEXT c0 FROM range(9))")
    assert "PROJECTION" in plan.upper() and "JOIN" not in plan.upper()


def test_the_summary_gives_column_roles_and_rows_left_out(files, capsys):
    files(
        {
            "e.csv": EDGES + "NA,nobody\n,NA\n",
            "n.csv": NODES.replace(",31,", ",n/a,") + "\\N,,,,,\n",
        }
    )
    dataset = datasets.tables("e.csv", "n.csv", label="KIND")
    assert dataset.data.x[:, 0].tolist() == [40.5, 45, 27, 52, 38]
    assert capsys.readouterr().out.splitlines() == [
        "n.csv: 5 nodes",
        "  'id': node_ids",
        "  'name': left out (text)",
        "  'age': x (the mean stands in for 1 missing)",
        "  'income': x",
        "  'joined': time (seconds since 1970, UTC)",
        "  'kind': y (3 classes: 'blue', 'green', 'red'; 1 missing)",
        "  Left out 1 row with no id.",
        "e.csv: 5 edges",
        "  'from': source",
        "  'to': target",
        "  Left out 1 row with no source or no target.",
        "  Left out 1 edge of 6 with an unknown node, such as 'nobody' in column 'to'.",
    ]


@pytest.mark.parametrize("as_text", [False, True])
def test_columns_become_features_labels_and_the_split(files, as_text):
    nodes = pandas.DataFrame(
        {
            "v": [[1.0, 2.0], None, [3.0, 8.0]],
            "flag": [True, False, True],
            "town": ["y", None, "x"],
            "rank": [10, np.nan, 9],
            "split": ["train", "test", "valid"],
        },
        index=pandas.Index(["a", "b", "c"], name="key"),
    )
    if as_text:
        nodes.to_csv(nodes := "n.csv")
    dataset = datasets.tables(PAIR, nodes, label="rank")
    assert dataset.data.x.tolist() == [[1, 2, 1], [2, 5, 0], [3, 8, 1]]
    assert (dataset.data.y.tolist(), dataset.class_names) == ([1, -1, 0], [9, 10])
    assert [int(ids) for ids in (dataset.train_idx, dataset.val_idx, dataset.test_idx)] == [0, 2, 1]
    chosen = datasets.tables(PAIR, nodes, features=["town", 2])
    assert chosen.data.x.tolist() == [[0, 1, 1], [0, 0, 0], [1, 0, 1]]


def test_a_column_that_is_empty_in_its_first_rows_is_read():
    nodes = pandas.DataFrame({"id": ["a", "b", *map(str, range(3000))], "w": [None] * 3001 + ["4"]})
    assert datasets.tables(PAIR, nodes).data.x.unique().tolist() == [4]


def test_a_fraction_among_pandas_objects_is_not_rounded():
    nodes = pandas.DataFrame({"id": range(5000), "w": pandas.Series([1] * 5000, dtype=object)})
    nodes.loc[1237, "w"] = 2.5
    assert datasets.tables(pandas.DataFrame({"a": [0], "b": [1]}), nodes).data.x[1237] == 2.5


def test_ids_match_across_column_types(files):
    files({"n.csv": f"id\n007\n7\n{LONG}\n{LONG[:-1]}8\n"})
    edges = pandas.DataFrame({"a": [int(LONG), int(LONG), 7], "b": [7.0, np.nan, 7.0]})
    assert named_edges(datasets.tables(edges, "n.csv")) == [(LONG, "7"), ("7", "7")]
    assert datasets.tables(edges).node_ids.tolist() == [7, int(LONG)]


@pytest.mark.parametrize(
    ("nodes", "choices", "message"),
    [
        ({"id": [float(LONG)]}, {}, "column 0 has the id 1.2.*rounded"),
        ({"id": [[1]]}, {}, "column 'id' holds .*ids must be"),
        ({"id": ["a", "b"], "v": [[1], [1, 2]]}, {}, "column 'v' has lists of 1 and of 2"),
        ({"id": ["a"], "v": ["x"]}, {"label": 1, "task": "regression"}, "column 'v' has 'x'"),
        ({"id": ["a"], "v": [1]}, {"label": "w"}, "no column 'w' for label.*'id', 'v'"),
        ({"id": ["a"], "v": [1]}, {"label": 1, "features": "v"}, "column 'v' is the label"),
        ({"id": ["a"]}, {"source": 1}, "column 'to' is both"),
        (None, {"label": 1}, "label chooses a column of the nodes"),
    ],
)
def test_tables_refuses_bad_columns_and_choices(nodes, choices, message):
    with pytest.raises(ValueError, match=message):
        datasets.tables(PAIR, nodes and pandas.DataFrame(nodes), **choices)


@pytest.mark.parametrize("name", ["e*.csv", "e[1].csv", "e?\\'; --.csv", "a=b/e.csv"])
def test_file_and_column_names_never_become_sql(files, name):
    odd = "x\"'); DROP TABLE t0; --"
    quoted = '"' + odd.replace('"', '""') + '"'
    files({"e1.csv": "p,q,r\n1,2,3\n", name: f"{quoted},c0,*\nit's,b,c\n"})
    assert named_edges(datasets.tables(name, source="*", target=odd)) == [("c", "it's")]


def test_nothing_comes_from_the_network(files):
    with pytest.raises(FileNotFoundError, match="download it first"):
        datasets.tables("nowhere://edges.csv")
    with connected(Sink()) as db:
        settings = dict(db.rows("SELECT name, value FROM duckdb_settings()"))
    assert settings["autoload_known_extensions"] == "false"
    assert settings["autoinstall_known_extensions"] == "false"


def test_dicts_of_tables_give_a_heterogeneous_graph(files):
    rates, follows = ("user", "rates", "film"), ("user", "follows", "user")
    files({"r.csv": "day,f,u\n1970-01-02,1,2\n1970-01-03,2,2\n", "f.csv": "id,genre\n2,x\n1,y\n"})
    dataset = datasets.tables(
        {rates: "r.csv", follows: pandas.DataFrame({"a": [2, 5, 9], "b": [5, 2, 2]})},
        {"film": "f.csv"},
        source={rates: "u"},
        label="genre",
        undirected=True,
    )
    data = dataset.data
    assert {key: ids.tolist() for key, ids in dataset.node_ids.items()} == {
        "film": [2, 1],
        "user": [2, 5, 9],
    }
    assert data[rates].edge_index.tolist() == [[0, 0], [1, 0]]
    assert data["rev_rates"].edge_index.tolist() == [[1, 0], [0, 0]]
    assert data["rev_rates"].edge_time.tolist() == [86400, 172800]
    assert data[follows].edge_index.tolist() == [[0, 1, 2, 0], [1, 0, 0, 2]]
    seeds = dataset.target_type, dataset.node_ids["film"].nodes(1)
    (batch,) = GPUNeighborLoader(data, [-1], input_nodes=seeds, device="cpu")
    assert dataset.node_ids["user"][batch["user"].n_id] == [2] and batch["film"].y.tolist() == [1]


@pytest.mark.parametrize("collide", [False, True])
@pytest.mark.parametrize("ids", [["é", "007", "7"], [-1, 2**62, 7]])
def test_node_ids_finds_the_node_of_each_id(ids, collide, monkeypatch):
    if collide:
        monkeypatch.setattr(_ids.xxhash, "xxh3_64_intdigest", lambda _: 0)
    table = pandas.DataFrame({"a": ids, "b": ids})
    found = pickle.loads(pickle.dumps(datasets.tables(table, table[["a"]]).node_ids))
    assert list(found) == ids and found[-1] == ids[2] and found[torch.tensor([2, 0])] == ids[::-2]
    assert found.nodes(np.array(ids[::-1])).tolist() == [2, 1, 0]
    assert found.nodes([7, "7"]).tolist() == [2, 2] and ids[0] in found and "07" not in found
    with pytest.raises(KeyError, match="no node has the id '07'"):
        found.nodes("07")
