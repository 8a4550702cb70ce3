"""A checksum of a sequence of numbers that does not depend on how the sequence is divided into shards."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from datamodules.draws import scramble

_MODULUS = 2**64


class Checksum(NamedTuple):
    """The sum of the scrambled values, and that sum weighted by position.

    >>> Checksum().add([1, 2, 3]) == joined([Checksum().add([1]), Checksum().add([2, 3])]) != Checksum().add([2, 1, 3])
    True
    """

    length: int = 0
    total: int = 0
    weighted: int = 0

    def add(self, values: ArrayLike) -> "Checksum":
        scrambled = scramble(np.asarray(values, np.uint64).ravel())
        positions = np.arange(len(scrambled), dtype=np.uint64)
        added = Checksum(length=len(scrambled), total=int(scrambled.sum()), weighted=int((scrambled * positions).sum()))
        return joined([self, added])


def joined(checksums: Iterable[Iterable[int]]) -> Checksum:
    """The checksum of several sequences, end to end."""
    whole = Checksum()
    for length, total, weighted in checksums:
        whole = Checksum(
            length=whole.length + length,
            total=(whole.total + total) % _MODULUS,
            weighted=(whole.weighted + weighted + whole.length * total) % _MODULUS,
        )
    return whole
