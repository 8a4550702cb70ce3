"""A random permutation of which any part can be read without computing the rest."""

import numpy as np

from datamodules.draws import scramble

ROUNDS = 6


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
