"""Running commands with a deadline, so that one that fails, hangs or crashes harms no other."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness import processes

GRACE_SECONDS = 3  # after an interrupt, in which pytest prints what it has found
PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


@dataclass(eq=False)
class Stage:
    """One command of a run, and its outcome."""

    name: str
    command: list[str]
    log: Path
    variables: dict[str, str] = field(default_factory=dict)
    summarize: Callable[[str], str] | None = None  # the log, for the remark
    outcome: str = "not run"
    remark: str = ""
    seconds: float = 0.0

    def skip(self, reason: str) -> None:
        self.outcome, self.remark = SKIPPED, reason


def run_together(stages: Sequence[Stage], seconds: float) -> None:
    """Run the stages side by side, and record their outcomes.

    It returns within `seconds` plus GRACE_SECONDS, with nothing that it started left running.
    """
    begin, running = time.monotonic(), {}
    try:
        for stage in stages:
            if stage.outcome == SKIPPED:
                continue
            if seconds <= 0:
                stage.remark = "no time was left"
                continue
            try:
                running[stage] = processes.start(stage.command, stage.log, stage.variables, True)
            except OSError as error:
                stage.outcome, stage.remark = FAILED, f"it cannot start: {error}"
        late = _wait(running, begin, seconds)
        for stage in late:
            _signal(running[stage], signal.SIGINT)
        _wait({stage: running[stage] for stage in late}, begin, seconds + GRACE_SECONDS)
        for stage in late:
            stage.outcome, stage.remark = "timed out", f"it was stopped after {seconds:.0f} s"
    finally:
        for process in running.values():
            _signal(process, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                process.wait(1)
    for stage in running:
        if stage.summarize:
            summary = stage.summarize(stage.log.read_text("utf-8", "replace"))
            stage.remark = "; ".join(filter(None, (stage.remark, summary)))


def _wait(
    running: dict[Stage, "subprocess.Popen[bytes]"], begin: float, seconds: float
) -> list[Stage]:
    """Wait until `seconds` after `begin`, and return the stages that are still running."""
    left = list(running)
    while True:
        elapsed = time.monotonic() - begin
        for stage in list(left):
            stage.seconds = elapsed
            if (status := running[stage].poll()) is not None:
                stage.outcome = FAILED if status else PASSED
                stage.remark = f"exit status {status}" if status else ""
                left.remove(stage)
        if not left or elapsed >= seconds:
            return left
        time.sleep(0.05)


def _signal(process: "subprocess.Popen[bytes]", number: int) -> None:
    """Send a signal to a stage's own process group, which holds its children too."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
