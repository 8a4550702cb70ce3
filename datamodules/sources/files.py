"""From paths, globs, folders and URLs to an ordered list of files."""

import difflib
import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from datamodules.errors import MetalmError
from datamodules.redaction import without_secrets
from datamodules.sources.folders import corpus_files
from datamodules.sources.options import ReadOptions
from datamodules.sources.web import WebFiles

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

    def open(self) -> IO[bytes]:
        return open(self.path, "rb") if self.fs is None else self.fs.open(self.path, "rb")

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


class Unreachable(MetalmError):
    """A server failed to give a source, for a reason other than "not found". A cached listing may stand in."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Name the file in any failure to get at it. Each file system and decompressor has exceptions of its own."""
    try:
        yield
    except (MetalmError, MemoryError):
        raise
    except FileNotFoundError as error:
        answer = f" ({error})" if name.startswith(("http://", "https://")) else ""
        raise MetalmError(f"{name}: the file is missing{answer}. Check the path.") from error
    except Exception as error:
        cause = without_secrets(str(error)).rstrip(".") or type(error).__name__
        # s3fs raises its own error from botocore's, which has the status.
        response = getattr(error.__cause__, "response", None)
        if isinstance(response, dict) and "ResponseMetadata" in response:
            cause += f" (status {response['ResponseMetadata'].get('HTTPStatusCode')})"
        if "://" in name:
            remedy = "Check the network, your access to it, and that it is whole."
            raise Unreachable(f"{name}: cannot be read: {cause}. {remedy}") from error
        raise MetalmError(
            f"{name}: cannot be read: {cause}. Check that it is whole and that you may read it."
        ) from error


def find_files(locations: Iterable[str | os.PathLike[str]], options: ReadOptions, split: str) -> list[SourceFile]:
    """The files in the order given; those of one glob or folder in the order of their names."""
    files = []
    for given in locations:
        location = os.fspath(given)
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
    files = [match for match in sorted(matches) if not os.path.isdir(match)]
    if files:
        return [SourceFile(match, match) for match in files]
    if matches:
        return [file for match in sorted(matches) for file in _local(match, options, split)]
    folder, name = os.path.split(path)
    close = difflib.get_close_matches(name, os.listdir(folder or "."), 1) if os.path.isdir(folder or ".") else []
    remedy = f"Did you mean {os.path.join(folder, close[0])}?" if close else f"The working folder is {os.getcwd()}."
    raise MetalmError(f"{location or repr(location)}: no such file or folder. {remedy}")


def filesystem_of(url: str) -> tuple[Any, str]:
    """The file system to read a URL through, and the path within it."""
    from fsspec.core import url_to_fs

    if url.startswith(("http://", "https://")):
        return WebFiles(), url
    try:
        return url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise MetalmError(f"{without_secrets(url)}: fsspec cannot open this kind of URL: {error}") from error


def _remote(url: str, options: ReadOptions, split: str) -> list[SourceFile]:
    name = without_secrets(url)
    fs, path = filesystem_of(url)
    if url.startswith("file://"):
        return _local(path, options, split)
    if isinstance(fs, WebFiles):
        return [SourceFile(name, path, fs)]

    def named(listing: Mapping[str, Any]) -> list[SourceFile]:
        paths = sorted(each for each, info in listing.items() if info["type"] != "directory")
        return [SourceFile(without_secrets(fs.unstrip_protocol(each)), each, fs, listing[each]) for each in paths]

    fs.invalidate_cache()
    try:
        info = fs.info(path)  # `isfile` and `isdir` would take a refusal or a dead network for a wrong path.
    except FileNotFoundError:
        info = {"type": None}
    except OSError:
        if not glob.has_magic(path):
            raise
        info = {"type": None}
    if info["type"] == "file":
        return [SourceFile(name, path, fs, info)]
    if info["type"] == "directory":
        below = len(path.rstrip("/"))
        visible = {each: info for each, info in fs.find(path, detail=True).items() if "/." not in each[below:]}
        return _data_files(name, fs.unstrip_protocol(path), named(visible), options, split)
    files = named(fs.glob(path, detail=True))
    if files:
        return files
    raise MetalmError(f"{name}: no such file or folder. Check the URL, and your access to it.")


def _data_files(name: str, root: str, found: list[SourceFile], options: ReadOptions, split: str) -> list[SourceFile]:
    by_path = {file.name[len(root) :].lstrip("/"): file for file in found}
    return [by_path[path] for path in corpus_files(name, list(by_path), options, split)]
