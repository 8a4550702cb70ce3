"""Progress for a file or a scheduler's log, where a bar would leave a copy of itself for every batch."""

import sys
import time
from typing import Any

import lightning as L
from tqdm import tqdm

from callbacks.progress import Progress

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
