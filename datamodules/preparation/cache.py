"""The cache folder: where it is, its locks, which stores are in use, and removing the others."""

import contextlib
import json
import os
import re
import shutil
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from datamodules.errors import MetalmError, log
from datamodules.store.arrays import FORMAT_VERSION, MANIFEST

_SILENT_SECONDS = 10
# A store's name begins with the key of its shard, or of its tokenizer.
_STORE = re.compile(r"(?P<key>[0-9a-f]{24})-(text|metadata|examples|index|tokenizer|model)(-[0-9a-f]{24})?(\.partial)?")
_FORMAT_1_STORE = re.compile(r"(tokens|chunks|examples)-[0-9a-f]{24}(\.partial)?")


def cache_folder(cache_dir: str | Path | None) -> Path:
    """`cache_dir`, or else $METALM_CACHE, or else ~/.cache/metalm."""
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "metalm"
    chosen = str(cache_dir or os.environ.get("METALM_CACHE") or usual)
    # A Path has turned the two slashes of a URL into one.
    if re.match(r"[a-z][a-z0-9+]+:/", chosen):
        setting = "data.cache_dir" if cache_dir else "METALM_CACHE"
        raise MetalmError(
            f"{setting} is {chosen!r}, but stores are mapped into memory, "
            "so they cannot be in a bucket. Give a local or mounted folder."
        )
    return Path(chosen).expanduser().absolute()


@contextlib.contextmanager
def writing(cache: Path, key: str) -> Iterator[None]:
    """Hold the lock for a key's stores. The system frees it if the process is killed."""
    try:
        lock = FileLock(cache / "locks" / key)
        (cache / "locks").mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=_SILENT_SECONDS)
        except Timeout:
            log.info("Waiting for another process, which is preparing the same data in %s.", cache)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise MetalmError(
            f"Cannot build a store in {cache}: {error}.\nFree some space, or set data.cache_dir to another folder."
        ) from error


class Lease:
    """Marks keys as in use for as long as this object, or its process, lives."""

    def __init__(self, cache: Path) -> None:
        self._file = cache / "in-use" / f"{uuid.uuid4().hex}.keys"
        self._lock = FileLock(self._file.with_suffix(".lock"), thread_local=False)
        self._keys: set[str] = set()

    def add(self, keys: Iterable[str]) -> None:
        new = set(keys) - self._keys
        if not new:
            return
        # A read-only cache needs no lease, since nothing can be removed from it.
        with contextlib.suppress(OSError):
            if not self._keys:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._lock.acquire()
                weakref.finalize(self, _end_lease, self._file, self._lock, os.getpid())
            with self._file.open("a") as file:
                file.writelines(f"{key}\n" for key in new)
        self._keys |= new


def _end_lease(file: Path, lock: FileLock, holder: int) -> None:
    if os.getpid() == holder:
        with contextlib.suppress(OSError):
            file.unlink()
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)


def note_use(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)


def has_format_1_stores(cache: Path) -> bool:
    return any(_FORMAT_1_STORE.fullmatch(name) for name in os.listdir(cache))


@dataclass
class Entry:
    """The stores of one shard."""

    source: str = "(unfinished)"
    folders: list[Path] = field(default_factory=list)
    bytes: int = 0
    last_used: float = 0.0
    in_use: bool = False


def list_entries(cache: Path) -> list[Entry]:
    """Only folders with the names of stores count, so a user's own files in the same folder are safe."""
    entries: defaultdict[str, Entry] = defaultdict(Entry)
    folders = sorted(cache.iterdir()) if cache.is_dir() else []
    for folder in folders:
        store = _STORE.fullmatch(folder.name)
        if not folder.is_dir() or not (store or _FORMAT_1_STORE.fullmatch(folder.name)):
            continue
        entry = entries[store["key"] if store else folder.name]
        entry.folders.append(folder)
        # Another process may rename or remove it meanwhile, and an unfinished store has no manifest.
        with contextlib.suppress(OSError, ValueError, KeyError):
            entry.bytes += sum(file.stat().st_size for file in folder.iterdir())
            entry.last_used = max(entry.last_used, folder.stat().st_mtime)
            manifest = json.loads((folder / MANIFEST).read_text())
            version = manifest["format_version"]
            entry.source = manifest["facts"]["source"] if version == FORMAT_VERSION else f"(format {version})"
    for key in _keys_in_use(cache) & entries.keys():
        entries[key].in_use = True
    return list(entries.values())


def remove_unused(cache: Path, unused_for_days: float = 0) -> list[Entry]:
    """Remove the stores that no process is using, nor has used for so many days, and give what was removed."""
    latest = time.time() - unused_for_days * 86_400
    unused = [entry for entry in list_entries(cache) if not entry.in_use and entry.last_used <= latest]
    try:
        for entry in unused:
            for folder in entry.folders:
                shutil.rmtree(folder)
    except OSError as error:
        raise MetalmError(f"Cannot remove {error.filename}: {error.strerror}. Check who owns {cache}.") from error
    return unused


def _keys_in_use(cache: Path) -> set[str]:
    keys: set[str] = set()
    for file in (cache / "in-use").glob("*.keys"):
        lock = FileLock(file.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except OSError:  # Its process still holds the lock, or it is another user's.
            with contextlib.suppress(FileNotFoundError):
                keys.update(file.read_text().split())
        else:
            _end_lease(file, lock, os.getpid())
    return keys
