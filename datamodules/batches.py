"""The batches that data modules hand to Lightning modules."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from datamodules.display.batches import batch_html
from datamodules.kinds import Kind as Kind

IGNORE = -100


class BatchInfo(NamedTuple):
    """Facts that stay on the host, so that reading them never waits for the device."""

    text_tokens: int
    padding: int
    positions: int
    examples: np.ndarray  # Which examples are here, row by row, as indices into their split.
    lengths: np.ndarray  # Each of those examples' length.
    row_lengths: np.ndarray  # Each row's length without its padding.


class TokenBatch(NamedTuple):
    """Rows of chunks for next-token prediction. Tensors are [rows, length] unless noted."""

    input_ids: Tensor
    position_ids: Tensor  # They restart at each chunk.
    segment_ids: Tensor  # A row's chunks count from 1. Padding is 0.
    kinds: Tensor
    labels: Tensor  # The next token where it is a training target, else IGNORE.
    scored: Tensor  # Whether the next token is text, and so counts for perplexity.
    text_bytes: Tensor  # [rows]
    step_targets: Tensor  # []: the targets of the whole optimizer step, over ranks and accumulated batches.
    info: BatchInfo

    def _repr_html_(self) -> str:
        return batch_html(self)


class MaskedBatch(NamedTuple):
    """Rows of chunks with some text tokens hidden. A row's hidden tokens fill its slots from the left, in order."""

    input_ids: Tensor  # [rows, length], as are the next three.
    position_ids: Tensor
    segment_ids: Tensor
    kinds: Tensor
    columns: Tensor  # [rows, slots], as are the next four: where in its row each hidden token stands.
    labels: Tensor  # The token that stood there, or IGNORE in an empty slot.
    scored: Tensor  # Whether the slot is in use.
    scored_segments: Tensor  # The segment id of the token's chunk.
    scored_positions: Tensor  # The token's index among its chunk's text tokens.
    step_targets: Tensor
    info: BatchInfo

    def _repr_html_(self) -> str:
        return batch_html(self)


class ClassificationBatch(NamedTuple):
    """Rows of texts or pairs. A row's examples fill its slots from the left, and only a packed row has several."""

    input_ids: Tensor  # [rows, length], as are the next four.
    token_type_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor
    kinds: Tensor
    starts: Tensor  # [rows, slots], as are the next three: the column of each example's first token.
    ends: Tensor  # The column of its last token.
    # An index into the description's label names, or a number to regress on. With several labels for an example,
    # [rows, slots, names] of 0 and 1.
    labels: Tensor
    scored: Tensor  # Whether the slot is in use.
    step_targets: Tensor
    info: BatchInfo

    def _repr_html_(self) -> str:
        return batch_html(self)


class Seq2SeqBatch(NamedTuple):
    """One input and its target in each row. Filler rows, which are all padding, come last."""

    input_ids: Tensor  # [rows, length]
    kinds: Tensor
    target_ids: Tensor  # [rows, target length]
    target_kinds: Tensor
    labels: Tensor  # `target_ids`, with IGNORE for padding.
    references: tuple[str, ...]  # Each example's target as it was written, never cut.
    longest: tuple[int, int]  # Of the inputs and of the targets.
    step_targets: Tensor
    info: BatchInfo

    def _repr_html_(self) -> str:
        return batch_html(self)
