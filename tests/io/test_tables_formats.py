"""Other programs' files give the clean file's graph, or an error that names what settles it."""

import networkx
import pandas
import pytest
import scipy.io
import scipy.sparse

from gpusample import datasets
from gpusample.io.tables.database import Database
from support.tables import named_edges

PATH, NUMBERS = [("a", "b"), ("b", "c")], [(1, 21), (21, 3)]
READ = {
    "Neo4j": (":START_ID,role,:END_ID\na,x,b\nb,y,c\n", {}, PATH),
    "an id first": ("payment,source,target\np,a,b\nq,b,c\n", {}, PATH),
    "target first": ("to,from\nb,a\nc,b\n", {}, PATH),
    "Neptune": ("~id,~label,~from,~to\ne,x,a,b\nf,x,b,c\n", {}, PATH),
    "one kind": ("user_id,friend_id\n1,21\n21,3\n", {}, NUMBERS),
    "MovieLens": ("1::21::9\n21::3::4\n", {}, NUMBERS),
    "KONECT": ("% asym positive\n% 2 3 3\n1 21  5 \n21 3\t2\n", {}, NUMBERS),
    "aligned": (" 1 21\n21  3\n", {}, NUMBERS),
    "a space at one end": ("1 21\n21 3 \n", {}, NUMBERS),
    "ids as floats": ("from,to\n1,21.0\n21,3.0\n", {}, NUMBERS),
    "no header": ("a,b\nc,d\nd,e\n", {"header": False}, [("a", "b"), ("c", "d"), ("d", "e")]),
    "a header of numbers": ("0,1\n1,21\n21,3\n", {"header": True}, NUMBERS),
    "delimiter": ("from~to\na~b\nb~c\n", {"delimiter": "~"}, PATH),
    "a quote as delimiter": ("from'to\na'b\nb'c\n", {"delimiter": "'"}, PATH),
    "cp1252": ("from,to\né,€\n".encode("cp1252"), {"encoding": "cp1252"}, [("é", "€")]),
    "UTF-16": ("from\tto\r\na\tb\r\nb\tc\r\n".encode("utf-16"), {"encoding": "utf-16"}, PATH),
}
TYPES = "two kinds of node.*Give their types"
REFUSED = {
    "triples": ("ann,knows,bob\nbob,likes,cy\ncy,knows,ann\n", "choose the source and the target"),
    "a weight between": ("a,0.5,b\nb,1.5,c\n", "column 1 does not look like ids"),
    "ratings": ("userId,movieId,rating\n1,1,4\n2,1,5\n", TYPES + r".*'user', 'to', 'movie'"),
    "a bare id": ("id,user_id\n1,1\n2,1\n", TYPES),
    "Neo4j's groups": (":START_ID(Actor),:END_ID(Film)\n1,1\n", TYPES),
    "KONECT": ("% bip unweighted\n1 1\n1 2\n", TYPES),
    "a wide matrix": ("%%MatrixMarket matrix coordinate pattern general\n2 3 1\n1 3\n", TYPES),
    "a short matrix": ("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 3\n", "SciPy"),
}


@pytest.mark.parametrize(("content", "options", "edges"), READ.values(), ids=READ)
def test_a_file_gives_its_edges(files, content, options, edges):
    files({"e.txt": content})
    assert named_edges(datasets.tables("e.txt", **options)) == edges


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_file_is_refused(files, content, message):
    files({"e.txt": content})
    with pytest.raises(ValueError, match=message):
        datasets.tables("e.txt")


