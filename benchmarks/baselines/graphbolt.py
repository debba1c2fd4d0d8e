"""DGL's GraphBolt as a contender on the CPU. It needs an older torch, and so its own process."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import model, remote
from benchmarks.harness.block_checks import check_blocks
from benchmarks.harness.contenders import Size, with_workers
from benchmarks.harness.environment import cores
from benchmarks.harness.options import Options
from benchmarks.harness.report import Section, number
from benchmarks.harness.timing import Batches, Contender, warm_up
from benchmarks.harness.workload import Workload
from gpusample.core.graph import CPU

NAME = "GraphBolt"
_RIVAL = "benchmarks.baselines.graphbolt_process:Rival"
_HINT = "docs/contributing.md shows how to make an environment for it."
_QUEUE = 2  # the batches that each worker, or the loader's thread, makes ahead
_MOST_WORKERS = 32


class GraphBolt:
    """GraphBolt's contenders for one workload.

    Each batch and each step is one request to its process, which costs some tens of microseconds.
    """

    def __init__(self, process: remote.Remote, workload: Workload, scratch: Path) -> None:
        self._process, self._workload, self._scratch = process, workload, scratch

    def loader(self, gather: bool = True, workers: int = 0, ahead: bool = False) -> Contender:
        """Return its loader, with as many threads as torch has here when its turn starts."""

        def batches() -> Batches:
            self._process.call("use_threads", count=torch.get_num_threads())
            self._process.call("start", gather=gather, workers=workers, ahead=ahead)
            try:
                while True:
                    yield self._process.call("advance")
            finally:
                self._process.call("stop")

        name = with_workers(NAME, workers) if workers else NAME
        if ahead:
            name += ", prefetching"
        prefetched = 1 + _QUEUE * (workers + ahead)  # the first batch also starts the loader
        return Contender(name, batches, CPU, prefetched, max(1, workers), as_data=None)

    def search(self, options: Options, section: Section) -> list[Contender]:
        """Return the plain loader, and the fastest of those that work in the background."""
        counts = sorted({0, max(1, cores() // 2), cores(), 2 * cores()})
        counts = [count for count in counts if count <= _MOST_WORKERS]
        settings = [(workers, ahead) for workers in counts for ahead in (False, True)]
        plain, *others = (self.loader(True, *setting) for setting in settings)
        times = {contender: warm_up(contender, options.seconds) for contender in (plain, *others)}
        tried = "; ".join(f"{c.name}: {number(1e3 * each)}" for c, each in times.items())
        section.notes.append(f"Settings tried, in ms a batch. {tried}.")
        return [plain, min(others, key=times.__getitem__)]

    def check(self, contender: Contender, gather: bool = True) -> Size:
        """Check a batch of one of its loaders against the graph, and return the batch's size."""
        path = self._scratch / "batch.npz"
        contender.take(1)
        self._process.call("save_batch", path=path)
        with np.load(path) as saved:
            batch = {key: torch.from_numpy(value) for key, value in saved.items()}
        return check_blocks(batch, self._workload, gather)

    def load_model(self, network: nn.Module) -> None:
        """Give DGL's layers the weights of PyG's `GraphSAGE`."""
        path = self._scratch / "weights.npz"
        np.savez(path, **{key: value.cpu().numpy() for key, value in network.state_dict().items()})
        self._process.call("load_model", path=path, dropout=model.DROPOUT, rate=model.RATE)

    def step(self, batch: None) -> float:
        """Train on the latest batch, which stays in the other process, and return the loss."""
        return self._process.call("step")

    def inferences(self) -> dict[str, Callable[[], None]]:
        """Return its ways to score all nodes, by name. `scores` fetches the result."""
        self._process.call("use_threads", count=torch.get_num_threads())
        return {
            "DGL's layers, on the whole graph": lambda: self._process.call("infer_whole"),
            "DGL's layers, on GraphBolt's batches": lambda: self._process.call("infer_in_batches"),
        }

    def scores(self) -> Tensor:
        path = self._scratch / "scores.npy"
        self._process.call("save_scores", path=path)
        return torch.from_numpy(np.load(path))


def is_named(options: Options, section: Section) -> bool:
    """Return whether the options name an environment. If not, note in the section how to."""
    if options.graphbolt is None:
        section.missing[NAME] = f"Name its environment with --graphbolt. {_HINT}"
    elif not (options.graphbolt / "bin" / "python").exists():
        section.missing[NAME] = f"{options.graphbolt} has no bin/python. {_HINT}"
    return NAME not in section.missing


@contextlib.contextmanager
def started(
    folder: Path, workload: Workload, options: Options, section: Section
) -> Iterator[GraphBolt | None]:
    """Yield GraphBolt with the graph of `folder`, or note in the section why not and yield None."""
    with contextlib.ExitStack() as stack:
        rival = None
        if is_named(options, section) and options.graphbolt:
            python, variables = options.graphbolt / "bin" / "python", {"DGLBACKEND": "pytorch"}
            job = {"folder": folder, "fanouts": workload.fanouts, "batch_size": workload.batch_size}
            try:
                process = stack.enter_context(remote.started(python, _RIVAL, variables, **job))
            except remote.RemoteError as error:
                if not error.missing:
                    raise
                section.missing[NAME] = f"{options.graphbolt} lacks {error.missing}. {_HINT}"
            else:
                versions = process.call("versions")
                section.notes.append("DGL {dgl} runs on torch {torch}.".format(**versions))
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                rival = GraphBolt(process, workload, scratch)
        yield rival
