"""Whether a GPU gives the CPU's batches at full size, where thousands of blocks run at once."""

import gc
import itertools
from typing import Any
from unittest import mock

from benchmarks import contenders, graphs, on_gpu
from benchmarks.checks import check, check_equal
from benchmarks.options import Options
from benchmarks.report import Report, Section
from benchmarks.timing import epochs
from benchmarks.workload import Workload
from gpusample.core import tuning
from gpusample.core.devices import CPU

_BATCHES = 32  # two groups, so the second finds the tables as the first has left them
# The node table, and the bits of an offset and of a node id.
_VARIANTS = (
    ("dense", 32, 32),
    ("hashed", 32, 32),
    ("dense", 64, 32),
    ("hashed", 64, 32),
    ("hashed", 64, 64),
)
_NEVER = 2**62


def run(options: Options, report: Report) -> None:
    """32 batches of the twin from a GPU, in each variant; fails unless they equal the CPU's."""
    expected = []
    with report.section("reference", "The CPU's batches, checked against the graph") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.twin_folder(options))
        report.describe(workload)
        made = epochs(workload.loader(CPU, seed=0))
        batches = [*itertools.islice(made, min(_BATCHES, options.scaled(_BATCHES, 2)))]
        made.close()
        check(batches[0], workload)
        section.add("edges", [batch.num_edges for batch in batches], "a batch")
        expected = batches

    for variant in _VARIANTS if expected else ():
        title = "A {} table, {}-bit offsets and {}-bit ids".format(*variant)
        with report.section("_".join(map(str, variant)), title) as section:
            _compare(section, variant, expected, workload, options)
        gc.collect()


def _compare(
    section: Section,
    variant: tuple[str, int, int],
    expected: list[Any],
    workload: Workload,
    options: Options,
) -> None:
    table, offset_bits, id_bits = variant
    with mock.patch.multiple(
        tuning,
        DENSE_TABLE_NODES=_NEVER * (table == "dense"),
        DENSE_TABLE_RATIO=0,
        WIDE_OFFSETS_FROM=_NEVER * (offset_bits == 32),
        WIDE_IDS_FROM=_NEVER * (id_bits == 32),
    ):
        loader = workload.loader(options.device, seed=0)
        if (found := on_gpu.variant(loader)) != variant:
            raise RuntimeError(f"the tuning constants were to force {variant}, but gave {found}")
        # All are made before any is read back, so that the GPU runs ahead as it does in training.
        batches = [*itertools.islice(epochs(loader), len(expected))]
    for number, (batch, wanted) in enumerate(zip(batches, expected, strict=True)):
        check_equal(batch, wanted, f"batch {number}")
    section.add("equal to the CPU's, bit for bit", [len(batches)], "batches")
