"""Parquet and Arrow, a few rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from datamodules.errors import MetalmError
from datamodules.read.options import CorpusOptions, ReadOptions
from datamodules.read.records import (
    MAX_RECORD_CHARACTERS,
    MAX_RECORD_VALUES,
    TOO_DEEP,
    TOO_MANY_VALUES,
    BadRecord,
    Part,
    Record,
    Unread,
    is_too_deep,
    match_names,
    restorer,
    too_large,
)

_MAX_BATCH_ROWS = 256


def read_parquet(
    name: str, stream: IO[bytes], options: ReadOptions, expected: Sequence[str], part: Part | None = None
) -> Iterator[Record | BadRecord]:
    import pyarrow.parquet

    # Without a buffer size, Arrow loads a whole row group, which may be the whole file.
    file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    table = _Table(name, file.schema_arrow, options, expected)
    part = part or Part(0, file.metadata.num_rows)
    group_stop = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        batch_stop = group_stop
        group_stop += group.num_rows
        if group_stop <= part.start:
            continue
        rows = _batch_rows(group, table.in_use, f"{name}, from row {batch_stop + 1}")
        for whole in file.iter_batches(rows, row_groups=[index], columns=list(table.in_use), use_threads=False):
            batch_start = batch_stop
            batch_stop += len(whole)
            if batch_start >= part.stop:
                return
            first_row = max(batch_start, part.start)
            batch = whole[first_row - batch_start : part.stop - batch_start]
            yield from table.records(batch, first_row)


def read_arrow(
    name: str, stream: IO[bytes], options: ReadOptions, expected: Sequence[str], is_stream: bool
) -> Iterator[Record | BadRecord]:
    """`datasets` writes Arrow's streaming format. Feather is its other one, which needs a seekable file."""
    import pyarrow.ipc

    reader = pyarrow.ipc.open_stream(stream) if is_stream else pyarrow.ipc.open_file(stream)
    table = _Table(name, reader.schema, options, expected)
    rows_before = 0
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        for first in range(0, len(batch), _MAX_BATCH_ROWS):
            yield from table.records(batch.slice(first, _MAX_BATCH_ROWS), rows_before + first)
        rows_before += len(batch)


class _Table:
    """`in_use` maps the names of the columns that are read to their names as fields."""

    def __init__(self, name: str, schema: Any, options: ReadOptions, expected: Sequence[str]) -> None:
        import pyarrow

        self._name = name
        fields = match_names(schema.names, expected, name)
        wanted = CorpusOptions.of(options).fields_in_use
        columns = zip(schema.names, fields, strict=True)
        self.in_use = {column: field for column, field in columns if wanted is None or field in wanted}
        self._unread = dict.fromkeys(fields, Unread())
        self._restore = restorer(pyarrow.schema([each for each in schema if each.name in self.in_use], schema.metadata))

    def records(self, batch: Any, rows_before: int) -> Iterator[Record | BadRecord]:
        batch = batch.select([index for index, column in enumerate(batch.schema.names) if column in self.in_use])
        if batch.nbytes > MAX_RECORD_CHARACTERS:
            for row in range(len(batch)):
                if batch.slice(row, 1).nbytes > MAX_RECORD_CHARACTERS:
                    raise too_large(f"{self._name}, row {rows_before + row + 1}")
        try:
            rows = batch.to_pylist(maps_as_pydicts="lossy")
        except OverflowError:
            rows = list(map(_as_python, batch.to_struct_array()))
        for number, row in enumerate(rows, rows_before + 1):
            place = f"{self._name}, row {number}"
            fields = self._unread | {self.in_use[column]: value for column, value in self._restore(row).items()}
            yield BadRecord(place, TOO_DEEP, "") if is_too_deep(fields) else Record(place, fields)


def _as_python(scalar: Any) -> Any:
    """A date beyond Python's years 1 to 9999 becomes text, so that it spoils only a record that uses it."""
    import pyarrow

    try:
        return scalar.as_py(maps_as_pydicts="lossy")
    except OverflowError:
        if isinstance(scalar, pyarrow.StructScalar):
            return {name: _as_python(item) for name, item in scalar.items()}
        if isinstance(scalar, pyarrow.ListScalar):
            return list(map(_as_python, scalar.values))
        return scalar.cast(pyarrow.string()).as_py()


def _batch_rows(group: Any, in_use: Iterable[str], place: str) -> int:
    """Size the batch from the footer, and refuse there what is too large to decompress."""
    rows = max(group.num_rows, 1)
    prefixes = tuple(f"{name}." for name in in_use)
    leaves = map(group.column, range(group.num_columns))
    columns = [leaf for leaf in leaves if f"{leaf.path_in_schema}.".startswith(prefixes)]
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
