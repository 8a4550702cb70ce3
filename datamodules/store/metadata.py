"""The metadata store: the documents of a shard that a filter keeps, and their metadata's tokens in one format.

Arrays, for D such documents and K keys:

    document             [D]: the index in the text store
    sorted_hash          [D]: the top 32 bits of the texts' hashes, in rising order, for the hold-out
    hash_order           [D]: the documents of this store in that order, to find the copies of a text
    presence             [D * K]: MISSING, GLOBAL or LOCAL
    values (D * K items) each global value's tokens
    value_texts          (D * K items) the same in UTF-8, for a corpus that asks for it
    tags (D items)       tag tokens, with tag_slots and tag_keys beside them
"""

import array
import contextlib
import dataclasses
import functools
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import RecordError
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.dates import AmbiguousDate, NoDate, date_order
from datamodules.metadata.document import available_keys, find_value, read_document
from datamodules.metadata.formats import Prefix, Tags, format_of, ordered_tags
from datamodules.metadata.transforms import Where, is_date, matches
from datamodules.read.records import Record
from datamodules.read.shards import Shard
from datamodules.store.arrays import Checksum, StoreWriter, utf8
from datamodules.store.text import BadRecords, FirstBadRecord, Tokenised
from datamodules.store.tokenising import WINDOW_CHARACTERS, TextTokenizer

_MAX_REMEMBERED = 100_000

MISSING, GLOBAL, LOCAL = range(3)
_MAX_LISTED_KEYS = 200


class TagTokens(NamedTuple):
    """One entry per tag token. Slot 2p follows text token p - 1, and slot 2p + 1 precedes text token p.

    Both stand in the same gap, but a cut there sends them to different chunks.
    """

    tokens: np.ndarray
    slots: np.ndarray
    keys: np.ndarray


NO_TAGS = TagTokens(np.empty(0, np.uint32), np.empty(0, np.uint32), np.empty(0, np.uint8))


class TagEncoder:
    """Most tags recur, so each is tokenised once."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}

    def encode(self, documents: Iterable[Tags]) -> Mapping[str, bytes]:
        """The tokens of these documents' tags, among others, as the bytes of uint32s."""
        if len(self._known) > _MAX_REMEMBERED:
            self._known = {}
        texts = set().union(*(tags.texts.tolist() for tags in documents))
        new = [text for text in texts if text not in self._known]
        encoded = self._tokenizer.encoder.encode_markup(new, self._tokenizer.encode)
        self._known.update(zip(new, (np.asarray(ids, np.uint32).tobytes() for ids in encoded), strict=True))
        return self._known


def place(tags: Tags, tokens_of: Mapping[str, bytes], ranges: np.ndarray) -> TagTokens:
    """`ranges` are the text tokens' characters, [tokens, 2]. A span widens to whole tokens and characters."""
    positions = _token_positions(tags.offsets, tags.closes, ranges)
    order = np.argsort(positions, kind="stable")
    # In the gap before text token p, a closing tag takes slot 2p and an opening one slot 2p + 1.
    opens = ~tags.closes
    slots = (2 * positions + opens)[order]
    # A closing tag that follows an opening one in its gap takes that one's slot, so that their order survives.
    slots = np.maximum.accumulate(slots)
    encoded = list(map(tokens_of.__getitem__, tags.texts[order].tolist()))
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded)) // np.dtype(np.uint32).itemsize
    tokens = np.frombuffer(b"".join(encoded), np.uint32)
    keys = tags.keys[order].astype(np.uint8)
    return TagTokens(tokens, slots.astype(np.uint32).repeat(lengths), keys.repeat(lengths))


