"""One record in, one record with more metadata out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from datamodules.errors import MetalmError, RecordError
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.document import find_value, follow
from datamodules.metadata.urls import datasource, domain, url_date
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord
from metalm.annotate.markup import Page, extract

Key: TypeAlias = Literal[
    "html", "title", "domain", "datasource", "timestamp", "length", "website_description", "entity"
]
Entry: TypeAlias = dict[str, Any]

_SITE_COLUMNS = ("domain", "site", "host", "url")
_DESCRIPTION_COLUMNS = ("description", "website_description")
_MAX_LABELS = 127  # The most that a DNS name can have.
_USUAL_PLACES = MetadataConfig()


@dataclass
class AnnotatedDocument:
    text: str
    fields: dict[str, Any]  # The record's other fields.
    present: set[str]  # The keys that the record came with, in any layout. They are never replaced.
    entries: list[Entry]  # Those made for it.
    simplified: bool

    def record(self) -> dict[str, Any]:
        record = {"text": self.text, **self.fields}
        metadata = record.get("metadata")
        if isinstance(metadata, list | None) or (isinstance(metadata, str) and not metadata):
            return record | {"metadata": [*(metadata or []), *self.entries]}
        # `metadata` holds something else, as in Dolma. So use the format's other layout, with a column for each key.
        columns: dict[str, list[Entry]] = {}
        for entry in self.entries:
            columns.setdefault(f"metadata_{entry['key']}", []).append(entry)
        return record | columns


@dataclass(frozen=True)
class Annotator:
    """Makes every key that needs no model."""

    keys: Collection[Key]
    text_field: str
    html_field: str
    url_field: str
    sites: Mapping[str, str]  # Descriptions by domain.

    def document(self, fields: Mapping[str, Any]) -> AnnotatedDocument:
        html = _string(fields, self.html_field)
        text = _string(fields, self.text_field)
        if html is None and text is None:
            raise RecordError(
                f"the record has no text in {self.html_field!r} or {self.text_field!r} "
                f"(its fields are {', '.join(map(str, fields))})"
            )
        page = extract(html) if html else Page(text or "")
        if html and page.text != text and _has_spans(fields):
            raise RecordError("the record has spans into its text, which the text of its HTML would replace")
        others = {name: value for name, value in fields.items() if name not in (self.html_field, self.text_field)}
        if "text" in others:
            others["original_text"] = others.pop("text")
        existing = {key: find_value(others, key, _USUAL_PLACES) for key in ("url", *self.keys)}
        missing = {key for key, value in existing.items() if value is None}

        # Other layouts keep the URL among the metadata. A plain `url` column counts only if it is the `url_field`.
        url = _string(fields, self.url_field) or find_value(others | {"url": None}, "url", _USUAL_PLACES) or page.url
        url = str(url or "")
        host = domain(url)
        date = url_date(url)
        values = {
            "url": url,
            "title": page.title,
            "length": str(len(page.text)),
            "domain": host,
            "datasource": host and datasource(url),
            "timestamp": date and "-".join(f"{part:02}" for part in date if part),
            "website_description": self._description(host),
        }
        entries = [{"key": key, "type": "global", "value": value} for key, value in values.items() if value]
        entries = [entry for entry in entries if entry["key"] in missing]
        if "html" in missing:
            entries += page.tags
        return AnnotatedDocument(page.text, others, existing.keys() - missing, entries, page.simplified)

    def _description(self, host: str) -> str | None:
        """The description of the host itself or, failing that, of the nearest domain above it."""
        labels = host.split(".")[-_MAX_LABELS:]
        names = (".".join(labels[start:]) for start in range(len(labels)))
        return next((self.sites[name] for name in names if name in self.sites), None)


def read_site_descriptions(path: str) -> dict[str, str]:
    """From a file in any format that has the fields `domain` and `description`."""
    descriptions: dict[str, str] = {}
    for record in read_records(path, expected=_SITE_COLUMNS + _DESCRIPTION_COLUMNS):
        if isinstance(record, BadRecord):
            raise MetalmError(f"{record.place}: {record.cause}. Fix the table of site descriptions.")
        site = next((record.fields[name] for name in _SITE_COLUMNS if record.fields.get(name)), None)
        described = next((record.fields[name] or "" for name in _DESCRIPTION_COLUMNS if name in record.fields), None)
        host = domain(site).removeprefix("www.") if isinstance(site, str) else ""
        if not host or not isinstance(described, str):
            raise MetalmError(
                f"{record.place}: no domain with a description among the fields {', '.join(record.fields)}. "
                "Give each site a domain and a description."
            )
        description = described.strip()
        if description and descriptions.setdefault(host, description) != description:
            raise MetalmError(f"{record.place}: {host} has a different description above. Keep one of them.")
    if not descriptions:
        raise MetalmError(f"{path}: the table describes no site. Give it the columns domain and description.")
    return descriptions


def _string(fields: Mapping[str, Any], path: str) -> str | None:
    value = fields[path] if path in fields else follow(fields, path)
    if isinstance(value, bytes):
        try:
            return value.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise RecordError(f"the field {path!r} holds bytes that are not UTF-8") from None
    if value is not None and not isinstance(value, str):
        raise RecordError(f"the field {path!r} is of type {type(value).__name__}, not text")
    return value


def _has_spans(fields: Mapping[str, Any]) -> bool:
    columns = (value for name, value in fields.items() if str(name).startswith("metadata") and isinstance(value, list))
    return any(isinstance(entry, dict) and entry.get("type") == "local" for column in columns for entry in column)
