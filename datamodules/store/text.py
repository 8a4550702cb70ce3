"""Turn a shard's records into documents, and tokenise each alone into the text store. No metadata setting affects it.

Arrays, for D documents:

    text (D items)            the text's tokens
    text_bytes, record, hash  [D]: UTF-8 size, place among the shard's records, and a hash of the text
    ranges (D items)          each token's range of characters, only for a document that may have spans, and only if
                              the ranges cannot be worked out from the tokens' lengths

A task's `Corpus` finds the texts in a record, and may name a `TextWriter` of its own that stores more arrays.
"""

import dataclasses
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypedDict

import numpy as np
import orjson

from datamodules.errors import MetalmError, RecordError
from datamodules.metadata.document import fields_behind, read_text
from datamodules.read.options import CorpusOptions, ReadOptions, Source
from datamodules.read.records import BadRecord, Record, Unread
from datamodules.read.shards import Shard
from datamodules.store import tokenising
from datamodules.store.arrays import Store, StoreWriter
from datamodules.store.tokenising import TextTokenizer, Tokens

BAD_RECORDS = "bad_records.jsonl"
# A shard with a few bad records is finished all the same, so that skipping them afterwards costs nothing.
_BAD_RECORDS_BEFORE_STOPPING = 100
_BLOCK_CHARACTERS = 1_000_000
_BLOCK_DOCUMENTS = 2048
_SPAN_CHARACTERS = 40  # A parsed span takes about as much memory as this much text and its tokens.


# What a record's first or second text is to the model. A `conversation` is JSON whose strings are targets.
TextUse = Literal["target", "input", "conversation", "ignored"]


class Texts(NamedTuple):
    """What a record gives beside its metadata. None is a part that it does not have."""

    first: str
    second: str | None = None  # The other text of a pair, or a target.
    label: str | float | None = None
    class_names: tuple[str, ...] = ()  # Of the label's column, if it is a `datasets.ClassLabel`.


class Document(NamedTuple):
    number: int  # Its record's place in the shard, from 0.
    record: Record
    texts: Texts


class FirstBadRecord(TypedDict):
    number: int
    place: str
    cause: str


class TextManifest(NamedTuple):
    counts: dict[str, int]  # Of `records`, `empty_texts` and `bad_records`.
    first_bad: FirstBadRecord | None

    @property
    def records(self) -> int:
        return self.counts.get("records", 0)


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """A source, with the settings that decide which texts come out of it."""

    source: Source
    role: str = "train"
    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    text_field: str = "text"
    aligned: Source | None = None  # A source of targets, with a line for each line of `source`.
    keeps_empty_texts: ClassVar[bool] = False
    keeps_value_texts: ClassVar[bool] = False  # Whether metadata is stored as text too.

    @property
    def text_fields(self) -> list[str]:
        return [self.text_field]

    def settings(self) -> list[Any]:
        """A JSON value that changes when the texts of a given shard would."""
        return [dataclasses.astuple(self.options), self.text_field]

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        if self.text_field not in fields and "." not in self.text_field and _holds_conversation(fields):
            raise RecordError(
                f"there is no field {self.text_field!r}, and this is a conversation. Use metalm.ChatDataModule."
            )
        return Texts(read_text(fields, self.text_field, "data.text_field"))

    def writer_class(self) -> "type[TextWriter]":
        return TextWriter

    def records(self, shard: Shard, other_fields: Sequence[str] = ()) -> Iterator[Record | BadRecord]:
        """Only the text fields and `other_fields` may be looked up in them."""
        expected = [*self.text_fields, *other_fields]
        in_use = tuple(field for name in expected for field in fields_behind(name))
        return shard.records(dataclasses.replace(CorpusOptions.of(self.options), fields_in_use=in_use), expected)


class BadRecords:
    """Counts a shard's bad records, and keeps them in a file in the folder of the store that is being built."""

    def __init__(self, shard: Shard, folder: Path | None, stop: bool) -> None:
        self.count = 0
        self.first: FirstBadRecord | None = None
        self._shard = shard
        self._folder = folder
        self._stop = stop

    def add(self, number: int, record: BadRecord) -> None:
        if self._folder is None:
            return  # They were counted when the text was tokenised.
        place = self._shard.stored_place(record.place)
        self.count += 1
        self.first = self.first or {"number": number, "place": place, "cause": record.cause}
        if self._stop and self.count > _BAD_RECORDS_BEFORE_STOPPING:
            raise bad_record_error(self._shard, self.first)
        with (self._folder / BAD_RECORDS).open("a") as file:
            file.write(json.dumps(record._asdict() | {"place": self._shard.locate(place)}) + "\n")

    def reject(self, number: int, record: Record, error: RecordError) -> None:
        read = {name: value for name, value in record.fields.items() if not isinstance(value, Unread)}
        self.add(number, BadRecord(record.place, str(error), json.dumps(read, default=str)))


def bad_record_error(shard: Shard, first: FirstBadRecord) -> MetalmError:
    cause = first["cause"] if first["cause"].endswith((".", "?")) else first["cause"] + "."
    return MetalmError(f"{shard.locate(first['place'])}: {cause}\nFix the record, or set data.on_bad_record=skip.")


def document_blocks(
    corpus: Corpus, records: Iterator[Record | BadRecord], limit: int | None, bad: BadRecords, counts: Counter[str]
) -> Iterator[list[Document]]:
    """The documents of the first `limit` records, in blocks of bounded size. The last block may be empty."""
    block: list[Document] = []
    size = 0
    for number, record in enumerate(itertools.islice(records, limit)):
        counts["records"] += 1
        if isinstance(record, BadRecord):
            bad.add(number, record)
            continue
        try:
            texts = corpus.texts(record.fields)
        except RecordError as error:
            bad.reject(number, record, error)
            continue
        if not corpus.keeps_empty_texts and (not texts.first or texts.first.isspace()):
            counts["empty_texts"] += 1
            continue
        block.append(Document(number, record, texts))
        size += max(_size(record.fields), len(texts.first))
        if size >= _BLOCK_CHARACTERS or len(block) >= _BLOCK_DOCUMENTS:
            yield block
            block = []
            size = 0
    yield block


