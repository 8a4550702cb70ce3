"""Store each record's second text and label beside its first text, and make one example of it that fits a row.

Arrays, for D documents:

    second (D items)     the second text's tokens
    reference (D items)  the second text in UTF-8, since tokens do not always decode to it
    place (D items)      where the record is, in UTF-8, for messages
    label                [D]: a number, or an index into the manifest's `labels`; NaN for none
    has_second           [D]
"""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datamodules.errors import MetalmError, RecordError
from datamodules.read.shards import Shard
from datamodules.store import tokenising
from datamodules.store.arrays import Store, StoreWriter, utf8
from datamodules.store.cutting import DocumentBlock, LongExamples, Tally
from datamodules.store.text import BadRecords, Corpus, Document, TextWriter, Tokenised
from datamodules.store.tokenising import Encoder, TextTokenizer

MAX_CLASSES = 50_000
LISTED_CHARACTERS = 20
_NUMBER = re.compile(r"[-+]?[\d.]+")


class LabelSet(str):
    """Several labels as one, which is their sorted list in JSON."""

    @classmethod
    def of(cls, labels: Sequence[str]) -> "LabelSet":
        return cls(json.dumps(sorted(labels), ensure_ascii=False))


class MaybeFlags(LabelSet):
    """A list of 0s and 1s in its own order: a flag for each class if all the shard's lists are like it."""


class MaybeUnlabelled(str):
    """The label -1: no label if the shard's other labels are names."""


class PairManifest(NamedTuple):
    labels: list[str]
    class_names: Sequence[Sequence[str]]  # For each `ClassLabel` column that was read.
    flags: int  # How many 0/1 flags each record has, if its labels are such flags.
    no_label: int | None  # The index of a label that means none.
    unknown_characters: list[str]  # Some that the tokenizer lacks.
    with_unknown: int  # The examples that have the unknown token.


class PairWriter(TextWriter):
    def __init__(
        self, corpus: Corpus, store: StoreWriter, tokenizer: TextTokenizer, shard: Shard, bad: BadRecords
    ) -> None:
        super().__init__(corpus, store, tokenizer, shard, bad)
        for_targets = tokenizer.encoder.for_targets
        self._tokenizer = tokenizer if for_targets is None else TextTokenizer(for_targets, allow_fast=False)
        self._labels: dict[str, int] = {}
        self._class_names: dict[tuple[str, ...], None] = {}
        self._flag_places: dict[str, str] = {}  # Where each list of 0s and 1s first is.
        self._suspects: Counter[str] = Counter()  # The characters of texts that hold the unknown token.
        self._with_unknown = 0

    def tokenise(self, block: list[Document]) -> list[Tokenised]:
        kept = super().tokenise(block)
        documents = [each.document for each in kept]
        first_tokens = [each.tokens.ids for each in kept]
        seconds = [document.texts.second or "" for document in documents]
        places = [self.shard.stored_place(document.record.place) for document in documents]
        second_tokens = self._encode(seconds, places)
        unknown = self._tokenizer.encoder.unknown_id
        for document, first, second in zip(documents, first_tokens, second_tokens, strict=True):
            if unknown in first.tolist() or unknown in second.tolist():
                self._with_unknown += 1
                self._suspects.update(document.texts.first + (document.texts.second or ""))
        labels = [self._label(document, place) for document, place in zip(documents, places, strict=True)]

        self.store.append_items("second", second_tokens, self._tokenizer.encoder.dtype)
        self.store.append_items("reference", [utf8(text) for text in seconds], np.uint8)
        self.store.append_items("place", [utf8(place) for place in places], np.uint8)
        self.store.append("label", labels, np.float64)
        self.store.append("has_second", [document.texts.second is not None for document in documents], np.uint8)
        return [each._replace(label=label) for each, label in zip(kept, labels, strict=True)]

    def finish(self, counts: Counter[str]) -> None:
        super().finish(counts)
        encoder = self._tokenizer.encoder
        suspects = [character for character, _ in self._suspects.most_common()]
        encoded = zip(suspects, encoder.encode(suspects), strict=True)
        lost = [character for character, ids in encoded if encoder.unknown_id in ids]
        # Flags, and the label -1, are told from classes by the shard's other labels.
        labels = list(self._labels)
        flags = self._flag_count()
        if flags:
            lists = map(json.loads, labels)
            labels = [LabelSet.of([str(index) for index, flag in enumerate(each) if flag == "1"]) for each in lists]
        numbers = [label for label in labels if _NUMBER.fullmatch(label)]
        is_among_names = len(numbers) == 1 < len(labels) and isinstance(numbers[0], MaybeUnlabelled)
        no_label = labels.index(numbers[0]) if is_among_names else None
        self.store.record(
            PairManifest(labels, list(self._class_names), flags, no_label, lost[:LISTED_CHARACTERS], self._with_unknown)
        )

    def _encode(self, texts: list[str], places: list[str]) -> list[np.ndarray]:
        long = [index for index, text in enumerate(texts) if len(text) > tokenising.WINDOW_CHARACTERS]
        tokens = self._tokenizer.encode(["" if index in long else text for index, text in enumerate(texts)])
        for index in long:
            try:
                tokens[index] = self._tokenizer.with_ranges(texts[index]).ids
            except RecordError as error:
                raise MetalmError(f"{self.shard.locate(places[index])}: {error}") from error
        return tokens

    def _label(self, document: Document, place: str) -> float:
        label = document.texts.label
        if not isinstance(label, str):
            return math.nan if label is None else label
        if document.texts.class_names:
            self._class_names[document.texts.class_names] = None
        if isinstance(label, MaybeFlags):
            self._flag_places.setdefault(label, place)
        index = self._labels.setdefault(label, len(self._labels))
        if index >= MAX_CLASSES and not isinstance(label, LabelSet):
            raise MetalmError(
                f"{self.shard.locate(place)}: there are more than {MAX_CLASSES:,} different labels. "
                "Check data.label_field, or set data.regression=true."
            )
        return index

    def _flag_count(self) -> int:
        """The length of the lists of labels if they are all 0/1 flags, or else 0."""
        lists = {label: json.loads(label) for label in self._flag_places}
        lengths = {len(each) for each in lists.values()}
        are_alike = len(lengths) == 1 and self._labels.keys() - lists.keys() <= {"[]"}
        repeating = [label for label, each in lists.items() if len(set(each)) < len(each)]
        if are_alike and (repeating or len(lists) > 1):
            return lengths.pop()
        if not are_alike and not repeating:
            return 0
        doubtful = (repeating or list(lists))[0]
        raise MetalmError(
            f"{self.shard.locate(self._flag_places[doubtful])}: the other records do not show whether the labels "
            f"{','.join(lists[doubtful]):.60} are classes or flags. In every record, give either the names of the "
            "classes that apply, or a 0 or 1 for each class of data.labels."
        )


