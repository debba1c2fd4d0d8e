"""A suite's results, as Markdown and as JSON."""

import contextlib
import dataclasses
import json
import statistics
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness.environment import missing_package


@dataclass
class Row:
    """The samples of one measurement."""

    name: str
    samples: list[float]
    unit: str
    detail: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass
class Target:
    """A goal for a figure, and whether it was met."""

    claim: str
    found: str
    holds: bool | None  # None if it was not measured


@dataclass
class Section:
    """One table of a report, with its targets, notes and error."""

    key: str
    title: str
    rows: list[Row] = field(default_factory=list)
    baseline: str | None = None  # the row that ratios refer to
    targets: list[Target] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # with the reason, or how to get it
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    def add(self, name: str, samples: Sequence[float], unit: str, detail: str = "") -> None:
        self.rows.append(Row(name, list(samples), unit, detail))

    @contextlib.contextmanager
    def catching_errors(self, name: str) -> Iterator[None]:
        """Catch an error in one measurement, so that the others still run.

        The error fails the section, unless its cause is a missing package.
        """
        try:
            yield
        except Exception as error:
            if package := missing_package(error):
                self.missing[name] = f"It needs {package}, which is not installed."
            else:
                self.error = self.error or traceback.format_exc().strip()

    def median(self, name: str | None) -> float | None:
        return next((row.median for row in self.rows if row.name == name), None)

    def ratio(self, above: str | None, below: str | None) -> float | None:
        top, bottom = self.median(above), self.median(below)
        return top / bottom if top is not None and bottom else None

    def at_least(self, claim: str, value: float | None, bound: float, unit: str = "x") -> None:
        self._judge(claim, value, unit, value is not None and value >= bound)

    def at_most(self, claim: str, value: float | None, bound: float, unit: str = "x") -> None:
        self._judge(claim, value, unit, value is not None and value <= bound)

    def _judge(self, claim: str, value: float | None, unit: str, holds: bool) -> None:
        if value is None:
            self.targets.append(Target(claim, "", None))
        else:
            gap = "" if unit in ("x", "%") else " "
            self.targets.append(Target(claim, f"{number(value)}{gap}{unit}", holds))

    def markdown(self) -> str:
        cells = []
        for row in self.rows:
            spread = f"{number(min(row.samples))} to {number(max(row.samples))}"
            ratio = self.ratio(self.baseline, row.name)
            cells.append(
                [
                    row.name,
                    f"{number(row.median)} {row.unit}",
                    spread if len(row.samples) > 1 else "",
                    "" if ratio is None else f"{number(ratio)}x",
                    row.detail,
                ]
            )
        verdicts = {True: "holds", False: "MISSED", None: "not measured"}
        judged = [[t.claim, t.found, verdicts[t.holds]] for t in self.targets]
        remarks = [f"- {name}: not measured. {why}" for name, why in self.missing.items()]
        remarks += [f"- {note}" for note in self.notes]
        parts = (
            f"### {self.title}",
            table(["", "Median", "Range", "Baseline / this", "Detail"], cells),
            table(["Target", "Found", "Verdict"], judged),
            "\n".join(remarks),
            self.error and f"FAILED:\n```\n{self.error}\n```",
        )
        return "\n\n".join(filter(None, parts)) + "\n"


class Report:
    """The results of one suite.

    They are printed and saved after every section, so that a run that is cut short keeps them.
    """

    def __init__(self, suite: str, folder: Path, context: dict[str, Any]) -> None:
        self.suite, self.folder, self.context = suite, folder, context
        self.sections: list[Section] = []
        self._text = ""
        self.say(f"## {suite}\n")

    def say(self, text: str) -> None:
        """Print some text, add it to the report, and save both files."""
        print(text, flush=True)
        self._text += text + "\n"
        sections = [
            dataclasses.asdict(section)
            | {"rows": [dataclasses.asdict(row) | {"median": row.median} for row in section.rows]}
            for section in self.sections
        ]
        content = {"suite": self.suite, **self.context, "sections": sections}
        for suffix, saved in (("json", json.dumps(content, indent=1) + "\n"), ("md", self._text)):
            partial = self.folder / f".{self.suite}.{suffix}"
            partial.write_text(saved, "utf-8")
            partial.replace(self.folder / f"{self.suite}.{suffix}")

    def describe(self, workload: object) -> None:
        self.context |= {"workload": str(workload), "graph": getattr(workload, "name", "")}
        self.say(f"{workload}\n")

    @contextlib.contextmanager
    def section(self, key: str, title: str) -> Iterator[Section]:
        """Yield a new section, and add it at the end. An error ends only this section."""
        section = Section(key, title)
        print(f"[{self.suite}: {key}]", file=sys.stderr, flush=True)
        with section.catching_errors(title):
            yield section
        self.add(section)

    def add(self, section: Section) -> None:
        self.sections.append(section)
        self.say(section.markdown())


def number(value: float) -> str:
    """Format a number with three significant digits, or with all digits before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(header: list[str], rows: list[list[str]]) -> str:
    """Format an aligned Markdown table, without the columns that are empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    columns = [(c[0], "-" * width, *c[1:]) for c, width in zip(columns, widths, strict=True)]
    lines = (" | ".join(map(str.ljust, line, widths)) for line in zip(*columns, strict=True))
    return "\n".join(f"| {line} |" for line in lines)
