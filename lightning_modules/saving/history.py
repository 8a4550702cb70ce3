"""What a checkpoint records of its run, under the key `metalm`.

A run is not resumed with another model or other settings, which the checkpoint would replace in silence.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning as L
import torch
from torch import Tensor, nn

from datamodules.errors import MetalmError
from datamodules.identity import MODEL_DIGEST, RunIdentity
from datamodules.lightning_internals import attached_trainer
from datamodules.redaction import without_secrets
from datamodules.upgrading import FORMAT_VERSION
from lightning_modules.models.loading import files_digest, find_file
from lightning_modules.models.lora import Adapters
from lightning_modules.models.opening import Opened, model_from_settings
from lightning_modules.models.peft_folders import find_base
from lightning_modules.models.vocabulary import ROWS, plain_name
from lightning_modules.saving import checkpoint as checkpoints
from lightning_modules.saving.model_card import with_outcome
from lightning_modules.settings import Settings
from lightning_modules.subclassing import ConstructorCall, plain_values

if TYPE_CHECKING:
    from transformers import PreTrainedModel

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
class WeightsOrigin:
    """Digests of where a module's first weights came from. None is unknown, or does not apply."""

    files: str | None = None  # Of the model that `name_or_path` names.
    checkpoint: str | None = None  # Of the weights that `load_from_checkpoint` read.
    earlier_checkpoint: str | None = None  # What the run which saved those weights had itself been loaded from.

    @classmethod
    def of_named_model(cls, settings: Settings) -> "WeightsOrigin":
        files = _model_files(settings.name_or_path, settings.pretrained) if settings.name_or_path else []
        return cls(files_digest(files) if files else None)

    @classmethod
    def of_loaded(cls, checkpoint: Mapping[str, Any]) -> "WeightsOrigin":
        """Training moves nearly every value of a tensor, so a few of each tell two checkpoints apart."""
        digest = hashlib.sha256()
        for weight in filter(torch.is_tensor, checkpoint["state_dict"].values()):
            digest.update(weight.flatten()[:_SAMPLED_VALUES].cpu().float().numpy().tobytes())
        saved = cls(**checkpoint["metalm"]["origin"])
        return cls(saved.files, digest.hexdigest(), saved.checkpoint)


class RunHistory:
    """How a module was made, where its weights came from, and which run it carries on.

    Args:
        base: The source and the digest of the pretrained model, if there is one.
    """

    def __init__(self, call: ConstructorCall, base: dict[str, str] | None) -> None:
        self.call = call
        self.base = base
        self._origin: WeightsOrigin | None = None  # Computed when first needed, since that reads the model's files.
        self._optimizers: dict[str, Any] = {}  # The options of this fit's optimizers, if a user's code made them.
        self._resumed_identity = RunIdentity()
        self._random_states: dict[str, Tensor] | None = None

    def _known_origin(self, settings: Settings) -> WeightsOrigin:
        if self._origin is None:
            self._origin = WeightsOrigin.of_named_model(settings)
        return self._origin

    def start_fit(self, trainer: L.Trainer, settings: Settings) -> None:
        self._resumed_identity = RunIdentity()
        if trainer.checkpoint_callbacks:
            self._known_origin(settings)  # Read now, since an export may have replaced the files by the first save.

    def write(self, checkpoint: dict[str, Any], module: L.LightningModule, trained: checkpoints.Trained) -> None:
        settings = trained.settings
        part = checkpoint["metalm"] = {
            "format_version": FORMAT_VERSION,
            "settings": without_secrets(dict(settings)),
            "constructor": without_secrets(self.call.to_json(settings)),
            "model_config": json.loads(trained.model.config.to_json_string(use_diff=False)),
            "adapters": None if trained.adapters is None else asdict(trained.adapters),
            "description": with_outcome(trained.data, module.trainer).to_dict(),
            "random_states": checkpoints.random_states(module.trainer),
            "origin": asdict(self._known_origin(settings)),
            "identity": dict(RunIdentity(self.call.identity | self._optimizers)),
        }
        if trained.generation_config is not None:
            part["generation_config"] = json.loads(trained.generation_config.to_json_string())
            part["generation"] = trained.chosen_generation
        if self.base and _leaves_out_frozen(settings):
            _leave_out_frozen(checkpoint, trained.model, trained.adapters, self.base)
        checkpoint[module.CHECKPOINT_HYPER_PARAMS_KEY] = without_secrets(plain_values(module.hparams))
        of_data = L.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY
        if of_data in checkpoint:
            checkpoint[of_data] = without_secrets(checkpoint[of_data])

    def follow(self, checkpoint: Mapping[str, Any], module: L.LightningModule, settings: Settings, task: str) -> None:
        """Note a checkpoint that is being loaded, and refuse one that does not belong to this run."""
        part = checkpoint["metalm"]
        trainer = attached_trainer(module)
        if trainer is None:
            self._origin = WeightsOrigin.of_loaded(checkpoint)
        elif trainer.state.fn == "fit":
            self._origin = _require_same_model(checkpoint, module, settings, self._known_origin(settings))
            self._resumed_identity = RunIdentity(part["identity"])
            self._resumed_identity.require_resumable_as(RunIdentity(self.call.identity))
            checkpoints.require_same_data(trainer, checkpoint)
            self._random_states = part["random_states"]
        elif part["settings"]["lora"] != settings["lora"] or part["description"]["task"] != task:
            raise MetalmError("The checkpoint has another task or model.lora. Use the config of the run that saved it.")

    def compare_optimizers(self, trainer: L.Trainer, settings: Settings, is_overridden: bool) -> None:
        """Call it before the checkpoint's state replaces the learning rates and options that they were built with."""
        are_users = is_overridden or not isinstance(settings.optimizer, str) or settings.lr_scheduler
        self._optimizers = _optimizers_as_built(trainer) if are_users else {}
        self._resumed_identity.require_resumable_as(RunIdentity(self._optimizers))

    def restore_random_states(self, trainer: L.Trainer) -> None:
        if self._random_states:
            checkpoints.restore_random_states(trainer, self._random_states)
            self._random_states = None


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


