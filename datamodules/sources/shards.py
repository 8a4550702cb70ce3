"""A source as shards: pieces that are read apart, each known by a digest of its content and not by its place."""

import dataclasses
import hashlib
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from datamodules.errors import MetalmError
from datamodules.sources import splitting
from datamodules.sources.extensions import format_by_extension
from datamodules.sources.files import SourceFile, reading
from datamodules.sources.hub import hub_file_count, hub_name, hub_stamp, is_hub_name, pinned, read_hub
from datamodules.sources.in_memory import read_rows, rows_stamp
from datamodules.sources.options import HubDataset, ReadOptions, Source
from datamodules.sources.reader import Files, read_file, resolve
from datamodules.sources.records import BadRecord, Part, Record
from datamodules.sources.splitting import Division

_FILES_IN_A_GROUP = 256
_SMALL_FILE_BYTES = 256 << 10
_REQUESTS_AT_ONCE = 16
_LINE_NUMBER = re.compile(r"(?<=line )\d+")


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Files, a Hub data set or rows in memory; all of them, or one `part`.

    As it is listed, its digest covers only names, sizes and times. `divide` gives digests of the content.
    """

    role: str
    digest: str
    size: int = 0
    files: tuple[SourceFile, ...] = ()
    hub: HubDataset | None = None
    rows: Iterable[Any] | None = None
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
        return self.rows is None and self.download is None and not in_memory

    def records(self, options: ReadOptions, expected: Sequence[str]) -> Iterator[Record | BadRecord]:
        """Their places count lines from the start of the part. `locate` gives those of the file."""
        if self.hub is not None:
            yield from read_hub(self.hub, self.role, self.part)
        elif self.rows is not None:
            yield from read_rows(self.rows, self.names[0])
        for file in self.files:
            if self.download and os.path.exists(self.download):
                file = SourceFile(file.name, self.download)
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


def list_shards(source: Source, options: ReadOptions, role: str, downloads: Path) -> list[Shard]:
    """The source's files, before any is divided. A file whose server gives no version is fetched into `downloads`."""
    found = resolve(source, options, role)
    if isinstance(found, HubDataset):
        if os.path.isdir(found.name):
            found = dataclasses.replace(found, name=os.path.abspath(found.name))
        found = pinned(found)
        return [Shard(role=role, digest=digest_of(hub_stamp(found, role)), hub=found)]
    if not isinstance(found, Files):
        return [Shard(role=role, digest=digest_of(rows_stamp(found)), rows=found)]
    if all(file.fs is None for file in found):
        return _grouped([_listed(file, role, downloads) for file in found])
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return _grouped(list(pool.map(lambda file: _listed(file, role, downloads), found)))


def divide(shard: Shard, options: ReadOptions, expected: Sequence[str], split_large: bool) -> list[Division]:
    """Read a listed shard through, for the digest of its content and the parts that it falls into."""
    if shard.hub is not None and split_large:
        count = hub_file_count(shard.hub, shard.role)
        parts = [Division(f"{shard.digest} {n}", splitting.PART_BYTES, Part(n, n + 1)) for n in range(count)]
        return parts if count > 1 else [Division(shard.digest, 0)]
    is_large = shard.size > splitting.PART_BYTES and len(shard.files) == 1
    is_aligned_with_rows = shard.rows is not None and len(shard.files) < 2
    if not shard.files or is_aligned_with_rows or shard.download or (is_large and not split_large):
        return [Division(shard.digest, shard.size)]

    first = shard.files[0]
    is_local = all(file.fs is None for file in shard.files)
    is_parquet = (options.format or format_by_extension(first.name)) == "parquet"
    with reading(first.name):
        if is_large and is_local and not is_parquet:
            parts = splitting.line_parts(first, options, expected)
            if parts:
                return parts
        digest = digest_of([_content_digest(file) for file in shard.files]) if is_local else shard.digest
        if is_large and is_parquet:
            parts = splitting.parquet_parts(first, digest)
            if parts:
                return parts
    return [Division(digest, shard.size)]


def is_remote(source: Source) -> bool:
    """Whether listing the source asks a server."""
    if isinstance(source, HubDataset | Mapping):
        return True
    locations = source if isinstance(source, list | tuple) else [source]
    first = locations[0] if locations else None
    return isinstance(first, str) and ("://" in first or is_hub_name(first))


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _listed(file: SourceFile, role: str, downloads: Path) -> Shard:
    stamp = file.stamp()
    if file.fs is None:
        file = SourceFile(file.name, os.path.abspath(file.path))
    if stamp.marks:
        return Shard(
            role=role, digest=digest_of([stamp, format_by_extension(file.name)]), size=stamp.size, files=(file,)
        )
    with reading(file.name), file.open() as stream, tempfile.NamedTemporaryFile(dir=downloads, delete=False) as copy:
        shutil.copyfileobj(stream, copy)
    digest = digest_of([_content_digest(SourceFile(file.name, copy.name))])
    return Shard(role=role, digest=digest, size=os.path.getsize(copy.name), files=(file,), download=copy.name)


def _content_digest(file: SourceFile) -> list[str | None]:
    with reading(file.name), open(file.path, "rb") as stream:
        return [hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest(), format_by_extension(file.name)]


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
    )
