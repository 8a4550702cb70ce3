"""Export a quantised model as the plain float32 model that computes the same, a few layers at a time."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_modules.network.embeddings import plain_name
from lightning_modules.network.lora import Adapters
from lightning_modules.network.new_weights import state_with_rows
from lightning_modules.network.quantized import quantized_layers

SHARD_BYTES = 2**30


def plain_state(model: Any, state: Mapping[str, Tensor], adapters: Adapters | None) -> dict[str, Tensor]:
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


def add_restored_layers(model: Any, folder: Path) -> None:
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


def _shards(model: Any) -> Iterator[dict[str, Tensor]]:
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


def _wrappers(model: Any) -> dict[str, list[Any]]:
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
