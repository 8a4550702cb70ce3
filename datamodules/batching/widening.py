"""Wider rows for an arm whose examples are longer than the space that its experiment packs them by.

Each row keeps the examples that it has in every other arm, so each step has the same text. A run has one width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datamodules.batching.assembly import Assembler
from datamodules.batching.collation import Objective
from datamodules.batching.packing import Shape
from datamodules.store.cutting import SHAPE_MULTIPLE
from datamodules.store.examples import Rows

_BLOCK = 65_536


class Overflow(NamedTuple):
    seq_len: int
    is_packed: bool
    extra: int  # The most tokens that a row needs for a format that is not pinned.
    longest_example: int
    has_donors: bool  # Whether examples grow by up to a quarter, for `shuffled` values.

    @property
    def widens(self) -> bool:
        return bool(self.extra or self.has_donors)

    def width(self, planned: int) -> int:
        grown = planned + planned // 4 * self.has_donors
        if not self.is_packed:
            grown = min(grown, self.seq_len)  # No single example grows beyond that.
        added = grown - planned + self.extra
        return planned + -(-added // SHAPE_MULTIPLE) * SHAPE_MULTIPLE if self.is_packed else planned + added


def measure_overflow(assemblers: Sequence[Assembler], seq_len: int, is_packed: bool, is_unpinned: bool) -> Overflow:
    """`assemblers` are those of a run's stages. Their tables are read only if one has a format that is not pinned."""
    has_donors = any(each.whole_values and each.whole_values.may_grow for each in assemblers)
    pairs = [np.zeros((0, 3), np.int64)]  # Packed length, excess, and how many examples have that pair.
    for first in range(0, len(assemblers[0].table) if is_unpinned else 0, _BLOCK):
        tables = [each.table[first : first + _BLOCK] for each in assemblers]
        needed = np.max([each.full_lengths(table) for each, table in zip(assemblers, tables, strict=True)], axis=0)
        packed = tables[0]["full_length"]
        distinct, counts = np.unique(np.stack([packed, needed - packed], axis=1), axis=0, return_counts=True)
        pairs.append(np.column_stack([distinct, counts])[distinct[:, 1] > 0])
    lengths, excess, counts = np.concatenate(pairs).T
    extra = most_excess(lengths, excess, counts, seq_len) if is_packed else int(excess.max(initial=0))
    return Overflow(seq_len, is_packed, extra, int((lengths + excess).max(initial=seq_len)), has_donors)


def most_excess(lengths: np.ndarray, excess: np.ndarray, counts: np.ndarray, capacity: int) -> int:
    """A bound on the excess in one row: fill it with the examples that have the most for their length.

    >>> most_excess(np.array([2, 4]), np.array([6, 1]), counts=np.array([1, 9]), capacity=10)
    8
    """
    order = np.argsort(-excess / lengths)
    filled = np.cumsum([0, *(lengths * counts)[order]])
    gained = np.cumsum([0, *(excess * counts)[order]])
    return int(np.ceil(np.interp(capacity, filled, gained)))


@dataclass(frozen=True)
class WiderRows:
    objective: Objective
    overflow: Overflow

    @property
    def assembler(self) -> Assembler:
        return self.objective.assembler

    def target_count(self, examples: np.ndarray) -> int:
        return self.objective.target_count(examples)

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> Any:
        return self.objective.collate(rows, (self.overflow.width(shape[0]), *shape[1:]), step_targets)
