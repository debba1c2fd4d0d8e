"""Classifies nodes with GraphSAGE: sampled batches to train, exact inference to evaluate.

A file needs `edge_index`, `y` and the three masks. Without `x`, each node learns a vector.
"""

import torch
import torch.nn.functional as F
from common import encoder, fit, read_arguments
from torch_geometric.nn import GraphSAGE, Sequential

from gpusample import GPUNeighborLoader, datasets, inference, trim


def main(argv=None):
    args = read_arguments(__doc__, argv, epochs=10, batch_size=256)
    dataset = datasets.npz(args.graph) if args.graph else datasets.synthetic(4_000, 40_000)
    if dataset.target_type or not (dataset.num_classes and len(dataset.train_idx)):
        raise SystemExit(f"{args.graph} must be a homogeneous graph with y and train_mask")
    data = dataset.data
    encode = encoder(data, 64)
    gnn = GraphSAGE(64, 64, num_layers=2, out_channels=dataset.num_classes, dropout=0.5)

    loader = GPUNeighborLoader(
        data,
        [10, 10],
        input_nodes=dataset.train_idx,
        batch_size=args.batch_size,
        shuffle=True,
        device=args.device,
    )
    model = Sequential("x, edge_index", [(encode, "x -> x"), (gnn, "x, edge_index -> x")])
    fast = trim(model.to(loader.device))  # gives the seeds' rows, and computes no others
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def loss_of(batch):  # it is already on loader.device, with the seeds first
        return F.cross_entropy(fast(batch), batch.y[: batch.batch_size])

    def evaluate():
        right = inference(model, data).argmax(-1).cpu() == data.y
        return [float(right[ids].float().mean()) for ids in (dataset.val_idx, dataset.test_idx)]

    return fit(args.epochs, loader, loss_of, optimizer, evaluate, "accuracy")


if __name__ == "__main__":
    main()
