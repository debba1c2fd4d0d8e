"""Completes a dataset's split, at random or by time, and chooses the times to sample by."""

import argparse

import torch
from torch import Tensor

from gpusample import PreparedGraph
from gpusample.cli.options import CommandError, show, user_input
from gpusample.cli.timeline import Timeline, by_periods, first_edges, ranked, share_seen, times_of
from gpusample.datasets import Dataset
from gpusample.io.task import unread_part
from gpusample.pyg.graph import GraphData

_HELD_OUT = 5  # one labelled node in this many is for validation, and another for the test


def split_and_times(
    dataset: Dataset | PreparedGraph, edges: GraphData | None, y: Tensor, args: argparse.Namespace
) -> tuple[dict[str, Tensor], Timeline | None, str | None]:
    """Return the split, any ranks to sample by, and the times' name if predictions need them."""
    target, has_split = dataset.target_type, bool(len(dataset.test_idx) + len(dataset.val_idx))
    name = args.time[0] if args.time and dataset.table_schema is None else "time"
    given = Timeline({}, {})
    if edges is not None and (args.time or dataset.table_schema is not None):
        with user_input():
            given = times_of(edges, name)
    if args.time and edges is None:
        raise CommandError("--time needs a graph whose edges fit in memory")
    if args.time and not (target in given.nodes or given.edges):
        raise CommandError(
            f"--time {args.time[0]} gives no times to the labelled nodes or to edges"
        )

    has_own = target in given.nodes
    if edges is not None and (args.time or (has_own and not has_split and not args.no_time)):
        timeline = ranked(edges, given)
        times = timeline.nodes[target] if has_own else first_edges(edges, timeline, target)
        try:
            split, summary = complete_split(dataset, y, args.seed, times)
        except TooFewTimes:
            if args.time:
                raise
        else:
            show("Split", summary)
            if not _is_in_order(split, times):
                show("Warning", "some training nodes are later than validation or test nodes")
            if has_own:
                seen = f"{share_seen(edges, timeline, target):.0%} of its edges on average"
                show("Time", f"a node sees nothing later than itself, and so {seen}")
                return split, timeline, name
            if not _is_in_order(split, times):
                raise CommandError(
                    "--time gives only the edges times, and the split does not follow the nodes' "
                    "first edges; give the nodes times too, or leave out the split or --time"
                )
            show("Time", "nodes are split by their first edges, and see none of a later period")
            return split, by_periods(timeline, target, times, split), None
    split, summary = complete_split(dataset, y, args.seed, None)
    show("Split", summary)
    if given.nodes or given.edges:
        show("Time", "not used, so the model sees every edge; --time samples only the past")
    return split, None, None


def _is_in_order(split: dict[str, Tensor], times: Tensor) -> bool:
    return bool(
        times[split["train"]].max() <= times[torch.cat([split["val"], split["test"]])].min()
    )


class TooFewTimes(CommandError):
    """The labelled nodes' times do not make a period for each part of the split."""


def is_labelled(y: Tensor) -> Tensor:
    """Return a mask of the nodes whose label is neither NaN nor a negative class."""
    return ~y.isnan() if y.is_floating_point() else y >= 0


def complete_split(
    dataset: Dataset | PreparedGraph, y: Tensor, seed: int, times: Tensor | None
) -> tuple[dict[str, Tensor], str]:
    """Return the split's labelled nodes, with the parts that it lacks, and a summary.

    With `times`, the added parts are the latest nodes.
    """
    given = {"train": dataset.train_idx, "val": dataset.val_idx, "test": dataset.test_idx}
    empty = [part for part, ids in given.items() if not len(ids)]
    name = unread_part(dataset.data, dataset.target_type, empty)
    if name:
        raise CommandError(
            f"{name} looks like part of a split but is not read as one, and a random split could "
            "train on its nodes. Save it as train_idx, val_idx or test_idx, or remove it"
        )
    has_label = is_labelled(y)
    split = {part: ids[has_label[ids]].unique() for part, ids in given.items()}
    drawn, how = [part for part, ids in split.items() if not len(ids)], ""
    if drawn:
        pool = split["train"]
        if not len(pool):
            pool = has_label.index_fill(0, torch.cat(list(split.values())), False).nonzero()[:, 0]
        if len(pool) < 3:
            raise CommandError(f"{dataset.name} has too few labelled nodes to split: {len(pool)}")
        size, parts = max(1, len(pool) // _HELD_OUT), [part for part in drawn if part != "train"]
        if times is None:
            pool = pool[torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))]
            for part in parts:
                split[part], pool = pool[:size], pool[size:]
        else:
            for remaining, part in reversed(list(enumerate(parts, 1))):
                is_late = _latest(times[pool], size, remaining)
                split[part], pool = pool[is_late], pool[~is_late]
        split["train"] = pool
        how = f"drawn with seed {seed}" if times is None else "by time"
    sizes = ", ".join(f"{len(ids):,} {part}" for part, ids in split.items())
    return split, f"{sizes} ({', '.join(drawn)} {how})" if drawn else sizes


def _latest(times: Tensor, size: int, spared: int) -> Tensor:
    """Return a mask of about `size` latest times. It keeps ties whole, and `spared` times out."""
    distinct, counts = times.unique(return_counts=True)
    if len(distinct) <= spared:
        raise TooFewTimes(
            "the labelled nodes have too few distinct times for a split by time; give a split, or "
            "leave out --time"
        )
    later = counts.flip(0).cumsum(0).flip(0)
    return times >= distinct[spared + (later[spared:] - size).abs().argmin()]
