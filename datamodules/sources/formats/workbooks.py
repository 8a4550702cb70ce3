"""An Excel workbook's first sheet, as the CSV that it would be saved as."""

import csv
import datetime
import io
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

from datamodules.errors import log
from datamodules.sources.compression import decompressed
from datamodules.sources.decoding import TextFile
from datamodules.sources.formats.tables import read_table
from datamodules.sources.options import ReadOptions
from datamodules.sources.records import MAX_RECORD_CHARACTERS, BadRecord, Record, too_large


def read_workbook(
    name: str, stream: IO[bytes], options: ReadOptions, expected: Sequence[str]
) -> Iterator[Record | BadRecord]:
    import openpyxl

    # A workbook's texts are all held in memory, so together they get the limit of one record.
    parts = zipfile.ZipFile(stream).infolist()
    if any(part.file_size > MAX_RECORD_CHARACTERS for part in parts if "sharedStrings" in part.filename):
        raise too_large(name, "A workbook counts as one record. Save it as CSV.")
    first, *others = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
    if others:
        log.warning("%s: only the first sheet, %r, is read. Save any other as a file of its own.", name, first.title)
    first.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet short.
    with tempfile.TemporaryFile() as table:
        text = io.TextIOWrapper(table, "utf-8", newline="")
        writer = csv.writer(text)
        width = 0
        for row in first.iter_rows(values_only=True):
            width = max(width, len(row))
            padding = [""] * (width - len(row))
            writer.writerow([*map(_cell, row), *padding])
        text.flush()
        table.seek(0)
        as_csv = replace(options, delimiter=",", quoting=True)
        head, content = decompressed(table)
        file = TextFile(name, head, content, "utf-8")
        yield from read_table(file, is_tsv=False, options=as_csv, expected=expected)


def _cell(value: Any) -> Any:
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return value
