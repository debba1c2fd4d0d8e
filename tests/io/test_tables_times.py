"""Times are seconds that keep their fractions, and no two of them become one."""

import pandas
import polars
import pytest
import torch

from gpusample import datasets, prepare

LIKES, KNOWS = ("a", "likes", "b"), ("a", "knows", "a")
NANOSECONDS = ["2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000000002"]


def edges(times, name="when"):
    return pandas.DataFrame({"from": "a", "to": "b", name: times})


def dates(texts):
    return pandas.to_datetime(texts, format="ISO8601")


@pytest.fixture(params=["tables", "prepare"])
def read(request, tmp_path):
    if request.param == "tables":
        return lambda edges, nodes=None, **columns: datasets.tables(edges, nodes, **columns).data
    return lambda edges, nodes=None, **columns: prepare(
        edges, tmp_path / "graph", nodes=nodes, columns=columns
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([0.2, 0.9, -0.5], [0.2, 0.9, -0.5]),
        (["0.2", "0.90", "0.9", "1e-30", "3"], [0.2, 0.9, 0.9, 1e-30, 3.0]),
        (["0,2", "1.000,9"], [0.2, 1000.9]),
        ([1.0, 2.0], [1, 2]),
        (
            ["1700000000123456789.0", "1700000000123456788"],
            [1700000000123456789 - n for n in (0, 1)],
        ),
        (["1970-01-01 00:00:01.9", "1969-12-31T23:59:59.75Z"], [1.9, -0.25]),
        (["13.01.1970 00:00:00.5", "1970-01-01 02:00:00.000+02:00"], [1036800.5, 0.0]),
        (["1970-01-01 00:00:00.000000001"], [1e-9]),
        (["1970-01-01 00:00:01.000"], [1]),
        (dates(["2024-01-01 00:00:00.000001", "2024-01-01"]), [1704067200.000001, 1704067200.0]),
        (dates(["1969-12-31 23:59:59.999999999"]), [-1e-9]),
        (dates(["1970-01-01 01:00:00.999999999+01:00"]), [0.999999999]),
        (dates(["2024-01-01"]), [1704067200]),
    ],
    ids=lambda value: str(value[0]),
)
@pytest.mark.filterwarnings("ignore:data.time is taken to be per node")
def test_times_keep_their_fractions(read, given, expected):
    nodes = pandas.DataFrame({"id": [*"abcde"][: len(given)], "when": given})
    data = read(edges(given).assign(to="a"), nodes, time="when")
    dtype = torch.int64 if isinstance(expected[0], int) else torch.float64
    for times in data.edge_time, data.time:
        assert (times.tolist(), times.dtype) == (expected, dtype)


@pytest.mark.parametrize("time", ["when", None])
@pytest.mark.parametrize(
    "table",
    [
        edges(NANOSECONDS),
        edges(dates(NANOSECONDS)),
        edges(dates(NANOSECONDS).tz_localize("Asia/Tokyo")),
        polars.from_pandas(edges(dates(NANOSECONDS).tz_localize("UTC"))),
    ],
    ids=["text", "pandas", "pandas with a zone", "Polars with a zone"],
)
def test_dates_that_float64_would_merge_are_refused(table, time):
    with pytest.raises(ValueError, match=r"'when'.*00\.000000001.*00\.000000002.*float64"):
        datasets.tables(table, time=time)


@pytest.mark.parametrize(
    "tables",
    [
        {LIKES: edges(["9007199254740993", "9007199254740992", "0.5"])},
        {LIKES: edges(["9007199254740992.5", "9007199254740992"])},
        {LIKES: edges([2**53, 2**53 + 1]), KNOWS: edges([0.5])},
        {LIKES: edges([2**53 + 1]), KNOWS: edges(["9007199254740992", "0.5"])},
    ],
)
def test_numbers_that_float64_would_merge_are_refused(tables):
    with pytest.raises(ValueError, match=r"'9007199254740992'.*float64"):
        datasets.tables(tables, time="when")


def test_all_edge_types_have_times_of_one_dtype(read):
    data = read({LIKES: edges([1, 2]), KNOWS: edges([1.5])}, time="when")
    assert [data[own].edge_time.tolist() for own in (LIKES, KNOWS)] == [[1, 2], [1.5]]
    assert data[LIKES].edge_time.dtype == torch.float64


@pytest.mark.parametrize(
    ("other", "time", "message"),
    [
        (edges(["2024-01-01", None]), None, "column 'when' has empty cells"),
        (edges(["2024-01-01"], "since"), "when", "column 'since' has dates"),
    ],
)
def test_a_type_does_not_lose_its_dates_beside_one_that_has_times(other, time, message):
    """A temporal loader would take that type's edges at every time."""
    tables = {LIKES: edges(["2024-01-01"]), KNOWS: other}
    with pytest.raises(ValueError, match=f"knows.*{message}.*by type"):
        datasets.tables(tables, time=time)
    data = datasets.tables(tables, time={LIKES: "when"}).data
    assert "edge_time" in data[LIKES] and "edge_time" not in data[KNOWS]
