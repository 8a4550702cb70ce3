"""Low-rank adapters: which layers get them, and what trains beside them."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from datamodules.errors import MetalmError, suggestion
from lightning_modules.models.loading import import_bitsandbytes
from lightning_modules.models.probes import probe_ids, probing
from lightning_modules.models.vocabulary import merge_rows, plain_name, train_rows, train_whole, vocabulary_weights
from lightning_modules.settings import Lora

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The layers of an expert, before transformers fused them.
_UNFUSED_EXPERTS = ("w1", "w2", "w3", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class Adapters:
    """All that trains under LoRA. A checkpoint keeps it, since a model rebuilt from a config cannot tell what was new.

    Names are those of the model without adapters.
    """

    layers: list[str]  # peft's `target_modules`.
    fused: list[str] = field(default_factory=list)  # peft's `target_parameters`.
    whole: list[str] = field(default_factory=list)  # Weights that train as they would without LoRA.
    new_tokens: list[int] = field(default_factory=list)  # The first one's id and the end, if there are any.


def plan_adapters(
    model: "PreTrainedModel", lora: Lora, whole: Sequence[str] = (), new_tokens: range = range(0)
) -> Adapters:
    targets = lora.targets or ["all-linear"]
    if isinstance(lora.targets, str):
        targets = [lora.targets]
    layers = []
    fused = []
    for target in targets:
        if target == "all-linear":
            layers += _linear_layers(model)
            fused += _expert_weights(model)
            continue
        experts = [name for name in _expert_weights(model) if _ends_with(name, target) or _is_in(name, target)]
        is_layer = any(_ends_with(name, target) for name, _ in model.named_modules())
        if not is_layer and not experts:
            experts = [name for name, _ in model.named_parameters() if _ends_with(name, target)]
        if not is_layer and not experts:
            _require_unfused_name(model, target)
        if not experts or (is_layer and not any(_is_in(name, target) for name in experts)):
            layers += _effective_targets(model, target)
        fused += experts
    if not layers and not fused:
        raise MetalmError("No layer of model.lora.targets could be adapted. Name others, or leave targets out.")
    tokens = [new_tokens.start, new_tokens.stop] if new_tokens else []
    return Adapters(layers=layers, fused=sorted(set(fused)), whole=sorted(set(whole)), new_tokens=tokens)


def add_adapters(model: "PreTrainedModel", lora: Lora, adapters: Adapters) -> None:
    """Change the model in place, so that it stays an ordinary transformers model."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    inject(model, lora, adapters)
    for weight in model.parameters():
        if weight.requires_grad:  # peft gives them the frozen weights' type, in which small updates are lost.
            weight.data = weight.data.float()
    train_whole(model, [weights[name] for name in adapters.whole])
    _train_new_tokens(model, adapters)


def inject(model: "PreTrainedModel", lora: Lora, adapters: Adapters) -> Any:
    """Have peft wrap the layers. It gives the tuner, which can merge them again."""
    import_bitsandbytes()
    from peft import LoraModel

    with warnings.catch_warnings():
        # peft corrects `fan_in_fan_out` for each layer. Tied embeddings matter in merging, and our export unties them.
        warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings")
        try:
            tuner = LoraModel(model, peft_config(model, lora, adapters), "default")
        except ValueError as error:
            raise MetalmError(f"model.lora: {error}") from error
    if lora.dropout and adapters.fused:
        # `peft_config` had to turn dropout off for all adapters. Give it back to those that are not on fused experts.
        for layer in model.modules():
            if hasattr(layer, "lora_dropout") and not hasattr(layer, "parameter_name"):
                layer.lora_dropout["default"] = nn.Dropout(lora.dropout)
    return tuner


def peft_config(model: "PreTrainedModel", lora: Lora, adapters: Adapters, **more: Any) -> Any:
    from peft import LoraConfig
    from transformers.pytorch_utils import Conv1D

    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=0.0 if adapters.fused else lora.dropout,  # peft refuses any dropout beside fused experts.
        target_modules=list(adapters.layers),
        target_parameters=list(adapters.fused) or None,
        fan_in_fan_out=not adapters.fused and any(isinstance(layer, Conv1D) for layer in model.modules()),
        **more,
    )


