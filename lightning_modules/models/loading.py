"""Load or build a transformers model."""

import contextlib
import hashlib
import importlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import nn

from datamodules.errors import MetalmError, suggestion
from lightning_modules.models.cpu_kernels import fuse_gelu, unfuse_layers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Settings that models read although their config class may not declare them.
_UNDECLARED = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "head_dim")

_MOST_GRAPHS = 64


def load_model_config(
    name_or_path: str | None, overrides: Mapping[str, Any], trust_remote_code: bool = False
) -> "PreTrainedConfig":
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
    for name in settings:
        if name in unused and name not in _UNDECLARED:
            known = set(config.to_dict()) - set(unused)
            raise MetalmError(f"model.config.{name} is not a setting of {config.model_type}.{suggestion(name, known)}")
    if "id2label" in settings:  # JSON has made its keys text.
        config.id2label = {int(index): label for index, label in config.id2label.items()}
    return config


def load_model(
    auto_class: str, config: "PreTrainedConfig", dtype: torch.dtype, trust_remote_code: bool
) -> "PreTrainedModel":
    """A model with random weights."""
    import transformers

    with _loading(config.model_type), quiet_transformers():
        model = getattr(transformers, auto_class).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    fuse_gelu(model)
    return model.train()


def load_pretrained(
    auto_class: str,
    config: "PreTrainedConfig",
    name: str,
    dtype: torch.dtype | Literal["auto"],
    trust_remote_code: bool,
    allow_pickle: bool,
    may_reshape: bool = False,
    **options: Any,
) -> tuple["PreTrainedModel", list[str]]:
    """The model, and the names of the weights that `name` lacks. `options` go to `from_pretrained`."""
    import transformers

    # Its own report is a table of warnings even for a sound load, such as BERT's with a new head.
    with _loading(name), quiet_transformers(errors_only=True):
        model, report = getattr(transformers, auto_class).from_pretrained(
            name,
            config=config,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            use_safetensors=None if allow_pickle else True,
            use_kernels=False,  # Hub kernels are remote code, and know neither XLA nor MLU.
            ignore_mismatched_sizes=may_reshape,
            output_loading_info=True,
            **options,
        )
    fuse_gelu(model)
    weights = dict(model.named_parameters(remove_duplicate=False))
    # A pretrained model arrives in eval mode, and Lightning would train it so, without dropout.
    return model.train(), sorted(missing for missing in report["missing_keys"] if missing in weights)


def find_file(name: str, file: str) -> Path | None:
    """A file of a folder or of a model on the Hub, if there is one."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file)
    except (OSError, ValueError):
        return None
    return Path(path) if path else None


def files_digest(paths: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def listed_weights(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def report_new_weights(source: str, missing: list[str], body: str) -> None:
    if not missing:
        return
    names = listed_weights(missing)
    if any(name.startswith(f"{body}.") and ".pooler." not in name for name in missing):
        rank_zero_warn(f"{source} lacks {names}, so they start at random. Check model.name_or_path and model.config.")
    else:
        rank_zero_info(f"The head is new, and starts at random: {names}.")


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost module lists, which is where transformers keeps a model's layers."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from blocks(child)


def compile_layers(model: nn.Module) -> None:
    """Layer by layer and in place: identical layers share one compilation, and the weights keep their names."""
    unfuse_layers(model)
    _keep_layers_whole()
    for layer in blocks(model):
        layer.compile()


def _keep_layers_whole() -> None:
    """Under each of these defaults the compiler splits a layer, or leaves it uncompiled, with no error."""
    config: Any = torch._dynamo.config
    # All kinds of layer, in training and in validation, count against one limit. T5 passes the default in two steps.
    config.cache_size_limit = max(config.cache_size_limit, _MOST_GRAPHS)
    config.optimize_ddp = False  # Gradients can already be reduced between one layer and the next.
    if hasattr(config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        # transformers' attention sets a context variable, and restores it. A recomputation need not do that again.
        config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


@contextlib.contextmanager
def quiet_transformers(errors_only: bool = False) -> Iterator[None]:
    """Hide the progress bars of loading and saving, which are over in a moment. Downloads keep theirs."""
    from huggingface_hub import utils as hub
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    verbosity = logging.get_verbosity()
    downloads_shown = not hub.are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):  # It warns if an environment variable overrides this call.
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
            cause = "its weights have other shapes."
            remedy = "Undo the change in model.config, or set pretrained=false."
        elif "safetensors" in cause:
            remedy = "If it has only pickled weights and you trust them, set model.allow_pickle=true."
        elif "trust_remote_code" in cause:
            remedy = "If you trust its code, set model.trust_remote_code=true."
        else:
            remedy = "Check model.name_or_path (a Hub name or a folder) and model.config, and that it suits the task."
        raise MetalmError(f"Cannot load the model {name!r}: {cause}\n{remedy}") from error


def import_bitsandbytes() -> bool:
    """Import it without remote code, and say whether it is installed. Call this before transformers or peft can.

    On some CPUs its import downloads a kernel from the Hub and runs it, unless it finds no `kernels` package.
    """
    if "bitsandbytes" in sys.modules:
        return sys.modules["bitsandbytes"] is not None
    if importlib.util.find_spec("bitsandbytes") is None:
        return False
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
    complaints.disabled = True
    try:
        importlib.import_module("bitsandbytes")
    finally:
        complaints.disabled = False
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
    return True
