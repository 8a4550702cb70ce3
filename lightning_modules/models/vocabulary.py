"""Fit a model's embeddings and head to a tokenizer, and train what is new in a model that is frozen."""

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from datamodules.description import DataDescription
from datamodules.errors import MetalmError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_CHARACTER_SPREAD = 0.5  # As a share of the standard deviation of the pretrained rows.
_SIZES = ("num_embeddings", "out_features", "vocab_size", "padding_idx")
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
ROWS = "_new_rows"  # `weight_new_rows` stands for some rows of `weight`, and likewise for a bias.


def vocabulary_size(model: "PreTrainedModel") -> int:
    return model.get_input_embeddings().weight.shape[0]


def fit_vocabulary(model: "PreTrainedModel", data: DataDescription, exactly: bool) -> None:
    """Grow the embeddings to the tokenizer's size. A new model with no size of its own takes `exactly` that."""
    size = vocabulary_size(model)
    if exactly:
        model.config.bos_token_id = data.bos_id
        model.config.eos_token_id = data.eos_id
        if (getattr(model.config, "pad_token_id", None) or 0) >= data.vocab_size:
            model.config.pad_token_id = None
        if data.vocab_size != size:
            resize(model, data.vocab_size, at_random=True)
    elif data.vocab_size > size and _uses_tokens_from(data, size):
        resize(model, data.vocab_size)


def add_later_tokens(model: "PreTrainedModel", data: DataDescription, earlier_size: int) -> range:
    """For data with more tokens than the model has met so far. Gives the ids that are new to the model."""
    first = min(vocabulary_size(model), earlier_size)
    fit_vocabulary(model, data, exactly=False)
    start_characters(model, data, earlier_size)
    return range(first, min(data.vocab_size, vocabulary_size(model)))


def _uses_tokens_from(data: DataDescription, size: int) -> bool:
    """Whether a batch can hold a token that the model lacks. Gemma 3's tokenizer has one that only images use."""
    if data.adds_characters and not data.new_characters:
        return True  # The tokenizer is that of a checkpoint, whose rows are about to be loaded.
    tokenizer = data.load_tokenizer()
    added = tokenizer.added_tokens_decoder
    lacking = range(size, min([data.vocab_size, *data.new_characters]))
    if any(index not in added for index in lacking):
        raise MetalmError(
            f"The tokenizer has {data.vocab_size:,} tokens and the model has {size:,}. Use the model's own tokenizer."
        )
    named = {str(getattr(tokenizer, name, None)) for name in (*_NAMED_TOKENS, "src_lang", "tgt_lang")}
    template = str(tokenizer.chat_template)
    for index in lacking:
        text = added[index].content
        is_asked_for = (
            text in named
            or text in (*data.added_tokens, *data.allowed_special)
            or text in template
            or "extra_id" in text
        )
        if is_asked_for or not added[index].special:  # Users' text never becomes a special token.
            return True
    return bool(data.new_characters)


@torch.no_grad()
def start_characters(model: "PreTrainedModel", data: DataDescription, known: int) -> None:
    """Give each added character from the id `known` on a row of its own, around the mean of the pretrained ones.

    From equal rows, T5 cannot tell the characters apart for long: its embeddings dwarf an optimizer's steps.
    """
    if not data.new_characters:
        return
    first, stop = data.new_characters
    start = max(first, known)
    generator = torch.Generator().manual_seed(0)  # So that every rank and every rerun has the same rows.
    for weight in vocabulary_weights(model):
        deviation, mean = torch.std_mean(weight[:first].float(), dim=0)
        noise = torch.randn(weight[start:stop].shape, generator=generator).to(weight.device)
        weight[start:stop] = mean + _CHARACTER_SPREAD * deviation * noise


