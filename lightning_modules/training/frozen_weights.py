"""Checkpoints that leave out the frozen weights, and name the model that has them."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from datamodules.errors import MetalmError
from lightning_modules.network.embeddings import plain_name
from lightning_modules.network.lora import Adapters
from lightning_modules.network.new_weights import ROWS
from lightning_modules.network.opening import Opened, open_model
from lightning_modules.network.quantized import QUANTIZATIONS

_SAMPLED_VALUES = 256


def are_left_out(settings: Mapping[str, Any]) -> bool:
    return not settings["save_frozen_weights"] or settings["weights_dtype"] in QUANTIZATIONS


def open_with_base(
    auto_class: str, arguments: Mapping[str, Any], own: Mapping[str, Any] | None
) -> tuple[Opened, dict[str, str] | None]:
    """Open the model. If it is a pretrained one, also give its source and digest, by which a checkpoint can name it.

    `own` is the `metalm` part of the checkpoint that is being loaded, if any.
    """
    if own is not None and "frozen_weights" not in own:
        if are_left_out(arguments):
            raise MetalmError(
                "This checkpoint holds the whole model, so it cannot be quantised or leave out its frozen weights. "
                "Export it, and give the export as model.name_or_path."
            )
        return open_model(auto_class, arguments, own["model_config"]), None
    if own is None:
        opened = open_model(auto_class, arguments, None)
    else:
        arguments = _arguments_to_reopen(arguments, own)
        try:
            opened = open_model(auto_class, arguments, None)
        except MetalmError as error:
            raise MetalmError(
                f"The checkpoint holds only what was trained on top of {own['frozen_weights']['source']}. If that "
                f"model has moved, pass its new place to load_from_checkpoint as name_or_path.\n{error}"
            ) from error
    source = arguments["name_or_path"]
    if opened.is_new or isinstance(source, nn.Module):
        return opened, None
    return opened, _describe_base(opened, str(source))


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


def _is_in_head(model: Any, path: str) -> bool:
    """A classifier's head is replaced when the data has other labels, and is always saved."""
    is_classifier = model.get_output_embeddings() is None and model.base_model is not model
    return is_classifier and not path.startswith(f"{model.base_model_prefix}.")


def leave_out(checkpoint: dict[str, Any], model: nn.Module, adapters: Adapters | None, base: Mapping[str, str]) -> None:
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


def put_back(module: nn.Module, checkpoint: dict[str, Any], base: Mapping[str, Any] | None) -> None:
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


def _arguments_to_reopen(arguments: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A relative path need not lead to the frozen weights from the present folder, so their full path is used."""
    source = own["frozen_weights"]["source"]
    is_unchanged = str(arguments["name_or_path"]) == own["settings"]["name_or_path"]
    if is_unchanged and os.path.isdir(source):
        return {**arguments, "name_or_path": source}
    return dict(arguments)
