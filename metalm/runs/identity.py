"""The identity of the run that a config describes, without building its model or its Trainer."""

import functools
import hashlib
import pydoc
from pathlib import Path
from typing import Any

import fsspec
from jsonargparse import Namespace
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, GradientAccumulationScheduler, Timer

from datamodules.errors import MetalmError
from datamodules.identity import MODEL_DIGEST, RunIdentity
from datamodules.store.cache import local_folder
from lightning_modules.models.loading import files_digest
from lightning_modules.settings import OPTIMIZER_DEFAULTS, REPLACE_WEIGHTS

_TRAINER_SETTINGS = (
    "max_steps",
    "max_epochs",
    "max_tokens",
    "min_steps",
    "min_epochs",
    "accumulate_grad_batches",
    "precision",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "overfit_batches",
)
# Lightning's other callbacks, and all of ours, only watch a run, so they may come and go.
_CHANGE_TRAINING = (*REPLACE_WEIGHTS, BaseFinetuning, EarlyStopping, GradientAccumulationScheduler, Timer)
_OUR_PACKAGES = ("metalm", "callbacks", "lightning_modules", "datamodules")


def config_identity(config: Namespace) -> RunIdentity:
    """The model, the Trainer's options and the classes. `Pipeline.identity` gives the rest, that of the data."""
    trainer = {name: config.trainer.get(name) for name in _TRAINER_SETTINGS}
    trainer |= _callbacks(config.trainer.get("callbacks"))
    checkpoint = config.get("branch_from")
    others = {
        "data.class_path": _class_name(config.data.class_path),
        "branch_from": _checkpoint_digest(checkpoint) if checkpoint else None,
    }
    return _model_identity(config.model) | others | RunIdentity.of_settings("trainer", trainer)


def _model_identity(model: Namespace) -> RunIdentity:
    undeclared = model.get("dict_kwargs") or {}
    settings = model.init_args.as_dict() | undeclared
    if isinstance(settings.get("optimizer"), str):
        unset = [name for name in OPTIMIZER_DEFAULTS if name in settings and settings[name] is None]
        settings |= {name: OPTIMIZER_DEFAULTS[name] for name in unset}
    settings = {"class_path": _class_name(model.class_path), "dict_kwargs": sorted(undeclared)} | settings
    identity = RunIdentity.of_settings("model", settings).without("model.trust_remote_code", "model.allow_pickle")
    return identity | {MODEL_DIGEST: _folder_digest(settings.get("name_or_path"), settings.get("pretrained", True))}


def _callbacks(callbacks: Namespace | list[Namespace] | None) -> dict[str, list[dict[str, Any]]]:
    """Those that may change the weights, with their arguments. Nothing is known of a user's own, so it counts."""
    stock = []
    users = []
    for callback in [callbacks] if isinstance(callbacks, Namespace) else callbacks or []:
        cls = pydoc.locate(callback.class_path)
        if isinstance(cls, type) and issubclass(cls, _CHANGE_TRAINING):
            stock.append(callback.as_dict())
        elif not _is_from_library(cls):
            users.append(callback.as_dict())
    return {"callbacks": stock, "user_callbacks": users}


def _is_from_library(cls: object) -> bool:
    return getattr(cls, "__module__", "").partition(".")[0] in (*_OUR_PACKAGES, "lightning")


def _class_name(path: str) -> str:
    """Our own classes go by their public names, since their modules may move."""
    return f"metalm.{path.rpartition('.')[2]}" if path.partition(".")[0] in _OUR_PACKAGES else path


def _folder_digest(name: str | None, with_weights: bool) -> str | None:
    """None for a model on the Hub, which goes by its name."""
    folder = local_folder(name)
    if not folder or not Path(folder).is_dir():
        return None
    patterns = ["config.json", "*.safetensors", "pytorch_model*.bin"] if with_weights else ["config.json"]
    paths = sorted(path.absolute() for pattern in patterns for path in Path(folder).glob(pattern))
    return _stamped_files_digest(tuple((path, path.stat().st_ctime_ns) for path in paths))


@functools.cache
def _stamped_files_digest(files: tuple[tuple[Path, int], ...]) -> str:
    """Each arm of an experiment asks for the same files. The stamps make a rewritten file miss the cache."""
    return files_digest(path for path, _ in files)


def _checkpoint_digest(url: str) -> str:
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        return _stamped_url_digest(url, filesystem.ukey(path))
    except OSError as error:
        raise MetalmError(f"branch_from: cannot read {url}: {error}. Give the path of a .ckpt file.") from error


@functools.cache
def _stamped_url_digest(url: str, stamp: str) -> str:
    with fsspec.open(url, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
