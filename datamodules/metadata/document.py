"""Find the text and the configured metadata in a record, whatever its layout."""

import collections
import itertools
import json
import math
import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import RecordError, suggestion
from datamodules.metadata.config import MetadataConfig

MAX_SPANS = 2_000_000
_CONTAINERS = ("meta", "metadata")
_COLUMN = "metadata_"
_TOO_LARGE = 10**18
_FIELDS = operator.itemgetter(
    "type", "char_start_idx", "char_end_idx", "value", "html_attrs", "relative_start_pos", "relative_end_pos"
)
_KEY = operator.itemgetter("key")
_VALUE = operator.itemgetter("value")
_ATTRIBUTES = operator.itemgetter("attrs", "values")


class Span(NamedTuple):
    """Local metadata. Offsets count code points; the ranks order the tags of one key that meet at one offset.

    A `MetadataFormat` is given one for each pair of tags.

    Example:
        ```python
        span = metalm.Span(start=15, end=19, value="Oban Harbour")
        assert "The ferry left Oban."[span.start : span.end] == "Oban"
        ```
    """

    start: int
    end: int
    value: str
    attributes: tuple[tuple[str, str], ...] = ()
    start_rank: int | None = None
    end_rank: int | None = None


@dataclass(frozen=True)
class Spans:
    """One key's spans in a document. They are columns, because a page has thousands."""

    offsets: np.ndarray  # [2, spans]: the starts and the ends.
    values: Sequence[str]
    attribute_names: Sequence[Sequence[str]]
    attribute_values: Sequence[Sequence[str]]
    ranks: np.ndarray | None  # As `offsets`, if every span has them.

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Spans":
        starts, ends, values, attributes, start_ranks, end_ranks = zip(*spans, strict=True)
        names = [[name for name, _ in pairs] for pairs in attributes]
        settings = [[setting for _, setting in pairs] for pairs in attributes]
        ranks = None if None in start_ranks else np.array([start_ranks, end_ranks])
        return cls(np.array([starts, ends]), values, names, settings, ranks)

    def __iter__(self) -> Iterator[Span]:
        starts, ends = self.offsets.tolist()
        attributes = map(tuple, map(zip, self.attribute_names, self.attribute_values))
        ranks = () if self.ranks is None else self.ranks.tolist()
        return map(Span, starts, ends, self.values, attributes, *ranks)


class AnnotatedText(NamedTuple):
    text: str
    values: dict[str, Any]
    spans: dict[str, Spans]


def read_text(record: Mapping[str, Any], field: str, setting: str = "") -> str:
    """The text in a field, which the user's `setting` names. Null is an empty text, and a number is its digits."""
    text = record[field] if field in record else follow(record, field)
    if text is None and field not in record:
        names = [str(name) for name in record]
        remedy = setting and f" If another field holds the text, name it in {setting}."
        raise RecordError(f"there is no field {field!r}, only {names[:20]}.{suggestion(field, names)}{remedy}")
    if isinstance(text, list | dict):
        raise RecordError(f"the field {field!r} holds a {type(text).__name__}, not text.")
    if isinstance(text, bytes):
        try:
            return text.decode()
        except UnicodeDecodeError:
            raise RecordError(f"the field {field!r} holds bytes that are not UTF-8.") from None
    return "" if _is_missing(text) else as_text(text)


def read_document(record: Mapping[str, Any], text: str, config: MetadataConfig) -> AnnotatedText:
    """Collect the configured keys. Of several global entries with one key, the last counts, as in bsmetadata."""
    document = AnnotatedText(text, {}, {})
    listed = _listed_entries(record) if config.keys else {}
    for key in config.keys:
        content = _find(record, key, config, listed)
        is_listed = key in listed and content is listed[key]
        if not is_listed and not _are_entries(content):
            if not _is_missing(content) and key != "html":  # A plain `html` column is the raw page.
                document.values[key] = content
            continue
        if len(content) > MAX_SPANS:
            raise RecordError(f"it has {len(content):,} {key} entries, and the limit is {MAX_SPANS:,}.")
        regular = _regular_spans(content, len(text))
        if regular is not None:
            document.spans[key] = regular
            continue
        spans = []
        for entry in content:
            if entry.get("type") == "local" or (entry.get("type") is None and entry.get("char_end_idx") is not None):
                spans.append(_span(key, entry, len(text)))
            elif not _is_missing(entry.get("value")):
                document.values[key] = entry["value"]
        if spans:
            document.spans[key] = Spans.of(spans)
    return document


def find_value(record: Mapping[str, Any], key: str, config: MetadataConfig) -> Any:
    """One global value, configured as a key or not."""
    content = _find(record, key, config, _listed_entries(record))
    if _are_entries(content):
        content = content[-1].get("value")
    return None if _is_missing(content) else content


def fields_behind(name: str) -> list[str]:
    """The fields of a record in which a key, or a dotted path, may be found."""
    return [name, name.partition(".")[0], _COLUMN + name, *_CONTAINERS]


def available_keys(record: Mapping[str, Any]) -> set[str]:
    """The keys that this record could supply."""
    keys = {str(name).removeprefix(_COLUMN) for name, value in record.items() if not _is_missing(value)}
    for container in _CONTAINERS:
        inner = _decoded(record.get(container))
        if isinstance(inner, Mapping):
            keys |= set(inner)
    return (keys | set(_listed_entries(record))) - set(_CONTAINERS)


