"""What `metalm.Trainer` adds to Lightning's arguments: a logger, callbacks and a length."""

from collections.abc import Mapping
from typing import Any

import lightning as L
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from callbacks.checkpointing.checkpoints import Checkpoints
from callbacks.checkpointing.stopping import StopPredicting
from callbacks.progress import FinalValidation, Progress
from callbacks.progress_lines import ProgressLines, can_redraw
from callbacks.run_record import RunRecord
from callbacks.throughput import Throughput
from callbacks.token_budget import TokenBudget
from callbacks.xla_report import XLAReport
from datamodules.errors import MetalmError
from datamodules.files import resolve_url
from metalm.run_logger import BucketLogger, RunLogger, Uploading

# These are on by default here, and Lightning refuses `barebones` beside them.
_BAREBONES = {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 0}


def with_our_defaults(given: Mapping[str, Any], run_name: str | None) -> dict[str, Any]:
    """The arguments for `lightning.Trainer`."""
    options = dict(given)
    if options["barebones"]:
        options |= _BAREBONES
    elif options["logger"] is None or options["logger"] is True:
        root = options["default_root_dir"]
        kind = BucketLogger if _is_bucket(root) else RunLogger
        options["logger"] = kind(root, name="", version=run_name, default_hp_metric=False)
    elif type(options["logger"]) is TensorBoardLogger and _is_bucket(options["logger"].save_dir):
        raise MetalmError("A TensorBoardLogger loses points in a bucket. Leave trainer.logger out, and ours is used.")
    if options["check_val_every_n_epoch"] is None and not isinstance(options["val_check_interval"], int):
        options["check_val_every_n_epoch"] = 1
    has_token_budget = options.pop("max_tokens") is not None
    if options["max_epochs"] is None and options["max_steps"] < 0:
        options["max_epochs"] = -1 if has_token_budget else max(options["min_epochs"] or 1, 1)
    options["callbacks"] = _callbacks(options)
    return options


def _is_bucket(root: Any) -> bool:
    return not isinstance(resolve_url(str(root))[0], LocalFileSystem)


def _callbacks(options: Mapping[str, Any]) -> list[L.Callback]:
    """The user's, and those of ours that they do not replace."""
    given = options["callbacks"]
    given = [given] if isinstance(given, L.Callback) else list(given or ())
    ours: list[L.Callback] = [Throughput(), RunRecord(), FinalValidation(), StopPredicting()]
    if getattr(options["accelerator"], "device_type", None) == "xla":
        ours.append(XLAReport())
    if isinstance(options["logger"], BucketLogger):
        ours.append(Uploading())
    if options["enable_checkpointing"]:
        ours.append(Checkpoints())
    if options["enable_progress_bar"] and not any(isinstance(callback, ProgressBar) for callback in given):
        ours.append(Progress() if can_redraw() else ProgressLines())
    kept = [own for own in ours if not any(isinstance(callback, type(own)) for callback in given)]
    # TokenBudget comes first, since the others must know a run's last step when the run begins.
    return [TokenBudget(), *given, *kept]
