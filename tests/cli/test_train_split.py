"""The split that `train` completes: no node is in two parts, and none is without a label."""

import numpy as np
import pytest

from gpusample.cli import train

Y = np.array([-1] * 5 + [0, 1] * 25)  # the first five have no label


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({"test": range(35, 55)}, [24, 6, 20]),
        ({"val": range(15), "test": range(45, 55)}, [30, 10, 10]),
        ({"train": range(25)}, [12, 4, 4]),
        ({"train": range(25), "test": range(45, 55)}, [16, 4, 10]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_the_missing_parts_of_a_split_are_drawn_from_other_nodes(
    run, files, monkeypatch, given, sizes
):
    splits, fit = [], train.fit

    def watched(task, *args, **options):
        splits.append({part: set(ids.tolist()) for part, ids in task.split.items()})
        return fit(task, *args, **options)

    monkeypatch.setattr(train, "fit", watched)
    parts = {f"{part}_idx": list(ids) for part, ids in given.items()}
    np.savez("graph.npz", edge_index=[[0], [1]], x=np.eye(55, 4), y=Y, **parts)
    assert run("train", "graph.npz", "--epochs", "1", "--device", "cpu")[0] == 0

    (split,), labelled = splits, set(range(5, 55))
    assert [len(split[part]) for part in ("train", "val", "test")] == sizes
    assert len(set.union(*split.values()) & labelled) == sum(sizes)
    for part, ids in given.items():
        assert split[part] <= set(ids)
