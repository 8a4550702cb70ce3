"""Coarsen a global value before it is written: a URL to its domain, a date to its year, a number to its bucket."""

import bisect
import hashlib
import math
from typing import Any

from datamodules.errors import RecordError
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.dates import parse_date
from datamodules.metadata.document import as_text
from datamodules.metadata.urls import domain

DATE_PARTS = {"year": 1, "month": 2, "day": 3}


def is_date(key: str, config: MetadataConfig) -> bool:
    transform = config.transforms.get(key, "month" if key == "timestamp" else None)
    return isinstance(transform, str) and transform in DATE_PARTS


def date_parts(key: str, value: Any, config: MetadataConfig) -> list[int]:
    """Year, month and day, as far as the transform asks and the value says."""
    wanted = DATE_PARTS[str(config.transforms.get(key, "month"))]
    return [part for part in parse_date(value, config.date_order)[:wanted] if part is not None]


def transformed(key: str, value: Any, config: MetadataConfig) -> str:
    """The value as text, after the key's transform if it has one."""
    if is_date(key, config):
        return "-".join(f"{part:02}" for part in date_parts(key, value, config))
    match config.transforms.get(key):
        case None:
            return as_text(value)
        case "domain":
            return domain(as_text(value))
        case "hash":
            # A URL's hash is its site's: the point is a label that groups documents and means nothing.
            name = domain(as_text(value)) if key == "url" else as_text(value)
            return hashlib.blake2b(name.encode(), digest_size=6).hexdigest()
        case edges:
            return _bucket(key, value, [float(edge) for edge in edges])


def _bucket(key: str, value: Any, edges: list[float]) -> str:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise RecordError(f"{key} is {value!r:.40}, and buckets need a number.")
    index = bisect.bisect_right(edges, number)
    if index == 0:
        return f"<{as_text(edges[0])}"
    if index == len(edges):
        return f"{as_text(edges[-1])}+"
    return f"{as_text(edges[index - 1])}-{as_text(edges[index])}"
