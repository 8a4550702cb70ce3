"""Write a document's metadata as text: a prefix, and tags in their order."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from datamodules.metadata.config import MetadataConfig, has_constant_prefix
from datamodules.metadata.document import Document, Spans, read_document, read_text
from datamodules.metadata.formats import format_of, tag_texts, value_texts

# At one offset: spans end, then empty spans and ranked tags stand, then spans begin.
_ENDS, _MIDDLE, _EMPTY_ENDS, _BEGINS = range(4)


class Rendered(NamedTuple):
    prefix: str
    text: str
    suffix: str


class Tags(NamedTuple):
    """A document's tags in reading order. They are columns, because a page has thousands."""

    offsets: np.ndarray
    keys: np.ndarray
    texts: np.ndarray
    closes: np.ndarray  # The tag ends a span that has text, so it belongs with the text before it.


def render(record: Mapping[str, Any], config: MetadataConfig, text_field: str = "text") -> Rendered:
    """Show a record with all its configured metadata. Draws and conditions act later, on tokens.

    Example:
        ```python
        shown = metalm.render({"text": "Dear Ann,", "title": "A letter"}, metalm.MetadataConfig(keys=["title"]))
        print(shown.prefix + shown.text + shown.suffix)
        ```
    """
    document = read_document(record, read_text(record, text_field), config)
    values = value_texts(document.values, config)
    before: list[str] = []
    after: list[str] = []
    for key in config.keys:
        entries = after if key in config.suffix_keys else before
        if key in values:
            entries.append(format_of(key).label(key, config) + values[key])
        elif key in document.spans and config.announce:
            entries.append(config.announce_markers.get(key, key))
    pieces = []
    done = 0
    tags = ordered_tags(document, config)
    if tags is not None:
        for offset, text in zip(tags.offsets, tags.texts, strict=True):
            pieces += [document.text[done:offset], text]
            done = offset
    has_prefix = before or has_constant_prefix(config)
    return Rendered(
        prefix=config.prefix_start + config.separator.join(before) + config.prefix_end if has_prefix else "",
        text="".join(pieces) + document.text[done:],
        suffix=config.suffix_start + config.separator.join(after) if after else "",
    )


def ordered_tags(document: Document, config: MetadataConfig) -> Tags | None:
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
