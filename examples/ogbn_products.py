"""GraphSAGE on ogbn-products: 3 layers of width 256, fanouts [15, 10, 5], batches of 1,024.

    python examples/ogbn_products.py --download --checkpoint products.pt
    python examples/ogbn_products.py products-twin:0.01 --step compile
    python examples/ogbn_products.py graph.npz

The published test accuracy of this recipe is 78.70 +- 0.36%. This script has not been run on
ogbn-products, so it is not known to reproduce that, and --step cuda-graph has not been run at all.
"""

import argparse
import functools
import gc
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch_geometric.nn import GraphSAGE

from gpusample import GPUNeighborLoader, datasets, inference, trim
from gpusample.core import files

NO_LABEL = -1


def read_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("dataset", nargs="?", default="ogbn-products", help="or products-twin[:SCALE], or an .npz")
    add("--root", default="data", help="where OGB's datasets are")
    add("--download", action="store_true", help="fetch the dataset if it is not there")
    add("--epochs", type=int, default=20)
    add("--batch-size", type=int, default=1024)
    add("--width", type=int, default=256)
    add("--step", choices=["eager", "compile", "cuda-graph"], default="eager")
    add("--checkpoint", type=Path, help="written after each epoch; a run resumes from it")
    add("--save-every", type=int, metavar="BATCHES", help="also write it within an epoch")
    add("--eval-every", type=int, default=1, metavar="EPOCHS")
    add("--device", help="default: the current GPU, else the CPU")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    for name in ("epochs", "width", "save_every", "eval_every"):
        if (value := getattr(args, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be 1 or more, not {value}")
    if args.save_every and not args.checkpoint:
        parser.error("--save-every needs --checkpoint")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"--checkpoint is in {args.checkpoint.parent}, which is not a folder")
    return args


class Model(GraphSAGE):
    def forward(self, x, edge_index):
        return super().forward(x.float(), edge_index)


def labels_of(batch):
    if "pad_input_mask" not in batch:
        return batch.y[: batch.batch_size]
    real = batch.pad_input_mask  # batch_size varies, which a captured step would not see
    return batch.y[: len(real)].masked_fill(~real, NO_LABEL)


def make_step(model, mode):
    """A function from a batch to the loss and the parameters' gradients."""
    fast = trim(model)  # each layer computes only the rows that can reach a seed
    if mode == "compile":
        fast = torch.compile(fast, fullgraph=True, dynamic=False)

    def step(batch):
        loss = F.cross_entropy(fast(batch), labels_of(batch), ignore_index=NO_LABEL)
        return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))

    return Replayed(step) if mode == "cuda-graph" else step


class Replayed:
    """A step as CUDA graphs: one per shape, since a rare batch comes in a larger one.

    The first batch of a shape stays as the graph's input, and later ones are copied into it. The
    optimizer stays outside the graphs, so that warming one up changes no weights.
    """

    def __init__(self, step):
        self.step, self.graphs = step, {}

    def __call__(self, batch):
        shape = (*batch.num_sampled_nodes, *batch.num_sampled_edges)
        if shape not in self.graphs:
            self.graphs[shape] = self.capture(batch)
        graph, static, outputs = self.graphs[shape]
        # The graph reads the features where they lie, by the first two of these.
        for key in ["n_id", "pad_node_mask", "edge_index", "y", "pad_input_mask"]:
            static[key].copy_(batch[key])
        graph.replay()
        return outputs  # valid until the next replay

    def capture(self, batch):
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # A resumed run warms up at another batch, so that must use up no random numbers.
        with torch.random.fork_rng([batch.y.device]):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    self.step(batch)
            torch.cuda.current_stream().wait_stream(side)
            gc.collect()  # a finalizer that waits for the GPU would break the capture
            with torch.cuda.graph(graph, stream=side):
                outputs = self.step(batch)
        return graph, batch, outputs


