"""The tokens that stand in for metadata under the `noise` and `shuffled` conditions."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.draws import Purpose, generator
from datamodules.errors import MetalmError
from datamodules.examples.table import ExampleTable
from datamodules.store.metadata import GLOBAL, LOCAL
from datamodules.vocabulary import Vocabulary

_TRIES = 16


class Slot(NamedTuple):
    """One key's value, or its tags, in one chunk."""

    key: int
    local: bool
    number: int  # The document's.
    start: int
    epoch: int


class Noise:
    """Random ordinary tokens, new for each chunk and epoch."""

    def __init__(self, vocabulary: Vocabulary, seed: int) -> None:
        self._ordinary = np.setdiff1d(np.arange(vocabulary.size), vocabulary.special_ids)
        self._seed = seed

    def tokens(self, count: int, slot: Slot) -> np.ndarray:
        rng = generator(self._seed, Purpose.NOISE, slot.epoch, slot.number, slot.start, slot.key, slot.local)
        return self._ordinary[rng.integers(len(self._ordinary), size=count)]


class Shuffled:
    """Another document's tokens for the same key, cut or repeated to fit. The donor is of the same split."""

    def __init__(self, table: ExampleTable, keys: list[str], seed: int) -> None:
        self._shards = table.shards
        self._keys = keys
        self._seed = seed
        self._starts = np.cumsum([0, *(shard.examples.length("documents") for shard in table.shards)])
        self._weighted = None if table.weights is None else self._weighted_places(table.weights)
        self._holders: dict[tuple[int, bool], np.ndarray] = {}

    def tokens(self, count: int, slot: Slot) -> np.ndarray:
        # Every key tries the same candidates, so that a document gets one donor wherever that is possible.
        draws = _draws(self._seed, slot.epoch, slot.number)
        for draw in draws:
            number, tokens = self._donor(self._candidate(draw), slot.key, slot.local)
            if number != slot.number and len(tokens):
                return np.resize(tokens, count)
        holders = self._holders_of(slot.key, slot.local)
        others = holders["candidate"][holders["number"] != slot.number]
        if not len(others):
            raise MetalmError(
                f"The shuffled condition needs a second document with {self._keys[slot.key]!r} in each split. "
                "Add documents, or remove the key from data.metadata.keys."
            )
        _, tokens = self._donor(int(others[int(draws[0] * len(others))]), slot.key, slot.local)
        return np.resize(tokens, count)

    def _weighted_places(self, weights: Sequence[float]) -> list[tuple[float, int, int]]:
        """For each source in use: its weight, its first document's place in the split, and its documents."""
        sources = [shard.source for shard in self._shards]
        edges = self._starts[np.searchsorted(sources, range(len(weights) + 1))].tolist()
        each = zip(weights, itertools.pairwise(edges), strict=True)
        return [(weight, first, stop - first) for weight, (first, stop) in each if weight]

    def _candidate(self, draw: float) -> int:
        """In a mixture, donors come from each source as often as text does."""
        if self._weighted is None:
            return int(draw * self._starts[-1])
        for weight, first, count in self._weighted:
            if draw < weight:
                return first + min(int(draw / weight * count), count - 1)
            draw -= weight
        return first  # The weights add up to a rounding error below 1.

    def _donor(self, candidate: int, key: int, local: bool) -> tuple[int, np.ndarray]:
        """The number of the split's document at this place, and its tokens for a key."""
        index = int(self._starts.searchsorted(candidate, side="right")) - 1
        shard = self._shards[index]
        document = int(shard.examples["documents"][candidate - self._starts[index]])
        number = shard.first_number + document
        if not local:
            return number, shard.metadata.item("values", document * len(self._keys) + key)
        first, last = shard.metadata["tags_offsets"][document : document + 2]
        return number, shard.metadata["tags"][first:last][shard.metadata["tag_keys"][first:last] == key]

    def _holders_of(self, key: int, local: bool) -> np.ndarray:
        """All documents that have a key. Only one that few documents have comes to this."""
        if (key, local) not in self._holders:
            found = []
            for start, shard in zip(self._starts.tolist(), self._shards, strict=False):
                presence = shard.metadata["presence"][shard.examples["documents"] * len(self._keys) + key]
                for candidate in start + np.flatnonzero((presence == LOCAL) if local else (presence == GLOBAL)):
                    number, tokens = self._donor(int(candidate), key, local)
                    found += [(candidate, number)] if len(tokens) else []
            self._holders[key, local] = np.array(found, [("candidate", "i8"), ("number", "i8")])
        return self._holders[key, local]


@functools.lru_cache(maxsize=8)
def _draws(seed: int, epoch: int, number: int) -> list[float]:
    return generator(seed, Purpose.DONOR, epoch, number).random(_TRIES).tolist()
