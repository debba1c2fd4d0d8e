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
import torch.nn.functional as F
from common import train
from torch_geometric.nn import SimpleConv

from gpusample import GPULinkNeighborLoader, datasets, inference

RATES, RATED_BY = ("user", "rates", "item"), ("item", "rev_rates", "user")
TOP = 10


class Model(torch.nn.Module):
    """An item is a learned vector, and a user is the mean of the items that they have rated."""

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


def with_ratings(data, kept):
    """The graph of only some ratings, in both directions."""
    return data.edge_subgraph({RATES: kept, RATED_BY: kept})


def fit(data, args):
    """Train on all of a graph's ratings, and return the users' and the items' vectors."""
    loader = GPULinkNeighborLoader(
        data,
        {RATED_BY: [30], RATES: [0]},
        edge_label_index=RATES,
        neg_sampling="triplet",
        exclude_edges="target_and_reverse",  # or the model learns to look the answer up
        batch_size=args.batch_size,
        shuffle=True,
        device=args.device,
    )
    model = Model(data["item"].num_nodes).to(loader.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)

    def loss_of(batch):
        h, items = model(batch), batch["item"]
        gap = h["item"][items.dst_pos_index] - h["item"][items.dst_neg_index]
        return F.softplus(-(h["user"][batch["user"].src_index] * gap).sum(1)).mean()

    for epoch in range(1, args.epochs + 1):
        print(f"epoch {epoch:3d}  loss {train(loader, loss_of, optimizer):.4f}", flush=True)
    h = inference(model, data)
    return h["user"].cpu(), h["item"].cpu()


def top_items(users, items, rated):
    """Each user's best items among those that they have not rated, with -1 where none is left."""
    found = []
    for first in range(0, len(users), 1024):
        scores = users[first : first + 1024] @ items.T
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
    parser.add_argument("--epochs", type=int, default=10)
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

    counts = earlier[1].bincount(minlength=items).float()[:, None]
    everyone = torch.ones(data["user"].num_nodes, 1)
    popular, _ = precision(top_items(everyone, counts, earlier), earlier, later, items)
    top = top_items(*fit(with_ratings(data, is_early), args), earlier)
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
