"""Classifies one type of node in a heterogeneous graph, with a `to_hetero` model.

A file needs a node type with `y` and the three masks. Types without `x` learn a vector per node.
"""

import torch
import torch.nn.functional as F
from common import encoder, fit, read_arguments
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

from gpusample import GPUNeighborLoader, datasets


def papers_and_authors(papers=3_000, authors=600, topics=5):
    """A paper's features say little about its topic, but its authors mostly keep to one."""
    data, y = HeteroData(), torch.randint(topics, (papers,))
    data["paper"].x, data["paper"].y = F.one_hot(y) + torch.randn(papers, topics), y
    data["author"].num_nodes = authors
    paper = torch.arange(papers).repeat(3)
    topic = y[paper].where(torch.rand(len(paper)) < 0.8, torch.randint_like(paper, topics))
    author = torch.randint_like(paper, authors // topics) * topics + topic
    data["author", "writes", "paper"].edge_index = torch.stack([author, paper])
    split = torch.randperm(papers).tensor_split([papers // 2, papers * 3 // 4])
    return datasets.Dataset("papers", ToUndirected()(data), *split, topics, "paper")


def main(argv=None):
    args = read_arguments(__doc__, argv, epochs=10, batch_size=256)
    # Sampling follows edges backwards, so every relation needs its reverse.
    dataset = (
        datasets.npz(args.graph, reverse_relations=True) if args.graph else papers_and_authors()
    )
    data, target = dataset.data, dataset.target_type
    if target is None or not len(dataset.train_idx):
        raise SystemExit(f"{args.graph} must have a node type with y and train_mask")
    encoders = [encoder(nodes, 64) for nodes in data.node_stores]
    gnn = GraphSAGE(64, 64, num_layers=2, out_channels=dataset.num_classes, dropout=0.5)
    gnn = to_hetero(gnn, data.metadata())

    options = {"batch_size": args.batch_size, "device": args.device}
    loader = GPUNeighborLoader(data, [10, 10], (target, dataset.train_idx), shuffle=True, **options)
    held_out = [
        GPUNeighborLoader(data, [-1, -1], (target, ids), **options)  # these share loader's graph
        for ids in (dataset.val_idx, dataset.test_idx)
    ]
    model = torch.nn.ModuleList([*encoders, gnn]).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def predict(batch):
        x = {t: encode(batch[t].x) for t, encode in zip(data.node_types, encoders, strict=True)}
        size = batch[target].batch_size
        return gnn(x, batch.edge_index_dict)[target][:size], batch[target].y[:size]

    def loss_of(batch):
        model.train()
        return F.cross_entropy(*predict(batch))

    @torch.no_grad()
    def accuracy(batches):
        model.eval()
        right = torch.cat([out.argmax(-1) == y for out, y in map(predict, batches)])
        return float(right.float().mean())

    return fit(args.epochs, loader, loss_of, optimizer, lambda: map(accuracy, held_out), "accuracy")


if __name__ == "__main__":
    main()
