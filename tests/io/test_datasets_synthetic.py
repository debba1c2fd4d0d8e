import tracemalloc

import pytest
import torch

from gpusample import datasets


def tensors(dataset):
    data = dataset.data
    return data.x, data.y, data.edge_index, dataset.train_idx, dataset.val_idx, dataset.test_idx


@pytest.fixture(scope="module")
def dataset():
    return datasets.synthetic()


@pytest.mark.parametrize(
    "sizes", [(2, 0, 0, 1), (2, 10, 1, 2), (7, 4, 3, 7), (1001, 600_002, 300, 5), (50_000, 2, 1, 3)]
)
def test_synthetic_has_the_sizes_asked_for(sizes):
    num_nodes, num_edges, num_features, num_classes = sizes
    dataset = datasets.synthetic(*sizes)
    data = dataset.data
    assert data.validate()
    assert (data.num_nodes, dataset.num_classes) == (num_nodes, num_classes)
    assert data.x.shape == (num_nodes, num_features) and data.x.dtype == torch.float32
    assert data.x.isfinite().all()
    assert data.edge_index.shape == (2, num_edges) and data.edge_index.dtype == torch.int64
    assert data.y.shape == (num_nodes,) and 0 <= data.y.min() <= data.y.max() < num_classes
    assert torch.equal(data.edge_index[:, 0::2], data.edge_index[:, 1::2].flip(0))
    assert not data.has_self_loops()
    everyone = torch.cat([dataset.train_idx, dataset.val_idx, dataset.test_idx])
    assert torch.equal(everyone.sort().values, torch.arange(num_nodes))


def test_the_seed_alone_decides_a_synthetic_graph():
    first = datasets.synthetic(500, 4000, seed=1)
    state = torch.get_rng_state()
    again, other = datasets.synthetic(500, 4000, seed=1), datasets.synthetic(500, 4000, seed=2)
    assert all(map(torch.equal, tensors(first), tensors(again)))
    assert not any(map(torch.equal, tensors(first), tensors(other)))
    assert torch.equal(state, torch.get_rng_state())


def test_node_ids_say_nothing_about_degree_or_class(dataset):
    data = dataset.data
    degree = data.edge_index[1].bincount(minlength=data.num_nodes)
    columns = torch.stack([torch.arange(data.num_nodes), degree, data.y]).double()
    assert columns.corrcoef()[0, 1:].abs().max() < 0.03
    assert (data.y[1:] == data.y[:-1]).float().mean() < 0.12


def test_neighbors_predict_a_class_better_than_features_alone(dataset):
    data, train, test = dataset.data, dataset.train_idx, dataset.test_idx

    def nearest_class_mean(x):
        means = torch.stack([x[train][data.y[train] == c].mean(0) for c in range(10)])
        return (torch.cdist(x[test], means).argmin(1) == data.y[test]).float().mean()

    source, target = data.edge_index
    smoothed = data.x.index_add(0, target, data.x[source])
    smoothed /= 1 + target.bincount(minlength=data.num_nodes)[:, None]
    assert 0.3 < nearest_class_mean(data.x) < nearest_class_mean(smoothed) - 0.2


def test_products_twin_is_a_scaled_ogbn_products():
    twin = datasets.products_twin(0.02)
    data = twin.data
    assert repr(twin) == (
        "products-twin:0.02: 48,981 nodes, 2,474,366 edges, 47 classes, split 3,932 / 786 / 44,263"
    )
    assert data.num_features == 100
    degrees = data.edge_index[1].bincount(minlength=data.num_nodes).sort(descending=True).values
    assert 0.70 < degrees[: data.num_nodes * 3 // 10].sum() / data.num_edges < 0.78
    assert degrees[0] > 100 * degrees.median()


def test_products_twin_needs_little_more_memory_than_its_result():
    tracemalloc.start()
    try:
        twin = datasets.products_twin(0.05)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    result = sum(tensor.nbytes for tensor in tensors(twin))
    assert result < peak < 1.1 * result


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_nodes": 1}, "num_nodes must be an integer, 2 or more, not 1"),
        ({"num_nodes": 1e4}, "num_nodes must be an integer.*10000.0"),
        ({"num_edges": 7}, "even, not 7"),
        ({"num_edges": -2}, "num_edges.*-2"),
        ({"num_features": -1}, "num_features.*-1"),
        ({"num_classes": 0}, "num_classes.*0"),
        ({"num_nodes": 5}, r"at most num_nodes \(5\), not 10"),
        ({"seed": None}, "seed.*None"),
    ],
)
def test_synthetic_refuses_bad_sizes(options, message):
    with pytest.raises(ValueError, match=message):
        datasets.synthetic(**options)


@pytest.mark.parametrize("scale", [0, -1, float("nan"), float("inf"), "1"])
def test_products_twin_refuses_a_bad_scale(scale):
    with pytest.raises(ValueError, match="scale must be"):
        datasets.products_twin(scale)
