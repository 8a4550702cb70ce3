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


class Occurrence(NamedTuple):
    """One key's value, or its tags, in one chunk."""

    key: int
    local: bool
    number: int  # The document's.
    start: int
    epoch: int


class _WeightedSource(NamedTuple):
    weight: float
    first_document: int  # Its index in the split.
    documents: int


class Noise:
    """Random ordinary tokens, new for each chunk and epoch."""

    def __init__(self, vocabulary: Vocabulary, seed: int) -> None:
        self._ordinary = np.setdiff1d(np.arange(vocabulary.size), vocabulary.special_ids)
        self._seed = seed

    def tokens(self, count: int, occurrence: Occurrence) -> np.ndarray:
        rng = generator(
            self._seed,
            Purpose.NOISE,
            occurrence.epoch,
            occurrence.number,
            occurrence.start,
            occurrence.key,
            occurrence.local,
        )
        return self._ordinary[rng.integers(len(self._ordinary), size=count)]


class Shuffled:
    """Another document's tokens for the same key, cut or repeated to fit. The donor is of the same split."""

    def __init__(self, table: ExampleTable, keys: list[str], seed: int) -> None:
        self._shards = table.shards
        self._keys = keys
        self._seed = seed
        self._starts = np.cumsum([0, *(shard.examples.length("documents") for shard in table.shards)])
        self._mixture = None if table.weights is None else self._sources_in_use(table.weights)
        self._holders: dict[tuple[int, bool], np.ndarray] = {}

    def tokens(self, count: int, occurrence: Occurrence) -> np.ndarray:
        # Every key tries the same candidates, so that a document gets one donor wherever that is possible.
        draws = _draws(self._seed, occurrence.epoch, occurrence.number)
        for draw in draws:
            number, tokens = self._donor(self._candidate(draw), occurrence.key, occurrence.local)
            if number != occurrence.number and len(tokens):
                return np.resize(tokens, count)
        holders = self._holders_of(occurrence.key, occurrence.local)
        others = holders["candidate"][holders["number"] != occurrence.number]
        if not len(others):
            raise MetalmError(
                f"The shuffled condition needs a second document with {self._keys[occurrence.key]!r} in each split. "
                "Add documents, or remove the key from data.metadata.keys."
            )
        _, tokens = self._donor(int(others[int(draws[0] * len(others))]), occurrence.key, occurrence.local)
        return np.resize(tokens, count)

    def _sources_in_use(self, weights: Sequence[float]) -> list[_WeightedSource]:
        sources = [shard.source for shard in self._shards]
        edges = self._starts[np.searchsorted(sources, range(len(weights) + 1))].tolist()
        return [
            _WeightedSource(weight, first, stop - first)
            for weight, (first, stop) in zip(weights, itertools.pairwise(edges), strict=True)
            if weight
        ]

    def _candidate(self, draw: float) -> int:
        """The index in the split of the document that a draw picks. A mixture's sources are picked by their weights."""
        if self._mixture is None:
            return int(draw * self._starts[-1])
        for source in self._mixture:
            if draw < source.weight:
                within = int(draw / source.weight * source.documents)
                return source.first_document + min(within, source.documents - 1)
            draw -= source.weight
        return source.first_document  # Reached only if rounding leaves the weights' sum below 1.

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
        """All documents that have a key. This pass over the split is needed only when the random tries find none."""
        if (key, local) not in self._holders:
            found = []
            for start, shard in zip(self._starts.tolist(), self._shards, strict=False):
                presence = shard.metadata["presence"][shard.examples["documents"] * len(self._keys) + key]
                wanted = LOCAL if local else GLOBAL
                for candidate in start + np.flatnonzero(presence == wanted):
                    number, tokens = self._donor(int(candidate), key, local)
                    if len(tokens):
                        found.append((candidate, number))
            self._holders[key, local] = np.array(found, [("candidate", "i8"), ("number", "i8")])
        return self._holders[key, local]


@functools.lru_cache(maxsize=8)
def _draws(seed: int, epoch: int, number: int) -> list[float]:
    return generator(seed, Purpose.DONOR, epoch, number).random(_TRIES).tolist()
