"""Choose the corpus among a folder's files, and say what was left out."""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from datamodules.errors import MetalmError, log
from datamodules.sources.extensions import format_by_extension, without_compression
from datamodules.sources.options import ReadOptions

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
    found = set(roles.values())
    if len(found) < 2:
        return list(roles)
    takes_unplaced = split == "train" or not found & {split, "train"}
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
