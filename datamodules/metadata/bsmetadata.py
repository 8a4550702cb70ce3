"""Translate the settings of bsmetadata (bigscience-workshop/metadata) into ours."""

import math
import re
from collections.abc import Mapping
from typing import Any

from datamodules.errors import MetalmError, require_choice, suggestion

_RENAMED = {
    "metadata_list": "keys",
    "metadata_probability": "probability",
    "metadata_sep": "separator",
    "metadata_key_value_sep": "key_value_separator",
    "metadata_prefix_sep": "prefix_end",
    "metadata_prefix_start_seq": "prefix_start",
    "add_local_metadata_special_tokens_in_prefix": "announce",
    "local_metadata_special_tokens": "announce_markers",
    "local_metadata_special_token_start": "tag_start",
    "local_metadata_special_token_end": "tag_end",
}
_TRANSLATED = (
    "entity_setting",
    "html_overall_sample_rate",
    "html_parser_config",
    "local_metadata_special_token_state",
    "random_sample_metadata",
    "random_sample_metadata_weights",
    "treat_local_metadata_as_regular_text",
    "without_metadata_same_context",
)
# These say how bsmetadata loads and cuts data. Here columns are found by themselves, and the length is data.seq_len.
_NOT_ABOUT_METADATA = (
    "apply_cm3_loss_to_sequences",
    "max_seq_len",
    "metadata_column_list",
    "random_sample_metadata_calculate_size",
)
# Sampling weights go by a column's name, which is not always its key's.
_COLUMNS = {
    "website_description": "website_desc",
    "datasource": "generation_datasource",
    "length": "generation_length_text",
}
_GLOBAL_KEYS = ("url", "timestamp", "title", "website_description", "datasource", "generation_datasource", "length")


def translate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Give the arguments of `MetadataConfig.from_dict`."""
    known = [*_RENAMED, *_TRANSLATED, *_NOT_ABOUT_METADATA]
    for name in settings:
        if name not in known:
            raise MetalmError(f"{name!r} is not a setting of bsmetadata's metadata_config.{suggestion(name, known)}")
    if settings.get("apply_cm3_loss_to_sequences"):
        raise MetalmError("bsmetadata's apply_cm3_loss_to_sequences has no counterpart. Remove it.")

    ours = {_RENAMED[name]: value for name, value in settings.items() if name in _RENAMED and value is not None}
    keys = list(ours.get("keys", ()))
    ours["keys"] = keys
    entity_setting = settings.get("entity_setting", "beg")
    require_choice("entity_setting", entity_setting, ("beg", "end"))
    ours["entity_paragraph_at"] = "start" if entity_setting == "beg" else "end"
    ours["dropout"] = _dropout(settings, keys)
    if settings.get("without_metadata_same_context"):
        ours["condition"] = "absent"
    if settings.get("treat_local_metadata_as_regular_text"):
        ours["train_on"] = [key for key in keys if key not in _GLOBAL_KEYS and not key.startswith("generation_")]
    if settings.get("local_metadata_special_token_state"):
        # As a special token, a word such as `entity` would be cut out of `identity` by the exported tokenizer.
        markers = [text for text in ours.get("announce_markers", {}).values() if not re.fullmatch("[a-z]+", text)]
        markers += [*ours.get("tag_start", {}).values(), *ours.get("tag_end", {}).values()]
        ours["special_tokens"] = list(dict.fromkeys(text.strip() for text in markers if text.strip()))
    return ours | _html(settings.get("html_parser_config") or {})


def _dropout(settings: Mapping[str, Any], keys: list[str]) -> dict[str, float]:
    """bsmetadata draws a subset of a document's keys, and here each key is drawn alone.

    The lightest key is kept half the time, and a weight multiplies those odds.
    """
    dropout = {}
    if settings.get("random_sample_metadata"):
        weights = settings.get("random_sample_metadata_weights") or {}
        lightest = min((weight for weight in weights.values() if weight > 0), default=1.0)
        for key in keys:
            weight = weights.get(key, weights.get(_COLUMNS.get(key), lightest))
            dropout[key] = round(lightest / (lightest + weight), 2)
    html_rate = settings.get("html_overall_sample_rate")
    if "html" in keys and html_rate not in (None, 1):
        dropout["html"] = 1 - html_rate
    return dropout


def _html(parser: Mapping[str, Any]) -> dict[str, Any]:
    general = parser.get("all_tags_rules") or {}
    rules = [
        ({"tags": [tag]}, shortest, longest)
        for tag, shortest, longest in zip(
            parser.get("tags_to_remove_alone_tag_name", ()),
            parser.get("tags_to_remove_alone_txt_min_chr_len", ()),
            parser.get("tags_to_remove_alone_txt_max_chr_len", ()),
            strict=False,
        )
    ]
    spared = {"keep": list(general.get("tags_exceptions_to_txt_max_min_chr_len", ()))}
    rules.append((spared, general.get("txt_min_chr_len", -math.inf), general.get("txt_max_chr_len", -math.inf)))
    drop = []
    for tags, shortest, longest in rules:
        if longest >= 0:
            min_chars = math.ceil(max(shortest, 0))
            max_chars = None if longest == math.inf else int(longest)
            drop.append({**tags, "min_chars": min_chars, "max_chars": max_chars})
    return {"html_attributes": general.get("attributes_to_keep"), "html_drop": drop}