def follow(record: Mapping[str, Any], path: str) -> Any:
    """The value at a dotted path, or None."""
    reached: Any = record
    for name in path.split("."):
        reached = _decoded(reached)
        if isinstance(reached, list) and name.isdigit():
            reached = reached[int(name)] if int(name) < len(reached) else None
        else:
            reached = reached.get(name) if isinstance(reached, Mapping) else None
    return reached


def as_text(value: Any) -> str:
    """Spell a value so that 143, 143.0 and "143" agree, since a field's type may change from row to row."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple):
        return ", ".join(map(as_text, value))
    if isinstance(value, bool | Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _find(record: Mapping[str, Any], key: str, config: MetadataConfig, listed: Mapping[str, list[Any]]) -> Any:
    if key in config.paths:
        path = config.paths[key]
        return record[path] if path in record else follow(record, path)
    if key in listed:
        return listed[key]
    column = record.get(_COLUMN + key)
    if column is not None:
        return _decoded(column)
    if not _is_missing(record.get(key)):
        return record[key]
    for container in _CONTAINERS:
        content = follow(record, f"{container}.{key}")
        if not _is_missing(content):
            return content
    return follow(record, key)


def _listed_entries(record: Mapping[str, Any]) -> dict[str, list[Any]]:
    entries = _decoded(record.get("metadata"))
    listed: dict[str, list[Any]] = {}
    if not isinstance(entries, list):
        return listed
    try:
        # A page has thousands, so they are checked and grouped without a loop in Python.
        collections.deque(map(_VALUE, entries), maxlen=0)  # Raises if an entry has no value.
        for key, run in itertools.groupby(entries, _KEY):
            if not isinstance(key, str):
                raise TypeError
            listed.setdefault(key, []).extend(run)
    except (KeyError, TypeError, IndexError):
        wrong = next(entry for entry in entries if not _is_entry(entry))
        raise RecordError(f"the metadata entry {wrong!r:.80} is not an object with a `key` and a `value`.") from None
    return listed


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("key"), str) and "value" in entry


def _decoded(value: Any) -> Any:
    # Tables can hold nested metadata only as JSON text.
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def _is_missing(value: Any) -> bool:
    if isinstance(value, str | list):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def _are_entries(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(isinstance(e, dict) and "value" in e for e in content)


def _regular_spans(entries: list[Any], length: int) -> Spans | None:
    """What `_span` gives, a column at a time, if all entries are sound and have every field. HTML's do."""
    try:
        kinds, starts, ends, values, attributes, start_ranks, end_ranks = zip(*map(_FIELDS, entries), strict=True)
        names, settings = zip(*map(_ATTRIBUTES, attributes), strict=True)
        whole_numbers = (*starts, *ends, *start_ranks, *end_ranks)
        is_regular = (
            set(kinds) == {"local"}
            and set(map(type, whole_numbers)) == {int}
            and set(map(type, values)) == {str}
            and list(map(len, names)) == list(map(len, settings))
        )
        if not is_regular:
            return None
        numbers = np.frombuffer(struct.pack(f"{len(whole_numbers)}q", *whole_numbers), np.int64).reshape(2, 2, -1)
    except (KeyError, TypeError, struct.error):
        return None
    offsets, ranks = numbers
    in_text = offsets.min() >= 0 and offsets.max() <= length and (offsets[0] <= offsets[1]).all()
    is_sound = in_text and numbers.min() > -_TOO_LARGE and numbers.max() < _TOO_LARGE
    return Spans(offsets, values, names, settings, ranks) if is_sound else None


def _span(key: str, entry: Mapping[str, Any], length: int) -> Span:
    get = entry.get
    start = _whole_number(key, "char_start_idx", get("char_start_idx"))
    end = _whole_number(key, "char_end_idx", get("char_end_idx"))
    if start < 0 or end < start:
        raise RecordError(f"the {key} span {start}..{end} starts before the text or after its own end.")
    if end > length:
        raise RecordError(f"the {key} span {start}..{end} ends after the text ({length} characters).")
    value = entry["value"]
    if value is None:
        raise RecordError(f"the {key} span {start}..{end} has no value.")
    attributes: tuple[tuple[str, str], ...] = ()
    html_attrs = get("html_attrs")
    if html_attrs:
        try:
            attributes = tuple(zip(html_attrs["attrs"] or (), html_attrs["values"] or (), strict=True))
        except (KeyError, TypeError, ValueError):
            raise RecordError(f"the {key} span {start}..{end} needs html_attrs.attrs and .values alike.") from None
    if get("relative_start_pos") is None:
        return Span(start, end, as_text(value), attributes)
    start_rank = _whole_number(key, "relative_start_pos", entry["relative_start_pos"])
    end_rank = _whole_number(key, "relative_end_pos", get("relative_end_pos"))
    return Span(start, end, as_text(value), attributes, start_rank, end_rank)


def _whole_number(key: str, name: str, value: Any) -> int:
    if type(value) is int and abs(value) < _TOO_LARGE:
        return value
    text = as_text(value)
    if not (text.removeprefix("-").isdecimal() and len(text) < 19):
        raise RecordError(f"a {key} span has {name}={value!r:.40}, which is not a whole number of up to 18 digits.")
    return int(text)
