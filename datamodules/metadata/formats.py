"""Write a document's metadata as text: each key's format, the registry of users' own, the prefix and the tags."""

import contextlib
import inspect
import itertools
from collections.abc import Container, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

import numpy as np

from datamodules.metadata.config import MetadataConfig, has_constant_prefix
from datamodules.metadata.dates import NoDate
from datamodules.metadata.document import AnnotatedText, Span, Spans, read_document, read_text
from datamodules.metadata.transforms import ValueStep, after_steps, is_date, transform_steps, transformed

_LABELS = {
    "title": "Title",
    "website_description": "Website Description",
    "datasource": "Datasource",
    "generation_datasource": "Datasource",
    "length": "Text Length",
    "generation_length_text": "Text Length",
}

# At one offset: spans end, then empty spans and ranked tags stand, then spans begin.
_ENDS, _MIDDLE, _EMPTY_ENDS, _BEGINS = range(4)


class MetadataFormat:
    """Writes a global value as `key: value`, and a span as `[key: value]text[/key: value]`.

    Subclass it and call `register_format` to spell a key your own way.

    Example:
        ```python
        class Shouted(metalm.MetadataFormat):
            def value(self, key, value, config):
                return str(value).upper()


        metalm.register_format("mood", Shouted())
        ```
    """

    def label(self, key: str, config: MetadataConfig) -> str:
        """What stands before every value of the key. The controls keep it, and replace the value."""
        name = config.labels.get(key, _LABELS.get(key, key))
        return name + config.key_value_separator if name else ""

    def value(self, key: str, value: Any, config: MetadataConfig) -> str:
        """A global value as text."""
        return transformed(key, value, config)

    def tags(self, key: str, span: Span, config: MetadataConfig) -> tuple[str, str]:
        """What goes before and after the span. Either may be empty."""
        pair = self.label(key, config) + span.value
        return f"[{pair}]", f"[/{pair}]"


class _Url(MetadataFormat):
    def value(self, key: str, value: Any, config: MetadataConfig) -> str:
        return after_steps(value, value_steps(key, config))


class _Timestamp(MetadataFormat):
    """`Year: 2019 | Month: March`, or an ISO date when the key has a label of its own."""

    def label(self, key: str, config: MetadataConfig) -> str:
        return "Year: " if _in_words(key, config) else super().label(key, config)

    def value(self, key: str, value: Any, config: MetadataConfig) -> str:
        return after_steps(value, value_steps(key, config))


def _in_words(key: str, config: MetadataConfig) -> bool:
    return key == "timestamp" and key not in config.labels and is_date(key, config)


def value_steps(key: str, config: MetadataConfig) -> list[ValueStep]:
    """How the key's built-in format writes a global value."""
    steps = transform_steps(key, config, _in_words(key, config))
    return [*steps, ValueStep(unquote_plus)] if key == "url" else steps


class _Entity(MetadataFormat):
    def tags(self, key: str, span: Span, config: MetadataConfig) -> tuple[str, str]:
        return "", f" [[{span.value.replace('_', ' ')}]]"


class _EntityParagraph(MetadataFormat):
    def tags(self, key: str, span: Span, config: MetadataConfig) -> tuple[str, str]:
        name = f" |{span.value.replace('_', ' ')}|"
        return (name, "") if config.entity_paragraph_at == "start" else ("", name)


class _Html(MetadataFormat):
    def tags(self, key: str, span: Span, config: MetadataConfig) -> tuple[str, str]:
        for rule in config.html_drop:
            if rule.drops(span.value, span.end - span.start):
                return "", ""
        opening = span.value
        kept = config.html_attributes
        for name, value in span.attributes:
            if kept is None or name in kept:
                opening += f" {name}:{value}"
        return f"<{opening}>", f"</{span.value}>"


_DEFAULT = MetadataFormat()
_BUILT_IN: dict[str, MetadataFormat] = {
    "url": _Url(),
    "timestamp": _Timestamp(),
    "entity": _Entity(),
    "entity_paragraph": _EntityParagraph(),
    "html": _Html(),
}
_formats = dict(_BUILT_IN)


def register_format(key: str, metadata_format: MetadataFormat) -> None:
    """Spell `key` with this format from now on, in this process.

    Example:
        ```python
        metalm.register_format("title", metalm.MetadataFormat())  # Plain `title: ...`.
        ```
    """
    _formats[key] = metadata_format


def format_of(key: str) -> MetadataFormat:
    return _formats.get(key, _DEFAULT)