def resize(model: "PreTrainedModel", size: int, at_random: bool = False) -> None:
    """Change each tensor that has a row for each token, in place. New rows are the old ones' mean, or random.

    transformers' own method also ties or replaces layers: Flan-T5 loses its head, and an untied BART its embeddings.
    """
    _set_size(model.config, size)
    wanted = empty_model(model)
    shapes = {name: tensor.shape for name, tensor in wanted.state_dict().items()}
    generator = torch.Generator().manual_seed(0)  # So that every rank and every rerun adds the same rows.
    for name, tensor in model.state_dict(keep_vars=True).items():
        shape = shapes.get(plain_name(name), tensor.shape)
        if shape != tensor.shape and tensor.is_floating_point():  # Quantised layers keep their codes in any shape.
            tensor.data = _resized(tensor.data, shape, generator if at_random else None)
            tensor.grad = None
    layers = dict(wanted.named_modules())
    for name, layer in model.named_modules():
        wanted_attributes = vars(layers.get(plain_name(name), layer))
        for attribute in _SIZES:
            if attribute in vars(layer) and attribute in wanted_attributes:
                vars(layer)[attribute] = wanted_attributes[attribute]


def _set_size(config: "PreTrainedConfig", size: int) -> None:
    config = config.get_text_config()
    config.vocab_size = size
    if getattr(config, "share_encoder_decoder_embeddings", False):  # Marian has two sizes.
        config.decoder_vocab_size = size


def vocabulary_shapes(model: "PreTrainedModel") -> dict[str, list[int]]:
    """By name, the shapes of all tensors that depend on the vocabulary's size."""
    config = copy.deepcopy(model.config)
    _set_size(config, vocabulary_size(model) + 1)
    with torch.device("meta"):
        larger = type(model)(config).state_dict()
    now = empty_model(model).state_dict()
    return {name: list(tensor.shape) for name, tensor in now.items() if tensor.shape != larger[name].shape}


def _resized(old: Tensor, shape: torch.Size, generator: torch.Generator | None) -> Tensor:
    (axis,) = (axis for axis in range(old.ndim) if old.shape[axis] != shape[axis])
    if shape[axis] < old.shape[axis]:
        return old.narrow(axis, 0, shape[axis]).clone()
    mean = old.mean(dim=axis, keepdim=True, dtype=torch.float32)
    new = mean.expand(shape).narrow(axis, 0, shape[axis] - old.shape[axis])
    if generator is not None:
        new = torch.randn(new.shape, generator=generator).to(old.device) * old.float().std()
    return torch.cat([old, new.to(old.dtype)], dim=axis)


def vocabulary_weights(model: "PreTrainedModel") -> list[nn.Parameter]:
    """The weights in use that have a row for each token."""
    stacks = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [model]
    layers = [stack.get_input_embeddings() for stack in stacks] + [model.get_output_embeddings()]
    weights = [getattr(layer, name, None) for layer in layers for name in ("weight", "bias")]
    size = vocabulary_size(model)
    return list(dict.fromkeys(weight for weight in weights if weight is not None and len(weight) == size))


def first_new_token(data: DataDescription, model_size: int, pretrained_tokenizer: str | None) -> int:
    """Where the tokens begin that a pretrained model has never seen. It may have had spare rows for them."""
    from transformers import AutoTokenizer

    if pretrained_tokenizer is not None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            pretrained = AutoTokenizer.from_pretrained(pretrained_tokenizer, trust_remote_code=False)
            # For a folder without a tokenizer, transformers makes up an empty one.
            if len(pretrained) > len(pretrained.all_special_tokens):
                return min(len(pretrained), model_size)
    markers = set(data.added_tokens.values()) - {data.bos_id, data.eos_id, data.pad_id}
    first = min([data.vocab_size, *data.new_characters])
    while first - 1 in markers:
        first -= 1
    return min(first, model_size)


def empty_model(model: "PreTrainedModel", **changes: Any) -> Any:
    """The model that transformers would build from this one's saved config, with no memory behind its weights."""
    config = type(model.config).from_dict(copy.deepcopy(model.config.to_dict()) | changes)
    with torch.device("meta"):
        return type(model)(config)


def plain_name(name: str) -> str:
    """The name that a weight or a layer had before an adapter wrapped it."""
    return name.replace(".base_layer", "")


