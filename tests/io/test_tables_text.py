"""CSV as people save it gives the clean file's graph, or a message that names the cause."""

import gzip
import re

import pytest

from gpusample import datasets
from gpusample.io.tables import text as sniffing
from support.tables import EDGES, GRAPH, NODES, named_edges, plain


def separated(text, separator):
    return re.sub(",(?! )", separator, text)


def dated(form):
    return lambda text: re.sub(r"(\d{4})-(\d\d)-(\d\d)", form, text)


SAME = {
    "clean": lambda text: text,
    "tabs, gzipped": lambda text: gzip.compress(separated(text, "\t").encode()),
    "spaces": lambda text: "% A graph\n" + separated(text, " ").replace(" \n", ' ""\n'),
    "bars": lambda text: separated(text, "|"),
    "spaces after commas": lambda text: separated(text, ", "),
    "German Excel": lambda text: (
        "\ufeffsep=;\r\n" + separated(text, ";").replace(".", ",").replace("\n", "\r\n")
    ),
    "thousands": lambda text: text.replace("1234.5", '"1,234.5"'),
    "no header": lambda text: text.partition("\n")[2],
    "comments": lambda text: "# A graph, small\n#\n# " + text.replace("\nNA,", "\n# more\nNA,"),
    "a title": lambda text: "My graph\n" + text,
    "a padded title": lambda text: f"My graph{',' * text.split()[0].count(',')}\n,\n{text}",
    "details": lambda text: "My graph,\nExported today\n\n" + text,
    "empty rows": lambda text: text.replace("\nNA,", "\n\n  \n,,\nNA,") + "\n\n",
    "joined files": lambda text: text.replace("\nNA,", f"\n{text.split()[0]}\nNA,"),
    "day first": dated(r"\3/\2/\1"),
    "month first": dated(r"\2/\3/\1 12:00 AM"),
    "with a zone": dated(r"\1-\2-\3T02:00:00+02:00"),
}


@pytest.mark.parametrize("change", SAME.values(), ids=SAME)
def test_every_csv_dialect_gives_the_same_graph(files, change):
    files({"e.csv": change(EDGES), "n.csv": change(NODES)})
    assert plain(datasets.tables("e.csv", "n.csv", label=-1)) == GRAPH


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("# Nodes: 3\n# FromNodeId\tToNodeId\n10\t9\n9\t0\n", [(10, 9), (9, 0)]),
        ("# A graph, small\n# From To\n10 9\n# more\n9 0 \n", [(10, 9), (9, 0)]),
        ("#Nodes 3\n#u v\n1 2\n", [(1, 2)]),
        ('from,to,note\na,b,"one\n\n# two\n"\nb,c,\n', [("a", "b"), ("b", "c")]),
        ("u v\n1 2\n", [(1, 2)]),
        ("a b\nb c\n", [("a", "b"), ("b", "c")]),
        ("1,2\n", [(1, 2)]),
        ("Title\n1,2\n2,3\n", [(1, 2), (2, 3)]),
        ("1,2,\\N\n3,4,5\n", [(1, 2), (3, 4)]),
        ("a,b\nb,c\n", [("a", "b"), ("b", "c")]),
        ("user1,user2\nuser2,user3\n", [("user1", "user2"), ("user2", "user3")]),
        ("left,right\nb,c\n", [("b", "c")]),
        ("source,target\nb,target\n", [("b", "target")]),
        ("#py,F#\nF#,'s\n", [("#py", "F#"), ("F#", "'s")]),
        ("7,007\n7,99999999999999999999\n", [("7", "007"), ("7", "99999999999999999999")]),
        ('src,dst\n"a\\"b",c\n\\N,c\n', [('a"b', "c")]),
        ("src,dst\nnull,None\n\\N,a\n", [("null", "None")]),
    ],
)
def test_a_text_file_of_edges_needs_no_node_table(files, text, edges):
    files({"e.txt": text})
    assert named_edges(datasets.resolve("e.txt")) == edges


