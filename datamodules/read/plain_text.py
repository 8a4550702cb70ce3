"""Plain text, as one document or one per line or paragraph; and web archives, in WET and WARC files."""

import email.message
import io
from collections.abc import Iterator
from typing import IO, Any

from datamodules.errors import MetalmError
from datamodules.read.decoding import DamagedLine, TextFile
from datamodules.read.options import TextUnit
from datamodules.read.records import MAX_RECORD_CHARACTERS, BadRecord, Record, too_large

_SPLIT_IT = "Split the file, or set data.read.documents to line or paragraph."


def read_plain_text(file: TextFile, unit: TextUnit) -> Iterator[Record | BadRecord]:
    readers = {"file": _whole, "line": _lines, "paragraph": _paragraphs}
    return readers[unit](file)


def _whole(file: TextFile) -> Iterator[Record | BadRecord]:
    blocks = []
    size = 0
    while block := file.read(1 << 20):
        blocks.append(block)
        size += len(block)
        if size > MAX_RECORD_CHARACTERS:
            raise too_large(file.name, _SPLIT_IT)
    text = file.checked("".join(blocks))
    if isinstance(text, DamagedLine):
        yield _document(file, text.lines_before + 1, text, text.cause)
    else:
        # Editors differ on whether a file ends with a newline, and the document should not.
        yield Record(file.name, {"text": text.lstrip("\ufeff").replace("\r\n", "\n").strip("\n")})


def _lines(file: TextFile) -> Iterator[Record | BadRecord]:
    """Blank lines before the last text are records too, so that line-aligned files stay aligned."""
    last = 0
    for number, line in enumerate(file.lines(), 1):
        if not line or line.isspace():
            continue
        for blank in range(last + 1, number):
            yield Record(f"{file.name}, line {blank}", {"text": ""})
        last = number
        yield _document(file, number, line, line.cause if isinstance(line, DamagedLine) else None)


def _paragraphs(file: TextFile) -> Iterator[Record | BadRecord]:
    paragraph = io.StringIO()
    first = 0  # The number of the paragraph's first line, or 0 between paragraphs.
    damage = None
    for number, line in enumerate(file.lines(), 1):
        if line and not line.isspace():
            first = first or number
            if isinstance(line, DamagedLine):
                damage = line.cause
            paragraph.write(line)
            if paragraph.tell() > MAX_RECORD_CHARACTERS:
                raise too_large(f"{file.name}, line {first}", "Set data.read.documents=line, or add blank lines.")
        elif first:
            yield _document(file, first, paragraph.getvalue(), damage)
            paragraph = io.StringIO()
            first = 0
            damage = None
    if first:
        yield _document(file, first, paragraph.getvalue(), damage)


def _document(file: TextFile, line: int, text: str, damage: str | None) -> Record | BadRecord:
    place = f"{file.name}, line {line}"
    text = text.removesuffix("\n")
    return BadRecord(place, damage, text) if damage else Record(place, {"text": text})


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