def tied_names(model: "PreTrainedModel") -> dict[str, str]:
    """Map each later name of a tied weight to its first name."""
    first_names: dict[Tensor, str] = {}
    ties = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(weight, name)
        if name != first:
            ties[name] = first
    return ties


# New weights and the rows of new tokens train in float32, whatever the frozen weights' type. While a layer runs, hooks
# show it the weight that it expects. So it keeps its class, its `forward` and its ties, and an adapter can wrap it.


def train_whole(model: nn.Module, weights: Iterable[nn.Parameter]) -> None:
    trained = set(weights)
    frozen_types = {weight.dtype for weight in model.parameters() if weight not in trained and not weight.requires_grad}
    for weight in trained:
        weight.data = weight.data.float()
        weight.requires_grad_(True)
    if torch.bfloat16 in frozen_types:
        for layer in _owners(model, trained):
            _Overlay([layer], torch.bfloat16).attach(layer)


def train_rows(model: nn.Module, weights: Iterable[nn.Parameter], start: int, stop: int) -> None:
    """Rows `start` to `stop` of each weight become a parameter of their own, which is tied wherever the weight is."""
    rows = {weight: nn.Parameter(weight.detach()[start:stop].to(torch.float32, copy=True)) for weight in weights}
    layers = _owners(model, set(rows))
    for layer in layers:
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in rows:
                layer.register_parameter(name + ROWS, rows[weight])
        vars(layer)["first_new_row"] = start
        _Overlay([layer]).attach(layer)
    _Overlay(layers).attach(model)  # Some heads read the embedding's weight without calling it.


def merge_rows(model: nn.Module) -> None:
    """Undo `train_rows`, and keep the rows' values."""
    for layer in model.modules():
        for name, _ in list(layer.named_parameters(recurse=False)):
            if name.endswith(ROWS):
                weight_name = name.removesuffix(ROWS)
                with torch.no_grad():
                    getattr(layer, weight_name).copy_(weight_in_use(layer, weight_name))
                delattr(layer, name)


def weight_in_use(layer: nn.Module, name: str) -> Any:
    """A layer's `weight` or `bias`, with its new rows in place."""
    weight = getattr(layer, name)
    rows = getattr(layer, name + ROWS, None)
    if rows is None or name in vars(layer):
        return weight
    return _with_rows(weight, rows, vars(layer)["first_new_row"])


def state_with_rows(state: Mapping[str, Tensor], start: int) -> dict[str, Tensor]:
    """A state dict in which the new rows are part of their weights."""
    return {
        name: _with_rows(weight, state[name + ROWS], start) if name + ROWS in state else weight
        for name, weight in state.items()
        if not name.endswith(ROWS)
    }


def _with_rows(weight: Tensor, rows: Tensor, start: int) -> Tensor:
    return torch.cat([weight[:start], rows.to(weight.dtype), weight[start + len(rows) :]])


def _owners(model: nn.Module, weights: set[nn.Parameter]) -> list[nn.Module]:
    return [layer for layer in model.modules() if not weights.isdisjoint(layer.parameters(recurse=False))]


class _Overlay:
    """For the length of a call, hides the layers' parameters behind plain attributes that hold the weights in use."""

    def __init__(self, layers: list[nn.Module], dtype: torch.dtype | None = None) -> None:
        self._layers = layers
        self._dtype = dtype
        self._shown: list[tuple[nn.Module, str]] = []

    def attach(self, caller: nn.Module) -> None:
        caller.register_forward_pre_hook(self.show)
        caller.register_forward_hook(self.hide, always_call=True)

    def show(self, *_: Any) -> None:
        made: dict[Tensor, Tensor] = {}
        for layer in self._layers:
            for name, weight in layer.named_parameters(recurse=False):
                if name.endswith(ROWS) or name in vars(layer):
                    continue
                if weight not in made:
                    made[weight] = weight_in_use(layer, name).to(self._dtype or weight.dtype)
                if made[weight] is not weight:
                    vars(layer)[name] = made[weight]
                    self._shown.append((layer, name))

    def hide(self, *_: Any) -> None:
        while self._shown:
            layer, name = self._shown.pop()
            del vars(layer)[name]
