"""Trains PyG's MetaPath2Vec on gpusample's walks, which are made on the model's device.

The walks go from the labelled type of node along each of its edge types and back. A linear
classifier on top of the embeddings gives the score, so a file needs a node type with `y` and the
three masks.
"""

import torch
from common import fit, linear_scores, read_arguments
from heterogeneous import papers_and_authors
from torch_geometric.nn import MetaPath2Vec

from gpusample import datasets, random_walk


class WalkLoader:
    """Positive and negative walks. A `random_walk` hashes the edges, so each serves 256 batches."""

    def __init__(self, model, data, batch_size):
        self.model, self.data, self.batch_size = model, data, batch_size
        self.num_starts = data[model.metapath[0][0]].num_nodes

    def __len__(self):
        return -(-self.num_starts // self.batch_size)

    def __iter__(self):
        model, repeats = self.model, self.model.walks_per_node
        device = model.embedding.weight.device
        options = {"metapath": model.metapath, "device": device}
        for nodes in torch.randperm(self.num_starts).split(256 * self.batch_size):
            starts = nodes.repeat_interleave(repeats)
            many = random_walk(self.data, starts, model.walk_length, **options)
            # The model numbers all types in one table, with a last row for after a dead end.
            many = torch.where(many < 0, model.dummy_idx, many + model.offset.to(device))
            batches = many.split(self.batch_size * repeats), nodes.split(self.batch_size)
            for walks, own in zip(*batches, strict=True):
                contexts = walks.unfold(1, model.context_size, 1).flatten(0, 1)
                yield contexts, model._neg_sample(own).to(device)


def there_and_back(data, node_type):
    """A metapath over each other node type that has edges from `node_type` and back to it."""
    path = []
    for other in data.node_types:
        legs = (node_type, other), (other, node_type)
        found = [next((kind for kind in data.edge_types if kind[::2] == leg), None) for leg in legs]
        path += found if all(found) else []
    return path


def main(argv=None):
    args = read_arguments(__doc__, argv, epochs=5, batch_size=128)
    dataset = (
        datasets.npz(args.graph, reverse_relations=True) if args.graph else papers_and_authors()
    )
    data, target = dataset.data, dataset.target_type
    if target is None or not len(dataset.train_idx):
        raise SystemExit(f"{args.graph} must have a node type with y and train_mask")
    path = there_and_back(data, target)
    device = random_walk(data, [], 0, metapath=path, device=args.device).device  # which indexes it
    # The model is given no edges, since it would only index them for walks of its own.
    model = MetaPath2Vec({}, 32, path, 20, 5, 2, num_nodes_dict=data.num_nodes_dict).to(device)
    torch.nn.init.normal_(model.embedding.weight, std=0.1)
    loader = WalkLoader(model, data, args.batch_size)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def evaluate():
        return linear_scores(model(target), data[target].y, dataset)

    return fit(args.epochs, loader, lambda rw: model.loss(*rw), optimizer, evaluate, "accuracy")


if __name__ == "__main__":
    main()
