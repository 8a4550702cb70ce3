"""The table of examples: a row for each chunk of a document, or each pair of texts, over all shards of a split."""

import copy
import functools
import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.redaction import shareable
from datamodules.store.arrays import Store, joined
from datamodules.store.metadata import GLOBAL, MetadataManifest
from datamodules.store.tokenising import Encoder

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

_ALL = 2**32
_SURPRISING_DEVIATIONS = 4

_SAMPLED_EXAMPLES = 1000
_COMMON_VALUES = 8
_LEAST_DOCUMENTS = 10  # A value that fewer have could single one of them out.
_LONGEST_VALUE = 32  # In tokens.

Indices = np.ndarray | Sequence[int] | slice


@functools.cache
def stored_columns(keys: int) -> np.dtype:
    return np.dtype([*_STORED, *((name, dtype, (keys,)) for name, dtype in _FOR_EACH_KEY)])


@functools.cache
def columns(keys: int) -> np.dtype:
    return np.dtype([*_STORED, *((name, dtype, (keys,)) for name, dtype in _FOR_EACH_KEY), *_TAKEN])


class ExamplesManifest(NamedTuple):
    counts: dict[str, int]  # Of `documents`, `examples` and `text_tokens`, and of what the policy dropped or cut.
    places: Mapping[str, list[str]]  # For some of the counts, where the first few such records are.
    coverage: list[int]  # The documents that have each key.
    checksum: Sequence[int]
    shortest: int = 0  # The least `bare_length`.


class ShardStores(NamedTuple):
    text: Store
    metadata: Store
    examples: Store
    source: int = 0
    first_number: int = 0  # The number of its first document.

    @property
    def in_text_store(self) -> np.ndarray:
        """The indices in the text store of the documents that have examples."""
        return self.metadata["document"][self.examples["documents"]]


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
        counts = [shard.examples.manifest(ExamplesManifest).counts["examples"] for shard in shards]
        self._starts = np.cumsum([0, *counts])
        self._first_numbers = np.array([shard.first_number for shard in shards], np.int64)
        self._sources = np.array([shard.source for shard in shards], np.int32)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, indices: Indices) -> np.ndarray:
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
        return self.take(indices)

    def take(self, indices: Indices, epochs: np.ndarray | int = 0) -> np.ndarray:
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
        return sum(shard.examples.manifest(ExamplesManifest).counts.get(count, 0) for shard in shards)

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


def common_values(table: ExampleTable, keys: Sequence[str], encoder: Encoder) -> dict[str, dict[str, float]]:
    """For each global key, its commonest values and their shares of a sample of the documents. They are published.

    A key has none unless a few values make up half of its documents, as sources do and titles and names do not.
    """
    examples = table[np.linspace(0, len(table) - 1, min(len(table), _SAMPLED_EXAMPLES)).astype(np.int64)]
    documents = examples[np.unique(examples["number"], return_index=True)[1]]
    common = {}
    for index, key in enumerate(keys):
        holders = documents[documents["presence"][:, index] == GLOBAL]
        places = zip(
            holders["shard"].tolist(), (holders["document"].astype(int) * len(keys) + index).tolist(), strict=True
        )
        values = (table.shards[shard].metadata.item("values", item)[: _LONGEST_VALUE + 1] for shard, item in places)
        counts = Counter(tuple(tokens.tolist()) for tokens in values).most_common(_COMMON_VALUES)
        texts = {
            encoder.decode(tokens).strip(): count
            for tokens, count in counts
            if count >= _LEAST_DOCUMENTS and len(tokens) <= _LONGEST_VALUE
        }
        are_few = 2 * sum(texts.values()) >= len(holders)
        if len(holders):
            shown = [text for text in texts if are_few and shareable(text) == text]
            common[key] = {text: round(texts[text] / len(documents), 3) for text in shown}
    return common


def _groups(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, with the places that hold it."""
    if not len(values):
        return
    order = values.argsort(kind="stable")
    in_order = values[order]
    changes = np.flatnonzero(in_order[1:] != in_order[:-1]) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(values)]):
        yield int(in_order[start]), order[start:stop]


class HashRange(NamedTuple):
    """The documents whose text's hash, by its top 32 bits, is from `low` to below `high`."""

    low: int = 0
    high: int = _ALL

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        top = (hashes >> np.uint64(32)).astype(np.int64)
        return (top >= self.low) & (top < self.high)


def nominal_edge(fraction: float) -> int:
    return int(fraction * _ALL)


def share_below(edge: int) -> float:
    return edge / _ALL


def holdout_edge(shards: Sequence[np.ndarray], fraction: float) -> int:
    """Hashes below this are held out. Each side gets a text if there are two to share.

    `shards` are each shard's hashes, sorted.
    """
    shards = [hashes for hashes in shards if len(hashes)]
    if not fraction or not shards:
        return 0
    lowest = min(int(hashes[0]) for hashes in shards)
    highest = max(int(hashes[-1]) for hashes in shards)
    return min(max(nominal_edge(fraction), lowest + 1), highest)


def count_below(shards: Sequence[np.ndarray], edge: int) -> int:
    return sum(int(hashes.searchsorted(np.uint32(edge))) for hashes in shards)


def capped_edge(shards: Sequence[np.ndarray], edge: int, cap: int) -> int:
    """The edge below which there are at most `cap` of the held-out documents, or else the copies of one text.

    >>> capped_edge([np.array([1, 5, 9], np.uint32), np.array([2, 3], np.uint32)], edge=8, cap=2)
    3
    """
    if count_below(shards, edge) <= cap:
        return edge
    lowest = np.empty(0, np.uint32)
    for hashes in shards:
        below = hashes.searchsorted(np.uint32(edge))
        lowest = np.concatenate([lowest, hashes[: min(below, cap + 1)]])
        lowest = np.sort(lowest, kind="stable")[: cap + 1]
        if len(lowest) > cap:
            edge = int(lowest[-1]) + 1
    return max(int(lowest[cap]), int(lowest[0]) + 1)


def is_far_from_share(held: int, documents: int, fraction: float) -> bool:
    """Whether the hold-out is over twice or under half the share asked for, and by more than chance explains.

    >>> is_far_from_share(117, 200, 0.05), is_far_from_share(3, 20, 0.05)
    (True, False)
    """
    expected = documents * fraction
    by_chance = 1 + _SURPRISING_DEVIATIONS * math.sqrt(expected * (1 - fraction))
    return abs(held - expected) > by_chance and not expected / 2 <= held <= expected * 2


def content_digest(table: ExampleTable, *names: str) -> str:
    """A digest of some of the metadata stores' checksums. It survives moving the source, or sharding it anew."""
    by_shard = [shard.metadata.manifest(MetadataManifest).checksums for shard in table.shards]
    return _short_digest([joined(checksums[name] for checksums in by_shard) for name in names])


def metadata_digest(table: ExampleTable) -> str:
    return content_digest(table, "presence", "values", "tags")


def examples_digest(table: ExampleTable) -> str:
    """A digest of where the documents were cut."""
    return _short_digest(joined(shard.examples.manifest(ExamplesManifest).checksum for shard in table.shards))


def _short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
