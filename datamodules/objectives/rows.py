"""Lay examples of varying length out in padded rows."""

import numpy as np
import torch
from torch import Tensor

from datamodules.batches import BatchInfo
from datamodules.examples.table import Rows


class RowLayout:
    """Where the tokens of examples, given end to end, stand in a [rows, length] tensor."""

    def __init__(self, rows: Rows, lengths: np.ndarray, length: int) -> None:
        self._rows = rows
        self._lengths = lengths
        self._row_of = np.repeat(np.arange(len(rows.sizes)), rows.sizes)
        self._row_lengths = self.per_row(lengths).numpy()
        self._filled = np.arange(length) < self._row_lengths[:, None]

    def place(self, values: np.ndarray, padding: int = 0) -> Tensor:
        """One value per token."""
        padded = np.full(self._filled.shape, padding, values.dtype)
        padded[self._filled] = values
        return torch.from_numpy(padded)

    def per_row(self, counts: np.ndarray) -> Tensor:
        """Sum one count per example over each row."""
        return torch.from_numpy(np.bincount(self._row_of, counts, len(self._rows.sizes)).astype(np.int64))

    def position_ids(self) -> Tensor:
        starts = self._lengths.cumsum() - self._lengths
        return self.place(np.arange(self._lengths.sum()) - np.repeat(starts, self._lengths))

    def segment_ids(self) -> Tensor:
        firsts = self._rows.sizes.cumsum() - self._rows.sizes
        return self.place(np.repeat(np.arange(len(self._lengths)) - firsts[self._row_of] + 1, self._lengths))

    def info(self, text_tokens: int) -> BatchInfo:
        padding = self._filled.size - int(self._lengths.sum())
        return BatchInfo(text_tokens, padding, self._filled.size, self._rows.indices, self._lengths, self._row_lengths)
