"""A model's or a tokenizer's folder in a bucket, copied to the cache. transformers reads only local folders."""

import posixpath
from pathlib import Path
from typing import TypeVar

from datamodules.errors import MetalmError
from datamodules.preparation.cache import Lease, cache_folder, note_use, store_key, writing
from datamodules.redaction import without_secrets
from datamodules.sources.files import SourceFile, filesystem_of, listed_files, reading
from datamodules.sources.shards import changed_error, digest_of
from datamodules.sources.web import WebFiles
from datamodules.store.arrays import building, find_store

_CONFIG_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json")
_leases: dict[Path, Lease] = {}  # Only a path is handed out, so a copy counts as in use until the process ends.
Name = TypeVar("Name")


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
    with writing(cache, key):
        copy = find_store(folder)
        if copy is None or copy.facts["stamps"] != stamps or not all(file.stamp().marks for file in files):
            with building(folder) as writer:
                writer.facts.update(source=shown, stamps=stamps)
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
