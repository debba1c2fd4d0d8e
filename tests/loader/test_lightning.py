"""Both loaders under real Lightning, in one process and with DDP."""

import lightning
import pytest
import torch
from torch_geometric.nn import SAGEConv

from gpusample import SplitFeatures
from support.ranks import contents, graph, launcher, make_loader
from support.trainers import trainer

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
    pytest.mark.filterwarnings("error:.*dataloader is not resumable"),
]
launch = pytest.fixture(launcher, scope="module")
both_loaders = pytest.mark.parametrize("kind", ["node", "link"])
COUNT, SIZE = 22, 3


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.conv, self.trained, self.validated = SAGEConv(4, 2), [], []

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.conv(batch.x, batch.edge_index), batch.y)

    def training_step(self, batch, _):
        self.trained.append(batch)
        return self.loss(batch)

    def validation_step(self, batch, _):
        self.validated.append(batch)
        self.log("loss", self.loss(batch), batch_size=len(batch.input_id), sync_dist=True)

    def predict_step(self, batch, _):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Hooks(lightning.LightningDataModule):
    """Lightning records the arguments of loaders made here. Others it rebuilds from attributes."""

    def __init__(self, kind, **options):
        super().__init__()
        self.kind, self.options = kind, {"data": graph(), "batch_size": SIZE, "seed": 7} | options

    def train_dataloader(self):
        return make_loader(self.kind, count=COUNT, shuffle=True, **self.options)

    def val_dataloader(self):
        return make_loader(self.kind, count=COUNT, **self.options)

    predict_dataloader = val_dataloader


class SplitHooks(Hooks):
    def setup(self, stage):
        slices = graph().x.tensor_split(self.trainer.world_size)
        self.options["data"].x = SplitFeatures(slices[self.trainer.global_rank])


def fit(runner, source, hooked, **options):
    torch.manual_seed(0)
    model = Model()
    loaders = [source] if hooked else [source.train_dataloader(), source.val_dataloader()]
    runner.fit(model, *loaders, **options)
    return model


def same(batches, expected):
    return [*map(contents, batches)] == [*map(contents, expected)]


def positions(batches):
    return [position for batch in batches for position in batch.input_id.tolist()]


def weights(model):
    return torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()


@both_loaders
@pytest.mark.parametrize("hooked", [False, True])
def test_fit_and_validate_see_the_batches_of_a_plain_loop(kind, hooked, tmp_path):
    source = Hooks(kind)
    model = fit(trainer(tmp_path), source, hooked)
    train, val = source.train_dataloader(), source.val_dataloader()
    assert same(model.trained, [*train, *train])
    assert same(model.validated, [*val, *val])

    (result,) = trainer(tmp_path).validate(model, source if hooked else source.val_dataloader())
    losses = [model.loss(b).item() * len(b.input_id) for b in source.val_dataloader()]
    assert result["loss"] == pytest.approx(sum(losses) / COUNT)


@both_loaders
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"disjoint": True, "replace": True, "edge_ids": False}, {"shard": (1, 2)}],
    ids=str,
)
def test_predict_rebuilds_the_loader_with_all_its_options(kind, hooked, options, tmp_path):
    source = Hooks(kind, **options)
    batches = trainer(tmp_path).predict(Model(), source if hooked else source.val_dataloader())
    assert same(batches, source.val_dataloader())


@pytest.mark.parametrize("hooked", [False, True])
def test_predict_keeps_assignments_and_nothing_that_followed_from_them(hooked, tmp_path):
    class Assigning(Hooks):
        def predict_dataloader(self):
            loader = self.val_dataloader()
            loader.neg_sampling, loader.link_sampler.disjoint = "triplet", True
            loader.describe()
            return loader

    source = Assigning("link")
    batches = trainer(tmp_path).predict(Model(), source if hooked else source.predict_dataloader())
    assert same(batches, source.predict_dataloader())
    assert all("batch" in batch and "src_index" in batch for batch in batches)


@both_loaders
def test_predict_keeps_shapes_fixed(kind, tmp_path):
    batches = trainer(tmp_path).predict(Model(), Hooks(kind, pad=True).val_dataloader())
    assert len({(*batch.x.shape, batch.num_edges, len(batch.input_id)) for batch in batches}) == 1
    assert torch.cat([b.input_id[b.pad_input_mask] for b in batches]).tolist() == [*range(COUNT)]


def test_a_prediction_writer_is_told_the_positions(tmp_path):
    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *rest):
            written.append((prediction.input_id.tolist(), list(indices)))

    written = []
    trainer(tmp_path, callbacks=[Writer()]).predict(Model(), Hooks("node").val_dataloader())
    assert len(written) == 8
    assert all(ours == lightnings for ours, lightnings in written)


