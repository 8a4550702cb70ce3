"""From paths, globs, folders and URLs to an ordered list of files."""

import difflib
import functools
import glob
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from datamodules.errors import MetalmError
from datamodules.redaction import without_secrets
from datamodules.sources.extensions import EXTENSIONS
from datamodules.sources.folders import corpus_files
from datamodules.sources.options import ReadOptions
from datamodules.sources.walking import local_identity, matches_of, paths_under
from datamodules.sources.web import WebFiles

# What the fsspec file systems call the marks that change with a file's content.
_VERSION_KEYS = {
    *("etag", "md5hash", "content-md5", "digest", "crc", "crc32c", "generation", "blob_id", "sha"),
    *("mtime", "lastmodified", "last_modified", "last-modified", "updated", "created"),
}
# The files that a location names, and its folders by name, each with its files by their relative paths.
_Matches = tuple[list["SourceFile"], dict[str, dict[str, "SourceFile"]]]


@dataclass(frozen=True)
class SourceFile:
    """One file. `name` is for messages; `fs` is its fsspec file system, or None for a local file."""

    name: str
    path: str
    fs: Any = None
    info: Mapping[str, Any] | None = field(default=None, compare=False)  # What its server said when it was found.
    host: str = ""  # The server or the archive that `path` is within.

    def open(self) -> IO[bytes]:
        return open(self.path, "rb") if self.fs is None else self.fs.open(self.path, "rb")

    @functools.cached_property
    def identity(self) -> str:
        """The same for every path that leads to the file. It may hold a signed query, so it is never written down."""
        if self.fs is None:
            return local_identity(self.path)
        is_web = isinstance(self.fs, WebFiles)
        return f"{self.name}?{self.path.partition('?')[2]}" if is_web else f"{self.fs.protocol} {self.host} {self.path}"

    def stamp(self) -> "Stamp":
        with reading(self.name):
            if self.fs is None:
                stat = os.stat(self.path)
                # A program can set the modification time, but not the change time.
                return Stamp(stat.st_size, [stat.st_mtime_ns, stat.st_ctime_ns])
            return _remote_stamp(self.info or self.fs.info(self.path))

    def has_changed(self, stamp: "Stamp") -> bool:
        """Whether the file now has another stamp. A server is asked again."""
        if self.fs is None:
            return self.stamp() != stamp
        with reading(self.name):
            self.fs.invalidate_cache()
            if _remote_stamp(self.fs.info(self.path)) == stamp:
                return False
            # Some file systems spell a version in one way for a file, and in another in the listing of its folder.
            listing = self.fs.ls(posixpath.dirname(self.path), detail=True) if self.info else []
            return not any(info["name"] == self.path and _remote_stamp(info) == stamp for info in listing)


class Stamp(NamedTuple):
    """Values that change when a file does. A server may give no `marks`, and then only the content will tell."""

    size: int
    marks: list[Any]


def _remote_stamp(info: Mapping[str, Any]) -> Stamp:
    marks = sorted((key, str(value)) for key, value in info.items() if value and key.lower() in _VERSION_KEYS)
    return Stamp(info.get("size") or 0, marks)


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
        access = "the network, your access to it," if "://" in name else "that you may read it,"
        raise MetalmError(f"{name}: cannot be read: {cause}. Check {access} and that it is whole.") from error


def find_files(
    locations: Iterable[str], options: ReadOptions, split: str, settled: Collection[str] = ()
) -> list[SourceFile]:
    """The files in the order given; those of one glob or folder in the order of their names, and each once.

    `settled` has the identities of files whose split the caller knows, so that their names need not show it.
    """
    found = []
    for location in locations:
        name = without_secrets(location)
        with reading(name):
            files, folders = _remote(location) if "://" in location else _local(location)
            for folder, inside in folders.items():
                identities = {path: file.identity for path, file in inside.items()}
                files += [inside[path] for path in corpus_files(folder, identities, options, split, settled)]
        if not files:
            raise MetalmError(
                f"{name}: the folder has no file ending in {', '.join(EXTENSIONS)}. "
                "Name the files, or set data.read.format."
            )
        found += _each_once(files)
    return found


