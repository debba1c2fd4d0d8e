"""Reads the arguments of GraphSAINT's loader, and adds the normalisation to its attributes."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gpusample.adapter.inputs import Inputs
from gpusample.adapter.options import Arguments
from gpusample.adapter.structure import Structure
from gpusample.adapter.values import describe_value, whole_number
from gpusample.core import files
from gpusample.core.graph import Graph
from gpusample.core.limits import LARGEST_BATCH, check_limit
from gpusample.core.reporting import progress_bar
from gpusample.core.seeds import Side, WalkSeeds
from gpusample.engine import norms
from gpusample.engine.engine import Engine
from gpusample.engine.request import SamplerConfig, checksum
from gpusample.memory.sharing import derived

NORMS = "node_norm", "edge_norm"
_MOST_STEPS = 2**31 - 1  # which is also as far as the counts go


@dataclass(frozen=True, eq=False)
class WalkInputs(Inputs):
    """The steps of an epoch, with what their normalisation is to be."""

    coverage: int = 0
    folder: Path | None = None
    log: bool = False


def read_walk_inputs(given: Arguments, structure: Structure) -> WalkInputs:
    roots = whole_number(given["batch_size"], "batch_size", 1)
    length = whole_number(given["walk_length"], "walk_length", 0)
    cause = f"batch_size={roots:,} with walk_length={length:,} lists"
    check_limit(roots * (length + 1), LARGEST_BATCH, cause, "nodes", "lower one of them")
    if not structure.shape.num_nodes[0]:
        raise ValueError("the graph has no nodes for walks to start from")
    if not isinstance(given["save_dir"], str | os.PathLike | None):
        raise TypeError(f"save_dir must be a path, not {describe_value(given['save_dir'])}")
    steps = whole_number(given["num_steps"], "num_steps", 1, _MOST_STEPS)
    return WalkInputs(
        WalkSeeds(steps, (Side(0, None),), roots=roots, length=length),
        (),
        (),
        coverage=whole_number(given["sample_coverage"], "sample_coverage", 0, _MOST_STEPS),
        folder=None if given["save_dir"] is None else Path(given["save_dir"]).expanduser(),
        log=bool(given["log"]),
    )


def find_norms(config: SamplerConfig, inputs: WalkInputs) -> tuple[dict[str, Tensor], Graph]:
    """Return the norms by name, and the CSR that they were counted on, for an engine to share."""
    counting = Engine(norms.counting_config(config))
    return dict(zip(NORMS, _norms(counting, config, inputs), strict=True)), counting.graph


def _norms(counting: Engine, config: SamplerConfig, inputs: WalkInputs) -> list[Tensor]:
    """Return the norms that another loader has, or those that were saved, or else new ones."""
    (rows,), seeds = counting.graph.relations, config.seeds
    assert rows.edge_ids is not None and isinstance(seeds, WalkSeeds)
    found = counting.fingerprint
    decisive = [
        found[name] for name in ("seed", "checksum of the graph, with its times and weights")
    ]
    decisive += checksum(rows.edge_ids[:: rows.stride]), seeds.roots, seeds.count
    digest = hashlib.sha256(repr(decisive).encode()).hexdigest()[:16]
    name = f"gpugraphsaintloader_{seeds.length}_{inputs.coverage}_{digest}.pt"
    path, counts = (
        inputs.folder and inputs.folder / name,
        (*config.shape.num_nodes, rows.num_edges),
    )

    def make() -> Iterable[Tensor]:
        if path and path.exists():
            return _load(path, counts)
        if path:  # before the work, in case it cannot be made
            path.parent.mkdir(parents=True, exist_ok=True)
        label, total = "Compute GraphSAINT normalization", counts[0] * inputs.coverage
        with progress_bar(inputs.log, label, total, "") as bar:
            return norms.estimate(counting, seeds.count, inputs.coverage, bar.update)

    made = derived(name, [], make)
    if path and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.save(tuple(made), path)
    return made


def _load(path: Path, counts: tuple[int, ...]) -> Iterable[Tensor]:
    damaged = ValueError(f"{path} is damaged: delete it, and the norms are computed again")
    try:
        found = torch.load(path, "cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # an unpickler raises all kinds
        raise damaged from error
    shapes = [getattr(tensor, "shape", None) for tensor in found] if type(found) is tuple else None
    if shapes != [(count,) for count in counts]:
        raise damaged
    return found
