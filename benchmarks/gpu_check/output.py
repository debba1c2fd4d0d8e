"""The files of a run: report.md, results.json and logs.txt."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_check import headline, plan
from benchmarks.processes import tail
from benchmarks.report import table
from benchmarks.stages import FAILED, PASSED, SKIPPED, Stage

_COMMAND = "python", "-m", "benchmarks.gpu_check"
_LOG_CHARACTERS = 200_000  # kept from each end of a log. The first error is often the cause.


def scale_notes(
    steps: Sequence[plan.Step], scales: Sequence[float], gpu_bytes: int, host_bytes: int
) -> list[str]:
    """Return a sentence for each scale below 1, which names its stages."""
    shrunk: dict[float, list[str]] = {}
    for step, scale in zip(steps, scales, strict=True):
        if scale < 1:
            shrunk.setdefault(scale, []).extend(step.stages)
    free = f"{gpu_bytes / plan.GIB:.3g} GiB free and the host {host_bytes / plan.GIB:.3g} GiB"
    return [
        f"The GPU has {free}, so these stages are scaled down to {scale:g}: {', '.join(names)}."
        for scale, names in shrunk.items()
    ]


def write(
    stages: Sequence[Stage], flags: Sequence[str], notes: Sequence[str], results: Path, out: Path
) -> str:
    """Returns the top of the report. `flags` are repeated in the commands that remain."""
    paths = {stage.name: results / f"{stage.name}.json" for stage in stages}
    suites = {n: json.loads(path.read_text("utf-8")) for n, path in paths.items() if path.exists()}
    rows = []
    for stage in stages:
        graph = suites.get(stage.name, {}).get("graph", "")
        seconds = f"{stage.seconds:.0f} s" if stage.seconds else ""
        rows.append([stage.name, stage.outcome, seconds, graph, stage.remark])
    top = (
        headline.correctness(stages),
        *notes,
        headline.times(suites),
        table(["Stage", "Outcome", "Time", "Graph", "Remark"], rows),
        _remaining(stages, flags),
    )
    parts = ["# gpusample on a GPU", summary := "\n\n".join(filter(None, top))]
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
    return summary


def _remaining(stages: Sequence[Stage], flags: Sequence[str]) -> str:
    """The stages after this run's first, and those of its own that did not get to their end."""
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
