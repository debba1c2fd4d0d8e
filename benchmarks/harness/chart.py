"""A bar chart of some sections of a report."""

import importlib.util

from benchmarks.harness.contenders import LIMIT
from benchmarks.harness.environment import summary
from benchmarks.harness.report import Report, number

_OURS, _OTHERS, _LIMIT, _INK = "#1b6ec2", "#8d96a0", "#d3d8de", "#24292f"


def draw(report: Report, title: str, titles: dict[str, str]) -> None:
    """Save SUITE.png, with a panel for each section whose key is in `titles`."""
    if importlib.util.find_spec("matplotlib") is None:
        return report.say("There is no chart, which needs `pip install matplotlib`.\n")
    from matplotlib.figure import Figure

    shown = [s for key in titles for s in report.sections if s.key == key and s.rows]
    if not shown:
        return None
    heights = [len(section.rows) for section in shown]
    size = 8, 0.9 + 0.3 * sum(heights) + 0.45 * len(shown)
    figure = Figure(figsize=size, dpi=160, layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False, height_ratios=heights)[:, 0]
    for axes, section in zip(panels, shown, strict=True):
        rows = sorted(section.rows, key=lambda row: -row.median)
        longest = max(max(row.samples) for row in rows) or 1
        for place, row in enumerate(rows):
            ours, low, high = row.name.startswith("gpusample"), min(row.samples), max(row.samples)
            if ours:
                color = _OURS
            elif row.name == LIMIT:
                color = _LIMIT
            else:
                color = _OTHERS
            axes.barh(place, row.median, height=0.68, color=color)
            axes.plot([low, high], [place, place], color=_INK, linewidth=0.8)
            label = f"{number(row.median)} {row.unit}"
            if ours and (ratio := section.ratio(section.baseline, row.name)):
                label += f"  ({_advantage(ratio, row.unit)})"
            weight = "bold" if ours else "normal"
            axes.text(high + longest / 70, place, label, va="center", size=9, weight=weight)
        names = [row.name.replace(", filter_per_worker=False", "") for row in rows]
        axes.set_yticks(range(len(rows)), names, size=9)
        axes.set(xticks=[], xlim=(0, longest * 1.25), ylim=(len(rows) - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.set_title(titles[section.key], loc="left", size=10, weight="bold", color=_INK)
    figure.suptitle(title, size=11, color=_INK)
    caption = f"Shorter is better. Medians, with their range.\n{summary(report.context)}"
    figure.supxlabel(caption, size=7.5, color="#57606a")
    return figure.savefig(report.folder / f"{report.suite}.png", facecolor="white")


def _advantage(ratio: float, unit: str) -> str:
    better, worse = ("less", "more") if unit == "MiB" else ("faster", "slower")
    return f"{ratio:.1f}x {better}" if ratio >= 1 else f"{1 / ratio:.1f}x {worse}"
