"""Read a checkpoint, and compare what it holds with a module and its data."""

import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import fsspec
import lightning as L
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from datamodules.description import DataDescription, DescribedData, ModelDefaults
from datamodules.errors import MetalmError
from datamodules.lightning_internals import attached_trainer
from datamodules.upgrading import optimizer_lacks_subclass_weights, upgrade_checkpoint, upgraded_adapters
from lightning_modules.models.lora import Adapters
from lightning_modules.models.vocabulary import plain_name, tied_names
from lightning_modules.saving.archive import INDEX, SHARDS_KEY, is_sharded, with_shards
from lightning_modules.settings import Settings

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Trained:
    """What a checkpoint and an export say of a module, beside its weights."""

    model: "PreTrainedModel"  # For its class and its config. Its own weights may be shards, or on a device.
    auto_class: str
    settings: Settings
    adapters: Adapters | None
    data: DataDescription
    generation_config: "GenerationConfig | None" = None
    chosen_generation: dict[str, Any] = field(default_factory=dict)


def read_checkpoint(path: str, mapped: bool = True, needed: Sequence[str] | None = None) -> dict[str, Any]:
    """Load tensors and plain values only. Of a local file that is `mapped`, what is not used is never read.

    Of a folder of shards, only the parts that are `needed` get their tensors, whole. The default is all.
    """
    checkpoint = read_index(path, mapped)
    if is_sharded(path):
        parts = {name: part for name, part in checkpoint.items() if needed is None or name in needed}
        if parts:
            checkpoint |= with_shards(parts, checkpoint, path)
        checkpoint.pop(SHARDS_KEY, None)
    return checkpoint


def read_index(path: str, mapped: bool = True) -> dict[str, Any]:
    """A single file's checkpoint, or the index of a folder of shards, in the current format."""
    checkpoint = _load(path, mapped)
    if isinstance(checkpoint, dict) and "metalm" in checkpoint:
        upgrade_checkpoint(checkpoint)
    return checkpoint


