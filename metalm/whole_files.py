"""Write a command's output so that it appears under its name only when whole."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from datamodules.atomic import PARTIAL, atomic_write
from datamodules.errors import MetalmError
from metalm.locks import locked
from metalm.storage import resolve_url


@contextlib.contextmanager
def whole_file(url: str) -> Iterator[IO[bytes]]:
    """A failure leaves what was at `url` as it was, and the next attempt clears what a killed one left."""
    filesystem, target = resolve_url(url)
    is_local = isinstance(filesystem, LocalFileSystem)
    try:
        if is_local and os.path.exists(target) and not os.path.isfile(target):  # A pipe or a device.
            with open(target, "wb") as stream:
                yield stream
            return
        if is_local:
            target = os.path.realpath(target)
        folder, name = posixpath.split(target)
        # Hidden, so that what a killed run leaves behind is not read as part of the folder's corpus.
        partial = f"{folder}/.{name}{PARTIAL}"
        with locked(url, f"Another process is writing {url}. Wait for it, or choose another output."):
            _remove_old_partials(filesystem, folder, name)
            with atomic_write(target, filesystem, partial), filesystem.open(partial, "wb") as stream:
                yield stream
    except OSError as error:
        raise MetalmError(f"{url}: cannot be written: {error}. Free some space, or choose another output.") from error


def _remove_old_partials(filesystem: Any, folder: str, name: str) -> None:
    """Earlier releases gave each attempt a name of its own."""
    with contextlib.suppress(OSError):
        for path in filesystem.ls(folder, detail=False):
            if re.fullmatch(rf"\.{re.escape(name)}\.[0-9a-f]{{8}}\.partial", posixpath.basename(path)):
                filesystem.rm_file(path)
