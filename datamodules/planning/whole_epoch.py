"""The order that plans an epoch at once: for a small source, for evaluation, and for runs of checkpoint format 1."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.draws import Purpose, generator
from datamodules.planning.measures import Measures
from datamodules.planning.packing import bucket_of, bucket_rows, choose_shapes, pack
from datamodules.planning.steps import Cursor, RowMode, Shape, StepRows, Weights

# Examples are packed in random samples of this size, which bounds memory and costs almost no padding.
_WINDOW = 32_768
_BLOCK = 65_536


@dataclass(frozen=True)
class Plan:
    examples: np.ndarray  # Row after row.
    row_starts: np.ndarray  # [rows + 1], into `examples`.
    steps: np.ndarray  # [steps, 3]: the first row, the end of the rows, and the rows with fillers.
    shapes: np.ndarray  # [steps, sequences]

    def __len__(self) -> int:
        return len(self.steps)

    def rows(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """A step's examples, and how many of them each row has."""
        first, stop, width = self.steps[step].tolist()
        starts = self.row_starts[np.minimum(first + np.arange(width + 1), stop)]
        return self.examples[starts[0] : starts[-1]].astype(np.int64), np.diff(starts).astype(np.int64)


class WholeEpochOrder:
    """The examples `indices` of the table: shuffled anew in each epoch, or as they are if there is no seed."""

    is_endless = False

    def __init__(self, measures: Measures, indices: np.ndarray, seed: int | None) -> None:
        self._measures = measures
        self._indices = indices
        self._seed = seed
        self._latest: dict[tuple[int, int], Plan] = {}

    def epoch_steps(self, epoch: int, rows_per_step: int) -> int:
        return len(self._plan(epoch, rows_per_step))

    def walk(
        self, start: Cursor, rows_per_step: int, weights_at: Callable[[int], Weights]
    ) -> Iterator[tuple[StepRows, Mapping[str, Any]]]:
        plan = self._plan(start.epoch, rows_per_step)
        for step in range(start.step, len(plan)):
            examples, sizes = plan.rows(step)
            row_of = np.repeat(np.arange(len(sizes)), sizes)
            rows = StepRows(
                indices=self._indices[examples],
                epochs=np.full(len(examples), start.epoch),
                sizes=sizes,
                text_tokens=np.bincount(row_of, self._text_tokens[examples], len(sizes)).astype(np.int64),
                shape=tuple(plan.shapes[step].tolist()),
            )
            yield rows, {}

    def _plan(self, epoch: int, rows_per_step: int) -> Plan:
        if (epoch, rows_per_step) not in self._latest:
            measures = self._measures
            rng = None if self._seed is None else generator(self._seed, Purpose.ORDER, epoch)
            lengths = self._measure_all(measures.drawn_lengths, epoch)
            plan = plan_epoch(lengths, measures.mode, measures.limit, self._buckets, rows_per_step, rng)
            self._latest = {(epoch, rows_per_step): plan}
        return self._latest[epoch, rows_per_step]

    @functools.cached_property
    def _buckets(self) -> list[Shape]:
        measures = self._measures
        if measures.mode != "buckets":
            return []
        return choose_shapes(self._measure_all(measures.full_lengths), measures.limit, measures.buckets)

    @functools.cached_property
    def _text_tokens(self) -> np.ndarray:
        return self._measure_all(lambda examples: examples["text_tokens"].copy())

    def _measure_all(self, measure: Callable[[np.ndarray], np.ndarray], epoch: int = 0) -> np.ndarray:
        """Apply `measure` to every example, a block at a time, so that the table is never in memory whole."""
        blocks = (self._indices[first : first + _BLOCK] for first in range(0, len(self._indices), _BLOCK))
        taken = (self._measures.table.take(block, epoch) for block in blocks)
        return np.concatenate([measure(examples) for examples in taken])


def plan_epoch(
    lengths: np.ndarray,
    mode: RowMode,
    limit: Shape,
    buckets: Sequence[Shape],
    rows_per_step: int,
    rng: np.random.Generator | None,
) -> Plan:
    """Plan examples of `lengths` [examples, sequences], in their own order if there is no `rng`."""
    order = np.arange(len(lengths), dtype=np.uint32)
    if rng:
        rng.shuffle(order)
    if mode == "buckets":
        return _bucketed(lengths, order, limit, buckets, rows_per_step, rng)
    row_starts = np.arange(len(order) + 1, dtype=np.uint32)
    if mode == "packed":
        row_starts = _pack_in_place(lengths[:, 0], order, limit[0], rng)
    steps = _steps(0, len(row_starts) - 1, rows_per_step)
    if mode == "longest" and len(order):
        first_rows = steps[:, 0]
        shapes = np.maximum.reduceat(lengths[order], first_rows)
    else:
        shapes = np.broadcast_to(limit, (len(steps), len(limit)))
    return Plan(order, row_starts, steps, shapes)


def _steps(first: int, last: int, width: int) -> np.ndarray:
    starts = np.arange(first, last, width)
    return np.stack([starts, np.minimum(starts + width, last), np.full_like(starts, width)], axis=1)


def _pack_in_place(
    lengths: np.ndarray, order: np.ndarray, capacity: int, rng: np.random.Generator | None
) -> np.ndarray:
    """Rearrange `order` so that each row's examples are together, and give the rows' starts in it."""
    sizes = [np.zeros(1, np.uint32)]
    windows = max(1, math.ceil(len(order) / _WINDOW))
    for window in np.array_split(order, windows):
        rows = pack(lengths[window], capacity)
        if rng and len(rows):
            rows = rng.permutation(rows.max() + 1)[rows]
        window[:] = window[np.argsort(rows, kind="stable")]
        sizes.append(np.bincount(rows).astype(np.uint32))
    return np.concatenate(sizes).cumsum(dtype=np.uint32)


def _bucketed(
    lengths: np.ndarray,
    order: np.ndarray,
    limit: Shape,
    shapes: Sequence[Shape],
    rows_per_step: int,
    rng: np.random.Generator | None,
) -> Plan:
    buckets = bucket_of(lengths, shapes)
    order = order[np.argsort(buckets[order], kind="stable")]
    edges = [0, *np.bincount(buckets, minlength=len(shapes)).cumsum().tolist()]
    groups = [
        _steps(first, last, bucket_rows(shape, limit, rows_per_step))
        for shape, (first, last) in zip(shapes, itertools.pairwise(edges), strict=True)
    ]
    steps = np.concatenate(groups)
    step_shapes = np.repeat(shapes, [len(group) for group in groups], axis=0)
    step_order = rng.permutation(len(steps)) if rng else np.arange(len(steps))
    row_starts = np.arange(len(order) + 1, dtype=np.uint32)
    return Plan(order, row_starts, steps[step_order], step_shapes[step_order])
