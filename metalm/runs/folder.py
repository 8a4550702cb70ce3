"""Where a run or a command writes. A run's name is a folder, which one process at a time may use."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import fsspec

from datamodules.errors import MetalmError, printable
from datamodules.files import locked
from datamodules.read.options import ReadOptions, Source
from datamodules.read.reader import source_files

_LONGEST_NAME = 249  # In bytes. The usual file systems allow 255, and the lock's name is longer by six.


def require_folder_name(setting: str, name: str) -> None:
    """Slashes make folders within folders. fsspec would read `::` or `://` as part of a URL."""
    parts = name.split("/")
    if not name.strip() or name.startswith("/") or ".." in parts or "://" in name:
        raise MetalmError(f"{setting} is {name!r}. Give a folder's name, and set trainer.default_root_dir.")
    if printable(name) != name or "\n" in name or "::" in name:
        raise MetalmError(f"{setting} is {name!r}. Give a name without control characters or '::'.")
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in parts):
        raise MetalmError(f"{setting} is too long for a folder's name. Give one of up to {_LONGEST_NAME} bytes.")


@contextlib.contextmanager
def claiming(folder: str) -> Iterator[None]:
    """Keep other processes out of a run's folder."""
    refusal = f"The run {folder} is in use by another process.\nWait for that one or stop it, or choose another name."
    with locked(folder, refusal):
        if os.path.isdir(folder):
            for scratch in Path(folder).glob(".export-*"):  # Left by an export that was killed.
                shutil.rmtree(scratch, ignore_errors=True)
        yield


def is_an_input(output: str, source: Source, options: ReadOptions) -> bool:
    """Whether writing `output` would replace one of the source's files, which a glob or a folder may include."""
    if "://" not in output and not os.path.exists(output):
        return False
    files = source_files(source, options, "test")
    return any(file.name == output or os.path.realpath(file.path) == os.path.realpath(output) for file in files)


def new_folder(stem: str) -> str:
    """The first of `stem_0`, `stem_1` and so on that does not exist yet. It is not created."""
    filesystem, path = fsspec.core.url_to_fs(stem)
    number = 0
    while filesystem.exists(f"{path}_{number}"):
        number += 1
    return f"{stem}_{number}"
