"""The model that a module's settings ask for: by name, from a config, from a peft folder, or already built."""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import nn

from datamodules.description import DataDescription
from datamodules.errors import MetalmError
from datamodules.upgrading import upgraded_description
from lightning_modules.models.cpu_kernels import fuse_gelu, fuse_llama_layers
from lightning_modules.models.deferred import DeferredBlocks, defer_loaded, defer_new, is_deferring, nothing_deferred
from lightning_modules.models.loading import (
    find_file,
    load_model,
    load_model_config,
    load_pretrained,
    report_new_weights,
)
from lightning_modules.models.lora import Adapters, plan_adapters
from lightning_modules.models.peft_folders import find_base, merge_peft_folder
from lightning_modules.models.quantized import load_quantized
from lightning_modules.models.vocabulary import first_new_token, vocabulary_size
from lightning_modules.settings import Lora, Settings

if TYPE_CHECKING:
    from transformers import PreTrainedModel

EXPORT_VERSION = 3
DESCRIPTION_FILE = "metalm.json"


@dataclass(frozen=True)
class Opened:
    model: "PreTrainedModel"
    is_new: bool = False  # All its weights are random, and its config's vocabulary and special tokens are defaults.
    new_weights: list[str] = field(default_factory=list)  # Those that the pretrained model lacked.
    tokenizer: str | None = None  # The Hub name or the folder of the model's own tokenizer.
    deferred: DeferredBlocks = field(default_factory=nothing_deferred)
    description: dict[str, Any] | None = None  # What `read_description` gave, if the model is from an export.

    def plan_lora(self, lora: Lora, data: DataDescription, pretrained_size: int, head: list[str]) -> Adapters:
        """Beside the adapters, the `head`, any new weights and the rows of new tokens train."""
        if self.is_new:
            rank_zero_warn("The model is new, so all its weights train, and model.lora saves nothing. Leave it out.")
        first = first_new_token(data, pretrained_size, self.tokenizer)
        new_tokens = range(first, min(data.vocab_size, vocabulary_size(self.model)))
        return plan_adapters(self.model, lora, [*self.new_weights, *head], new_tokens)


def model_from_settings(
    auto_class: str, settings: Settings, built: nn.Module | None, saved_config: dict[str, Any] | None = None
) -> Opened:
    """`built` is a user's own model. With a `saved_config` no weights are loaded: a checkpoint will give them."""
    name = settings.name_or_path
    dtype = torch.float32 if settings.is_quantized else getattr(torch, settings.weights_dtype)
    trust = settings.trust_remote_code
    if built is not None:
        model = _adopt(built, auto_class, dtype, settings)
        opened = Opened(model, tokenizer=model.name_or_path or None)
    elif saved_config is not None:
        opened = Opened(load_model(auto_class, load_model_config(None, saved_config, trust), dtype, trust))
    elif name is None or not settings.pretrained:
        config = load_model_config(name, settings.config or {}, trust)
        build = partial(load_model, auto_class, config, dtype, trust)
        if is_deferring():
            model, deferred = defer_new(build)
        else:
            model = build()
            deferred = nothing_deferred()
        new_weights = [path for path, _ in model.named_parameters()]
        opened = Opened(model, is_new=True, new_weights=new_weights, tokenizer=name, deferred=deferred)
    elif settings.is_quantized:
        opened = _open_quantized(auto_class, name, settings)
    else:
        opened = _open_pretrained(auto_class, name, dtype, settings)
    fuse_llama_layers(opened.model)
    for path, weight in opened.model.named_parameters():
        # Marian's sinusoids are made anew at each load, so training them would be lost from an export.
        if path in (getattr(opened.model, "_keys_to_ignore_on_save", None) or ()):
            weight.requires_grad_(False)
    if name is None or opened.is_new or saved_config is not None:
        return opened
    return replace(opened, description=read_description(name))


def read_description(folder: str) -> dict[str, Any] | None:
    """What an export says of its data, or None if `folder` is not one of our exports. It may be on the Hub."""
    path = find_file(folder, DESCRIPTION_FILE)
    if path is None:
        return None
    description = json.loads(path.read_text(encoding="utf-8"))
    if description["format_version"] > EXPORT_VERSION:
        raise MetalmError(f"{path} has format version {description['format_version']}. Upgrade metalm to read it.")
    return upgraded_description(description)


def _open_pretrained(auto_class: str, name: str, dtype: torch.dtype, settings: Settings) -> Opened:
    from transformers import GenerationConfig

    trust = settings.trust_remote_code
    allow_pickle = settings.allow_pickle
    changes = settings.config or {}
    base = find_base(name)
    if base is None:
        config = load_model_config(name, changes, trust)
        model, missing = load_pretrained(
            auto_class, config, name, "auto" if is_deferring() else dtype, trust, allow_pickle
        )
        report_new_weights(name, missing, model.base_model_prefix)
        deferred = defer_loaded(model, dtype) if is_deferring() else nothing_deferred()
        return Opened(model, new_weights=missing, tokenizer=name, deferred=deferred)
    stored = (read_description(name) or {}).get("adapters", {})
    config = load_model_config(base, stored.get("config", {}) | changes, trust)
    model, _ = load_pretrained(auto_class, config, base, dtype, trust, allow_pickle, may_reshape=bool(stored))
    model = merge_peft_folder(model, name, stored.get("vocab_size"), allow_pickle)
    if find_file(name, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(name)
    return Opened(model, tokenizer=name if find_file(name, "tokenizer_config.json") else base)


def _open_quantized(auto_class: str, name: str, settings: Settings) -> Opened:
    if find_base(name):
        raise MetalmError(
            f"{name} holds adapters, which cannot be merged into quantised weights. "
            "Export the whole model, and name that."
        )
    trust = settings.trust_remote_code
    config = load_model_config(name, settings.config or {}, trust)
    quantization = settings.weights_dtype
    if (read_description(name) or {}).get("adapters_trained_on"):
        raise MetalmError(
            f"{name} holds quantised weights with adapters merged in, and quantising it again would round their "
            "training away. Use the run's checkpoint, as ckpt_path, or leave out model.weights_dtype."
        )
    model, missing = load_quantized(auto_class, config, name, quantization, trust, settings.allow_pickle)
    report_new_weights(name, missing, model.base_model_prefix)
    return Opened(model, new_weights=missing, tokenizer=name)


def _adopt(model: "PreTrainedModel", auto_class: str, dtype: torch.dtype, settings: Settings) -> "PreTrainedModel":
    """Take a model that the user has built. It is trained in place."""
    import transformers

    class_name = type(model).__name__
    if hasattr(model, "peft_config"):
        raise MetalmError(
            f"This {class_name} has adapters. Give the plain model and model.lora, or the adapters' folder."
        )
    if not isinstance(model, transformers.PreTrainedModel):
        raise MetalmError(f"The model is a {class_name}. Give a transformers model, a Hub name or a folder.")
    classes = getattr(transformers, auto_class)._model_mapping
    is_stock = type(model).__module__.startswith("transformers.")
    if is_stock and not isinstance(model, classes.get(type(model.config), ())):
        raise MetalmError(f"The model is a {class_name}, which is for another task. Build it with {auto_class}.")
    if settings.config or not settings.pretrained:
        raise MetalmError("model.config and model.pretrained cannot change a model that is built. Leave them out.")
    if model.dtype != dtype:
        rank_zero_info(f"The model's weights are cast from {model.dtype} to {dtype}, as model.weights_dtype says.")
        # Not its buffers: rotary frequencies must stay in float32.
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)
        model.config.dtype = dtype
    fuse_gelu(model)
    return model.train()
