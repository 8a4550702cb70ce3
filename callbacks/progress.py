"""What a user sees of a run: what it trains on, and its progress."""

import math
import sys
import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
import yaml
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_info
from tqdm import tqdm

from callbacks.schedule import planned_steps
from datamodules.base import DataModule
from datamodules.errors import printable
from datamodules.files import write_file
from datamodules.lightning_internals import batches_before_resuming
from datamodules.redaction import without_secrets
from datamodules.trainer_view import device_count
from lightning_modules.base import TaskModule

SECONDS_BETWEEN_LINES = 60


def shows_text(trainer: L.Trainer) -> bool:
    return trainer.is_global_zero and any(isinstance(logger, TensorBoardLogger) for logger in trainer.loggers)


def log_text(trainer: L.Trainer, name: str, text: str) -> None:
    """Write to TensorBoard as an indented block, since it would render Markdown and HTML otherwise."""
    block = "\n".join(f"    {line}" for line in text.splitlines())
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger) and trainer.is_global_zero:
            logger.experiment.add_text(name, block, trainer.global_step)


class RunRecord(L.Callback):
    """Say what a run is as it starts. Write its settings and a batch to TensorBoard, and its YAML to its folder."""

    def __init__(self) -> None:
        self.config: str | None = None  # The command line's YAML without its secrets, where there is one.

    def on_train_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        data = trainer.datamodule
        # Every rank takes part in finding the folder.
        folder = trainer.log_dir if trainer.loggers or trainer.checkpoint_callbacks else None
        if not (trainer.is_global_zero and isinstance(data, DataModule) and isinstance(pl_module, TaskModule)):
            return
        rank_zero_info(printable(_overview(trainer, pl_module, data, folder)))
        if self.config and trainer.loggers:
            write_file(f"{folder}/config.yaml", self.config.encode())
        if not shows_text(trainer):
            return
        sources = {f"data.{role}": str(each) for role, each in data.sources.items() if isinstance(each, str | Path)}
        model = {f"model.{name}": value for name, value in pl_module.settings.items()}
        settings = without_secrets(model | sources | data.pipeline.fixed_settings())
        log_text(trainer, "config", self.config or yaml.safe_dump(settings, sort_keys=False))
        loader = trainer.train_dataloader
        log_text(trainer, "sample_batch", repr(data.show(loader[loader.start.step * loader.accumulation])))


def _overview(trainer: L.Trainer, module: TaskModule, data: DataModule, folder: str | None) -> str:
    device = trainer.strategy.root_device
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    model = f"{module.settings.name_or_path or module.model.config.model_type}"
    parameters = module.model.num_parameters()
    trainable = sum(weight.numel() for weight in module.model.parameters() if weight.requires_grad)
    model += f", {parameters:,} parameters" + (f", of which {trainable:,} train" if trainable < parameters else "")
    splits = {role: data.pipeline.split(role) for role in ("train", "validation")}
    tokens = [f"{split.table.total('text_tokens'):,} {role} tokens" for role, split in splits.items() if split]
    steps = planned_steps(trainer)
    epoch_steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    length = "until it is stopped" if steps is None else f"{steps:,} steps"
    lines = {
        "Device": f"{device_count(trainer)} x {device_name}, {trainer.precision}",
        "Model": model,
        "Data": ", ".join(tokens),
        "Length": f"{length}, {epoch_steps:,} in an epoch",
        "Folder": folder,
        "Start": trainer.ckpt_path and f"step {trainer.global_step:,}, from {trainer.ckpt_path}",
    }
    return "\n".join(f"{label + ':':<8}{text}" for label, text in lines.items() if text)


class Progress(TQDMProgressBar):
    """Shows the latest training and validation loss."""

    @property
    def total_train_batches(self) -> int | float:
        """Includes the batches done before a resume. Lightning's total leaves them out, though its count has them."""
        trainer = self.trainer
        if trainer.max_steps < 0:
            return trainer.num_training_batches
        left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
        return min(trainer.num_training_batches, batches_before_resuming(trainer) + left)

    def get_metrics(self, trainer: L.Trainer, pl_module: L.LightningModule) -> dict[str, Any]:
        shown = super().get_metrics(trainer, pl_module)
        shown.pop("v_num", None)  # The last four letters of the run's name.
        loss = trainer.callback_metrics.get("val/loss")
        return shown if loss is None or not loss.is_cpu else shown | {"val_loss": float(loss)}


def can_redraw() -> bool:
    """Whether output goes to a terminal or to a notebook."""
    return sys.stdout.isatty() or "ipykernel" in type(sys.stdout).__module__ or "google.colab" in sys.modules


class ProgressLines(Progress):
    """For a file or a pipe, where a bar would be repeated for every batch: a line a minute, and a last one."""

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
        self._batches = self._batches_before = batches_before_resuming(trainer)

    def on_train_batch_end(
        self, trainer: L.Trainer, module: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batches = batch_idx + 1
        if self._is_time():
            self._write(self._training_line(trainer))

    def on_train_end(self, *_: Any) -> None:
        if self._batches:
            self._write(self._training_line(self.trainer))

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: L.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._is_time():
            activity = "Testing" if trainer.testing else "Predicting" if trainer.predicting else "Validation"
            self._write(f"{activity}: {batch_idx + 1:,} batches")

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def print(self, *values: Any, sep: str = " ", **options: Any) -> None:
        """A module's `print` comes here."""
        print(*values, sep=sep, **options)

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
