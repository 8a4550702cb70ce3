"""Name a split's documents, and group them by any field of their records."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from datamodules.errors import MetalmError, RecordError, suggestion
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.dates import AmbiguousDate
from datamodules.metadata.document import as_text, available_keys, find_value, follow
from datamodules.metadata.transforms import transformed
from datamodules.split import Split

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
