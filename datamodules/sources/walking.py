"""Walk local folders and match globs. Unlike `glob`'s `**`, these end in a loop of links, and pass over a cache."""

import collections
import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

# A store's name begins with the key of its shard, or of its tokenizer. Those of format 1 had no key in common.
STORE_NAME = re.compile(
    r"(?:(?P<key>(?:v\d+-)?[0-9a-f]{24})-(?:text|metadata|examples|index|tokenizer|model)(?:-[0-9a-f]{24})?"
    r"|(?:tokens|chunks|examples)-[0-9a-f]{24})(?:\.partial|\.lock)?"
)
_HIDDEN = re.compile(r"\.|lost\+found$")
_OF_A_CACHE = re.compile(
    rf"(?:^|/)(?:{STORE_NAME.pattern}|(?:locks|in-use|listings|revisions)/(?:v\d+-)?[0-9a-f]{{24,32}}(?:\.\w+)*)$"
)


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
