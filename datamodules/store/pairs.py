"""What the text store holds for a paired corpus, beside the first text.

Arrays, for D documents:

    second (D items)     the second text's tokens
    reference (D items)  the second text in UTF-8, since tokens do not always decode to it
    place (D items)      where the record is, in UTF-8, for messages
    label                [D]: a number, or an index into the fact `labels`; NaN for none
    has_second           [D]

Beside `labels` are the facts `class_names`, for each `ClassLabel` column that was read; `flags`, how many 0/1 flags
each record has, if it has them; and `no_label`, the index of a label that means none.
"""

import json
import math
import re
from collections import Counter
from typing import Any

import numpy as np

from datamodules.errors import MetalmError, RecordError
from datamodules.sources.shards import Shard
from datamodules.store import tokenising
from datamodules.store.arrays import Store, StoreWriter
from datamodules.store.corpus import Document, LabelSet, MaybeFlags, MaybeUnlabelled
from datamodules.store.tokenising import TextTokenizer

MAX_CLASSES = 50_000
_LISTED_CHARACTERS = 20
_NUMBER = re.compile(r"[-+]?[\d.]+")


class PairWriter:
    def __init__(self, writer: StoreWriter, tokenizer: TextTokenizer, shard: Shard) -> None:
        self._writer = writer
        for_targets = tokenizer.encoder.for_targets
        self._tokenizer = tokenizer if for_targets is None else TextTokenizer(for_targets, allow_fast=False)
        self._shard = shard
        self._labels: dict[str, int] = {}
        self._class_names: dict[tuple[str, ...], None] = {}
        self._flag_places: dict[str, str] = {}  # Where each list of 0s and 1s first is.
        self._suspects: Counter[str] = Counter()  # The characters of texts that hold the unknown token.
        self._with_unknown = 0

    def write(self, documents: list[Document], first_tokens: list[np.ndarray]) -> list[float]:
        """Store the documents' second texts and labels, and give the labels as they are stored."""
        seconds = [document.texts.second or "" for document in documents]
        places = [self._shard.stored_place(document.record.place) for document in documents]
        second_tokens = self._encode(seconds, places)
        unknown = self._tokenizer.encoder.unknown_id
        for document, first, second in zip(documents, first_tokens, second_tokens, strict=True):
            if unknown in first.tolist() or unknown in second.tolist():
                self._with_unknown += 1
                self._suspects.update(document.texts.first + (document.texts.second or ""))
        labels = [self._label(document, place) for document, place in zip(documents, places, strict=True)]

        self._writer.append_items("second", second_tokens, self._tokenizer.encoder.dtype)
        self._writer.append_items("reference", [utf8(text) for text in seconds], np.uint8)
        self._writer.append_items("place", [utf8(place) for place in places], np.uint8)
        self._writer.append("label", labels, np.float64)
        self._writer.append("has_second", [document.texts.second is not None for document in documents], np.uint8)
        return labels

    def facts(self) -> dict[str, Any]:
        encoder = self._tokenizer.encoder
        suspects = [character for character, _ in self._suspects.most_common()]
        encoded = zip(suspects, encoder.encode(suspects), strict=True)
        lost = [character for character, ids in encoded if encoder.unknown_id in ids]
        return {
            **self._label_facts(),
            "unknown_characters": lost[:_LISTED_CHARACTERS],
            "with_unknown": self._with_unknown,
        }

    def _encode(self, texts: list[str], places: list[str]) -> list[np.ndarray]:
        long = [index for index, text in enumerate(texts) if len(text) > tokenising.WINDOW_CHARACTERS]
        tokens = self._tokenizer.encode(["" if index in long else text for index, text in enumerate(texts)])
        for index in long:
            try:
                tokens[index] = self._tokenizer.with_ranges(texts[index]).ids
            except RecordError as error:
                raise MetalmError(f"{self._shard.locate(places[index])}: {error}") from error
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
                f"{self._shard.locate(place)}: there are more than {MAX_CLASSES:,} different labels. "
                "Check data.label_field, or set data.regression=true."
            )
        return index

    def _label_facts(self) -> dict[str, Any]:
        """Settle the labels whose meaning depends on the shard's other labels."""
        labels = list(self._labels)
        flags = self._flag_count()
        if flags:
            lists = map(json.loads, labels)
            labels = [LabelSet.of([str(index) for index, flag in enumerate(each) if flag == "1"]) for each in lists]
        numbers = [label for label in labels if _NUMBER.fullmatch(label)]
        is_among_names = len(numbers) == 1 < len(labels) and isinstance(numbers[0], MaybeUnlabelled)
        no_label = labels.index(numbers[0]) if is_among_names else None
        return {"labels": labels, "class_names": list(self._class_names), "flags": flags, "no_label": no_label}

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
            f"{self._shard.locate(self._flag_places[doubtful])}: the other records do not show whether the labels "
            f"{','.join(lists[doubtful]):.60} are classes or flags. In every record, give either the names of the "
            "classes that apply, or a 0 or 1 for each class of data.labels."
        )


def lacks_label(store: Store, documents: np.ndarray | slice) -> np.ndarray:
    labels = store["label"][documents]
    return np.isnan(labels) | (labels == store.facts["no_label"])


def labels_in(stored: str, multi_label: bool) -> list[str]:
    """The labels that one entry of the fact `labels` stands for."""
    return json.loads(stored) if multi_label else [stored]


def stored_text(store: Store, name: str, document: int) -> str:
    """An item that was written with `utf8`, such as a document's `reference` or `place`."""
    return store.item(name, document).tobytes().decode()


def utf8(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="replace"), np.uint8)
