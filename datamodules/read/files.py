"""From paths, globs, folders and URLs to an ordered list of files."""

import collections
import contextlib
import difflib
import functools
import glob
import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from datamodules.errors import MetalmError, log
from datamodules.read.options import EXTENSIONS, ReadOptions, format_by_extension, without_compression
from datamodules.read.web import WebFiles
from datamodules.redaction import without_secrets

# A store's name begins with the key of its shard, or of its tokenizer. Those of format 1 had no key in common.
STORE_NAME = re.compile(
    r"(?:(?P<key>(?:v\d+-)?[0-9a-f]{24})-(?:text|metadata|examples|index|tokenizer|model)(?:-[0-9a-f]{24})?"
    r"|(?:tokens|chunks|examples)-[0-9a-f]{24})(?:\.partial|\.lock)?"
)
_HIDDEN = re.compile(r"\.|lost\+found$")
_OF_A_CACHE = re.compile(
    rf"(?:^|/)(?:{STORE_NAME.pattern}|(?:locks|in-use|listings|revisions)/(?:v\d+-)?[0-9a-f]{{24,32}}(?:\.\w+)*)$"
)

_PAPERWORK = re.compile(
    r"((?i:readme|licen[sc]e)|COPYING|NOTICE)(\.(txt|text|md|rst))?|_SUCCESS|~\$.*|sample_submission\.csv"
    r"|dataset_infos?\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow"  # datasets keeps what `map` gave beside the data.
)
_CHECKSUMS = re.compile(r"(md5|sha\d*|check)[-_ ]?sums?(\.\w+)?|(.*\.)?(md5|sha\d+|crc)(\.txt)?", re.I)
# Among documents in plain text, these may be documents too.
_NOTES = re.compile(
    r"(notes?|notice|copying|changelog|changes|todo|citation|manifest|data_?(card|sheet))\.(txt|text|md|rst)", re.I
)
_DATASET_STATE = ("state.json", "dataset_dict.json")  # `save_to_disk` writes them beside its Arrow files.
_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What numbers the pieces of a split, or says only that it is one: `00001-of-00004-5f3a09c2`, `v1.1`, `set`.
_FILLER = re.compile(r"[0-9a-f]{8,}|(?<![a-z])(of|v|part|shard|set|split|data)(?![a-z])")
# How datasets names the files of any split: `SPLIT-00000-of-00004.parquet`, or `SPLIT/data-00000-of-00004.arrow`.
_SAVED_SPLIT = re.compile(r"(|.*?/)[\w.]+(-|/data-)\d{5}-of-\d{5}[^/]*")
_LISTED = 3

# What the fsspec file systems call the marks that change with a file's content.
_VERSION_KEYS = {
    *("etag", "md5hash", "content-md5", "digest", "crc", "crc32c", "generation", "blob_id", "sha"),
    *("mtime", "lastmodified", "last_modified", "last-modified", "updated", "created"),
}
# The files that a location names, and its folders by name, each with its files by their relative paths.
_Matches = tuple[list["SourceFile"], dict[str, dict[str, "SourceFile"]]]


def paths_under(folder: str) -> list[str]:
    """The files in a folder and below it, hidden ones aside. Those that are reached without a link come first."""
    files = [entry for _, entries in _walk(folder) for entry in entries if not entry.is_dir()]
    return [entry.path for entry in sorted(files, key=lambda entry: entry.is_symlink())]


def matches_of(pattern: str) -> list[str]:
    """What `glob.glob` gives with `recursive`."""
    parts = pattern.split("/")
    if "**" not in parts:
        matches = [path for path in glob.glob(pattern) if not _is_of_a_cache(path) and not _leads_back(path)]
        return sorted(matches, key=lambda path: (os.path.islink(path), path))
    index = parts.index("**")
    above, below = "/".join([*parts[:index], ""]), "/".join(parts[index + 1 :])
    folders = [folder for top in (matches_of(above) if above else [""]) for folder, _ in _walk(top)]
    return [match for folder in folders for match in matches_of(os.path.join(glob.escape(folder), below or "*"))]


