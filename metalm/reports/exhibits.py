"""What a report shows: tables, and figures that each come with the numbers they were drawn from.

The figures use no pyplot, so they need no display and leave no state.
"""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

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
    "†": r"$\dagger$",  # As text it may come from a bitmap font, which publishers refuse.
    # After the \\ that ends a row, these would be read as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
}
_WIDTH = 5.5  # Inches: the text of a one-column paper.
_PANELS_IN_A_ROW = 3
# Each series has its own marker and dashes, so that it can be told from the others in grey too. The colours are Okabe
# and Ito's, which colour-blind readers can tell apart. The lengths differ, so that long lists still get new pairings.
_COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^DvPX*"
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2), (2.5, 2.5), (3, 1, 1, 1, 1, 1))


class Number(NamedTuple):
    """A value, the format in which it is shown, and a mark after it. None and NaN are an empty cell."""

    value: float | Interval | None
    style: str = ".4f"
    mark: str = ""

    def __str__(self) -> str:
        estimate = self.value.mean if isinstance(self.value, Interval) else self.value
        return "" if estimate is None or math.isnan(estimate) else format(self.value, self.style) + self.mark


Cell = str | Number | Interval


class Table(NamedTuple):
    """`name` is its key in `Report.tables`, and the stem of its files. A `note` stands under it."""

    title: str
    columns: list[str]
    rows: Sequence[Sequence[Cell]]
    name: str = ""
    note: str = ""
    labels: int = 1  # How many of the first columns name a row. A terminal repeats them when it splits the table.
    in_terminal: bool = True
    records: pd.DataFrame | None = None  # For the DataFrame and the CSV, if a program needs another layout.

    def shown_rows(self) -> list[list[str]]:
        return [[printable(str(cell)) for cell in row] for row in self.rows]

    def is_numeric(self, column: int) -> bool:
        return any(not isinstance(row[column], str) for row in self.rows)

    def frame(self) -> pd.DataFrame:
        """The numbers unrounded. An interval becomes three columns: the estimate, its low end and its high end."""
        if self.records is not None:
            return self.records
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
        """A `tabular`, which needs the booktabs package. The title and the note are comments, to make a caption of."""
        alignment = "".join("r" if self.is_numeric(index) else "l" for index in range(len(self.columns)))
        # The cells are escaped here, because pandas leaves `<`, `>`, `|`, `[` and `*` as they are.
        rows = [[_latex_cell(cell) for cell in row] for row in self.rows]
        frame = pd.DataFrame(rows, columns=[_latex_heading(heading) for heading in self.columns])
        comments = "".join(f"% {' '.join(printable(text).split())}\n" for text in (self.title, self.note) if text)
        return comments + frame.to_latex(index=False, escape=False, column_format=alignment)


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


def _latex_heading(heading: str) -> str:
    """A long heading takes several lines, so that it does not push the table off the page."""
    lines = [_latex_cell(line) for line in textwrap.wrap(heading, 14, break_long_words=False)]
    return "".join(lines) if len(lines) < 2 else r"\shortstack[r]{" + r"\\".join(lines) + "}"


class Point(NamedTuple):
    """An estimate in a figure, and a row of that figure's CSV. Each `quantity` has its own axes in each `panel`."""

    quantity: str
    panel: str
    series: str
    at: float | str
    estimate: Interval


class Plot(NamedTuple):
    """`name` is the stem of its files, and `frame` is what it shows."""

    name: str
    caption: str
    figure: Figure
    frame: pd.DataFrame


def intervals(name: str, caption: str, points: Sequence[Point]) -> Plot:
    """A row for each `at`, with its interval. Points with a `series`, such as single seeds, are ticks under it."""
    frame = _frame(points)
    rows = {row: index for index, row in enumerate(frame["at"].unique())}
    labels = [_label(str(row), 20) for row in rows]
    row_height = 0.3 if frame["series"].any() or any("\n" in label for label in labels) else 0.22
    figure = Figure(layout="constrained")
    for axes, panel in _panels(figure, frame, 0.6 + row_height * len(rows), sharex=True, sharey=True):
        estimates, ticks = panel[panel["series"] == ""], panel[panel["series"] != ""]
        axes.axvline(0, color="0.4", linewidth=0.8)
        axes.hlines(estimates["at"].map(rows), estimates["low"], estimates["high"], color=_COLOURS[1], linewidth=1.8)
        axes.plot(estimates["mean"], estimates["at"].map(rows), "o", color=_COLOURS[1], markersize=5)
        axes.plot(ticks["mean"], [rows[row] + 0.3 for row in ticks["at"]], "|", color="0.3", markersize=5)
        axes.set_yticks(range(len(rows)), labels)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    figure.supxlabel(_label(frame["quantity"][0], 70), fontsize=9)
    return Plot(name, caption, figure, frame.rename(columns={"at": "row"}))