def value_texts(values: Mapping[str, Any], config: MetadataConfig) -> dict[str, str]:
    """A document's global values as they are written. A date such as `NA` is no value."""
    texts = {}
    for key, value in values.items():
        with contextlib.suppress(NoDate):
            texts[key] = format_of(key).value(key, value, config)
    return texts


def tag_texts(key: str, spans: Spans, config: MetadataConfig) -> list[str]:
    """What goes before each span, and then what goes after each."""
    used = format_of(key)
    if isinstance(used, _Html) and not config.html_drop:
        return _html_tags(spans, config.html_attributes)
    openings, closings = zip(*(used.tags(key, span, config) for span in spans), strict=True)
    return [*openings, *closings]


def _html_tags(spans: Spans, kept: list[str] | None) -> list[str]:
    """What `_Html.tags` gives, without a call for each span. Most have no attributes, and their names recur."""
    opening_of = {name: f"<{name}>" for name in set(spans.values)}
    closing_of = {name: f"</{name}>" for name in opening_of}
    texts = list(map(opening_of.__getitem__, spans.values))
    with_attributes = itertools.compress(itertools.count(), spans.attribute_names)
    for index in with_attributes:
        opening = spans.values[index]
        for name, value in zip(spans.attribute_names[index], spans.attribute_values[index]):  # noqa: B905
            if kept is None or name in kept:
                opening += f" {name}:{value}"
        texts[index] = f"<{opening}>"
    return texts + list(map(closing_of.__getitem__, spans.values))


def is_custom(key: str) -> bool:
    return type(format_of(key)) is not type(_BUILT_IN.get(key, _DEFAULT))


def custom_formats(config: MetadataConfig) -> dict[str, str]:
    """A hash of the code and state of each user's format in use, so that editing one makes a new store."""
    hashes = {}
    for key in config.keys:
        if is_custom(key):
            from datasets.fingerprint import Hasher

            used = format_of(key)
            try:
                source = inspect.getsource(type(used))
            except (OSError, TypeError):
                source = ""  # A notebook's class has no file, and Hasher covers its code.
            hashes[key] = Hasher.hash([source, used])
    return hashes


class Entry(NamedTuple):
    """One key's place in the prefix or the suffix: an opener, and then its label and value or its announcement."""

    key: str
    in_suffix: bool
    openers: tuple[str, str]  # As a later entry, and as the first.
    label: str
    announcement: str  # For a key that marks spans. It is empty unless those are announced.

    @property
    def spaces(self) -> str:
        """Those that end the label. They are tokenised with the value, as in running text."""
        return self.label[len(self.label.rstrip(" ")) :]


class Prefix:
    """How the prefix and the suffix are spelt. Training, prompts, the card and the exported template follow it."""

    def __init__(self, config: MetadataConfig) -> None:
        self.separator = config.separator
        self.start = config.prefix_start
        self.is_constant = has_constant_prefix(config)
        # A constant prefix has no entry to open it, so its start is a part of its end.
        self.constant = self.start if self.is_constant else ""
        self.end = config.prefix_end + ("" if config.prefix_end[-1:].isspace() else " ")
        self.entries = [
            Entry(
                key,
                in_suffix=key in config.suffix_keys,
                openers=(self.separator, config.suffix_start if key in config.suffix_keys else self.start),
                label=format_of(key).label(key, config),
                announcement=config.announce_markers.get(key, key) if config.announce else "",
            )
            for key in config.keys
        ]

    def written(
        self, texts: Mapping[str, str], announced: Container[str] = (), in_suffix: bool = False
    ) -> list[tuple[int, str, str]]:
        """For each entry that is written: its key's index, all before its value, and its value."""
        parts: list[tuple[int, str, str]] = []
        for index, entry in enumerate(self.entries):
            if entry.in_suffix == in_suffix and (entry.key in texts or entry.key in announced):
                name = entry.label if entry.key in texts else entry.announcement
                parts.append((index, entry.openers[not parts] + name, texts.get(entry.key, "")))
        return parts

    def text(self, texts: Mapping[str, str], announced: Container[str] = (), in_suffix: bool = False) -> str:
        """The entries alone, without the end of the prefix."""
        entries = "".join(head + value for _, head, value in self.written(texts, announced, in_suffix))
        return entries if in_suffix else self.constant + entries


class RenderedRecord(NamedTuple):
    prefix: str
    text: str
    suffix: str


class Tags(NamedTuple):
    """A document's tags in reading order. They are columns, because a page has thousands."""

    offsets: np.ndarray
    keys: np.ndarray
    texts: np.ndarray
    closes: np.ndarray  # The tag ends a span that has text, so it belongs with the text before it.


