"""Make a resumed run's logs read as those of an unbroken run."""

import csv
import warnings
from collections.abc import Iterable

import fsspec
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_modules.lightning_internals import close_csv, reopen_tensorboard
from lightning_modules.saving.checkpoint import read_index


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
