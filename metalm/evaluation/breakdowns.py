"""Where a loss comes from: which documents, which groups of them, and which tokens."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from datamodules.batches import Kind
from datamodules.errors import MetalmError, RecordError, suggestion
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.dates import AmbiguousDate
from datamodules.metadata.document import as_text, available_keys, find_value, follow
from datamodules.metadata.transforms import transformed
from datamodules.split import Split
from metalm.evaluation.losses import PASSAGE_TOKENS, Scores

SET = "set"  # The column that names a document's source, where a split has several.
_NONE = "(none)"
_MAX_GROUPS = 40
_LONGEST_NAME = 60
_DERIVED = {"year": "timestamp", "month": "timestamp", "domain": "url"}
_RESERVED_COLUMNS = (SET, "record", "id", "split", "arm", "seed", "condition", "scored_under", "nll", "tokens", "bytes")


def document_frame(split: Split, config: MetadataConfig, by: Sequence[str], id_field: str | None) -> pd.DataFrame:
    """A row for each document, indexed by its number in the split.

    `record` is its place in its source, from 0. A field in `by` may name a transform, as in `date:year`.
    """
    documents = split.documents()
    frame = pd.DataFrame({"record": documents.record.astype(np.int64)}, index=documents.number)
    if len(split.source_names) > 1:
        frame.insert(0, SET, np.array(split.source_names)[documents.source])
    if id_field is None and follow(next(split.records(["id"])).fields, "id") is not None:
        id_field = "id"
    if not by and id_field is None:
        return frame
    ids = {}
    values: dict[str, dict[int, str | None]] = {field: {} for field in by}
    readers = {field: _readers(field, config) for field in by}
    keys: set[str] = set()
    looked_up = [key for own in readers.values() for key, _ in own] + [id_field or "id"]
    for number, record in zip(documents.number.tolist(), split.records(looked_up), strict=True):
        keys |= available_keys(record.fields)
        ids[number] = follow(record.fields, id_field) if id_field else None
        for field, alternatives in readers.items():
            found = (_value(record, key, own) for key, own in alternatives)
            values[field][number] = next((value for value in found if value is not None), None)
    if id_field:
        _require_some(id_field, ids, keys)
        # Integer ids stay integers, so that they join with the user's tables. If any id is not one, all become text.
        are_numbers = all(type(value) is int and abs(value) < 2**63 for value in ids.values())
        texts = {number: None if value is None else as_text(value) for number, value in ids.items()}
        frame["id"] = pd.Series(ids if are_numbers else texts)
    for field in by:
        _require_some(field, values[field], keys)
        frame[column_for(field)] = pd.Series(values[field])
    return frame


def _require_some(field: str, values: Mapping[int, Any], keys: set[str]) -> None:
    if all(value is None for value in values.values()):
        raise MetalmError(f"No record has {field!r}, only {sorted(keys)}.{suggestion(field, keys)}")


def column_for(field: str) -> str:
    return f"field_{field}" if field in _RESERVED_COLUMNS else field


def groups_of(frame: pd.DataFrame, by: Sequence[str]) -> dict[str, dict[str, np.ndarray]]:
    """For each field and each of its values, the rows of `frame`. Past forty values, the rarest share one group."""
    columns = {SET: SET} if SET in frame else {}
    columns |= {field: column_for(field) for field in by}
    return {field: _groups(frame[column]) for field, column in columns.items()}


def _groups(values: pd.Series) -> dict[str, np.ndarray]:
    names = values.fillna(_NONE).astype(str).to_numpy()
    rows: Mapping[Any, np.ndarray] = pd.Series(names).groupby(names).indices
    ranked = sorted(rows, key=lambda name: -len(rows[name]))
    found: dict[str, np.ndarray] = {}
    for name in sorted(ranked[:_MAX_GROUPS]):
        shown = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}… ({len(found)})"
        found[shown] = rows[name]
    rest = ranked[_MAX_GROUPS:]
    if rest:
        found[f"({len(rest)} rarer values)"] = np.concatenate([rows[name] for name in rest])
    return found


def _readers(field: str, config: MetadataConfig) -> list[tuple[str, MetadataConfig]]:
    """The keys to try, each with the settings that read it. `year` falls back on the year of `timestamp`."""
    spellings = [field]
    if field in _DERIVED:
        spellings.append(f"{_DERIVED[field]}:{field}")
    readers = []
    for spelling in spellings:
        key, _, transform = spelling.partition(":")
        transforms: dict[str, Any] = {key: transform} if transform else {}
        keys = list(dict.fromkeys([*config.keys, key]))
        readers.append((key, dataclasses.replace(config, keys=keys, transforms=transforms)))
    return readers


def _value(record: Any, key: str, config: MetadataConfig) -> str | None:
    try:
        value = find_value(record.fields, key, config)
        return None if value is None else transformed(key, value, config)
    except AmbiguousDate as error:
        raise MetalmError(f"{record.place}: {error}\nSet data.metadata.date_order.") from error
    except RecordError:
        return "(unreadable)"


_INCOMPLETE_CHARACTER = "\ufffd"  # What a tokenizer decodes part of a character's bytes to.
_MOST_TOKENS_IN_A_CHARACTER = 4


def passages(data: Any, split: str, own: Sequence[Scores], reference: Sequence[Scores]) -> list[Any]:
    """The chunks that all the scorings kept. A token's gain is its mean loss in `reference`, minus that in `own`."""

    def mean(scorings: Sequence[Scores], chunk: int, position: int) -> float:
        return float(np.mean([scores.passages[chunk][position] for scores in scorings]))

    if data.task not in ("causal_lm", "masked_lm"):
        return []  # What is scored is not the chunk's own tokens.
    kept = [set(scores.passages) for scores in (*own, *reference)]
    found = []
    for chunk in sorted(set.intersection(*kept)):
        gains = {at: mean(reference, chunk, at) - mean(own, chunk, at) for at in own[0].passages[chunk]}
        found.append(_passage(data, split, chunk, gains))
    return found


