"""A run's steps: epoch after epoch of an order, divided into stages, up to a number of steps, epochs or tokens."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from datamodules.batching.packing import Cursor, Order, Step, Weights
from datamodules.errors import MetalmError
from datamodules.metadata.config import MetadataConfig

_EPOCHS_PLANNED_AHEAD = 16
# A budget of tokens becomes steps by walking the run if it has at most this many rows, and else from a sample.
_ROWS_WALKED = 200_000
_ROWS_SAMPLED = 30_000
_STEPS_SAMPLED = 2000


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What a Trainer, or a user's own loop, decides about a run. It ends at the first limit that it reaches."""

    max_steps: int | None = None
    max_epochs: int | None = None
    max_tokens: float | None = None
    devices: int = 1
    accumulation: tuple[tuple[int, int], ...] = ((0, 1),)  # Pairs of a first epoch and its batches for each step.
    batches_per_epoch: int | float = 1.0  # A count, or a share of the epoch.
    repeats_first_epoch: bool = False

    @property
    def has_length(self) -> bool:
        return (self.max_steps, self.max_epochs, self.max_tokens) != (None, None, None)

    def accumulated(self, epoch: int) -> int:
        """The batches in each step of this epoch."""
        _, batches = max((first, batches) for first, batches in self.accumulation if first <= epoch)
        return batches

    def ends_at(self, cursor: Cursor) -> bool:
        reached = (
            (self.max_steps, cursor.steps),
            (self.max_epochs, cursor.epoch),
            (self.max_tokens, cursor.text_tokens),
        )
        return any(limit is not None and count >= limit for limit, count in reached)


class StageSettings(NamedTuple):
    """A stage, with the run's own weights and metadata settings wherever it gives none."""

    share: float  # Of the run's steps.
    weights: Weights
    metadata: MetadataConfig


class _Length(NamedTuple):
    total_steps: int
    stage_starts: list[int]


