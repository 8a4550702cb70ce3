"""Tell what kind of source a setting names, and which files it has once those of other splits are left out."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from datamodules.errors import MetalmError
from datamodules.redaction import without_secrets
from datamodules.sources.files import SourceFile, find_files, host_of
from datamodules.sources.hub import is_hub_name
from datamodules.sources.options import HubDataset, ReadOptions, Source

# Sources whose files another source leaves out, each with its split.
Excluded = Sequence[tuple[Source, str]]


def source_files(source: Source, options: ReadOptions, split: str, excluded: Excluded = ()) -> list[SourceFile]:
    """A Hub data set has none, nor have rows in memory."""
    locations = file_locations(source)
    hosts = {"", *map(host_of, locations)}
    others = [(role, _identities(other, options, role, hosts)) for other, role in excluded]
    files = find_files(locations, options, split, settled=set().union(*(named for _, named in others)))
    own = {file.identity for file in files}
    for role, named in others:
        if named != own:
            files = [file for file in files if file.identity not in named]
        if not files:
            raise MetalmError(
                f"{without_secrets(locations[0])}: all of its files are {role} data too, so none is left for {split}. "
                f"Take them out of data.{role}."
            )
    return files


def as_hub_dataset(source: Source) -> HubDataset | None:
    if isinstance(source, str) and is_hub_name(source):
        return HubDataset(source)
    # A checkpoint's hyperparameters hold a HubDataset as a plain mapping.
    if isinstance(source, Mapping) and isinstance(source.get("name"), str):
        if source.keys() <= {field.name for field in dataclasses.fields(HubDataset)}:
            return HubDataset(**source)
        raise MetalmError(f"{source['name']}: a Hub data set takes only name, config, split and revision.")
    return source if isinstance(source, HubDataset) else None


def file_locations(source: Source) -> list[str]:
    """Its paths, globs and URLs, if it is made of files."""
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    is_files = all(isinstance(item, str | os.PathLike) for item in items) and not as_hub_dataset(source)
    return list(map(os.fspath, items)) if is_files else []


def _identities(source: Source, options: ReadOptions, split: str, hosts: set[str]) -> set[str]:
    """Those of its files that are on one of the hosts. No other is asked."""
    files = []
    for location in file_locations(source):
        if host_of(location) in hosts:
            # What is wrong with it is said when it is read. Test data need not be there while a model trains.
            with contextlib.suppress(MetalmError):
                files += find_files([location], options, split)
    return {file.identity for file in files}
