"""Find a table's delimiter, quoting and header from its first lines.

The expected fields' names decide. A sniffer, such as CleverCSV, cuts a single column of prose at its commas or spaces.
"""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from datamodules.errors import MetalmError
from datamodules.sources.options import CorpusOptions, ReadOptions
from datamodules.sources.records import is_unicode, loose_name, match_names

_DELIMITERS = ",\t;|"
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_SAMPLE_ROWS = 40
_MAX_TITLE_ROWS = 10
_LONG_NAME = 64
# Up to three words with no full stop, as in `question`, `source_text` or `Answer (German):`.
_LIKE_A_NAME = re.compile(r"(?=.{1,32}$)#? ?[^\W\d](?:[\w\-/:#()\[\]]|\.\w)*(?: [\w\-/:#()\[\]]+){0,2}")


class NoHeader(MetalmError):
    """No row of a table names any of the expected fields."""


@dataclass(frozen=True)
class Dialect:
    """`padded` means that a space follows each delimiter, as in `a, "b"`."""

    delimiter: str
    quoting: bool | None  # None in a TSV file, whose rows will show it.
    padded: bool = False

    def split(self, line: str) -> list[str]:
        """The cells of one line, however odd its quotes."""
        if not self.quoting:
            return line.split(self.delimiter)
        return next(csv.reader([line.replace("\r", " ")], delimiter=self.delimiter, skipinitialspace=True), [])


@dataclass(frozen=True)
class Layout:
    """`header` is the header's cells as written, and `skip` the number of lines up to the first row of data."""

    dialect: Dialect
    names: list[str]
    header: list[str] | None
    skip: int


class _Candidate(NamedTuple):
    """A row that may be the header."""

    hits: int  # How many of the expected fields it names.
    dialect: Dialect
    row: int


def find_layout(name: str, head: str, is_tsv: bool, options: ReadOptions, expected: Sequence[str]) -> Layout:
    # Excel writes the delimiter on a line of its own when asked to.
    hint = _SEPARATOR_HINT.match(head)
    start = 1 if hint else 0
    lines = head.split("\n")[start : start + _SAMPLE_ROWS]
    if options.delimiter:
        delimiters = [options.delimiter]
    elif hint:
        delimiters = [hint[1]]
    else:
        usual = "\t" if is_tsv else ","
        delimiters = [usual, *(each for each in _DELIMITERS if each != usual)]
    dialects = []
    for delimiter in delimiters:
        usual_quoting = None if is_tsv and delimiter == "\t" else True
        dialects.append(Dialect(delimiter, usual_quoting if options.quoting is None else options.quoting))
    if options.columns:
        return _headerless(lines, start, dialects, options.columns)
    default_columns = CorpusOptions.of(options).default_columns
    if is_tsv and default_columns and not _has_header(name, lines, dialects[0], expected):
        # Test data may lack the column of answers.
        width = max(len(dialects[0].split(line)) for line in lines)
        return Layout(dialects[0], list(default_columns[:width]), None, start)

    dialect, row = _by_names(name, lines, dialects, expected) if expected else _by_shape(lines, dialects)
    _require_titles_above(name, lines, dialect, row, start)
    cells = lines[row].split(dialect.delimiter)
    # No one types quotes around every name of a header: a program that quotes cells wrote this file.
    all_quoted = all(re.fullmatch(r'".*"', cell.strip()) for cell in cells if cell)
    quoting = True if all_quoted and dialect.quoting is None else dialect.quoting
    padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]) and not cells[0].startswith(" ")
    dialect = Dialect(dialect.delimiter, quoting, padded)
    header = [cell.strip() for cell in dialect.split(lines[row])]
    header_line = start + row + 1
    names = match_names(header, expected, f"{name}, line {header_line}")
    return Layout(dialect, _distinct(names), header, skip=header_line)


def _has_header(name: str, lines: list[str], dialect: Dialect, expected: Sequence[str]) -> bool:
    """For a table that needs none. A first row that may be either a header or an example is refused."""
    wanted = {loose_name(field) for field in expected}
    rows = [[cell.strip().strip('"') for cell in dialect.split(line)] for line in lines if line.strip()]
    hits = [len(wanted.intersection(map(loose_name, cells))) for cells in rows[: _MAX_TITLE_ROWS + 1]]
    first, *others = rows or [[]]
    # One field's name beside a cell of prose is no header, but an answer that happens to be the word "text".
    if max(hits, default=0) > 1 or (any(hits[:1]) and not any(" " in cell for cell in first)):
        return True
    # pandas numbers the columns that have no names.
    is_like_names = all(_LIKE_A_NAME.fullmatch(cell) for cell in first if cell) or first == ["0", "1"]
    recurs = any(cell and cell == below for cells in others for cell, below in zip(first, cells, strict=False))
    if is_like_names and others and not recurs:
        raise MetalmError(
            f"{name}: the first row, {first}, may be a header or an example. If it is a header, name its columns in "
            "data.input_template and data.target_template. If not, name them in data.read.columns, as [text,label]."
        )
    return False