def files_under(folder: str) -> list[SourceFile]:
    """Every file in a local folder and below it, hidden ones aside."""
    return _each_once(SourceFile(path, path) for path in paths_under(folder))


def _each_once(files: Iterable[SourceFile]) -> list[SourceFile]:
    """In the order of their names. Of the paths that lead to one file, the first that is given stays."""
    by_identity: dict[str, SourceFile] = {}
    for file in files:
        by_identity.setdefault(file.identity, file)
    return sorted(by_identity.values(), key=lambda file: file.path)


def _local(location: str) -> _Matches:
    path = os.path.expanduser(location)

    def in_folder(folder: str) -> dict[str, SourceFile]:
        return {each[len(folder) :].lstrip("/"): SourceFile(each, each) for each in paths_under(folder)}

    # A name that exists is never a pattern: "news [2021].csv" is one file.
    if os.path.isdir(path):
        return [], {location: in_folder(path)}
    if os.path.exists(path):
        return [SourceFile(location, path)], {}
    matches = matches_of(path) or matches_of(path.replace("[", "[[]"))
    if matches:
        files = [SourceFile(match, match) for match in matches if not os.path.isdir(match)]
        return files, {folder: in_folder(folder) for folder in _innermost(filter(os.path.isdir, matches), matches)}
    folder, name = os.path.split(path)
    close = difflib.get_close_matches(name, os.listdir(folder or "."), 1) if os.path.isdir(folder or ".") else []
    remedy = f"Did you mean {os.path.join(folder, close[0])}?" if close else f"The working folder is {os.getcwd()}."
    raise MetalmError(f"{location or repr(location)}: no such file or folder. {remedy}")


def _innermost(folders: Iterable[str], matches: Iterable[str]) -> list[str]:
    """The folders that a pattern matched and did not look into, as `*` does not and `**` does."""
    entered = {os.path.dirname(match.rstrip("/")) for match in matches}
    return [folder for folder in folders if folder.rstrip("/") not in entered]


def filesystem_of(url: str) -> tuple[Any, str]:
    """The file system to read a URL through, and the path within it."""
    from fsspec.core import url_to_fs

    if url.startswith(("http://", "https://")):
        return WebFiles(), url
    try:
        return url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise MetalmError(f"{without_secrets(url)}: fsspec cannot open this kind of URL: {error}") from error


def host_of(location: str) -> str:
    """A URL's server or bucket, or the archive that it names after `::`. A local path has none."""
    inner, _, archive = without_secrets(location).partition("::")
    return archive or inner.partition("://")[2].partition("/")[0]


def _remote(url: str) -> _Matches:
    name = without_secrets(url)
    fs, path = filesystem_of(url)
    if url.startswith("file://"):
        return _local(path)
    if isinstance(fs, WebFiles):
        return [SourceFile(name, path, fs)], {}

    def in_folder(folder: str) -> dict[str, SourceFile]:
        found = {
            file.path[len(folder) :].lstrip("/"): file for file in listed_files(url, fs, fs.find(folder, detail=True))
        }
        return {below: file for below, file in found.items() if "/." not in f"/{below}"}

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
        return [SourceFile(name, path, fs, info, host_of(url))], {}
    if info["type"] == "directory":
        return [], {name: in_folder(path)}
    matches = fs.glob(path, detail=True)
    if not matches:
        raise MetalmError(f"{name}: no such file or folder. Check the URL, and your access to it.")
    folders = _innermost((each for each, info in matches.items() if info["type"] == "directory"), matches)
    by_name = {without_secrets(fs.unstrip_protocol(folder)): in_folder(folder) for folder in folders}
    return listed_files(url, fs, matches), by_name


def listed_files(url: str, fs: Any, listing: Mapping[str, Any]) -> list[SourceFile]:
    """The files among the entries, by path, that the file system of a URL listed."""
    host = host_of(url)
    return [
        SourceFile(without_secrets(fs.unstrip_protocol(path)), path, fs, info, host)
        for path, info in sorted(listing.items())
        if info["type"] != "directory"
    ]
