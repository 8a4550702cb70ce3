"""Where a loss comes from: which documents, which groups of them, and which tokens."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from datamodules.batches import Kind
from datamodules.errors import MetalmError, RecordError, suggestion
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.dates import AmbiguousDate
from datamodules.metadata.document import as_text, available_keys, find_value, follow
from datamodules.metadata.transforms import bucket, transformed
from datamodules.split import Split
from metalm.evaluation.losses import PASSAGE_TOKENS, POSITION_BANDS, Scores

GIVEAWAY = "Tags and titles can give the text away, so a lower perplexity with them is not a better model by itself."
SET = "set"  # The column that names a document's source, where a split has several.
_NONE = "(none)"
_MAX_GROUPS = 40
_MOST_NUMBERS = 12  # A field with more different numbers is cut into buckets.
_LONGEST_NAME = 40
_DERIVED = {"year": "timestamp", "month": "timestamp", "domain": "url"}
_RESERVED_COLUMNS = (
    *(SET, "record", "id", "split", "setting", "arm", "seed"),
    *("condition", "scored_under", "nll", "tokens", "bytes"),
)


def document_frame(split: Split, config: MetadataConfig, by: Sequence[str], id_field: str | None) -> pd.DataFrame:
    """A row for each document, indexed by its number in the split.

    `record` is its place in its source, from 0. A field in `by` may name a transform, as in `date:year`,
    or the edges of buckets, as in `score:0.2,0.5`.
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
    looked_up = [key for alternatives in readers.values() for key, _ in alternatives] + [id_field or "id"]
    for number, record in zip(documents.number.tolist(), split.records(looked_up), strict=True):
        keys |= available_keys(record.fields)
        ids[number] = record.fields.get(id_field, follow(record.fields, id_field)) if id_field else None
        for field, alternatives in readers.items():
            readings = (_value(record, key, settings) for key, settings in alternatives)
            values[field][number] = next((value for value in readings if value is not None), None)
    if id_field:
        _require_some(id_field, ids, keys)
        # Integer ids stay integers, so that they join with the user's tables. If any id is not one, all become text.
        are_numbers = all(type(value) is int and abs(value) < 2**63 for value in ids.values())
        texts = {number: None if value is None else as_text(value) for number, value in ids.items()}
        frame["id"] = pd.Series(ids if are_numbers else texts)
    for field in by:
        _require_some(field, values[field], keys)
        frame[_column(field)] = pd.Series(values[field])
    return frame


def _require_some(field: str, values: Mapping[int, Any], keys: set[str]) -> None:
    if all(value is None for value in values.values()):
        raise MetalmError(f"No record has {field!r}, only {sorted(keys)}.{suggestion(field, keys)}")


def _column(field: str) -> str:
    return f"field_{field}" if field in _RESERVED_COLUMNS else field


def summed_by_document(values: np.ndarray, frame: pd.DataFrame) -> np.ndarray:
    """Add up the records that share an id, such as one page's paragraphs, since they are not independent.

    The last axis of `values` has an entry for each row of `frame`. A record without an id is a document by itself.
    """
    if "id" not in frame:
        return values
    documents = frame.groupby([SET, "id"] if SET in frame else "id", sort=False).ngroup().fillna(-1).to_numpy(int)
    documents = np.where(documents < 0, len(frame) + np.arange(len(frame)), documents)
    order = np.argsort(documents, kind="stable")
    _, starts = np.unique(documents[order], return_index=True)
    return np.add.reduceat(values[..., order].astype(np.float64), starts, axis=-1)


def groups_of(frame: pd.DataFrame, by: Sequence[str]) -> dict[str, dict[str, np.ndarray]]:
    """For each field and each of its values, the rows of `frame`."""
    groups = {SET: _by_value(frame[SET])} if SET in frame else {}
    for field in by:
        values = frame[_column(field)]
        numbers = pd.to_numeric(values, errors="coerce").replace([-np.inf, np.inf], np.nan)
        edges = _edges(field)
        is_score = ":" not in field and field not in _DERIVED and numbers.count() > values.count() / 2
        if edges is None and is_score and numbers.nunique() > _MOST_NUMBERS:
            edges = _quintiles(numbers)
        groups[field] = _by_value(values) if edges is None else _by_bucket(field, numbers, edges)
    return groups


