"""From a trained model's state dict to the weights of a plain model that computes the same."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from datamodules.errors import MetalmError
from lightning_modules.network.embeddings import empty_model
from lightning_modules.network.lora import Adapters, Lora, inject
from lightning_modules.network.new_weights import state_with_rows


def merged_state(model: Any, state: Mapping[str, Tensor], lora: Lora, adapters: Adapters) -> dict[str, Tensor]:
    """peft merges a copy on the host, because the model itself may be sharded or on a device, and may train on.

    Adapted weights come out in float32: rounding to bfloat16 would undo much of a small change.
    """
    if adapters.new_tokens:
        state = state_with_rows(state, adapters.new_tokens[0])
    copy = empty_model(model)
    with torch.device("meta"):
        tuner = inject(copy, lora, adapters)
    # Each adapted layer gets a weight of its own, so that merging into a head does not change a tied embedding.
    own = {name: weight.to(torch.float32, copy=True) for name, weight in state.items() if ".base_layer." in name}
    copy.load_state_dict({**state, **own}, assign=True)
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


def _require_same_layout(empty: Any, state: Mapping[str, Tensor]) -> None:
    """transformers would load such a folder with a warning at most, and fill the gaps at random."""
    wanted = {name: tensor.shape for name, tensor in empty.state_dict().items()}
    found = {name: tensor.shape for name, tensor in state.items()}
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise MetalmError(
                f"The model's {name} is not what its config describes, so transformers could not load an export. "
                "Change layers through the config, and keep layers of your own on the module, outside module.model."
            )


def weights_to_save(model: Any, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], bool]:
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


def tied_names(model: Any) -> dict[str, str]:
    """Map each later name of a tied weight to its first name."""
    first_names: dict[Tensor, str] = {}
    ties = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(weight, name)
        if name != first:
            ties[name] = first
    return ties