class RunPlan:
    """The steps that an order gives under some settings. `pass_tokens` counts the text tokens of all the examples."""

    def __init__(
        self, order: Order, stages: Sequence[StageSettings], settings: RunSettings, batch_size: int, pass_tokens: int
    ) -> None:
        self.settings = settings
        self._order = order
        self._stages = stages
        self._batch_size = batch_size
        self._pass_tokens = pass_tokens
        self._planned: dict[int, int] = {}

    def rows_per_step(self, epoch: int) -> int:
        return self._batch_size * self.settings.devices * self.settings.accumulated(epoch)

    def planned_steps(self, epoch: int) -> int:
        """The steps of the whole epoch, whatever the limits."""
        if epoch not in self._planned:
            self._planned[epoch] = self._order.epoch_steps(self._order_epoch(epoch), self.rows_per_step(epoch))
        return self._planned[epoch]

    def steps(self, start: Cursor) -> Iterator[Step]:
        """From `start` to the end of its epoch."""
        return self._steps(start, self.stage_starts)

    def all_steps(self) -> Iterator[Step]:
        """From the run's start, epoch after epoch, whatever its limits."""
        return self._all_steps(self.stage_starts)

    def start_of_epoch(self, cursor: Cursor, epoch: int) -> Cursor:
        """Where `epoch` starts if it follows at once on `cursor`."""
        carries_on = self._order.is_endless and not self.settings.repeats_first_epoch
        return dataclasses.replace(cursor, epoch=epoch, step=0, streams=cursor.streams if carries_on else {})

    def cursor_at(self, epoch: int, step: int = 0) -> Cursor:
        """Replay the run up to a place for which no cursor was kept."""
        cursor = Cursor()
        while (cursor.epoch, cursor.step) < (epoch, step):
            is_whole = self._epoch_steps(cursor.epoch) == self.planned_steps(cursor.epoch)
            if cursor.epoch < epoch and is_whole and not self._order.is_endless:
                steps = cursor.steps + self.planned_steps(cursor.epoch)
                cursor = Cursor(epoch=cursor.epoch + 1, steps=steps, text_tokens=cursor.text_tokens + self._pass_tokens)
                continue
            most_steps = step if cursor.epoch == epoch else None
            for replayed in itertools.islice(self.steps(cursor), most_steps):
                cursor = replayed.after
        return cursor

    @property
    def total_steps(self) -> int:
        if not self.settings.has_length:
            raise MetalmError(
                "The schedule needs the length of the run. Set trainer.max_steps, max_epochs or max_tokens."
            )
        return self._length.total_steps

    @property
    def stage_starts(self) -> Sequence[int]:
        """Each stage's first step."""
        if len(self._stages) == 1:
            return [0]
        if not self.settings.has_length:
            raise MetalmError(
                "data.stages and data.metadata.cooldown are shares of the run, which has no length. "
                "Give the Trainer, or train_dataloader, max_steps, max_epochs or max_tokens."
            )
        return self._length.stage_starts

    def require_steps_in_each_stage(self) -> None:
        if len(self._stages) == 1:
            return
        for number, (first, stop) in enumerate(itertools.pairwise([*self.stage_starts, self.total_steps])):
            if first == stop and self._stages[number].share:
                raise MetalmError(
                    f"Stage {number + 1} of {len(self._stages)} gets none of the run's {self.total_steps} steps. "
                    "Make the run longer, or change the shares in data.stages or data.metadata.cooldown."
                )

    def tokens_per_step(self, stage: int) -> float:
        """The mean text tokens of a stage's steps, from a sample."""
        # With these starts, every step is in this stage.
        stage_starts = [0 if number <= stage else math.inf for number in range(len(self._stages))]
        count = min(max(_ROWS_SAMPLED // self.rows_per_step(0), 8), _STEPS_SAMPLED)
        for step in itertools.islice(self._all_steps(stage_starts), count):
            last = step.after
            if last.epoch >= _EPOCHS_PLANNED_AHEAD:
                break
        return last.text_tokens / last.steps

    @functools.cached_property
    def _length(self) -> _Length:
        settings = self.settings
        most = math.inf if settings.max_steps is None else settings.max_steps
        if settings.max_epochs is not None:
            most = min(most, self._steps_of_epochs(settings.max_epochs, most))
        if settings.max_tokens is None:
            return _Length(int(most), self._starts_for(int(most)))

        # Only in a mixture do the stages differ in their tokens per step.
        shares = [stage.share for stage in self._stages] if self._order.is_endless else [1.0]
        mean_tokens = sum(share * self.tokens_per_step(stage) for stage, share in enumerate(shares))
        total = int(min(most, math.ceil(settings.max_tokens / mean_tokens)))
        if total * self.rows_per_step(0) > _ROWS_WALKED:
            return _Length(total, self._starts_for(total))
        total = self._walked_total(self._starts_for(total))
        starts = self._starts_for(total)
        if len(shares) > 1:
            # The stages' weights decide how many steps the tokens take, so moving a stage may move the end.
            total = self._walked_total(starts)
        return _Length(total, starts)

    def _walked_total(self, starts: Sequence[int]) -> int:
        """The run's steps, counted by planning each one until a limit is reached."""
        return next(step.after.steps for step in self._all_steps(starts) if self.settings.ends_at(step.after))

    def _starts_for(self, total: int) -> list[int]:
        """Each stage's first step in a run of `total` steps."""
        shares = [stage.share for stage in self._stages]
        starts = [0]
        for stage in range(1, len(shares)):
            remaining_share = math.fsum(shares[stage:])
            starts.append(total - round(remaining_share * total))
        return starts

    def _steps_of_epochs(self, epochs: int, enough: float) -> int:
        """The steps of so many epochs, or a count of at least `enough`.

        Sixteen epochs are planned from the last change of accumulation, and their mean length stands for the rest.
        """
        last_change, _ = max(self.settings.accumulation)
        counts: list[int] = []
        while len(counts) < min(epochs, last_change + _EPOCHS_PLANNED_AHEAD):
            counts.append(self._epoch_steps(len(counts)))
            if sum(counts) >= enough:
                return sum(counts)
        mean_steps = sum(counts[last_change:]) / _EPOCHS_PLANNED_AHEAD
        return round(sum(counts) + mean_steps * (epochs - len(counts)))

    def _all_steps(self, stage_starts: Sequence[float]) -> Iterator[Step]:
        cursor = Cursor()
        while True:
            if not self._epoch_steps(cursor.epoch):
                raise MetalmError("trainer.limit_train_batches leaves an epoch without a batch. Raise it.")
            for step in self._steps(cursor, stage_starts):
                yield step
            cursor = step.after

    def _steps(self, start: Cursor, stage_starts: Sequence[float]) -> Iterator[Step]:
        def stage_at(steps: int) -> int:
            return bisect.bisect_right(stage_starts, steps) - 1

        def weights_at(steps: int) -> Weights:
            return self._stages[stage_at(steps)].weights

        epoch = start.epoch
        accumulated = self.settings.accumulated(epoch)
        batches = self._epoch_batches(epoch)
        in_order = dataclasses.replace(start, epoch=self._order_epoch(epoch))
        walk = self._order.walk(in_order, self.rows_per_step(epoch), weights_at)
        cursor = start
        for step, (rows, streams) in zip(range(start.step, self._epoch_steps(epoch)), walk, strict=False):
            batches_left = batches - step * accumulated
            if batches_left < accumulated:
                rows = rows.first(len(rows.sizes) // accumulated * batches_left)
            stage = stage_at(cursor.steps)
            text_tokens = cursor.text_tokens + int(rows.text_tokens.sum())
            cursor = Cursor(
                epoch=epoch, step=step + 1, steps=cursor.steps + 1, text_tokens=text_tokens, streams=streams
            )
            if batches_left <= accumulated:
                cursor = self.start_of_epoch(cursor, epoch + 1)
            yield Step(rows, stage, cursor)

    def _epoch_batches(self, epoch: int) -> int:
        whole = self.planned_steps(epoch) * self.settings.accumulated(epoch)
        limit = self.settings.batches_per_epoch
        return min(whole, limit) if isinstance(limit, int) else int(whole * limit)

    def _epoch_steps(self, epoch: int) -> int:
        return math.ceil(self._epoch_batches(epoch) / self.settings.accumulated(epoch))

    def _order_epoch(self, epoch: int) -> int:
        return 0 if self.settings.repeats_first_epoch else epoch