def _edges(field: str) -> list[float] | None:
    """The buckets' edges, if the field names them as in `score:0.2,0.5`."""
    try:
        return sorted({float(edge) for edge in field.partition(":")[2].split(",")})
    except ValueError:
        return None


def _quintiles(numbers: pd.Series) -> list[float]:
    """Rounded to about a hundredth of their range, so that the buckets have short names."""
    edges = numbers.quantile([0.2, 0.4, 0.6, 0.8]).to_numpy()
    digits = 2 - math.floor(math.log10(np.ptp(edges) or numbers.max() - numbers.min()))
    return np.unique(edges.round(digits)).tolist()


def _by_bucket(field: str, numbers: pd.Series, edges: list[float]) -> dict[str, np.ndarray]:
    buckets = np.where(numbers.isna(), len(edges) + 1, np.searchsorted(edges, numbers, side="right"))
    names = [bucket(start, field, edges) for start in (-math.inf, *edges)] + [_NONE]
    return {names[index]: np.flatnonzero(buckets == index) for index in np.unique(buckets)}


def _by_value(values: pd.Series) -> dict[str, np.ndarray]:
    """Past forty values, the rarest share one group."""
    names = values.fillna(_NONE).astype(str).to_numpy()
    rows: Mapping[Any, np.ndarray] = pd.Series(names).groupby(names).indices
    ranked = sorted(rows, key=lambda name: -len(rows[name]))
    groups: dict[str, np.ndarray] = {}
    for name in sorted(ranked[:_MAX_GROUPS]):
        shown = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}… ({len(groups)})"
        groups[shown] = rows[name]
    rest = ranked[_MAX_GROUPS:]
    if rest:
        groups[f"({len(rest)} rarer values)"] = np.concatenate([rows[name] for name in rest])
    return groups


def bands_of(tokens: np.ndarray) -> dict[str, int]:
    """The name and the index of each band of positions that has tokens. `tokens` is [documents, bands]."""
    names = [f"{start}-{end - 1}" for start, end in itertools.pairwise(POSITION_BANDS)] + [f"{POSITION_BANDS[-1]}+"]
    return {name: band for band, name in enumerate(names) if tokens[:, band].any()}


def why_some_have_no_interval(reasons: Mapping[str, str | None]) -> str:
    """For a table's note, from each group's `why_no_interval`."""
    lacking = [f"For {name}, {reason}." for name, reason in reasons.items() if reason]
    return f"A group with too few documents has no interval. {lacking[0]}" if lacking else ""


def _readers(field: str, config: MetadataConfig) -> list[tuple[str, MetadataConfig]]:
    """The keys to try, each with the settings that read it. `year` falls back on the year of `timestamp`."""
    spellings = [field]
    if field in _DERIVED:
        spellings.append(f"{_DERIVED[field]}:{field}")
    readers = []
    for spelling in spellings:
        key, _, transform = spelling.partition(":")
        transforms: dict[str, Any] = {key: transform} if transform and _edges(field) is None else {}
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


def passages(data: Any, split: str, scorings: Sequence[Scores], reference: Sequence[Scores]) -> list[Any]:
    """The chunks that all the scores kept. A token's gain is its mean loss in `reference`, minus that in `scorings`."""

    def mean(runs: Sequence[Scores], chunk: int, position: int) -> float:
        return float(np.mean([scores.passages[chunk][position] for scores in runs]))

    if data.task not in ("causal_lm", "masked_lm"):
        return []  # What is scored is not the chunk's scorings tokens.
    kept = [set(scores.passages) for scores in (*scorings, *reference)]
    shown = []
    for chunk in sorted(set.intersection(*kept)):
        gains = {at: mean(reference, chunk, at) - mean(scorings, chunk, at) for at in scorings[0].passages[chunk]}
        shown.append(_passage(data, split, chunk, gains))
    return shown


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
