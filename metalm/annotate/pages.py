"""Saved web pages as a source: one record for each HTML file."""

import codecs
import os
import re

from datamodules.errors import MetalmError, log
from datamodules.read.decoding import TextFile, decompressed
from datamodules.read.files import SourceFile, files_under, find_files, local_identity, reading
from datamodules.read.options import ReadOptions, Source, format_by_extension
from datamodules.read.plain_text import read_plain_text
from datamodules.read.reader import file_locations
from datamodules.read.records import BadRecord, Record

_PAGE = re.compile(r"\.x?html?(\.(gz|zst|bz2|xz))?$", re.IGNORECASE)
_CHARSET = re.compile(rb"<meta[^<>]{0,200}charset\s*=\s*[\"']?\s*([\w\-]+)", re.IGNORECASE)
# Pages often declare an encoding and use a superset of it. A page whose declaration reads as ASCII is not in UTF-16.
_AS_BROWSERS_DO = {"iso8859-1": "cp1252", "ascii": "cp1252", "shift_jis": "cp932", "gb2312": "gbk", "utf-16": None}


def input_files(source: Source, options: ReadOptions, split: str, output: str) -> list[SourceFile]:
    """The files behind a source, if it is made of files. A local folder of mostly HTML pages gives only those."""
    # `site/a.html` would pass for the name of a Hub data set.
    paths = [source] if isinstance(source, str) and _PAGE.search(source) else file_locations(source)
    files = []
    for path in paths:
        files += _saved_pages(os.path.expanduser(path), output) or find_files([path], options, split)
    return files


def _saved_pages(folder: str, output: str) -> list[SourceFile]:
    """A saved site has its robots.txt and search index, but a corpus may also hold a stray index.html."""
    inside = files_under(folder) if os.path.isdir(folder) else []
    pages = [file for file in inside if is_page(file)]
    earlier_output = local_identity(output)
    formats = {file.name: format_by_extension(file.name) for file in inside if file.identity != earlier_output}
    records = [name for name, format in formats.items() if format not in (None, "text")]
    if len(pages) <= len(records):
        return []
    others = [name for name, format in formats.items() if format]
    doubtful = others if len(others) > len(pages) else [name for name in records if formats[name] != "json"]
    if doubtful:
        raise MetalmError(
            f"{folder}: beside its web pages, {doubtful[0]} may hold documents. Annotate the two kinds apart, "
            f"with a glob such as '{os.path.join(folder, '**/*.html')}'."
        )
    if others:
        log.info(f"{folder}: left out {len(others):,} files that are not web pages, such as {others[0]!r}.")
    return pages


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
