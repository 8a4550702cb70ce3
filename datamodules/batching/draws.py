"""Random numbers that depend on what they are for, and never on what was drawn before."""

import enum

import numpy as np

from datamodules.store.arrays import scramble

ROUNDS = 6


class Purpose(enum.IntEnum):
    """Keeps the streams apart. Checkpoints rely on the values. A new objective may use any number from 100."""

    ORDER = 0
    PROBABILITY = 1
    DROPOUT = 2
    NOISE = 3
    DONOR = 4
    MASKING = 5
    PERMUTATION = 6
    WINDOW = 7
    SPANS = 8


def generator(seed: int, purpose: int, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, len(place), *place])


def uniform(seed: int, purpose: int, *place: int | np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each element of the broadcast arguments."""
    return (random_bits(seed, purpose, *place) >> np.uint64(11)) * 2.0**-53


def random_bits(seed: int, purpose: int, *place: int | np.ndarray) -> np.ndarray:
    """64 bits for each element of the broadcast arguments."""
    state = np.zeros(1, np.uint64)
    for part in (seed, int(purpose), *place):
        state = scramble(state + np.asarray(part).astype(np.uint64))
    return state


def permuted(positions: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """What stands at these positions of the permutation of `range(size)` that the 64-bit `keys` choose.

    A Feistel network permutes the numbers below a power of four. One that lands beyond `size` goes through it again.

    >>> sorted(permuted(np.arange(5), 5, np.arange(ROUNDS, dtype=np.uint64)).tolist())
    [0, 1, 2, 3, 4]
    """
    half_bits = np.uint64(max(((size - 1).bit_length() + 1) // 2, 1))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left = values[pending] >> half_bits
        right = values[pending] & mask
        for key in keys:
            left, right = right, left ^ (scramble(right ^ key) & mask)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
