"""The block loader under real Lightning, which rebuilds it to predict and for DDP."""

import lightning
import pytest
import torch
from torch_geometric.nn import SAGEConv

from gpusample import GPUBlockLoader
from support.blocks import epoch_of
from support.ranks import graph, launcher
from support.trainers import trainer

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]
launch = pytest.fixture(launcher, scope="module")
SEEDS = [*range(40, 62)]


class Forwarding(GPUBlockLoader):
    def sample(self, batch):
        return super().sample(batch)


every_way = pytest.mark.parametrize(
    ("kind", "hooked"), [(GPUBlockLoader, False), (GPUBlockLoader, True), (Forwarding, True)]
)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.conv, self.trained = SAGEConv(4, 2), []

    def training_step(self, batch, _):
        self.trained.append(batch)
        (batch_size, n_id, (_, inner)), data = batch, graph()
        x = data.x[n_id]
        out = self.conv((x, x[:batch_size]), inner.edge_index)
        return torch.nn.functional.cross_entropy(out, data.y[n_id[:batch_size]])

    def predict_step(self, batch, _):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Hooks(lightning.LightningDataModule):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self, shuffle=True):
        options = {"batch_size": 3, "shuffle": shuffle, "seed": 7, "device": "cpu"}
        return self.kind(graph().edge_index, [3, 2], torch.tensor(SEEDS), **options)

    def predict_dataloader(self):
        return self.train_dataloader(shuffle=False)


@every_way
def test_fit_and_predict_see_the_batches_of_a_plain_loop(kind, hooked, tmp_path):
    source, model = Hooks(kind), Model()
    trainer(tmp_path).fit(model, source if hooked else source.train_dataloader())
    plain = source.train_dataloader()
    assert epoch_of(model.trained) == epoch_of(plain) + epoch_of(plain)
    batches = trainer(tmp_path).predict(model, source if hooked else source.predict_dataloader())
    assert epoch_of(batches) == epoch_of(source.predict_dataloader())


def seeds_on_a_rank(rank, world, folder, kind, hooked):
    source, model = Hooks(kind), Model()
    trainer(folder, world, max_epochs=1).fit(model, source if hooked else source.train_dataloader())
    return [seed for size, n_id, _ in model.trained for seed in n_id[:size].tolist()]


@every_way
def test_ddp_divides_the_seeds(launch, kind, hooked, tmp_path):
    first, second = launch(seeds_on_a_rank, 2, tmp_path, kind, hooked)
    assert len(first) == len(second) and sorted(first + second) == SEEDS
