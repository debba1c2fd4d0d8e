"""From a table of ratings to each user's top ten items, in the table's own ids.

It trains on the oldest 80% of the ratings and is scored on the rest, beside a list of the most
popular items. With --output it then trains on all of them, and writes the items that each user is
most likely to rate next. A table needs users, items and times, as in MovieLens' ratings.csv.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas
import torch
from common import train
from torch_geometric.nn import SimpleConv

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, datasets

RATES, RATED_BY = ("user", "rates", "item"), ("item", "rev_rates", "user")
TOP, HISTORY = 10, 20


class Model(torch.nn.Module):
    """An item is a learned vector, and a user is the mean of the items that they rated last."""

    def __init__(self, items, width=64):
        super().__init__()
        self.item, self.taste = (torch.nn.Embedding(items, width) for _ in range(2))
        self.everyone = torch.nn.Parameter(torch.full((width,), 0.1))
        self.mean = SimpleConv(aggr="mean")
        for embedding in self.item, self.taste:
            torch.nn.init.normal_(embedding.weight, std=0.01)

    def forward(self, batch):
        items, users = batch["item"].n_id, batch["user"].n_id[:, None].float()
        tastes = self.mean((self.taste(items), users), batch[RATED_BY].edge_index)
        return {"user": tastes + self.everyone, "item": self.item(items)}


def made_up_ratings(users=400, items=300, count=12_000):
    """Ratings by users who each like one of ten genres, and whatever is popular."""
    random = np.random.default_rng(0)
    user, item = random.integers(users, size=count), (items * random.random(count) ** 2).astype(int)
    item = np.where(random.random(count) < 0.7, item - item % 10 + user % 10, item)
    columns = {"user": [f"u{n}" for n in user], "item": 1000 + item, "timestamp": range(count)}
    return pandas.DataFrame(columns).drop_duplicates(["user", "item"])


def fit(data, args):
    """Train on all of a graph's ratings, and return the users' and the items' vectors."""
    # A user is known by their latest ratings before a given time, and never by the one to predict.
    past = {"time_attr": "edge_time", "temporal_strategy": "last", "strict_time": True}
    options = {"batch_size": args.batch_size, "device": args.device, **past}
    fanouts, time = {RATED_BY: [HISTORY], RATES: [0]}, data[RATES].edge_time
    recency = (time.argsort().argsort() + 1.0) ** 2  # tastes change, so recent ratings count more
    loader = GPULinkNeighborLoader(
        data,
        fanouts,
        edge_label_index=RATES,
        edge_label_time=time,
        neg_sampling="triplet",
        sampler=torch.utils.data.WeightedRandomSampler(recency, len(time)),
        **options,
    )
    model = Model(data["item"].num_nodes).to(loader.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)

    def loss_of(batch):
        h, items = model(batch), batch["item"]
        users = h["user"][batch["user"].src_index]
        rated = (users * h["item"][items.dst_pos_index]).sum(1, keepdim=True)
        others = users @ h["item"][items.dst_neg_index[:256]].T  # all users share the negatives
        return -torch.cat([rated, others], dim=1).log_softmax(dim=1)[:, 0].mean()

    for epoch in range(1, args.epochs + 1):
        print(f"epoch {epoch:3d}  loss {train(loader, loss_of, optimizer):.4f}", flush=True)
    now = (time.max() + 1).expand(data["user"].num_nodes)
    with torch.no_grad():
        batches = GPUNeighborLoader(data, fanouts, "user", input_time=now, **options)
        users = torch.cat([model(batch)["user"] for batch in batches])
    return users.cpu(), model.item.weight.detach().cpu()


def top_items(users, items, rated):
    """Each user's best items among those that they have not rated, with -1 where none is left.

    A rare item's vector is mostly noise, so the scores lean towards popular items.
    """
    found, popularity = [], rated[1].bincount(minlength=len(items)).log1p()
    for first in range(0, len(users), 1024):
        scores = users[first : first + 1024] @ items.T + popularity
        user, item = rated[:, (rated[0] >= first) & (rated[0] < first + 1024)]
        scores[user - first, item] = -torch.inf
        best = scores.topk(min(TOP, len(items)))
        found.append(best.indices.where(best.values.isfinite(), -1))
    return torch.cat(found)


def precision(top, earlier, later, items):
    """The share of the top ten that is rated later, among users who rate both earlier and later."""
    users = later[0][torch.isin(later[0], earlier[0])].unique()
    hits = torch.isin(users[:, None] * items + top[users], later[0] * items + later[1])
    return float((hits & (top[users] >= 0)).float().mean()), len(users)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", nargs="?", help="a CSV or Parquet file (default: made up)")
    for role, default in ("user", 0), ("item", 1), ("time", -1):
        parser.add_argument(f"--{role}", default=default, help=f"default: column {default}")
    parser.add_argument("--output", help="a new CSV file for each user's top ten")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--device", help="default: the current GPU, else the CPU")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.output and (Path(args.output).exists() or not Path(args.output).parent.is_dir()):
        parser.error(f"--output must be a new file in a folder that exists, not {args.output}")
    torch.manual_seed(args.seed)

    table = {RATES: args.ratings or made_up_ratings()}
    columns = {"source": args.user, "target": args.item, "time": args.time}
    try:
        dataset = datasets.tables(table, **columns, undirected=True)
    except (ValueError, OSError) as error:
        raise SystemExit(error) from None
    data, ids, items = dataset.data, dataset.node_ids, dataset.data["item"].num_nodes
    ratings, time = data[RATES].edge_index, data[RATES].edge_time
    is_early = time < time.sort().values[int(0.8 * len(time))]
    earlier, later = ratings[:, is_early], ratings[:, ~is_early]
    if not torch.isin(later[0], earlier[0]).any():
        raise SystemExit("no user has ratings both among the oldest 80% and after them")

    no_vectors = torch.zeros(data["user"].num_nodes, 1), torch.zeros(items, 1)
    popular, _ = precision(top_items(*no_vectors, earlier), earlier, later, items)
    past = data.edge_subgraph({RATES: is_early, RATED_BY: is_early})
    top = top_items(*fit(past, args), earlier)
    score, users = precision(top, earlier, later, items)
    print(f"precision@{TOP} {score:.4f} for {users:,} users; popularity has {popular:.4f}")

    if args.output:
        top = top_items(*fit(data, args), ratings)
        user, rank = (top >= 0).nonzero().T
        rows = {"user": ids["user"][user], "rank": rank + 1, "item": ids["item"][top[user, rank]]}
        # The ' keeps a spreadsheet from running an id such as =1+1.
        safe = pandas.DataFrame(rows).replace(r"^('*\s*[-+=@])", r"'\1", regex=True)
        safe.to_csv(args.output, index=False, mode="x")
    return score, popular


if __name__ == "__main__":
    main()
