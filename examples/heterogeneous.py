"""Classifies one type of node in a heterogeneous graph, with a `to_hetero` model.

A file needs a node type with `y` and the three masks. Types without `x` learn a vector per node.
"""

import torch
import torch.nn.functional as F
from common import encoder, fit, read_arguments
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

from gpusample import GPUNeighborLoader, datasets, inference, trim


class Model(torch.nn.Module):
    def __init__(self, data, classes):
        super().__init__()
        self.types = data.node_types
        self.encoders = torch.nn.ModuleList(encoder(nodes, 64) for nodes in data.node_stores)
        gnn = GraphSAGE(64, 64, num_layers=2, out_channels=classes, dropout=0.5)
        self.gnn = to_hetero(gnn, data.metadata())

    def forward(self, x_dict, edge_index_dict):
        pairs = zip(self.types, self.encoders, strict=True)
        return self.gnn({kind: encode(x_dict[kind]) for kind, encode in pairs}, edge_index_dict)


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
    model = Model(data, dataset.num_classes)

    seeds, options = (target, dataset.train_idx), {"batch_size": args.batch_size, "shuffle": True}
    loader = GPUNeighborLoader(data, [10, 10], seeds, device=args.device, **options)
    fast = trim(model.to(loader.device))  # skips the relations that cannot reach a seed
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def loss_of(batch):
        return F.cross_entropy(fast(batch)[target], batch[target].y[: batch[target].batch_size])

    def evaluate():
        right = inference(model, data)[target].argmax(-1).cpu() == data[target].y
        return [float(right[ids].float().mean()) for ids in (dataset.val_idx, dataset.test_idx)]

    return fit(args.epochs, loader, loss_of, optimizer, evaluate, "accuracy")


if __name__ == "__main__":
    main()
