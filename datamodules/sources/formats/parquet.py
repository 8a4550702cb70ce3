"""Parquet and Arrow, a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

from datamodules.errors import MetalmError
from datamodules.sources.records import (
    MAX_RECORD_CHARACTERS,
    MAX_RECORD_VALUES,
    TOO_DEEP,
    TOO_MANY_VALUES,
    BadRecord,
    Part,
    Record,
    is_too_deep,
    match_names,
    too_large,
)

_MAX_BATCH_ROWS = 256


def read_parquet(
    name: str, stream: IO[bytes], expected: Sequence[str], part: Part | None = None
) -> Iterator[Record | BadRecord]:
    import pyarrow.parquet

    # Without a buffer size, Arrow loads a whole row group, which may be the whole file.
    file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    names = match_names(file.schema_arrow.names, expected, name)
    part = part or Part(0, file.metadata.num_rows)
    group_stop = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        batch_stop = group_stop
        group_stop += group.num_rows
        if group_stop <= part.start:
            continue
        rows = _batch_rows(group, f"{name}, from row {batch_stop + 1}")
        for whole in file.iter_batches(rows, row_groups=[index], use_threads=False):
            batch_start = batch_stop
            batch_stop += len(whole)
            if batch_start >= part.stop:
                return
            first_row = max(batch_start, part.start)
            batch = whole[first_row - batch_start : part.stop - batch_start]
            yield from _records(name, batch.rename_columns(names), first_row)


def read_arrow(name: str, stream: IO[bytes], is_stream: bool, expected: Sequence[str]) -> Iterator[Record | BadRecord]:
    """`datasets` writes Arrow's streaming format. Feather is its other one, which needs a seekable file."""
    import pyarrow.ipc

    reader = pyarrow.ipc.open_stream(stream) if is_stream else pyarrow.ipc.open_file(stream)
    names = match_names(reader.schema.names, expected, name)
    rows_before = 0
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        for first in range(0, len(batch), _MAX_BATCH_ROWS):
            rows = batch.slice(first, _MAX_BATCH_ROWS).rename_columns(names)
            yield from _records(name, rows, rows_before + first)
        rows_before += len(batch)


def _records(name: str, batch: Any, rows_before: int) -> Iterator[Record | BadRecord]:
    if batch.nbytes > MAX_RECORD_CHARACTERS:
        for row in range(len(batch)):
            if batch.slice(row, 1).nbytes > MAX_RECORD_CHARACTERS:
                raise too_large(f"{name}, row {rows_before + row + 1}")
    for number, fields in enumerate(batch.to_pylist(maps_as_pydicts="lossy"), rows_before + 1):
        place = f"{name}, row {number}"
        yield BadRecord(place, TOO_DEEP, "") if is_too_deep(fields) else Record(place, fields)


def _batch_rows(group: Any, place: str) -> int:
    """Size the batch from the footer, and refuse there what is too large to decompress."""
    rows = max(group.num_rows, 1)
    columns = [group.column(index) for index in range(group.num_columns)]
    size = sum(column.total_uncompressed_size for column in columns)
    values = sum(column.num_values for column in columns)
    if size > rows * MAX_RECORD_CHARACTERS:
        raise too_large(place)
    if values > rows * MAX_RECORD_VALUES:
        raise MetalmError(f"{place}: {TOO_MANY_VALUES}. Split it into smaller records.")
    # A dictionary stores a repeated value once, so each row may be as large as the whole group seems.
    by_size = 4 * MAX_RECORD_CHARACTERS // max(size, 1)
    by_values = rows * MAX_RECORD_VALUES // 8 // max(values, 1)
    return max(1, min(_MAX_BATCH_ROWS, by_size, by_values))
