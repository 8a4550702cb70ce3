"""A source as shards: pieces that are read apart, each known by a digest of its content and not by its place."""

import contextlib
import csv
import hashlib
import itertools
import json
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import xxhash

from datamodules.errors import MetalmError
from datamodules.read.decoding import HEAD_BYTES, TextFile, decompressed
from datamodules.read.files import SourceFile, Stamp, reading
from datamodules.read.hub import (
    checked_rows,
    hub_file_count,
    hub_name,
    hub_stamp,
    pinned,
    read_hub,
    read_stamped,
    rows_stamp,
)
from datamodules.read.json_files import is_json_lines
from datamodules.read.options import HubDataset, ReadOptions, Source, format_by_extension
from datamodules.read.reader import Excluded, as_hub_dataset, file_locations, read_file, source_files, text_format
from datamodules.read.records import MAX_RECORD_CHARACTERS, BadRecord, Part, Record
from datamodules.read.tables import Dialect, find_layout

_FILES_IN_A_GROUP = 256
_SMALL_FILE_BYTES = 256 << 10
_REQUESTS_AT_ONCE = 16
_LINE_NUMBER = re.compile(r"(?<=line )\d+")
_Result = TypeVar("_Result")

PART_BYTES = 64 << 20  # On average. A part has from half to twice as many.
_PARTS_OF_A_ROW_GROUP = 16  # Each part decodes the rows of its group that come before it.


@dataclass(frozen=True, kw_only=True)
class Shard:
    """A file, a Hub data set or rows in memory; all of it, or one `part`. Or several such shards, as its `members`.

    As it is listed, a local file's digest covers only its place, size and times. `divide` gives digests of the content.
    """

    role: str
    digest: str
    size: int = 0
    files: tuple[SourceFile, ...] = ()
    hub: HubDataset | None = None
    rows: Iterable[Any] | None = None
    members: tuple["Shard", ...] = ()
    stamp: Any = None  # Of the file, the data set or the rows, when they were listed.
    part: Part | None = None
    download: str | None = None  # A local copy of the one file, which lasts while the source is prepared.

    @property
    def names(self) -> list[str]:
        """How the places of its records begin."""
        if self.hub is not None:
            return [hub_name(self.hub, self.role, self.part)]
        return [file.name for file in self.files] or [f"the {self.role} data"]

    @property
    def is_portable(self) -> bool:
        """Whether another process can read it."""
        in_memory = any("memory" in file.fs.protocol for file in self.files if file.fs is not None)
        return not in_memory and all(each.rows is None and each.download is None for each in self._leaves())

    def records(self, options: ReadOptions, expected: Sequence[str]) -> Iterator[Record | BadRecord]:
        """Their places count lines from the start of the part. `locate` gives those of the file."""
        self._require_unchanged()
        for shard in self._leaves():
            if shard.hub is not None:
                yield from read_hub(shard.hub, shard.role, shard.part)
            elif shard.rows is not None:
                yield from read_stamped(shard.rows, shard.names[0], shard.stamp)
            else:
                yield from shard._file_records(options, expected)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Read the shard within this, and commit what was made of it afterwards. It fails if the shard has changed."""
        _wait_for_the_clock([shard.stamp for shard in self._leaves() if shard._is_local_file])
        try:
            yield
        except MetalmError:
            self._require_unchanged()  # A file that is half written looks damaged.
            raise
        self._require_unchanged()

    def _leaves(self) -> list["Shard"]:
        return [leaf for member in self.members for leaf in member._leaves()] or [self]

    @property
    def _is_local_file(self) -> bool:
        return not self.members and bool(self.files) and self.files[0].fs is None

    def _require_unchanged(self) -> None:
        def check(shard: Shard) -> None:
            if shard.hub is not None and hub_stamp(shard.hub, shard.role) != shard.stamp:
                raise changed_error(shard.names[0])
            # Rows and downloads are compared by their content, as they are read.
            if shard.files and not shard.download and shard.files[0].has_changed(shard.stamp):
                raise changed_error(shard.names[0])

        _for_each(check, self._leaves(), self.files)

    def _file_records(self, options: ReadOptions, expected: Sequence[str]) -> Iterator[Record | BadRecord]:
        (file,) = self.files
        with contextlib.ExitStack() as stack:
            if self.download:
                copy = self
                if not os.path.exists(self.download):  # It was another machine's, or the preparation is over.
                    copy = _downloaded(file, self.role, Path(stack.enter_context(tempfile.TemporaryDirectory())))
                if copy.digest != self.digest:
                    raise changed_error(file.name)
                file = SourceFile(file.name, str(copy.download))
            try:
                with reading(file.name):
                    yield from read_file(file, options, expected, self.part)
            except MetalmError as error:
                if self.part is None:
                    raise
                cause = str(error).removeprefix(file.name)
                raise MetalmError(file.name + self._renumbered(cause)) from error

    def stored_place(self, place: str) -> str:
        """A record's place without the file's name, so that it still holds when the folder has moved."""
        for index, name in enumerate(self.names):
            if place == name or place.startswith(f"{name}, "):
                return f"{index}|{place.removeprefix(name)}"
        return f"|{place}"

    def locate(self, stored_place: str) -> str:
        """A stored place as messages give it: with the file's name, and with lines counted from the file's start."""
        index, _, rest = stored_place.partition("|")
        if not index:
            return rest
        return self.names[int(index)] + self._renumbered(rest)

    def _renumbered(self, text: str) -> str:
        lines_before = self.part.lines_before if self.part else 0
        return _LINE_NUMBER.sub(lambda number: str(int(number[0]) + lines_before), text)


def list_shards(
    source: Source, options: ReadOptions, role: str, downloads: Path, limit: int | None = None, excluded: Excluded = ()
) -> list[Shard]:
    """The source's files, before any is divided. A file whose server gives no version is fetched into `downloads`.

    Rows in memory are read here for their digest, up to `limit`, since a generator may have no end.
    """
    if hub := as_hub_dataset(source):
        hub = pinned(hub)
        version = hub_stamp(hub, role)
        return [Shard(role=role, digest=digest_of(version), hub=hub, stamp=version)]
    if not file_locations(source):
        rows = checked_rows(source)
        stamp = rows_stamp(rows, limit)
        return [Shard(role=role, digest=digest_of(stamp.digest), rows=rows, stamp=stamp)]
    files = source_files(source, options, role, excluded)
    return _grouped(_for_each(lambda file: _listed(file, role, downloads), files, files))


class Division(NamedTuple):
    """One of the shards that a listed shard is divided into. Without a `part`, it is the whole."""

    digest: str
    size: int
    part: Part | None = None


def divide(shard: Shard, options: ReadOptions, expected: Sequence[str], split_large: bool) -> list[Division]:
    """Read a listed shard through, for the digest of its content and the parts that it falls into."""
    if shard.hub is not None and split_large:
        count = hub_file_count(shard.hub, shard.role)
        parts = [Division(f"{shard.digest} {n}", PART_BYTES, Part(n, n + 1)) for n in range(count)]
        return parts if count > 1 else [Division(shard.digest, 0)]
    if shard.size <= PART_BYTES or shard.members or shard.download:
        return [Division(_content_digest(shard), shard.size)]
    if not split_large:
        return [Division(shard.digest, shard.size)]

    (file,) = shard.files
    with reading(file.name):
        if (options.format or format_by_extension(file.name)) == "parquet":
            digest = _content_digest(shard)
            return parquet_parts(file, digest) or [Division(digest, shard.size)]
        parts = line_parts(file, options, expected) if file.fs is None else []
    return parts or [Division(_content_digest(shard), shard.size)]


def is_remote(source: Source) -> bool:
    """Whether listing the source asks a server."""
    return as_hub_dataset(source) is not None or any("://" in location for location in file_locations(source))


def changed_error(name: str) -> MetalmError:
    return MetalmError(f"{name} changed while it was in use. Start again when nothing is writing to it.")


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _listed(file: SourceFile, role: str, downloads: Path) -> Shard:
    stamp = file.stamp()
    if not stamp.marks:
        return _downloaded(file, role, downloads)
    digest = digest_of([file.identity, stamp, format_by_extension(file.name)])
    if file.fs is None:
        file = SourceFile(file.name, os.path.abspath(file.path))
    return Shard(role=role, digest=digest, size=stamp.size, files=(file,), stamp=stamp)


def _downloaded(file: SourceFile, role: str, downloads: Path) -> Shard:
    with reading(file.name), file.open() as stream, tempfile.NamedTemporaryFile(dir=downloads, delete=False) as copy:
        shutil.copyfileobj(stream, copy)
    digest = _file_digest(file.name, copy.name)
    return Shard(role=role, digest=digest, size=os.path.getsize(copy.name), files=(file,), download=copy.name)


def _content_digest(shard: Shard) -> str:
    """Anything but a local file is listed with such a digest, or with its server's version."""
    if shard.members:
        return digest_of([_content_digest(member) for member in shard.members])
    return _file_digest(shard.names[0], shard.files[0].path) if shard._is_local_file else shard.digest