def lines(
    name: str, caption: str, points: Sequence[Point], x_label: str, order: Sequence[str] = (), log: bool = False
) -> Plot:
    """A line through each series, with bars for its intervals. Series keep the styles of their places in `order`."""
    frame = _frame(points)
    styles = list(dict.fromkeys([*order, *frame["series"]]))
    is_numeric = pd.api.types.is_numeric_dtype(frame["at"])
    figure = Figure(layout="constrained")
    handles = {}
    for axes, panel in _panels(figure, frame, 2.1):
        places = {at: index for index, at in enumerate(panel["at"].unique())}
        series = panel.groupby("series", sort=False)
        for index, (label, line) in enumerate(series):
            # Side by side within a category, so that the bars do not hide each other.
            x = line["at"] if is_numeric else line["at"].map(places) + 0.3 * ((index + 0.5) / len(series) - 0.5)
            style = _style(styles.index(str(label)))
            (handles[str(label)],) = axes.plot(x, line["mean"], **style)
            axes.vlines(x, line["low"], line["high"], color=style["color"], linewidth=0.8, alpha=0.7)
        if " minus " in panel["quantity"].iloc[0]:
            axes.axhline(0, color="0.4", linewidth=0.8, zorder=1)
        if not is_numeric:
            axes.set_xticks(range(len(places)), [_label(str(at), 24) for at in places])
        elif log:
            axes.set_xscale("log")
            axes.set_xticks(list(places), [f"{at:g}" for at in places])
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            axes.xaxis.set(major_locator=MaxNLocator(4), major_formatter=EngFormatter(sep=""))
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(_label(panel["quantity"].iloc[0], 26), fontsize=9)
    figure.supxlabel(_label(x_label, 70), fontsize=9)
    _add_legend(figure, {label: handles[label] for label in styles if label in handles})
    return Plot(name, caption, figure, frame.rename(columns={"at": x_label}))


def _frame(points: Sequence[Point]) -> pd.DataFrame:
    frame = pd.DataFrame(points)
    ends = np.array(frame.pop("estimate").tolist(), float)
    return frame.assign(mean=ends[:, 0], low=ends[:, 1], high=ends[:, 2])


def _panels(figure: Figure, frame: pd.DataFrame, height: float, **shared: bool) -> Iterator[tuple[Axes, pd.DataFrame]]:
    """Lay out a grid with a row, or several, for each quantity. `height` is that of a row, in inches."""
    quantities, titles = list(frame["quantity"].unique()), list(frame["panel"].unique())
    rows_each = math.ceil(len(titles) / _PANELS_IN_A_ROW)
    columns = math.ceil(len(titles) / rows_each)
    figure.set_size_inches(_WIDTH, 0.3 + height * rows_each * len(quantities))
    grid = figure.subplots(rows_each * len(quantities), columns, squeeze=False, **shared)  # type: ignore[call-overload]
    for axes in grid.flat:
        axes.set_axis_off()
    for (quantity, title), panel in frame.groupby(["quantity", "panel"], sort=False):
        axes = grid.flat[quantities.index(quantity) * rows_each * columns + titles.index(title)]
        axes.set_axis_on()
        axes.set_title(_label(str(title), 66 // columns), fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8, labelbottom=True)
        axes.grid(alpha=0.25)
        yield axes, panel


def _style(index: int) -> dict[str, Any]:
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": (0, _DASHES[index % len(_DASHES)]),
        "markerfacecolor": "white" if index % 2 else None,
        "markersize": 4.5,
        "linewidth": 1.1,
    }


def _add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Above the axes, where it cannot cover any data."""
    labels = [_label(label, 20 if " " in label else 30) for label in handles]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = min(len(labels), 88 // (longest + 9))
    # The texts are set afterwards, because matplotlib leaves out a label that starts with an underscore.
    legend = figure.legend(
        handles.values(), [" "] * len(labels), loc="outside upper center", ncols=columns, fontsize=8, handlelength=3.2
    )
    legend.set_frame_on(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(labels) / columns))


def _label(text: str, width: int) -> str:
    """Each line wrapped once at most, and with its dollar signs escaped, since matplotlib would read a formula."""
    wrapped = [textwrap.fill(line, width, max_lines=2, placeholder="…") for line in printable(text).split("\n")]
    return "\n".join(wrapped).replace("$", r"\$")
