"""The cache folder: its locks, which stores are in use, removing the others, and copies of remote things."""

import contextlib
import dataclasses
import functools
import json
import os
import posixpath
import re
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from datamodules.errors import MetalmError
from datamodules.files import (
    discard,
    locked,
    remove_abandoned,
    signed_name,
    start_heartbeat,
    wait_until_unlocked,
    write_file,
)
from datamodules.read.files import STORE_NAME, SourceFile, filesystem_of, listed_files, reading
from datamodules.read.hub import pinned
from datamodules.read.options import HubDataset
from datamodules.read.shards import changed_error, digest_of
from datamodules.read.web import WebFiles
from datamodules.redaction import without_secrets
from datamodules.store.arrays import FORMAT_VERSION, MANIFEST, building, find_store

_KEY_PREFIX = f"v{FORMAT_VERSION}-"
_LEASES = ".in-use"
_KEYS = ".keys"
_CONFIG_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json")
Name = TypeVar("Name")


def store_key(value: Any) -> str:
    """How the names of the stores that are made from `value` begin."""
    return _KEY_PREFIX + digest_of(value)


def cache_folder(cache_dir: str | Path | None) -> Path:
    """`cache_dir`, or else $METALM_CACHE, or else ~/.cache/metalm."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "metalm"
    chosen = str(cache_dir or os.environ.get("METALM_CACHE") or default)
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
    """Hold the lock for a key's stores. It only saves work: they come out right even if two build them at once."""
    try:
        with locked(cache / "locks" / key):
            yield
    except OSError as error:
        raise MetalmError(
            f"Cannot build a store in {cache}: {error}.\nFree some space, or set data.cache_dir to another folder."
        ) from error


class Lease:
    """Marks keys as in use for as long as this object, or its process, lives. Its file lists them."""

    def __init__(self, cache: Path) -> None:
        self._file = cache / _LEASES / f"{signed_name()}{_KEYS}"
        self._keys: set[str] = set()
        self._holds_all = False

    def add(self, keys: Iterable[str]) -> None:
        new = set(keys) - self._keys
        if not new or self._holds_all:
            return
        if not self._keys:
            stop_heartbeat = start_heartbeat(functools.partial(os.utime, self._file))
            weakref.finalize(self, _end_lease, self._file, stop_heartbeat, os.getpid())
        self._keys |= new
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as file:
                file.writelines(f"{key}\n" for key in new)
        except OSError:
            # A full disk can still take an empty file, which stands for the whole cache.
            self._holds_all = True
            with contextlib.suppress(OSError):
                os.truncate(self._file, 0)
        wait_until_unlocked(self._file.parent)  # A removal may have read the leases before these keys were listed.


def _end_lease(file: Path, stop_heartbeat: Callable[[], None], holder: int) -> None:
    if os.getpid() == holder:
        stop_heartbeat()
        with contextlib.suppress(OSError):
            file.unlink()


def note_use(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)


def has_older_stores(cache: Path) -> bool:
    return any(STORE_NAME.fullmatch(name) and not name.startswith(_KEY_PREFIX) for name in os.listdir(cache))


@dataclass
class CachedShard:
    """The stores of one shard."""

    source: str = "(unfinished)"
    folders: list[Path] = field(default_factory=list)
    bytes: int = 0
    last_used: float = 0.0
    in_use: bool = False


def list_entries(cache: Path) -> list[CachedShard]:
    """Only folders with the names of stores count, so a user's own files in the same folder are safe."""
    entries: defaultdict[str, CachedShard] = defaultdict(CachedShard)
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
    remove_abandoned(cache / _LEASES, _KEYS)
    for lease in (cache / _LEASES).glob(f"*{_KEYS}"):
        with contextlib.suppress(FileNotFoundError):
            for key in entries.keys() & (lease.read_text().split() or entries):
                entries[key].in_use = True
    return list(entries.values())


def remove_unused(cache: Path, unused_for_days: float = 0) -> list[CachedShard]:
    """Remove the stores that no process is using, nor has used for so many days, and give what was removed."""
    latest = time.time() - unused_for_days * 86_400
    with locked(cache / _LEASES):
        remove_abandoned(cache)
        unused = [entry for entry in list_entries(cache) if not entry.in_use and entry.last_used <= latest]
        try:
            for entry in unused:
                for folder in entry.folders:
                    discard(folder)
        except OSError as error:
            raise MetalmError(f"Cannot remove {error.filename}: {error.strerror}. Check who owns {cache}.") from error
    return unused


_leases: dict[Path, Lease] = {}  # Only a path is handed out, so a copy counts as in use until the process ends.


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
    # Files without versions cannot be compared, so no earlier copy stands for them.
    version = stamps if all(file.stamp().marks for file in files) else uuid.uuid4().hex
    with writing(cache, key):
        copy = find_store(folder)
        if copy is None or copy.made_from != [version]:
            with building(folder, shown) as writer:
                writer.made_from = [version]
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
        with contextlib.suppress(OSError):  # The cache may be read-only.
            write_file(path, current.revision.encode())
    return current
