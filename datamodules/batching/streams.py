"""The orders that never plan a whole epoch: that of a large source, and that of a mixture.

A window of a source's shuffled examples is packed when it is needed. A feed gives row after row of one source, or of
several in their shares, and a `Batcher` gathers those rows into steps.
"""

import functools
import itertools
import math
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.batching.draws import ROUNDS, Purpose, generator, permuted, random_bits
from datamodules.batching.packing import (
    Cursor,
    Measures,
    Shape,
    StepRows,
    Weights,
    bucket_of,
    bucket_rows,
    choose_shapes,
    pack,
)
from datamodules.errors import log

# Packing a random sample of this size leaves about as little padding as packing everything.
WINDOW = 8192
_SAMPLED_WINDOWS = 12
_MARGIN_IN_STANDARD_ERRORS = 6

_SAMPLE = 50_000


class Row(NamedTuple):
    indices: Sequence[int]  # Into the split's table. A filler has none.
    epoch: int
    text_tokens: int
    lengths: Sequence[int]  # What its examples need together, in each sequence.


class Window:
    """Some examples, in rows. `row_of` gives each example's row."""

    def __init__(self, examples: np.ndarray, lengths: np.ndarray, row_of: np.ndarray, rows: int) -> None:
        self.full_tokens = int(examples["full_length"].sum())
        self._epoch = int(examples["epoch"][0])
        self._indices = examples["index"][row_of.argsort(kind="stable")]
        self._starts = np.concatenate([[0], np.bincount(row_of, minlength=rows).cumsum()])
        self._text_tokens = np.bincount(row_of, examples["text_tokens"], rows).astype(np.int64)
        self._lengths = np.stack([np.bincount(row_of, each, rows) for each in lengths.T], axis=1).astype(np.int64)

    def __len__(self) -> int:
        return len(self._text_tokens)

    def row(self, number: int) -> Row:
        indices = self._indices[self._starts[number] : self._starts[number + 1]].tolist()
        return Row(indices, self._epoch, int(self._text_tokens[number]), self._lengths[number].tolist())


