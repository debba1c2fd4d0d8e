"""What the short examples share."""

import argparse

import torch
import torch.nn.functional as F


def read_arguments(description, argv, epochs, batch_size, takes_graph=True):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if takes_graph:
        parser.add_argument("graph", nargs="?", help="an .npz file (default: a synthetic graph)")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--device", help="default: the current GPU, else the CPU")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be 1 or more, not {args.epochs}")
    torch.manual_seed(args.seed)
    return args


def encoder(nodes, width):
    """A layer for `nodes.x`. Nodes without features get their ids as `x`, and a learned vector."""
    if "x" in nodes:
        nodes.x = nodes.x.float()
        return torch.nn.Linear(nodes.x.size(1), width)
    nodes.x = torch.arange(nodes.num_nodes)
    embedding = torch.nn.Embedding(nodes.num_nodes, width)
    torch.nn.init.normal_(embedding.weight, std=0.01)
    return embedding


def roc_auc(positives, negatives):
    """The chance that a positive scores above a negative. A tie counts half."""
    ranked = negatives.sort().values
    below = sum(torch.searchsorted(ranked, positives, right=right) for right in (False, True))
    return float(below.double().mean() / (2 * len(negatives)))


def linear_scores(embeddings, y, dataset):
    """The validation and test accuracy of a linear classifier on the training nodes' embeddings."""
    z, train_idx = F.pad(embeddings.detach().cpu(), (0, 1), value=1), dataset.train_idx
    classes = F.one_hot(y[train_idx], dataset.num_classes).float()
    right = (z @ torch.linalg.lstsq(z[train_idx], classes).solution).argmax(-1) == y
    return [float(right[ids].float().mean()) for ids in (dataset.val_idx, dataset.test_idx)]


def train(loader, loss_of, optimizer):
    """One epoch. Returns its mean loss."""
    total = 0
    for batch in loader:
        loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return float(total) / len(loader)


def fit(epochs, loader, loss_of, optimizer, evaluate, metric):
    """Returns the test score of the epoch with the best validation score."""
    scores = []
    for epoch in range(1, epochs + 1):
        loss = train(loader, loss_of, optimizer)
        val, test = evaluate()
        scores.append((val, test))
        print(f"epoch {epoch:3d}  loss {loss:.4f}  validation {metric} {val:.4f}")
    val, test = max(scores, key=lambda pair: pair[0])
    print(f"test {metric} {test:.4f}, at the best validation {metric} of {val:.4f}")
    return test
