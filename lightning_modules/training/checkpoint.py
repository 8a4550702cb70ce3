"""What a module adds to a checkpoint, under the key `metalm`, and how it is read back."""

import pickle
import re
from collections.abc import Mapping, Sequence
from typing import Any

import fsspec
import lightning as L
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from datamodules.description import DescribedData
from datamodules.errors import MetalmError
from lightning_modules.training.arguments import call_identity
from lightning_modules.training.factories import OPTIMIZER_DEFAULTS
from lightning_modules.training.sharded_checkpoint import INDEX, SHARDS_KEY, is_sharded, with_shards

FORMAT_VERSION = 2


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
    """A single file's checkpoint, or the index of a folder of shards."""
    try:
        filesystem, name = fsspec.core.url_to_fs(f"{path}/{INDEX}" if is_sharded(path) else str(path))
        if isinstance(filesystem, LocalFileSystem):
            return torch.load(name, map_location="cpu", weights_only=True, mmap=mapped)
        with filesystem.open(name, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise MetalmError(f"There is no checkpoint at {path}. Check the path.") from None
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        if found is None:
            raise MetalmError(f"{path} is damaged, or is not a checkpoint. Use an earlier one.") from error
        raise MetalmError(
            f"{path} holds a {found[1]}, and only tensors and plain values are loaded.\n"
            "If the file is your own, allow that class with torch.serialization.add_safe_globals."
        ) from error
    except (PermissionError, IsADirectoryError) as error:
        raise MetalmError(f"Cannot read {path}: {error.strerror}. Give the path of a readable .ckpt file.") from error
    except (OSError, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise MetalmError(f"{path} is cut short, or is not a checkpoint. Use an earlier one.") from error


def own_part(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's `metalm` part, which the rest of this package calls `own`."""
    part = checkpoint.get("metalm") if isinstance(checkpoint, Mapping) else None
    if part is None:
        raise MetalmError("This checkpoint was not written by a metalm module. Load it with the code that wrote it.")
    if part["format_version"] > FORMAT_VERSION:
        raise MetalmError(f"This checkpoint has format version {part['format_version']}. Upgrade metalm to read it.")
    if "identity" not in part:
        _upgrade(part, checkpoint)
    return part


def _upgrade(own: dict[str, Any], checkpoint: Mapping[str, Any]) -> None:
    """Give an earlier release's checkpoint the `origin` and the `identity` that can be told from it."""
    settings = own["settings"]
    call = own.get("constructor", {"arguments": {}})
    own["origin"] = {}
    own["identity"] = {}
    if "class" in call:
        own["identity"] = call_identity(call["class"], call["arguments"], settings)
    if call.get("class", "").startswith("FSDP"):  # Sharding had replaced the class, whose full name is then lost.
        del own["identity"]["the model's class"]
    if isinstance(settings["optimizer"], str):
        return
    # Beside a user's optimizer, those releases ignored `betas`, and `weight_decay` at its default.
    ignored = ["betas"]
    if settings["weight_decay"] == OPTIMIZER_DEFAULTS["weight_decay"]:
        ignored.append("weight_decay")
    else:
        settings["optimizer"].get("init_args", {}).pop("weight_decay", None)
    for name in ignored:
        if call["arguments"].get(name) == settings.pop(name):
            call["arguments"][name] = None
    for state in checkpoint.get("optimizer_states", ())[:1]:
        group = state["param_groups"][0]
        options = {"lr": group.get("initial_lr"), "weight_decay": group.get("weight_decay")}
        own["identity"] |= {f"the optimizer's {name}": value for name, value in options.items() if value is not None}


def require_same_data(module: L.LightningModule, checkpoint: Mapping[str, Any]) -> None:
    """Let the data module name what changed. Lightning asks it after loading the weights, which may no longer fit."""
    data = module.trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(data, DescribedData):
        return
    name = type(data).__qualname__
    if name not in checkpoint or "optimizer_states" not in checkpoint:
        missing = f"position for a {name}" if name not in checkpoint else "optimizer state"
        raise MetalmError(f"Cannot resume: the checkpoint has no {missing}.\nStart a new run from an export of it.")
    data.load_state_dict(checkpoint[name])  # type: ignore[attr-defined]


def trains_own_weights(module: Any, checkpoint: Mapping[str, Any]) -> bool:
    """Whether the saved optimizer has a subclass's own weights. That of format version 1 has only the model's."""
    groups = [group for state in checkpoint.get("optimizer_states", ()) for group in state["param_groups"]]
    in_optimizer = sum(len(group["params"]) for group in groups)
    in_model = sum(weight.requires_grad for weight in module.model.parameters())
    in_module = sum(weight.requires_grad for weight in module.parameters())
    if in_optimizer == in_model and in_model < in_module:
        rank_zero_warn("The saved run did not train this subclass's own weights, so it carries on without them.")
        return False
    return True


def random_states(module: L.LightningModule) -> dict[str, Tensor]:
    """The generators that dropout uses, as [ranks, bytes] by device type. Every rank must call it."""
    device = module.trainer.strategy.root_device
    states = {"cpu": torch.get_rng_state()}
    if device.type in ("cuda", "mlu"):
        states[device.type] = getattr(torch, device.type).get_rng_state(device)
    if module.trainer.world_size == 1 or not torch.distributed.is_initialized():
        return {name: state[None] for name, state in states.items()}
    # Not the strategy's `all_gather`, which calls a function that torch warns about.
    gathered = {}
    for name, state in states.items():
        each = [torch.empty_like(state, device=device) for _ in range(module.trainer.world_size)]
        torch.distributed.all_gather(each, state.to(device))
        gathered[name] = torch.stack([part.cpu() for part in each])
    return gathered


def restore_random_states(module: L.LightningModule, states: Mapping[str, Tensor]) -> None:
    device = module.trainer.strategy.root_device
    rank = module.global_rank
    if rank >= len(states["cpu"]):
        return  # A rank that the saved run did not have keeps its own stream.
    torch.set_rng_state(states["cpu"][rank].cpu().clone())
    if device.type in states and device.type != "cpu":
        getattr(torch, device.type).set_rng_state(states[device.type][rank].cpu().clone(), device)
