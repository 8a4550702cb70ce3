"""Tell what kind of source a setting names, and stream its records with the reader for its format."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from datamodules.errors import MetalmError
from datamodules.read.decoding import BYTE_ORDER_MARKS, TextFile, byte_ranges, decompressed
from datamodules.read.files import SourceFile, find_files, host_of, reading
from datamodules.read.hub import checked_rows, is_hub_name, read_hub, read_rows
from datamodules.read.json_files import read_json
from datamodules.read.options import Format, HubDataset, ReadOptions, Source, format_by_extension, without_compression
from datamodules.read.parquet import read_arrow, read_parquet
from datamodules.read.plain_text import read_crawl, read_plain_text
from datamodules.read.records import BadRecord, Part, Record, loose_name
from datamodules.read.tables import read_table, read_workbook
from datamodules.redaction import without_secrets

# Sources whose files another source leaves out, each with its split.
Excluded = Sequence[tuple[Source, str]]

_DEFAULTS = ReadOptions()
_NOT_TEXT = [
    (re.compile(rb"PK\x03\x04"), "a ZIP archive or an Office file. Unpack it, or save it as CSV or .xlsx"),
    (re.compile(rb"\xd0\xcf\x11\xe0"), "an Office file. Save it as CSV or plain text"),
    (re.compile(rb".{257}ustar[\x00 ]", re.DOTALL), "a tar archive. Unpack it"),
    (re.compile(rb"%PDF-\d"), "a PDF. Extract its text"),
    (re.compile(rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|\x04\x22\x4d\x18"), "a 7z, RAR or LZ4 archive. Unpack it"),
    (re.compile(rb"\x80[\x02-\x05]"), "a pickle, which is never loaded. Save the data as JSON Lines"),
    (re.compile(rb"version https://git-lfs"), "a Git LFS pointer. Fetch the data with `git lfs pull`"),
]
_SIGNATURES: list[tuple[bytes, Format]] = [
    (b"PAR1\x15", "parquet"),
    (b"ARROW1\x00", "arrow"),
    (b"\xff\xff\xff\xff", "arrow"),
    (b"WARC/1.", "warc"),
]
_MARKUP = [
    (re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!doctype html|<html[\s>])", re.I), "a web page. Read it with metalm annotate"),
    (re.compile(r"\s*(<\?xml\s|<mediawiki[\s>])"), "XML. Save its records as JSON Lines"),
    (re.compile(r"\{\\rtf\d"), "RTF. Save it as plain text"),
]
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a]")
# UTF-16 without a byte-order mark and ISO-2022-JP are valid UTF-8 too, so decoding them would raise no error.
_PASSES_FOR_UTF8 = re.compile(rb"\A\x00{0,3}(?:[^\x00]\x00{1,3}){4}|\x1b\$B")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^\n]*"\s*:')


def source_files(source: Source, options: ReadOptions, split: str, excluded: Excluded = ()) -> list[SourceFile]:
    """A Hub data set has none, nor have rows in memory."""
    locations = file_locations(source)
    hosts = {"", *map(host_of, locations)}
    others = [(role, _identities(other, options, role, hosts)) for other, role in excluded]
    files = find_files(locations, options, split, settled=set().union(*(named for _, named in others)))
    identities = {file.identity for file in files}
    for role, named in others:
        if named != identities:
            files = [file for file in files if file.identity not in named]
        if not files:
            raise MetalmError(
                f"{without_secrets(locations[0])}: all of its files are {role} data too, so none is left for {split}. "
                f"Take them out of data.{role}."
            )
    return files


def as_hub_dataset(source: Source) -> HubDataset | None:
    if isinstance(source, str) and is_hub_name(source):
        return HubDataset(source)
    # A checkpoint's hyperparameters hold a HubDataset as a plain mapping.
    if isinstance(source, Mapping) and isinstance(source.get("name"), str):
        if source.keys() <= {field.name for field in dataclasses.fields(HubDataset)}:
            return HubDataset(**source)
        raise MetalmError(f"{source['name']}: a Hub data set takes only name, config, split and revision.")
    return source if isinstance(source, HubDataset) else None


def file_locations(source: Source) -> list[str]:
    """Its paths, globs and URLs, if it is made of files."""
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    is_files = all(isinstance(item, str | os.PathLike) for item in items) and not as_hub_dataset(source)
    return list(map(os.fspath, items)) if is_files else []


def _identities(source: Source, options: ReadOptions, split: str, hosts: set[str]) -> set[str]:
    """Those of its files that are on one of the hosts. No other is asked."""
    files = []
    for location in file_locations(source):
        if host_of(location) in hosts:
            # What is wrong with it is said when it is read. Test data need not be there while a model trains.
            with contextlib.suppress(MetalmError):
                files += find_files([location], options, split)
    return {file.identity for file in files}


def read_records(
    source: Source,
    options: ReadOptions = _DEFAULTS,
    *,
    split: str = "train",
    expected: Sequence[str] = (),
    excluded: Excluded = (),
) -> Iterator[Record | BadRecord]:
    """Stream a source's records, in order.

    Args:
        source: Files, globs, folders or URLs; a Hub data set; or rows in memory.
        options: How to read files.
        split: The source's role. It picks the split of a Hub data set, or of a folder with files named by split.
        expected: The fields that the caller will look up, the text first. They show which row of a table is its
            header, and columns that differ from them only in case or spacing take their spelling.
        excluded: Sources, each with its split, whose files are left out, unless they are exactly this one's.

    Yields:
        A `Record` for each row, or a `BadRecord` for one that is broken.

    Raises:
        MetalmError: A file cannot be found, or cannot be read any further.
    """
    if hub := as_hub_dataset(source):
        yield from read_hub(hub, split)
    elif file_locations(source):
        for file in source_files(source, options, split, excluded):
            with reading(file.name):
                yield from read_file(file, options, expected)
    else:
        yield from read_rows(checked_rows(source), f"the {split} data")


def read_file(
    file: SourceFile, options: ReadOptions, expected: Sequence[str], part: Part | None = None
) -> Iterator[Record | BadRecord]:
    """The records of a file, or of a part of it. A part's lines are numbered as if it followed the header."""
    claimed = options.format or format_by_extension(file.name)
    with file.open() as raw:
        head, stream = decompressed(raw)
        claimed = _checked_format(file, head, claimed, options)
        if claimed == "warc":
            yield from read_crawl(file.name, stream, options.encoding)
            return
        if claimed == "arrow" and not head.startswith(b"ARROW1"):
            yield from read_arrow(file.name, stream, options, expected, is_stream=True)
            return
        if claimed not in ("parquet", "arrow", "xlsx"):
            if part is not None:
                stream = byte_ranges(raw, [(0, part.header_bytes), (part.start, part.stop)])
            text = TextFile(file.name, head, stream, options.encoding)
            format = options.format or text_format(text, claimed, options, expected)
            if format in ("json", "jsonl"):
                yield from read_json(text, expected)
            elif format in ("csv", "tsv"):
                yield from read_table(text, format == "tsv", options, expected)
            else:
                yield from read_plain_text(text, options.documents or "file")
            return
    # The remaining formats need to seek, which the decompressed stream cannot.
    with file.open() as raw:
        if claimed == "xlsx":
            yield from read_workbook(file.name, raw, options, expected)
        elif claimed == "arrow":
            yield from read_arrow(file.name, raw, options, expected, is_stream=False)
        else:
            yield from read_parquet(file.name, raw, options, expected, part)


