"""Remember what a server listed, so that cached data can be used while the server is away."""

import contextlib
import dataclasses
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datamodules.errors import log
from datamodules.sources.files import SourceFile, Unreachable, filesystem_of
from datamodules.sources.options import HubDataset, ReadOptions, Source
from datamodules.sources.shards import Shard, digest_of, is_remote, list_shards
from datamodules.sources.web import WebFiles

FORMAT_VERSION = 1


def list_or_recall(source: Source, options: ReadOptions, role: str, downloads: Path, cache: Path) -> list[Shard]:
    """The source's shards. If its server fails, those of the last listing. A file that is gone is still an error."""
    if not is_remote(source):
        return list_shards(source, options, role, downloads)
    locations = _locations(source)
    key = digest_of([FORMAT_VERSION, locations, dataclasses.astuple(options), role])
    path = cache / "listings" / f"{key}.json"
    try:
        shards = list_shards(source, options, role, downloads)
    except Unreachable as error:
        try:
            shards = [_shard(entry, role, locations) for entry in json.loads(path.read_bytes())]
        except (OSError, ValueError, KeyError):
            raise error from error.__cause__
        log.warning("%s\nCarrying on with the data as it was when it was last listed.", error)
        return shards
    if all(file.fs is not None for shard in shards for file in shard.files):
        _save(path, json.dumps([_entry(shard, locations) for shard in shards]))
    return shards


def _locations(source: Source) -> list[Any]:
    if isinstance(source, HubDataset):
        return [dataclasses.asdict(source)]
    if isinstance(source, Mapping):
        return [dict(source)]
    return [str(location) for location in source] if isinstance(source, list | tuple) else [source]


def _entry(shard: Shard, locations: list[Any]) -> dict[str, Any]:
    files = []
    for file in shard.files:
        # A URL that the user gave may hold a password or a signature, so only its index in `locations` is saved.
        path_or_index = locations.index(file.path) if isinstance(file.fs, WebFiles) else file.path
        files.append([file.name, path_or_index])
    hub = dataclasses.asdict(shard.hub) if shard.hub else None
    return {"digest": shard.digest, "size": shard.size, "hub": hub, "files": files}


def _shard(entry: dict[str, Any], role: str, locations: list[Any]) -> Shard:
    files = []
    for name, path_or_index in entry["files"]:
        path = locations[path_or_index] if isinstance(path_or_index, int) else path_or_index
        filesystem, _ = filesystem_of(name)
        files.append(SourceFile(name, path, filesystem))
    hub = HubDataset(**entry["hub"]) if entry["hub"] else None
    return Shard(role=role, digest=entry["digest"], size=entry["size"], files=tuple(files), hub=hub)


def _save(path: Path, text: str) -> None:
    """A failure to write is ignored, so that a read-only cache can be used."""
    partial = path.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    with contextlib.suppress(OSError):
        if path.is_file() and path.read_text() == text:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text)
        os.replace(partial, path)
