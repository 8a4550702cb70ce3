"""What the readers yield, and the limits and repairs that hold for every format."""

import functools
import gc
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import MetalmError

MAX_RECORD_CHARACTERS = 128_000_000
# A value costs two characters in a file and up to a hundred bytes once parsed, so size alone does not bound memory.
MAX_RECORD_VALUES = 8_000_000
MAX_NESTING = 100

TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"
TOO_MANY_VALUES = f"the record holds more than the limit of {MAX_RECORD_VALUES:,} values"

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTAINERS = (dict, list, tuple)

Restore = Callable[[Any], Any]


class Record(NamedTuple):
    """One row of a source. `place` reads like "news.jsonl, line 412"."""

    place: str
    fields: Mapping[str, Any]


class BadRecord(NamedTuple):
    """A row that cannot be read, in a source whose other rows can. `raw` is its text."""

    place: str
    cause: str
    raw: str


class Part(NamedTuple):
    """A stretch of a large source: bytes of a text file, rows of a Parquet file, or files of a Hub data set."""

    start: int
    stop: int
    header_bytes: int = 0  # The start of a table, which each part is read with.
    lines_before: int = 0  # Between the header and the part.


class Unread:
    """Stands for the value of a column that is not in use, so that messages can still list the column."""

    def __str__(self) -> str:
        raise AssertionError("A field was looked up that its corpus did not ask the reader for.")


def too_large(place: str, remedy: str = "Split it into smaller records.") -> MetalmError:
    """An error and not a `BadRecord`, since skipping such a record could mean decompressing terabytes."""
    return MetalmError(f"{place}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. {remedy}")


def is_unicode(text: str) -> bool:
    """Whether the text is free of surrogates. Encoding it is many times faster than searching it."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def mend_surrogates(text: str) -> str:
    """Put U+FFFD for each surrogate, which tokenizers refuse. One for one, so that offsets still hold."""
    return text if is_unicode(text) else _SURROGATE.sub("\ufffd", text)


def mend(value: Any) -> Any:
    """Copy a value without surrogates, and with None for NaN, which is how pandas spells a missing cell."""
    if isinstance(value, str):
        return mend_surrogates(value)
    if isinstance(value, Mapping):
        return {mend(key): mend(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (Structs if isinstance(value, Structs) else list)(map(mend, value))
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def is_too_deep(fields: Mapping[str, Any], *, from_json: bool = False) -> bool:
    level = list(fields.values())
    for _ in range(MAX_NESTING - 1):
        # `get_referents` lists the items of many containers in one call, which matters for thousands of spans. It gives
        # nothing for JSON's scalars, but for other objects it gives their class, so those are filtered out first.
        if not from_json:
            level = [item for item in level if isinstance(item, _CONTAINERS)]
        level = gc.get_referents(*level)
        if not level:
            return False
    return any(isinstance(item, _CONTAINERS) for item in level)


def loose_name(name: str) -> str:
    """The form in which `Source URL`, ` source-url ` and `source_url` are equal."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def match_names(names: Iterable[str], expected: Sequence[str], place: str) -> list[str]:
    """Spell a table's column names as the caller will look them up.

    >>> match_names(["Text ", "Source URL", "id"], ["text", "source_url"], "news.csv")
    ['text', 'source_url', 'id']
    """
    matched = list(names)
    for wanted in expected:
        columns = [i for i, name in enumerate(matched) if name == wanted]
        if not columns:
            loose = loose_name(wanted)
            columns = [i for i, name in enumerate(matched) if name not in expected and loose_name(name) == loose]
        if len(columns) > 1:
            numbers = " and ".join(str(i + 1) for i in columns)
            raise MetalmError(f"{place}: columns {numbers} are each named {wanted!r}. Rename all but one.")
        if columns:
            matched[columns[0]] = wanted
    return matched


class ClassNumber(int):
    """A value of a `datasets.ClassLabel` column. It is an index into `names`, or -1 for no label."""

    names: tuple[str, ...]


class Float32(float):
    """The shortest decimal that gives a float32 value: 0.1, and not 0.10000000149011612."""


class Structs(list[Any]):
    """A list of Arrow's structs. Each has a None, at any depth, for every field that only other rows have."""

    __slots__ = ()


def restorer(schema: Any, decodes_json: bool = False) -> Restore:
    """A function that gives a row of this `pyarrow.Schema` its `ClassNumber`s, `Float32`s, `Structs` and JSON values.

    `decodes_json` says that datasets has read the rows, and so has decoded each Json feature that asks for it.
    """
    import pyarrow

    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features")
    return _restorer(pyarrow.struct(schema), features, decodes_json) or (lambda row: row)


def _restorer(arrow_type: Any, feature: Any, decodes_json: bool) -> Restore | None:
    """`feature` is the JSON that datasets writes for the type. None means that the values can stay as they are."""
    from pyarrow import types

    if isinstance(feature, list) and feature:  # Older releases of datasets wrote a list's feature so.
        feature = {"feature": feature[0]}
    feature = feature if isinstance(feature, dict) else {}
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return None if decodes_json and feature.get("decode", True) else _decoded
    if types.is_float32(arrow_type):
        return _shortened
    if types.is_integer(arrow_type) and feature.get("_type") == "ClassLabel" and feature.get("names"):
        return functools.partial(_named, tuple(map(str, feature["names"])))
    if types.is_struct(arrow_type):
        restorers = {field.name: _restorer(field.type, feature.get(field.name), decodes_json) for field in arrow_type}
        by_name = {name: restore for name, restore in restorers.items() if restore}
        return functools.partial(_in_dict, by_name) if by_name else None
    is_list = types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type)
    # A list of floats is an embedding or a signal. It is long, and is never written as text.
    if is_list and not types.is_floating(arrow_type.value_type):
        restore = _restorer(arrow_type.value_type, feature.get("feature"), decodes_json)
        if types.is_struct(arrow_type.value_type):
            return functools.partial(_structs, restore)
        return restore and functools.partial(_in_list, restore)
    return None


def _decoded(value: Any) -> Any:
    try:
        return mend(json.loads(value)) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value  # Arrow does not check the column, so text that is no JSON stays text.


def _structs(restore: Restore | None, value: Any) -> Any:
    return Structs(map(restore, value) if restore else value) if isinstance(value, list) else value


def _shortened(value: Any) -> Any:
    return Float32(str(np.float32(value))) if type(value) is float else value


def _named(names: tuple[str, ...], value: Any) -> Any:
    if type(value) is not int:
        return value
    number = ClassNumber(value)
    number.names = names
    return number


def _in_dict(by_name: dict[str, Restore], value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return value | {name: restore(value[name]) for name, restore in by_name.items() if name in value}


def _in_list(restore: Restore, value: Any) -> Any:
    return list(map(restore, value)) if isinstance(value, list) else value
