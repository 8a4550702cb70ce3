"""Choose and check where a command writes."""

import os

import fsspec

from datamodules.read.options import ReadOptions, Source
from datamodules.read.reader import source_files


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
