"""A trimmed model under DDP and Lightning trains as the plain one does."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GraphSAGE, to_hetero

from gpusample import GPUNeighborLoader, trim
from support.ranks import launcher
from support.trimming import WIDTH as W
from support.trimming import plain_call, sparse_graph, typed_graph

launch = pytest.fixture(launcher, scope="module")


def ddp_gradients(rank, world, find_unused):
    """Rank 1 samples no edges, and no rank needs the last layer's relations into authors."""
    data = typed_graph()
    torch.manual_seed(0)
    model = to_hetero(GraphSAGE(W, 6, 2, 3), data.metadata()).double()
    reference = copy.deepcopy(model)
    fast = DistributedDataParallel(trim(model), find_unused_parameters=find_unused)
    options = {"input_nodes": "paper", "batch_size": 14, "seed": 0, "device": "cpu"}
    loaders = [GPUNeighborLoader(data, [fanout] * 2, **options) for fanout in (2, 0)]
    for batches in zip(*loaders, strict=True):
        fast(batches[rank])["paper"].square().sum().backward()
        for batch in batches:
            out = reference(batch.x_dict, batch.edge_index_dict)["paper"]
            (out[: batch["paper"].batch_size].square().sum() / world).backward()
    return [
        [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in own]
        for own in (model.parameters(), reference.parameters())
    ]


@pytest.mark.parametrize("find_unused", [False, True])
def test_skipped_relations_do_not_hang_ddp(launch, find_unused):
    for found, expected in launch(ddp_gradients, 2, find_unused):
        torch.testing.assert_close(found, expected)


class Classifier(lightning.LightningModule):
    def __init__(self, trimmed):
        super().__init__()
        torch.manual_seed(0)
        model = GraphSAGE(W, 6, 2, 3, norm="batch_norm").double()
        self.gnn, self.trimmed, self.losses = trim(model) if trimmed else model, trimmed, []

    def training_step(self, batch, _):
        out = self.gnn(batch) if self.trimmed else plain_call(self.gnn, batch)
        self.losses.append((loss := F.cross_entropy(out, batch.y[: len(out)])).item())
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)", "error:trim cannot")
def test_lightning_trains_validates_and_checkpoints(tmp_path):
    data, modules = sparse_graph(), [Classifier(trimmed) for trimmed in (False, True)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    for module in modules:
        options = {"batch_size": 8, "seed": 0, "device": "cpu", "defer": "x"}
        loaders = [GPUNeighborLoader(data, [3, 2], torch.arange(n), **options) for n in (24, 8)]
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet)
        trainer.fit(module, *loaders)
    trainer.save_checkpoint(tmp_path / "fast.ckpt")
    assert modules[1].losses == pytest.approx(modules[0].losses)
    for trimmed in (False, True):
        loaded = Classifier.load_from_checkpoint(tmp_path / "fast.ckpt", trimmed=trimmed)
        torch.testing.assert_close(loaded.state_dict(), modules[0].state_dict())
