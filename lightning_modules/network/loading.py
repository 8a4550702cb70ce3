"""Load or build a transformers model, and fit it to a tokenizer."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import nn

from datamodules.description import DataDescription
from datamodules.errors import MetalmError, suggestion
from lightning_modules.network.fused import fuse_gelu, fuse_llama_layers

# Settings that models read although their config class may not declare them.
_UNDECLARED = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "head_dim")


@dataclass(frozen=True)
class Loaded:
    model: Any
    is_new: bool = False  # Its weights are random, and so is its idea of the tokenizer.


def open_model(auto_class: str, arguments: Mapping[str, Any], saved_config: dict[str, Any] | None) -> Loaded:
    """The model that a module's arguments ask for. With a `saved_config`, an empty one for a checkpoint to fill."""
    source = arguments["name_or_path"]
    dtype = getattr(torch, arguments["weights_dtype"])
    trust = arguments["trust_remote_code"]
    if isinstance(source, nn.Module):
        loaded = Loaded(_adopt(source, auto_class, dtype, arguments))
    elif saved_config is not None:
        config = load_config(None, saved_config, trust)
        loaded = Loaded(load_model(auto_class, config, None, dtype, trust, False))
    else:
        name = None if source is None else str(source)
        weights = name if arguments["pretrained"] else None
        config = load_config(name, arguments["config"] or {}, trust)
        model = load_model(auto_class, config, weights, dtype, trust, arguments["allow_pickle"])
        loaded = Loaded(model, is_new=weights is None)
    fuse_llama_layers(loaded.model)
    return loaded


def _adopt(model: Any, auto_class: str, dtype: torch.dtype, arguments: Mapping[str, Any]) -> Any:
    """Take a model that the user has built. It is trained in place."""
    import transformers

    kind = type(model).__name__
    if hasattr(model, "peft_config"):
        raise MetalmError(f"This {kind} has adapters. Give the plain model and model.lora, or the adapters' folder.")
    if not isinstance(model, transformers.PreTrainedModel):
        raise MetalmError(f"The model is a {kind}. Give a transformers model, a Hub name or a folder.")
    classes = getattr(transformers, auto_class)._model_mapping
    is_stock = type(model).__module__.startswith("transformers.")
    if is_stock and not isinstance(model, classes.get(type(model.config), ())):
        raise MetalmError(f"The model is a {kind}, which is for another task. Build it with {auto_class}.")
    if arguments["config"] or not arguments["pretrained"]:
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


def load_config(name_or_path: str | None, overrides: Mapping[str, Any], trust_remote_code: bool = False) -> Any:
    from transformers import AutoConfig

    settings = dict(overrides)
    if name_or_path is None and "model_type" not in settings:
        raise MetalmError("There is no model. Set model.name_or_path, or model.config with a model_type.")
    with _loading(name_or_path or settings["model_type"]):
        if name_or_path is None:
            config = AutoConfig.for_model(settings.pop("model_type"), **settings)
            # A config keeps any name that it is given. A whole saved config may hold retired ones, which is no mistake.
            unused = set() if "transformers_version" in settings else set(vars(config)) - set(dir(type(config)()))
        else:
            config, unused = AutoConfig.from_pretrained(
                name_or_path, trust_remote_code=trust_remote_code, return_unused_kwargs=True, **settings
            )
    for name in (name for name in settings if name in unused and name not in _UNDECLARED):
        known = set(config.to_dict()) - set(unused)
        raise MetalmError(f"model.config.{name} is not a setting of {config.model_type}.{suggestion(name, known)}")
    return config


