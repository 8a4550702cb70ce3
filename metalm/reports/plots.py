"""The reports' figures. They use no pyplot, so they need no display and leave no state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from datamodules.errors import printable
from metalm.reports.statistics import Interval

# Inches: about one column of a paper, and still legible on a phone.
_WIDTH = 5.0
_HEIGHT = 2.9
_LONGEST_NAME = 28


def intervals(
    name: str, rows: Mapping[str, Interval], label: str, points: Mapping[str, Sequence[float]] | None = None
) -> Figure:
    """A row for each estimate, with its interval. `points` are the values behind it, such as each seed's."""
    figure, axes = _figure(name, label, "", height=1.0 + 0.45 * len(rows))
    for place, (row, interval) in enumerate(rows.items()):
        if interval.low is not None and interval.high is not None:
            axes.plot([interval.low, interval.high], [place, place], color="C0", linewidth=2)
        axes.plot(interval.mean, place, "o", color="C0")
        if points:
            axes.plot(points[row], [place + 0.25] * len(points[row]), "|", color="0.35", markersize=6)
    axes.axvline(0, color="0.4", linewidth=1)
    axes.set_yticks(range(len(rows)), [_name(row) for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return figure


def bands(
    name: str, series: Mapping[str, Sequence[tuple[Any, Interval]]], x_label: str, y_label: str, zero_line: bool = False
) -> Figure:
    """A line through each series' means, in a band of its intervals. A series keeps its colour when it is empty."""
    figure, axes = _figure(name, x_label, y_label, _HEIGHT)
    lines = {}
    for index, (label, points) in enumerate(series.items()):
        if not points:
            continue
        places = [_literal(place) if isinstance(place, str) else place for place, _ in points]
        means, lows, highs = np.array([interval for _, interval in points], float).T
        (lines[label],) = axes.plot(places, means, ".-", color=f"C{index}", linewidth=1.4)
        axes.fill_between(places, lows, highs, color=f"C{index}", alpha=0.15, linewidth=0)
        if not isinstance(places[0], str):
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if zero_line:
        axes.axhline(0, color="0.4", linewidth=1)
    legend = axes.legend(lines.values(), [" "] * len(lines), frameon=False, fontsize="small")
    # Set afterwards, because matplotlib leaves out a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set_text(_name(label))
    return figure


def _figure(name: str, x_label: str, y_label: str, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    figure.set_label(name)
    axes = figure.add_subplot(xlabel=_literal(x_label), ylabel=_literal(y_label))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def _name(text: str) -> str:
    return _literal(text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…")


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$")  # matplotlib reads what stands between dollar signs as a formula.