def _require_same_model(
    checkpoint: Mapping[str, Any], module: nn.Module, settings: Settings, origin: WeightsOrigin
) -> WeightsOrigin:
    """Compare the settings and the first weights. Gives the origin of the run that is resumed."""
    part = checkpoint["metalm"]
    saved = {name: value for name, value in part["settings"].items() if name not in _FREE_ON_RESUME}
    # A function is compared by what it builds, in `compare_optimizers`. The name `partial` says nothing of that.
    for name in ("optimizer", "lr_scheduler"):
        if saved.get(name) == {"callable": "partial"}:
            del saved[name]
    if saved["learning_rate"] is None:
        del saved["learning_rate"]
    if settings.lora and saved["lora"] and _adapts_the_same_layers(checkpoint, module):
        saved["lora"] = saved["lora"] | {"targets": settings.lora.targets}
    old = WeightsOrigin(**part["origin"])
    # A run may also be resumed by a module that was loaded from one of the run's own checkpoints.
    first_weights = origin.earlier_checkpoint if old.checkpoint == origin.earlier_checkpoint else origin.checkpoint
    _identity(saved, old).require_resumable_as(_identity(settings, replace(origin, checkpoint=first_weights)))
    return WeightsOrigin(old.files or origin.files, old.checkpoint)


def _identity(settings: Mapping[str, Any], origin: WeightsOrigin) -> RunIdentity:
    digests = {MODEL_DIGEST: origin.files, "digest.first_weights": origin.checkpoint}
    return RunIdentity.of_settings("model", settings) | {key: digest for key, digest in digests.items() if digest}


def _optimizers_as_built(trainer: L.Trainer) -> dict[str, Any]:
    """What a user's functions made, which no setting records."""
    built: dict[str, Any] = {}
    for number, optimizer in enumerate(trainer.optimizers):
        name = f"optimizer_{number + 1}" if number else "optimizer"
        built[name] = type(optimizer).__name__.removeprefix("XLA")
        for place, group in enumerate(optimizer.param_groups):
            options = plain_values(group | {"lr": group.get("initial_lr", group.get("lr"))})
            owner = f"{name}.group_{place + 1}" if place else name
            left_out = ("params", "param_names", "initial_lr", *_KERNEL_OPTIONS)
            built |= {f"{owner}.{key}": value for key, value in options.items() if key not in left_out}
    for number, config in enumerate(trainer.lr_scheduler_configs):
        name = f"scheduler_{number + 1}" if number else "scheduler"
        built[name] = type(config.scheduler).__name__
        for key, value in config.scheduler.state_dict().items():
            if not key.startswith("_") and key != "base_lrs":
                built |= plain_values({f"{name}.{key}": dict(value) if isinstance(value, dict) else value})
    return built


def _adapts_the_same_layers(checkpoint: Mapping[str, Any], module: nn.Module) -> bool:
    """Two lists of targets are the same setting if they match the same layers."""
    now = {plain_name(name) for name, _ in module.named_parameters() if ".lora_" in name}
    return now == {plain_name(name) for name in checkpoint["state_dict"] if ".lora_" in name}


