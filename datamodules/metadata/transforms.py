"""Coarsen a global value before it is written: a URL to its domain, a date to its year, a number to its bucket.

A value is written by a list of steps. Training calls their functions, a model card holds their source, and an exported
chat template has a macro for each. So they use the standard library alone.
"""

import bisect
import contextlib
import datetime
import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from datamodules.errors import MetalmError, RecordError, suggestion
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.dates import AmbiguousDate, NoDate, PartialDate, UnreadableDate, parse_date
from datamodules.metadata.document import as_text, find_value
from datamodules.metadata.urls import domain

_DATE_PARTS = {"year": 1, "month": 2, "day": 3}

# Pairs of a field and what it must be. A record is kept if all of them hold.
Where = tuple[tuple[str, Any], ...]

_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
# YAML reads the language code `no` as false.
_SPELLINGS = {True: {"true", "yes", "on", "1"}, False: {"false", "no", "off", "0"}}


class ValueStep(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()  # These follow the value.


def is_date(key: str, config: MetadataConfig) -> bool:
    transform = config.transforms.get(key, "month" if key == "timestamp" else None)
    return isinstance(transform, str) and transform in _DATE_PARTS


def transform_steps(key: str, config: MetadataConfig, in_words: bool = False) -> list[ValueStep]:
    """From a value to its text, through the key's transform if it has one. `in_words` is for dates."""
    if is_date(key, config):
        count = _DATE_PARTS[str(config.transforms.get(key, "month"))]
        writing = ValueStep(date_in_words, (count, config.separator)) if in_words else ValueStep(iso_date, (count,))
        return [ValueStep(parse_date, (config.date_order,)), writing]
    match config.transforms.get(key):
        case None:
            return [ValueStep(as_text)]
        case "domain":
            return [ValueStep(as_text), ValueStep(domain)]
        case "hash":
            # A URL's hash is its site's: the point is a label that groups documents and means nothing.
            functions = (as_text, domain, digest) if key == "url" else (as_text, digest)
            return [ValueStep(function) for function in functions]
        case edges:
            return [ValueStep(bucket, (key, [float(edge) for edge in edges]))]


def transformed(key: str, value: Any, config: MetadataConfig) -> str:
    return after_steps(value, transform_steps(key, config))


def after_steps(value: Any, steps: Sequence[ValueStep]) -> str:
    for function, arguments in steps:
        value = function(value, *arguments)
    return value


def as_expression(steps: Sequence[ValueStep]) -> str:
    """The steps as calls on `value`, which Python and Jinja read alike.

    >>> as_expression([ValueStep(parse_date, (None,)), ValueStep(iso_date, (2,))])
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


def checked_where(setting: str, where: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The filter as JSON values."""
    if where is None:
        return None
    if not isinstance(where, Mapping) or not where:
        raise MetalmError(f"{setting} is {where!r}. Name a field, as in {{language: [en, fr]}}, or leave it out.")
    return {str(field): _checked(f"{setting}.{field}", wanted) for field, wanted in where.items()}


def is_range(wanted: Any) -> bool:
    return isinstance(wanted, Mapping)


def matches(field: str, value: Any, wanted: Any, config: MetadataConfig) -> bool:
    """Whether a record's value passes. A date is compared as far as both it and the bound go.

    >>> matches("timestamp", "2015-12-31", {"max": 2015}, MetadataConfig())
    True
    >>> matches("language", "de", ["en", "fr"], MetadataConfig())
    False
    """
    try:
        if is_range(wanted):
            return value is not None and _is_within(field, value, wanted, config)
        choices = wanted if isinstance(wanted, list) else [wanted]
        pairs = [(each, choice) for each in (value if isinstance(value, list) else [value]) for choice in choices]
        # A value that is spelt as it is listed matches, whether or not it can be read as a date.
        if any(_equals(each, choice) for each, choice in pairs):
            return True
        return any(_is_same_date(field, each, choice, config) for each, choice in pairs)
    except NoDate:
        return False


def passes_filter(record: Mapping[str, Any], where: Where, config: MetadataConfig) -> bool:
    return all(matches(key, find_value(record, key, config), wanted, config) for key, wanted in where)


def _is_within(field: str, value: Any, bounds: Mapping[str, Any], config: MetadataConfig) -> bool:
    if "min" in bounds and _compare(field, value, bounds["min"], config) < 0:
        return False
    return "max" not in bounds or _compare(field, value, bounds["max"], config) <= 0


def _equals(value: Any, wanted: Any) -> bool:
    if value is None or wanted is None:
        return value is wanted
    if isinstance(wanted, bool):
        return as_text(value).strip().casefold() in _SPELLINGS[wanted]
    if isinstance(wanted, str):
        return as_text(value).strip() == wanted
    return _number(value) == wanted


def _is_same_date(field: str, value: Any, wanted: Any, config: MetadataConfig) -> bool:
    holds_dates = is_date(field, config) or isinstance(value, datetime.date)
    # A time of day is matched only as it is spelt.
    if value is None or ":" in str(wanted) or not (holds_dates or _ISO_DAY.fullmatch(str(wanted))):
        return False
    try:
        listed = parse_date(wanted, config.date_order)
        if not holds_dates:
            parse_date(value, config.date_order)  # Such a field may hold other things beside dates.
    except UnreadableDate:
        return False
    return _compare_dates(parse_date(value, config.date_order), listed) == 0


def _compare(field: str, value: Any, bound: Any, config: MetadataConfig) -> float:
    """Below 0 if the value is less than the bound, and above 0 if it is more."""
    may_be_number = not isinstance(bound, str) and not is_date(field, config)
    number = _number(value)
    if number is not None and may_be_number:
        return number - bound
    try:
        return _compare_dates(parse_date(value, config.date_order), parse_date(bound, config.date_order))
    except UnreadableDate as error:
        if may_be_number and not isinstance(error, NoDate):
            raise RecordError(f"{field} is {value!r:.40}, which cannot be compared with {bound}.") from None
        raise


def _compare_dates(date: PartialDate, bound: PartialDate) -> int:
    for part, limit in zip(date, bound, strict=True):
        if part is not None and limit is not None and part != limit:
            return part - limit
    return 0


def _number(value: Any) -> int | float | None:
    if isinstance(value, int):
        return value
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return None if math.isnan(number) else number


def _checked(setting: str, wanted: Any) -> Any:
    if is_range(wanted):
        return _checked_range(setting, wanted)
    if isinstance(wanted, list | tuple | set):
        if not wanted:
            raise MetalmError(f"{setting} is an empty list, which no record matches. List the values to keep.")
        return sorted((_plain(setting, each) for each in wanted), key=repr)
    return _plain(setting, wanted)


def _checked_range(setting: str, wanted: Mapping[str, Any]) -> dict[str, Any]:
    for name in wanted:
        if name not in ("min", "max"):
            raise MetalmError(f"{setting} has {name!r}. A range takes min and max.{suggestion(name, ['min', 'max'])}")
    bounds = {name: _plain(f"{setting}.{name}", bound) for name, bound in wanted.items() if bound is not None}
    if not bounds:
        raise MetalmError(f"{setting} is an empty range. Give min, max or both.")
    for name, bound in bounds.items():
        if not isinstance(bound, str):
            continue
        if _number(bound) is not None:
            bounds[name] = _number(bound)
            continue
        if re.search(r"\d:\d\d", bound):
            raise MetalmError(f"{setting}.{name} is {bound!r}. Dates are compared by the day, so leave the time out.")
        try:
            with contextlib.suppress(AmbiguousDate):  # It is read in the order of the field's own dates.
                parse_date(bound)
        except UnreadableDate:
            raise MetalmError(f"{setting}.{name} is {bound!r}. Give a number, or a date such as 2015-06-30.") from None
    return bounds


def _plain(setting: str, value: Any) -> Any:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if value is not None and not isinstance(value, str | int | float):
        raise MetalmError(f"{setting} has {value!r}. Give a value, a list of values, or min and max.")
    return value
