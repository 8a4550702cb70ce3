"""The cache folder: its locks, which stores are in use, removing the others, and copies of remote things."""

import contextlib
import dataclasses
import fcntl
import json
import os
import posixpath
import re
import shutil
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from filelock import FileLock, Timeout

from datamodules.errors import MetalmError, log
from datamodules.files import atomic_write
from datamodules.read.files import STORE_NAME, SourceFile, filesystem_of, listed_files, reading
from datamodules.read.hub import pinned
from datamodules.read.options import HubDataset
from datamodules.read.shards import changed_error, digest_of
from datamodules.read.web import WebFiles
from datamodules.redaction import without_secrets
from datamodules.store.arrays import FORMAT_VERSION, MANIFEST, building, find_store

_SILENT_SECONDS = 10
_KEY_PREFIX = f"v{FORMAT_VERSION}-"
# Whoever removes stores locks this file alone. A lease shares the lock until it has written down its keys.
_REMOVAL_LOCK = "in-use/.removal"
_REMOVAL_ATTEMPTS = 10

_CONFIG_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json")
Name = TypeVar("Name")


def store_key(value: Any) -> str:
    """How the names of the stores that are made from `value` begin."""
    return _KEY_PREFIX + digest_of(value)


def cache_folder(cache_dir: str | Path | None) -> Path:
    """`cache_dir`, or else $METALM_CACHE, or else ~/.cache/metalm."""
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "metalm"
    chosen = str(cache_dir or os.environ.get("METALM_CACHE") or usual)
    # A Path has turned the two slashes of a URL into one.
    if re.match(r"[a-z][a-z0-9+]+:/", chosen):
        setting = "data.cache_dir" if cache_dir else "METALM_CACHE"
        raise MetalmError(
            f"{setting} is {without_secrets(chosen)!r}, but stores are mapped into memory, "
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
        self._cache = cache
        self._file = cache / "in-use" / f"{uuid.uuid4().hex}.keys"
        self._lock = FileLock(self._file.with_suffix(".lock"), thread_local=False)
        self._removal_lock: int | None = None
        self._keys: set[str] = set()
        self._unwritten: set[str] = set()

    def add(self, keys: Iterable[str]) -> None:
        new = set(keys) - self._keys
        if not new:
            return
        self._keys |= new
        with contextlib.suppress(OSError):
            if self._removal_lock is None:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._removal_lock = os.open(self._cache / _REMOVAL_LOCK, os.O_RDONLY | os.O_CREAT, 0o666)
                weakref.finalize(self, os.close, self._removal_lock)
                weakref.finalize(self, _end_lease, self._file, self._lock, os.getpid())
            fcntl.flock(self._removal_lock, fcntl.LOCK_SH)
        self._unwritten |= new
        # If the keys cannot be written, as on a full disk, the shared lock is kept, and holds the whole cache.
        with contextlib.suppress(OSError):
            if not self._lock.is_locked:
                self._lock.acquire()
            with self._file.open("a") as file:
                file.writelines(f"\n{key}" for key in self._unwritten)
            self._unwritten.clear()
            if self._removal_lock is not None:
                fcntl.flock(self._removal_lock, fcntl.LOCK_UN)


def _end_lease(file: Path, lock: FileLock, holder: int) -> None:
    if os.getpid() == holder:
        with contextlib.suppress(OSError):
            file.unlink(missing_ok=True)
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)


def note_use(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)


def has_older_stores(cache: Path) -> bool:
    return any(STORE_NAME.fullmatch(name) and not name.startswith(_KEY_PREFIX) for name in os.listdir(cache))


@dataclass
class Entry:
    """The stores of one shard."""

    source: str = "(unfinished)"
    folders: list[Path] = field(default_factory=list)
    bytes: int = 0
    last_used: float = 0.0
    in_use: bool = False


def list_entries(cache: Path) -> list[Entry]:
    with _leases_held_back(cache) as knows_all_leases:
        return _entries(cache, knows_all_leases)


def _entries(cache: Path, knows_all_leases: bool) -> list[Entry]:
    """Only folders with the names of stores count, so a user's own files in the same folder are safe."""
    entries: defaultdict[str, Entry] = defaultdict(Entry)
    folders = sorted(cache.iterdir()) if cache.is_dir() else []
    for folder in folders:
        store = STORE_NAME.fullmatch(folder.name)
        if not store or not folder.is_dir():
            continue
        entry = entries[store["key"] or folder.name]
        entry.folders.append(folder)
        # Another process may rename or remove it meanwhile, and an unfinished store has no manifest.
        with contextlib.suppress(OSError, ValueError, KeyError):
            entry.bytes += sum(file.stat().st_size for file in folder.iterdir())
            entry.last_used = max(entry.last_used, folder.stat().st_mtime)
            manifest = json.loads((folder / MANIFEST).read_text())
            version = manifest["format_version"]
            entry.source = manifest["facts"]["source"] if version == FORMAT_VERSION else f"(format {version})"
    for key in _keys_in_use(cache) & entries.keys() if knows_all_leases else entries:
        entries[key].in_use = True
    return list(entries.values())


