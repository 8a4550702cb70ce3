"""An Excel workbook's sheets, each as the CSV that it would be saved as."""

import csv
import datetime
import io
import itertools
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

from datamodules.errors import MetalmError
from datamodules.sources.compression import decompressed
from datamodules.sources.decoding import TextFile
from datamodules.sources.folders import hinted_split
from datamodules.sources.formats.table_layout import NoHeader, find_layout
from datamodules.sources.formats.tables import read_table
from datamodules.sources.options import ReadOptions
from datamodules.sources.records import MAX_RECORD_CHARACTERS, BadRecord, Record, too_large

_SAMPLE_ROWS = 40
_CHOOSE = "Name the sheet to read in data.read.sheet, or save each sheet as a file of its own."


def read_workbook(
    name: str, stream: IO[bytes], options: ReadOptions, expected: Sequence[str]
) -> Iterator[Record | BadRecord]:
    import openpyxl

    # A workbook's texts are all held in memory, so together they get the limit of one record.
    parts = zipfile.ZipFile(stream).infolist()
    if any(part.file_size > MAX_RECORD_CHARACTERS for part in parts if "sharedStrings" in part.filename):
        raise too_large(name, "A workbook counts as one record. Save it as CSV.")
    sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet short.
    as_csv = replace(options, delimiter=",", quoting=True)
    for sheet in _tables(name, sheets, as_csv, expected):
        with tempfile.TemporaryFile() as table:
            text = io.TextIOWrapper(table, "utf-8", newline="")
            csv.writer(text).writerows(_rows(sheet))
            text.flush()
            table.seek(0)
            head, content = decompressed(table)
            file = TextFile(name if len(sheets) == 1 else f"{name}, sheet {sheet.title!r}", head, content, "utf-8")
            yield from read_table(file, is_tsv=False, options=as_csv, expected=expected)


def _tables(name: str, sheets: list[Any], options: ReadOptions, expected: Sequence[str]) -> list[Any]:
    """The sheets that hold records. A short one that has other columns, and fewer, is a cover or notes."""
    if options.sheet is not None:
        titles = [sheet.title for sheet in sheets]
        if options.sheet not in titles:
            raise MetalmError(f"{name}: there is no sheet {options.sheet!r}. Set data.read.sheet to one of {titles}.")
        return [sheets[titles.index(options.sheet)]]
    samples = {sheet: list(itertools.islice(filter(any, _rows(sheet)), _SAMPLE_ROWS)) for sheet in sheets}
    sheets = [sheet for sheet in sheets if samples[sheet]]
    if len(sheets) < 2:
        return sheets
    columns = {sheet: _columns(f"{name}, sheet {sheet.title!r}", sheet, options, expected) for sheet in sheets}
    text_field = next((field for field in expected if any(field in names for names in columns.values())), None)
    tables = [sheet for sheet in sheets if text_field is None or text_field in columns[sheet]]
    width = min(len(columns[sheet]) for sheet in tables)
    for sheet in sheets:
        is_cover = len(samples[sheet]) < _SAMPLE_ROWS and all(sum(map(bool, row)) < width for row in samples[sheet])
        if sheet not in tables and not is_cover:
            doubt = f"has no column {text_field!r}, but may hold records"
        elif sheet in tables and len(tables) > 1 and sheet.sheet_state != "visible":
            doubt = "is hidden, and may not be meant as data"
        elif sheet in tables and len(tables) > 1 and hinted_split(sheet.title) not in (None, "train"):
            doubt = "may be another split than the others"
        else:
            continue
        raise MetalmError(f"{name}: the sheet {sheet.title!r} {doubt}. {_CHOOSE}")
    return tables


def _columns(name: str, sheet: Any, options: ReadOptions, expected: Sequence[str]) -> list[str]:
    head = io.StringIO()
    csv.writer(head, lineterminator="\n").writerows(itertools.islice(_rows(sheet), _SAMPLE_ROWS))
    try:
        return find_layout(name, head.getvalue(), False, options, expected).names
    except NoHeader:
        return []


def _rows(sheet: Any) -> Iterator[list[str]]:
    width = 0
    for row in sheet.iter_rows(values_only=True):
        width = max(width, len(row))
        yield [*map(_cell, row), *[""] * (width - len(row))]


def _cell(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return "" if value is None else str(value)
