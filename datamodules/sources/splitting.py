"""Divide one large file into parts that can be read apart."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import xxhash

from datamodules.sources.compression import HEAD_BYTES, decompressed
from datamodules.sources.decoding import TextFile
from datamodules.sources.extensions import format_by_extension
from datamodules.sources.files import SourceFile
from datamodules.sources.formats.json_files import is_json_lines
from datamodules.sources.formats.table_layout import Dialect, find_layout
from datamodules.sources.options import ReadOptions
from datamodules.sources.reader import text_format
from datamodules.sources.records import MAX_RECORD_CHARACTERS, Part

PART_BYTES = 64 << 20  # On average. A part has from half to twice as many.
_PARTS_OF_A_ROW_GROUP = 16  # Each part decodes the rows of its group that come before it.


class Division(NamedTuple):
    """One of the shards that a listed shard is divided into. Without a `part`, it is the whole."""

    digest: str
    size: int
    part: Part | None = None


class _LineFormat(NamedTuple):
    """A format whose records end at the ends of lines."""

    description: str  # What was detected at the file's start. It goes into every part's digest.
    header_lines: int = 0
    quoted: Dialect | None = None  # Set for a table whose cells may be quoted, and so may hold line ends.
    paragraphs: bool = False


def parquet_parts(file: SourceFile, digest: str) -> list[Division]:
    import pyarrow.parquet

    with file.open() as raw:
        footer = pyarrow.parquet.read_metadata(raw)
    divisions = []
    start = stop = size = 0
    for group in map(footer.row_group, range(footer.num_row_groups)):
        pieces = min(max(group.total_byte_size // PART_BYTES, 1), _PARTS_OF_A_ROW_GROUP)
        group_start = stop
        for piece in range(1, pieces + 1):
            stop = group_start + group.num_rows * piece // pieces
            size += group.total_byte_size // pieces
            if stop > start and (size >= PART_BYTES or stop == footer.num_rows):
                divisions.append(Division(f"{digest} {start} {stop}", size, Part(start, stop)))
                start = stop
                size = 0
    return divisions


def line_parts(file: SourceFile, options: ReadOptions, expected: Sequence[str]) -> list[Division]:
    """The parts of an uncompressed local file with a record a line or a row. Any other file has none.

    Whether a part ends after a record depends on that record's bytes. So when a line is mended, added or removed,
    the parts after it keep their content, and their digests.
    """
    with file.open() as raw:
        form = _line_format(file, raw, options, expected)
        if form is None:
            return []
        raw.seek(0)
        lines = iter(lambda: raw.readline(4 * MAX_RECORD_CHARACTERS), b"")
        header = b"".join(itertools.islice(lines, form.header_lines))
        opening = xxhash.xxh3_128(form.description.encode() + header)

        divisions = []
        digest = opening.copy()
        start = len(header)
        size = lines_before = line_count = 0
        for record in _records(lines, form):
            digest.update(record)
            size += len(record)
            line_count += record.count(b"\n") if form.quoted else 1
            if size >= PART_BYTES // 2 and _ends_part(record, size, form):
                part = Part(start, start + size, len(header), lines_before)
                divisions.append(Division(digest.hexdigest(), size, part))
                digest = opening.copy()
                start += size
                size = 0
                lines_before = line_count
    if size:
        part = Part(start, start + size, len(header), lines_before)
        divisions.append(Division(digest.hexdigest(), size, part))
    return divisions


def _ends_part(record: bytes, size: int, form: _LineFormat) -> bool:
    # Among paragraphs, a part ends only at a blank line. In other formats it never does: a blank line stays with
    # the line that follows it.
    if record.isspace() != form.paragraphs or not record.endswith(b"\n"):
        return False
    chance = len(record) / (PART_BYTES / 2)
    return size >= 2 * PART_BYTES or xxhash.xxh3_64_intdigest(record) < chance * 2**64


def _records(lines: Iterator[bytes], form: _LineFormat) -> Iterator[bytes]:
    if form.quoted is None:
        yield from lines
        return
    held: list[bytes] = []

    def texts() -> Iterator[str]:
        for line in lines:
            held.append(line)
            yield line.decode("latin-1").replace("\r", "")

    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_RECORD_CHARACTERS))
    for _ in csv.reader(texts(), delimiter=form.quoted.delimiter, skipinitialspace=form.quoted.padded):
        yield b"".join(held)
        held.clear()


def _line_format(file: SourceFile, raw: IO[bytes], options: ReadOptions, expected: Sequence[str]) -> _LineFormat | None:
    stored = raw.read(HEAD_BYTES)
    raw.seek(0)
    head, stream = decompressed(raw)
    # Wide encodings have NULs, and where lines end with CR alone there is no LF to cut at.
    if head != stored or b"\0" in head or head.count(b"\r") > 2 * head.count(b"\n"):
        return None
    if head.startswith(b"WARC/") or format_by_extension(file.name) == "xlsx":
        return None
    text = TextFile(file.name, head, stream, options.encoding)
    format = options.format or text_format(text, format_by_extension(file.name), options, expected)
    if format in ("json", "jsonl"):
        return _LineFormat("jsonl") if is_json_lines(text.head) else None
    if format in ("csv", "tsv"):
        layout = find_layout(file.name, text.head, format == "tsv", options, expected)
        quoted = None if layout.dialect.quoting is False else layout.dialect
        return _LineFormat(repr(layout), layout.skip, quoted)
    if format == "text" and options.documents in ("line", "paragraph"):
        return _LineFormat("text", paragraphs=options.documents == "paragraph")
    return None
