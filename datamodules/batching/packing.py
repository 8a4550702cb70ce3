"""Pack examples into rows and rows into steps, and the cursor that says where a run is.

`WholeEpochOrder` plans an epoch at once: for a small source, for evaluation, and for runs of checkpoint format 1.
"""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from datamodules.batching.assembly import Assembler
from datamodules.batching.draws import Purpose, generator
from datamodules.store.cutting import SHAPE_MULTIPLE
from datamodules.store.examples import ExampleTable

RowMode = Literal["packed", "max_length", "buckets", "longest"]
Shape = tuple[int, ...]
# Each source's share of the text tokens, in the order of the sources.
Weights = tuple[float, ...]


_QUANTILES = np.linspace(0, 1, 17)[1:]

# Examples are packed in random samples of this size, which bounds memory and costs almost no padding.
_WINDOW = 32_768
_BLOCK = 65_536


@dataclass(frozen=True, kw_only=True)
class Cursor:
    """The place between two steps. It is all that a checkpoint needs to give the batches that follow."""

    epoch: int = 0
    step: int = 0  # Within the epoch.
    steps: int = 0  # Since the run began.
    text_tokens: int = 0
    streams: Mapping[str, Any] = field(default_factory=dict)  # The order's own state, as JSON values.


class StepRows(NamedTuple):
    """The examples of one optimizer step, row after row. Rows without examples are fillers, and come last."""

    indices: np.ndarray  # [examples], into the split's table.
    epochs: np.ndarray  # [examples]: how often each one's source had run out before.
    sizes: np.ndarray  # [rows]: each row's examples.
    text_tokens: np.ndarray  # [rows]
    shape: Shape

    def first(self, count: int) -> "StepRows":
        """The same step, with fillers in place of all but the first `count` rows."""
        is_kept = np.arange(len(self.sizes)) < count
        examples = self.sizes[:count].sum()
        return StepRows(
            self.indices[:examples],
            self.epochs[:examples],
            self.sizes * is_kept,
            self.text_tokens * is_kept,
            self.shape,
        )


class Step(NamedTuple):
    rows: StepRows
    stage: int
    after: Cursor


class Order(Protocol):
    """Decides which examples each step has. Nothing but the cursor is carried from one call to the next."""

    is_endless: bool  # Whether an epoch carries on where the last one ended, and is not one pass over the examples.

    def epoch_steps(self, epoch: int, rows_per_step: int) -> int: ...

    def walk(
        self, start: Cursor, rows_per_step: int, weights_at: Callable[[int], Weights]
    ) -> Iterator[tuple[StepRows, Mapping[str, Any]]]:
        """The steps from `start` to the end of its epoch, or for ever, each with the cursor's `streams` after it."""


@dataclass(frozen=True, kw_only=True)
class Measures:
    table: ExampleTable
    mode: RowMode
    limit: Shape  # The longest input, and the longest target where that has a row of its own.
    buckets: int
    # One for each stage. Without any, every example keeps space for all its metadata, whatever is drawn.
    assemblers: Sequence[Assembler]

    def full_lengths(self, examples: np.ndarray) -> np.ndarray:
        """[examples, sequences], with all metadata."""
        sequences = [examples["full_length"], examples["target_length"]]
        return np.stack(sequences[: len(self.limit)], axis=1)

    def drawn_lengths(self, examples: np.ndarray) -> np.ndarray:
        """[examples, sequences], with the metadata that is drawn in any stage."""
        lengths = self.full_lengths(examples)
        if self.assemblers:
            lengths[:, 0] = np.max([assembler.drawn_lengths(examples) for assembler in self.assemblers], axis=0)
        return lengths

    def length_counts(self, sources: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The distinct full lengths of these sources, rounded up, as [lengths, sequences], and how many have each."""
        stores = [shard.examples for shard in self.table.shards if shard.source in sources]
        lengths = np.concatenate([store["shapes"].reshape(-1, 2) for store in stores])[:, : len(self.limit)]
        counts = np.concatenate([store["shape_counts"] for store in stores])
        distinct, which = np.unique(np.minimum(lengths, self.limit), axis=0, return_inverse=True)
        return distinct, np.bincount(which.ravel(), counts).astype(np.int64)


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
    return np.minimum(-(-lengths // SHAPE_MULTIPLE) * SHAPE_MULTIPLE, limit)


@dataclass(frozen=True)
class EpochPlan:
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
        self._latest: dict[tuple[int, int], EpochPlan] = {}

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

    def _plan(self, epoch: int, rows_per_step: int) -> EpochPlan:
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
) -> EpochPlan:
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
    return EpochPlan(order, row_starts, steps, shapes)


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
) -> EpochPlan:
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
    return EpochPlan(order, row_starts, steps[step_order], step_shapes[step_order])