def load_model(
    auto_class: str, config: Any, weights: str | None, dtype: torch.dtype, trust_remote_code: bool, allow_pickle: bool
) -> Any:
    """`weights` is a Hub name or a folder, or None for random ones."""
    import transformers

    auto = getattr(transformers, auto_class)
    options = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    with _loading(weights or config.model_type), quiet_transformers():
        if weights is None:
            model = auto.from_config(config, **options)
        else:
            # Hub kernels are remote code, and know neither XLA nor MLU.
            options |= {"use_safetensors": None if allow_pickle else True, "use_kernels": False}
            # Its own report is a table of warnings even for a sound load, such as BERT's with a new head.
            with quiet_transformers(errors_only=True):
                model, report = auto.from_pretrained(weights, config=config, output_loading_info=True, **options)
            _report_new_weights(weights, sorted(report["missing_keys"]), model.base_model_prefix)
    fuse_gelu(model)
    # A pretrained model arrives in eval mode, and Lightning would train it so, without dropout.
    return model.train()


def _report_new_weights(source: str, missing: list[str], body: str) -> None:
    if not missing:
        return
    names = ", ".join(missing[:3]) + (f" and {len(missing) - 3} more" if len(missing) > 3 else "")
    if any(name.startswith(f"{body}.") and ".pooler." not in name for name in missing):
        rank_zero_warn(f"{source} lacks {names}, so they start at random. Check model.name_or_path and model.config.")
    else:
        rank_zero_info(f"The head is new, and starts at random: {names}.")


def fit_vocabulary(model: Any, data: DataDescription, exactly: bool) -> None:
    """Grow the embeddings to the tokenizer's size. A new model with no size of its own takes `exactly` that."""
    size = model.get_input_embeddings().weight.shape[0]
    if exactly:
        for config in (model.config, getattr(model, "generation_config", None) or model.config):
            config.bos_token_id, config.eos_token_id = data.bos_id, data.eos_id
            if (getattr(config, "pad_token_id", None) or 0) >= data.vocab_size:
                config.pad_token_id = model.get_input_embeddings().padding_idx = None
    elif data.vocab_size - len(data.added_tokens) > size:
        raise MetalmError(
            f"The tokenizer has {data.vocab_size:,} tokens and the model has {size:,}. Use the model's own tokenizer."
        )
    if data.vocab_size > size or (exactly and data.vocab_size != size):
        # Seeded, so that every rank and every rerun adds the same rows.
        with torch.random.fork_rng(devices=[]), quiet_transformers(errors_only=True):
            torch.default_generator.manual_seed(0)
            model.resize_token_embeddings(data.vocab_size, mean_resizing=not exactly)


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost module lists, which is where transformers keeps a model's layers."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from blocks(child)


def compile_layers(model: nn.Module) -> None:
    """Layer by layer and in place: identical layers share one compilation, and the weights keep their names."""
    for layer in blocks(model):
        layer.compile()


@contextlib.contextmanager
def quiet_transformers(errors_only: bool = False) -> Iterator[None]:
    """Hide the progress bars of loading and saving, which are over in a moment. Downloads keep theirs."""
    from huggingface_hub import utils as hub
    from transformers.utils import logging

    shown, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    downloads_shown = not hub.are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):  # That an environment variable has the last word.
        logging.disable_progress_bar()
    if downloads_shown:
        hub.enable_progress_bars()
    if errors_only:
        logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shown:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    from huggingface_hub.errors import StrictDataclassError

    try:
        yield
    except (OSError, ValueError, RuntimeError, StrictDataclassError) as error:
        if isinstance(error, RuntimeError) and "mismatched" not in str(error):
            raise
        cause = " ".join(str(error).split())[:400]
        if "mismatched" in cause:
            cause, remedy = (
                "its weights have other shapes.",
                "Undo the change in model.config, or set pretrained=false.",
            )
        elif "safetensors" in cause:
            remedy = "If it has only pickled weights and you trust them, set model.allow_pickle=true."
        elif "trust_remote_code" in cause:
            remedy = "If you trust its code, set model.trust_remote_code=true."
        else:
            remedy = "Check model.name_or_path (a Hub name or a folder) and model.config, and that it suits the task."
        raise MetalmError(f"Cannot load the model {name!r}: {cause}\n{remedy}") from error
