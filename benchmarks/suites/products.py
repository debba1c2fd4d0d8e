"""The main suite: ogbn-products or its synthetic twin, against PyG."""

import gc

from benchmarks.baselines import plain_torch, pyg
from benchmarks.harness import chart, contenders, graphs, model
from benchmarks.harness.contenders import LIMIT, OURS, compare, expect_speedup
from benchmarks.harness.gpu_metrics import graph_bytes_per_edge
from benchmarks.harness.model import trim_to_layer_forward
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.timing import Contender
from benchmarks.harness.workload import Workload
from benchmarks.suites import headline, startup
from gpusample.core.graph import CPU

_GRAPH_BYTES = {"with edge ids": (True, 8.2), "edge_ids=False": (False, 4.2)}

_PANELS = {
    "loader": "Whole loader, per batch",
    "sampling": "Sampling alone, per batch",
    "build": "Building the loader",
    "build_memory": "Extra peak host memory while building",
}


def run(options: Options, report: Report) -> None:
    """Measure sampling, the loader, training, start-up and memory on ogbn-products or its twin."""
    folder = graphs.products_folder(options)
    workload = graphs.products(folder)
    report.describe(workload)
    title = f"{workload.name[0].upper()}{workload.name[1:]}".replace("Ogbn", "ogbn")
    title += f", fanouts {workload.fanouts}, batch size {workload.batch_size:,}"
    _steady_state(workload, options, report)
    del workload
    gc.collect()  # the fresh processes need the memory
    startup.measure(folder, options, report)
    chart.draw(report, title, _PANELS)


def _steady_state(workload: Workload, options: Options, report: Report) -> None:
    with report.section("graph_bytes", "Device memory for the graph") as section:
        _graph_bytes(section, workload, options)

    peer, compared = None, []
    with report.section("loader", "Whole loader, per batch") as section:
        compared = contenders.all_ours(workload, options, section)
        if pyg.is_available(section):
            peer = pyg.PyG(workload)
            compared += peer.search(options, section)
        if contenders.has_gpu(options, section, contenders.TORCH):
            compared.append(plain_torch.contender(workload, options.device))
            section.notes.append("Batches made on the CPU are timed with their copy to the GPU.")
        compare(section, [*compared, contenders.copy_limit(compared[0])], workload, options)
        expect_speedup(section, 3)
        batch = section.median(OURS["cuda"])
        headline.expect_epoch(section, None if batch is None else batch * workload.epoch)
        section.at_most("On an H100, within 2x of the limit", section.ratio(OURS["cuda"], LIMIT), 2)

    headline.device_time(workload, options, report)

    with report.section("sampling", "Sampling alone, one host thread each, per batch") as section:
        _sampling(section, workload.bare(), peer, options)

    name = model.title(workload, options.device)
    with report.section("training", f"Training a trimmed {name}, per batch") as section:
        _training(section, compared, workload, options)


def _graph_bytes(section: Section, workload: Workload, options: Options) -> None:
    present = contenders.has_gpu(options, section)
    for name, (edge_ids, bound) in _GRAPH_BYTES.items():
        if present:
            size = graph_bytes_per_edge(workload, options.device, edge_ids)
            section.add(name, [size], "bytes an edge")
            gc.collect()
        section.at_most(f"{bound} bytes an edge, {name}", section.median(name), bound, "bytes")


def _sampling(section: Section, bare: Workload, peer: pyg.PyG | None, options: Options) -> None:
    compared = [contenders.ours(bare.loader(CPU, prefetch=0))]
    if pyg.is_available(section):
        compared.append((peer or pyg.PyG(bare)).sampler_alone())
        section.notes.append("PyG's sampler is called directly, which spares it building a batch.")
    if contenders.has_gpu(options, section):
        compared.insert(0, contenders.ours(bare.loader(options.device)))
        compared.append(plain_torch.contender(bare, options.device))
    compare(section, [*map(contenders.on_one_thread, compared)], bare, options)
    expect_speedup(section, 4)


def _training(
    section: Section, compared: list[Contender], workload: Workload, options: Options
) -> None:
    pyg.is_available(section)
    contenders.has_gpu(options, section)
    trainer = model.Trainer(workload, options.device, trim_to_layer_forward)
    model.compare(section, [model.training(c, trainer) for c in compared], workload, options)
