"""Choose the corpus among a folder's files, and say what was left out."""

import functools
import os
import re
from collections.abc import Sequence

from datamodules.errors import MetalmError, log
from datamodules.sources.extensions import EXTENSIONS, format_by_extension, without_compression
from datamodules.sources.options import ReadOptions

_PAPERWORK = re.compile(r"(readme|licen[sc]e|copying|notice)(\.\w+)?|dataset_infos?\.json|_.*success.*|~\$.*", re.I)
_CHECKSUMS = re.compile(r"((md5|sha\d*|check)[-_ ]?sums?|md5|sha\d+)(\.\w+)?|.*\.(md5|sha\d+|crc)(\.txt)?", re.I)
# Among documents in plain text, these may be documents too.
_NOTES = re.compile(r"(notes?|changelog|changes|todo|citation|manifest|data_?(card|sheet))\.(txt|text|md|rst)", re.I)
_DATASET_STATE = ("state.json", "dataset_dict.json")  # `save_to_disk` writes them beside its Arrow files.
_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation", "heldout", "holdout"), "validation"),
    "test": "test",
}
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_ROLES)})(?![a-z])", re.IGNORECASE)
_ONLY_A_SPLIT = re.compile(rf"(?:^|/)({'|'.join(_ROLES)})[\d_.-]*(?:/|\.\w+$)", re.IGNORECASE)
_LISTED = 3


def corpus_files(folder: str, paths: Sequence[str], options: ReadOptions, split: str) -> list[str]:
    """Those of `paths`, which are relative to the folder, that hold data for `split`."""
    paths = [path for path in paths if not _PAPERWORK.fullmatch(os.path.basename(path))]
    paths = _leave_out(folder, paths, _without_notes(paths), "checksums or notes")
    known = [path for path in paths if format_by_extension(path)]
    if not known and options.format:
        known = paths
    if not known:
        raise MetalmError(
            f"{folder}: the folder has no file ending in {', '.join(EXTENSIONS)}. "
            "Name the files, or set data.read.format."
        )
    paths = _leave_out(folder, paths, known, "of no known format")
    paths = _leave_out(folder, paths, _one_copy_of_each(paths), "compressed copies of other files")
    return _leave_out(folder, paths, _for_split(folder, paths, split), f"not named for {split}")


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
    for path in paths:
        first_copies.setdefault(without_compression(path), path)
    return list(first_copies.values())


def _for_split(folder: str, paths: Sequence[str], split: str) -> list[str]:
    """The files for `split`, by their names, so that a folder's validation and test files are not trained on."""
    roles = [_role(path, _SPLIT) for path in paths]
    is_mostly_named = roles.count(None) <= len(roles) / 2
    if not is_mostly_named:
        # An article called test-driven-development.md is not the test set.
        roles = [_role(path, _ONLY_A_SPLIT if format_by_extension(path) == "text" else _SPLIT) for path in paths]
    if len(set(roles)) == 1:
        return list(paths)
    if split == "train":
        is_whole_split = "train" in roles and is_mostly_named and len(set(roles) - {None}) > 1
        wanted: set[str | None] = {"train"} if is_whole_split else {"train", None}
    else:
        wanted = {split} if split in roles or "train" in roles else {None}
    chosen = [path for path, role in zip(paths, roles, strict=True) if role in wanted]
    if not chosen:
        raise MetalmError(f"{folder}: the folder's files are named by split, and none is for {split}. Name the files.")
    return chosen


def _role(path: str, pattern: re.Pattern[str]) -> str | None:
    word = pattern.search(without_compression(path))
    return _ROLES[word[1].lower()] if word else None


def _leave_out(folder: str, paths: Sequence[str], kept: Sequence[str], reason: str) -> list[str]:
    left_out = sorted(set(paths) - set(kept))
    if left_out:
        listed = ", ".join(left_out[:_LISTED]) + (", ..." if len(left_out) > _LISTED else "")
        counts = f"kept {len(kept):,} files, and left out {len(left_out):,}"
        _say_once(f"{folder}: {counts} ({reason}): {listed!r}. A glob reads all.")
    return list(kept)


@functools.cache
def _say_once(notice: str) -> None:
    """A source is listed again each time that its store is looked for."""
    log.info("%s", notice)
