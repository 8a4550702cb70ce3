"""The default logger, and how a resumed run's logs come to read as those of an unbroken run."""

import csv
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import fsspec
import lightning as L
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from datamodules.errors import log
from datamodules.files import resolve_url
from datamodules.lightning_internals import close_csv, reopen_tensorboard
from lightning_modules.saving.checkpoint import read_index

_COMPARED = ("train/loss", "val/loss")
_UPLOAD_SECONDS = 120


def is_bucket(url: str | Path) -> bool:
    return not isinstance(resolve_url(str(url))[0], LocalFileSystem)


def default_logger(root: str | Path, run_name: str | None) -> TensorBoardLogger:
    logger_class = BucketLogger if is_bucket(root) else RunLogger
    return logger_class(str(root), name="", version=run_name, default_hp_metric=False)


class RunLogger(TensorBoardLogger):
    """Fills TensorBoard's table of hyperparameters. Lightning does so only along with a made-up point of a metric."""

    @rank_zero_only
    def log_hyperparams(self, params: Any, metrics: dict[str, Any] | None = None, step: int | None = None) -> None:
        from torch.utils.tensorboard.summary import hparams

        super().log_hyperparams(params, metrics, step)
        values = dict(self.hparams)  # type: ignore[arg-type]
        if metrics is not None or not values:
            return
        for summary in hparams(_columns(values), dict.fromkeys(_COMPARED, 0)):
            self.experiment._get_file_writer().add_summary(summary)  # `file_writer` is None after a run.
        # Lightning does not overwrite an existing hparams.yaml, and `Tuner` leaves an empty one.
        save_hparams_to_yaml(f"{self.experiment.log_dir}/{self.NAME_HPARAMS_FILE}", values)


class BucketLogger(RunLogger):
    """Writes to a local folder, and copies its files whole. TensorBoard would append events, which buckets cannot."""

    def __init__(self, save_dir: str, **options: Any) -> None:
        super().__init__(save_dir, **options)
        self._staging = Path(tempfile.gettempdir(), f"metalm-events-{uuid.uuid4().hex}")
        self._opening = False  # While Lightning opens the writer, `log_dir` points it at the local folder.
        self._uploaded: dict[Path, int] = {}  # The size that the bucket has of each file.

    @property
    def log_dir(self) -> str:
        return str(self._staging) if self._opening else super().log_dir

    @property
    def root_dir(self) -> str:
        return "" if self._opening else super().root_dir  # Lightning would ask the bucket's client to make it.

    @property
    def experiment(self) -> Any:
        self._opening = True
        try:
            return super().experiment
        finally:
            self._opening = False

    @rank_zero_only
    def save(self) -> None:
        """Do nothing. Lightning calls this after each logged step, and would ask the bucket for hparams.yaml."""

    @rank_zero_only
    def upload(self) -> None:
        if self._staging.exists():
            self.experiment.flush()
        self._copy_files()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        super().finalize(status)
        if self._copy_files():
            shutil.rmtree(self._staging, ignore_errors=True)

    def _copy_files(self) -> bool:
        """Whether the bucket now has them all. A failure does not end the run, and the next upload makes it good."""
        filesystem, folder = resolve_url(self.log_dir)
        for file in filter(Path.is_file, self._staging.rglob("*")):
            size = file.stat().st_size
            if size == self._uploaded.get(file):
                continue
            try:
                filesystem.pipe_file(f"{folder}/{file.relative_to(self._staging)}", file.read_bytes())
            except Exception as error:  # Each bucket's client has exceptions of its own.
                log.warning("Cannot copy TensorBoard's events from %s to %s: %s", self._staging, self.log_dir, error)
                return False
            self._uploaded[file] = size
        return True


class Uploading(L.Callback):
    """Have a `BucketLogger` copy its events at intervals, and with each checkpoint."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._due = time.monotonic() + _UPLOAD_SECONDS

    def on_save_checkpoint(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._upload(trainer)
        self._due = 0  # The checkpoint's own step is logged after it is saved.

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if time.monotonic() >= self._due:
            self._upload(trainer)

    def _upload(self, trainer: L.Trainer) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, BucketLogger):
                logger.upload()
        self._due = time.monotonic() + _UPLOAD_SECONDS


def _columns(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """
    >>> _columns({"lora": {"rank": 8, "targets": ["q"]}})
    {'lora/rank': 8, 'lora/targets': "['q']"}
    """
    columns: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            columns |= _columns(value, f"{prefix}{name}/")
        else:
            columns[f"{prefix}{name}"] = value if isinstance(value, bool | int | float) else str(value)
    return columns


def carry_on_logs(loggers: Iterable[Logger], step: int) -> None:
    """Keep what was logged up to `step`, and drop the rest: a killed process may have logged steps that are redone."""
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            reopen_tensorboard(logger, purge_step=step + 1)
        elif isinstance(logger, CSVLogger) and step > 0:
            _keep_rows(logger, step)


def keep_csv_rows(loggers: Iterable[Logger], checkpoint: str) -> None:
    """For a run that is resumed from a given file, and whose logger may be writing to the old folder."""
    for logger in loggers:
        if isinstance(logger, CSVLogger):
            _keep_rows(logger, read_index(checkpoint)["global_step"])


def _keep_rows(logger: CSVLogger, step: int) -> None:
    """A CSVLogger deletes the file that it finds, so a new writer is given the earlier rows."""
    filesystem, path = fsspec.core.url_to_fs(f"{logger.log_dir}/metrics.csv")
    if rank_zero_only.rank != 0 or not filesystem.exists(path):  # type: ignore[attr-defined]
        return
    with filesystem.open(path, "r", newline="") as file:
        # A kill can leave the last row unfinished.
        rows = [row for row in csv.DictReader(file) if row["step"] and int(row["step"]) <= step]
    close_csv(logger)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory")
        writer = logger.experiment
    writer.metrics.extend(rows)
    writer.save()