def remove_unused(cache: Path, unused_for_days: float = 0) -> list[Entry]:
    """Remove the stores that no process is using, nor has used for so many days, and give what was removed."""
    latest = time.time() - unused_for_days * 86_400
    with _leases_held_back(cache) as knows_all_leases:
        entries = _entries(cache, knows_all_leases)
        unused = [entry for entry in entries if not entry.in_use and entry.last_used <= latest]
        try:
            for entry in unused:
                for folder in entry.folders:
                    shutil.rmtree(folder)
        except OSError as error:
            raise MetalmError(f"Cannot remove {error.filename}: {error.strerror}. Check who owns {cache}.") from error
    return unused


@contextlib.contextmanager
def _leases_held_back(cache: Path) -> Iterator[bool]:
    """Make runs wait to lease more stores. It gives False if a run could not write down which stores it uses."""
    with contextlib.ExitStack() as stack:
        is_alone = True
        # Where the file cannot be made or locked, no run holds it.
        with contextlib.suppress(OSError):
            file = stack.enter_context((cache / _REMOVAL_LOCK).open("a"))
            is_alone = any(_try_to_lock(file) for _ in range(_REMOVAL_ATTEMPTS))
        yield is_alone


def _try_to_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        time.sleep(0.05)
        return False
    return True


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


_leases: dict[Path, Lease] = {}  # Only a path is handed out, so a copy counts as in use until the process ends.


class _CopyManifest(NamedTuple):
    stamps: str  # A digest of the files' names and versions when they were fetched.


def local_folder(name: Name) -> Name | str:
    """For a URL, the folder with its copy, which is fetched again if the files have changed. Anything else as it is."""
    if not isinstance(name, str) or "://" not in name:
        return name
    shown = without_secrets(name)
    files = _files(name)
    stamps = _stamps(files)
    cache = cache_folder(None)
    key = store_key(shown.rstrip("/"))
    folder = cache / f"{key}-model"
    _leases.setdefault(cache, Lease(cache)).add([key])
    is_versioned = all(file.stamp().marks for file in files)
    with writing(cache, key):
        copy = find_store(folder)
        if copy is None or copy.manifest(_CopyManifest).stamps != stamps or not is_versioned:
            with building(folder, shown) as writer:
                writer.record(_CopyManifest(stamps))
                for file in files:
                    _fetch(file, writer.folder)
                if _stamps(_files(name)) != stamps:
                    raise changed_error(shown)
    note_use(folder)
    return str(folder)


def _files(url: str) -> list[SourceFile]:
    filesystem, path = filesystem_of(url)
    if isinstance(filesystem, WebFiles):
        raise MetalmError(f"{without_secrets(url)}: a folder cannot be listed over HTTP. Give a Hub name, or fetch it.")
    filesystem.invalidate_cache()
    with reading(without_secrets(url)):
        files = listed_files(url, filesystem, {entry["name"]: entry for entry in filesystem.ls(path, detail=True)})
    if not any(posixpath.basename(file.path) in _CONFIG_FILES for file in files):
        raise MetalmError(f"{without_secrets(url)} holds no model or tokenizer. Give an export or a .ckpt file.")
    return files


def _stamps(files: list[SourceFile]) -> str:
    return digest_of([(file.name, file.stamp()) for file in files])


def _fetch(file: SourceFile, folder: Path) -> None:
    with reading(file.name):
        file.fs.get_file(file.path, str(folder / posixpath.basename(file.path)))


def at_its_commit(source: HubDataset, cache: Path) -> HubDataset:
    """Only HF_HUB_OFFLINE takes the last known commit. A Hub that refuses or fails cannot say that it still holds."""
    from huggingface_hub import constants

    path = cache / "revisions" / store_key([constants.ENDPOINT, source.name, source.revision])
    known = path.read_text() if path.is_file() else None
    if constants.HF_HUB_OFFLINE and known:
        return dataclasses.replace(source, revision=known)
    current = pinned(source)
    if current.revision and current.revision not in (source.revision, known):
        with contextlib.suppress(OSError), atomic_write(path) as partial:  # The cache may be read-only.
            Path(partial).write_text(current.revision)
    return current
