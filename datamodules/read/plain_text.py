"""Plain text, as one document or one per line or paragraph; web archives, in WET and WARC files; and web pages."""

import codecs
import email.message
import io
import re
from collections.abc import Iterator
from typing import IO, Any

from datamodules.errors import MetalmError
from datamodules.read.decoding import DamagedLine, TextFile, marked_encoding
from datamodules.read.options import TextUnit
from datamodules.read.records import MAX_RECORD_CHARACTERS, BadRecord, Record, too_large

_SPLIT_IT = "Split the file, or set data.read.documents to line or paragraph."
_META_CHARSET = re.compile(rb"<meta[^<>]{0,200}charset\s*=\s*[\"']?\s*([\w\-]+)", re.IGNORECASE)
# Pages often declare an encoding and use a superset of it. Those without a byte-order mark are not in UTF-16.
_AS_BROWSERS_DO = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "tis-620": "cp874",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "utf-16": None,
}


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


def read_crawl(name: str, stream: IO[bytes], encoding: str | None) -> Iterator[Record | BadRecord]:
    """Each record has `url` and `timestamp`, with `text` or, for a page, `html`."""
    from warcio.archiveiterator import ArchiveIterator

    archive = ArchiveIterator(stream)
    for number, record in enumerate(archive, 1):
        place = f"{name}, record {number}"
        field, served_as = _content_of(record)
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
        origin = {"url": header("WARC-Target-URI"), "timestamp": header("WARC-Date")}
        text = decode_page(place, content, encoding if field == "html" else "utf-8", served_as)
        yield text if isinstance(text, BadRecord) else Record(place, {field: text, **origin})


def _content_of(record: Any) -> tuple[str | None, str | None]:
    """The field that a record's content goes to, if it is a document, and the encoding that its server named."""
    if record.rec_type == "conversion":
        return "text", None
    if record.rec_type != "response" or not record.http_headers or record.http_headers.get_statuscode() != "200":
        return None, None
    headers = email.message.Message()
    headers["Content-Type"] = record.http_headers.get_header("Content-Type", "")
    return "html" if "html" in headers.get_content_subtype() else None, headers.get_content_charset()


def decode_page(place: str, content: bytes, encoding: str | None, served_as: str | None = None) -> str | BadRecord:
    """The text of a web page, saved or crawled. No encoding is guessed.

    A byte-order mark decides, or else the user's `encoding`. Otherwise the page is in the first encoding that fits it:
    UTF-8, since converted pages often keep their old declaration; its server's; or that of its <meta> tag.
    """
    candidates = [marked_encoding(content) or encoding]
    if candidates == [None]:
        meta = _META_CHARSET.search(content, 0, 4096)
        declared = [_page_codec(label) for label in (served_as, meta and meta[1].decode()) if label]
        # ASCII is no sign of UTF-8, and nor is one last byte, which could begin a character that was cut off.
        candidates = [*declared, "utf-8"] if content[:-1].isascii() else ["utf-8", *declared]
    for codec in filter(None, candidates):
        try:
            # Crawlers truncate long pages, often within a character. An incremental decoder leaves that one out.
            return codecs.getincrementaldecoder(codec)().decode(content)
        except UnicodeError as error:
            start = getattr(error, "start", 0)
            cause = f"byte 0x{content[start]:02X} is not valid {codec.upper()}"
    line = content.count(b"\n", 0, start) + 1
    return BadRecord(f"{place}, line {line}", f"{cause} (to name the encoding, set data.read.encoding)", "")


def _page_codec(label: str) -> str | None:
    try:
        name = codecs.lookup(label.lower().removeprefix("x-").replace("windows-", "cp")).name
        "".encode(name)  # Raises for a codec that is not a text encoding, such as base64.
    except (LookupError, ValueError):
        return None
    return _AS_BROWSERS_DO.get(name, name)