def _passage(data: Any, split: str, chunk: int, gains: Mapping[int, float]) -> list[tuple[str, Any]]:
    """The start of a chunk as (text, value) spans: a gain in nats, None for unscored text, or "metadata"."""
    assembled = data.pipeline.required_split(split).assemble(np.array([chunk]))
    decode = data.vocabulary.decode
    is_text = assembled.kinds == Kind.TEXT.value
    text_positions = is_text.cumsum() - 1
    is_bos_or_eos = np.isin(assembled.kinds, [Kind.BOS, Kind.EOS])
    shown = np.flatnonzero(~is_bos_or_eos & (text_positions < PASSAGE_TOKENS))
    spans: list[tuple[str, Any]] = []
    pending: list[int] = []  # The indices of the tokens of the next span.
    for index, position in zip(shown.tolist(), text_positions[shown].tolist(), strict=True):
        pending.append(index)
        # Decode with the token before, since some tokenizers drop the space that starts a text.
        ids = assembled.tokens[[pending[0] - 1, *pending]].tolist()
        before = decode(ids[:1])
        text = decode(ids).removeprefix(before)
        if text.endswith(_INCOMPLETE_CHARACTER) and len(pending) < _MOST_TOKENS_IN_A_CHARACTER:
            continue  # A character that takes several tokens is shown once, with the sum of their gains.
        if pending[0] > 1 and before.endswith(_INCOMPLETE_CHARACTER):
            text = decode(ids[1:])
        first_position = position - len(pending) + 1
        scored = [gains[at] for at in range(first_position, position + 1) if at in gains]
        if assembled.kinds[index] == Kind.CONTEXT:
            spans.append((text, None))
        elif not is_text[index]:
            spans.append((text, "metadata"))
        else:
            spans.append((text, sum(scored) if scored else None))
        pending = []
    return spans


def always_shown(config: MetadataConfig, condition: Any, leave_out: Sequence[str] = ()) -> MetadataConfig:
    """`config` under `condition`, without training's random dropping of metadata, which would dilute a comparison."""
    return dataclasses.replace(
        config, condition=condition, leave_out=list(leave_out), probability=1.0, dropout={}, cooldown=0.0, train_on=[]
    )