def local_identity(path: str) -> str:
    """The same for all links to a file. Only a disk's inode numbers last: a mounted bucket makes up new ones."""
    with contextlib.suppress(OSError):  # A link that leads nowhere is an error only if it is read.
        stat = os.stat(path)
        if os.major(stat.st_dev) or stat.st_nlink > 1:
            return f"{stat.st_dev} {stat.st_ino}"
    return os.path.realpath(path)


def _walk(top: str) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Each folder with its entries. A link to a folder is followed once, and last, unless it leads back up."""
    waiting = collections.deque([top])
    followed = set()
    while waiting:
        folder = waiting.popleft()
        with os.scandir(folder or ".") as scan:
            entries = [entry for entry in scan if not _HIDDEN.match(entry.name) and not _is_of_a_cache(entry.path)]
        entries.sort(key=lambda entry: entry.name)
        yield folder, entries
        for entry in entries:
            if not entry.is_dir():
                continue
            path = os.path.join(folder, entry.name)
            if not entry.is_symlink():
                waiting.appendleft(path)
                continue
            link = os.path.join(os.path.realpath(folder), entry.name)
            if link not in followed and not _leads_back(path) and not _holds(path, top):
                followed.add(link)
                waiting.append(path)


def _leads_back(path: str) -> bool:
    """Whether it is a link to a folder that it is in."""
    return os.path.islink(path) and _holds(path, os.path.dirname(path))


def _holds(folder: str, other: str) -> bool:
    return Path(os.path.realpath(other)).is_relative_to(os.path.realpath(folder))


def _is_of_a_cache(path: str) -> bool:
    return bool(_OF_A_CACHE.search(path.rstrip("/")))


def corpus_files(
    folder: str, identities: Mapping[str, str], options: ReadOptions, split: str, settled: Collection[str]
) -> list[str]:
    """The paths that hold data for `split`. `identities` tells the files apart, by their paths within the folder."""
    paths = [path for path in identities if not _PAPERWORK.fullmatch(os.path.basename(path))]
    paths = _leave_out(folder, paths, _without_notes(paths), "checksums or notes")
    known = [path for path in paths if format_by_extension(path)]
    if not known and options.format:
        known = paths
    paths = _leave_out(folder, paths, known, "of no known format")
    paths = _leave_out(folder, paths, _one_copy_of_each(paths), "compressed copies of other files")

    roles = _roles(paths)
    roles |= dict.fromkeys(_beside_the_splits(roles), "other")
    if split == "train" or split not in roles.values():
        _refuse_doubtful(folder, {path: role for path, role in roles.items() if identities[path] not in settled})
    return _leave_out(folder, paths, _for_split(folder, roles, identities, split), f"not named for {split}")


def _without_notes(paths: Sequence[str]) -> list[str]:
    formats = set(map(format_by_extension, paths))
    has_records = bool(formats - {None, "text"})

    def is_data(name: str) -> bool:
        is_note = (has_records and _NOTES.fullmatch(name)) or ("arrow" in formats and name in _DATASET_STATE)
        return not is_note and not _CHECKSUMS.fullmatch(name)

    return [path for path in paths if is_data(os.path.basename(path))]


def _one_copy_of_each(paths: Sequence[str]) -> list[str]:
    """In sorted order, a file comes before its compressed copies."""
    first_copies: dict[str, str] = {}
    for path in sorted(paths):
        first_copies.setdefault(without_compression(path), path)
    return [path for path in paths if first_copies[without_compression(path)] == path]


class _Name(NamedTuple):
    """The name of a file or a folder, without its numbers and its extension."""

    parent: str
    split_word: str  # The first of its words that names a split, if any.
    words: tuple[str, ...]  # The others.

    @property
    def role(self) -> str | None:
        return _ROLES.get(self.split_word)


def _names(path: str) -> list[_Name]:
    """Those of the folders on the path, and then the file's."""
    parts = os.path.splitext(without_compression(path))[0].lower().split("/")
    names = []
    for index, part in enumerate(parts):
        words = re.findall(r"[^\W\d_]+", _FILLER.sub(" ", part))
        split_word = next((word for word in words if word in _ROLES), "")
        others = tuple(word for word in words if word != split_word)
        names.append(_Name("/".join(parts[:index]), split_word, others))
    return names


def hinted_split(path: str) -> str | None:
    """The split of the first split's word anywhere in a path."""
    return next((name.role for name in _names(path) if name.role), None)


