"""The `nodes` of `refresh` take the forms that `input_nodes` does, and one id alone."""

import numpy as np
import pytest
import torch

from gpusample.pyg.graph import read_structure
from gpusample.pyg.nodes import read_rows
from support.graphs import ring

MASK = np.arange(6) == 4


@pytest.mark.parametrize(
    "nodes", [4, np.int64(4), torch.tensor(4), [4], [4.0], MASK, MASK.astype(np.uint8)]
)
def test_each_form_of_refreshs_nodes_names_the_same_row(nodes):
    assert read_rows(nodes, read_structure(ring()))[0].tolist() == [4]
