"""Write a folder that plain transformers loads, or one of adapters that peft does."""

import fnmatch
import hashlib
import json
import os
import posixpath
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec
import lightning as L
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from datamodules.errors import MetalmError
from lightning_modules.lightning_internals import attached_trainer
from lightning_modules.network.embeddings import vocabulary_size
from lightning_modules.network.loading import quiet_transformers
from lightning_modules.network.merging import merged_state, pruned_state, weights_to_save
from lightning_modules.network.opening import DESCRIPTION_FILE, EXPORT_VERSION
from lightning_modules.network.peft_folders import (
    BASE_DIGEST_FILE,
    base_name,
    find_base,
    require_unchanged_base,
    write_peft_folder,
)
from lightning_modules.network.quantized import QUANTIZATIONS
from lightning_modules.training.checkpoint import Trained
from lightning_modules.training.model_card import model_card
from lightning_modules.training.portable import adapt_config, adapt_tokenizer, portable_weights, without_paths
from lightning_modules.training.quantized_export import add_restored_layers, plain_state

_CARD = "README.md"
_CARD_BESIDE_USERS = "USAGE.md"
# Left from an earlier export, any of these would be loaded in place of the new files, or with them.
_REPLACED = ("model*.safetensors*", "adapter_model.safetensors", BASE_DIGEST_FILE, "*config.json", "*.jinja")
_CLASSIFIER_CONFIG = ("id2label", "label2id", "problem_type", "pad_token_id")


def adapter_base(settings: Mapping[str, Any], destination: str | None) -> str:
    """The model that an export of adapters to `destination` is for."""
    name = settings["name_or_path"]
    if settings["lora"] is None:
        raise MetalmError("The model has no adapters to export. Set model.lora, or export the whole model.")
    if settings["weights_dtype"] in QUANTIZATIONS:
        raise MetalmError(
            "These adapters were trained on quantised weights, and would give other results on the base model. "
            "Export the whole model, or keep a checkpoint: that holds only the adapters."
        )
    if name is None or not settings["pretrained"] or find_base(name):
        raise MetalmError("These adapters are not for a model that is saved somewhere. Export the whole model.")
    if destination and os.path.isdir(name):
        filesystem, path = fsspec.core.url_to_fs(destination)
        if isinstance(filesystem, LocalFileSystem) and os.path.realpath(path) == os.path.realpath(name):
            raise MetalmError(f"{destination} holds the model that the adapters are for. Choose another folder.")
    return name


def export_module(module: L.LightningModule, trained: Trained, destination: str, adapters_alone: bool) -> None:
    """Every rank helps to gather the weights, and the first one writes them."""
    trainer = attached_trainer(module)
    if trainer is not None and trainer.strategy.lightning_module is module:
        state = trainer.strategy.lightning_module_state_dict()
    else:
        state = module.state_dict()
    if trainer is None or trainer.is_global_zero:
        of_model = {name.removeprefix("model."): weight for name, weight in state.items() if name.startswith("model.")}
        _replace_folder(trained, of_model, destination, adapters_alone)


def _replace_folder(trained: Trained, state: Mapping[str, Tensor], destination: str, adapters_alone: bool) -> None:
    """Files are finished elsewhere and then moved in."""
    base = adapter_base(trained.settings, destination) if adapters_alone else None
    filesystem, path = fsspec.core.url_to_fs(destination)
    is_local = isinstance(filesystem, LocalFileSystem)
    try:
        earlier = []
        if filesystem.exists(path):
            earlier = [posixpath.basename(name) for name in filesystem.ls(path, detail=False)]
        if earlier and DESCRIPTION_FILE not in earlier:
            raise MetalmError(f"{destination} holds files that are not an export. Choose a new or empty folder.")
        card_name = _CARD_BESIDE_USERS if _CARD in earlier and _card_was_edited(filesystem, path) else _CARD
        filesystem.makedirs(path, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=Path(path).parent if is_local else None) as scratch:
            _write(trained, state, Path(scratch), base, card_name)
            # The description goes first, so that an interrupted export may be written over.
            names = sorted(os.listdir(scratch), key=lambda name: name != DESCRIPTION_FILE)
            move = os.replace if is_local else filesystem.put_file
            for name in names:
                move(f"{scratch}/{name}", f"{path}/{name}")
        for name in set(earlier) - set(names):
            if any(fnmatch.fnmatch(name, pattern) for pattern in _REPLACED):
                filesystem.rm_file(f"{path}/{name}")
    except OSError as error:
        raise MetalmError(
            f"Cannot write the export {destination}: {error}. Free space or choose another folder."
        ) from error


