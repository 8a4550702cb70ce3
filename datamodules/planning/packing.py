"""Best-fit packing of examples into rows, and the choice of a few padded shapes."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from datamodules.planning.steps import Shape

_MULTIPLE = 8
_QUANTILES = np.linspace(0, 1, 17)[1:]


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Give each example a row: longest first, each in the tightest row that holds it.

    >>> pack(np.array([5, 3, 4, 2]), capacity=7).tolist()
    [0, 1, 1, 0]
    """
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    rows_by_space: defaultdict[int, list[int]] = defaultdict(list)
    spaces: list[int] = []  # Sorted: the amounts of free space that some row has.
    placed = []
    opened = 0
    for length in lengths[order].tolist():
        index = bisect.bisect_left(spaces, length)
        if index == len(spaces):
            row = opened
            space = capacity
            opened += 1
        else:
            space = spaces[index]
            row = rows_by_space[space].pop()
            if not rows_by_space[space]:
                del spaces[index]
        placed.append(row)
        left = space - length
        if left > 0:
            if not rows_by_space[left]:
                bisect.insort(spaces, left)
            rows_by_space[left].append(row)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = placed
    return rows


def choose_shapes(lengths: np.ndarray, limit: Shape, count: int) -> list[Shape]:
    """Up to `count` shapes that hold all `lengths` [examples, sequences] with little padding, smallest first.

    >>> choose_shapes(np.array([[7], [8], [6], [30]]), limit=(64,), count=2)
    [(8,), (32,)]
    """
    sample = lengths[:: max(1, len(lengths) // 100_000)]
    needs, weights = np.unique(_rounded(sample, limit), axis=0, return_counts=True)
    quantiles = np.quantile(sample, _QUANTILES, axis=0, method="higher")
    candidates = np.vstack([_rounded(quantiles, limit), needs.max(axis=0)])
    candidates_by_sequence = [np.unique(column).tolist() for column in candidates.T]
    largest: Shape = tuple(_rounded(lengths.max(axis=0), limit).tolist())
    # For each shape, the padded length of each of `needs`. What does not fit the shape is padded to the largest.
    costs = {}
    for shape in itertools.product(*candidates_by_sequence):
        fits = (needs <= shape).all(axis=1)
        costs[shape] = np.where(fits, sum(shape), sum(largest))
    costs[largest] = np.full(len(needs), sum(largest))
    chosen = [largest] * count
    # Coordinate descent: each shape but the largest is chosen again, three times, as the best beside the others.
    for slot in [*range(1, count)] * 3:
        others = np.min([costs[shape] for shape in chosen[:slot] + chosen[slot + 1 :]], axis=0)
        totals = {shape: np.minimum(others, cost) @ weights for shape, cost in costs.items()}
        best = min(totals, key=totals.__getitem__)
        chosen[slot] = best if totals[best] < totals[largest] else largest
    return sorted(set(chosen), key=lambda shape: (sum(shape), shape))


def bucket_of(lengths: np.ndarray, shapes: Sequence[Shape]) -> np.ndarray:
    """The first of the shapes that holds each of `lengths` [examples, sequences]."""
    buckets = np.zeros(len(lengths), np.uint8)
    for index in reversed(range(len(shapes))):
        buckets[(lengths <= shapes[index]).all(axis=1)] = index
    return buckets


def bucket_rows(shape: Shape, limit: Shape, rows_per_step: int) -> int:
    """A bucket half as long gets twice the rows. A whole multiple, so that any slicing gives the same examples."""
    return rows_per_step * (sum(limit) // sum(shape))


def _rounded(lengths: np.ndarray, limit: Shape) -> np.ndarray:
    return np.minimum(-(-lengths // _MULTIPLE) * _MULTIPLE, limit)
