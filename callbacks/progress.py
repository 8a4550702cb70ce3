"""What a user sees of a run: what it trains on, and its progress."""

import sys
import time
from pathlib import Path
from typing import Any

import fsspec
import lightning as L
import yaml
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from tqdm import tqdm

from datamodules.base import DataModule
from datamodules.redaction import without_secrets
from lightning_modules.base import TaskModule


def log_text(trainer: L.Trainer, name: str, text: str) -> None:
    block = "\n".join(f"    {line}" for line in text.splitlines())
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger) and trainer.is_global_zero:
            logger.experiment.add_text(name, block, trainer.global_step)


class RunRecord(L.Callback):
    """Write the settings and a sample batch to TensorBoard, and the command line's YAML to the run's folder."""

    def __init__(self) -> None:
        self.config: str | None = None  # The command line's YAML without its secrets, where there is one.

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        folder = trainer.log_dir if trainer.loggers else None  # Every rank takes part in finding it.
        if not (trainer.is_global_zero and isinstance(data, DataModule) and isinstance(pl_module, TaskModule)):
            return
        if self.config and folder:
            with fsspec.open(f"{folder}/config.yaml", "w", encoding="utf-8") as file:
                file.write(self.config)
        sources = {f"data.{name}": str(s) for name, s in data.sources.items() if isinstance(s, str | Path)}
        model = {f"model.{name}": value for name, value in pl_module.settings.items()}
        settings = without_secrets(model | sources | data.pipeline.fixed_settings())
        log_text(trainer, "config", self.config or yaml.safe_dump(settings, sort_keys=False))
        loader: Any = trainer.train_dataloader
        log_text(trainer, "sample_batch", repr(data.show(loader[loader.start.step * loader.accumulation])))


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


SECONDS_BETWEEN_LINES = 60


def can_redraw() -> bool:
    """Whether output goes to a terminal or to a notebook."""
    return sys.stdout.isatty() or "ipykernel" in type(sys.stdout).__module__ or "google.colab" in sys.modules


class ProgressLines(Progress):
    """Writes a line a minute, and one when training ends. It draws no bars."""

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._last_line = self._epoch_began = time.monotonic()
        self._batches_before = 0
        self._batches = 0

    @property
    def is_disabled(self) -> bool:
        return True

    def on_train_epoch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self._epoch = trainer.current_epoch
        self._total = self.total_train_batches
        self._epoch_began = time.monotonic()
        self._batches_before = trainer.fit_loop.epoch_loop.batch_progress.current.completed

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._batches = batch_idx + 1
        if self._is_time():
            self._write(self._training_line(trainer))

    def on_train_end(self, *_: Any) -> None:
        if self._batches:
            self._write(self._training_line(self.trainer))

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._scored("Validation", batch_idx)

    def on_test_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._scored("Testing", batch_idx)

    def on_predict_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._scored("Predicting", batch_idx)

    def print(self, *values: Any, sep: str = " ", **options: Any) -> None:
        """A module's `print` comes here."""
        print(*values, sep=sep, **options)

    def _scored(self, activity: str, index: int) -> None:
        if self._is_time():
            self._write(f"{activity}: {index + 1:,} batches")

    def _training_line(self, trainer: L.Trainer) -> str:
        metrics = self.get_metrics(trainer, trainer.lightning_module)
        return tqdm.format_meter(
            self._batches,
            self._total,
            time.monotonic() - self._epoch_began,
            prefix=f"Epoch {self._epoch}",
            ascii=True,
            postfix=", ".join(f"{name}={value:.4g}" for name, value in metrics.items() if isinstance(value, float)),
            initial=self._batches_before,
        )

    def _is_time(self) -> bool:
        return time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES

    def _write(self, line: str) -> None:
        self._last_line = time.monotonic()
        if self.is_enabled:
            print(line, flush=True)
