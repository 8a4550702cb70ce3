"""What a user sees of a run: its progress, and a validation at its end."""

from typing import Any

import lightning as L
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_modules.lightning_internals import swap_validation_seconds
from lightning_modules.metrics import ends_step


class Progress(TQDMProgressBar):
    """Shows the latest training and validation loss."""

    @property
    def total_train_batches(self) -> int | float:
        """Includes the batches done before a resume. Lightning's total leaves them out, though its count has them."""
        trainer = self.trainer
        if trainer.max_steps < 0:
            return trainer.num_training_batches
        loop = trainer.fit_loop.epoch_loop
        done = loop.batch_progress.current.completed if loop.restarting else 0
        left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
        return min(trainer.num_training_batches, done + left)

    def get_metrics(self, trainer: L.Trainer, pl_module: L.LightningModule) -> dict[str, Any]:
        shown = super().get_metrics(trainer, pl_module)
        shown.pop("v_num", None)  # The last four letters of the run's name.
        loss = trainer.callback_metrics.get("val/loss")
        return shown if loss is None or not loss.is_cpu else shown | {"val_loss": float(loss)}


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
