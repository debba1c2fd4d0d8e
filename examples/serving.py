"""Trains GraphSAGE on a graph with times, and then answers requests from several threads.

A request names some nodes and a time, and its answer uses no edge from after that time. A file
needs `edge_index`, `y` and the three masks. Its edges are taken to be listed oldest first.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from common import encoder, read_arguments, train
from torch_geometric.nn import GraphSAGE

from gpusample import GPUNeighborLoader, GPUNeighborSampler, datasets

FANOUTS, REQUEST_SIZE, THREADS = [10, 10], 20, 4


def main(argv=None):
    args = read_arguments(__doc__, argv, epochs=5, batch_size=256)
    dataset = datasets.npz(args.graph) if args.graph else datasets.synthetic(4_000, 40_000)
    if dataset.target_type or not (len(dataset.train_idx) and len(dataset.test_idx)):
        raise SystemExit(f"{args.graph} must be a homogeneous graph with y and the three masks")
    data = dataset.data
    data.edge_time, now = torch.arange(data.num_edges), data.num_edges
    encode, gnn = encoder(data, 64), GraphSAGE(64, 64, 2, dataset.num_classes)

    def scores(batch):
        return gnn(encode(batch.x), batch.edge_index)[: batch.batch_size]

    def loss_of(batch):
        return F.cross_entropy(scores(batch), batch.y[: batch.batch_size])

    shared = {"time_attr": "edge_time", "device": args.device}
    order = {"batch_size": args.batch_size, "shuffle": True}
    loader = GPUNeighborLoader(data, FANOUTS, dataset.train_idx, now, **order, **shared)
    layers = torch.nn.ModuleList([encode, gnn]).to(loader.device)
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.01)
    for epoch in range(1, args.epochs + 1):
        print(f"epoch {epoch:3d}  loss {train(loader, loss_of, optimizer):.4f}")

    layers.eval()
    sampler = GPUNeighborSampler(data, FANOUTS, **shared)  # shares the loader's graph

    @torch.inference_mode()
    def predict(nodes, at=now):
        """What a server's handler would call. The seed makes equal requests get equal answers."""
        return scores(sampler.sample(nodes, time=at, seed=0)).argmax(-1).tolist()

    def timed(nodes):
        start = time.perf_counter()
        return predict(nodes), time.perf_counter() - start

    try:
        predict([data.num_nodes])
    except IndexError as error:  # the sampler serves on
        print(f"refused: {error}")
    requests = [nodes.tolist() for nodes in dataset.test_idx.split(REQUEST_SIZE)]
    with ThreadPoolExecutor(THREADS) as pool:
        answers, seconds = zip(*pool.map(timed, requests), strict=True)
    classes = torch.tensor([label for answer in answers for label in answer])
    accuracy = float((classes == data.y[dataset.test_idx]).float().mean())
    print(
        f"{len(requests)} requests on {THREADS} threads: test accuracy {accuracy:.4f}, "
        f"median {1e3 * statistics.median(seconds):.1f} ms with the model"
    )
    return accuracy


if __name__ == "__main__":
    main()
