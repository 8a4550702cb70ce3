"""CSV and TSV. Every cell stays the string that it is."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence

from datamodules.errors import MetalmError, log
from datamodules.sources.decoding import DamagedLine, TextFile
from datamodules.sources.formats.table_layout import Dialect, Layout, find_layout
from datamodules.sources.options import ReadOptions
from datamodules.sources.records import MAX_RECORD_CHARACTERS, MAX_RECORD_VALUES, BadRecord, Record, too_large

# Its first line's number, its cells or the reason why it has none, and its text. It is a plain tuple for speed.
_Row = tuple[int, list[str] | str, str]

_SPREADSHEET_QUOTED = re.compile(r'(?:^|\t)"[^"\t]*+(?:""[^"\t]*+)++"(?:\t|$)')
_FIGURES = r"[^\w\n]*+\d[\W\d]*+"
_TOTAL = re.compile(rf"\W*+(?:(?:grand |sub)?total(?:s|e|es)?|sum|summe|gesamt|totaal|合计|合計){_FIGURES}", re.I)
_WORD_AND_FIGURES = re.compile(rf"\W*+[^\W\d]++{_FIGURES}")


def read_table(
    file: TextFile, is_tsv: bool, options: ReadOptions, expected: Sequence[str]
) -> Iterator[Record | BadRecord]:
    if not file.head.strip():
        if all(line.isspace() for line in file.lines()):
            return
        raise MetalmError(f"{file.name}: the table starts with thousands of blank lines. Remove them.")
    # The module's limit is global, and 131,072 characters unless raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS + 1))
    layout = find_layout(file.name, file.head, is_tsv, options, expected)
    lines = _within_limits(file, layout.dialect)
    above = [line for _, line in itertools.islice(lines, layout.skip)][:-1]
    titles = [line.strip() for line in above if line.strip(f" \n{layout.dialect.delimiter}")]
    if titles:
        log.warning("%s: the header is line %d; left out %r above it.", file.name, layout.skip, titles[0][:60])
    if layout.dialect.quoting:
        rows = _quoted_rows(file.name, lines, layout.dialect)
    else:
        rows = _literal_rows(file.name, lines, layout.dialect, warn=options.quoting is None)
    width = len(layout.names)
    rows = ((number, cells, raw) for number, cells, raw in rows if isinstance(cells, str) or _holds_data(cells, layout))
    for number, cells, raw in _without_totals(file.name, rows):
        place = f"{file.name}, line {number}"
        if isinstance(cells, str):
            yield BadRecord(place, cells, raw)
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            yield BadRecord(place, _wrong_width(len(cells), layout), raw)
        else:
            yield Record(place, dict(zip(layout.names, cells, strict=False)))


def _without_totals(name: str, rows: Iterator[_Row]) -> Iterator[_Row]:
    """Drop a last row that is the word Total and figures, unless the row before is like it, as in a word list."""
    held = None
    previous = ""
    for row in rows:
        if held is not None:
            yield held
        _, cells, raw = row
        is_total = previous and _TOTAL.fullmatch(raw) and not _WORD_AND_FIGURES.fullmatch(previous)
        held = row if is_total and len(cells) > 1 else None
        previous = raw
        if held is None:
            yield row
    if held is not None:
        _, _, raw = held
        log.warning("%s: left out the last row, %r, as a row of totals.", name, raw[:60])


def _holds_data(cells: list[str], layout: Layout) -> bool:
    """False for an empty row, and for a repeat of the header, as where files were joined."""
    return any(cell.strip(" \t\x1a") for cell in cells) and (cells != layout.header or len(cells) == 1)


def _wrong_width(count: int, layout: Layout) -> str:
    names = "the header names" if layout.header else "data.read.columns names"
    cells = "cell" if count == 1 else "cells"
    cause = f"the row has {count} {cells}, but {names} {len(layout.names)}"
    return cause if layout.dialect.quoting else f"{cause} (quotes are read as text, unless data.read.quoting=true)"


def _within_limits(file: TextFile, dialect: Dialect) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file.lines(), 1):
        if len(line) > MAX_RECORD_VALUES and line.count(dialect.delimiter) > MAX_RECORD_VALUES:
            raise MetalmError(
                f"{file.name}, line {number}: the line has more than the limit of {MAX_RECORD_VALUES:,} delimiters. "
                "Split it into smaller records."
            )
        yield number, line


def _literal_rows(name: str, lines: Iterator[tuple[int, str]], dialect: Dialect, warn: bool) -> Iterator[_Row]:
    for number, line in lines:
        raw = line.removesuffix("\n")
        if warn and '""' in raw and _SPREADSHEET_QUOTED.search(raw):
            warn = False
            log.warning(
                "%s, line %d: a cell looks quoted by a spreadsheet, but quotes in TSV are read as text. "
                "Set data.read.quoting=true to undo the quoting, or false to keep it.",
                name,
                number,
            )
        cells = raw.split(dialect.delimiter)
        if dialect.padded:
            cells[1:] = [cell.removeprefix(" ") for cell in cells[1:]]
        if isinstance(line, DamagedLine):
            yield number, line.cause, raw
        else:
            yield number, cells, raw


def _quoted_rows(name: str, lines: Iterator[tuple[int, str]], dialect: Dialect) -> Iterator[_Row]:
    held: list[str] = []
    first = size = 0

    def feed() -> Iterator[str]:
        nonlocal first, size
        for number, line in lines:
            if not held:
                first = number
                size = 0
            held.append(line)
            size += len(line)
            if size > MAX_RECORD_CHARACTERS or len(held) > MAX_RECORD_VALUES:
                raise too_large(f"{name}, line {first}", "Look for a quote that is never closed.")
            yield line

    reader = csv.reader(feed(), delimiter=dialect.delimiter, skipinitialspace=dialect.padded, strict=True)
    while True:
        cells: list[str] | str
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Such a quote has swallowed rows, and skipping them as one bad record would hide how many.
            if len(held) > 1:
                raise MetalmError(
                    f"{name}, line {first}: a quote opens in this row and is not properly closed by line "
                    f"{first + len(held) - 1}. Mend it, or set data.read.quoting=false if quotes are text."
                ) from None
            cells = "a quote is out of place (if quotes are text, set data.read.quoting=false)"
            if "new-line" in str(error):
                cells = "a cell without quotes holds a carriage return"
        damage = next((line.cause for line in held if isinstance(line, DamagedLine)), None)
        yield first, damage or cells, "".join(held).removesuffix("\n")
        held.clear()