def fit_and_resume(folder, source, hooked, step, world=1, **options):
    """The batches after `step`, from a whole run and from its checkpoint."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=step, save_top_k=-1
    )
    whole = fit(trainer(folder, world, callbacks=[saver], **options), source, hooked)
    path = folder / f"step={step}.ckpt"
    resumed = fit(trainer(folder, world, **options), source, hooked, ckpt_path=path)
    return whole, resumed


@both_loaders
@pytest.mark.parametrize(("hooked", "step"), [(False, 3), (True, 8), (True, 11)])
def test_a_checkpoint_resumes_with_the_batches_that_would_have_come(kind, hooked, step, tmp_path):
    whole, resumed = fit_and_resume(tmp_path, Hooks(kind), hooked, step, max_epochs=3)
    assert len(whole.trained) == 24
    assert same(resumed.trained, whole.trained[step:])
    assert weights(resumed) == weights(whole)


@pytest.mark.parametrize("name", ["epoch", "after_fit"])
@pytest.mark.parametrize("limit", [8, 5])
def test_a_checkpoint_from_the_end_of_an_epoch_resumes_with_the_next(name, limit, tmp_path):
    source, options = Hooks("node"), {"limit_train_batches": limit}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "epoch")
    first = trainer(tmp_path, max_epochs=1, callbacks=[saver], **options)
    fit(first, source, True)
    first.save_checkpoint(tmp_path / "after_fit.ckpt")
    resumed = fit(trainer(tmp_path, **options), source, True, ckpt_path=tmp_path / f"{name}.ckpt")
    assert same(resumed.trained, fit(trainer(tmp_path, **options), source, True).trained[limit:])


def test_without_a_seed_the_interrupted_epoch_is_still_exact(tmp_path):
    whole, resumed = fit_and_resume(tmp_path, Hooks("node", seed=None), True, 11)
    assert same(resumed.trained, whole.trained[11:])


def on_ddp(rank, world, folder, kind, hooked, shard):
    source = (SplitHooks if shard == "split" else Hooks)(kind, shard=bool(shard))
    options = {"use_distributed_sampler": not shard}
    step = len(make_loader(kind, graph(), COUNT, batch_size=SIZE, shard=True)) + 1
    whole, resumed = fit_and_resume(folder, source, hooked, step, world, **options)
    loader = source if hooked else source.val_dataloader()
    predicted = trainer(folder, world, **options).predict(whole, loader)
    for batch in (*whole.trained, *predicted):
        assert torch.equal(batch.x, graph().x[batch.n_id])
    half = len(whole.trained) // 2
    return {
        "epochs": [positions(whole.trained[:half]), positions(whole.trained[half:])],
        "validated": positions(whole.validated),
        "counted": [p for b in predicted for p in positions([b])[: b.get("num_own_inputs")]],
        "weights": weights(whole),
        "resumes": same(resumed.trained, whole.trained[step:]) and len(resumed.trained) > 0,
    }


@pytest.mark.parametrize(
    ("world", "kind", "hooked", "shard"),
    [
        (2, "node", False, False),
        (4, "link", True, False),
        (2, "link", False, True),
        (4, "node", True, True),
        (2, "node", True, "split"),
    ],
)
def test_ddp_fits_resumes_and_predicts(launch, tmp_path, world, kind, hooked, shard):
    ranks = launch(on_ddp, world, tmp_path, kind, hooked, shard)
    for epoch in range(2):
        shares = [rank["epochs"][epoch] for rank in ranks]
        assert [len(share) for share in shares] == [-(-COUNT // world)] * world
        assert set().union(*shares) == set(range(COUNT))
    assert set(ranks[0]["epochs"][0]) != set(ranks[0]["epochs"][1])
    assert set().union(*(rank["validated"] for rank in ranks)) == set(range(COUNT))
    assert all(rank["weights"] == ranks[0]["weights"] for rank in ranks)
    assert sorted(p for rank in ranks for p in rank["counted"]) == list(range(COUNT))
    assert [rank["resumes"] for rank in ranks] == [True] * world


def on_sharding_twice(rank, world, folder):
    with pytest.raises(ValueError, match="use_distributed_sampler=False"):
        fit(trainer(folder, world), Hooks("node", shard=True), True)


def test_ddp_refuses_to_shard_twice(launch, tmp_path):
    assert launch(on_sharding_twice, 2, tmp_path) == [None] * 2
