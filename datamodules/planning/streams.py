"""The orders that never plan a whole epoch: that of a large source, and that of a mixture."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from datamodules.errors import log
from datamodules.planning.batching import Batcher, bucketed_steps, stream_shapes
from datamodules.planning.feeds import MixtureFeed, PassFeed
from datamodules.planning.measures import Measures
from datamodules.planning.steps import Cursor, StepRows, Weights
from datamodules.planning.windows import SourceWindows


class SourceOrder:
    """Each epoch is one pass over one source, and all have the same length."""

    is_endless = False

    def __init__(self, measures: Measures, seed: int, version: int) -> None:
        self._measures = measures
        self._version = version
        self._source = SourceWindows(measures, 0, seed)
        self._shapes = stream_shapes(measures, [0])

    def epoch_steps(self, epoch: int, rows_per_step: int) -> int:
        if self._measures.mode == "buckets":
            return bucketed_steps(self._measures, [0], self._shapes, rows_per_step)
        return math.ceil(self._source.rows_for(0, 0) / rows_per_step)

    def walk(
        self, start: Cursor, rows_per_step: int, weights_at: Callable[[int], Weights]
    ) -> Iterator[tuple[StepRows, Mapping[str, Any]]]:
        feed = PassFeed(self._source, start.epoch, self._version, start.streams)
        batcher = Batcher(self._measures, self._shapes, rows_per_step, start.streams.get("queues", ()))
        steps = self.epoch_steps(start.epoch, rows_per_step)
        for step in range(start.step, steps):
            is_last = step == steps - 1 and self._measures.mode == "packed"
            rows = batcher.last_step(feed.take) if is_last and self._version > 2 else batcher.next_step(feed.take)
            assert rows is not None
            if is_last and (left_out := sum(len(row.indices) for row in iter(feed.take, None))):
                log.warning("This run's order of the data leaves %d examples out of epoch %d.", left_out, start.epoch)
            yield rows, feed.state() | batcher.state()


class MixtureOrder:
    """An epoch is as many steps as the sources of the first stage would fill once. Sources run on across epochs."""

    is_endless = True

    def __init__(self, measures: Measures, names: Sequence[str], first_weights: Weights, seed: int) -> None:
        self._measures = measures
        self._sources = {
            name: SourceWindows(measures, number, seed, salt=zlib.crc32(name.encode()))
            for number, name in enumerate(names)
        }
        self._shapes = stream_shapes(measures, range(len(names)))
        self._counted = [number for number, weight in enumerate(first_weights) if weight]

    def epoch_steps(self, epoch: int, rows_per_step: int) -> int:
        measures = self._measures
        if measures.mode == "buckets":
            return bucketed_steps(measures, self._counted, self._shapes, rows_per_step)
        if measures.mode == "packed":
            rows = sum(measures.table.total("full_tokens", source) for source in self._counted) / measures.limit[0]
        else:
            rows = sum(len(measures.table.source_range(source)) for source in self._counted)
        return math.ceil(rows / rows_per_step)

    def walk(
        self, start: Cursor, rows_per_step: int, weights_at: Callable[[int], Weights]
    ) -> Iterator[tuple[StepRows, Mapping[str, Any]]]:
        feed = MixtureFeed(self._sources, start.streams)
        batcher = Batcher(self._measures, self._shapes, rows_per_step, start.streams.get("queues", ()))
        for steps in itertools.count(start.steps):
            weights = weights_at(steps)
            if weights != feed.weights:
                feed.reweigh(weights)
                batcher.clear()  # A source whose weight is now 0 must not appear again.
            rows = batcher.next_step(feed.take)
            assert rows is not None
            yield rows, feed.state() | batcher.state()
