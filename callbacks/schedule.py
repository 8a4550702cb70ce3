"""Count the text tokens that a run has trained on, and end it at `trainer.max_tokens`."""

from typing import Any

import lightning as L

from datamodules.base import DataModule
from datamodules.errors import MetalmError
from datamodules.lightning_internals import swap_validation_seconds
from datamodules.trainer_view import token_budget
from lightning_modules.metrics import ends_step, log_scalars, logs_now


class TokenBudget(L.Callback):
    """The step that reaches the budget becomes `max_steps` as it begins, so the run ends as any other does."""

    def __init__(self) -> None:
        self._given_max_steps: int | None = None  # While it is replaced.

    def given_max_steps(self, trainer: L.Trainer) -> int:
        return trainer.max_steps if self._given_max_steps is None else self._given_max_steps

    def setup(self, trainer: Any, pl_module: L.LightningModule, stage: str) -> None:
        self._restore(trainer)
        if stage == "fit" and token_budget(trainer) is not None and not isinstance(trainer.datamodule, DataModule):
            raise MetalmError("trainer.max_tokens needs one of metalm's data modules to count them. Use max_steps.")

    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        budget = token_budget(trainer)
        if budget is not None and trainer.datamodule.cursor.text_tokens >= budget:
            self._end_at(trainer, trainer.global_step)

    def on_train_batch_start(self, trainer: Any, pl_module: L.LightningModule, batch: Any, batch_idx: int) -> None:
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
        self._given_max_steps = self.given_max_steps(trainer)
        trainer.fit_loop.epoch_loop.max_steps = step

    def _restore(self, trainer: L.Trainer) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self.given_max_steps(trainer)
        self._given_max_steps = None


def given_max_steps(trainer: Any) -> int:
    """`max_steps` as the user set it."""
    budgets = (callback for callback in trainer.callbacks if isinstance(callback, TokenBudget))
    return next((budget.given_max_steps(trainer) for budget in budgets), trainer.max_steps)


class FinalValidation(L.Callback):
    """Lightning validates after epochs or at intervals, so a run that ends between them would have no final figures."""

    _usual: tuple[Any, Any] | None = None

    def on_train_batch_start(self, trainer: Any, pl_module: L.LightningModule, batch: Any, batch_idx: int) -> None:
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        last_step = trainer.global_step + 1 == trainer.max_steps or (last_epoch and trainer.is_last_batch)
        if last_step and ends_step(trainer, batch_idx):
            self._usual = (trainer.check_val_every_n_epoch, swap_validation_seconds(trainer, None))
            trainer.check_val_every_n_epoch = 1
            trainer.val_check_batch = 1  # Lightning sets this one afresh for the next fit.

    def on_train_end(self, trainer: Any, pl_module: L.LightningModule) -> None:
        if self._usual:
            trainer.check_val_every_n_epoch, seconds = self._usual
            swap_validation_seconds(trainer, seconds)
            self._usual = None

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
