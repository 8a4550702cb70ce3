"""The tokens that open a chunk with given metadata, made by the code that makes them for training.

`config` is a model's `trained_format`.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.errors import MetalmError, RecordError, suggestion
from datamodules.metadata.config import MetadataConfig, has_constant_prefix
from datamodules.metadata.dates import UnreadableDate
from datamodules.metadata.document import read_document
from datamodules.metadata.formats import value_texts
from datamodules.store.cutting import Affixes
from datamodules.store.examples import stored_columns
from datamodules.store.metadata import GLOBAL, LOCAL, MISSING, split_label
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.chat.cutting import PREFIX_SLACK
from datamodules.tasks.chat.prefix import opening as chat_opening
from datamodules.tasks.chat.template import ChatTemplate, checked_messages


def opening_tokens(
    values: Mapping[str, Any], announce: Sequence[str], vocabulary: Vocabulary, config: MetadataConfig, seq_len: int
) -> list[int]:
    """BOS and the prefix, for global `values` and the local keys to `announce`."""
    _require_keys([*values, *announce], config)
    if announce and not config.announce:
        raise MetalmError("The model was trained without announcements of local metadata. Leave `announce` out.")
    if config.condition == "absent":
        return [vocabulary.bos_id]
    texts = _formatted_values(values, config)
    presence = []
    spaced = []
    for key in config.keys:
        if key in texts:
            _, spaces_after_label = split_label(key, config)
            presence.append(GLOBAL)
            spaced.append(spaces_after_label + texts[key])
        else:
            presence.append(LOCAL if key in announce and key not in config.leave_out else MISSING)
            spaced.append("")
    value_tokens = vocabulary.encode(spaced)

    example = np.zeros(1, stored_columns(len(config.keys)))
    example["presence"] = presence
    example["value_lengths"] = [len(value) for value in value_tokens]
    affixes = Affixes(vocabulary, config, seq_len // 2)
    lengths = affixes.lengths(example)
    opening = [vocabulary.bos_id]
    for index, value in enumerate(value_tokens):
        is_first = int(lengths.first[0, index])
        head = affixes.heads[index][presence[index]][is_first]
        opening += [*head.tolist(), *value][: lengths.entries[0, index]]
    return opening + affixes.end[: lengths.end[0]].tolist()


def chat_tokens(
    values: Mapping[str, Any], messages: list[Any], template: ChatTemplate, config: MetadataConfig, seq_len: int
) -> list[int]:
    """A conversation with its prefix, up to where the assistant's next turn starts."""
    _require_keys(values, config)
    try:
        (encoded,) = template.encode([template.render_prompt(checked_messages(messages))])
    except RecordError as error:
        raise MetalmError(f"The messages cannot be used: {error}") from error
    ids = encoded.ids.tolist()
    texts = _formatted_values(values, config)
    if config.condition == "absent" or not (texts or has_constant_prefix(config)):
        return ids
    lead = ids[: encoded.lead_tokens]
    opening = chat_opening(template, config, [texts.get(key) for key in config.keys], lead, encoded.first_word)
    prefix_budget = seq_len // 2 + PREFIX_SLACK
    return opening.within(len(lead) + prefix_budget).ids.tolist() + ids[len(lead) :]


def _require_keys(keys: Iterable[str], config: MetadataConfig) -> None:
    usable = [key for key in config.keys if key not in config.suffix_keys]
    for key in keys:
        if key not in usable:
            raise MetalmError(f"The model's prefix has no key {key!r}, only {usable}.{suggestion(key, usable)}")


def _formatted_values(values: Mapping[str, Any], config: MetadataConfig) -> dict[str, str]:
    entries = [{"key": key, "type": "global", "value": values[key]} for key in values if key not in config.leave_out]
    try:
        document = read_document({"metadata": entries}, "x", dataclasses.replace(config, paths={}))
        return value_texts(document.values, config)
    except UnreadableDate as error:
        raise MetalmError(f"A date in {dict(values)} cannot be read. Write it as 2021-04-03.") from error
    except RecordError as error:
        raise MetalmError(f"The metadata {dict(values)} cannot be used: {error}") from error
