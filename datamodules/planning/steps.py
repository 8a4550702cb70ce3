"""What an order gives for each optimizer step, and the cursor that says where a run is."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

RowMode = Literal["packed", "max_length", "buckets", "longest"]
Shape = tuple[int, ...]
# Each source's share of the text tokens, in the order of the sources.
Weights = tuple[float, ...]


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
