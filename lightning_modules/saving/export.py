"""Write a folder that plain transformers loads, or one of adapters that peft does."""

import dataclasses
import fnmatch
import hashlib
import json
import os
import posixpath
import shutil
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fsspec
import lightning as L
import torch
from fsspec.implementations.local import LocalFileSystem
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from datamodules.errors import MetalmError
from datamodules.files import make_folder
from datamodules.lightning_internals import attached_trainer
from lightning_modules.models.loading import quiet_transformers
from lightning_modules.models.lora import Adapters, inject
from lightning_modules.models.opening import DESCRIPTION_FILE, EXPORT_VERSION
from lightning_modules.models.peft_folders import (
    BASE_DIGEST_FILE,
    base_name,
    find_base,
    require_unchanged_base,
    write_peft_folder,
)
from lightning_modules.models.quantized import quantized_layers
from lightning_modules.models.vocabulary import empty_model, plain_name, state_with_rows, tied_names, vocabulary_size
from lightning_modules.saving.checkpoint import Trained
from lightning_modules.saving.model_card import model_card, with_outcome
from lightning_modules.saving.portable import adapt_config, adapt_tokenizer, portable_weights, without_paths
from lightning_modules.settings import QUANTIZATIONS, Lora

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CARD = "README.md"
_CARD_BESIDE_USERS = "USAGE.md"
# Left from an earlier export, any of these would be loaded in place of the new files, or with them.
_REPLACED = ("model*.safetensors*", "adapter_model.safetensors", BASE_DIGEST_FILE, "*config.json", "*.jinja")
_CLASSIFIER_CONFIG = ("id2label", "label2id", "problem_type", "pad_token_id")
SHARD_BYTES = 2**30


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
    trained = dataclasses.replace(trained, data=with_outcome(trained.data, trainer))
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
            earlier += [posixpath.relpath(name, path) for name in filesystem.glob(f"{path}/*_chat_templates/*")]
        if earlier and DESCRIPTION_FILE not in earlier:
            raise MetalmError(f"{destination} holds files that are not an export. Choose a new or empty folder.")
        card_name = _CARD_BESIDE_USERS if _CARD in earlier and _card_was_edited(filesystem, path) else _CARD
        make_folder(destination)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=Path(path).parent if is_local else None) as scratch:
            _write(trained, state, Path(scratch), base, card_name)
            # The description goes first, so that an interrupted export may be written over.
            written = (file.relative_to(scratch).as_posix() for file in Path(scratch).rglob("*") if file.is_file())
            names = sorted(written, key=lambda name: name != DESCRIPTION_FILE)
            move = os.replace if is_local else filesystem.put_file
            for name in names:
                if "/" in name:
                    make_folder(posixpath.dirname(f"{destination}/{name}"))
                move(f"{scratch}/{name}", f"{path}/{name}")
        for name in set(earlier) - set(names):
            if any(fnmatch.fnmatch(name, pattern) for pattern in _REPLACED):
                filesystem.rm_file(f"{path}/{name}")
    except OSError as error:
        raise MetalmError(
            f"Cannot write the export {destination}: {error}. Free space or choose another folder."
        ) from error


def _card_was_edited(filesystem: fsspec.AbstractFileSystem, path: str) -> bool:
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
    card = model_card(trained, adapters, suits_version_4).encode()
    (folder / card_name).write_bytes(card)
    description["card_sha256"] = hashlib.sha256(card).hexdigest()
    text = json.dumps({"format_version": EXPORT_VERSION, **description}, indent=2, ensure_ascii=False)
    (folder / DESCRIPTION_FILE).write_text(text + "\n", encoding="utf-8")
    # safetensors writes a temporary file, which only its owner may read, whatever the umask.
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / DESCRIPTION_FILE, weights)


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


# From a trained model's state dict to the weights of a plain model that computes the same.


