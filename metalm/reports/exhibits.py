"""What a report shows: tables and figures."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from datamodules.errors import printable
from metalm.reports.statistics import Interval

# A spreadsheet would run a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the \\ that ends a row, these would be read as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
}


class Number(NamedTuple):
    """A value, and the format in which it is shown. None is an empty cell."""

    value: float | Interval | None
    style: str = ".4f"

    def __str__(self) -> str:
        return "" if self.value is None else format(self.value, self.style)


Cell = str | Number | Interval


class Table(NamedTuple):
    """`name` is its key in `Report.tables`, and the stem of its files. A `note` stands under it."""

    title: str
    columns: list[str]
    rows: Sequence[Sequence[Cell]]
    name: str = ""
    note: str = ""

    def shown_rows(self) -> list[list[str]]:
        return [[printable(str(cell)) for cell in row] for row in self.rows]

    def is_numeric(self, column: int) -> bool:
        return any(not isinstance(row[column], str) for row in self.rows)

    def frame(self) -> pd.DataFrame:
        """The numbers unrounded. An interval becomes three columns: the estimate, its low end and its high end."""
        columns: list[pd.Series] = []
        for index, heading in enumerate(self.columns):
            values: list[Any] = [row[index] for row in self.rows]
            values = [value.value if isinstance(value, Number) else value for value in values]
            if not any(isinstance(value, Interval) for value in values):
                columns.append(pd.Series(values, name=heading))
                continue
            stem = re.sub(r" \[[^[]*\]$", "", heading)
            for part, suffix in (("mean", ""), ("low", " low"), ("high", " high")):
                ends = [getattr(value, part, None) for value in values]
                columns.append(pd.Series(ends, name=stem + suffix, dtype=float))
        return pd.concat(columns, axis=1)

    def latex(self) -> str:
        """A `tabular`, which needs the booktabs package."""
        alignment = "".join("r" if self.is_numeric(index) else "l" for index in range(len(self.columns)))
        # The cells are escaped here, because pandas leaves `<`, `>`, `|`, `[` and `*` as they are.
        rows = [[_latex_cell(cell) for cell in row] for row in self.rows]
        frame = pd.DataFrame(rows, columns=[_latex_cell(heading) for heading in self.columns])
        title = printable(self.title).replace("\n", " ")
        return f"% {title}\n" + frame.to_latex(index=False, escape=False, column_format=alignment)


def csv_text(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run gets an apostrophe before it."""
    guarded = frame.map(_without_formula).set_axis([_without_formula(heading) for heading in frame.columns], axis=1)
    return guarded.to_csv(index=False, lineterminator="\r\n")


def joined_by_id(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One frame after another. If one's ids are numbers and another's text, all become text, as a column must."""
    table = pd.concat(frames, ignore_index=True)
    if "id" in table and table["id"].dtype == object:
        table["id"] = table["id"].map(str, na_action="ignore")
    return table


def file_stem(text: str) -> str:
    """Text as part of a file's name.

    >>> file_stem("By date:month, ../x")
    'by_date_month_x'
    """
    return re.sub(r"\W+", "_", text.lower()).strip("_")[:60] or "table"


def _without_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _latex_cell(cell: Cell) -> str:
    text = "".join(_LATEX.get(character, character) for character in printable(str(cell)))
    return text if isinstance(cell, str) else text.replace("-", "$-$")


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
