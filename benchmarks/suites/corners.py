"""Hubs, many attributes, set-up and second loaders, against PyG and at ten times the size."""

import statistics
from typing import Any

from benchmarks import pyg
from benchmarks.contenders import OURS
from benchmarks.corner_cases import CORNERS, Corner
from benchmarks.options import Options
from benchmarks.processes import probe
from benchmarks.report import Report, Section

_USUAL, _LARGE = OURS["cpu"], f"{OURS['cpu']}, 10x the size"
_RESOLUTION = 1.0  # MiB, below which resident memory says more about malloc than about a loader
_TIMED = {
    "batch": "a batch",
    "set-up": "the constructor",
    "second loader": "the constructor and a first batch; PyG is handed the first loader's sampler",
}


def run(options: Options, report: Report) -> None:
    """Hubs, scalar attributes, weighted set-up and second loaders, at two sizes."""
    report.describe(
        "Each run is a fresh process on the CPU, with no prefetching and no workers. Memory is "
        "the extra peak over the constructor and four batches."
    )
    for key, corner in CORNERS.items():
        with report.section(key, corner.title) as section:
            field = {_USUAL: (True, 1), _LARGE: (True, 10)}
            if pyg.is_here(section, corner.make(0)):
                field[pyg.NAME] = False, 1
            runs: dict[str, list[dict[str, Any]]] = {name: [] for name in field}
            for _ in range(options.processes):
                for name, (ours, size) in field.items():
                    given = {"ours": ours, "size": size * options.scale, "seconds": options.seconds}
                    runs[name].append(probe("corner", {}, key=key, **given))
            _judge(section, corner, runs)


def _judge(section: Section, corner: Corner, runs: dict[str, list[dict[str, Any]]]) -> None:
    for key, unit in (("time", "ms"), ("constructor", "ms"), ("memory", "MiB")):
        for name, results in runs.items():
            if key in results[0]:
                detail = results[0]["workload"] * (key == "time")
                section.add(f"{key}: {name}", [result[key] for result in results], unit, detail)
    section.notes.append(f"Timed: {_TIMED[corner.timed]}.")
    section.notes += [f"PyG runs without {name}, which it refuses." for name in corner.not_in_pyg]

    def ratio(key: str, above: str, below: str) -> float | None:
        if below not in runs:
            return None
        least = _RESOLUTION * (key == "memory")
        top, bottom = (statistics.median(r[key] for r in runs[name]) for name in (above, below))
        return max(top, least) / max(bottom, least)

    if corner.timed == "second loader":  # which hashes the graph, while PyG's trusts it
        return
    growth = ratio("output", _LARGE, _USUAL)
    assert growth
    for key, bound in (("time", corner.slower), ("memory", 1)):
        section.at_most(f"At most {bound}x PyG's {key}", ratio(key, _USUAL, pyg.NAME), bound)
        claim = f"Its {key} grows no faster than the output ({growth:.3g}x)"
        section.at_most(claim, ratio(key, _LARGE, _USUAL), growth)
