"""Trains GraphSAGE with DDP: one process per GPU with NCCL, or on the CPU with gloo.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
torchrun --standalone --nproc-per-node 2 examples/distributed.py --split-features
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GraphSAGE, Sequential

import gpusample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--graph", help="a folder from `gpusample prepare`; else a synthetic graph")
    parser.add_argument("--split-features", action="store_true", help="keep a slice on each rank")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=512, help="on each rank")
    parser.add_argument("--cpu", action="store_true", help="use no GPU")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with: torchrun --standalone --nproc-per-node 2 " + __file__)

    device = torch.device("cpu")
    if torch.cuda.is_available() and not args.cpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        run(args, device)
        dist.barrier()  # torch can deadlock if a gloo group is destroyed right after a collective
    finally:
        dist.destroy_process_group()


def run(args: argparse.Namespace, device: torch.device) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if args.graph:
        task = data = gpusample.load(args.graph)  # the ranks of a machine share its pages
    else:
        task = gpusample.datasets.synthetic()
        data = task.data
    if args.split_features:
        data.x = gpusample.SplitFeatures(data.x.tensor_split(world_size)[rank].to(device))

    options = {"batch_size": args.batch_size, "shard": True, "seed": 0, "device": device}
    options["defer"] = "x"  # the first layer reads the features in place, unless they are split
    train = gpusample.GPUNeighborLoader(data, [15, 10], task.train_idx, shuffle=True, **options)
    test = gpusample.GPUNeighborLoader(data, [15, 10], task.test_idx, **options)

    torch.manual_seed(0)
    gnn = GraphSAGE(data.x.shape[1], 128, 2, task.num_classes)
    layers = [(torch.Tensor.float, "x -> x"), (gnn, "x, edge_index -> x")]
    network = gpusample.trim(Sequential("x, edge_index", layers)).to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(args.epochs):
        total = torch.zeros((), device=device)
        for batch in train:
            loss = cross_entropy(model(batch), batch.y[: batch.batch_size])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"epoch {epoch}: loss {total.item() / (world_size * len(train)):.4f}")

    network.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    with torch.no_grad():
        for batch in test:
            own = batch.num_own_inputs  # any seed after these is counted by another rank
            predicted = network(batch)[:own].argmax(1)
            counts[0] += (predicted == batch.y[:own]).sum()
            counts[1] += own
    dist.all_reduce(counts)
    if rank == 0:
        correct, seen = counts.tolist()
        print(f"test accuracy {correct / seen:.4f} on {seen} nodes")
        print(train.describe())


if __name__ == "__main__":
    main()
