"""The top of the report: whether the batches are correct, and what an epoch takes."""

from collections.abc import Sequence
from typing import Any

from benchmarks import pyg
from benchmarks.contenders import OURS, TORCH
from benchmarks.environment import summary
from benchmarks.gpu_check.commands import SANITIZERS, sampler_folder
from benchmarks.report import number, table
from benchmarks.stages import FAILED, PASSED, Stage
from benchmarks.suites.headline import LOADER_MS, SAMPLING_MS

_CHECKS = ("equality", "kernels", "twin", "nccl", "peak", "capture", "large", "tests", *SANITIZERS)
# The sections that hold our time, PyG's and plain torch's, and the target.
_ROWS = {
    "Sampling, device time": ("device_time", None, None, SAMPLING_MS),
    "Whole loader": ("loader", "pyg_loader", "loader", LOADER_MS),
    "Training with trim_to_layer": ("training", "pyg_training", "training", None),
    "The same, but gpusample with trim": ("trim", "pyg_training", "training", None),
}


def correctness(stages: Sequence[Stage]) -> str:
    """Empty if none of the stages is a check."""
    outcomes: dict[str, list[str]] = {}
    for stage in stages:
        if stage.name in _CHECKS:
            outcomes.setdefault(stage.outcome, []).append(stage.name)
    if not outcomes:
        return ""
    answer = "NO" if FAILED in outcomes else "yes" if [*outcomes] == [PASSED] else "not settled"
    listed = (f"{outcome.capitalize()}: {', '.join(names)}." for outcome, names in outcomes.items())
    return f"**Correct: {answer}.** {' '.join(listed)}"


def times(results: dict[str, Any]) -> str:
    """Takes the JSON of the headline suite, however far that has got."""
    sections = {section["key"]: section for section in results["sections"]}

    def row(key: str | None, name: str) -> dict[str, Any] | None:
        rows = sections[key]["rows"] if key in sections else []
        return next((row for row in rows if row["name"].startswith(name)), None)

    def shown(found: dict[str, Any] | None) -> str:
        return f"{number(found['median'])} ms" if found else "not measured"

    cells = []
    for title, (key, peer_key, torch_key, target) in _ROWS.items():
        ours, peer = row(key, OURS["cuda"]), row(peer_key, pyg.NAME)
        rivals = [shown(peer), shown(row(torch_key, TORCH))] if peer_key else ["", ""]
        ratio = f"{number(peer['median'] / ours['median'])}x" if ours and peer else ""
        verdict = f"{target} ms" if target else ""
        if target and ours:
            verdict += ": holds" if ours["median"] <= target else ": MISSED"
        cells.append([title, shown(ours), *rivals, ratio, verdict])
    header = ["An epoch", "gpusample", "PyG", "Plain torch", "PyG / gpusample", "Target on an H100"]

    notes = [summary(results), results.get("workload"), _peer(results, row("pyg_loader", pyg.NAME))]
    if (sampling := row("device_time", OURS["cuda"])) and sampling["detail"]:
        notes.append(f"The device time is an upper bound: {sampling['detail']}")
    if (scale := results["options"]["scale"]) != 1:
        notes.append(f"This run is at scale {scale:g}, and the targets are for scale 1")
    return "\n".join([table(header, cells), "", *(f"- {note}." for note in notes if note)])


def _peer(results: dict[str, Any], best: dict[str, Any] | None) -> str:
    if sampler := results.get("sampler"):
        setting = f", and is fastest with {best['name'].partition(', ')[2]}" if best else ""
        if sampler.startswith("torch-sparse"):
            setting += ". **pyg-lib samples many times faster, so the ratios flatter gpusample**"
        return f"PyG samples with {sampler}{setting}"
    if not any(section["key"] == "pyg_loader" for section in results["sections"]):
        return "The stage did not get as far as PyG"
    folder = sampler_folder()
    others = [path.name for path in folder.parent.glob("*")]
    state = "does not load" if folder.name in others else "is missing"
    return (
        f"PyG has no sampler: {folder.parent.name}/{folder.name} {state}"
        + f" (that folder has {', '.join(others)})" * bool(others and not folder.exists())
        + ". scripts/build_pyg_sampler.py builds one"
    )
