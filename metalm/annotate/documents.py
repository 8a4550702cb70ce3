"""One record in, one record with more metadata out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from datamodules.errors import RecordError
from datamodules.metadata.urls import datasource, domain, url_date
from metalm.annotate.markup import extract
from metalm.annotate.sites import SiteDescriptions

Key: TypeAlias = Literal[
    "html", "title", "domain", "datasource", "timestamp", "length", "website_description", "entity"
]
Entry: TypeAlias = dict[str, Any]


@dataclass
class Document:
    """A text, the record's other fields, and the entries made for it."""

    text: str
    fields: dict[str, Any]
    entries: list[Entry] = field(default_factory=list)
    simplified: bool = False

    def has(self, key: str) -> bool:
        """Whether the record came with this key, in any layout. What a user has is never replaced."""
        metadata = self.fields.get("metadata")
        if isinstance(metadata, list) and any(isinstance(each, dict) and each.get("key") == key for each in metadata):
            return True
        places = (self.fields, self.fields.get("meta"), metadata)
        values = [place.get(key) for place in places if isinstance(place, dict)]
        return any(not _is_empty(value) for value in (*values, self.fields.get(f"metadata_{key}")))

    def record(self) -> dict[str, Any]:
        record = {"text": self.text, **self.fields}
        metadata = record.get("metadata")
        if isinstance(metadata, list) or _is_empty(metadata):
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
    sites: SiteDescriptions | None

    def document(self, fields: Mapping[str, Any]) -> Document:
        html = _string(fields, self.html_field)
        text = _string(fields, self.text_field)
        if html is None and text is None:
            raise RecordError(
                f"the record has no text in {self.html_field!r} or {self.text_field!r} "
                f"(its fields are {', '.join(map(str, fields))})"
            )
        others = {name: value for name, value in fields.items() if name not in (self.html_field, self.text_field)}
        if "text" in others:
            others["original_text"] = others.pop("text")
        document = Document(text or "", others)
        url = _string(fields, self.url_field) or _url_elsewhere(fields)
        title = None
        tags = []
        if html:
            page = extract(html)
            if page.text != text and _has_spans(fields):
                raise RecordError("the record has spans into its text, which the text of its HTML would replace")
            document.text = page.text
            document.simplified = page.simplified
            url = url or page.url
            title = page.title
            tags = page.tags
        values = {"url": url, "title": title, "length": str(len(document.text))} | self._from_url(url or "")
        for key, value in values.items():
            is_wanted = key == "url" or key in self.keys
            if value and is_wanted and not document.has(key):
                document.entries.append({"key": key, "type": "global", "value": value})
        if "html" in self.keys and not document.has("html"):
            document.entries += tags
        return document

    def _from_url(self, url: str) -> dict[str, str | None]:
        host = domain(url)
        date = url_date(url)
        return {
            "domain": host,
            "datasource": datasource(url) if host else None,
            "timestamp": "-".join(f"{part:02}" for part in date if part) if date else None,
            "website_description": self.sites.find(host) if self.sites else None,
        }


def _string(fields: Mapping[str, Any], path: str) -> str | None:
    value: Any = fields.get(path)
    if value is None and "." in path:
        value = fields
        for step in path.split("."):
            value = value.get(step) if isinstance(value, Mapping) else None
    if isinstance(value, bytes):
        try:
            return value.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise RecordError(f"the field {path!r} holds bytes that are not UTF-8") from None
    if value is not None and not isinstance(value, str):
        raise RecordError(f"the field {path!r} is of type {type(value).__name__}, not text")
    return value


def _entries(fields: Mapping[str, Any]) -> list[Entry]:
    columns = (value for name, value in fields.items() if str(name).startswith("metadata") and isinstance(value, list))
    return [entry for column in columns for entry in column if isinstance(entry, dict)]


def _url_elsewhere(fields: Mapping[str, Any]) -> str | None:
    """A URL in one of the format's other layouts."""
    nested = [place.get("url") for place in (fields.get("meta"), fields.get("metadata")) if isinstance(place, dict)]
    listed = [entry.get("value") for entry in _entries(fields) if entry.get("key") == "url"]
    return next((url for url in listed + nested if url and isinstance(url, str)), None)


def _has_spans(fields: Mapping[str, Any]) -> bool:
    return any(entry.get("type") == "local" for entry in _entries(fields))


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list) and not value)