def _file_digest(name: str, path: str) -> str:
    with reading(name), open(path, "rb") as stream:
        return digest_of([hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest(), format_by_extension(name)])


def _for_each(function: Callable[[Any], _Result], items: Sequence[Any], files: Sequence[SourceFile]) -> list[_Result]:
    """In threads, if several of the files that it concerns are on a server."""
    if sum(file.fs is not None for file in files) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))


def _wait_for_the_clock(stamps: Sequence[Stamp]) -> None:
    """A file's times move in ticks. Only after the tick of its last change does another change give it a new stamp."""
    changed_at = max((stamp.marks[-1] for stamp in stamps), default=0)
    tick = 0.01 if changed_at % 10**9 else 2  # Some file systems keep whole seconds, and FAT only even ones.
    time.sleep(min(max(changed_at / 1e9 + tick - time.time(), 0), tick))


def _grouped(shards: list[Shard]) -> list[Shard]:
    """Join small files into groups, since thousands of them would make thousands of stores.

    A hash of a file's name decides whether it ends a group, so adding or removing a file leaves distant groups alone.
    """
    if len(shards) <= _FILES_IN_A_GROUP:
        return shards
    groups: list[list[Shard]] = [[]]
    for shard in shards:
        if shard.size > _SMALL_FILE_BYTES:
            groups += [[shard], []]
            continue
        groups[-1].append(shard)
        name = os.path.basename(shard.files[0].name)
        if zlib.crc32(os.fsencode(name)) % _FILES_IN_A_GROUP == 0:
            groups.append([])
    return [group[0] if len(group) == 1 else join_shards(group) for group in groups if group]


def join_shards(shards: Sequence[Shard]) -> Shard:
    return Shard(
        role=shards[0].role,
        digest=digest_of([shard.digest for shard in shards]),
        size=sum(shard.size for shard in shards),
        files=tuple(file for shard in shards for file in shard.files),
        members=tuple(shards),
    )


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
