"""Predicts from a shop's tables which customers will buy again, with PyTorch Frame's encoders.

Each row is a node and each foreign key an edge. A prediction sees only the rows from before its
time. It needs `pip install 'gpusample[frame]'`, and makes up its tables.
"""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
import torch_frame
from common import fit, read_arguments, roc_auc
from torch_frame import categorical, multicategorical, numerical
from torch_frame.nn import (
    EmbeddingEncoder,
    LinearEncoder,
    MultiCategoricalEmbeddingEncoder,
    StypeWiseFeatureEncoder,
)
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

from gpusample import GPUNeighborLoader

COLUMNS = {
    "customer": {"age": numerical, "region": categorical},
    "product": {"price": numerical, "tags": multicategorical},
    "order": {"amount": numerical, "payment": categorical},
}
WIDTH, HORIZON = 32, 30  # days


def shop(seed, customers=600, products=60, orders=6_000):
    """Regulars order more often, and mostly groceries. Their own columns do not give them away."""
    rng = np.random.default_rng(seed)
    regular, grocery = rng.random(customers) < 0.4, np.arange(products) < products // 2
    rates = np.where(regular, 8.0, 1.0)
    buyer = rng.choice(customers, orders, p=rates / rates.sum())
    wants_grocery = rng.random(orders) < np.where(regular[buyer], 0.9, 0.2)
    extras = [rng.choice(["new", "sale", "local"], rng.integers(3), replace=False) for _ in grocery]
    tables = {
        "customer": {
            "age": rng.integers(18, 80, customers),
            "region": rng.choice(["north", "south", "west"], customers),
        },
        "product": {
            "price": rng.lognormal(2, 0.5, products),
            "tags": [
                ["grocery"] * int(g) + e.tolist() for g, e in zip(grocery, extras, strict=True)
            ],
        },
        "order": {
            "customer": buyer,
            "product": rng.integers(products // 2, size=orders) + products // 2 * ~wants_grocery,
            "day": rng.integers(240, size=orders),
            "amount": rng.integers(1, 6, orders),
            "payment": rng.choice(["card", "cash"], orders),
        },
    }
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}


def as_graph(tables):
    """The graph, with a `TensorFrame` for each table, and an encoder for each."""
    data, encoders, orders = HeteroData(), {}, tables["order"]
    for name, kinds in COLUMNS.items():
        table = torch_frame.data.Dataset(tables[name], kinds).materialize()
        data[name].tf = frame = table.tensor_frame
        by_kind = {
            numerical: LinearEncoder(),
            categorical: EmbeddingEncoder(),
            multicategorical: MultiCategoricalEmbeddingEncoder(),
        }
        encoders[name] = StypeWiseFeatureEncoder(
            WIDTH, table.col_stats, frame.col_names_dict, by_kind
        )
    data["order"].time = torch.tensor(orders["day"].to_numpy())
    for key in ("customer", "product"):
        ends = np.stack([np.arange(len(orders)), orders[key]])
        data["order", "of", key].edge_index = torch.from_numpy(ends)
    return ToUndirected()(data), torch.nn.ModuleDict(encoders)


def questions(data, orders, days, **options):
    """A loader that asks, on each of some days, whether each customer orders in the next month."""
    count = data["customer"].num_nodes
    soon = (orders[orders["day"].between(day + 1, day + HORIZON)]["customer"] for day in days)
    labels = torch.tensor(np.concatenate([np.isin(np.arange(count), ids) for ids in soon]))

    def attach_labels(batch):
        batch["customer"].y = labels[batch["customer"].input_id].to(loader.device)
        return batch

    loader = GPUNeighborLoader(
        data,
        [16, 8],
        ("customer", torch.arange(count).repeat(len(days))),
        input_time=torch.tensor(days).repeat_interleave(count),
        time_attr="time",
        transform=attach_labels,
        host_ids="input_id",  # since `labels` is on the host
        **options,
    )
    return loader


def main(argv=None):
    args = read_arguments(__doc__, argv, epochs=5, batch_size=128, takes_graph=False)
    tables = shop(args.seed)
    data, encoders = as_graph(tables)
    options = {"batch_size": args.batch_size, "device": args.device}
    loader = questions(data, tables["order"], [90, 120], shuffle=True, **options)
    held_out = [questions(data, tables["order"], [day], **options) for day in (150, 180)]

    gnn = to_hetero(GraphSAGE(WIDTH, WIDTH, num_layers=2, out_channels=1), data.metadata())
    model = torch.nn.ModuleList([encoders, gnn]).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def predict(batch):
        x = {name: encoders[name](frame)[0].mean(1) for name, frame in batch.tf_dict.items()}
        seeds = batch["customer"]
        return gnn(x, batch.edge_index_dict)["customer"][: seeds.batch_size, 0], seeds.y

    def loss_of(batch):
        out, y = predict(batch)
        return F.binary_cross_entropy_with_logits(out, y.float())

    @torch.no_grad()
    def auc(batches):
        out, y = map(torch.cat, zip(*map(predict, batches), strict=True))
        return roc_auc(out[y], out[~y])

    return fit(args.epochs, loader, loss_of, optimizer, lambda: map(auc, held_out), "AUC")


if __name__ == "__main__":
    main()
