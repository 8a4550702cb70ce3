"""A model's or a tokenizer's folder in a bucket, copied to the cache. transformers reads only local folders."""

import posixpath
import shutil
from pathlib import Path
from typing import Any, TypeVar

from datamodules.errors import MetalmError
from datamodules.preparation.cache import cache_folder, note_use, writing
from datamodules.redaction import without_secrets
from datamodules.sources.files import SourceFile, filesystem_of, reading
from datamodules.sources.shards import digest_of
from datamodules.sources.web import WebFiles
from datamodules.store.arrays import building, find_store

_CONFIG_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json")
Name = TypeVar("Name")


def local_folder(name: Name) -> Name | str:
    """For a URL, the folder with its copy, which is fetched again if the files have changed. Anything else as it is."""
    if not isinstance(name, str) or "://" not in name:
        return name
    shown = without_secrets(name)
    with reading(shown):
        files = _files(name)
    stamps = digest_of([file.stamp() for file in files])
    cache = cache_folder(None)
    key = digest_of(shown.rstrip("/"))
    folder = cache / f"{key}-model"
    with writing(cache, key):
        copy = find_store(folder)
        if copy is None or copy.facts["stamps"] != stamps:
            shutil.rmtree(folder, ignore_errors=True)
            with building(folder) as writer:
                writer.facts.update(source=shown, stamps=stamps)
                for file in files:
                    _fetch(file, writer.folder)
    note_use(folder)
    return str(folder)


def _files(url: str) -> list[SourceFile]:
    filesystem, path = filesystem_of(url)
    if isinstance(filesystem, WebFiles):
        raise MetalmError(f"{without_secrets(url)}: a folder cannot be listed over HTTP. Give a Hub name, or fetch it.")
    filesystem.invalidate_cache()
    entries: list[dict[str, Any]] = [entry for entry in filesystem.ls(path, detail=True) if entry["type"] == "file"]
    if not any(posixpath.basename(entry["name"]) in _CONFIG_FILES for entry in entries):
        raise MetalmError(f"{without_secrets(url)} holds no model or tokenizer. Give an export or a .ckpt file.")
    entries.sort(key=lambda entry: entry["name"])
    return [SourceFile(filesystem.unstrip_protocol(each["name"]), each["name"], filesystem, each) for each in entries]


def _fetch(file: SourceFile, folder: Path) -> None:
    with reading(file.name):
        file.fs.get_file(file.path, str(folder / posixpath.basename(file.path)))
