"""A store: named arrays in one file and a manifest beside it, renamed into place when whole."""

import collections
import contextlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
from numpy.typing import ArrayLike, DTypeLike

from datamodules.errors import log

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_ARRAYS = "arrays.bin"
_ALIGNMENT = 64
_BYTES_KEPT_IN_MEMORY = 1 << 16
_MOST_MAPPED = 30_000  # Linux allows a process 65,530 mappings.
_mapped: "collections.deque[weakref.ref[Store]]" = collections.deque()


class Store:
    """Read-only arrays, mapped when first used. It pickles as its path, so workers map the same pages."""

    def __init__(self, folder: Path) -> None:
        with open(os.path.join(folder, MANIFEST), "rb") as file:
            manifest = json.load(file)
        if manifest["format_version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {manifest['format_version']}")
        if os.path.getsize(os.path.join(folder, _ARRAYS)) != manifest["bytes"]:
            raise ValueError(f"{_ARRAYS} has the wrong size")
        self.folder = folder
        self.facts: dict[str, Any] = manifest["facts"]
        self._layout: dict[str, dict[str, Any]] = manifest["arrays"]
        self._arrays: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if not self._arrays:
            self._map()
        return self._arrays[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder,)

    def length(self, name: str) -> int:
        return self._layout[name]["length"]

    def item(self, name: str, index: int) -> np.ndarray:
        """One entry of an array written with `StoreWriter.append_items`."""
        offsets = self[f"{name}_offsets"]
        return self[name][offsets[index] : offsets[index + 1]]

    def _map(self) -> None:
        # Unlike numpy's, Arrow's mapping outlives the file descriptor, of which a process may have only 1,024.
        with pyarrow.memory_map(str(self.folder / _ARRAYS)) as file:
            content = file.read_buffer()
        self._arrays = {
            name: np.frombuffer(content, array["dtype"], array["length"], array["offset"])
            for name, array in self._layout.items()
        }
        _mapped.append(weakref.ref(self))
        if len(_mapped) > _MOST_MAPPED:
            reference = _mapped.popleft()
            oldest = reference()
            if oldest is not None and oldest is not self:
                oldest._arrays = {}  # It is mapped again when it is next used.


class StoreWriter:
    """Appends to arrays on disk, so that memory does not grow with them. `facts` go into the manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts: dict[str, Any] = {}
        self._spills: dict[str, IO[bytes]] = {}
        self._layout: dict[str, dict[str, Any]] = {}

    def append(self, name: str, values: ArrayLike, dtype: DTypeLike) -> None:
        array = np.ascontiguousarray(values, dtype=dtype).ravel()
        if name not in self._spills:
            self._spills[name] = tempfile.SpooledTemporaryFile(_BYTES_KEPT_IN_MEMORY, dir=str(self.folder))  # noqa: SIM115
            self._layout[name] = {"dtype": array.dtype.str, "length": 0}
        self._spills[name].write(array.data)
        self._layout[name]["length"] += array.size

    def append_items(self, name: str, items: Sequence[np.ndarray], dtype: DTypeLike) -> None:
        """Append entries of varying length, and their offsets."""
        if name not in self._spills:
            self.append(name, [], dtype)
            self.append(f"{name}_offsets", [0], np.int64)
        ends = np.cumsum([item.size for item in items], dtype=np.int64) + self._layout[name]["length"]
        self.append(f"{name}_offsets", ends, np.int64)
        if items:
            self.append(name, np.concatenate(items, axis=None, dtype=dtype, casting="unsafe"), dtype)

    def finish(self) -> None:
        with _durable(self.folder / _ARRAYS) as file:
            for name, spill in self._spills.items():
                self._layout[name]["offset"] = file.tell()
                spill.seek(0)
                shutil.copyfileobj(spill, file)
                file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
            size = file.tell()
        manifest = {"format_version": FORMAT_VERSION, "bytes": size, "arrays": self._layout, "facts": self.facts}
        with _durable(self.folder / MANIFEST) as file:
            file.write(json.dumps(manifest).encode())

    def close(self) -> None:
        for spill in self._spills.values():
            with contextlib.suppress(OSError):  # Closing flushes, and the disk may be full.
                spill.close()


def find_store(folder: Path) -> Store | None:
    """The store in this folder, if it is there and whole."""
    try:
        return Store(folder)
    except (OSError, ValueError, KeyError):
        return None


@contextlib.contextmanager
def building(folder: Path) -> Iterator[StoreWriter]:
    """Write a store that `find_store` did not find. The caller holds a lock that covers it."""
    if folder.exists():
        log.warning("The store %s is damaged, so it is built again.", folder)
        shutil.rmtree(folder)
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # What a killed build left.
    partial.mkdir()
    try:
        with contextlib.closing(StoreWriter(partial)) as writer:
            yield writer
            writer.finish()
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
