"""The files of a run: report.md, results.json and logs.txt.

The report opens with whether the results are correct, and what an epoch takes.
"""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_check import plan
from benchmarks.gpu_check.plan import CHECKS
from benchmarks.gpu_check.stages import FAILED, PASSED, SKIPPED, Stage
from benchmarks.harness.contenders import OURS, PYG
from benchmarks.harness.environment import summary
from benchmarks.harness.processes import tail
from benchmarks.harness.report import number, table
from benchmarks.suites import headline as goals

_COMMAND = "python", "-m", "benchmarks.gpu_check"
_LOG_CHARACTERS = 200_000  # kept from each end of a log. The first error is often the cause.
Suites = dict[str, dict[str, Any]]  # each suite's JSON, by its name


def scale_notes(
    groups: Sequence[plan.StageGroup], scales: Sequence[float], gpu_bytes: int, host_bytes: int
) -> list[str]:
    """Return a sentence for each scale below 1, which names its stages."""
    shrunk: dict[float, list[str]] = {}
    for group, scale in zip(groups, scales, strict=True):
        if scale < 1:
            shrunk.setdefault(scale, []).extend(group.stages)
    free = f"{gpu_bytes / plan.GIB:.3g} GiB free and the host {host_bytes / plan.GIB:.3g} GiB"
    return [
        f"The GPU has {free}, so these stages are scaled down to {scale:g}: {', '.join(names)}."
        for scale, names in shrunk.items()
    ]


def write(
    stages: Sequence[Stage], flags: Sequence[str], notes: Sequence[str], results: Path, out: Path
) -> str:
    """Write the files, and return the top of the report.

    `flags` are repeated in the commands that remain to be run.
    """
    paths = {stage.name: results / f"{stage.name}.json" for stage in stages}
    suites = {n: json.loads(path.read_text("utf-8")) for n, path in paths.items() if path.exists()}
    rows = []
    for stage in stages:
        graph = suites.get(stage.name, {}).get("graph", "")
        seconds = f"{stage.seconds:.0f} s" if stage.seconds else ""
        rows.append([stage.name, stage.outcome, seconds, graph, stage.remark])
    top = (
        _correctness(stages),
        *notes,
        _times(suites),
        table(["Stage", "Outcome", "Time", "Graph", "Remark"], rows),
        _remaining(stages, flags),
    )
    opening = "\n\n".join(filter(None, top))
    parts = ["# gpusample on a GPU", opening]
    logged = [stage for stage in stages if stage.log.exists()]
    for stage in logged:
        if stage.outcome not in (PASSED, SKIPPED):
            parts.append(f"## {stage.name}: {stage.outcome}\n\n```\n{tail(stage.log, 40)}\n```")
    parts += [path.read_text("utf-8").strip() for n in suites for path in results.glob(f"{n}.md")]
    (out / "report.md").write_text("\n\n".join(parts) + "\n", "utf-8")

    keys = ("name", "command", "outcome", "remark", "seconds")
    outcomes = [{key: getattr(stage, key) for key in keys} for stage in stages]
    (out / "results.json").write_text(json.dumps({"stages": outcomes, "suites": suites}, indent=1))
    logs = (f"======== {stage.name}\n{_ends(stage.log)}\n" for stage in logged)
    (out / "logs.txt").write_text("\n".join(logs), "utf-8")
    return opening


def _remaining(stages: Sequence[Stage], flags: Sequence[str]) -> str:
    """Return the commands for the stages after this run's first that have not ended."""
    ended = {stage.name for stage in stages if stage.outcome in (PASSED, FAILED, SKIPPED)}
    later = plan.STAGES[plan.STAGES.index(stages[0].name) :]
    lines = [
        shlex.join([*_COMMAND, f"OUT_DIR/{names[0]}", *flags, "--stages", *names])
        for names in plan.commands(set(later) - ended)
    ]
    return "\n".join(["These commands remain:", "", "```", *lines, "```"]) if lines else ""


def _ends(log: Path) -> str:
    text = log.read_text("utf-8", "replace")
    if len(text) <= 2 * _LOG_CHARACTERS:
        return text
    return f"{text[:_LOG_CHARACTERS]}\n[...]\n{text[-_LOG_CHARACTERS:]}"


class _Figure(NamedTuple):
    """One row of a suite's results."""

    name: str
    value: float  # for a time, in milliseconds
    detail: str
    graph: str


def _correctness(stages: Sequence[Stage]) -> str:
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
        answer = "undecided"
    listed = (f"{outcome.capitalize()}: {', '.join(names)}." for outcome, names in outcomes.items())
    return f"**Correct: {answer}.** {' '.join(listed)}"


def _times(suites: Suites) -> str:
    """Return the table of epochs, from however much the suites `headline` and `step` have done."""
    if (first := suites.get("headline") or suites.get("step")) is None:
        return ""

    def ours(section: str) -> _Figure | None:
        return _fastest(suites, "headline", section, OURS["cuda"])

    loading = _fastest(suites, "headline", "pyg_loader", PYG)
    training = _fastest(suites, "headline", "pyg_training", PYG)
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

    notes = [summary(first), first.get("workload"), _pyg_note(suites, loading)]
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
    baseline_name: str = "",
    baseline: _Figure | None = None,
    goal: int | None = None,
    ratio_goal: int | None = None,
) -> list[str]:
    ratio = baseline.value / ours.value if ours and baseline else None
    verdicts = []
    if goal:
        verdicts.append(_verdict(f"{goal} ms", ours.value <= goal if ours else None))
    if ratio_goal:
        verdicts.append(_verdict(f"{ratio_goal}x", ratio >= ratio_goal if ratio else None))
    against = [
        baseline_name,
        _shown(baseline) if baseline_name else "",
        f"{number(ratio)}x" if ratio else "",
    ]
    return [title, ours.graph if ours else "", _shown(ours), *against, "; ".join(verdicts)]


def _shown(time: _Figure | None) -> str:
    return f"{number(time.value)} ms" if time else "not measured"


def _verdict(goal: str, holds: bool | None) -> str:
    return goal if holds is None else f"{goal}: {'holds' if holds else 'MISSED'}"


def _pyg_note(suites: Suites, best: _Figure | None) -> str:
    """Return a note on which sampler and setting PyG was timed with."""
    results = suites.get("headline", {})
    if sampler := results.get("sampler"):
        setting = f", and is fastest with {best.name.partition(', ')[2]}" if best else ""
        if sampler.startswith("torch-sparse"):
            setting += ". **pyg-lib samples many times faster, so go by the ratio to the floor**"
        return f"PyG samples with {sampler}{setting}"
    if any(section["key"] == "pyg_loader" for section in results.get("sections", [])):
        return "PyG has no sampler. The stage `sampler` builds one, or says why it cannot"
    return "PyG's loader has not been timed"
