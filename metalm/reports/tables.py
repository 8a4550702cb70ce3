"""A table of text, numbers and intervals, and its forms: DataFrame, CSV and LaTeX."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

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
