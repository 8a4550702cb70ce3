"""Make each arm and seed its own named run, in whichever logger the config has."""

import hashlib
import sys
from typing import Any

import fsspec
import lightning as L
from jsonargparse import Namespace
from lightning.pytorch.loggers import WandbLogger


def name_loggers(loggers: Any, root: str, arm: str, seed: int) -> None:
    """Change `trainer.logger` of a parsed config in place. Loggers differ in what they call a run's name."""
    experiment = root.rpartition("/")[2]
    listed = loggers if isinstance(loggers, list) else [loggers]
    for logger in listed:
        if not isinstance(logger, Namespace) or "init_args" not in logger:
            continue
        options = logger.init_args
        if "run_name" in options:  # MLflow
            options.run_name = f"{options.run_name or experiment}/{arm}/seed-{seed}"
            if "run_id" in options:
                options.run_id = None
        elif "version" in options and "id" not in options:  # A folder for each name and version: CSV, TensorBoard.
            stem = experiment if options.get("name") in (None, "", "lightning_logs") else options.name
            options.name = f"{stem}/{arm}"
            options.version = f"seed-{seed}"
        elif "name" in options:  # Weights & Biases, Comet, Neptune
            stem = options.name or experiment
            options.name = f"{stem}/{arm}/seed-{seed}"
            if "id" in options:
                _group_and_identify(logger, f"{stem}/{arm}", root)


def _group_and_identify(logger: Namespace, group: str, root: str) -> None:
    """W&B averages the runs of a group, and resumes a run whose id it knows."""
    options = logger.init_args
    _, path = fsspec.core.url_to_fs(root)
    unique_name = f"{options.id or options.version}{path}{options.name}"
    options.id = hashlib.sha256(unique_name.encode()).hexdigest()[:16]
    options.version = None
    if "group" in options:
        options.group = options.group or group
    else:
        logger.dict_kwargs = {"group": group} | (logger.get("dict_kwargs") or {})


def close_loggers(trainer: L.Trainer) -> None:
    """Lightning leaves W&B's run open, and the next logger would write into it."""
    wandb = sys.modules.get("wandb")
    if wandb is not None and any(isinstance(logger, WandbLogger) for logger in trainer.loggers):
        wandb.finish()
