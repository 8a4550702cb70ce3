"""Web archives: the text of Common Crawl's WET files, and the pages of a WARC file."""

import email.message
from collections.abc import Iterator
from typing import IO, Any

from datamodules.errors import MetalmError
from datamodules.sources.records import MAX_RECORD_CHARACTERS, BadRecord, Record, too_large


def read_crawl(name: str, stream: IO[bytes]) -> Iterator[Record | BadRecord]:
    """Each record has `url` and `timestamp`, with `text` or, for a page, `html`."""
    from warcio.archiveiterator import ArchiveIterator

    archive = ArchiveIterator(stream)
    for number, record in enumerate(archive, 1):
        place = f"{name}, record {number}"
        field, encoding = _content_of(record)
        content = record.content_stream().read(MAX_RECORD_CHARACTERS + 1) if field else b""
        if len(content) > MAX_RECORD_CHARACTERS:
            raise too_large(place)
        archive.read_to_end()
        # warcio raises no error for a record that is shorter or longer than it claims.
        if not record.rec_headers.get_header("Content-Length") or record.raw_stream.limit:
            raise MetalmError(f"{place}: the file ends within this record. Fetch it again.")
        if archive.err_count:
            raise MetalmError(f"{place}: the record is longer than its Content-Length. Fetch the file again.")
        if field is None:
            continue
        header = record.rec_headers.get_header
        try:
            fields = {
                field: content.decode(encoding),
                "url": header("WARC-Target-URI"),
                "timestamp": header("WARC-Date"),
            }
        except (UnicodeError, LookupError):
            yield BadRecord(place, f"the content is not text in {encoding}", "")
            continue
        yield Record(place, fields)


def _content_of(record: Any) -> tuple[str | None, str]:
    """The field that a record's content goes to, if it is a document, and its encoding."""
    if record.rec_type == "conversion":
        return "text", "utf-8"
    if record.rec_type != "response" or not record.http_headers or record.http_headers.get_statuscode() != "200":
        return None, ""
    kind = email.message.Message()
    kind["Content-Type"] = record.http_headers.get_header("Content-Type", "")
    field = "html" if "html" in kind.get_content_subtype() else None
    return field, kind.get_content_charset("utf-8")
