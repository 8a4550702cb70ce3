"""The one generation config that validation, checkpoints and exports share.

It starts as the base model's, less the settings that training makes obsolete. The data's tokens and lengths override
that, and the user's `model.generation` overrides both.
"""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import rank_zero_info

from datamodules.description import DataDescription
from datamodules.errors import MetalmError, suggestion
from lightning_modules.models.loading import quiet_transformers
from lightning_modules.models.opening import Opened

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

_LENGTHS = ("min_length", "min_new_tokens", "max_length", "max_new_tokens", "exponential_decay_length_penalty")
_SAMPLING = ("temperature", "top_p", "min_p", "top_h", "typical_p", "top_k", "epsilon_cutoff", "eta_cutoff")
_BEAM_SEARCH = ("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty")
# Validation scores one output for each input, and the same one each time.
_SEARCH = ("do_sample", "num_beams", "num_return_sequences")
# These models start their decoder with the token that ends the target.
_WRAPPING_TYPES = ("mbart", "plbart")


class GenerationChoices:
    """The settings that the user chose: by an argument, for an earlier export, or by editing the model's config."""

    def __init__(self, opened: Opened, settings: Mapping[str, Any], saved: Mapping[str, Any] | None) -> None:
        self.chosen = _start_config(opened, settings, saved)
        self._as_set = opened.model.generation_config.to_diff_dict()

    def config_with(self, model: "PreTrainedModel", from_data: Mapping[str, Any]) -> "GenerationConfig":
        """A copy of the model's config with the data's tokens and lengths, wherever the user has not chosen others."""
        self._note_edits(model.generation_config)
        config = copy.deepcopy(model.generation_config)
        for name, value in from_data.items():
            if name not in self.chosen and not (name == "max_length" and "max_new_tokens" in self.chosen):
                setattr(config, name, value)
        return config

    def apply(self, model: "PreTrainedModel", from_data: Mapping[str, Any]) -> None:
        model.generation_config = self.config_with(model, from_data)
        self._as_set = model.generation_config.to_diff_dict()

    def _note_edits(self, config: "GenerationConfig") -> None:
        # An unset setting counts only if it was chosen: a whole new config must not lose the data's tokens.
        now = dict.fromkeys(self.chosen) | config.to_diff_dict()
        for name, value in now.items():
            if value != self._as_set.get(name) and not name.startswith("_"):
                self.chosen[name] = value


def _start_config(opened: Opened, settings: Mapping[str, Any], saved: Mapping[str, Any] | None) -> dict[str, Any]:
    """Set the model's generation config from a module's `settings`, and give what the user has chosen.

    What was chosen for an export, or for the checkpoint whose `metalm` part is `saved`, holds until it is chosen anew.
    """
    model = opened.model
    chosen = _chosen_in(settings)
    earlier: Mapping[str, Any] = {}
    if saved is not None:
        at_construction = _chosen_in(saved["settings"])
        at_saving = saved.get("generation", {})  # Includes later edits to `model.generation_config`.
        earlier = {name: value for name, value in at_saving.items() if name not in at_construction}
        # Loading passes the saved arguments again. Where the caller has not replaced one, a later edit to it holds.
        for name in at_construction.keys() & chosen.keys() & at_saving.keys():
            if chosen[name] == at_construction[name]:
                chosen[name] = at_saving[name]
        if "generation_config" in saved:
            model.generation_config = type(model.generation_config).from_dict(saved["generation_config"])
    elif opened.description:
        earlier = opened.description.get("generation", {})
    kept = {name: value for name, value in earlier.items() if name not in chosen}
    if kept and saved is None:
        rank_zero_info(f"The export generates with {kept}. To change that, set model.generation.")
    start = (settings["config"] or {}).get("decoder_start_token_id")
    if start is not None and saved is None and model.config.model_type in _WRAPPING_TYPES:
        kept["decoder_start_token_id"] = start  # As a choice, it outlives an export and the data's language.
    _apply(model, kept, chosen, opened.is_new, settings["config"] or {})
    return kept | chosen


