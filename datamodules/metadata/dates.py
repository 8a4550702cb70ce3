"""Dates as corpora spell them, read the same in every time zone and locale.

A date is the one written: `2021-03-04T23:30-08:00` is 4 March. Epoch numbers are read in UTC. Parts that a value
leaves out stay out. dateutil is not used, since it fills them from today and guesses the order of day and month.
dateparser guesses centuries, and takes milliseconds for a date.
"""

import datetime
import numbers
import re
import unicodedata
from decimal import Decimal
from typing import Literal, NamedTuple, TypeAlias

from datamodules.errors import RecordError

DateOrder: TypeAlias = Literal["day_first", "month_first"]


class PartialDate(NamedTuple):
    year: int
    month: int | None = None
    day: int | None = None


class UnreadableDate(RecordError):
    """The value is not a date."""


class NoDate(UnreadableDate):
    """The value says that there is no date, as `NA` does."""


class AmbiguousDate(RecordError):
    """The value is one date with the day first, and another with the month first."""

    value: str


# English, French, German, Spanish, Italian, Portuguese and Dutch, without accents.
_MONTH_NAMES = [
    "january jan janvier janv januar janner enero ene gennaio janeiro januari",
    "february feb fevrier fevr februar febrero febbraio fevereiro februari",
    "march mar mars marz mrz marzo marco maart",
    "april apr avril avr abril abr aprile",
    "may mai mayo maggio maio mei",
    "june jun juin juni junio giugno junho",
    "july jul juillet juil juli julio luglio julho",
    "august aug aout agosto augustus",
    "september sep sept septembre septiembre settembre setembro",
    "october oct octobre oktober okt octubre ottobre outubro",
    "november nov novembre noviembre novembro",
    "december dec decembre dezember dez diciembre dic dicembre dezembro",
]
_MONTHS = {name: month for month, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}
_FILLER = re.compile(
    r"(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?|st|nd|rd|th|of|the|on|at|er|le|de|del|den"
    r"|(lun|mar|mercre|jeu|vendre|same)di|dimanche|(mon|diens|donners|frei|sams|sonn)tag|mittwoch"
)
_ISO = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?:[T ]\d\d:[\d:.,]+ ?(?:Z|[+-][\d:]+)?)?", re.ASCII)
_NUMBER = re.compile(r"[+-]?\d{1,20}(\.\d+)?(e\+?\d\d?)?", re.ASCII)
_COMPACT = re.compile(r"(\d{4})(\d\d)(\d\d)t\d{4,6}(?:\.\d+)?(?:z|[+-]\d{2,4})?")
_TIME = re.compile(
    r"(?:(?<=\d)t|(?<!\d))\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\b\.?)?| ?[ap]\.?m\b\.?)"
    r"(?: ?(?:z|utc?|gmt|[a-z]{1,3}[sde]t|msk)\b)?(?: ?[+-]\d\d?(?::?\d\d)?)?(?: ?utc\b)?(?: ?[(\[][^)\]]*[)\]])?"
)
_YEAR_FIRST = re.compile(r"(\d{4}) ?[-/.年년] ?(\d\d?)(?: ?[-/.月월] ?(\d\d?))? ?[.月월日일]?")
_YEAR_LAST = re.compile(r"(\d\d?) ?([-/. ]) ?(\d\d?) ?\2 ?(\d{4})\.?")
_MONTH_YEAR = re.compile(r"(\d\d?)[-/.](\d{4})")
_SHORT_YEAR = re.compile(r"\d\d?[-/.](\d\d?|[a-z]+)[-/.]\d\d")
_RFC_822 = re.compile(r"(?:[a-z]{3}, )?\d\d? [a-z]{3} (\d\d) \d\d:\d\d")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
# What people, R, pandas and databases write for a missing value.
_NO_DATE = re.compile(r"|-+|\?|n/?a|#n/a|na[nt]|<na>|n\.d\.|null|none|nil|unknown|undated|\\n")
_MAX_LENGTH = 100
_EPOCH = datetime.datetime(1970, 1, 1)


def parse_date(value: object, order: DateOrder | None = None) -> PartialDate:
    """Read a date. `order` settles forms such as 03/04/2021.

    >>> parse_date("Thu, 04 Mar 2021 23:30:00 -0800"), parse_date("March 2021")
    (PartialDate(year=2021, month=3, day=4), PartialDate(year=2021, month=3, day=None))
    """
    if isinstance(value, str):
        if iso := _ISO.fullmatch(value):
            return _checked(value, int(iso[1]), int(iso[2]), int(iso[3]))
        return _from_text(value, order)
    # pandas' NaT is a datetime, and the only one that differs from itself.
    if isinstance(value, datetime.date) and value != value:
        return parse_date(str(value))
    if isinstance(value, datetime.date):
        return PartialDate(value.year, value.month, value.day)
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool):
        return _from_number(value, value)
    if type(value).__name__ == "datetime64":
        return parse_date(str(value))
    raise _unreadable(value)


def date_order(value: object) -> DateOrder | None:
    """The order that this value proves its column to have, if it proves one.

    >>> date_order("25/03/2021"), date_order("03/04/2021"), date_order("2021-03-25")
    ('day_first', None, None)
    """
    if not isinstance(value, str) or _ISO.fullmatch(value) or len(value) > _MAX_LENGTH:
        return None
    parts = _YEAR_LAST.fullmatch(_without_time(_folded(value)))
    if parts is None:
        return None
    try:
        date = parse_date(value)
    except RecordError:
        return None
    if date.day == date.month:
        return None
    return "day_first" if date.day == int(parts[1]) else "month_first"


