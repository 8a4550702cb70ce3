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
        _keep(path, json.dumps([_entry(shard, locations) for shard in shards]))
    return shards


def _locations(source: Source) -> list[Any]:
    if isinstance(source, HubDataset):
        return [dataclasses.asdict(source)]
    if isinstance(source, Mapping):
        return [dict(source)]
    return [str(location) for location in source] if isinstance(source, list | tuple) else [source]


def _entry(shard: Shard, locations: list[Any]) -> dict[str, Any]:
    # A URL that the user gave may hold a password or a signature, so only its number is kept.
    files = [
        [file.name, locations.index(file.path) if isinstance(file.fs, WebFiles) else file.path] for file in shard.files
    ]
    hub = shard.hub and dataclasses.asdict(shard.hub)
    return {"digest": shard.digest, "size": shard.size, "hub": hub, "files": files}


def _shard(entry: dict[str, Any], role: str, locations: list[Any]) -> Shard:
    files = [
        SourceFile(name, locations[path] if isinstance(path, int) else path, filesystem_of(name)[0])
        for name, path in entry["files"]
    ]
    hub = entry["hub"] and HubDataset(**entry["hub"])
    return Shard(role=role, digest=entry["digest"], size=entry["size"], files=tuple(files), hub=hub)


def _keep(path: Path, text: str) -> None:
    """A cache that may only be read is used all the same."""
    partial = path.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    with contextlib.suppress(OSError):
        if path.is_file() and path.read_text() == text:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text)
        os.replace(partial, path)
