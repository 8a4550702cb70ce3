"""Refuse to resume a run with another model or other settings, which the checkpoint would replace in silence."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch

from datamodules.errors import MetalmError
from datamodules.redaction import shareable, without_secrets
from lightning_modules.network.embeddings import plain_name
from lightning_modules.network.peft_folders import files_digest, find_base, find_file
from lightning_modules.training.arguments import plain_values

# They say how the model is loaded, computed or decoded, so a resumed run may change them.
_FREE_ON_RESUME = {
    "activation_checkpointing",
    "compile",
    "save_frozen_weights",
    "trust_remote_code",
    "allow_pickle",
    "loss",
    "beams",
    "generation",
}
# These options of an optimizer follow the device.
_KERNEL_OPTIONS = ("fused", "foreach", "capturable")
_SAMPLED_VALUES = 256


@dataclass(frozen=True)
class Origin:
    """Digests of where a module's first weights came from. None is unknown, or does not apply."""

    files: str | None = None  # Of the model that `name_or_path` names.
    checkpoint: str | None = None  # Of the weights that `load_from_checkpoint` read.
    earlier_checkpoint: str | None = None  # What the run which saved those weights had itself been loaded from.

    @classmethod
    def of_named_model(cls, settings: Mapping[str, Any]) -> "Origin":
        files = _model_files(settings["name_or_path"], settings["pretrained"]) if settings["name_or_path"] else []
        return cls(files_digest(files) if files else None)

    @classmethod
    def of_loaded(cls, checkpoint: Mapping[str, Any]) -> "Origin":
        """Training moves nearly every value of a tensor, so a few of each tell two checkpoints apart."""
        digest = hashlib.sha256()
        for weight in filter(torch.is_tensor, checkpoint["state_dict"].values()):
            digest.update(weight.flatten()[:_SAMPLED_VALUES].cpu().float().numpy().tobytes())
        saved = cls(**checkpoint["metalm"]["origin"])
        return cls(saved.files, digest.hexdigest(), saved.checkpoint)


def _model_files(name: str, with_weights: bool) -> list[Path]:
    """The config and the weights that are loaded. A Hub model's cache may also hold them in other formats."""
    base = find_base(name)
    config = find_file(name, "config.json" if base is None else "adapter_config.json")
    if config is None:
        return []
    if base is not None:
        return [*_model_files(base, with_weights), config, *sorted(config.parent.glob("adapter_model.*"))]
    weights = sorted(config.parent.glob("model*.safetensors")) or sorted(config.parent.glob("pytorch_model*.bin"))
    return [config, *weights] if with_weights else [config]


def may_have_moved(old: str | None, new: str | None) -> bool:
    """Without digests, only the last parts of the two names can say that they are one model."""
    return bool(old and new) and shareable(os.path.abspath(str(old))) == shareable(os.path.abspath(str(new)))


def require_same_model(checkpoint: Mapping[str, Any], module: Any, origin: Origin) -> Origin:
    """Compare the settings and the first weights. Gives the origin of the run that is resumed."""
    own = checkpoint["metalm"]
    saved = {name: value for name, value in own["settings"].items() if name not in _FREE_ON_RESUME}
    old_name = saved.pop("name_or_path")
    new_name = module.settings["name_or_path"]
    # A function is compared by what it builds. Earlier releases took a class in a config for one.
    for name in ("optimizer", "lr_scheduler"):
        if saved.get(name) == {"callable": "partial"}:
            del saved[name]
    if saved["learning_rate"] is None:
        del saved["learning_rate"]
    if _adapts_the_same_layers(checkpoint, module):
        saved["lora"] = saved["lora"] | {"targets": module.settings["lora"]["targets"]}
    require_unchanged(_prefixed(saved), _prefixed(module.settings))
    old = Origin(**own["origin"])
    if old.files and origin.files and old.files != origin.files:
        raise _refusal(f"model.name_or_path is {new_name!r}, whose files are not those of {old_name!r} as it was")
    if not (old.files and origin.files) and not may_have_moved(old_name, new_name):
        require_unchanged({"model.name_or_path": old_name}, {"model.name_or_path": new_name})
    if old.checkpoint and origin.checkpoint and old.checkpoint not in (origin.checkpoint, origin.earlier_checkpoint):
        raise _refusal("the model was loaded from another checkpoint than this run began with")
    return Origin(old.files or origin.files, old.checkpoint)


def require_unchanged(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """What only one side has is not compared: a later release, or later code of the user's, may have added it."""
    saved = without_secrets(saved)
    now = without_secrets(now)
    changed = [name for name in saved if name in now and _as_text(saved[name]) != _as_text(now[name])]
    if changed:
        raise _refusal("; ".join(f"{name} was {saved[name]!r} and is {now[name]!r}" for name in changed))


def optimizers_as_built(trainer: L.Trainer) -> dict[str, Any]:
    """What a user's functions made, which no setting records. Call it before a checkpoint's state is restored."""
    built: dict[str, Any] = {}
    for number, optimizer in enumerate(trainer.optimizers):
        name = f"optimizer {number + 1}" if number else "the optimizer"
        built[name] = type(optimizer).__name__.removeprefix("XLA")
        for place, group in enumerate(optimizer.param_groups):
            options = plain_values(group | {"lr": group.get("initial_lr", group.get("lr"))})
            where = f" in group {place + 1}" if place else ""
            left_out = ("params", "param_names", "initial_lr", *_KERNEL_OPTIONS)
            built |= {f"{name}'s {key}{where}": value for key, value in options.items() if key not in left_out}
    for number, config in enumerate(trainer.lr_scheduler_configs):
        name = f"scheduler {number + 1}" if number else "the scheduler"
        built[name] = type(config.scheduler).__name__
        for key, value in config.scheduler.state_dict().items():
            if not key.startswith("_") and key != "base_lrs":
                built |= plain_values({f"{name}'s {key}": dict(value) if isinstance(value, dict) else value})
    return built


def _adapts_the_same_layers(checkpoint: Mapping[str, Any], module: Any) -> bool:
    """A target that matched no layer may be removed, although a released run was allowed to have one."""
    if not (module.settings["lora"] and checkpoint["metalm"]["settings"]["lora"]):
        return False
    now = {plain_name(name) for name, _ in module.named_parameters() if ".lora_" in name}
    return now == {plain_name(name) for name in checkpoint["state_dict"] if ".lora_" in name}


def _prefixed(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {f"model.{name}": value for name, value in settings.items()}


def _as_text(value: Any) -> str:
    """A tuple then equals a list, 1 equals 1.0, and NaN equals itself."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def _refusal(change: str) -> MetalmError:
    return MetalmError(
        f"Cannot resume: {change}.\n"
        "Undo the change, give the run a new name, or start a new run from an export of the checkpoint."
    )