def remove_adapters(model: "PreTrainedModel") -> None:
    """Undo `add_adapters`. What the adapters had learnt is lost."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    merge_rows(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, BaseTunerLayer) and name == plain_name(name):
            model.set_submodule(name, layer.get_base_layer())
    del model.peft_config


def extend_new_tokens(model: "PreTrainedModel", adapters: Adapters, new_tokens: range) -> Adapters:
    """For a later fit that adds more tokens. The model has been resized by now."""
    if any(hasattr(layer, "lora_A") for layer in (model.get_input_embeddings(), model.get_output_embeddings())):
        raise MetalmError(
            "Tokens cannot be added once the embeddings or the head have adapters. Start a new run from an export."
        )
    start = min([new_tokens.start, *adapters.new_tokens])
    adapters = dataclasses.replace(adapters, new_tokens=[start, new_tokens.stop])
    merge_rows(model)
    _train_new_tokens(model, adapters)
    return adapters


def _train_new_tokens(model: "PreTrainedModel", adapters: Adapters) -> None:
    if adapters.new_tokens:
        frozen = [weight for weight in vocabulary_weights(model) if not weight.requires_grad]
        train_rows(model, frozen, *adapters.new_tokens)


def _linear_layers(model: "PreTrainedModel") -> list[str]:
    """The base model's linear layers that are called. An adapter has no effect where only the weight is read."""
    from transformers.pytorch_utils import Conv1D

    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    linear = {
        name: layer for name, layer in model.named_modules() if layer in body and isinstance(layer, nn.Linear | Conv1D)
    }
    called = _called(model, list(linear.values()))
    names = []
    for name, layer in linear.items():
        parent, _, own_name = name.rpartition(".")
        # A state-space layer's fused kernel takes this weight directly, and peft refuses it for that reason.
        in_kernel = own_name == "out_proj" and hasattr(model.get_submodule(parent), "A_log")
        is_router = (
            "Router" in type(layer).__name__
        )  # It returns a tuple, to which peft cannot add an adapter's output.
        if (layer in called or "expert" in name) and not in_kernel and not is_router:
            names.append(name)
    return names


def _effective_targets(model: "PreTrainedModel", target: str) -> list[str]:
    """The target, or the layers that stand for it. peft accepts some on which an adapter could not do its work."""
    named = {name: layer for name, layer in model.named_modules() if _ends_with(name, target)}
    for name, layer in named.items():
        has_own_lookup = isinstance(layer, nn.Embedding) and type(layer).forward is not nn.Embedding.forward
        if has_own_lookup and not hasattr(layer, "embed_scale"):
            raise MetalmError(
                f"model.lora.targets names {name}, which works out its own rows, so an adapter could not be merged "
                "into it. Remove it."
            )
    body = {
        name: layer for name, layer in model.base_model.named_modules() if isinstance(layer, nn.Embedding | nn.Linear)
    }
    if set(body.values()).isdisjoint(named.values()):
        return [target]
    idle = set(body.values()) - _called(model, list(body.values()))
    idle_names = [name for name, layer in named.items() if layer in idle and "expert" not in name]
    if not idle_names:
        return [target]
    # An encoder-decoder's `shared` only holds the weight, which each stack looks up through a layer of its own.
    weights = {named[name].weight for name in idle_names}
    embeddings = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Embedding)}
    sharing = [name for name, layer in embeddings.items() if layer not in idle and layer.weight in weights]
    if not sharing:
        raise MetalmError(
            f"The model never calls {idle_names[0]}, so an adapter could not train. Remove it from model.lora.targets."
        )
    return sharing + [name for name in named if name not in idle_names]


def _called(model: "PreTrainedModel", layers: list[nn.Module]) -> set[nn.Module]:
    """The layers that a few tokens of text reach, or all if the model cannot be tried."""
    called = set()
    ids = probe_ids(model.device)
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    hooks = [layer.register_forward_hook(lambda layer, *_: called.add(layer)) for layer in layers]
    try:
        with probing(model):
            model.base_model(input_ids=ids, **inputs)
            return called
    finally:
        for hook in hooks:
            hook.remove()
    return set(layers)


def _expert_weights(model: "PreTrainedModel") -> list[str]:
    """transformers stacks a mixture's experts in one tensor for each projection."""
    return [name for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name]


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _is_in(weight: str, target: str) -> bool:
    """Whether the target names the weight's own layer, as `experts` does."""
    return _ends_with(weight.rpartition(".")[0], target)


def _require_unfused_name(model: "PreTrainedModel", target: str) -> None:
    """peft passes over an unknown target as long as it finds another. It knows the experts' earlier names."""
    if not (_expert_weights(model) and target.rpartition(".")[2] in _UNFUSED_EXPERTS):
        remedy = suggestion(target, {name.rpartition(".")[2] for name, _ in model.named_modules()}) or " Remove it."
        raise MetalmError(f"model.lora.targets names {target!r}, and the model has no such layer.{remedy}")
