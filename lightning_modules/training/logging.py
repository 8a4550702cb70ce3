"""Log numbers that are already on the host."""

from collections.abc import Mapping

import lightning as L
import torch


def ends_step(trainer: L.Trainer, batch_idx: int) -> bool:
    """Whether this batch is the last of its optimizer step."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


def logs_now(trainer: L.Trainer, batch_idx: int) -> bool:
    """For `on_train_batch_end`: whether a step has just ended that should be logged. The last one always is."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    step = trainer.global_step
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    is_last_step = step == trainer.max_steps or ends_last_epoch
    return ends_step(trainer, batch_idx) and every > 0 and (step % every == 0 or is_last_step)


def log_scalars(trainer: L.Trainer, values: Mapping[str, float]) -> None:
    """`LightningModule.log` would send each number to the device and read it back, which XLA has to compile."""
    trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in values.items()})
    if "train/loss" in values:
        trainer.progress_bar_metrics["loss"] = values["train/loss"]
    for logger in trainer.loggers:
        logger.log_metrics(dict(values), step=trainer.global_step)
