"""Name the folder for a command's report."""

import fsspec


def new_folder(stem: str) -> str:
    """The first of `stem_0`, `stem_1` and so on that does not exist yet. It is not created."""
    filesystem, path = fsspec.core.url_to_fs(stem)
    number = 0
    while filesystem.exists(f"{path}_{number}"):
        number += 1
    return f"{stem}_{number}"
