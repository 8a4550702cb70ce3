"""Turn a shard's records into documents, and account for every record that is not one."""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from datamodules.errors import MetalmError, RecordError
from datamodules.metadata.document import fields_behind, read_text
from datamodules.sources import BadRecord, ReadOptions, Record, Source
from datamodules.sources.options import CorpusOptions
from datamodules.sources.records import Unread
from datamodules.sources.shards import Shard
from datamodules.store.arrays import StoreWriter
from datamodules.store.tokenising import TextTokenizer

BAD_RECORDS = "bad_records.jsonl"
# A shard with a few bad records is finished all the same, so that skipping them afterwards costs nothing.
_BAD_RECORDS_BEFORE_STOPPING = 100
_BLOCK_CHARACTERS = 1_000_000
_BLOCK_DOCUMENTS = 2048
_SPAN_CHARACTERS = 40  # A parsed span takes about as much memory as this much text and its tokens.


class LabelSet(str):
    """Several labels as one, which is their sorted list in JSON."""

    @classmethod
    def of(cls, labels: Sequence[str]) -> "LabelSet":
        return cls(json.dumps(sorted(labels), ensure_ascii=False))


class MaybeFlags(LabelSet):
    """A list of 0s and 1s in its own order: a flag for each class if all the shard's lists are like it."""


class MaybeUnlabelled(str):
    """The label -1: no label if the shard's other labels are names."""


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


# Tokenises a block, and stores what else it finds. It gives the documents that are not bad records.
OwnTokens = Callable[[list[Document]], list[tuple[Document, np.ndarray]]]


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """A source, with the settings that decide which texts come out of it."""

    source: Source
    role: str = "train"
    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    text_field: str = "text"
    aligned: Source | None = None  # A source of targets, with a line for each line of `source`.
    # Whether each record is one example, with room for a second text and a label, and is kept even if it is empty.
    paired: ClassVar[bool] = False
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
        return Texts(read_text(fields, self.text_field))

    def own_tokens(
        self, writer: StoreWriter, tokenizer: TextTokenizer, shard: Shard, bad: "BadRecords"
    ) -> OwnTokens | None:
        """A function that tokenises in place of the usual one, for a corpus that stores more than its texts' tokens."""
        return None

    def records(self, shard: Shard, other_fields: Sequence[str] = ()) -> Iterator[Record | BadRecord]:
        """Only the text fields and `other_fields` may be looked up in them."""
        expected = [*self.text_fields, *other_fields]
        in_use = tuple(field for name in expected for field in fields_behind(name))
        return shard.records(dataclasses.replace(CorpusOptions.of(self.options), fields_in_use=in_use), expected)


class BadRecords:
    """Counts a shard's bad records, and keeps them in a file in the folder of the store that is being built."""

    def __init__(self, shard: Shard, folder: Path | None, stop: bool) -> None:
        self.count = 0
        self.first: dict[str, Any] | None = None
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


def bad_record_error(shard: Shard, first: Mapping[str, Any]) -> MetalmError:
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
        if not corpus.paired and (not texts.first or texts.first.isspace()):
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
    return "messages" in fields or "conversations" in fields or {"prompt", "completion"} <= fields.keys()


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
