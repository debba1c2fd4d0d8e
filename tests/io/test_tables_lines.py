"""No row of a text file is lost or made up without an error."""

import gzip

import pytest

from gpusample import datasets, prepare
from gpusample.io.tables import text as sniffing
from support.tables import named_edges

ROWS = "from,to,note\n" + "a,b,\n" * 3000


@pytest.mark.parametrize(
    ("begin", "megabytes", "end"),
    [("c,d,", 3, "\na,b,\n"), ("c,d,", 33, "\na,b,\n"), ("c,d,", 33, ""), ("#", 3, ",d,\n")],
)
def test_a_line_that_is_too_long_is_refused(files, begin, megabytes, end):
    files({"e.csv": ROWS + begin + "z" * megabytes * 10**6 + end})
    with pytest.raises(ValueError, match=r"^e.csv: line 3,002 is .*Maximum line size"):
        datasets.tables("e.csv")


def test_a_node_whose_line_is_too_long_is_refused(files):
    nodes = "id,note\n" + "".join(f"n{n},\n" for n in range(3000)) + "x," + "z" * 33 * 10**6
    files({"e.csv": "from,to\nn1,n2\n", "n.csv.gz": gzip.compress(f"{nodes}\n".encode(), 1)})
    with pytest.raises(ValueError, match=r"^n.csv.gz: line 3,002 is .*Maximum line size"):
        datasets.tables("e.csv", "n.csv.gz")


def test_a_later_part_whose_line_is_too_long_is_named(files):
    files({"e/0.csv": ROWS, "e/1.csv": ROWS + "c,d," + "z" * 33 * 10**6})
    with pytest.raises(ValueError, match=r"^e: line 3,002 of e/1.csv is 'c,d,z.*Maximum line"):
        prepare("e", "graph")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_long_lines_within_the_limit_are_read(files, end):
    text = ROWS + f"c,d,{'z' * 1_900_000}\n" * 20
    files({"e.csv": text.replace("\n", end).encode()})
    assert datasets.tables("e.csv").data.num_edges == 3020


def test_a_quote_that_is_never_closed_swallows_no_rows(files):
    files({"e.csv": ROWS + 'c,d,"open\n' + f"a,b,{'z' * 95}\n" * 330_000})
    with pytest.raises(ValueError, match=r"^e.csv: line 3,002 .*unterminated quote"):
        datasets.tables("e.csv")


@pytest.mark.parametrize("rest", ["c,d,\n", 'c,d,\n# e,f"\n', 'c,d,\n# e,f",g\n'])
def test_a_quote_in_a_comment_swallows_no_rows(files, monkeypatch, rest):
    monkeypatch.setattr(sniffing, "_HEAD_BYTES", 1000)
    files({"e.csv": f'{ROWS}# see,"this\n{rest}'})
    with pytest.raises(ValueError, match=r"^e.csv: .*# see.*quote"):
        datasets.tables("e.csv")


@pytest.mark.parametrize("choices", [{}, {"source": "From"}])
def test_the_comments_of_one_part_cost_another_no_rows(files, choices):
    files({"e/0.txt": "# A graph\n# From To\n1 2\n", "e/1.txt": "# More\n\n2 3\n"})
    assert named_edges(datasets.tables("e", **choices)) == [(1, 2), (2, 3)]
    files({"e/2.txt": "3 4\n4 5\n5 6\n"})
    with pytest.raises(ValueError, match=r"^e: .*2.txt has '3 4' .*2 lines"):
        datasets.tables("e", **choices)
