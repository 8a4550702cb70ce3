"""The reports' figures. They use no pyplot, so they need no display and leave no state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from metalm.reports.statistics import Interval


def intervals(rows: Mapping[str, Interval], label: str) -> Figure:
    figure, axes = _figure(1.1 + 0.35 * len(rows), label, "")
    for place, interval in enumerate(rows.values()):
        if interval.low is not None and interval.high is not None:
            axes.plot([interval.low, interval.high], [place, place], color="C0", linewidth=2)
        axes.plot(interval.mean, place, "o", color="C0")
    axes.axvline(0, color="0.4", linewidth=1)
    axes.set_yticks(range(len(rows)), [_literal(name) for name in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    return figure


def by_position(bands: Sequence[str], series: Mapping[str, Sequence[Interval]], label: str) -> Figure:
    figure, axes = _figure(3.2, "position among the chunk's text tokens", label)
    for name, found in series.items():
        (line,) = axes.plot(bands, [interval.mean for interval in found], "o-", label=_literal(name))
        low, high = (np.array([interval[side] for interval in found], float) for side in (1, 2))
        axes.fill_between(bands, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.axhline(0, color="0.4", linewidth=1)
    axes.legend(frameon=False)
    return figure


def curves(arms: Mapping[str, Sequence[Sequence[Sequence[float]]]], baseline: str) -> Figure:
    """One line per arm and seed. The right panel subtracts the baseline of the same seed, since the lines lie close."""
    figure, axes = _figure(3.4, "text tokens trained on", "validation loss (nats per token)", columns=2)
    relative = _axes(figure, 2, 2, "text tokens trained on", f"loss minus that of {baseline}")
    for index, (name, seeds) in enumerate(arms.items()):
        for seed, (curve, reference) in enumerate(zip(seeds, arms[baseline], strict=True)):
            tokens, losses = np.array(curve).T
            style: dict[str, Any] = {"color": f"C{index}", "linewidth": 1.1, "marker": ".", "markersize": 3}
            axes.plot(tokens, losses, label=None if seed else _literal(name), **style)
            at, level = np.array(reference).T
            relative.plot(tokens, losses - np.interp(tokens, at, level, np.nan, np.nan), **style)
    for panel in (axes, relative):
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False)
    return figure


def _figure(height: float, x: str, y: str, columns: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8.5, height), layout="constrained")
    return figure, _axes(figure, columns, 1, x, y)


def _axes(figure: Figure, columns: int, column: int, x: str, y: str) -> Any:
    axes = figure.add_subplot(1, columns, column, xlabel=_literal(x), ylabel=_literal(y))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads what stands between dollar signs as a formula.
