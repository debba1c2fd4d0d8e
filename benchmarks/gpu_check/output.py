"""The files of a run: report.md, results.json, logs.txt and perhaps a chart."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_check import headline, plan
from benchmarks.processes import tail
from benchmarks.report import table
from benchmarks.stages import FAILED, PASSED, SKIPPED, Stage

_LOG_CHARACTERS = 200_000  # kept from each end of a log. The first error is often the cause.


def write(stages: Sequence[Stage], flags: Sequence[str], results: Path, out: Path) -> str:
    """Returns the top of the report. `flags` are repeated in the commands that remain."""
    paths = {stage.name: results / f"{stage.name}.json" for stage in stages}
    suites = {n: json.loads(path.read_text("utf-8")) for n, path in paths.items() if path.exists()}
    rows = [[s.name, s.outcome, f"{s.seconds:.0f} s" * (s.seconds > 0), s.remark] for s in stages]
    top = (
        headline.correctness(stages),
        headline.times(suites["headline"]) if "headline" in suites else "",
        table(["Stage", "Outcome", "Time", "Remark"], rows),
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
    if (results / "products.png").exists():
        shutil.copy(results / "products.png", out)
    return summary


def _remaining(stages: Sequence[Stage], flags: Sequence[str]) -> str:
    """The stages after this run's first, and those of its own that did not get to their end."""
    ended = {stage.name for stage in stages if stage.outcome in (PASSED, FAILED, SKIPPED)}
    later = plan.STAGES[plan.STAGES.index(stages[0].name) :]
    lines = [
        " ".join([f"python -m benchmarks.gpu_check OUT_DIR/{names[0]}", *flags, "--stages", *names])
        for names in plan.commands(set(later) - ended)
    ]
    return "\n".join(["These commands remain:", "", "```", *lines, "```"]) if lines else ""


def _ends(log: Path) -> str:
    text = log.read_text("utf-8", "replace")
    if len(text) <= 2 * _LOG_CHARACTERS:
        return text
    return f"{text[:_LOG_CHARACTERS]}\n[...]\n{text[-_LOG_CHARACTERS:]}"
