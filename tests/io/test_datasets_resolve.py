import pytest

from gpusample import datasets


@pytest.mark.parametrize(("name", "nodes"), [("synthetic", 20_000), ("products-twin:0.001", 2449)])
def test_resolve_generates_graphs_by_name(name, nodes):
    dataset = datasets.resolve(name)
    assert (dataset.name, dataset.data.num_nodes) == (name, nodes)


@pytest.mark.parametrize(
    ("name", "message"),
    [("cora", "unknown dataset 'cora'.*ogbn-arxiv"), ("products-twin:big", "is no number")],
)
def test_resolve_refuses_unknown_names(name, message):
    with pytest.raises(ValueError, match=message):
        datasets.resolve(name)