def _holds_conversation(fields: Mapping[str, Any]) -> bool:
    layouts = ({"messages"}, {"conversations"}, {"prompt", "completion"}, {"instruction", "output"})
    return any(layout <= fields.keys() for layout in layouts)


def _size(fields: Mapping[str, Any]) -> int:
    """A record's share of a block's memory, in characters. Every list is taken for one of spans."""
    size = 0
    for value in fields.values():
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, list):
            size += _SPAN_CHARACTERS * len(value)
        elif isinstance(value, dict):
            size += _size(value)
    return size


class Tokenised(NamedTuple):
    position: int  # In the text store.
    document: Document
    tokens: Tokens  # Its ranges are empty unless they are stored.
    hash: int
    label: float = 0.0  # As the array `label` has it, in a store with labels.


class TextWriter:
    """Writes one shard's text store."""

    def __init__(
        self, corpus: Corpus, store: StoreWriter, tokenizer: TextTokenizer, shard: Shard, bad: BadRecords
    ) -> None:
        self.corpus = corpus
        self.store = store
        self.tokenizer = tokenizer
        self.shard = shard
        self.bad = bad
        self._documents = 0
        self._emptied = 0  # Texts that gave no tokens: a tokenizer may normalise a whole text away.

    def tokenise(self, block: list[Document]) -> list[Tokenised]:
        """Tokenise and store the documents, and give those that are kept."""
        kept: list[Tokenised] = []
        sizes = []
        for document, tokens in self.encode(block):
            if not len(tokens.ids) and not self.corpus.keeps_empty_texts:
                self._emptied += 1
                continue
            raw = document.texts.first.encode()
            sizes.append(len(raw))
            kept.append(Tokenised(self._documents + len(kept), document, tokens, text_hash(raw)))
        self._documents += len(kept)

        store = self.store
        store.append_items("text", [each.tokens.ids for each in kept], self.tokenizer.encoder.dtype)
        store.append_items("ranges", [each.tokens.ranges for each in kept], np.int32)
        store.append("text_bytes", sizes, np.int64)
        store.append("record", [each.document.number for each in kept], np.int64)
        store.append("hash", [each.hash for each in kept], np.uint64)
        return kept

    def encode(self, block: list[Document]) -> list[tuple[Document, Tokens]]:
        """The tokens of each document that is not rejected as a bad record."""
        spells_bytes = self.tokenizer.encoder.spells_bytes
        needs_ranges = [not spells_bytes and _may_have_spans(document.record.fields) for document in block]
        is_long = [len(document.texts.first) > tokenising.WINDOW_CHARACTERS for document in block]
        is_batched = [not (ranges or long) for ranges, long in zip(needs_ranges, is_long, strict=True)]
        texts = [document.texts.first for document, batched in zip(block, is_batched, strict=True) if batched]
        batched_ids = iter(self.tokenizer.encode(texts))

        encoded = []
        for document, batched, keeps_ranges in zip(block, is_batched, needs_ranges, strict=True):
            if batched:
                encoded.append((document, Tokens(next(batched_ids))))
                continue
            try:
                tokens = self.tokenizer.with_ranges(document.texts.first)
            except RecordError as error:
                self.bad.reject(document.number, document.record, error)
                continue
            encoded.append((document, tokens if keeps_ranges else Tokens(tokens.ids)))
        return encoded

    def finish(self, counts: Counter[str]) -> None:
        """Write the manifest. `counts` are those of `document_blocks`."""
        counts.update(empty_texts=self._emptied, bad_records=self.bad.count)
        self.store.record(TextManifest(counts, self.bad.first))


class StoredText:
    """Gives what `TextWriter` gave for the same documents, from its store."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name

    def tokenise(self, block: list[Document]) -> list[Tokenised]:
        store = self._store
        indices = store["record"].searchsorted([document.number for document in block]).tolist()
        kept = []
        for document, index in zip(block, indices, strict=True):
            if index == store.length("record") or store["record"][index] != document.number:
                continue
            stored_hash = int(store["hash"][index])
            if stored_hash != text_hash(document.texts.first.encode()):
                raise MetalmError(
                    f"{self._name} gives other texts than when it was tokenised, though it seems unchanged.\n"
                    f"Run `metalm cache --remove --cache_dir {store.folder.parent}`, and start again."
                )
            tokens = Tokens(store.item("text", index), store.item("ranges", index).reshape(-1, 2))
            label = float(store["label"][index]) if "label" in store else 0.0
            kept.append(Tokenised(index, document, tokens, stored_hash, label))
        return kept


def text_hash(text: bytes) -> int:
    return int.from_bytes(hashlib.sha256(text).digest()[:8])


def _may_have_spans(fields: Mapping[str, Any]) -> bool:
    """Whatever key is asked for later, a span is an entry with a `char_end_idx`."""
    for value in fields.values():
        if isinstance(value, str):
            if value.startswith(("{", "[")) and "char_end_idx" in value:
                return True
        elif isinstance(value, list | Mapping) and b"char_end_idx" in _serialised(value):
            return True
    return False


def _serialised(value: Any) -> bytes:
    try:
        return orjson.dumps(value, repr, orjson.OPT_NON_STR_KEYS)
    except TypeError:  # An integer beyond 64 bits.
        return ascii(value).encode()
