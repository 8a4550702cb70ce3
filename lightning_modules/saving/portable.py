"""Make an export's files fit for other machines: without this one's paths, and read alike by transformers 4.57 and 5.

Version 4 ignores the settings that version 5 renamed, and takes its defaults for them without a word. Version 5 still
reads the old names, so the files get both.
"""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from datamodules.redaction import shareable

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_PATH_ENDINGS = ("_file", "_path", "_dir", "_spm")
_T5_TYPES = ("t5", "mt5", "umt5", "longt5")
_SLIDING, _FULL = "sliding_attention", "full_attention"
# By the start of a model's type: what version 4 calls each kind of layer's `rope_theta`.
_THETA_NAMES = {
    "gemma3": {_FULL: "rope_theta", _SLIDING: "rope_local_base_freq"},
    "modernbert": {_FULL: "global_rope_theta", _SLIDING: "local_rope_theta"},
}


def portable_weights(
    config: "PreTrainedConfig", state: Mapping[str, Tensor], weights: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any], bool]:
    """The weights to save, the changes to the config that go with them, and whether version 4 can hold them."""
    if config.model_type not in (*_T5_TYPES, "marian"):
        return weights, {}, True
    # In version 4 the encoder and the decoder of these have one embedding layer, whatever the config says.
    encoder, decoder = (weight for name, weight in state.items() if name.endswith("embed_tokens.weight"))
    shares_embeddings = encoder.equal(decoder) or not getattr(config, "share_encoder_decoder_embeddings", True)
    if config.model_type == "marian":
        return weights, {}, shares_embeddings
    head = state["lm_head.weight"]
    is_scaled = getattr(config, "scale_decoder_outputs", False)
    if is_scaled and head.equal(decoder):
        return weights, {"tie_word_embeddings": True}, shares_embeddings
    # Version 4 scales the logits if the head is tied, and only then. So any other head is untied and holds its scale.
    head = head.float() * config.d_model**-0.5 if is_scaled else head.clone()
    changes = {"tie_word_embeddings": False, "scale_decoder_outputs": False}
    return weights | {"lm_head.weight": head}, changes, shares_embeddings


def adapt_config(folder: Path, config: "PreTrainedConfig", changes: Mapping[str, Any]) -> bool:
    """Rewrite the saved config.json with these changes. Says whether version 4's names can describe the model."""
    path = folder / "config.json"
    settings = _read(path) | dict(changes)
    with_both = _with_old_names(settings)
    try:
        # Version 5 prefers some old names, so they are written only if it still reads the same positions from them.
        are_alike = with_both == settings or _positions(config, with_both) == _positions(config, settings)
    except Exception:  # A config's class may refuse names that it never had, in any way.
        are_alike = False
    _write(path, with_both if are_alike else settings)
    return are_alike


def _positions(config: "PreTrainedConfig", settings: Mapping[str, Any]) -> dict[str, Any]:
    read = type(config).from_dict(copy.deepcopy(settings))
    parameters = getattr(read.get_text_config(), "rope_parameters", None) or {}
    return {name: value for name, value in parameters.items() if name != "type"}


def _with_old_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model with several parts has a config within its config for each."""
    old = {
        name: _with_old_names(part) if name.endswith("_config") and isinstance(part, dict) else part
        for name, part in config.items()
    }
    model_type = config.get("model_type", "")
    if model_type == "qwen3_moe" and "num_local_experts" in config:
        old["num_experts"] = config["num_local_experts"]
    if model_type == "granitemoehybrid" and config.get("layer_types"):
        old["layer_types"] = ["attention" if layer == _FULL else "mamba" for layer in config["layer_types"]]
    if model_type.startswith("modernbert"):
        layers = config["layer_types"]
        old["global_attn_every_n_layers"] = [*layers, _FULL].index(_FULL, 1)
    if config.get("rope_parameters"):
        old |= _old_rope_settings(model_type, config["rope_parameters"])
    return old


def _old_rope_settings(model_type: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    scaling = dict(parameters.get(_FULL) or parameters)
    old = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    for start, names in _THETA_NAMES.items():
        if model_type.startswith(start) and _FULL in parameters:
            old = {name: parameters[layer]["rope_theta"] for layer, name in names.items() if parameters.get(layer)}
    if model_type.startswith("gpt_neox"):
        old = {"rotary_emb_base": old["rope_theta"], "rotary_pct": old["partial_rotary_factor"]}
    if scaling.get("rope_type", "default") == "default":
        return old
    if model_type.startswith("phi") and scaling["rope_type"] == "longrope" and model_type != "phimoe":
        scaling = {"type": "longrope", "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
    return old | {"rope_scaling": scaling}


def adapt_tokenizer(folder: Path, tokenizer: "PreTrainedTokenizerBase") -> None:
    """Rewrite the tokenizer_config.json that `tokenizer` was saved with."""
    path = folder / "tokenizer_config.json"
    settings = _read(path)
    if isinstance(settings.get("extra_special_tokens"), list):  # To version 4 that name means a dict.
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if (folder / "tokenizer.json").exists() and not hasattr(tokenizer, "src_lang"):
        # A model's own class rebuilds parts of tokenizer.json, in each version in its own way. This one only reads it.
        pre_tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["pre_tokenizer"] or {}
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings |= {
            name: getattr(tokenizer, name) for name in ("model_input_names", "padding_side", "truncation_side")
        }
        if "add_prefix_space" in pre_tokenizer:
            settings["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    _write(path, settings)


def without_paths(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Paths are found by the names of their entries, since a label or a token may look like one."""
    return {name: shareable(value) if name.endswith(_PATH_ENDINGS) else value for name, value in entries.items()}


def _read(path: Path) -> dict[str, Any]:
    def converted(entries: dict[str, Any]) -> Any:
        # Version 5 writes infinity as {"__float__": "Infinity"}.
        return float(entries["__float__"]) if "__float__" in entries else without_paths(entries)

    return json.loads(path.read_text(encoding="utf-8"), object_hook=converted)


def _write(path: Path, settings: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
