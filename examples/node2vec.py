"""Trains PyG's Node2Vec on gpusample's walks, with neither pyg-lib nor torch-cluster.

The embeddings see only the edges. A linear classifier on top of them gives the score, so a file
needs `edge_index`, `y` and the three masks.
"""

import torch
from common import fit, linear_scores, read_arguments
from torch_geometric.nn import Node2Vec

from gpusample import datasets, random_walk


class WalkingNode2Vec(Node2Vec):
    """PyG's model and loss. Its constructor demands pyg-lib, so this has its own."""

    def __init__(self, data, width, walk_length, context_size, walks_per_node=1, p=1, q=1):
        torch.nn.Module.__init__(self)
        self.data, self.num_nodes, self.p, self.q = data, data.num_nodes, p, q
        self.walk_length, self.context_size = walk_length - 1, context_size  # PyG counts nodes
        self.walks_per_node, self.num_negative_samples, self.EPS = walks_per_node, 1, 1e-15
        self.embedding_dim, self.embedding = width, torch.nn.Embedding(self.num_nodes, width)
        torch.nn.init.normal_(self.embedding.weight, std=0.1)


class WalkLoader:
    """Positive and negative walks. A `random_walk` hashes the edges, so each serves 256 batches."""

    def __init__(self, model, batch_size):
        self.model, self.batch_size = model, batch_size

    def __len__(self):
        return -(-self.model.num_nodes // self.batch_size)

    def __iter__(self):
        model, repeats = self.model, self.model.walks_per_node
        options = {"p": model.p, "q": model.q, "device": model.embedding.weight.device}
        for nodes in torch.randperm(model.num_nodes).split(256 * self.batch_size):
            starts = nodes.repeat_interleave(repeats)
            many = random_walk(model.data, starts, model.walk_length, **options)
            for walks in many.split(self.batch_size * repeats):
                contexts = walks.unfold(1, model.context_size, 1).flatten(0, 1)
                yield contexts, model.neg_sample(walks[::repeats, 0])


def main(argv=None):
    args = read_arguments(__doc__, argv, epochs=5, batch_size=128)
    dataset = datasets.npz(args.graph) if args.graph else datasets.synthetic(4_000, 40_000)
    if dataset.target_type or not (dataset.num_classes and len(dataset.train_idx)):
        raise SystemExit(f"{args.graph} must be a homogeneous graph with y and train_mask")
    data = dataset.data
    device = random_walk(data, [], 0, device=args.device).device  # this also indexes the edges
    model = WalkingNode2Vec(data, 32, walk_length=20, context_size=5, q=0.5).to(device)
    loader = WalkLoader(model, args.batch_size)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def evaluate():
        return linear_scores(model(), data.y, dataset)

    return fit(args.epochs, loader, lambda rw: model.loss(*rw), optimizer, evaluate, "accuracy")


if __name__ == "__main__":
    main()
