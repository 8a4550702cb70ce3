"""Coarsen a global value before it is written: a URL to its domain, a date to its year, a number to its bucket.

A value is written by a list of steps. Training calls their functions, a model card holds their source, and an exported
chat template has a macro for each. So they use the standard library alone.
"""

import bisect
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from datamodules.errors import RecordError
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.dates import parse_date
from datamodules.metadata.document import as_text
from datamodules.metadata.urls import domain

_DATE_PARTS = {"year": 1, "month": 2, "day": 3}


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()  # These follow the value.


def is_date(key: str, config: MetadataConfig) -> bool:
    transform = config.transforms.get(key, "month" if key == "timestamp" else None)
    return isinstance(transform, str) and transform in _DATE_PARTS


def transform_steps(key: str, config: MetadataConfig, in_words: bool = False) -> list[Step]:
    """From a value to its text, through the key's transform if it has one. `in_words` is for dates."""
    if is_date(key, config):
        count = _DATE_PARTS[str(config.transforms.get(key, "month"))]
        writing = Step(date_in_words, (count, config.separator)) if in_words else Step(iso_date, (count,))
        return [Step(parse_date, (config.date_order,)), writing]
    match config.transforms.get(key):
        case None:
            return [Step(as_text)]
        case "domain":
            return [Step(as_text), Step(domain)]
        case "hash":
            # A URL's hash is its site's: the point is a label that groups documents and means nothing.
            return [Step(as_text), Step(domain), Step(digest)] if key == "url" else [Step(as_text), Step(digest)]
        case edges:
            return [Step(bucket, (key, [float(edge) for edge in edges]))]


def transformed(key: str, value: Any, config: MetadataConfig) -> str:
    return after_steps(value, transform_steps(key, config))


def after_steps(value: Any, steps: Sequence[Step]) -> str:
    for function, arguments in steps:
        value = function(value, *arguments)
    return value


def as_expression(steps: Sequence[Step]) -> str:
    """The steps as calls on `value`, which Python and Jinja read alike.

    >>> as_expression([Step(parse_date, (None,)), Step(iso_date, (2,))])
    'iso_date(parse_date(value, None), 2)'
    """
    expression = "value"
    for function, arguments in steps:
        expression = f"{function.__name__}({', '.join([expression, *map(repr, arguments)])})"
    return expression


def iso_date(date: Sequence[Any], count: int) -> str:
    return "-".join(f"{part:02}" for part in date[:count] if part is not None)


def date_in_words(date: Sequence[Any], count: int, separator: str) -> str:
    # Not `calendar.month_name`, which follows the locale.
    months = "January February March April May June July August September October November December"
    year, month, day = date
    parts = [str(year)]
    if month is not None:
        parts.append(f"Month: {months.split()[month - 1]}")
    if day is not None:
        parts.append(f"Day: {day}")
    return separator.join(parts[:count])


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def bucket(value: Any, key: str, edges: list[float]) -> str:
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
