"""Lists of dicts, and `datasets.Dataset` and `IterableDataset` objects."""

import itertools
import pickle
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import orjson
import xxhash

from datamodules.errors import MetalmError
from datamodules.sources.features import restorer
from datamodules.sources.files import SourceFile
from datamodules.sources.records import (
    MAX_RECORD_CHARACTERS,
    TOO_DEEP,
    BadRecord,
    Record,
    is_too_deep,
    mend,
    too_large,
)

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def checked_rows(source: Any) -> Iterable[Any]:
    """The rows of a Python object, or the reason why it has none to give."""
    kind = type(source).__name__
    if isinstance(source, Mapping):
        raise MetalmError(
            f"The source is a {kind} of {reprlib.repr(list(source))}. Pass one split, or a list of dicts."
        )
    if isinstance(source, Iterator):
        raise MetalmError(f"The source is a {kind}, which can be read only once. Pass a list, or an IterableDataset.")
    if kind == "DataFrame":
        raise MetalmError('The source is a DataFrame. Pass frame.to_dict("records").')
    if not isinstance(source, Iterable) or isinstance(source, bytes | set):
        raise MetalmError(f"The source is of type {kind}. Pass a path, a Hub name, a Dataset or a list of dicts.")
    # The torch and numpy formats would turn offsets and labels into tensors.
    formatted = _is_dataset(source) and getattr(source, "format", {}).get("type") not in (None, "custom")
    return source.with_format(None) if formatted else source  # type: ignore[attr-defined]


def read_rows(rows: Iterable[Any], name: str) -> Iterator[Record | BadRecord]:
    features = getattr(rows, "features", None) if _is_dataset(rows) else None
    restore = restorer(features.arrow_schema) if features else None
    for number, row in enumerate(map(restore, rows) if restore else rows, 1):
        place = f"{name}, row {number}"
        if not isinstance(row, Mapping):
            yield BadRecord(place, f"the record is of type {type(row).__name__}, not a dict", reprlib.repr(row))
        elif is_too_deep(row):
            yield BadRecord(place, TOO_DEEP, reprlib.repr(row))
        elif sum(len(value) for value in row.values() if isinstance(value, str)) > MAX_RECORD_CHARACTERS:
            raise too_large(place)
        else:
            yield Record(place, mend(row))


class RowsStamp(NamedTuple):
    """What rows were when they were listed."""

    digest: str
    limit: int | None = None  # The digest covers only so many.
    is_of_content: bool = True


def rows_stamp(rows: Any, limit: int | None = None) -> RowsStamp:
    """A hash of the first `limit` rows. Only a `Dataset` on disk, which no code changes as it is read, is not read."""
    if _is_dataset(rows) and getattr(rows, "cache_files", None) and rows.format["type"] is None:
        files = [SourceFile(file["filename"], file["filename"]) for file in rows.cache_files]
        recipe = [rows._fingerprint, rows.features, [(file.identity, file.stamp()) for file in files]]
        return RowsStamp(xxhash.xxh3_128_hexdigest(ascii(recipe).encode()), is_of_content=False)
    digest = _new_digest(rows)
    for record in itertools.islice(read_rows(rows, "the data"), limit):
        digest.update(_serialised(record))
    return RowsStamp(digest.hexdigest(), limit)


def read_stamped(rows: Iterable[Any], name: str, stamp: RowsStamp) -> Iterator[Record | BadRecord]:
    """The rows that the stamp covers. If they are not as they were, an error comes in place of the last."""
    records = itertools.islice(read_rows(rows, name), stamp.limit)
    digest = _new_digest(rows)
    held: list[Record | BadRecord] = []
    for record in records:
        if stamp.is_of_content:
            digest.update(_serialised(record))
        yield from held
        held = [record]
    if (digest.hexdigest() if stamp.is_of_content else rows_stamp(rows).digest) != stamp.digest:
        raise MetalmError(
            f"{name}: the rows changed between one reading and the next. "
            "Seed whatever draws or shuffles them, or pass them as a list."
        )
    yield from held


def _is_dataset(rows: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(rows).__mro__)


def _new_digest(rows: Any) -> xxhash.xxh3_128:
    """The same numbers are other data under other features, such as the names of classes."""
    return xxhash.xxh3_128(ascii(getattr(rows, "features", None)).encode())


def _serialised(record: Record | BadRecord) -> bytes:
    content = record.fields if isinstance(record, Record) else record.cause
    try:
        return orjson.dumps(content, _plain, orjson.OPT_NON_STR_KEYS)
    except TypeError:  # An integer beyond 64 bits, a key that JSON cannot spell, or an object that does not pickle.
        return _ADDRESS.sub("", ascii(content)).encode()


def _plain(value: Any) -> Any:
    """An object's `repr` may leave out its content, and may hold its address."""
    return value.tolist() if hasattr(value, "tolist") else xxhash.xxh3_128_hexdigest(pickle.dumps(value))
