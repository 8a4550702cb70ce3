"""Gather a feed's rows into steps."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datamodules.planning.measures import Measures
from datamodules.planning.packing import bucket_of, bucket_rows, choose_shapes
from datamodules.planning.steps import Shape, StepRows
from datamodules.planning.windows import Row

_SAMPLE = 50_000


class Batcher:
    """Each shape has a queue of rows, which becomes a step when it is full. Only `buckets` has several."""

    def __init__(self, measures: Measures, shapes: Sequence[Shape], rows_per_step: int, queues: Sequence[Any]) -> None:
        self._is_longest = measures.mode == "longest"
        self._shapes = shapes
        self._widths = [bucket_rows(shape, measures.limit, rows_per_step) for shape in shapes]
        self._queues = [[Row(*row) for row in queue] for queue in queues] or [[] for _ in shapes]

    def next_step(self, take: Callable[[], Row | None]) -> StepRows | None:
        """Once the rows have run out, the queues that are not full follow, with fillers. Then None."""
        for row in iter(take, None):
            bucket = 0 if len(self._shapes) == 1 else self._bucket(row)
            self._queues[bucket].append(row)
            if len(self._queues[bucket]) >= self._widths[bucket]:
                return self._step_from(bucket)
        waiting = [bucket for bucket, queue in enumerate(self._queues) if queue]
        return self._step_from(waiting[0]) if waiting else None

    def last_step(self, take: Callable[[], Row | None]) -> StepRows:
        """All remaining rows, which have one shape. If an epoch's length was underestimated, this step is wider."""
        self._queues[0] += iter(take, None)
        self._widths[0] *= math.ceil(len(self._queues[0]) / self._widths[0])
        return self._step_from(0)

    def clear(self) -> None:
        self._queues = [[] for _ in self._shapes]

    def state(self) -> dict[str, Any]:
        return {"queues": [[list(row) for row in queue] for queue in self._queues]}

    def _bucket(self, row: Row) -> int:
        """The first shape that holds the row."""
        holds = (all(map(operator.le, row.lengths, shape)) for shape in self._shapes)
        return next(bucket for bucket, fits in enumerate(holds) if fits)

    def _step_from(self, bucket: int) -> StepRows:
        """Take a step's rows out of a queue."""
        width = self._widths[bucket]
        rows = [row for row in self._queues[bucket][:width] if row.indices]
        del self._queues[bucket][:width]
        fillers = [0] * (width - len(rows))
        sizes = [len(row.indices) for row in rows]
        shape = self._shapes[bucket]
        if self._is_longest:
            shape = tuple(map(max, zip(*(row.lengths for row in rows), strict=True)))
        return StepRows(
            indices=np.array([index for row in rows for index in row.indices], np.int64),
            epochs=np.repeat(np.array([row.epoch for row in rows], np.int64), sizes),
            sizes=np.array(sizes + fillers, np.int64),
            text_tokens=np.array([row.text_tokens for row in rows] + fillers, np.int64),
            shape=shape,
        )


def stream_shapes(measures: Measures, sources: Sequence[int]) -> list[Shape]:
    """The shapes of these sources' batches, chosen from the counts of lengths that each shard keeps."""
    if measures.mode != "buckets":
        return [measures.limit]
    lengths, counts = measures.length_counts(sources)
    sampled_share = min(_SAMPLE / counts.sum(), 1)
    sample = np.repeat(lengths, np.ceil(counts * sampled_share).astype(np.int64), axis=0)
    return choose_shapes(sample, measures.limit, measures.buckets)


def bucketed_steps(measures: Measures, sources: Sequence[int], shapes: Sequence[Shape], rows_per_step: int) -> int:
    """The steps that hold every example of these sources once."""
    lengths, counts = measures.length_counts(sources)
    in_each = np.bincount(bucket_of(lengths, shapes), counts, len(shapes))
    widths = [bucket_rows(shape, measures.limit, rows_per_step) for shape in shapes]
    return int(np.ceil(in_each / widths).sum())
