"""`prepare` stores `TensorFrame`s, and `load` maps them."""

import json
import pickle

import pytest
import torch

from gpusample import GPUNeighborLoader, load, prepare
from gpusample.io.prepared import frames, manifest
from support.frames import TensorFrame, check_frames, frame_graph, listed, torch_frame


def test_frames_come_back_and_are_sampled(device, tmp_path):
    data = frame_graph()
    data.small, data.bare = data.tf[:1], TensorFrame({}, {}, num_rows=30)
    graph = prepare(data, tmp_path)
    for key in ("tf", "edge_tf", "small", "bare"):
        assert listed(graph[key]) == listed(data[key])
    (batch,) = GPUNeighborLoader(graph, [2], batch_size=30, device=device)
    check_frames(batch, data)


@pytest.mark.parametrize("limit", [None, 1, 20])
def test_frames_follow_the_limit_and_the_reverse_edges(limit, tmp_path, tune):
    tune(CHUNK_BYTES=2048)
    data = frame_graph()
    data.edge_number = torch.arange(80)
    graph = prepare(data, tmp_path, undirected=True, limit_nodes=limit)
    assert listed(graph.tf) == listed(data.tf, range(limit or 30))
    assert listed(graph.edge_tf) == listed(data.edge_tf, graph.edge_number)


def test_a_pickle_holds_a_frame_only_once_it_has_changed(tmp_path):
    graph = prepare(frame_graph(width=500), tmp_path)
    assert len(pickle.dumps(graph)) < 10_000
    assert listed(pickle.loads(pickle.dumps(graph)).tf) == listed(graph.tf)
    graph.tf.feat_dict[torch_frame.multicategorical].values += 1
    assert listed(pickle.loads(pickle.dumps(graph)).tf) == listed(graph.tf)
    assert listed(load(tmp_path).tf) != listed(graph.tf)


def test_a_pickle_holds_an_edit_of_the_offsets_alone(tmp_path):
    graph = prepare(frame_graph(), tmp_path)
    graph.tf.feat_dict[torch_frame.multicategorical].offset[1:9] = 0
    assert listed(pickle.loads(pickle.dumps(graph)).tf) == listed(graph.tf)
    assert listed(load(tmp_path).tf) != listed(graph.tf)


def test_only_a_folder_with_a_frame_needs_version_2_and_the_extra(tmp_path, monkeypatch):
    data = frame_graph()
    prepare(data, tmp_path / "with")
    del data.tf, data.edge_tf
    prepare(data, tmp_path / "without")
    assert [manifest.read(tmp_path / name)["version"] for name in ("with", "without")] == [2, 1]
    monkeypatch.setattr(frames, "WITH_TORCH_FRAME", False)
    assert load(tmp_path / "without").num_nodes == 30
    with pytest.raises(ImportError, match=r"gpusample\[frame\]"):
        load(tmp_path / "with")


def test_a_frame_whose_arrays_do_not_fit_is_refused(tmp_path):
    data = frame_graph()
    prepare(data, tmp_path)
    fields = json.loads((tmp_path / manifest.NAME).read_text())
    fields["nodes"][0]["attributes"]["tf"]["frame"]["rows"] = 31
    (tmp_path / manifest.NAME).write_bytes(manifest.encode(fields))
    with pytest.raises(ValueError, match=r"damaged.*does not fit"):
        load(tmp_path)

    data.tf.feat_dict[torch_frame.multicategorical].offset[3] = -1
    with pytest.raises(ValueError, match=r"offset of data\.tf\.multicategorical"):
        prepare(data, tmp_path)
