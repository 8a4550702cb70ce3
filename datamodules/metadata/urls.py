"""What a URL says about its document: the site, the kind of page and the date."""

import re
from urllib.parse import SplitResult, unquote, urlsplit

from datamodules.errors import RecordError
from datamodules.metadata.dates import PartialDate, parse_date

_YEAR = r"((?:19|20)\d\d)"
_MONTH = r"(0?[1-9]|1[0-2]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# The most exact first. A year alone is left out: /2019/ is as often a product or an identifier.
_DATES = [
    re.compile(rf"(?<![a-z\d.]){_YEAR}([/\-_.]){_MONTH}\2(\d\d?)(?=$|[/_.]|-(?!\d))"),
    re.compile(rf"(?<![a-z\d.]){_YEAR}(-)(\d\d)-(\d\d)(?!\d)"),
    re.compile(rf"/{_YEAR}()(\d\d)(\d\d)(?=$|[/\-_.])"),
    re.compile(rf"/{_YEAR}(/){_MONTH}()(?=$|/)"),
]
_PAGE_EXTENSION = re.compile(r"\.(s?html?|php\d?|aspx?|jsp|cfm|cgi)$", re.IGNORECASE)
_IDENTIFIER = re.compile(r"\d+|(?=.*\d)[0-9a-f]{8,}", re.IGNORECASE)


def domain(url: str) -> str:
    """The host in lower case, without user or port; empty if there is none. Subdomains, `www` too, are kept.

    >>> domain("https://En.Wikipedia.org:443/wiki/Oban"), domain("example.org/ferry")
    ('en.wikipedia.org', 'example.org')
    """
    host = (_split(url).hostname or "").rstrip(".")
    return "" if re.search(r"\s", host) else host


def datasource(url: str) -> str:
    """The host and the words of the path, without the numbers and identifiers that single out one page.

    >>> datasource("https://example.org/2021/03/local-news/ferry_delayed-48213.html?page=2")
    'example.org > local news > ferry delayed'
    """
    steps = [domain(url)]
    for segment in _PAGE_EXTENSION.sub("", _split(url).path).split("/"):
        words = re.split(r"[\s\-_+]+", unquote(segment))
        steps.append(" ".join(word for word in words if word and not _IDENTIFIER.fullmatch(word)))
    return " > ".join(step for step in steps if step)


def url_date(url: str) -> PartialDate | None:
    """The date in a URL's path, where it is written year first.

    >>> url_date("https://example.org/2021/03/ferry")
    PartialDate(year=2021, month=3, day=None)
    """
    path = _split(url).path.lower()
    for pattern in _DATES:
        for match in pattern.finditer(path):
            year, separator, month, day = match.groups()
            next_character = path[match.end() : match.end() + 1]
            # In /2021/03/10-best-ferries, the 10 belongs to the title.
            if separator == "/" and day and next_character in ("-", "_"):
                continue
            try:
                return parse_date("-".join(filter(None, (year, month, day))))
            except RecordError:
                continue
    return None


def _split(url: str) -> SplitResult:
    url = url.strip()
    if url.lower().startswith(("mailto:", "urn:", "data:", "doi:", "about:", "javascript:")):
        return urlsplit("")
    has_host = re.match(r"([a-z][a-z0-9+.\-]*:)?//", url, re.IGNORECASE)
    try:
        return urlsplit(url if has_host else f"//{url}")
    except ValueError:
        return urlsplit("")