def _from_text(value: str, order: DateOrder | None) -> PartialDate:
    if len(value) > _MAX_LENGTH:
        raise _unreadable(value)
    folded = _folded(value)
    if _NO_DATE.fullmatch(folded):
        raise NoDate(f"{value!r} is not a readable date")
    if re.fullmatch(r"\d{4}\.\d*[1-9]\d*", folded):
        raise _unreadable(value, "it may be a month or a fraction of a year")
    if _NUMBER.fullmatch(folded):
        # A spreadsheet that shows 1.61E+09 has thrown the day away.
        if "e" in folded and len(folded.partition("e")[0]) < 9:
            raise _unreadable(value, "it has been rounded")
        return _from_number(value, Decimal(folded))
    text = _without_time(folded)
    if parts := _YEAR_FIRST.fullmatch(text) or _COMPACT.fullmatch(text):
        day = int(parts[3]) if parts[3] else None
        return _checked(value, year=int(parts[1]), month=int(parts[2]), day=day)
    if parts := _YEAR_LAST.fullmatch(text):
        return _ordered(value, first=int(parts[1]), second=int(parts[3]), year=int(parts[4]), order=order)
    if parts := _MONTH_YEAR.fullmatch(text):
        return _checked(value, year=int(parts[2]), month=int(parts[1]))
    if _SHORT_YEAR.fullmatch(text):
        raise _unreadable(value, "its year has no century")
    if parts := _RFC_822.match(folded):
        # The one form whose standard gives two digits a century: RFC 2822, section 4.3.
        year = int(parts[1]) + (2000 if int(parts[1]) < 50 else 1900)
        text = f"{folded[: parts.start(1)]}{year}"
    return _from_words(value, text)


def _from_words(value: str, text: str) -> PartialDate:
    months = []
    years = []
    days = []
    for token in re.findall(r"\d+|[^\W\d]+|[^\s,./\-]", text):
        if token in _MONTHS:
            months.append(_MONTHS[token])
        elif token.isdecimal() and len(token) == 4:
            years.append(int(token))
        elif token.isdecimal() and len(token) <= 2:
            days.append(int(token))
        elif not _FILLER.fullmatch(token) and token not in ("年", "년"):
            raise _unreadable(value)
    if len(years) != 1 or len(months) > 1 or len(days) > len(months):
        raise _unreadable(value)
    return _checked(value, years[0], *months, *days)


def _from_number(value: object, number: numbers.Real | Decimal) -> PartialDate:
    try:
        whole = int(number) if isinstance(number, int | Decimal) else int(float(number))
    except (ValueError, OverflowError):
        raise _unreadable(value) from None
    if whole == number and 1000 <= whole < 3000:
        return PartialDate(whole)
    # 20210304, and the 20210304123000 of web archives.
    for scale in (1, 10**6):
        if whole == number and 10**7 <= whole // scale < 3 * 10**7:
            digits = whole // scale
            return _checked(value, digits // 10_000, digits // 100 % 100, digits % 100)
    # Each unit covers 1973 to 2286. Between those ranges, the unit would be a guess.
    for per_second in (1, 10**3, 10**6, 10**9):
        if 10**8 <= abs(whole) // per_second < 10**10:
            moment = _EPOCH + datetime.timedelta(seconds=whole // per_second)
            return PartialDate(moment.year, moment.month, moment.day)
    raise _unreadable(value, "it is neither a year nor an epoch time of a clear unit")


def _ordered(value: str, first: int, second: int, year: int, order: DateOrder | None) -> PartialDate:
    if order is None and first != second and 1 <= first <= 12 and 1 <= second <= 12:
        error = AmbiguousDate(f"the date {value!r} may have the day or the month first")
        error.value = value
        raise error
    day_first = (order == "day_first") if order else (first > 12)
    month, day = (second, first) if day_first else (first, second)
    if order and month > 12 >= day:
        raise _unreadable(value, f"the order is {order}, and there is no month {month}")
    return _checked(value, year, month, day)


def _checked(value: object, year: int, month: int | None = None, day: int | None = None) -> PartialDate:
    # What MySQL, Go and .NET write for a date that was never set.
    if (year, month, day) in ((0, 0, 0), (1, 1, 1)):
        raise NoDate(f"{value!r} is not a readable date: it is a placeholder")
    try:
        datetime.date(year, 1 if month is None else month, 1 if day is None else day)
    except ValueError:
        raise _unreadable(value, "there is no such day") from None
    if year == 1:
        raise _unreadable(value, "it is a placeholder")
    return PartialDate(year, month, day)


def _folded(text: str) -> str:
    """Lower case, single spaces, plain digits and dashes, and no accents."""
    letters = (each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    plain = re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFC", "".join(letters)))
    return " ".join(plain.casefold().split())


def _without_time(text: str) -> str:
    return _WEEKDAY.sub("", _TIME.sub(" ", text, count=1).strip(" ,").removesuffix(" at"))


def _unreadable(value: object, reason: str = "") -> UnreadableDate:
    shown = "a huge number" if isinstance(value, int) and value.bit_length() > 256 else repr(value)[:_MAX_LENGTH]
    return UnreadableDate(f"{shown} is not a readable date" + (f": {reason}" if reason else ""))
