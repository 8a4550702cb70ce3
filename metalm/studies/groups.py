"""Group a split's documents by any field of their records."""

import dataclasses
from typing import Any

import numpy as np

from datamodules.errors import MetalmError, RecordError, suggestion
from datamodules.metadata.dates import AmbiguousDate
from datamodules.metadata.document import available_keys, find_value
from datamodules.metadata.transforms import transformed
from datamodules.modules.causal_lm import MetadataDataModule
from datamodules.sources import Record

_NONE = "(none)"
_MAX_GROUPS = 40
_DERIVED = {"year": "timestamp", "month": "timestamp", "domain": "url"}


def document_groups(data: MetadataDataModule, split: str, field: str) -> dict[str, np.ndarray]:
    """The documents with each value of `field`, which may name a transform, as in `date:year`.

    Past forty values, the rarest share one group.
    """
    groups, keys = _read(data, split, field)
    if set(groups) <= {_NONE} and field in _DERIVED:
        groups, keys = _read(data, split, f"{_DERIVED[field]}:{field}")
    if set(groups) <= {_NONE}:
        raise MetalmError(f"No record has {field!r} to group by, only {sorted(keys)}.{suggestion(field, keys)}")
    ranked = sorted(groups, key=lambda name: -len(groups[name]))
    found = {name: np.array(groups[name]) for name in sorted(ranked[:_MAX_GROUPS])}
    if rest := ranked[_MAX_GROUPS:]:
        found[f"({len(rest)} rarer values)"] = np.concatenate([groups[name] for name in rest])
    return found


def _read(data: MetadataDataModule, split: str, field: str) -> tuple[dict[str, list[int]], set[str]]:
    key, _, transform = field.partition(":")
    transforms: dict[str, Any] = {key: transform} if transform else {}
    config = dataclasses.replace(
        data.metadata, keys=list(dict.fromkeys([*data.metadata.keys, key])), transforms=transforms
    )
    groups: dict[str, list[int]] = {}
    keys: set[str] = set()
    for number, record in enumerate(data.pipeline.required_split(split).records([config.paths.get(key, key)])):
        if isinstance(record, Record):
            keys |= available_keys(record.fields)
            try:
                value = find_value(record.fields, key, config)
                name = _NONE if value is None else transformed(key, value, config)
            except AmbiguousDate as error:
                raise MetalmError(f"{record.place}: {error}\nSet data.metadata.date_order.") from error
            except RecordError:
                name = "(unreadable)"
            groups.setdefault(name[:60], []).append(number)
    return groups, keys