def render(record: Mapping[str, Any], config: MetadataConfig, text_field: str = "text") -> RenderedRecord:
    """Show a record with all its configured metadata. Draws and conditions act later, on tokens.

    Example:
        ```python
        shown = metalm.render({"text": "Dear Ann,", "title": "A letter"}, metalm.MetadataConfig(keys=["title"]))
        print(shown.prefix + shown.text + shown.suffix)
        ```
    """
    document = read_document(record, read_text(record, text_field), config)
    values = value_texts(document.values, config)
    announced = document.spans if config.announce else ()
    prefix = Prefix(config)
    pieces = []
    done = 0
    tags = ordered_tags(document, config)
    if tags is not None:
        for offset, text in zip(tags.offsets, tags.texts, strict=True):
            pieces += [document.text[done:offset], text]
            done = offset
    has_prefix = prefix.is_constant or prefix.written(values, announced)
    return RenderedRecord(
        prefix=prefix.text(values, announced) + config.prefix_end if has_prefix else "",
        text="".join(pieces) + document.text[done:],
        suffix=prefix.text(values, announced, in_suffix=True),
    )


def ordered_tags(document: AnnotatedText, config: MetadataConfig) -> Tags | None:
    """All tags in reading order, if there are any. Where spans of several keys meet, a later key is the outer one."""
    parts = [_placed(key, document.spans[key], config) for key in config.keys if key in document.spans]
    if not any(len(texts) for _, texts in parts):
        return None
    places, texts = parts[0]
    if len(parts) > 1:
        places_by_key, texts_by_key = zip(*parts, strict=True)
        places = _Places(*np.hstack(places_by_key))
        order = places.reading_order()
        places = places.take(order)
        texts = np.hstack(texts_by_key)[order]
    return Tags(places.offset, abs(places.nesting), texts, places.closes.astype(bool))


class _Places(NamedTuple):
    """Where some tags stand. They are read in the order of the first five columns."""

    offset: np.ndarray
    phase: np.ndarray
    nesting: np.ndarray  # The key's index, or its negative where a later key comes first.
    rank: np.ndarray
    serial: np.ndarray
    closes: np.ndarray

    def reading_order(self) -> np.ndarray:
        return np.lexsort([self.serial, self.rank, self.nesting, self.phase, self.offset])

    def take(self, indices: np.ndarray) -> "_Places":
        return _Places(*(column[indices] for column in self))


def _placed(key: str, spans: Spans, config: MetadataConfig) -> tuple[_Places, np.ndarray]:
    """One key's tags, in order."""
    places = _places(spans, config.keys.index(key))
    texts = np.fromiter(tag_texts(key, spans, config), object, len(places.offset))
    order = places.reading_order()
    is_written = texts.astype(bool)  # A format may give an empty tag.
    order = order[is_written[order]]
    places = places.take(order)
    texts = texts[order]
    if len(texts) and (key in config.tag_start or key in config.tag_end):
        changes = (np.diff(places.offset) != 0) | (np.diff(places.phase) != 0)
        firsts = np.append(True, changes)
        lasts = np.append(changes, True)
        texts[firsts] = [config.tag_start.get(key, "") + text for text in texts[firsts]]
        texts[lasts] = [text + config.tag_end.get(key, "") for text in texts[lasts]]
    return places, texts


def _places(spans: Spans, key_index: int) -> _Places:
    """The places of one key's opening tags, and then of its closing tags."""
    count = len(spans.values)
    offset = spans.offsets.ravel()
    has_text = offset[:count] < offset[count:]
    closes = np.concatenate([np.zeros(count, bool), has_text])
    number = np.arange(count)
    if spans.ranks is not None:
        return _Places(
            offset=offset,
            phase=np.full(2 * count, _MIDDLE, np.int8),
            nesting=np.full(2 * count, -key_index, np.int16),
            rank=spans.ranks.ravel(),
            serial=np.concatenate([2 * number, 2 * number + 1]),
            closes=closes,
        )
    return _Places(
        offset=offset,
        phase=np.concatenate([np.where(has_text, _BEGINS, _MIDDLE), np.where(has_text, _ENDS, _EMPTY_ENDS)]),
        nesting=np.repeat([-key_index, key_index], count),
        rank=np.concatenate([-offset[count:], np.zeros(count, np.int64)]),
        serial=np.concatenate([-number, number]),
        closes=closes,
    )