def _chosen_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    beams = {"num_beams": settings["beams"]} if settings.get("beams", 1) > 1 else {}
    return beams | (settings.get("generation") or {})


def _apply(
    model: "PreTrainedModel",
    kept: dict[str, Any],
    chosen: dict[str, Any],
    is_new: bool,
    given_config: Mapping[str, Any],
) -> None:
    """Set `model.generation_config`, and refuse now what transformers would refuse to save at the end of the run."""
    from transformers import GenerationConfig

    known = set(GenerationConfig().to_dict())
    for name in chosen:
        if name not in known:
            raise MetalmError(f"model.generation.{name} is not a setting of GenerationConfig.{suggestion(name, known)}")
    if "decoder_start_token_id" in chosen:
        raise MetalmError(
            "Training uses the decoder's start token too. Set model.config.decoder_start_token_id instead."
        )
    outdated = [*_LENGTHS, "_from_model_config"]
    if model.config.is_encoder_decoder:
        outdated += _SEARCH
    if is_new:
        # A config's defaults are for someone else's tokenizer.
        outdated += {"eos_token_id", "forced_bos_token_id", "forced_eos_token_id"} - set(given_config)
    settings = {name: value for name, value in model.generation_config.to_diff_dict().items() if name not in outdated}
    settings |= kept
    search = settings | chosen
    unused: list[str] = []
    if not search.get("do_sample"):
        unused += _SAMPLING
    beams = search.get("num_beams") or 1
    if beams <= 1:
        unused += _BEAM_SEARCH
    settings = {name: value for name, value in settings.items() if name not in unused} | chosen
    try:
        with quiet_transformers(errors_only=True):
            model.generation_config = GenerationConfig(**settings)
            model.generation_config.validate(strict=True)
    except (ValueError, TypeError) as error:
        cause = " ".join(str(error).partition("If you're using a pretrained model")[0].split())
        raise MetalmError(f"{cause}\nMend it in model.generation.") from error


def causal_settings(model: "PreTrainedModel", data: DataDescription) -> dict[str, Any]:
    """A base model's other stop tokens stay: a chat model ends its turns with one."""
    stops = stop_tokens(model, data.eos_id)
    stops += sorted({end for end in (data.end_of_turn_id, data.end_of_call_id) if end is not None} - set(stops))
    return {
        "bos_token_id": data.bos_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": data.pad_id,
        "max_length": data.seq_len,
    }


def stop_tokens(model: "PreTrainedModel", eos_id: int | None) -> list[int]:
    configured = model.generation_config.eos_token_id
    if configured is None:
        stops = []
    elif isinstance(configured, int):
        stops = [configured]
    else:
        stops = list(configured)
    return stops if eos_id is None or eos_id in stops else [eos_id, *stops]


def target_settings(
    model: "PreTrainedModel", data: DataDescription, tokenizer: "PreTrainedTokenizerBase", is_trained: bool
) -> dict[str, Any]:
    """For an encoder-decoder. A published model that is only scored keeps its way of choosing the language."""
    assert data.target_len is not None
    inherited = model.generation_config
    target = tokenizer(text_target="a", return_special_tokens_mask=True)
    ids = target["input_ids"]
    is_special = target["special_tokens_mask"]
    opening = ids[0] if is_special[0] else None
    has_language = data.target_language is not None
    start = getattr(model.config, "decoder_start_token_id", None)
    if start is None:
        start = inherited.decoder_start_token_id
    if model.config.model_type in _WRAPPING_TYPES and (is_trained or has_language or start is None):
        start = ids[-1] if is_special[-1] else data.eos_id
    if start is None:
        raise MetalmError(
            "The model does not say which token starts its decoder. Set model.config.decoder_start_token_id."
        )
    settings = {
        "decoder_start_token_id": start,
        "eos_token_id": data.eos_id,
        "pad_token_id": data.pad_id,
        "max_length": data.target_len + 1,
    }
    if has_language or (is_trained and inherited.forced_bos_token_id is not None):
        settings["forced_bos_token_id"] = opening
    if inherited.forced_eos_token_id is not None:
        settings["forced_eos_token_id"] = data.eos_id
    return settings