def lacks_label(store: Store, documents: np.ndarray | slice) -> np.ndarray:
    labels = store["label"][documents]
    return np.isnan(labels) | (labels == store.manifest(PairManifest).no_label)


def labels_in(stored: str, multi_label: bool) -> list[str]:
    """The labels that one entry of the manifest's `labels` stands for."""
    return json.loads(stored) if multi_label else [stored]


@dataclass(frozen=True, kw_only=True)
class FitPolicy:
    seq_len: int
    special_tokens: int  # Those that the tokenizer puts around an input.
    target_len: int | None = None  # Where the second text has a row of its own.
    target_special_tokens: int = 0
    # The closing tokens that a truncated target goes without. They would teach the model to stop in mid-sentence.
    dropped_after_truncation: int = 0
    long_examples: LongExamples
    skip_empty: bool
    skip_unlabelled: bool = False

    @property
    def affix_cap(self) -> int:
        return (self.seq_len - self.special_tokens) // 2

    def examples(self, block: DocumentBlock, encoder: Encoder, tally: Tally) -> np.ndarray:
        rows = block.rows
        offsets = block.text["second_offsets"]
        first = rows["stop"].astype(np.int64)
        second = offsets[block.in_text_store + 1] - offsets[block.in_text_store]
        budget = self.seq_len - self.special_tokens - block.affix_budget
        if self.target_len is None:
            rows["stop"], rows["second_length"] = share_budget(first, second, budget)
            rows["bare_length"] = self.special_tokens + rows["stop"] + rows["second_length"]
            is_empty = first + second == 0
        else:
            rows["stop"] = np.minimum(first, budget)
            rows["second_length"] = np.minimum(second, self.target_len - self.target_special_tokens)
            rows["bare_length"] = self.special_tokens + rows["stop"]
            dropped = self.dropped_after_truncation * (rows["second_length"] < second)
            rows["target_length"] = self.target_special_tokens + rows["second_length"] - dropped
            is_empty = (first == 0) | (second == 0)
        rows["text_tokens"] = rows["stop"] + rows["second_length"]
        rows["full_length"] = rows["bare_length"] + block.affix_budget

        is_unlabelled = lacks_label(block.text, block.in_text_store) & self.skip_unlabelled
        is_empty &= self.skip_empty & ~is_unlabelled
        is_usable = ~is_empty & ~is_unlabelled
        is_long = is_usable & (rows["text_tokens"] < first + second)
        reported = {"long_examples": is_long, "empty_examples": is_empty, "unlabelled_examples": is_unlabelled}
        for name, affected in reported.items():
            tally.report(name, block.text, block.in_text_store[affected])
        if self.long_examples == "skip":
            return rows[is_usable & ~is_long]
        return rows[is_usable]


def share_budget(first: np.ndarray, second: np.ndarray, budget: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that each text of a pair keeps. The longer gives way first, as in transformers.

    >>> [kept.tolist() for kept in share_budget(np.array([9, 9, 2]), np.array([2, 8, 3]), np.array([7, 7, 7]))]
    [[5, 4, 2], [2, 3, 3]]
    """
    shorter = np.minimum(np.minimum(first, second), budget // 2)
    longer = np.minimum(np.maximum(first, second), budget - shorter)
    return np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)
