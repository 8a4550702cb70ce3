"""Record what a run trains on."""

from pathlib import Path
from typing import Any

import fsspec
import lightning as L
import yaml

from callbacks.tensorboard_text import log_text
from datamodules.base import DataModule
from datamodules.redaction import without_secrets
from lightning_modules.base import TaskModule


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
