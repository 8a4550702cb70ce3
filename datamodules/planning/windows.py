"""One source as a stream of rows. A window of its shuffled examples is packed when it is needed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.draws import Purpose, generator, random_bits
from datamodules.planning.measures import Measures
from datamodules.planning.packing import pack
from datamodules.planning.permutation import ROUNDS, permuted

# Packing a random sample of this size leaves about as little padding as packing everything.
WINDOW = 8192
_SAMPLED_WINDOWS = 12
_MARGIN_IN_STANDARD_ERRORS = 6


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