def _roles(paths: Sequence[str]) -> dict[str, str | None]:
    """The split that each file plainly belongs to, if any.

    A name is a split's if it says nothing else, or if it differs from a neighbour's only in the split.

    >>> list(_roles(["test-01.csv", "dev/a.csv", "c4-train.csv", "c4-val.csv", "dev-blog.csv"]).values())
    ['test', 'validation', 'train', 'validation', None]
    """
    names = {path: _names(path) for path in paths}
    roles_of_alike = defaultdict(set)
    for name in itertools.chain.from_iterable(names.values()):
        if name.role:
            roles_of_alike[name.parent, name.words].add(name.role)

    def is_plain(name: _Name) -> bool:
        says_nothing_else = not name.words and name.split_word != "testing"  # Many a manual has a testing.md.
        return name.role is not None and (says_nothing_else or len(roles_of_alike[name.parent, name.words]) > 1)

    return {path: next((name.role for name in names[path] if is_plain(name)), None) for path in paths}


def _beside_the_splits(roles: Mapping[str, str | None]) -> list[str]:
    """Beside `train.csv` and `test.csv`, `labels.txt` describes the data, and datasets may have saved more splits."""
    train = [path for path, role in roles.items() if role == "train"]
    if not train or not {"validation", "test"}.intersection(roles.values()):
        return []
    describing = {"text", "json"} - set(map(format_by_extension, train))
    saved = {path: match.groups() for path in roles if (match := _SAVED_SPLIT.fullmatch(path))}
    saved_like_train = {saved[path] for path in train if path in saved}
    unplaced = [path for path, role in roles.items() if role is None]
    return [path for path in unplaced if format_by_extension(path) in describing or saved.get(path) in saved_like_train]


def _refuse_doubtful(folder: str, roles: Mapping[str, str | None]) -> None:
    """`test-hard.csv` may be a split beside `train.csv`, and so may `news-test.csv` beside `news.csv`."""
    hints = list(map(hinted_split, roles))
    is_arranged_by_split = "train" in hints and hints.count(None) <= len(hints) / 2
    unplaced = {path: _names(path) for path, role in roles.items() if role is None}
    plain_names = {name for names in unplaced.values() for name in names if name.role is None}
    for path, names in unplaced.items():
        for name in names:
            has_neighbour = name._replace(split_word="") in plain_names
            if name.role not in (None, "train") and (is_arranged_by_split or has_neighbour):
                raise MetalmError(
                    f"{folder}: {path} may be {name.role} data or training data. "
                    f"Name it in data.{name.role}, or list the files to train on."
                )


def _for_split(folder: str, roles: Mapping[str, str | None], identities: Mapping[str, str], split: str) -> list[str]:
    """A folder whose files are all for one split is read whole."""
    present = set(roles.values())
    if len(present) < 2:
        return list(roles)
    takes_unplaced = split == "train" or not present & {split, "train"}
    # A link such as `test.csv -> raw/2.csv` places the file under both of its names.
    placed = {identities[path] for path, role in roles.items() if role}
    chosen = [
        path for path, role in roles.items() if role == split or (takes_unplaced and identities[path] not in placed)
    ]
    if not chosen:
        raise MetalmError(f"{folder}: the folder's files are named by split, and none is for {split}. Name the files.")
    return chosen


def _leave_out(folder: str, paths: Sequence[str], kept: Sequence[str], reason: str) -> list[str]:
    left_out = sorted(set(paths) - set(kept))
    if left_out:
        listed = ", ".join(left_out[:_LISTED]) + (", ..." if len(left_out) > _LISTED else "")
        counts = f"kept {len(kept):,} files, and left out {len(left_out):,}"
        _say_once(f"{folder}: {counts} ({reason}): {listed!r}. To read all, give {folder.rstrip('/')}/**")
    return list(kept)


@functools.cache
def _say_once(notice: str) -> None:
    """A source is listed again each time that its store is looked for."""
    log.info("%s", notice)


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
    matched = []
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
        matched += _each_once(files)
    return matched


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
        by_relative_path = {
            file.path[len(folder) :].lstrip("/"): file for file in listed_files(url, fs, fs.find(folder, detail=True))
        }
        return {below: file for below, file in by_relative_path.items() if "/." not in f"/{below}"}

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
