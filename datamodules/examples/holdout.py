"""Split sources by a hash of each text, so that copies of a text are never on both sides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ALL = 2**32
_SURPRISING_DEVIATIONS = 4


class HashRange(NamedTuple):
    """The documents whose text's hash, by its top 32 bits, is from `low` to below `high`."""

    low: int = 0
    high: int = _ALL

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        top = (hashes >> np.uint64(32)).astype(np.int64)
        return (top >= self.low) & (top < self.high)


def usual_edge(fraction: float) -> int:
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
    return min(max(usual_edge(fraction), lowest + 1), highest)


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
