"""A batch's `TensorFrame` has the rows of the graph's, wherever that lies, with few waits."""

import copy
import pickle

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, GPUNeighborSampler
from gpusample.loader.base import engine_of
from gpusample.pyg.frames import blocks_of
from support.frames import (
    MultiNestedTensor,
    TensorFrame,
    check_frames,
    frame_graph,
    frame_of,
    listed,
    ragged,
    random_frame,
    torch_frame,
)

NUMBERS, LISTS = torch_frame.numerical, torch_frame.multicategorical


def tensors_of(frame):
    blocks = [block for _, block in blocks_of(frame)]
    return [t for b in blocks for t in ([b] if torch.is_tensor(b) else [b.values, b.offset])]


def test_a_small_ragged_column_is_sliced_correctly(device):
    # Its rows are [1 2][], [][], [3][4 5 6] and [][7].
    lists = MultiNestedTensor(4, 2, torch.arange(1, 8), torch.tensor([0, 2, 2, 2, 2, 3, 6, 6, 7]))
    data = Data(edge_index=torch.tensor([[0], [1]]), tf=frame_of({LISTS: lists}), num_nodes=4)
    (batch,) = GPUNeighborLoader(data, [1], torch.tensor([1, 3, 2]), batch_size=3, device=device)
    assert batch.n_id.tolist() == [1, 3, 2, 0]
    assert batch.tf.feat_dict[LISTS].values.tolist() == [7, 3, 4, 5, 6, 1, 2]
    assert batch.tf.feat_dict[LISTS].offset.tolist() == [0, 0, 0, 0, 1, 2, 5, 7, 7]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"disjoint": True},
        {"pad": True},
        {"defer": "tf"},
        {"transform_sampler_output": lambda out: out},
    ],
    ids=lambda options: "".join(options),
)
def test_batches_have_the_rows_of_their_ids(device, options):
    """Padding has the id 0, and so the first row, which every encoder can read."""
    data = frame_graph()
    loader = GPUNeighborLoader(data, [2, 2], batch_size=15, shuffle=True, device=device, **options)
    theirs = {t.data_ptr() for t in tensors_of(data.tf)}
    for batch in (*loader, loader([3]), loader.node_sampler.sample([5, 5])):
        check_frames(batch, data)
        assert {t.device for t in tensors_of(batch.tf)} == {device}
        assert not any(t.numel() and t.data_ptr() in theirs for t in tensors_of(batch.tf))
        assert not any("tf" in key for key in set(batch.keys()) - {"tf", "edge_tf"})
        batch.tf.validate()


@pytest.mark.parametrize("pad", [False, True])
def test_frames_of_types_that_have_no_rows_or_are_not_reached(device, pad):
    data = HeteroData()
    for kind, count in {"a": 9, "b": 7, "far": 5}.items():
        data[kind].tf = random_frame(count)
    data["none"].tf = frame_of({NUMBERS: torch.zeros(0, 2), LISTS: ragged(0, 1)})
    data["bare"].tf = TensorFrame({}, {}, num_rows=4)
    for source in ("b", "bare"):
        data[source, "to", "a"].edge_index = torch.randint(4, (2, 12))
    data["none", "to", "a"].edge_index = torch.zeros(2, 0, dtype=torch.int64)
    options = {"edge_label_index": ("b", "to", "a"), "batch_size": 12, "pad": pad}
    (batch,) = GPULinkNeighborLoader(data, [2], device=device, **options)
    for kind in ("a", "b", "far", "bare"):
        assert listed(batch[kind].tf) == listed(data[kind].tf, batch[kind].n_id)
    assert len(batch["none"].tf) == len(batch["none"].n_id)


def test_edge_frames_go_where_edge_attributes_go(device):
    def without_edges(out):
        out.edge = None
        return out

    data = frame_graph()
    options = {"batch_size": 30, "device": device, "seed": 0}
    (plain,) = GPUNeighborLoader(data, [2], **options)
    (unshown,) = GPUNeighborLoader(data, [2], edge_ids=False, **options)
    (lost,) = GPUNeighborLoader(data, [2], transform_sampler_output=without_edges, **options)
    assert listed(unshown.edge_tf) == listed(plain.edge_tf)
    assert "edge_tf" not in lost and listed(lost.tf) == listed(plain.tf)


@pytest.mark.parametrize("pad", [False, True])
def test_fixed_columns_add_no_wait_and_ragged_ones_one(virtual_gpu, pad):
    gpu = virtual_gpu(check=False)

    def count(data):
        loader = GPUNeighborLoader(data, [2], range(8), batch_size=2, pad=pad)
        gpu.stats.reset()
        assert len(list(loader)) == 4
        return gpu.stats.waits.total(), gpu.stats.launches["finish_batch"]

    fixed = frame_graph(fixed=True)
    waits, launches = count(Data(edge_index=fixed.edge_index, num_nodes=30))
    assert count(fixed) == (waits, launches + 4 * 8 * pad)
    assert count(frame_graph())[0] == waits + 4


