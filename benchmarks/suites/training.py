"""What the loader, trimming and fixed shapes each do for a training step."""

import dataclasses
import itertools
from typing import Any

from benchmarks import contenders, graphs, model, pyg
from benchmarks.model import Trainer, training
from benchmarks.options import Options
from benchmarks.report import Report, Section
from benchmarks.timing import Contender, epochs, now
from benchmarks.workload import Workload

_PADDED_BATCHES = 48


def run(options: Options, report: Report) -> None:
    """One model fed by PyG's loader and ours, then with trimming, padding and torch.compile."""
    workload, device = graphs.products(graphs.products_folder(options)), options.device
    report.describe(workload)
    padded = workload.loader(device, pad=True, seed=0)
    with report.section("padding", "Padding, as a share of a padded batch") as section:
        _waste(section, padded)

    title = f"Training a {model.title(workload, device)}, per batch"
    with report.section("training", title) as section:
        whole, trimmed = (Trainer(workload, device, trim) for trim in (False, True))
        field = []
        if pyg.is_here(section):
            field.append(training(pyg.PyG(workload).search(options, section)[0], whole))
        elif options.on_gpu:
            field.append(training(contenders.plain_torch(workload, device), whole))
        ours = contenders.ours(workload.loader(device))
        # A padded batch is the same sample, but the check takes no padding.
        fixed = dataclasses.replace(contenders.ours(padded), as_data=None)
        field += [
            training(ours, whole),
            training(ours, trimmed, " + trim_to_layer"),
            training(fixed, trimmed, " + trim_to_layer + pad"),
            *_compiled(section, fixed, workload),
        ]
        model.compete(section, field, workload, options)
        section.baseline = field[0].name


def _waste(section: Section, loader: Any) -> None:
    shares: dict[str, list[float]] = {"nodes": [], "edges": []}
    shapes = set()
    for batch in itertools.islice(epochs(loader), min(_PADDED_BATCHES, 2 * len(loader))):
        shapes.add((*batch.num_sampled_nodes, *batch.num_sampled_edges))
        for name, mask in (("nodes", batch.pad_node_mask), ("edges", batch.pad_edge_mask)):
            shares[name].append(100 * (1 - int(mask.sum()) / len(mask)))
    for name, values in shares.items():
        section.add(name, values, "%")
        section.at_most(f"At most 15% of the {name}", section.median(name), 15, "%")
    section.notes.append(f"Distinct shapes in {len(shares['nodes'])} batches: {len(shapes)}.")


def _compiled(section: Section, fixed: Contender, workload: Workload) -> list[Contender]:
    trainer = Trainer(workload, fixed.device, trim=True)
    contender = training(fixed, trainer, " + trim_to_layer + pad + torch.compile")
    (batch,), start = fixed.take(1), now(fixed.device)
    try:
        trainer.compile()
        trainer(batch)
    except Exception as error:  # torch has many ways to say that it lacks a compiler
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        section.missing[contender.name] = f"It needs a C++ compiler, and Triton on a GPU ({cause})."
        return []
    section.notes.append(f"Compiling took {now(fixed.device) - start:.0f} s, which is not counted.")
    return [contender]