# A checkpoint may leave out the frozen weights, and name the model that has them.


def _leaves_out_frozen(settings: Settings) -> bool:
    return not settings.save_frozen_weights or settings.is_quantized


def open_with_base(
    auto_class: str, settings: Settings, arguments: Mapping[str, Any], part: Mapping[str, Any] | None
) -> tuple[Opened, dict[str, str] | None]:
    """Open the model. If it is a pretrained one, also give its source and digest, by which a checkpoint can name it.

    `part` is the `metalm` part of the checkpoint that is being loaded, if any.
    """
    built = arguments["name_or_path"] if isinstance(arguments["name_or_path"], nn.Module) else None
    settings = replace(settings, config=arguments["config"])  # It may hold objects, which JSON has made text.
    if part is None:
        opened = model_from_settings(auto_class, settings, built)
    elif "frozen_weights" in part:
        source = part["frozen_weights"]["source"]
        if built is None and settings.name_or_path == part["settings"]["name_or_path"] and os.path.isdir(source):
            settings = replace(settings, name_or_path=source)  # A relative path need not lead there from this folder.
        try:
            opened = model_from_settings(auto_class, settings, built)
        except MetalmError as error:
            raise MetalmError(
                f"The checkpoint holds only what was trained on top of {source}. If that "
                f"model has moved, pass its new place to load_from_checkpoint as name_or_path.\n{error}"
            ) from error
    elif _leaves_out_frozen(settings):
        raise MetalmError(
            "This checkpoint holds the whole model, so it cannot be quantised or leave out its frozen weights. "
            "Export it, and give the export as model.name_or_path."
        )
    else:
        return model_from_settings(auto_class, settings, built, part["model_config"]), None
    if opened.is_new or built is not None:
        return opened, None
    return opened, _describe_base(opened, str(settings.name_or_path))


def _describe_base(opened: Opened, name: str) -> dict[str, str]:
    """Where a model that has just been loaded is from, and a hash of the start of each pretrained weight.

    Rounding to bfloat16, and leaving out the codes of quantised weights, make the hash the same on every device.
    """
    model = opened.model
    digest = hashlib.sha256()
    for path, weight in model.named_parameters():
        if weight.is_floating_point() and path not in opened.new_weights and not _is_in_head(model, path):
            sample = opened.deferred.value(weight).detach().flatten()[:_SAMPLED_VALUES].to("cpu", torch.bfloat16)
            digest.update(sample.float().numpy().tobytes())
    source = os.path.abspath(name) if os.path.isdir(name) else name
    return {"source": source, "digest": digest.hexdigest()}


def _is_in_head(model: "PreTrainedModel", path: str) -> bool:
    """A classifier's head is replaced when the data has other labels, and is always saved."""
    is_classifier = model.get_output_embeddings() is None and model.base_model is not model
    return is_classifier and not path.startswith(f"{model.base_model_prefix}.")


def _leave_out_frozen(
    checkpoint: dict[str, Any], model: nn.Module, adapters: Adapters | None, base: Mapping[str, str]
) -> None:
    kept = adapters.whole if adapters else ()
    frozen = [
        f"model.{name}"
        for name, weight in model.named_parameters(remove_duplicate=False)
        if not (weight.requires_grad or ".lora_" in name or name.endswith(ROWS) or plain_name(name) in kept)
    ]
    left_out = [name for name in frozen if name in checkpoint["state_dict"]]
    for name in left_out:
        del checkpoint["state_dict"][name]
    checkpoint["metalm"]["frozen_weights"] = {**base, "names": left_out}


def put_back_frozen(module: nn.Module, checkpoint: dict[str, Any], base: Mapping[str, Any] | None) -> None:
    """Complete a checkpoint's state dict with the module's own frozen weights, if those are the ones it left out."""
    saved = checkpoint["metalm"].get("frozen_weights")
    if saved is None:
        return
    if base is None or base["digest"] != saved["digest"]:
        dtype = checkpoint["metalm"]["settings"]["weights_dtype"]
        raise MetalmError(
            f"The checkpoint holds only what was trained on top of {saved['source']}, in {dtype}, and this model has "
            "other weights.\nSet model.name_or_path to that model as it was then, and model.weights_dtype as it was."
        )
    weights = dict(module.named_parameters(remove_duplicate=False))
    checkpoint["state_dict"].update({name: weights[name].detach() for name in saved["names"] if name in weights})