def test_the_memory_plan_places_each_block(plug_in_cuda):
    data = frame_graph(600, 700, width=256)
    data.tf.feat_dict[LISTS] = ragged(600, 2, longest=150)
    options = {"batch_size": 2, "device": plug_in_cuda(check=False), "memory_budget": 2**20}
    with pytest.warns(UserWarning, match=r"keeps .*tf\.embedding.* in host memory"):
        loader = GPUNeighborLoader(data, [2], range(4), **options)
    stores = {attribute.name: store for attribute, store in engine_of(loader).stores.items()}
    assert stores["tf.numerical"].where == "cuda:0"
    assert stores["tf.embedding"].where.startswith("host") and stores["tf.embedding"].cache
    assert stores[f"tf.{LISTS}"].where.startswith("host") and not stores[f"tf.{LISTS}"].cache
    assert "tf.embedding cache" in loader.describe()
    for batch in loader:
        check_frames(batch, data)


def test_a_frame_on_the_gpu_is_read_in_place_and_shared(cuda):
    data = frame_graph().to(cuda)
    one, other = (GPUNeighborLoader(data, [2], batch_size=30) for _ in range(2))
    assert [*engine_of(one).stores.values()] == [*engine_of(other).stores.values()]
    assert all("in place" in store.where for store in engine_of(one).stores.values())
    check_frames(next(iter(one)), data)


@pytest.mark.filterwarnings("ignore:.*is edited during an epoch")
def test_edits_of_a_frame_reach_the_batches(device):
    data = frame_graph()
    loader = GPUNeighborLoader(data, [1], batch_size=10, device=device)
    engine = engine_of(loader)
    for batch in loader:
        check_frames(batch, data)
        assert batch.input_id[0] or engine_of(loader) is engine
        data.tf.feat_dict[NUMBERS] += 1
        data.tf.feat_dict[LISTS].values += 1
    data.tf.feat_dict[LISTS] = ragged(30, 2)
    data.edge_tf = random_frame(80)
    check_frames(next(iter(loader)), data)


@pytest.mark.parametrize("nodes", [None, [29]])
def test_refresh_takes_in_unseen_edits_and_new_rows(device, nodes):
    data = frame_graph()
    data.tf.feat_dict[LISTS] = lists = ragged(30, 2, longest=9)
    sampler = GPUNeighborSampler(data, [1], device=device)
    data.tf.feat_dict[NUMBERS].numpy()[29] += 1
    lists.values.numpy()[-1] += 1
    lists.offset.numpy()[-2] = lists.offset[-3]
    sampler.refresh(nodes)
    check_frames(sampler.sample([29]), data)
    data.tf, data.num_nodes = torch_frame.cat([data.tf, random_frame(2)], dim=0), 32
    sampler.refresh(nodes)
    check_frames(sampler.sample([31, 29]), data)


def test_gradients_flow_and_pickles_work():
    data = frame_graph()
    loader = GPUNeighborLoader(data, [0], batch_size=4, device="cpu")
    check_frames(next(iter(pickle.loads(pickle.dumps(loader)))), data)
    numbers = data.tf.feat_dict[NUMBERS].requires_grad_()
    next(iter(loader)).tf.feat_dict[NUMBERS].sum().backward()
    assert numbers.grad[:, 0].tolist() == [1] * 4 + [0] * 26


def test_a_subclass_keeps_its_class_and_its_own_indexing():
    class Noted(TensorFrame):
        note = "whole"

    class Indexed(Noted):
        def __getitem__(self, index):
            rows = super().__getitem__(index)
            rows.note = "indexed"
            return rows

    for kind, note in ((Noted, "whole"), (Indexed, "indexed")):
        data = frame_graph()
        data.tf.__class__ = kind
        batch = next(iter(GPUNeighborLoader(data, [2], device="cpu")))
        assert type(batch.tf) is kind and batch.tf.note == note
        check_frames(batch, data)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda offset: offset[:-1],
        lambda offset: offset + 1,
        lambda offset: offset.float(),
        lambda offset: offset.index_fill(0, torch.tensor([5]), 10**6),
    ],
)
def test_wrong_offsets_are_refused_and_leave_the_loader_usable(spoil):
    data = frame_graph()
    loader = GPUNeighborLoader(data, [2], device="cpu")
    good = data.tf.feat_dict[LISTS]
    data.tf.feat_dict[LISTS] = bad = copy.copy(good)
    bad.offset = spoil(good.offset)
    with pytest.raises(ValueError, match=r"offset of tf\.multicategorical must be 61 integers"):
        next(iter(loader))
    data.tf.feat_dict[LISTS] = good
    check_frames(next(iter(loader)), data)


def test_a_block_of_another_length_is_refused():
    data = frame_graph()
    data.tf.feat_dict[torch_frame.categorical] = torch.zeros(29, 2)
    with pytest.raises(
        ValueError, match=r"tf\.categorical has 29 rows, and its TensorFrame has 30"
    ):
        GPUNeighborLoader(data, [2], device="cpu")