def test_two_kinds_of_id_stay_apart_with_types(files):
    files({"e.csv": "userId,movieId,rating\n1,1,4\n2,1,5\n"})
    ids = datasets.tables({("user", "to", "movie"): "e.csv"}).node_ids
    assert (ids["user"].tolist(), ids["movie"].tolist()) == ([1, 2], [1])


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
@pytest.mark.parametrize("field", ["real", "pattern"])
def test_matrix_market_gives_the_matrix(files, field, symmetry):
    matrix = scipy.sparse.coo_matrix(([1.5, 1.5, 4], ([0, 2, 1], [2, 0, 1])), shape=(4, 4))
    scipy.io.mmwrite("g.mtx", matrix, field=field, symmetry=symmetry)
    dataset = datasets.tables("g.mtx", weight="weight" if field == "real" else None)
    assert dataset.node_ids.tolist() == [1, 2, 3, 4]
    assert sorted(named_edges(dataset)) == [(1, 3), (2, 2), (3, 1)]
    if field == "real":
        weights = dict(zip(named_edges(dataset), dataset.data.edge_weight.tolist(), strict=True))
        assert weights == {(1, 3): 1.5, (3, 1): 1.5, (2, 2): 4}


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_networkx_edge_lists_keep_their_dicts(files, delimiter):
    edges = [
        ("a", "b", {"weight": 1.5, "kind": "toll road"}),
        ("b", "c", {"weight": 2, "kind": "x"}),
    ]
    networkx.write_edgelist(networkx.DiGraph(edges), "g.edgelist", delimiter=delimiter)
    dataset = datasets.tables("g.edgelist", weight="weight", edge_type="kind")
    assert named_edges(dataset) == PATH
    assert (dataset.data.edge_weight.tolist(), dataset.data.edge_type.tolist()) == (
        [1.5, 2],
        [0, 1],
    )


def test_an_override_may_name_one_table(files):
    files({"e.csv": "a,b\n", "n.csv": "who;age\na;1\nb;2\n"})
    dataset = datasets.tables("e.csv", "n.csv", header={"edges": False}, delimiter={"nodes": ";"})
    assert named_edges(dataset) == PATH[:1] and dataset.data.x.tolist() == [[1], [2]]


def test_lists_and_tags_in_cells_become_features(files):
    nodes = 'id,place,genres\na,"0.5, 1.5",Action|Comedy\nb,"2, -1",Comedy\nc,"0, 3",\n'
    files({"e.csv": "from,to\na,b\n", "n.csv": nodes})
    x = datasets.tables("e.csv", "n.csv", features=["place", "genres"]).data.x
    assert x.tolist() == [[0.5, 1.5, 1, 1], [2, -1, 0, 1], [0, 3, 0, 0]]


def test_postcodes_that_nobody_chose_are_no_error(files):
    nodes = "id,postcode,age\na,10115,1\nb,SW1A,2\nc,80331,3\n"
    files({"e.csv": "from,to\na,b\n", "n.csv": nodes})
    assert datasets.tables("e.csv", "n.csv").data.x.tolist() == [[1], [2], [3]]


def test_a_stray_cell_among_whole_ids_gets_a_warning(files):
    files({"e.csv": "from,to\n1,2\n3,4\n5,#N/A\n"})
    with pytest.warns(UserWarning, match="'#N/A' is read as a node"):
        datasets.tables("e.csv")


def test_a_wide_table_takes_no_more_queries_than_a_narrow_one(files, monkeypatch):
    queries, execute = [], Database._execute
    monkeypatch.setattr(Database, "_execute", lambda *own: queries.append(1) or execute(*own))
    counts = []
    for width in 20, 400:
        cells = [[row * width + column for column in range(width)] for row in range(3)]
        pandas.DataFrame(cells, [*"abc"]).add_prefix("w").rename_axis("id").to_csv("n.csv")
        edges = pandas.DataFrame(PATH, columns=["from", "to"])
        assert datasets.tables(edges, "n.csv").data.x.tolist() == cells
        counts.append(len(queries) - sum(counts))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        (range(0, 180, 3), None, 0),
        (range(60), None, 0),
        ([0.5, 1.5] * 30, None, 0),
        ([1, 2, 3] * 20, None, 3),
        ([1, 2, 3] * 20, "regression", 0),
        (range(60), "classification", 60),
    ],
)
def test_a_quantity_is_a_regression(labels, task, classes):
    nodes = pandas.DataFrame({"id": range(60), "label": labels})
    dataset = datasets.tables(pandas.DataFrame({"from": [0], "to": [1]}), nodes, label=1, task=task)
    assert dataset.num_classes == classes
    assert classes or dataset.data.y.tolist() == list(labels)


def test_true_and_false_have_the_same_names_in_csv_and_parquet(files):
    nodes = pandas.DataFrame({"id": [*"ab"], "fraud": [True, False]})
    nodes.to_csv("n.csv", index=False)
    nodes.to_parquet("n.parquet")
    files({"e.csv": "from,to\na,b\n"})
    for name in "n.csv", "n.parquet":
        assert datasets.tables("e.csv", name, label="fraud").class_names == ["false", "true"]
