"""Lists of dicts, and `datasets.Dataset` and `IterableDataset` objects."""

import hashlib
import itertools
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import orjson

from datamodules.errors import MetalmError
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

_SAMPLED_ROWS = 100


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
    for number, row in enumerate(rows, 1):
        place = f"{name}, row {number}"
        if not isinstance(row, Mapping):
            yield BadRecord(place, f"the record is of type {type(row).__name__}, not a dict", reprlib.repr(row))
        elif is_too_deep(row):
            yield BadRecord(place, TOO_DEEP, reprlib.repr(row))
        elif sum(len(value) for value in row.values() if isinstance(value, str)) > MAX_RECORD_CHARACTERS:
            raise too_large(place)
        else:
            yield Record(place, mend(row))


def rows_stamp(rows: Any) -> list[Any]:
    """A hash of the content. Data sets on disk or streamed go by their recipe, their files and their first rows."""
    if _is_dataset(rows) and getattr(rows, "cache_files", None):
        recipe = rows._fingerprint
        paths = [file["filename"] for file in rows.cache_files]
    elif _is_dataset(rows) and not hasattr(rows, "__len__"):
        from datasets.fingerprint import Hasher

        recipe = Hasher.hash(rows)
        paths = sorted(set(_streamed_files(rows)))
    else:
        return [_content_hash(rows)]
    stamps = [SourceFile(path, path).stamp() for path in paths]
    return [recipe, stamps, _content_hash(itertools.islice(rows, _SAMPLED_ROWS))]


def _is_dataset(rows: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(rows).__mro__)


def _streamed_files(value: Any) -> Iterator[str]:
    """The local files behind an IterableDataset. Its own hash covers their names but not their contents."""
    if isinstance(value, str):
        if os.path.isfile(value):
            yield value
    elif isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _streamed_files(item)
    elif _is_dataset(value):
        for attribute in ("_ex_iterable", "ex_iterable", "ex_iterables", "kwargs", "args"):
            yield from _streamed_files(getattr(value, attribute, None))


def _content_hash(rows: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for record in read_rows(rows, "the data"):
        content = record.fields if isinstance(record, Record) else record.raw
        try:
            digest.update(orjson.dumps(content, repr, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS))
        except TypeError:  # An integer beyond 64 bits, or a key that JSON cannot spell.
            digest.update(ascii(content).encode())
    return digest.hexdigest()
