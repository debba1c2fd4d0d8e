"""The top of the report: whether the results are correct, and what an epoch takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks import pyg
from benchmarks.contenders import OURS
from benchmarks.environment import summary
from benchmarks.gpu_check.plan import CHECKS
from benchmarks.report import number, table
from benchmarks.stages import FAILED, PASSED, SKIPPED, Stage
from benchmarks.suites import headline as goals

Suites = dict[str, dict[str, Any]]  # each suite's JSON, by its name


class _Figure(NamedTuple):
    name: str
    value: float  # for a time, in milliseconds
    detail: str
    graph: str


def correctness(stages: Sequence[Stage]) -> str:
    """Return the verdict, which is empty if none of the stages is a check."""
    outcomes: dict[str, list[str]] = {}
    for stage in stages:
        unasked = stage.name == "real" and stage.outcome == SKIPPED  # no real graph was named
        if stage.name in CHECKS and not unasked:
            outcomes.setdefault(stage.outcome, []).append(stage.name)
    if not outcomes:
        return ""
    if FAILED in outcomes:
        answer = "NO"
    elif PASSED in outcomes and outcomes.keys() <= {PASSED, SKIPPED}:
        answer = "yes, in all that this machine can run" if SKIPPED in outcomes else "yes"
    else:
        answer = "not settled"
    listed = (f"{outcome.capitalize()}: {', '.join(names)}." for outcome, names in outcomes.items())
    return f"**Correct: {answer}.** {' '.join(listed)}"


def times(suites: Suites) -> str:
    """Return the table of epochs, from however much the suites `headline` and `step` have done."""
    if (first := suites.get("headline") or suites.get("step")) is None:
        return ""

    def ours(section: str) -> _Figure | None:
        return _fastest(suites, "headline", section, OURS["cuda"])

    loading = _fastest(suites, "headline", "pyg_loader", pyg.NAME)
    training = _fastest(suites, "headline", "pyg_training", pyg.NAME)
    floor = _fastest(suites, "headline", "training", goals.FREE_BATCHES)
    step, tf32 = (_fastest(suites, "step", section, "") for section in ("float32", "tf32"))
    rows = [
        _row("Sampling, device time", ours("device_time"), goal=goals.SAMPLING_MS),
        _row("Whole loader", ours("loader"), "PyG", loading, goals.LOADER_MS),
        _row('Whole loader, defer="x"', ours("deferred"), goal=goals.DEFERRED_MS),
        _row("Training with trim_to_layer", ours("training"), "PyG", training),
        _row("Training with trim", step, "PyG", training, goals.TRAINING_MS, goals.TIMES_PYG),
        _row("Training with trim", step, "PyG's floor", floor),
        _row("Training with trim, TF32", tf32),
    ]
    header = ["An epoch", "Graph", "gpusample", "Against", "Its time", "Ratio", "Goal on an H100"]

    notes = [summary(first), first.get("workload"), _rival(suites, loading)]
    if floor:
        notes.append(f"PyG's floor is its step with trim_to_layer on {goals.FREE_BATCHES}")
    if step:
        counts = _fastest(suites, "step", "launches", step.name)
        launches = (
            f": a step has {number(counts.value)} launches, {counts.detail}" if counts else ""
        )
        notes.append(f"In float32, the fastest step is {step.name}{launches}")
    if tf32:
        notes.append(f"In TF32, the fastest step is {tf32.name}")
    if (sampling := ours("device_time")) and sampling.detail:
        notes.append(f"The device time is an upper bound: {sampling.detail}")
    if (scale := first["options"]["scale"]) != 1:
        notes.append(f"These times are at scale {scale:g}, and the goals are for scale 1")
    return "\n".join([table(header, rows), "", *(f"- {note}." for note in notes if note)])


def _fastest(suites: Suites, suite: str, key: str, prefix: str) -> _Figure | None:
    """Return the fastest of a section's rows whose names begin with `prefix`."""
    sections = [s for s in suites.get(suite, {}).get("sections", []) if s["key"] == key]
    rows = [
        row for section in sections for row in section["rows"] if row["name"].startswith(prefix)
    ]
    if not rows:
        return None
    best = min(rows, key=lambda row: row["median"])
    return _Figure(best["name"], best["median"], best["detail"], suites[suite]["graph"])


def _row(
    title: str,
    ours: _Figure | None,
    rival_name: str = "",
    rival: _Figure | None = None,
    goal: int | None = None,
    ratio_goal: int | None = None,
) -> list[str]:
    ratio = rival.value / ours.value if ours and rival else None
    verdicts = []
    if goal:
        verdicts.append(_verdict(f"{goal} ms", ours.value <= goal if ours else None))
    if ratio_goal:
        verdicts.append(_verdict(f"{ratio_goal}x", ratio >= ratio_goal if ratio else None))
    against = [
        rival_name,
        _shown(rival) if rival_name else "",
        f"{number(ratio)}x" if ratio else "",
    ]
    return [title, ours.graph if ours else "", _shown(ours), *against, "; ".join(verdicts)]


def _shown(time: _Figure | None) -> str:
    return f"{number(time.value)} ms" if time else "not measured"


def _verdict(goal: str, holds: bool | None) -> str:
    return goal if holds is None else f"{goal}: {'holds' if holds else 'MISSED'}"


def _rival(suites: Suites, best: _Figure | None) -> str:
    results = suites.get("headline", {})
    if sampler := results.get("sampler"):
        setting = f", and is fastest with {best.name.partition(', ')[2]}" if best else ""
        if sampler.startswith("torch-sparse"):
            setting += ". **pyg-lib samples many times faster, so go by the ratio to the floor**"
        return f"PyG samples with {sampler}{setting}"
    if any(section["key"] == "pyg_loader" for section in results.get("sections", [])):
        return "PyG has no sampler. The stage `sampler` builds one, or says why it cannot"
    return "PyG's loader has not been timed"
