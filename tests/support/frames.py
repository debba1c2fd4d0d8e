"""Graphs with `TensorFrame`s, and their contents as plain lists. It needs PyTorch Frame."""

import importlib.util
import itertools

import pytest
import torch
from torch_geometric.data import Data

from support.requirements import need

if not importlib.util.find_spec("torch_frame"):
    try:
        need(False, "PyTorch Frame")
    except pytest.skip.Exception as skipped:
        pytest.skip(str(skipped), allow_module_level=True)

import torch_frame
from torch_frame import TensorFrame
from torch_frame.data import MultiEmbeddingTensor, MultiNestedTensor


def ragged(rows, columns, dtype=torch.int64, longest=3):
    sizes = torch.randint(longest + 1, (rows * columns,))
    offset = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    return MultiNestedTensor(rows, columns, torch.randperm(int(offset[-1])).to(dtype), offset)


def frame_of(blocks, **more):
    def width(held):
        return (next(iter(held.values())) if isinstance(held, dict) else held).size(1)

    names = {kind: [f"{kind}{n}" for n in range(width(held))] for kind, held in blocks.items()}
    return TensorFrame(blocks, names, **more)


def random_frame(rows, fixed=False, width=3):
    embeddings = [torch.rand(rows, width), torch.rand(rows, 2)]
    blocks = {
        torch_frame.numerical: torch.rand(rows, 3),
        torch_frame.categorical: torch.randint(-1, 5, (rows, 2)),
        torch_frame.timestamp: torch.randint(1, 2000, (rows, 1, 7)),
        torch_frame.embedding: MultiEmbeddingTensor.from_tensor_list(embeddings),
    }
    if fixed:
        return frame_of(blocks, num_rows=rows)
    blocks[torch_frame.multicategorical] = ragged(rows, 2)
    blocks[torch_frame.sequence_numerical] = ragged(rows, 1, torch.float32, longest=1)
    blocks[torch_frame.text_tokenized] = {
        "ids": ragged(rows, 1),
        "mask": ragged(rows, 1, longest=0),
    }
    return frame_of(blocks, y=torch.arange(rows))


def frame_graph(nodes=30, edges=80, **options):
    torch.manual_seed(0)
    frames = {"tf": random_frame(nodes, **options), "edge_tf": random_frame(edges, **options)}
    return Data(edge_index=torch.randint(nodes, (2, edges)), num_nodes=nodes, **frames)


def listed(held, rows=None):
    """Everything in a frame, or in its `rows`, cell by cell and with no indexing of torch's."""
    if isinstance(held, TensorFrame):
        count = len(held if rows is None else rows)
        rows = rows.tolist() if torch.is_tensor(rows) else rows
        return count, held.col_names_dict, listed(held.feat_dict | {"y": held.y}, rows)
    if isinstance(held, dict):
        return {key: listed(value, rows) for key, value in held.items() if value is not None}
    if isinstance(held, torch.Tensor):
        cells = held.tolist()
    else:
        values, ends, width = held.values.tolist(), held.offset.tolist(), held.num_cols
        spans = list(itertools.pairwise(ends))
        if isinstance(held, MultiEmbeddingTensor):
            cells = [[row[begin:end] for begin, end in spans] for row in values]
        else:
            assert ends[0] == 0 and ends[-1] == len(values)
            flat = [values[begin:end] for begin, end in spans]
            cells = [flat[at : at + width] for at in range(0, len(flat), width)]
    assert len(cells) == len(held)
    return type(held), held.dtype, cells if rows is None else [cells[row] for row in rows]


def check_frames(batch, data):
    """`data` has a frame for its nodes and one for its edges."""
    assert listed(batch.tf) == listed(data.tf, batch.n_id)
    assert listed(batch.edge_tf) == listed(data.edge_tf, batch.e_id)
