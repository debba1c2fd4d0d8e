"""The time that the CUDA path spends in Python, which no GPU can hide."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from benchmarks.harness import contenders, graphs
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report
from benchmarks.harness.timing import Contender, epochs, time_in_turns
from benchmarks.harness.workload import Workload
from gpusample import datasets
from gpusample.core import tuning
from gpusample.core.graph import CPU
from gpusample.engine import prefetch
from gpusample.engine.schedule import Epoch
from gpusample.engine.writer import BatchWriter
from gpusample.loader.base import engine_of

_NODES, _BATCH_SIZE = 768, 4  # as many batches to an epoch as ogbn-products, with no work in them
_STUBBED = "the CUDA path, with CUDA's calls left out"


def run(options: Options, report: Report) -> None:
    """Time the CUDA path's Python per batch. Without a GPU, CUDA's own calls are left out."""
    data = datasets.synthetic(_NODES, 20 * _NODES, 100).data
    workload = Workload("synthetic graph", data, graphs.FANOUTS, torch.arange(_NODES), _BATCH_SIZE)
    report.describe(workload)
    with report.section("host", "Host time per batch, with x and y") as section:
        if not (options.on_gpu or importlib.util.find_spec("cupy")):
            section.missing[_STUBBED] = "It needs CuPy, though no GPU."
            return
        for pad in (False, True):
            loader = workload.loader(options.device, pad=pad)
            with contextlib.nullcontext() if options.on_gpu else _without_cuda(loader):
                (times,) = time_in_turns([_contender(loader)], options)
            name = contenders.OURS["cuda"] if options.on_gpu else _STUBBED
            section.add(f"{name}, pad={pad}", [1e3 * time for time in times], "µs")
        section.at_most("Under 200 µs", section.rows[0].median, 200, "µs")
        if not options.on_gpu:
            section.notes.append(
                "Arguments are checked and packed, but launches, events and streams do nothing, "
                "and tensors are allocated on the host. A GPU's driver adds to this."
            )


def _contender(loader: Any) -> Contender:
    return Contender("", lambda: epochs(loader), loader.device, burst=len(loader))


def _nothing(*arguments: Any, **options: Any) -> None:
    return None


@contextlib.contextmanager
def _without_cuda(loader: Any) -> Iterator[None]:
    """Give a CPU loader the CUDA back end. Its batches are then garbage, of a plausible size."""
    from gpusample.backends.cuda import arrays, backend, launcher

    event = SimpleNamespace(synchronize=_nothing)
    stream = SimpleNamespace(
        device=CPU, cuda_stream=0, record_event=lambda: event, wait_stream=_nothing
    )
    cupy = mock.Mock()
    cupy.RawModule().get_function.return_value = _nothing
    empty, begin = torch.empty, arrays.GroupArrays.__init__

    def unpinned(*arguments: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        return empty(*arguments, **options)

    def with_counts(self: arrays.GroupArrays, *arguments: Any) -> None:
        begin(self, *arguments)
        self.group.counts.add_(torch.arange(self.group.columns, dtype=torch.int32))

    def written(epoch: Epoch) -> prefetch.Batches:
        engine.buffer_sizes.group_size = tuning.GROUP_SIZE
        return prefetch.on_streams(writer, engine.groups(epoch), True, _nothing)

    engine = engine_of(loader)
    with (
        mock.patch.multiple(
            torch.cuda,
            Stream=lambda *arguments, **options: stream,
            current_stream=lambda device: stream,
            current_device=_nothing,
            device=contextlib.nullcontext,
            stream=contextlib.nullcontext,
            get_device_properties=lambda device: SimpleNamespace(multi_processor_count=132),
        ),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, create=True),
        mock.patch.object(launcher, "cupy", cupy),
        mock.patch.object(torch, "empty", functools.wraps(empty)(unpinned)),
        mock.patch.object(arrays.GroupArrays, "__init__", with_counts),
        mock.patch.object(engine, "write_ahead", written),
    ):
        writer = BatchWriter(backend.CudaBackend(CPU), engine.setup, engine.writer.contents)
        yield