def test_numbered_columns_are_a_header(files):
    files({"e.csv": "from,to\na,b\n", "n.csv": "word,0,1\na,0.5,2\nb,3,4\n"})
    assert datasets.tables("e.csv", "n.csv").data.x.tolist() == [[0.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "ids"),
    [("7 0\n8 1\n", [7, 8]), ("New York\nSan Jose\n", ["New York", "San Jose"])],
)
def test_spaces_in_a_node_table_separate_cells_only_beside_numbers(files, text, ids):
    files({"e.csv": f"from,to\n{ids[0]},{ids[1]}\n", "n.txt": text})
    assert datasets.tables("e.csv", "n.txt").node_ids.tolist() == ids


def test_a_row_that_looks_like_a_comment_is_counted(files, capsys):
    files({"e.csv": "from,to\na,b\n# 1,b\n"})
    assert named_edges(datasets.tables("e.csv")) == [("a", "b")]
    assert "Left out 1 row" in capsys.readouterr().out


def test_a_header_among_the_rows_is_refused(files):
    files({"late.csv": "Exported,2024-01-31\nsource,target\na,b\n"})
    with pytest.raises(ValueError, match="the row of 'source' looks like a header"):
        datasets.tables("late.csv")


def test_rows_beyond_the_sniffed_sample_are_read_too(files):
    rows = "".join(f"u{n},v{n}\n" for n in range(30_000))
    files({"e.csv": f'a,b\n{rows}"c,d",a\n'})
    edges = named_edges(datasets.tables("e.csv"))
    assert (len(edges), edges[0], edges[-1]) == (30_002, ("a", "b"), ("c,d", "a"))


LATE = "id,w\n" + "".join(f"n{n},{n}\n" for n in range(3000))
REFUSED = {
    "one column": ("1\n2\n", None, "no column 1 for target; its first row is one cell, '1'"),
    "aligned": (" a bb\ncc  d\n", None, "' a bb' is padded with spaces"),
    "spaces and tabs": ("1 2\t5\n2 3\t6\n", None, "both ' ' and '.t'"),
    "wider at the end": ("1,2\n2,3\n3,4,5\n", None, "line 1 is '1,2', and line 3 has 3 cells"),
    "sizes or a row": ("3 4\n1 2 5\n2 3 6\n", None, "'3 4' may be a title or a row"),
    "a quote above": ('# a,"b\n1,2\n2,3\n', None, "line 2 cannot be read as a row"),
    "a title or a row": ("a,\nb,1\nc,2\n", None, "'a,' may be a title or a row"),
    "ragged": ("s,t\na,b\nb,c\nc,d,e\nd,e,f\ne,f,g\n", None, "line [14]"),
    "short row": ("from,to\na,b\nc\nd,e\n", None, "line 3 is 'c', but most rows have 2 cells"),
    "open quote": ('from,to\na,b\nb,"c\nc,d\n', None, "quote"),
    "two separators": ("a;1,5\nb;2,5\n", None, "both ';' and ','"),
    "two line ends": ("from,to\r\na,b\nb,c\n", None, "two kinds of line end"),
    "Latin-1": ("from,to\né,b\n".encode("latin-1"), None, "line 2 is not text in UTF-8"),
    "UTF-16": (EDGES.encode("utf-16"), None, "not text in UTF-8"),
    "cut gzip": (gzip.compress(EDGES.encode())[:30], None, "cut short"),
    "workbook": (b"PK\x03\x04", None, "workbook"),
    "empty": ("", None, "it is empty"),
    "header only": ("from,to\n", None, "no row has ids"),
    "pandas' index": (",a,b\n0,x,y\n1,y,z\n", None, "column 0 has no name"),
    "7 and 7.0": (
        "from,to\n7,8.0\n8,7.0\na,b\n",
        None,
        "column 'to' has both the ids '.' and '..0'",
    ),
    "rounded": ("from,to\n1.23457E+18,1\n", None, "'1.23457E.18', which was rounded"),
    "no match": ("from,to\n7,8\n", NODES, "every edge names an unknown node, such as '7'"),
    "few match": ("from,to\n7,NA\nNA,7\nNA,NA\n", NODES, "2 edges of 3 with an unknown node"),
    "totals": (EDGES, NODES + "Total,,193,,2020-01-01,\n", "the last row, 'Total', has no edges"),
    "repeat": (EDGES, NODES + "NA,,,,2020-01-01,\n", "column 'id' has the id 'NA' in 2 rows"),
    "typo": (EDGES, NODES.replace(",45,", ",4S,"), "column 'age' has '4S', which is no finite"),
    "late typo": (EDGES, LATE + "x,1O\n", "column 'w' has '1O'"),
    "too large": (EDGES, NODES.replace(",45,", ",1e50,"), "column 'age' has '1e50'"),
    "money": (EDGES, "id,pay\nNA,$5\nNAN,$6\n", r"column 'pay' has '\$5'"),
    "1,234": (EDGES, 'id,pay\nNA,"1,234"\nNAN,5\n', "column 'pay' has '1,234', where the mark"),
    "1.234": (EDGES, "id;pay\nNA;1.234\nNAN;5\n", "column 'pay' has '1.234', where the mark"),
}


