"""Write a document's metadata as text: a prefix, and tags in their order."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from datamodules.metadata.config import MetadataConfig, has_constant_prefix
from datamodules.metadata.document import Document, Span, read_document, read_text
from datamodules.metadata.formats import format_of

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
    """Show a record with all its configured metadata. Draws and conditions act later, on tokens."""
    document = read_document(record, read_text(record, text_field), config)
    before: list[str] = []
    after: list[str] = []
    for key in config.keys:
        if key in document.values:
            entry = format_of(key).label(key, config) + format_of(key).value(key, document.values[key], config)
            (after if key in config.suffix_keys else before).append(entry)
        elif key in document.spans and config.announce:
            (after if key in config.suffix_keys else before).append(config.announce_markers.get(key, key))
    pieces, done = [], 0
    tags = ordered_tags(document, config)
    for offset, text in zip(tags.offsets, tags.texts, strict=True) if tags else ():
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
    table, texts = np.hstack([table for table, _ in parts]), np.hstack([texts for _, texts in parts])
    order = np.lexsort(table[4::-1]) if len(parts) > 1 else slice(None)
    return Tags(table[0, order], abs(table[2, order]), texts[order], table[5, order].astype(bool))


def _placed(key: str, spans: list[Span], config: MetadataConfig) -> tuple[np.ndarray, np.ndarray]:
    """One key's tags in order, and a column for each: the five numbers that it sorts by, and whether it closes."""
    openings, closings = zip(*map(format_of(key).tags, repeat(key), spans, repeat(config)), strict=True)
    starts, ends, _, _, start_ranks, end_ranks = zip(*spans, strict=True)
    start, end, index, number = np.array(starts), np.array(ends), config.keys.index(key), np.arange(len(spans))
    filled = start < end
    first: tuple[Any, ...]
    last: tuple[Any, ...]
    if None in start_ranks:
        first = start, np.where(filled, _BEGINS, _MIDDLE), -index, -end, -number, False
        last = end, np.where(filled, _ENDS, _EMPTY_ENDS), index, 0, number, filled
    else:
        first = start, _MIDDLE, -index, start_ranks, 2 * number, False
        last = end, _MIDDLE, -index, end_ranks, 2 * number + 1, filled
    table = np.hstack([np.stack(np.broadcast_arrays(*numbers)) for numbers in (first, last)])
    texts = np.array(openings + closings, dtype=object)
    order = np.lexsort(table[4::-1])
    order = order[texts.astype(bool)[order]]
    table, texts = table[:, order], texts[order]
    if len(texts) and (key in config.tag_start or key in config.tag_end):
        changes = np.diff(table[:2]).any(axis=0)
        firsts, lasts = np.append(True, changes), np.append(changes, True)
        texts[firsts] = [config.tag_start.get(key, "") + text for text in texts[firsts]]
        texts[lasts] = [text + config.tag_end.get(key, "") for text in texts[lasts]]
    return table, texts
