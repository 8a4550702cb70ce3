"""The table of examples: a row for each chunk of a document, or for each pair of texts, over all shards of a split."""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.store.arrays import Store

_STORED: list[tuple[Any, ...]] = [
    ("text_at", "i8"),  # Where its text tokens begin in the text store's array.
    ("value_at", "i8"),  # Where its document's values begin in the metadata store's array.
    ("tag_start", "i8"),  # Its tag tokens, in the metadata store's arrays.
    ("tag_stop", "i8"),
    ("document", "i4"),  # Its document's index in the metadata store.
    ("start", "i4"),  # Its text tokens, counted from the start of its document.
    ("stop", "i4"),
    ("second_length", "i4"),  # The tokens that it keeps of a second text.
    ("text_tokens", "i4"),  # Of both texts.
    ("bytes", "i4"),  # Its share of the document's UTF-8.
    ("bare_length", "i4"),  # Its length in a row without any metadata.
    ("full_length", "i4"),  # The length that holds it with all its metadata, in any of the matched formats.
    ("target_length", "i4"),  # Its length in a row of targets, where the task has those.
    ("ends", "i4"),  # 1 if EOS follows it.
]
_FOR_EACH_KEY = [("presence", "u1"), ("value_lengths", "i4"), ("tag_counts", "i4")]
# These are filled in when rows are taken from the table.
_TAKEN: list[tuple[Any, ...]] = [
    ("index", "i8"),  # In the split.
    ("number", "i8"),  # Its document's number, which keys every draw and does not depend on how a source is sharded.
    ("epoch", "i8"),  # How often its source had run out when it was drawn.
    ("shard", "i4"),
    ("source", "i4"),
]


@functools.cache
def stored_columns(keys: int) -> np.dtype:
    return np.dtype([*_STORED, *((name, kind, (keys,)) for name, kind in _FOR_EACH_KEY)])


@functools.cache
def columns(keys: int) -> np.dtype:
    return np.dtype([*_STORED, *((name, kind, (keys,)) for name, kind in _FOR_EACH_KEY), *_TAKEN])


class ShardStores(NamedTuple):
    text: Store
    metadata: Store
    examples: Store
    source: int = 0
    first_number: int = 0  # The number of its first document.


class Rows(NamedTuple):
    """Examples from the table, row after row. A row with no examples is a filler that counts for nothing."""

    examples: np.ndarray
    sizes: np.ndarray  # How many examples each row has.

    @property
    def indices(self) -> np.ndarray:
        return self.examples["index"].copy()

    def part(self, first: int, stop: int) -> "Rows":
        """The rows from `first` to before `stop`."""
        start = self.sizes[:first].sum()
        sizes = self.sizes[first:stop]
        return Rows(self.examples[start : start + sizes.sum()], sizes)


class ExampleTable:
    """`table[indices]` is a structured array. Only those rows are read, and the table pickles as its paths."""

    def __init__(self, shards: Sequence[ShardStores], keys: int) -> None:
        self.weights: Sequence[float] | None = None  # Of its sources, in a stage of a mixture.
        self.shards = list(shards)
        self.keys = keys
        counts = [shard.examples.facts["counts"]["examples"] for shard in shards]
        self._starts = np.cumsum([0, *counts])
        self._first_numbers = np.array([shard.first_number for shard in shards], np.int64)
        self._sources = np.array([shard.source for shard in shards], np.int32)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, indices: Any) -> np.ndarray:
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
        return self.take(indices)

    def take(self, indices: Any, epochs: np.ndarray | int = 0) -> np.ndarray:
        indices = np.asarray(indices, np.int64)
        shard_of = self._starts.searchsorted(indices, side="right") - 1
        within = indices - self._starts[shard_of]
        width = stored_columns(self.keys).itemsize
        # Rows are copied as bytes, which is several times faster than column by column.
        raw = np.empty((len(indices), columns(self.keys).itemsize), np.uint8)
        for shard, places in _groups(shard_of):
            stored = self.shards[shard].examples["table"].reshape(-1, width)
            raw[places, :width] = stored[within[places]]
        examples = raw.view(columns(self.keys))[:, 0]
        examples["index"] = indices
        examples["number"] = self._first_numbers[shard_of] + examples["document"]
        examples["epoch"] = epochs
        examples["shard"] = shard_of
        examples["source"] = self._sources[shard_of]
        return examples

    def weighted(self, weights: Sequence[float]) -> "ExampleTable":
        table = copy.copy(self)
        table.weights = weights
        return table

    def source_range(self, source: int) -> range:
        """The indices of one source's examples."""
        first, stop = self._sources.searchsorted([source, source + 1])
        return range(self._starts[first], self._starts[stop])

    def total(self, count: str, source: int | None = None) -> int:
        """One of the counts that cutting keeps, such as `text_tokens`, for one source or for all."""
        shards = (shard for shard in self.shards if source in (None, shard.source))
        return sum(shard.examples.facts["counts"].get(count, 0) for shard in shards)

    def text(self, examples: np.ndarray) -> list[np.ndarray]:
        """Each example's text tokens."""
        stops = examples["text_at"] + (examples["stop"] - examples["start"])
        places = zip(examples["shard"].tolist(), examples["text_at"].tolist(), stops.tolist(), strict=True)
        return [self.shards[shard].text["text"][start:stop] for shard, start, stop in places]

    def documents(self, examples: np.ndarray) -> Iterator[tuple[Store, int]]:
        """Each example's text store, and the index of its document there."""
        for shard, document in zip(examples["shard"].tolist(), examples["document"].tolist(), strict=True):
            stores = self.shards[shard]
            yield stores.text, int(stores.metadata["document"][document])


def _groups(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, with the places that hold it."""
    if not len(values):
        return
    order = values.argsort(kind="stable")
    in_order = values[order]
    changes = np.flatnonzero(in_order[1:] != in_order[:-1]) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(values)]):
        yield int(in_order[start]), order[start:stop]