def _require_titles_above(name: str, lines: list[str], dialect: Dialect, row: int, start: int) -> None:
    """Rows above the header are titles if they are narrower than it, or if an empty row sets them apart."""
    *above, width = (sum(1 for cell in dialect.split(line) if cell.strip()) for line in lines[: row + 1])
    if above and above[-1] and max(above) >= width:
        raise MetalmError(
            f"{name}, line {start + row + 1}: this may be the header, but the rows above it may be records. "
            "Remove those rows, or set data.read.columns if the table has no header."
        )


def _headerless(lines: list[str], start: int, dialects: list[Dialect], columns: Sequence[str]) -> Layout:
    # The last line of the sample may be cut short.
    sample = [line for line in lines[:-1] or lines if line.strip()]
    fitting = (each for each in dialects if all(len(each.split(line)) == len(columns) for line in sample))
    # Prose has commas: a TSV without tabs, or a table of one column, is not to be cut at them.
    dialect = dialects[0] if dialects[0].delimiter == "\t" or len(columns) == 1 else next(fitting, dialects[0])
    for row, line in enumerate(lines):
        if [loose_name(cell) for cell in dialect.split(line)] == [loose_name(column) for column in columns]:
            return Layout(dialect, list(columns), dialect.split(line), start + row + 1)
        if line.strip():
            break
    return Layout(dialect, list(columns), None, start)


def _by_names(name: str, lines: list[str], dialects: list[Dialect], expected: Sequence[str]) -> tuple[Dialect, int]:
    """The header is the first row that names the most of the expected fields."""
    wanted = {loose_name(field) for field in expected}
    candidates = []
    for dialect in dialects:
        widths_above: list[int] = []
        for row, line in enumerate(lines):
            cells = [loose_name(cell.strip().strip('"')) for cell in dialect.split(line) if cell.strip()]
            hits = len(wanted.intersection(cells))
            # Below rows as wide as itself, or beside prose, one matching cell is data that happens to say "text".
            is_widest = max(widths_above, default=1) < max(len(cells), 2)
            under_titles = is_widest and all(len(cell) < _LONG_NAME for cell in cells)
            if hits > 1 or (hits == 1 and (not widths_above or under_titles)):
                candidates.append(_Candidate(hits, dialect, row))
            if cells:
                widths_above.append(len(cells))
            # Tabs are rare in prose, so below a row that has them, no other delimiter is believed.
            if len(widths_above) > _MAX_TITLE_ROWS or (dialect.delimiter != "\t" and "\t" in line.strip()):
                break
    best = max(candidates, key=lambda candidate: (candidate.hits, -candidate.row), default=None)
    if best is None:
        dialect, row = _by_shape(lines, dialects)
        found = ", ".join(repr(cell[:40]) for cell in dialect.split(lines[row])[:20])
        setting = "delimiter" if is_unicode("".join(lines)) else "encoding"
        raise NoHeader(
            f"{name}: no column is named {expected[0]!r}; line {row + 1} has {found}. Name one of those as the field, "
            f"or set data.read.columns if the table has no header, or data.read.{setting}."
        )
    return best.dialect, best.row


def _by_shape(lines: list[str], dialects: list[Dialect]) -> tuple[Dialect, int]:
    """With no names to go by, the header is the first row of several cells, by the delimiter that most rows have."""
    rows = [row for row, line in enumerate(lines) if line.strip()] or [0]
    divided = {dialect: [row for row in rows if len(dialect.split(lines[row])) > 1] for dialect in dialects}
    dialect = max(dialects, key=lambda each: len(divided[each]))
    # In a table of one column, a few rows with commas do not make a header.
    if 2 * len(divided[dialect]) <= len(rows):
        return dialects[0], rows[0]
    return dialect, next((row for row in rows if sum(map(bool, dialect.split(lines[row]))) > 1), rows[0])


def _distinct(names: list[str]) -> list[str]:
    """Name the unnamed columns, such as pandas' index, and number repeats. Spreadsheets pad with empty columns."""
    named = list(names)
    while named and not named[-1]:
        named.pop()
    distinct: dict[str, None] = {}
    for number, name in enumerate(named, 1):
        if not name:
            distinct[f"column {number}"] = None
        elif name in distinct:
            distinct[f"{name} {number}"] = None
        else:
            distinct[name] = None
    if len(distinct) == len(named):
        return list(distinct)
    # A numbered name was already another column's, so all are numbered.
    return [f"{name} {number}" for number, name in enumerate(named, 1)]