@pytest.mark.parametrize(("edges", "nodes", "message"), REFUSED.values(), ids=REFUSED)
def test_a_malformed_csv_gets_an_error_that_names_the_cause(files, edges, nodes, message):
    files({"e.csv": edges, "n.csv": nodes or ""})
    with pytest.raises(ValueError, match=f"^{'n' if edges == EDGES else 'e'}.csv: .*{message}"):
        datasets.tables("e.csv", nodes and "n.csv")


LONG = "id,w\n" + "".join(f"n{n},{n}\n" for n in range(25_000))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LONG.encode() + b"x,\xe9\nNA,1\n", "line 25,002.*UTF-8"),
        (LONG + "#x,1,2\n", "line 25,002 is '#x,1,2'"),
        (LONG + "x,1\r\ny,2\r\n", "line end"),
        (gzip.compress(LONG.encode())[:-2000], "cut short"),
    ],
    ids=["Latin-1", "no comment", "line ends", "cut gzip"],
)
def test_damage_far_down_a_file_is_reported(files, monkeypatch, content, message):
    monkeypatch.setattr(sniffing, "_HEAD_BYTES", 1000)
    files({"e.csv": "from,to\nn1,n2\n", "n.csv": content})
    with pytest.raises(ValueError, match=f"^n.csv: .*{message}"):
        datasets.tables("e.csv", "n.csv")


@pytest.mark.parametrize(
    ("cells", "result"),
    [
        (["2 Jan 1970", "Jan 3, 1970", "04.01.1970 00:01"], [86400, 172800, 259260]),
        (["1970-01-01 00:00:01.9", "1969-12-31 23:59:59.5"], [1.9, -0.5]),
        (["1700000000123456789", "2.0"], [1700000000123456789, 2]),
        (["01/02/2024", "03/04/2024"], "'01/02/2024', whose day or month may be first"),
        (["13/02/2024", "02/13/2024"], "both '02/13/2024' and '13/02/2024'"),
        (["13/02/24", "14/02/24"], "'13/02/24', which is no time"),
        (["2024-02-30", "2024-02-01"], "'2024-02-30', which is no time"),
        (["", "2024-02-01"], "empty cells"),
    ],
)
def test_dates_in_text_are_read_or_refused(files, cells, result):
    files({"e.tsv": "from\tto\twhen\n" + "".join(f"a\tb\t{cell}\n" for cell in cells)})
    if isinstance(result, list):
        assert datasets.tables("e.tsv", time="when").data.edge_time.tolist() == result
        return
    with pytest.raises(ValueError, match=f"^e.tsv: column 'when' has {result}"):
        datasets.tables("e.tsv", time=2)


def test_what_programs_write_for_no_label_is_no_class(files):
    files({"e.csv": "from,to\na,b\n", "n.csv": "id,kind\na,red\nb,nan\nc,NULL\nd,#N/A\n"})
    dataset = datasets.tables("e.csv", "n.csv", label="kind")
    assert (dataset.class_names, dataset.data.y.tolist()) == (["red"], [0, -1, -1, -1])


def test_doubtful_columns_and_labels_get_warnings(files):
    nodes = "id,day,kind\na,01/02/2024,Red\nb,01/03/2024,red\nTotal,01/04/2024,NA\n"
    files({"e.csv": "to,from\na,b\na,Total\n", "doubts.csv": nodes})
    with pytest.warns(UserWarning) as caught:
        dataset = datasets.tables("e.csv", "doubts.csv", label="kind")
    said = "\n".join(str(warning.message) for warning in caught)
    for doubt in "is no time", "'Red' and 'red'", "'NA' is a class":
        assert doubt in said
    assert "time" not in dataset.data and dataset.class_names == ["NA", "Red", "red"]
