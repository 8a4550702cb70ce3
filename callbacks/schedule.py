"""When a run ends, if its length is in tokens, and when it validates."""

import math
import sys
from typing import Any, NamedTuple

import lightning as L
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from datamodules import lightning_internals as internals
from datamodules.base import DataModule
from datamodules.errors import MetalmError
from datamodules.trainer_view import device_count, run_settings, token_budget
from lightning_modules.metrics import ends_run, ends_step, log_scalars, logs_now
from lightning_modules.seq2seq_lm import Seq2SeqLM

# Work is counted in validation batches, and never timed, so that all ranks, and a resumed run, make the same plan.
_TRAINING_BATCH_COST = 3  # The backward pass costs twice the forward pass.
_GENERATING_BATCH_COST = 10
_VALIDATION_SHARE = 0.1
_POINTS = 10
# The loss of fewer rows can be far from that of the whole set, so that the curve would seem to jump at its end.
_LEAST_SAMPLED_ROWS = 16


class TokenBudget(L.Callback):
    """Log the text tokens trained on, and end the run at `trainer.max_tokens`.

    The step that reaches the budget becomes `max_steps` as it begins, so the run ends as any other does.
    """

    def __init__(self) -> None:
        self.replaced_max_steps: int | None = None

    def setup(self, trainer: Any, pl_module: L.LightningModule, stage: str) -> None:
        self._restore(trainer)
        if stage == "fit" and token_budget(trainer) is not None and not isinstance(trainer.datamodule, DataModule):
            raise MetalmError("trainer.max_tokens needs one of metalm's data modules to count them. Use max_steps.")

    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        budget = token_budget(trainer)
        if budget is not None and trainer.datamodule.cursor.text_tokens >= budget:
            self._end_at(trainer, trainer.global_step)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        budget = token_budget(trainer)
        if budget is not None and trainer.datamodule.tokens_after_this_step >= budget:
            self._end_at(trainer, trainer.global_step + 1)

    def on_train_batch_end(
        self, trainer: Any, pl_module: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(trainer.datamodule, DataModule) and logs_now(trainer, batch_idx):
            log_scalars(trainer, {"train/text_tokens": trainer.datamodule.cursor.text_tokens})

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._restore(trainer)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._restore(trainer)

    def _end_at(self, trainer: L.Trainer, step: int) -> None:
        self.replaced_max_steps = given_max_steps(trainer)
        internals.set_max_steps(trainer, step)

    def _restore(self, trainer: L.Trainer) -> None:
        internals.set_max_steps(trainer, given_max_steps(trainer))
        self.replaced_max_steps = None


def given_max_steps(trainer: Any) -> int:
    """`max_steps` as the user set it."""
    replaced = (callback.replaced_max_steps for callback in trainer.callbacks if isinstance(callback, TokenBudget))
    return next((steps for steps in replaced if steps is not None), trainer.max_steps)


def planned_steps(trainer: Any) -> int | None:
    """The steps of the whole run, if it has a length and one of our data modules."""
    is_known = isinstance(trainer.datamodule, DataModule) and run_settings(trainer).has_length
    return trainer.datamodule.total_steps() if is_known else None


class ValidationPass(NamedTuple):
    share: float = 1.0  # Of the validation examples. A pass with a share below 1 does not choose `best.ckpt`.
    generates: bool = True  # Whether a text-to-text model also generates, for its BLEU, chrF and exact match.


def plan_curve(
    steps: int,
    accumulation: int,
    batches: int,
    *,
    generates: bool,
    repeats_data: bool,
    may_sample: bool = True,
    least_batches: int = 1,
) -> dict[int, ValidationPass]:
    """The passes before a run's last one, by step. `batches` is the length of a whole pass, which the last one is.

    A sample has at least `least_batches`. A short run takes fewer points, so that they cost at most a fifth of it.

    >>> curve = plan_curve(1000, 1, 100, generates=False, repeats_data=False)
    >>> list(curve), curve[100].share
    ([0, 100, 200, 300, 400, 500, 600, 700, 800, 900], 0.2)
    """
    whole_cost = batches * (_GENERATING_BATCH_COST if generates else 1)
    budget = _VALIDATION_SHARE * _TRAINING_BATCH_COST * steps * accumulation
    least_batches = min(least_batches, batches)
    affordable = max(int(2 * budget // least_batches), 1)
    budget = max(budget - whole_cost, budget / 2)  # The curve keeps half, however long the last pass is.
    # A pass takes one batch at least, so a very short run has fewer of them.
    count = min(_POINTS, steps, affordable, math.ceil(steps * accumulation / _TRAINING_BATCH_COST))
    if not may_sample:
        count = min(count, int(budget // batches))
    points = [round(number * steps / count) for number in range(count)]
    if count * whole_cost <= budget:
        return dict.fromkeys(points, ValidationPass())
    if count * batches <= budget:
        return dict.fromkeys(points, ValidationPass(generates=False))
    # A run that repeats its data may overfit, so half of its budget goes to whole passes, which can choose best.ckpt.
    whole_count = int(budget / 2 // batches) if repeats_data else 0
    sampled_batches = max((budget - whole_count * batches) // (count - whole_count), least_batches)
    curve = dict.fromkeys(points, ValidationPass(sampled_batches / batches, generates=False))
    for number in range(1, whole_count + 1):
        curve[points[round(number * count / (whole_count + 1))]] = ValidationPass(generates=False)
    return curve


class ValidationSchedule(L.Callback):
    """Validate in full after the last step and, unless the user has a schedule, at the points of `plan_curve`.

    Args:
        is_left_to_us: Whether the Trainer was given neither `val_check_interval` nor `check_val_every_n_epoch`.
    """

    def __init__(self, is_left_to_us: bool) -> None:
        self._is_left_to_us = is_left_to_us
        self._curve: dict[int, ValidationPass] | None = None  # None while Lightning's own schedule applies.
        self._replaced: internals.ValidationTiming | None = None

    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        self._curve = None
        steps = planned_steps(trainer) if self._is_left_to_us and _can_follow_curve(trainer) else None
        batches = internals.reload_validation(trainer) if steps else 0
        if steps and batches:
            rows = trainer.datamodule.spec.batch_size * device_count(trainer)
            self._curve = plan_curve(
                steps,
                trainer.accumulate_grad_batches,
                batches,
                generates=isinstance(pl_module, Seq2SeqLM) and pl_module.generates_to_evaluate,
                repeats_data=steps * trainer.accumulate_grad_batches > trainer.num_training_batches,
                may_sample=isinstance(trainer.limit_val_batches, float) and trainer.limit_val_batches == 1,
                least_batches=math.ceil(_LEAST_SAMPLED_ROWS / rows),
            )

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._curve and trainer.global_step == 0:
            _prepare_pass(trainer, self._curve[0])
            internals.validate_now(trainer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_last = ends_run(trainer)
        if self._curve is None and not is_last:
            return
        # Lightning itself validates when it is told to stop, and that pass is the last.
        may_be_point = ends_step(trainer, batch_idx) and not trainer.should_stop and not is_last
        planned = self._curve.get(trainer.global_step) if self._curve and may_be_point else None
        _prepare_pass(trainer, planned or ValidationPass())
        timing = internals.ValidationTiming(epochs=1, batches=1 if is_last or planned else sys.maxsize, seconds=None)
        replaced = internals.swap_validation_timing(trainer, timing)
        self._replaced = self._replaced or replaced

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        _prepare_pass(trainer, ValidationPass())
        if self._replaced:
            internals.swap_validation_timing(trainer, self._replaced)
        self._curve = self._replaced = None
        internals.log_at_global_step(trainer)  # Or a later `validate` or `test` is logged one step after the last.

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


def _prepare_pass(trainer: Any, planned: ValidationPass) -> None:
    if isinstance(trainer.lightning_module, Seq2SeqLM):
        trainer.lightning_module.evaluates_loss_only = not planned.generates
    if isinstance(trainer.datamodule, DataModule) and trainer.datamodule.validation_share != planned.share:
        trainer.datamodule.validation_share = planned.share
        internals.forget_validation_loaders(trainer)


def _can_follow_curve(trainer: Any) -> bool:
    """Whether a curve is shown anywhere, and nothing of the user's counts on one whole pass after each epoch."""
    if not trainer.loggers or trainer.fast_dev_run or not trainer.enable_validation:
        return False
    has_our_loaders = getattr(type(trainer.datamodule), "val_dataloader", None) is DataModule.val_dataloader
    follows_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
    return has_our_loaders and not follows_plateau and not any(map(_monitors_each_pass, trainer.callbacks))


def _monitors_each_pass(callback: L.Callback) -> bool:
    """Such as `EarlyStopping`, whose patience counts passes. Our `Checkpoints` knows to skip the sampled ones."""
    monitor = getattr(callback, "monitor", None)
    is_ours = isinstance(callback, Checkpoint) and not isinstance(callback, ModelCheckpoint)
    return monitor is not None and not (is_ours and monitor == "val/loss")
