"""From paths, globs, folders and URLs to an ordered list of files."""

import difflib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from datamodules.errors import MetalmError
from datamodules.sources.folders import corpus_files
from datamodules.sources.options import ReadOptions

# What the fsspec file systems call the marks that change with a file's content.
_VERSION_KEYS = {
    *("etag", "md5hash", "content-md5", "digest", "crc", "crc32c", "generation", "blob_id", "sha"),
    *("mtime", "lastmodified", "last_modified", "last-modified", "updated", "created"),
}


@dataclass(frozen=True)
class SourceFile:
    """One file. `name` is for messages; `fs` is its fsspec file system, or None for a local file."""

    name: str
    path: str
    fs: Any = None
    info: Mapping[str, Any] | None = field(default=None, compare=False)  # What the listing of its folder said.

    def open(self, *, seekable: bool = False) -> IO[bytes]:
        if self.fs is None:
            return open(self.path, "rb")
        if _is_http(self.fs) and not seekable:
            # One request for the whole body also works on servers that cannot serve ranges.
            return self.fs.open(self.path, "rb", block_size=0)
        return self.fs.open(self.path, "rb")

    def stamp(self) -> "Stamp":
        with reading(self.name):
            if self.fs is None:
                stat = os.stat(self.path)
                return Stamp(os.path.realpath(self.path), stat.st_size, [stat.st_mtime_ns])
            info = self.info or self.fs.info(self.path)
        marks = sorted((key, str(value)) for key, value in info.items() if value and key.lower() in _VERSION_KEYS)
        query = self.path.partition("?")[2]
        return Stamp(f"{self.name}?{query}", info.get("size") or 0, marks)


class Stamp(NamedTuple):
    """Values that change when a file does. A server may give no `marks`, and then only the content will tell."""

    location: str
    size: int
    marks: list[Any]


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Name the file in any failure to get at it. Each file system and decompressor has exceptions of its own."""
    try:
        yield
    except (MetalmError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise MetalmError(f"{name}: the file is missing or cannot be reached. Check the path.") from error
    except Exception as error:
        cause = without_secrets(str(error)).rstrip(".") or type(error).__name__
        raise MetalmError(
            f"{name}: cannot be read: {cause}. Check that it is whole and that you may read it."
        ) from error


def find_files(locations: Iterable[str | os.PathLike[str]], options: ReadOptions, split: str) -> list[SourceFile]:
    """The files in the order given; those of one glob or folder in the order of their names."""
    files = []
    for location in (os.fspath(each) for each in locations):
        with reading(without_secrets(location)):
            files += _remote(location, options, split) if "://" in location else _local(location, options, split)
    return files


def files_under(folder: str) -> list[SourceFile]:
    """Every file in a local folder and below it, hidden ones aside."""
    paths = glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)
    return [SourceFile(path, path) for path in sorted(paths) if not os.path.isdir(path)]


def _local(location: str, options: ReadOptions, split: str) -> list[SourceFile]:
    path = os.path.expanduser(location)
    # A name that exists is never a pattern: "news [2021].csv" is one file.
    if os.path.isdir(path):
        return _data_files(location, path, files_under(path), options, split)
    if os.path.exists(path):
        return [SourceFile(location, path)]
    matches = glob.glob(path, recursive=True) or glob.glob(path.replace("[", "[[]"), recursive=True)
    if files := [match for match in sorted(matches) if not os.path.isdir(match)]:
        return [SourceFile(match, match) for match in files]
    if matches:
        return [file for match in sorted(matches) for file in _local(match, options, split)]
    folder, name = os.path.split(path)
    close = difflib.get_close_matches(name, os.listdir(folder or "."), 1) if os.path.isdir(folder or ".") else []
    remedy = f"Did you mean {os.path.join(folder, close[0])}?" if close else f"The working folder is {os.getcwd()}."
    raise MetalmError(f"{location or repr(location)}: no such file or folder. {remedy}")


def _remote(url: str, options: ReadOptions, split: str) -> list[SourceFile]:
    from fsspec.core import url_to_fs

    name = without_secrets(url)
    try:
        fs, path = url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise MetalmError(f"{name}: fsspec cannot open this kind of URL: {error}") from error
    if url.startswith("file://"):
        return _local(path, options, split)
    if _is_http(fs):
        return [SourceFile(name, path, fs)]

    def named(listing: Mapping[str, Any]) -> list[SourceFile]:
        paths = sorted(each for each, info in listing.items() if info["type"] != "directory")
        return [SourceFile(without_secrets(fs.unstrip_protocol(each)), each, fs, listing[each]) for each in paths]

    fs.invalidate_cache()
    if fs.isfile(path):
        return [SourceFile(name, path, fs)]
    if fs.isdir(path):
        below = len(path.rstrip("/"))
        visible = {each: info for each, info in fs.find(path, detail=True).items() if "/." not in each[below:]}
        return _data_files(name, fs.unstrip_protocol(path), named(visible), options, split)
    if files := named(fs.glob(path, detail=True)):
        return files
    raise MetalmError(f"{name}: no such file or folder. Check the URL, and your access to it.")


def _data_files(name: str, root: str, found: list[SourceFile], options: ReadOptions, split: str) -> list[SourceFile]:
    by_path = {file.name[len(root) :].lstrip("/"): file for file in found}
    return [by_path[path] for path in corpus_files(name, list(by_path), options, split)]


def _is_http(fs: Any) -> bool:
    return bool({"http", "https"} & set([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol))


def without_secrets(text: str) -> str:
    """Passwords and signed queries stay out of messages and logs."""
    return re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^/@\s]*:[^/@\s]*@", "", text))