def _checked_format(file: SourceFile, head: bytes, claimed: Format | None, options: ReadOptions) -> Format | None:
    """A binary format is known by its first bytes, whatever the file is called."""
    if claimed == "xlsx" and head.startswith(b"PK"):
        return claimed
    for magic, what in _NOT_TEXT:
        if magic.match(head):
            raise MetalmError(f"{file.name}: this is {what}.")
    if not head and without_compression(file.name) != file.name and not file.stamp().size:
        raise MetalmError(f"{file.name}: the file is empty, which a compressed file never is. Fetch it again.")
    signed = next((format for signature, format in _SIGNATURES if head.startswith(signature)), None)
    if signed == "warc" and options.format == "text":
        return "text"
    if not (signed or options.encoding or head.startswith(BYTE_ORDER_MARKS)) and _PASSES_FOR_UTF8.search(head):
        raise MetalmError(
            f"{file.name}: this does not look like text in UTF-8. If it is text, set data.read.encoding, such as "
            "utf-16-le or iso2022_jp."
        )
    if signed:
        return signed
    return None if claimed == "xlsx" else claimed  # Some programs call a CSV file .xlsx.


def _require_text(name: str, head: str) -> None:
    if len(_CONTROL.findall(head)) > max(8, len(head) / 20):
        raise MetalmError(f"{name}: this does not look like text. If it is, set data.read.encoding or format.")


def text_format(file: TextFile, claimed: Format | None, options: ReadOptions, expected: Sequence[str]) -> Format:
    """The claimed format. For a .txt file or an unknown extension, the content may show JSON, a table or markup."""
    if claimed not in (None, "text"):
        return claimed or "text"
    _require_text(file.name, file.head)
    for start, what in _MARKUP:
        if start.match(file.head):
            raise MetalmError(f"{file.name}: this is {what}, or set data.read.format=text to train on its markup.")
    names_text_field = expected and f'"{expected[0]}"' in file.head
    if _JSON_START.match(file.head) and (claimed is None or names_text_field):
        return "json"
    if options.delimiter:
        return "tsv" if options.delimiter == "\t" else "csv"
    if options.columns:
        return "tsv" if "\t" in file.head else "csv"
    first_line = file.head.lstrip().partition("\n")[0]
    for delimiter in "\t,;":
        cells = [loose_name(cell.strip('"')) for cell in first_line.split(delimiter)]
        if expected and len(cells) > 1 and loose_name(expected[0]) in cells and max(map(len, cells)) < 32:
            return "tsv" if delimiter == "\t" else "csv"
    return "text"
