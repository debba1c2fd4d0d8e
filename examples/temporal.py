"""Predicts the target of each new link from the edges before it, and from how old they are.

It trains on the oldest 70% of the links, validates on the next 15% and tests on the newest. Each
link is ranked against random targets. A file needs `edge_index` and an integer `time`, per edge or
per node; in the second case a link goes from its newer node to its older one.
"""

import torch
import torch.nn.functional as F
from common import fit, read_arguments, roc_auc
from torch_geometric.data import Data
from torch_geometric.nn import MLP, GINEConv

from gpusample import GPULinkNeighborLoader, datasets, trim


class Model(torch.nn.Module):
    def __init__(self, features, width=32):
        super().__init__()
        self.encode = torch.nn.Linear(features, width)
        self.convs = torch.nn.ModuleList(
            GINEConv(MLP([width] * 3, norm=None), edge_dim=1) for _ in range(2)
        )
        self.score = MLP([3 * width, width, 1], norm=None)

    def forward(self, batch):
        """The scores of the links, and of the same sources with random targets."""
        # Each link has a subgraph of its own, and batch.batch says whose a node is.
        age = batch.seed_time[batch.batch[batch.edge_index[1]]] - batch.time
        age, h = age.float().log1p()[:, None] / 10, self.encode(batch.x)
        for conv in self.convs:
            h = F.layer_norm(conv(h, batch.edge_index, age), h.shape[1:])
        source = h[batch.src_index]
        return [
            self.score(torch.cat([source, target, source * target], dim=1)).view(-1)
            for target in (h[batch.dst_pos_index], h[batch.dst_neg_index])
        ]


def timed_links(path):
    """A graph, and its links with their times, oldest first."""
    if path is None:
        graph = datasets.synthetic(2_000, 20_000).data
        links = graph.edge_index[:, ::2]  # without the reverses
        return graph, links, torch.arange(links.size(1))
    graph = datasets.npz(path).data
    if not isinstance(graph, Data) or "time" not in graph:
        raise SystemExit(f"{path} must be a homogeneous graph with a time per edge or node")
    links, time = graph.edge_index, graph.time
    if len(time) != graph.num_edges:
        links = links.sort(dim=0).values.unique(dim=1)
        links = links.where(time[links[0]] >= time[links[1]], links.flip(0))
        time = time[links[0]]
    time, order = time.sort(stable=True)
    return graph, links[:, order], time


def main(argv=None):
    args = read_arguments(__doc__, argv, epochs=5, batch_size=256)
    graph, links, time = timed_links(args.graph)
    x = graph.x.float() if "x" in graph else torch.ones(graph.num_nodes, 1)
    data = Data(x=x, edge_index=torch.cat([links, links.flip(0)], dim=1), time=time.repeat(2))

    def make_loader(chosen, **options):
        return GPULinkNeighborLoader(
            data,
            [10, 3],
            edge_label_index=links[:, chosen],
            # An edge at exactly the seed's time may be sampled, and the link itself is one.
            edge_label_time=time[chosen] - 1,
            time_attr="time",
            temporal_strategy="last",
            neg_sampling="triplet",
            batch_size=args.batch_size,
            device=args.device,
            **options,
        )

    val_from, test_from = (time[int(share * len(time))] for share in (0.7, 0.85))
    test_from = test_from.maximum(val_from + 1)  # coarse times can put both in one step
    if not time[0] < val_from < test_from <= time[-1]:
        raise SystemExit(f"{args.graph} has too few distinct times for three periods")
    loader = make_loader(time < val_from, shuffle=True)
    periods = (time >= val_from) & (time < test_from), time >= test_from
    held_out = [make_loader(period, seed=args.seed) for period in periods]
    model = trim(Model(x.size(1))).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    def loss_of(batch):
        positive, negative = model(batch)
        return (F.softplus(-positive) + F.softplus(negative)).mean()

    @torch.no_grad()
    def auc(batches):
        batches.set_epoch(0)  # the same negatives every time
        return roc_auc(*map(torch.cat, zip(*map(model, batches), strict=True)))

    return fit(args.epochs, loader, loss_of, optimizer, lambda: map(auc, held_out), "AUC")


if __name__ == "__main__":
    main()