def _card_was_edited(filesystem: Any, path: str) -> bool:
    try:
        written = json.loads(filesystem.cat_file(f"{path}/{DESCRIPTION_FILE}")).get("card_sha256")
    except ValueError:
        return True
    return hashlib.sha256(filesystem.cat_file(f"{path}/{_CARD}")).hexdigest() != written


def _write(trained: Trained, state: Mapping[str, Tensor], folder: Path, base: str | None, card_name: str) -> None:
    from safetensors import SafetensorError

    description = {name: value for name, value in trained.data.to_dict().items() if name != "tokenizer_files"}
    if trained.adapters is not None and trained.settings.is_quantized:
        description["adapters_trained_on"] = trained.settings.weights_dtype
    description["generation"] = dict(trained.chosen_generation)
    suits_version_4 = True
    try:
        with quiet_transformers():
            if base is None:
                suits_version_4 = _write_model(trained, state, folder)
            else:
                description["adapters"] = _write_adapters(trained, _host_state(state), folder, base)
            if trained.generation_config is not None:
                trained.generation_config.save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(error) from error
    trained.data.write_tokenizer(folder)
    adapt_tokenizer(folder, trained.data.load_tokenizer())
    adapters = description.get("adapters")
    card = model_card(trained.auto_class, trained.settings, trained.data, adapters, suits_version_4).encode()
    (folder / card_name).write_bytes(card)
    description["card_sha256"] = hashlib.sha256(card).hexdigest()
    text = json.dumps({"format_version": EXPORT_VERSION, **description}, indent=2, ensure_ascii=False)
    (folder / DESCRIPTION_FILE).write_text(text + "\n", encoding="utf-8")


def _host_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return pruned_state({name: weight.detach().cpu() for name, weight in state.items()})


def _write_model(trained: Trained, state: Mapping[str, Tensor], folder: Path) -> bool:
    """Says whether transformers 4 can read it as the same model."""
    model = trained.model
    is_quantized = trained.settings.is_quantized
    if is_quantized:
        state = plain_state(model, state, trained.adapters)
    elif trained.adapters and trained.settings.lora:
        state = merged_state(model, _host_state(state), trained.settings.lora, trained.adapters)
    else:
        state = _host_state(state)
    weights, must_untie = weights_to_save(model, state)
    weights, changes, suits_version_4 = portable_weights(model.config, state, weights)
    if is_quantized:
        model.save_pretrained(folder, state_dict={name: each for name, each in weights.items() if not each.is_meta})
        add_restored_layers(model, folder)
    else:
        model.save_pretrained(folder, state_dict=weights)
    if must_untie:
        changes["tie_word_embeddings"] = False
    return adapt_config(folder, model.config, changes) and suits_version_4


def _write_adapters(trained: Trained, state: Mapping[str, Tensor], folder: Path, base: str) -> dict[str, Any]:
    """Gives what a peft folder does not say: how the base model has to be changed before the adapters fit."""
    assert trained.adapters and trained.settings.lora
    model = trained.model
    task = trained.data.task
    require_unchanged_base(base, trained.auto_class, trained.settings, state, trained.adapters)
    shapes = write_peft_folder(folder, model, state, trained.settings.lora, trained.adapters, base, task)
    changes = without_paths(trained.settings.config or {})
    if task == "classification":
        changes.pop("num_labels", None)
        changes |= {name: getattr(model.config, name) for name in _CLASSIFIER_CONFIG}
    return {"base": base_name(base), "config": changes, "vocab_size": vocabulary_size(model), "shapes": shapes}