class SourceWindows:
    """A source's shuffled examples, divided into `count` windows. `salt` keeps the orders of two sources apart."""

    def __init__(self, measures: Measures, source: int, seed: int, salt: int = 0) -> None:
        self._measures = measures
        self._source = source
        self._range = measures.table.source_range(source)
        self._seed = seed
        self._salt = salt
        self.count = math.ceil(len(self._range) / WINDOW)

    def window(self, epoch: int, number: int, quota: Callable[[int], int] | None = None) -> Window:
        """`quota` gives the least rows for the window's tokens. To reach that, some examples get a row of their own."""
        measures = self._measures
        rng = generator(self._seed, Purpose.WINDOW, self._salt, epoch, number)
        examples = measures.table.take(self._indices(epoch, number), epoch)
        # Buckets go by full lengths, whose counts are stored, so that an epoch's length is known without a pass.
        lengths = measures.full_lengths(examples) if measures.mode == "buckets" else measures.drawn_lengths(examples)
        row_of = np.arange(len(examples))
        if measures.mode == "packed":
            # In random order, so that neighbours in the file do not share rows.
            shuffled = rng.permutation(len(examples))
            row_of[shuffled] = pack(lengths[shuffled, 0], measures.limit[0])
        rows = int(row_of.max()) + 1
        least_rows = quota(int(examples["full_length"].sum())) if quota else 0
        if rows < least_rows:
            _, first_in_each_row = np.unique(row_of, return_index=True)
            movable = np.delete(np.arange(len(examples)), first_in_each_row)
            moved = rng.permutation(movable)[: least_rows - rows]
            row_of[moved] = rows + np.arange(len(moved))
            rows = least_rows
        return Window(examples, lengths, rng.permutation(rows)[row_of], rows)

    def rows_for(self, first_window: int, tokens_before: int) -> int:
        """Enough rows, in any epoch, for the windows from `first_window` on. Those before it hold `tokens_before`."""
        windows = self.count - first_window
        examples = len(self._range) - first_window * len(self._range) // self.count
        if self._measures.mode != "packed" or not windows:
            return examples
        ratios = self._sampled_rows_per_token
        error = ratios.std(ddof=1) * math.sqrt(1 / _SAMPLED_WINDOWS + 1 / windows)
        ratio = ratios.mean() + _MARGIN_IN_STANDARD_ERRORS * error
        # One more for each window, since the sample's whole numbers of rows may all have been rounded down.
        return min(math.ceil(ratio * (self._full_tokens - tokens_before)) + windows, examples)

    @functools.cached_property
    def _full_tokens(self) -> int:
        return self._measures.table.total("full_tokens", self._source)

    @functools.cached_property
    def _sampled_rows_per_token(self) -> np.ndarray:
        # A source with few windows is sampled over several epochs.
        places = (divmod(index, self.count) for index in range(_SAMPLED_WINDOWS))
        sample = (self.window(epoch, number) for epoch, number in places)
        return np.array([len(window) / window.full_tokens for window in sample])

    def _indices(self, epoch: int, number: int) -> np.ndarray:
        size = len(self._range)
        positions = np.arange(number * size // self.count, (number + 1) * size // self.count)
        keys = random_bits(self._seed, Purpose.PERMUTATION, self._salt, epoch, np.arange(ROUNDS))
        return self._range.start + np.sort(permuted(positions, size, keys))


class PassFeed:
    """Every example of a source once. The epoch's rows to spare are spread over its windows as padding."""

    def __init__(self, source: SourceWindows, epoch: int, order: int, state: Mapping[str, Any]) -> None:
        self._source = source
        self._epoch = epoch
        self._order = order
        self._window_number, self._row, self._rows_before = state.get("place", (0, 0, 0))
        self._tokens_before = state.get("tokens_before", 0)
        self._window: Window | None = None

    def take(self) -> Row | None:
        if self._window_number == self._source.count:
            return None
        if self._window is None:
            self._window = self._source.window(self._epoch, self._window_number, self._quota)
        row = self._window.row(self._row)
        self._row += 1
        if self._row == len(self._window):
            self._rows_before += self._row
            self._tokens_before += self._window.full_tokens
            self._window_number += 1
            self._row = 0
            self._window = None
        return row

    def state(self) -> dict[str, Any]:
        return {"place": [self._window_number, self._row, self._rows_before], "tokens_before": self._tokens_before}

    def _quota(self, tokens: int) -> int:
        """The rows left for a window of so many tokens, once those that the later windows may need are set aside."""
        source = self._source
        rows = source.rows_for(0, 0)
        if self._order == 2:
            return rows * (self._window_number + 1) // source.count - self._rows_before
        return rows - self._rows_before - source.rows_for(self._window_number + 1, self._tokens_before + tokens)


class _EndlessSource:
    """A source that starts again, in a new order, when it runs out."""

    def __init__(self, source: SourceWindows, place: Sequence[int]) -> None:
        self._source = source
        self._epoch, self._window_number, self._row = place
        self._window: Window | None = None
        self._next: Row | None = None

    @property
    def place(self) -> list[int]:
        return [self._epoch, self._window_number, self._row]

    def peek(self) -> Row:
        if self._window is None:
            self._window = self._source.window(self._epoch, self._window_number)
        if self._next is None:
            self._next = self._window.row(self._row)
        return self._next

    def take(self) -> Row:
        row = self.peek()
        self._next = None
        self._row += 1
        if self._row == len(self._window or ()):
            windows_done = self._epoch * self._source.count + self._window_number + 1
            self._epoch, self._window_number = divmod(windows_done, self._source.count)
            self._row = 0
            self._window = None
        return row


class MixtureFeed:
    """Worst-case fair weighted queueing (Bennett and Zhang, 1996), with text tokens in place of bytes.

    Of the sources that are not ahead of their share, the one whose next row is due first gives it. So no source is
    ever more than one row's text tokens from its share.
    """

    def __init__(self, sources: Mapping[str, SourceWindows], state: Mapping[str, Any]) -> None:
        places = state.get("places", {})
        self._names = list(sources)
        self._sources = [_EndlessSource(source, places.get(name, (0, 0, 0))) for name, source in sources.items()]
        self.weights: Weights = tuple(state.get("weights", ()))
        self._taken: list[int] = list(state.get("taken", ()))

    def reweigh(self, weights: Weights) -> None:
        """Count the shares from here. Each source carries on where it is."""
        self.weights = weights
        self._taken = [0] * len(weights)

    def take(self) -> Row:
        # The margin is for rounding: one source at least is always within its share.
        total = sum(self._taken) * (1 + 1e-12)
        candidates = []
        for index, (source, weight, taken) in enumerate(zip(self._sources, self.weights, self._taken, strict=True)):
            if weight and taken <= weight * total:
                due = (taken + _cost(source.peek())) / weight
                candidates.append((due, index))
        _, chosen = min(candidates)
        row = self._sources[chosen].take()
        self._taken[chosen] += _cost(row)
        return row

    def state(self) -> dict[str, Any]:
        places = {name: source.place for name, source in zip(self._names, self._sources, strict=True)}
        return {"places": places, "weights": list(self.weights), "taken": list(self._taken)}


def _cost(row: Row) -> int:
    return max(row.text_tokens, 1)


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
