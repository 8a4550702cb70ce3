"""CSV and TSV. Every cell stays the string that it is."""

import csv
import itertools
from collections.abc import Iterator, Sequence

from datamodules.errors import MetalmError
from datamodules.sources.compression import HEAD_BYTES
from datamodules.sources.decoding import DamagedLine, TextFile
from datamodules.sources.formats.table_layout import Dialect, Layout, find_layout
from datamodules.sources.formats.tsv_quoting import are_cells_quoted, has_quoted_cell
from datamodules.sources.options import ReadOptions
from datamodules.sources.records import MAX_RECORD_CHARACTERS, MAX_RECORD_VALUES, BadRecord, Record, too_large

# Its first line's number, its cells or the reason why it has none, and its text. It is a plain tuple for speed.
_Row = tuple[int, list[str] | str, str]
_Lines = Iterator[tuple[int, str]]

_QUOTED_AMONG_LITERAL = "a cell is quoted, but in other rows quotes are text (set data.read.quoting to true or false)"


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
    for number, line in itertools.islice(lines, layout.skip):
        if number == layout.skip and isinstance(line, DamagedLine):
            raise MetalmError(f"{file.name}, line {number}: in the header, {line.cause}.")
    if layout.dialect.quoting is None:
        rows = _tsv_rows(file, lines, layout)
    elif layout.dialect.quoting:
        rows = _quoted_rows(file.name, lines, layout.dialect)
    else:
        rows = (_literal_row(number, line, layout.dialect) for number, line in lines)
    width = len(layout.names)
    for number, cells, raw in rows:
        place = f"{file.name}, line {number}"
        if isinstance(cells, str):
            yield BadRecord(place, cells, raw)
        elif not _holds_data(cells, layout):
            continue
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            yield BadRecord(place, _wrong_width(len(cells), layout), raw)
        else:
            yield Record(place, dict(zip(layout.names, cells, strict=False)))


def _holds_data(cells: list[str], layout: Layout) -> bool:
    """False for an empty row, and for a repeat of the header, as where files were joined."""
    return any(cell.strip(" \t\x1a") for cell in cells) and (cells != layout.header or len(cells) == 1)


def _wrong_width(count: int, layout: Layout) -> str:
    names = "the header names" if layout.header else "data.read.columns names"
    cells = "cell" if count == 1 else "cells"
    cause = f"the row has {count} {cells}, but {names} {len(layout.names)}"
    return cause if layout.dialect.quoting else f"{cause} (if quotes enclose cells, set data.read.quoting=true)"


def _within_limits(file: TextFile, dialect: Dialect) -> _Lines:
    for number, line in enumerate(file.lines(), 1):
        if len(line) > MAX_RECORD_VALUES and line.count(dialect.delimiter) > MAX_RECORD_VALUES:
            raise MetalmError(
                f"{file.name}, line {number}: the line has more than the limit of {MAX_RECORD_VALUES:,} delimiters. "
                "Split it into smaller records."
            )
        yield number, line


def _tsv_rows(file: TextFile, lines: _Lines, layout: Layout) -> Iterator[_Row]:
    """Rows without a quote read the same either way. Those from the first quote on show whether cells are quoted."""
    sample: list[tuple[int, str]] = []
    size = 0
    for number, line in lines:
        if not sample and '"' not in line:
            yield _literal_row(number, line, layout.dialect)
            continue
        sample.append((number, line))
        size += len(line)
        if size > HEAD_BYTES:
            break
    if not sample:
        return
    first, _ = sample[0]
    before = "\n".join(file.head.split("\n")[layout.skip : first - 1])
    text = "".join(line for _, line in sample)
    rest = itertools.chain(sample, lines)
    if are_cells_quoted(f"{file.name}, line {first}", before, text, len(layout.names)):
        yield from _quoted_rows(file.name, rest, layout.dialect)
        return
    for number, line in rest:
        _, cells, raw = _literal_row(number, line, layout.dialect)
        yield number, _QUOTED_AMONG_LITERAL if has_quoted_cell(raw) else cells, raw


def _literal_row(number: int, line: str, dialect: Dialect) -> _Row:
    raw = line.removesuffix("\n")
    if isinstance(line, DamagedLine):
        return number, line.cause, raw
    cells = raw.split(dialect.delimiter)
    if dialect.padded:
        cells[1:] = [cell.removeprefix(" ") for cell in cells[1:]]
    return number, cells, raw


def _quoted_rows(name: str, lines: _Lines, dialect: Dialect) -> Iterator[_Row]:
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