class Run:
    """All that a checkpoint holds."""

    def __init__(self, model, optimizer, loader):
        self.parts = {"model": model, "optimizer": optimizer, "loader": loader}
        self.device = loader.device
        self.epoch = self.batch = 0  # how many are done
        self.loss = torch.zeros((), device=self.device)  # summed over this epoch
        self.scores = []  # validation and test accuracy, for each evaluation

    def save(self, path):
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state["progress"] = self.epoch, self.batch, float(self.loss), self.scores
        state["cpu_random"] = torch.get_rng_state()  # for dropout
        if self.device.type == "cuda":
            state["cuda_random"] = torch.cuda.get_rng_state(self.device)
        files.save(state, path)  # a kill or a full disk leaves the previous checkpoint whole

    def load(self, path):
        state = torch.load(path, map_location="cpu", weights_only=True)
        for name in ("loader", "model", "optimizer"):  # the loader tells best what is different
            self.parts[name].load_state_dict(state[name])
        self.epoch, self.batch, loss, self.scores = state["progress"]
        self.loss.fill_(loss)
        torch.set_rng_state(state["cpu_random"])
        if self.device.type == "cuda" and "cuda_random" in state:
            torch.cuda.set_rng_state(state["cuda_random"], self.device)


@functools.cache
def ogb_evaluator(name):
    # If `outdated` imports, ogb starts a thread that goes online and can keep Python from exiting.
    sys.modules.setdefault("outdated", None)
    from ogb.nodeproppred import Evaluator

    return Evaluator(name)


def evaluate(model, dataset):
    """Validation and test accuracy, from every neighbor of every node."""
    data = dataset.data
    predicted = inference(model, data).argmax(-1).cpu()

    def accuracy(ids):
        if not dataset.name.startswith("ogbn-"):
            return float((predicted[ids] == data.y[ids]).double().mean())
        columns = {"y_true": data.y[ids, None], "y_pred": predicted[ids, None]}
        return float(ogb_evaluator(dataset.name).eval(columns)["acc"])

    return accuracy(dataset.val_idx), accuracy(dataset.test_idx)


def main(argv=None):
    args = read_arguments(argv)
    dataset = datasets.resolve(args.dataset, args.root, download=args.download)
    data = dataset.data
    if dataset.target_type or "x" not in data or not (dataset.num_classes and len(dataset.val_idx)):
        raise SystemExit(f"{args.dataset} must be a homogeneous graph with x, y and a split")
    print(dataset)

    loader = GPUNeighborLoader(
        data,
        [15, 10, 5],
        input_nodes=dataset.train_idx,
        batch_size=args.batch_size,
        shuffle=True,
        device=args.device,
        seed=args.seed,
        edge_ids=False,
        pad=args.step != "eager",
        defer="x",
    )
    print(loader.describe())
    if loader.device.type == "cuda":
        torch.cuda.set_device(loader.device)
    elif args.step == "cuda-graph":
        raise SystemExit("--step cuda-graph needs a GPU; on the CPU, use --step compile")
    if args.step == "cuda-graph":
        data.x = data.x.to(loader.device)  # so that they cannot end up on the host

    torch.manual_seed(args.seed)
    model = Model(data.x.size(1), args.width, 3, dataset.num_classes, dropout=0.5)
    optimizer = torch.optim.Adam(model.to(loader.device).parameters(), lr=0.003)
    step, run = make_step(model, args.step), Run(model, optimizer, loader)
    if args.checkpoint and args.checkpoint.exists():
        run.load(args.checkpoint)
        print(f"resuming after {run.epoch} epochs and {run.batch} batches")

    while run.epoch < args.epochs:
        start = time.perf_counter()
        for batch in loader:  # after load_state_dict, just the rest of the epoch
            loss, gradients = step(batch)
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            run.loss += loss  # on the device: reading it here would wait for the GPU
            run.batch += 1
            if args.save_every and run.batch % args.save_every == 0 and run.batch < len(loader):
                run.save(args.checkpoint)
        run.epoch, run.batch = run.epoch + 1, 0
        line = f"epoch {run.epoch:3d}  loss {float(run.loss) / len(loader):.4f}"
        line += f"  {time.perf_counter() - start:.2f} s"
        run.loss.zero_()
        if run.epoch % args.eval_every == 0 or run.epoch == args.epochs:
            run.scores.append(evaluate(model, dataset))
            line += f"  validation accuracy {run.scores[-1][0]:.4f}"
        print(line)
        if args.checkpoint:
            run.save(args.checkpoint)

    val, test = max(run.scores or [evaluate(model, dataset)], key=lambda pair: pair[0])
    print(f"test accuracy {test:.4f}, at the best validation accuracy of {val:.4f}")
    return test


if __name__ == "__main__":
    main()