def _token_positions(offsets: np.ndarray, closes: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    starts, ends = (np.maximum.accumulate(column) for column in ranges.T)
    # Tokens that share a character form one group, and tags go only between groups.
    gaps = np.concatenate([[0], np.flatnonzero(starts[1:] >= ends[:-1]) + 1, [len(ranges)]])
    before = np.searchsorted(ends[gaps[1:] - 1], offsets, side="right")
    after = np.searchsorted(starts[gaps[:-1]], offsets, side="left")
    return gaps[np.where(closes, after, before)]


class MetadataManifest(NamedTuple):
    counts: dict[str, int]  # Of `documents`, `filtered_out` and `bad_records`.
    first_bad: FirstBadRecord | None
    coverage: dict[str, int]  # The documents that have each key.
    checksums: Mapping[str, Sequence[int]]
    labels: list[int]  # The distinct values that these documents have in the text store's array `label`.
    keys_found: list[str]  # Some of the keys that the records could supply, for error messages.
    date_orders: dict[str, list[str]]  # By field: the orders of day and month that its dates prove.
    ambiguous_dates: dict[str, list[str]]  # By field: the place and the value of its first ambiguous date.
    first_with_spans: list[str] | None  # The place and the key of the first local metadata.


class _Rendered(NamedTuple):
    """A document whose metadata has been written as text, and is not yet tokenised."""

    tokenised: Tokenised
    values: dict[str, str]
    local_keys: set[str]
    tags: Tags | None


class TokenisedBlock:
    """Some documents of a shard. What is looked up in their records is shared by all the filters that read them."""

    def __init__(self, documents: list[Tokenised]) -> None:
        self.documents = documents
        self._groups: dict[str, list[list[Tokenised]]] = {}

    @functools.cached_property
    def keys(self) -> set[str]:
        """Some of the keys that the records could supply."""
        keys: set[str] = set()
        for each in self.documents:
            with contextlib.suppress(RecordError):  # It is reported when the record's metadata is read.
                keys |= available_keys(each.document.record.fields)
            if len(keys) >= _MAX_LISTED_KEYS:
                break
        return keys

    def grouped_by(self, fields: list[str], config: MetadataConfig) -> list[list[Tokenised]]:
        """Groups of documents that have the same values in the fields, in the order of their first documents."""
        question = repr([fields, config])
        if question not in self._groups:
            groups: defaultdict[str | int, list[Tokenised]] = defaultdict(list)
            for each in self.documents:
                try:
                    values = [find_value(each.document.record.fields, field, config) for field in fields]
                    groups[repr(values)].append(each)
                except RecordError:
                    groups[each.position].append(each)
            self._groups[question] = list(groups.values())
        return self._groups[question]


class MetadataWriter:
    """`date_orders` says how to read the dates of a field, where the rest of the source has settled that."""

    def __init__(
        self,
        writer: StoreWriter,
        tokenizer: TextTokenizer,
        shard: Shard,
        bad: BadRecords,
        config: MetadataConfig,
        where: Where,
        date_orders: Mapping[str, Any],
        keeps_texts: bool = False,
    ) -> None:
        self._keeps_texts = keeps_texts
        self._writer = writer
        self._tokenizer = tokenizer
        self._shard = shard
        self._bad = bad
        self._config = config
        self._where = where
        self._date_configs = {key: dataclasses.replace(config, date_order=order) for key, order in date_orders.items()}
        self._date_keys = {key for key in config.keys if is_date(key, config)}
        self._tag_encoder = TagEncoder(tokenizer)
        self._spaces = {entry.key: entry.spaces for entry in Prefix(config).entries}

        self._counts: Counter[str] = Counter()
        self._coverage: Counter[str] = Counter()
        self._checksums: defaultdict[str, Checksum] = defaultdict(Checksum)
        self._hashes = array.array("I")
        self._labels: dict[int, None] = {}
        self._keys_found: set[str] = set()
        self._orders_found: defaultdict[str, set[str]] = defaultdict(set)
        self._ambiguous: dict[str, list[str]] = {}
        self._first_with_spans: list[str] | None = None

    def write(self, block: TokenisedBlock) -> None:
        # The keys are for the message about a configured key or a filter that matches no record.
        may_need_message = not self._counts["documents"] or len(self._coverage) < len(self._config.keys)
        if may_need_message and (self._config.keys or self._where) and len(self._keys_found) < _MAX_LISTED_KEYS:
            self._keys_found |= block.keys
        documents = []
        for tokenised, filter_error in self._filtered(block):
            try:
                if filter_error:
                    raise filter_error
                documents.append(self._render(tokenised))
            except RecordError as error:
                self._bad.reject(tokenised.document.number, tokenised.document.record, error)
        self._counts["documents"] += len(documents)
        self._write_texts([document.tokenised for document in documents])
        self._write_values(documents)
        self._write_tags(documents)

    def finish(self) -> None:
        hashes = np.asarray(self._hashes)
        order = np.argsort(hashes, kind="stable")
        self._writer.append("sorted_hash", hashes[order], np.uint32)
        self._writer.append("hash_order", order, np.int32)
        manifest = MetadataManifest(
            counts=dict(self._counts, bad_records=self._bad.count),
            first_bad=self._bad.first,
            coverage=self._coverage,
            checksums=self._checksums,
            labels=list(self._labels),
            keys_found=sorted(self._keys_found),
            date_orders={key: sorted(orders) for key, orders in self._orders_found.items()},
            ambiguous_dates=self._ambiguous,
            first_with_spans=self._first_with_spans,
        )
        self._writer.record(manifest)

    def _filtered(self, block: TokenisedBlock) -> list[tuple[Tokenised, RecordError | None]]:
        """The documents that the filter keeps, and those that it fails on. It is tried once for each distinct value."""
        left: list[tuple[Tokenised, RecordError | None]] = []
        for group in block.grouped_by([field for field, _ in self._where], self._config):
            try:
                if self._is_kept(group[0].document.record, copies=len(group)):
                    left += [(each, None) for each in group]
            except RecordError as error:
                left += [(each, error) for each in group]
        return sorted(left, key=lambda pair: pair[0].position)

    def _is_kept(self, record: Record, copies: int) -> bool:
        for field, wanted in self._where:
            value = find_value(record.fields, field, self._config)
            self._note_date_order(field, value)
            try:
                is_kept = matches(field, value, wanted, self._date_configs.get(field, self._config))
            except AmbiguousDate as error:
                self._note_ambiguous(field, error.value, record)
                is_kept = False
            if not is_kept:
                self._counts["filtered_out"] += copies
                return False
        return True

    def _render(self, tokenised: Tokenised) -> _Rendered:
        record = tokenised.document.record
        document = read_document(record.fields, tokenised.document.texts.first, self._config)
        values = {}
        for key, value in document.values.items():
            if key in self._date_keys:
                self._note_date_order(key, value)
            try:
                values[key] = format_of(key).value(key, value, self._date_configs.get(key, self._config))
            except NoDate:
                continue
            except AmbiguousDate:
                self._note_ambiguous(key, value, record)
        if not document.spans:
            return _Rendered(tokenised, values, local_keys=set(), tags=None)
        if self._first_with_spans is None:
            self._first_with_spans = [self._shard.stored_place(record.place), next(iter(document.spans))]
        return _Rendered(tokenised, values, local_keys=set(document.spans), tags=ordered_tags(document, self._config))

    def _note_date_order(self, key: str, value: Any) -> None:
        order = date_order(value)
        if order is not None:
            self._orders_found[key].add(order)

    def _note_ambiguous(self, key: str, value: Any, record: Record) -> None:
        """The store is built again once the source's other dates have settled the order."""
        self._ambiguous.setdefault(key, [self._shard.stored_place(record.place), repr(value)])

    def _write_texts(self, documents: list[Tokenised]) -> None:
        self._writer.append("document", [each.position for each in documents], np.int64)
        self._hashes.extend(each.hash >> 32 for each in documents)
        texts = [each.document.texts for each in documents]
        self._add_to_checksum("text", [each.hash for each in documents])
        self._add_to_checksum("second", [zlib.crc32(text.second.encode()) for text in texts if text.second])
        labels = [text.label for text in texts if text.label is not None]
        self._add_to_checksum("labels", [zlib.crc32(ascii(label).encode()) for label in labels])
        for each in documents:
            if isinstance(each.document.texts.label, str):
                self._labels[int(each.label)] = None

    def _write_values(self, documents: list[_Rendered]) -> None:
        presence = []
        texts = []
        for document in documents:
            for key in self._config.keys:
                if key in document.values:
                    presence.append(GLOBAL)
                    # No row holds more of a value than this.
                    texts.append(self._spaces[key] + document.values[key][:WINDOW_CHARACTERS])
                else:
                    presence.append(LOCAL if key in document.local_keys else MISSING)
                    texts.append("")
                if presence[-1] != MISSING:
                    self._coverage[key] += 1
        values = self._tokenizer.encode(texts)
        self._writer.append("presence", presence, np.uint8)
        self._writer.append_items("values", values, self._tokenizer.encoder.dtype)
        if self._keeps_texts:
            written = [each.values.get(key, "")[:WINDOW_CHARACTERS] for each in documents for key in self._config.keys]
            self._writer.append_items("value_texts", [utf8(text) for text in written], np.uint8)
        self._add_to_checksum("presence", presence)
        self._add_to_checksum("values", np.concatenate(values) if values else [])

    def _write_tags(self, documents: list[_Rendered]) -> None:
        tokens_of = self._tag_encoder.encode(document.tags for document in documents if document.tags)
        placed = [
            place(document.tags, tokens_of, self._ranges(document.tokenised)) if document.tags else NO_TAGS
            for document in documents
        ]
        together = TagTokens(*map(np.concatenate, zip(NO_TAGS, *placed, strict=True)))
        self._writer.append_items("tags", [tags.tokens for tags in placed], self._tokenizer.encoder.dtype)
        self._writer.append("tag_slots", together.slots, np.uint32)
        self._writer.append("tag_keys", together.keys, np.uint8)
        slots_in_high_bits = together.slots.astype(np.uint64) << np.uint64(32)
        self._add_to_checksum("tags", together.tokens + slots_in_high_bits)

    def _ranges(self, tokenised: Tokenised) -> np.ndarray:
        ids, ranges = tokenised.tokens
        if len(ranges) == len(ids):
            return ranges
        text = tokenised.document.texts.first
        encoder = self._tokenizer.encoder
        from_lengths = encoder.ranges_from_lengths(text.encode(), ids) if encoder.spells_bytes else None
        return self._tokenizer.with_ranges(text).ranges if from_lengths is None else from_lengths

    def _add_to_checksum(self, name: str, values: Any) -> None:
        self._checksums[name] = self._checksums[name].add(values)
