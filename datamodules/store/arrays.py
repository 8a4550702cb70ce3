"""A store: named arrays in one file and a manifest beside it, renamed into place when whole."""

import collections
import contextlib
import json
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow
import xxhash
from numpy.typing import ArrayLike, DTypeLike

from datamodules.files import atomic_write, discard

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
_ARRAYS = "arrays.bin"
_ALIGNMENT = 64
_BYTES_KEPT_IN_MEMORY = 1 << 16
_MOST_MAPPED = 30_000  # Linux allows a process 65,530 mappings.
_mapped: "collections.deque[weakref.ref[Store]]" = collections.deque()


_MODULUS = 2**64
Manifest = TypeVar("Manifest")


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
        self.digest: str = manifest["digest"]  # Of its arrays.
        self.made_from: list[str] = manifest["made_from"]  # The digests of the stores that its arrays point into.
        self.lease: object = None  # Whatever keeps it from being removed, which then lives as long as it does.
        self._recorded: dict[str, Any] = manifest["facts"]
        self._manifests: dict[type, Any] = {}
        self._layout: dict[str, dict[str, Any]] = manifest["arrays"]
        self._arrays: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if not self._arrays:
            self._map()
        return self._arrays[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder,)

    def __contains__(self, name: str) -> bool:
        return name in self._layout

    def manifest(self, schema: type[Manifest]) -> Manifest:
        """The record of this type that was given to `StoreWriter.record`."""
        if schema not in self._manifests:
            names = schema.__annotations__.keys() & self._recorded.keys()
            self._manifests[schema] = schema(**{name: self._recorded[name] for name in names})
        return self._manifests[schema]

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
    """Appends to arrays on disk, so that memory does not grow with them. `metalm cache` lists it under `source`."""

    def __init__(self, folder: Path, source: str) -> None:
        self.folder = folder
        self.made_from: list[str] = []
        self._recorded: dict[str, Any] = {"source": source}
        self._buffers: dict[str, bytearray] = {}
        self._layout: dict[str, dict[str, Any]] = {}

    def append(self, name: str, values: ArrayLike, dtype: DTypeLike) -> None:
        array = np.ascontiguousarray(values, dtype=dtype).ravel()
        if name not in self._buffers:
            self._buffers[name] = bytearray()
            self._layout[name] = {"dtype": array.dtype.str, "length": 0}
        self._layout[name]["length"] += array.size
        buffer = self._buffers[name]
        if len(buffer) + array.nbytes <= _BYTES_KEPT_IN_MEMORY:
            buffer += array.data
            return
        # No file stays open, since one pass over a shard may write hundreds of stores.
        with (self.folder / f"{name}.spill").open("ab") as spill:
            spill.writelines([buffer, array.data])
        buffer.clear()

    def append_items(self, name: str, items: Sequence[np.ndarray], dtype: DTypeLike) -> None:
        """Append entries of varying length, and their offsets."""
        if name not in self._buffers:
            self.append(name, [], dtype)
            self.append(f"{name}_offsets", [0], np.int64)
        ends = np.cumsum([item.size for item in items], dtype=np.int64) + self._layout[name]["length"]
        self.append(f"{name}_offsets", ends, np.int64)
        if items:
            self.append(name, np.concatenate(items, axis=None, dtype=dtype, casting="unsafe"), dtype)

    def record(self, manifest: NamedTuple) -> None:
        """Add a record of JSON values to the manifest. A store may have several, with different field names."""
        self._recorded |= manifest._asdict()

    def finish(self) -> None:
        digest = xxhash.xxh3_128()
        with (self.folder / _ARRAYS).open("wb") as file:
            for name in self._buffers:
                self._layout[name]["offset"] = file.tell()
                for block in self._blocks(name):
                    file.write(block)
                    digest.update(block)
                file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
            size = file.tell()
        manifest = {
            "format_version": FORMAT_VERSION,
            "bytes": size,
            "digest": digest.hexdigest(),
            "made_from": self.made_from,
            "arrays": self._layout,
            "facts": self._recorded,
        }
        (self.folder / MANIFEST).write_text(json.dumps(manifest))

    def _blocks(self, name: str) -> Iterator[bytes]:
        spill = self.folder / f"{name}.spill"
        if spill.exists():
            with spill.open("rb") as file:
                yield from iter(lambda: file.read(_BYTES_KEPT_IN_MEMORY), b"")
            spill.unlink()
        yield bytes(self._buffers[name])


def find_store(folder: Path) -> Store | None:
    """The store in this folder, if it is there and whole."""
    try:
        return Store(folder)
    except (OSError, ValueError, KeyError):
        return None


@contextlib.contextmanager
def building(folder: Path, source: str = "") -> Iterator[StoreWriter]:
    """Write a store, in place of any that is damaged or out of date. If another process was first, its store stays."""
    with atomic_write(folder) as partial:
        os.mkdir(partial)
        writer = StoreWriter(Path(partial), source)
        yield writer
        writer.finish()
        if folder.exists():
            earlier = find_store(folder)
            if earlier is None or earlier.made_from != writer.made_from:
                discard(folder)


def stored_text(store: Store, name: str, document: int) -> str:
    """An item that was written with `utf8`, such as a document's `reference` or `place`."""
    return store.item(name, document).tobytes().decode()


def utf8(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="replace"), np.uint8)


def scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 mixing function, on an array of uint64."""
    state = values + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


class Checksum(NamedTuple):
    """The sum of the scrambled values, and that sum weighted by position.

    >>> Checksum().add([1, 2, 3]) == joined([Checksum().add([1]), Checksum().add([2, 3])]) != Checksum().add([2, 1, 3])
    True
    """

    length: int = 0
    total: int = 0
    weighted: int = 0

    def add(self, values: ArrayLike) -> "Checksum":
        scrambled = scramble(np.asarray(values, np.uint64).ravel())
        positions = np.arange(len(scrambled), dtype=np.uint64)
        added = Checksum(length=len(scrambled), total=int(scrambled.sum()), weighted=int((scrambled * positions).sum()))
        return joined([self, added])


def joined(checksums: Iterable[Iterable[int]]) -> Checksum:
    """The checksum of several sequences, end to end."""
    whole = Checksum()
    for length, total, weighted in checksums:
        whole = Checksum(
            length=whole.length + length,
            total=(whole.total + total) % _MODULUS,
            weighted=(whole.weighted + weighted + whole.length * total) % _MODULUS,
        )
    return whole
