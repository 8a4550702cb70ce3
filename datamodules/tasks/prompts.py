"""The tokens that open a chunk with given metadata, made by the code that makes them for training.

`config` is a model's `trained_format`.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from datamodules.errors import MetalmError, RecordError, suggestion
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.dates import UnreadableDate
from datamodules.metadata.document import read_document
from datamodules.metadata.formats import value_texts
from datamodules.store.cutting import Affixes
from datamodules.store.examples import stored_columns
from datamodules.store.metadata import GLOBAL, LOCAL, MISSING
from datamodules.store.vocabulary import Vocabulary


def opening_tokens(
    values: Mapping[str, Any], announce: Sequence[str], vocabulary: Vocabulary, config: MetadataConfig, seq_len: int
) -> list[int]:
    """BOS and the prefix, for global `values` and the local keys to `announce`."""
    require_keys([*values, *announce], config)
    if announce and not config.announce:
        raise MetalmError("The model was trained without announcements of local metadata. Leave `announce` out.")
    if config.condition == "absent":
        return [vocabulary.bos_id]
    texts = formatted_values(values, config)
    affixes = Affixes(vocabulary, config, seq_len // 2)
    announced = set(announce) - set(config.leave_out)
    presence = [GLOBAL if key in texts else LOCAL if key in announced else MISSING for key in config.keys]
    spaced = [entry.spaces + texts[entry.key] if entry.key in texts else "" for entry in affixes.prefix.entries]
    value_tokens = vocabulary.encode(spaced)

    example = np.zeros(1, stored_columns(len(config.keys)))
    example["presence"] = presence
    example["value_lengths"] = [len(value) for value in value_tokens]
    lengths = affixes.lengths(example)
    opening = [vocabulary.bos_id]
    for index, value in enumerate(value_tokens):
        is_first = int(lengths.first[0, index])
        head = affixes.heads[index][presence[index]][is_first]
        opening += [*head.tolist(), *value][: lengths.entries[0, index]]
    return opening + affixes.end[: lengths.end[0]].tolist()


def require_keys(keys: Iterable[str], config: MetadataConfig) -> None:
    usable = [key for key in config.keys if key not in config.suffix_keys]
    for key in keys:
        if key not in usable:
            raise MetalmError(f"The model's prefix has no key {key!r}, only {usable}.{suggestion(key, usable)}")


def formatted_values(values: Mapping[str, Any], config: MetadataConfig) -> dict[str, str]:
    entries = [{"key": key, "type": "global", "value": values[key]} for key in values if key not in config.leave_out]
    try:
        document = read_document({"metadata": entries}, "x", dataclasses.replace(config, paths={}))
        return value_texts(document.values, config)
    except UnreadableDate as error:
        raise MetalmError(f"A date in {dict(values)} cannot be read. Write it as 2021-04-03.") from error
    except RecordError as error:
        raise MetalmError(f"The metadata {dict(values)} cannot be used: {error}") from error