def merged_state(
    model: "PreTrainedModel", state: Mapping[str, Tensor], lora: Lora, adapters: Adapters
) -> dict[str, Tensor]:
    """peft merges a copy on the host, because the model itself may be sharded or on a device, and may train on.

    Adapted weights come out in float32: rounding to bfloat16 would undo much of a small change.
    """
    if adapters.new_tokens:
        state = state_with_rows(state, adapters.new_tokens[0])
    copy = empty_model(model)
    with torch.device("meta"):
        tuner = inject(copy, lora, adapters)
    # Each adapted layer gets a weight of its own, so that merging into a head does not change a tied embedding.
    untied = {name: weight.to(torch.float32, copy=True) for name, weight in state.items() if ".base_layer." in name}
    copy.load_state_dict({**state, **untied}, assign=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        return tuner.merge_and_unload().state_dict()


def pruned_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """torch keeps a pruned weight as `weight_orig` and `weight_mask`, until pruning is made permanent."""
    plain = dict(state)
    for name in [name.removesuffix("_orig") for name in state if name.endswith("_orig")]:
        if f"{name}_mask" in state:
            plain[name] = plain.pop(f"{name}_orig") * plain.pop(f"{name}_mask")
    return plain


def _require_same_layout(empty: "PreTrainedModel", state: Mapping[str, Tensor]) -> None:
    """transformers would load such a folder with a warning at most, and fill the gaps at random."""
    wanted = {name: tensor.shape for name, tensor in empty.state_dict().items()}
    actual = {name: tensor.shape for name, tensor in state.items()}
    for name in sorted(wanted.keys() | actual.keys()):
        if wanted.get(name) != actual.get(name):
            raise MetalmError(
                f"The model's {name} is not what its config describes, so transformers could not load an export. "
                "Change layers through the config, and keep layers of your own on the module, outside module.model."
            )


def weights_to_save(model: "PreTrainedModel", state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], bool]:
    """Leave out what transformers will tie on loading. Also say whether the config must stop it from tying.

    The values decide, not the live model: a move or a gather unties tensors, and so does merging an adapter.
    """
    empty = empty_model(model)
    _require_same_layout(empty, state)
    ties = tied_names(empty)
    must_untie = not all(state[name].equal(state[first]) for name, first in ties.items())
    if must_untie:
        remaining = tied_names(empty_model(model, tie_word_embeddings=False))
        # T5's config ignores the setting. transformers then keeps apart two saved weights that differ.
        must_untie = remaining != ties
        ties = {name: first for name, first in remaining.items() if state[name].equal(state[first])}
    weights = {}
    addresses = set()
    for name, weight in state.items():
        if name not in ties:
            weights[name] = weight.clone() if weight.data_ptr() in addresses else weight
            addresses.add(weight.data_ptr())
    return weights, must_untie


# A quantised model is exported as the plain float32 model that computes the same, a few layers at a time.


def plain_state(model: "PreTrainedModel", state: Mapping[str, Tensor], adapters: Adapters | None) -> dict[str, Tensor]:
    """The plain model's weights, on the host and with adapters merged in. The quantised ones have only their shape."""
    if adapters is not None and adapters.new_tokens:
        state = state_with_rows(state, adapters.new_tokens[0])
    layers = quantized_layers(model)
    left_out = {f"{name}.{part}" for name in layers for part in ("weight", "scales")}
    wrappers = _wrappers(model)
    plain = {
        plain_name(name): _merged(weight, wrappers[plain_name(name)]).cpu()
        for name, weight in state.items()
        if name not in left_out and ".lora_" not in name
    }
    for name, layer in layers.items():
        weight = torch.empty(layer.out_features, layer.in_features, device="meta")
        plain[f"{plain_name(name)}.weight"] = weight.T if layer.transposed else weight
    return plain


def add_restored_layers(model: "PreTrainedModel", folder: Path) -> None:
    """`folder` holds the other weights, in one file. It becomes the first of several."""
    first = (folder / "model.safetensors").rename(folder / _shard_name(1))
    with safe_open(first, "pt") as file:
        files = dict.fromkeys(file.keys(), first.name)
    for number, shard in enumerate(_shards(model), 2):
        save_file(shard, folder / _shard_name(number), metadata={"format": "pt"})
        files |= dict.fromkeys(shard, _shard_name(number))
        shard.clear()
    size = sum((folder / name).stat().st_size for name in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _shards(model: "PreTrainedModel") -> Iterator[dict[str, Tensor]]:
    wrappers = _wrappers(model)
    shard: dict[str, Tensor] = {}
    for path, layer in quantized_layers(model).items():
        name = f"{plain_name(path)}.weight"
        weight = _merged(layer.restored(), wrappers[name])
        if shard and weight.nbytes + sum(other.nbytes for other in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = (weight.T if layer.transposed else weight).contiguous().cpu()
    yield shard


def _wrappers(model: "PreTrainedModel") -> dict[str, list[Any]]:
    """peft's layers, by the name of the weight that they adapt."""
    wrappers = defaultdict(list)
    for name, layer in model.named_modules(remove_duplicate=False):
        if hasattr(layer, "get_delta_weight"):
            wrappers[f"{plain_name(name)}.{getattr(layer, 'parameter_name', 'weight')}"].append(layer)
    return wrappers


def _merged(weight: Tensor, wrappers: list[Any]) -> Tensor:
    for wrapper in wrappers:
        weight = weight + wrapper.get_delta_weight("default").to(weight.device)
    return weight.detach()


def _shard_name(number: int) -> str:
    return f"model-{number:05d}.safetensors"