def _load(path: str, mapped: bool) -> dict[str, Any]:
    try:
        filesystem, name = fsspec.core.url_to_fs(f"{path}/{INDEX}" if is_sharded(path) else str(path))
        if isinstance(filesystem, LocalFileSystem):
            return torch.load(name, map_location="cpu", weights_only=True, mmap=mapped)
        with filesystem.open(name, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise MetalmError(f"There is no checkpoint at {path}. Check the path.") from None
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if named is None:
            raise MetalmError(f"{path} is damaged, or is not a checkpoint. Use an earlier one.") from error
        raise MetalmError(
            f"{path} holds a {named[1]}, and only tensors and plain values are loaded.\n"
            "If the file is your own, allow that class with torch.serialization.add_safe_globals."
        ) from error
    except (PermissionError, IsADirectoryError) as error:
        raise MetalmError(f"Cannot read {path}: {error.strerror}. Give the path of a readable .ckpt file.") from error
    except (OSError, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise MetalmError(f"{path} is cut short, or is not a checkpoint. Use an earlier one.") from error


def own_part(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's `metalm` part. The checkpoint is upgraded in place, since Lightning may have read it."""
    part = checkpoint.get("metalm") if isinstance(checkpoint, Mapping) else None
    if part is None:
        raise MetalmError("This checkpoint was not written by a metalm module. Load it with the code that wrote it.")
    upgrade_checkpoint(checkpoint)
    return part


def read_for_task(path: str, task: str, model_alone: bool) -> dict[str, Any]:
    """A checkpoint with its weights, for `load_from_checkpoint`. `model_alone` drops those of a subclass."""
    checkpoint = read_checkpoint(path, needed=["state_dict"])
    saved_task = own_part(checkpoint)["description"]["task"]
    if saved_task != task:
        raise MetalmError(f"{path} is for the task {saved_task}, not {task}. Use that task's module.")
    if model_alone:
        state = checkpoint["state_dict"]
        checkpoint["state_dict"] = {name: weight for name, weight in state.items() if name.startswith("model.")}
    return checkpoint


def saved_adapters(checkpoint: Mapping[str, Any], model: "PreTrainedModel", head: Sequence[str]) -> Adapters | None:
    if checkpoint["metalm"]["settings"]["lora"] is None:
        return None
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    weights = {layer.weight for layer in layers if layer is not None}
    embeddings = [plain_name(name) for name, weight in model.named_parameters() if weight in weights]
    return Adapters(**upgraded_adapters(checkpoint, head, embeddings))


def untie_what_differs(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Give a tied weight a parameter of its own if `state` has other values for it.

    T5's config always ties the head, although Flan-T5 has one of its own.
    """
    state = {plain_name(name): weight for name, weight in state.items()}
    for name, first in tied_names(module).items():
        if first in state and name in state and not state[first].equal(state[name]):
            weight = module.get_parameter(name)
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, nn.Parameter(weight.detach().clone(), weight.requires_grad))


def starts_from(module: L.LightningModule) -> str | None:
    """The run's checkpoint, which only metalm.Trainer tells before the data is set up."""
    return getattr(attached_trainer(module), "starts_from", None)


def complete_defaults(
    defaults: ModelDefaults,
    data: object,
    path: str | None,
    last_data: DataDescription | None,
    load_tokenizer: Callable[[], "PreTrainedTokenizerBase"],
) -> ModelDefaults:
    """Add the tokenizer to a module's `defaults`. The run's checkpoint at `path` overrides what the module knows."""
    if path:
        checkpoint = read_index(path)
        data_state = checkpoint.get(type(data).__qualname__, {})
        defaults = replace(defaults, trained_on=own_part(checkpoint)["description"], data_state=data_state)
    latest = defaults.trained_on or (vars(last_data) if last_data else {})
    has_added_characters = latest.get("adds_characters", False)
    if not has_added_characters and getattr(data, "tokenizer", None) is not None:
        tokenizer = None
    elif path and (has_added_characters or defaults.stage != "fit"):
        tokenizer = DataDescription(**latest).load_tokenizer()
    else:
        tokenizer = load_tokenizer()
    return replace(defaults, tokenizer=tokenizer, has_added_characters=has_added_characters)


def require_saved_characters(module: L.LightningModule, data: DataDescription) -> None:
    """For scoring under Lightning's own Trainer, which sets up the data before it reads the checkpoint."""
    if starts_from(module) or module.trainer.state.fn == "fit":
        return
    saved = own_part(read_index(str(module.trainer.ckpt_path)))["description"]
    if saved["adds_characters"] and saved["vocab_size"] > data.vocab_size:
        raise MetalmError(
            "The checkpoint's tokenizer has added characters, which this run lacks. "
            "Use load_from_checkpoint, or metalm.Trainer, which reads the checkpoint first."
        )


def require_same_data(trainer: L.Trainer, checkpoint: Mapping[str, Any]) -> None:
    """Let the data module name what changed. Lightning asks it after loading the weights, which may no longer fit."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(data, DescribedData):
        return
    name = type(data).__qualname__
    if name not in checkpoint or "optimizer_states" not in checkpoint:
        missing = f"position for a {name}" if name not in checkpoint else "optimizer state"
        raise MetalmError(f"Cannot resume: the checkpoint has no {missing}.\nStart a new run from an export of it.")
    data.load_state_dict(checkpoint[name])  # type: ignore[attr-defined]


def trains_own_weights(checkpoint: Mapping[str, Any], module: nn.Module, model: nn.Module) -> bool:
    """Whether a resumed optimizer gets the weights that a subclass has outside `model`."""
    in_model = sum(weight.requires_grad for weight in model.parameters())
    in_module = sum(weight.requires_grad for weight in module.parameters())
    if optimizer_lacks_subclass_weights(checkpoint, in_model, in_module):
        rank_zero_warn("The saved run did not train this subclass's own weights, so it carries on without them.")
        return False
    return True


def random_states(trainer: L.Trainer) -> dict[str, Tensor]:
    """The generators that dropout uses, as [ranks, bytes] by device type. Every rank must call it."""
    device = trainer.strategy.root_device
    states = {"cpu": torch.get_rng_state()}
    if device.type in ("cuda", "mlu"):
        states[device.type] = getattr(torch, device.type).get_rng_state(device)
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        return {name: state[None] for name, state in states.items()}
    # Not the strategy's `all_gather`, which calls a function that torch warns about.
    gathered = {}
    for name, state in states.items():
        each = [torch.empty_like(state, device=device) for _ in range(trainer.world_size)]
        torch.distributed.all_gather(each, state.to(device))
        gathered[name] = torch.stack([part.cpu() for part in each])
    return gathered


def restore_random_states(trainer: L.Trainer, states: Mapping[str, Tensor]) -> None:
    device = trainer.strategy.root_device
    rank = trainer.global_rank
    if rank >= len(states["cpu"]):
        return  # A rank that the saved run did not have keeps its own stream.
    torch.set_rng_state(states["cpu"][rank].cpu().clone())
    if device.type in states and device.type != "cpu":
        getattr(torch, device.type).set_rng_state(states[device.type][rank].cpu().clone(), device)
