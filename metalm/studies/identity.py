"""A run's identity: the settings and data that decide its weights. A stored run is reused only if they match."""

import hashlib
import json
import pydoc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec
from jsonargparse import Namespace
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, GradientAccumulationScheduler, Timer

from datamodules.errors import MetalmError
from datamodules.metadata.config import without_misspellings
from datamodules.redaction import without_secrets
from datamodules.store.cache import local_folder
from lightning_modules.models.loading import files_digest
from lightning_modules.saving.history import may_have_moved
from lightning_modules.settings import OPTIMIZER_DEFAULTS, REPLACE_WEIGHTS

_CHANGE_TRAINING = (*REPLACE_WEIGHTS, BaseFinetuning, EarlyStopping, GradientAccumulationScheduler, Timer)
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
# Identities of format 1 include these. They do not affect the weights, so they are not compared.
_NO_PART_OF_TRAINING = ("evaluation", "trainer.limit_val_batches", "model.trust_remote_code", "model.allow_pickle")
# Identities of format 1 lack these, which count as None there.
_UNUSED_IN_FORMAT_1 = dict.fromkeys(
    ["branch_from", "data.mixture", "data.stages", "trainer.max_tokens", "model.lr_scheduler"]
)
_MODEL_FILES = "model folder's content"
_UNSET = "choice of settings that are left to the optimizer"
_DEFAULTS = json.loads(json.dumps({f"model.{name}": value for name, value in OPTIMIZER_DEFAULTS.items()}))


def model_identity(config: Namespace, known: dict[Any, str]) -> dict[str, Any]:
    """A model's folder or checkpoint is identified by a digest, so it may be moved. `known` caches the digests."""
    model = config.model
    identity = {f"model.{name}": value for name, value in model.init_args.as_dict().items()}
    identity |= {f"model.{name}": value for name, value in (model.get("dict_kwargs") or {}).items()}
    identity[_UNSET] = [name for name in _DEFAULTS if identity.get(name) is None]
    name = local_folder(model.init_args.get("name_or_path"))
    if name and Path(name).is_dir():
        pretrained = model.init_args.get("pretrained", True)
        key = (str(name), pretrained)
        if key not in known:
            known[key] = _folder_digest(Path(name), with_weights=pretrained)
        identity[_MODEL_FILES] = known[key]
    origin = config.branch_from
    if origin and origin not in known:
        known[origin] = _checkpoint_digest(origin)
    identity["branch_from"] = known[origin] if origin else None
    return {"model.class_path": _class_name(model.class_path)} | identity


def run_identity(config: Namespace, model: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    identity = {
        **model,
        **{f"trainer.{name}": config.trainer.get(name) for name in _TRAINER_SETTINGS},
        "trainer.callbacks": _training_callbacks(config.trainer.get("callbacks")),
        "data.class_path": _class_name(config.data.class_path),
        **{key.removeprefix("the "): value for key, value in data.items()},
    }
    return without_secrets(json.loads(json.dumps(identity, default=str)))


def require_same_run(stored: Mapping[str, Any], current: Mapping[str, Any], url: str) -> None:
    """A setting that a later release added is not in `stored`, and so is not compared."""
    stored = without_misspellings(without_secrets(stored), "data.metadata.")
    for key, value in (_UNUSED_IN_FORMAT_1 | stored).items():
        if key in _NO_PART_OF_TRAINING or current.get(key) == value:
            continue
        if _DEFAULTS.get(key) == value and current.get(key) is None and _UNSET not in stored:
            continue  # Beside a user's optimizer, earlier releases wrote the default for a setting that was not given.
        if key == "model.name_or_path" and _is_moved(stored, current):
            continue
        raise MetalmError(
            f"{url} is from a run with another {key}. Undo the change, or give the experiment a new name."
        )


def _training_callbacks(callbacks: Namespace | list[Namespace] | None) -> list[dict[str, Any]]:
    """Those that are known to change the weights. The others may come and go."""
    if not callbacks:
        return []
    listed = callbacks if isinstance(callbacks, list) else [callbacks]
    kinds: list[Any] = [pydoc.locate(callback.class_path) for callback in listed]
    return [
        callback.as_dict()
        for callback, kind in zip(listed, kinds, strict=True)
        if isinstance(kind, type) and issubclass(kind, _CHANGE_TRAINING)
    ]


def _checkpoint_digest(url: str) -> str:
    try:
        with fsspec.open(url, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise MetalmError(f"branch_from: cannot read {url}: {error}. Give the path of a .ckpt file.") from error


def _is_moved(stored: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    if _MODEL_FILES in stored:
        return stored[_MODEL_FILES] == current.get(_MODEL_FILES)
    # Format 1 has only the path to go by.
    return _MODEL_FILES in current and may_have_moved(stored["model.name_or_path"], current["model.name_or_path"])


def _folder_digest(folder: Path, with_weights: bool) -> str:
    patterns = ["config.json", "*.safetensors", "pytorch_model*.bin"] if with_weights else ["config.json"]
    return files_digest(sorted(path for pattern in patterns for path in folder.glob(pattern)))


def _class_name(path: str) -> str:
    """Our own classes by their public name, since their modules may move."""
    is_ours = path.partition(".")[0] in ("metalm", "lightning_modules", "datamodules")
    return f"metalm.{path.rpartition('.')[2]}" if is_ours else path
