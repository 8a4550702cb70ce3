"""Saved web pages as a source: one record for each HTML file."""

import codecs
import os
import re

from datamodules.errors import MetalmError
from datamodules.sources import BadRecord, ReadOptions, Record, Source
from datamodules.sources.compression import decompressed
from datamodules.sources.decoding import TextFile
from datamodules.sources.extensions import format_by_extension
from datamodules.sources.files import SourceFile, files_under, find_files, reading
from datamodules.sources.formats.plain_text import read_plain_text
from datamodules.sources.hub import is_hub_name

_PAGE = re.compile(r"\.x?html?(\.(gz|zst|bz2|xz))?$", re.IGNORECASE)
_CHARSET = re.compile(rb"<meta[^<>]{0,200}charset\s*=\s*[\"']?\s*([\w\-]+)", re.IGNORECASE)
# Pages often declare an encoding and use a superset of it. A page whose declaration reads as ASCII is not in UTF-16.
_AS_BROWSERS_DO = {"iso8859-1": "cp1252", "ascii": "cp1252", "shift_jis": "cp932", "gb2312": "gbk", "utf-16": None}


def source_files(source: Source, options: ReadOptions, split: str) -> list[SourceFile]:
    """The files behind a source, if it is made of files. A local folder of mostly HTML pages gives only those."""
    locations = source if isinstance(source, list) else [source]
    paths = [os.fspath(location) for location in locations if isinstance(location, str | os.PathLike)]
    if len(paths) < len(locations):
        return []
    if isinstance(source, str) and is_hub_name(source) and not _PAGE.search(source):
        return []
    files = []
    for path in paths:
        expanded = os.path.expanduser(path)
        inside = files_under(expanded) if os.path.isdir(expanded) else []
        pages = [file for file in inside if is_page(file)]
        # A saved site has its robots.txt and search index, but a corpus may also hold a stray index.html.
        records = [file for file in inside if format_by_extension(file.name) not in (None, "text")]
        files += pages if len(pages) > len(records) else find_files([path], options, split)
    return files


def is_page(file: SourceFile) -> bool:
    return bool(_PAGE.search(file.name))


def read_page(file: SourceFile, options: ReadOptions, html_field: str) -> Record | BadRecord:
    try:
        with reading(file.name), file.open() as raw:
            head, stream = decompressed(raw)
            text = TextFile(file.name, head, stream, options.encoding or _declared_encoding(head))
            (record,) = read_plain_text(text, "file")
    except MetalmError as error:
        # Here a file is one record, and one broken page need not end the run over a whole crawl.
        cause = str(error).removeprefix(file.name).lstrip(":, ").rstrip(".")
        return BadRecord(file.name, cause, "")
    return record._replace(fields={html_field: record.fields["text"]}) if isinstance(record, Record) else record


def _declared_encoding(head: bytes) -> str | None:
    declared = _CHARSET.search(head, 0, 4096)
    # Pages that were converted to UTF-8 often keep their old declaration.
    if declared is None or (not head.isascii() and _is_utf8(head)):
        return None
    try:
        name = codecs.lookup(declared[1].decode()).name
        "".encode(name)  # Raises for a codec that is not a text encoding, such as base64.
    except (LookupError, UnicodeError):
        return None
    return _AS_BROWSERS_DO.get(name, name)


def _is_utf8(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True
