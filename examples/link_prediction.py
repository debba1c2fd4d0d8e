"""Predicts held-out links of an undirected graph from the dot products of GraphSAGE embeddings.

A file needs `edge_index`, whose directions are ignored. Without `x`, each node learns a vector.
"""

import torch
import torch.nn.functional as F
from common import encoder, fit, read_arguments, roc_auc
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE, Sequential

from gpusample import GPULinkNeighborLoader, datasets, inference, trim


def main(argv=None):
    args = read_arguments(__doc__, argv, epochs=5, batch_size=1024)
    graph = (datasets.npz(args.graph) if args.graph else datasets.synthetic(2_000, 20_000)).data
    if not isinstance(graph, Data):
        raise SystemExit(f"{args.graph} must be a homogeneous graph")

    # Each pair is listed once, so that neither a repeat nor a reverse crosses the split.
    links = graph.edge_index.sort(dim=0).values.unique(dim=1)
    links, tenth = links[:, torch.randperm(links.size(1))], links.size(1) // 10
    val, test, known = links.tensor_split([tenth, 2 * tenth], dim=1)
    edge_index = torch.cat([known, known.flip(0)], dim=1)
    data = Data(x=graph.x, edge_index=edge_index, num_nodes=graph.num_nodes)
    encode, gnn = encoder(data, 64), GraphSAGE(64, 64, num_layers=2, dropout=0.5)

    loader = GPULinkNeighborLoader(
        data,
        [10, 5],
        edge_label_index=known,
        neg_sampling="binary",
        exclude_edges="target_and_reverse",  # or the model learns to look the answer up
        batch_size=args.batch_size,
        shuffle=True,
        device=args.device,
    )
    model = Sequential("x, edge_index", [(encode, "x -> x"), (gnn, "x, edge_index -> x")])
    fast = trim(model.to(loader.device))  # gives the rows that edge_label_index points at
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    random_pairs = torch.randint(data.num_nodes, (2, 10 * tenth))

    def score(h, pairs):
        return (h[pairs[0]] * h[pairs[1]]).sum(-1)

    def loss_of(batch):
        out = score(fast(batch), batch.edge_label_index)
        return F.binary_cross_entropy_with_logits(out, batch.edge_label)

    def evaluate():
        h = inference(model, data).cpu()
        return [roc_auc(score(h, pairs), score(h, random_pairs)) for pairs in (val, test)]

    return fit(args.epochs, loader, loss_of, optimizer, evaluate, "AUC")


if __name__ == "__main__":
    main()
