"""Write a file or a folder so that it appears under its name whole, or not at all."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

PARTIAL = ".partial"


@contextlib.contextmanager
def atomic_write(
    path: str | Path, filesystem: AbstractFileSystem | None = None, partial: str | None = None
) -> Iterator[str]:
    """Give a temporary path to write, and rename it to `path` if the block ends without an error.

    A caller that holds a lock may name the `partial` path, so that its next attempt finds what a killed one left.
    """
    filesystem = filesystem or LocalFileSystem()
    is_local = isinstance(filesystem, LocalFileSystem)
    partial = partial or f"{path}.{uuid.uuid4().hex[:8]}{PARTIAL}"
    folder = os.path.dirname(path) or "."
    filesystem.makedirs(folder, exist_ok=True)
    try:
        yield partial
        if is_local:
            # Otherwise a crash could leave the new name over blocks that were never written.
            for written in [*Path(partial).glob("*"), Path(partial)]:
                _sync(written)
            os.replace(partial, path)
            with contextlib.suppress(OSError):
                _sync(folder)  # The new name reaches the disk before the caller deletes anything older.
        else:
            filesystem.mv(partial, path)
    finally:
        remove = shutil.rmtree if is_local and os.path.isdir(partial) else filesystem.rm_file
        with contextlib.suppress(OSError):
            remove(partial)


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
