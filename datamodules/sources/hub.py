"""Data sets streamed by `datasets.load_dataset`."""

import dataclasses
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from datamodules.errors import MetalmError
from datamodules.sources import web
from datamodules.sources.extensions import format_by_extension
from datamodules.sources.files import files_under
from datamodules.sources.in_memory import read_rows
from datamodules.sources.options import HubDataset
from datamodules.sources.records import BadRecord, Part, Record

_HUB_NAME = re.compile(r"([A-Za-z0-9][\w\-.]*)/[\w\-.]+")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_hub_name(location: str) -> bool:
    """Whether a string is "owner/name", and not more likely a mistyped path."""
    name = _HUB_NAME.fullmatch(location)
    return name is not None and not format_by_extension(location) and not os.path.exists(name[1])


def read_hub(source: HubDataset, role: str, part: Part | None = None) -> Iterator[Record | BadRecord]:
    with _loading(source):
        rows = _stream(source, role)
        if part is not None:
            rows = rows.shard(rows.num_shards, part.start)
        yield from read_rows(rows, hub_name(source, role, part))


def hub_name(source: HubDataset, role: str, part: Part | None = None) -> str:
    file = "" if part is None else f", file {part.start + 1}"
    return f"{source.name} ({source.split or role}{file})"


def hub_file_count(source: HubDataset, role: str) -> int:
    with _loading(source):
        return _stream(source, role).num_shards


def _stream(source: HubDataset, role: str) -> Any:
    import datasets

    split = source.split or role
    splits = datasets.load_dataset(
        os.path.expanduser(source.name),
        source.config,
        revision=source.revision,
        streaming=True,
        trust_remote_code=False,
    )
    if split not in splits:
        raise MetalmError(
            f"{source.name}: the data set has no split {split!r}. Set its split to one of {', '.join(splits)}."
        )
    # Decoding would load images and audio that nothing here uses, from wherever the rows point.
    return splits[split].decode(False) if splits[split].features else splits[split]


def pinned(source: HubDataset) -> HubDataset:
    """The data set at its branch's current commit, so that every shard is read from what was fingerprinted."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    folder = os.path.abspath(os.path.expanduser(source.name))
    if os.path.isdir(folder):
        return dataclasses.replace(source, name=folder)
    if _COMMIT.fullmatch(source.revision or ""):
        return source
    # `HfApi.dataset_info` makes the same request, but does not retry it.
    revision = f"/revision/{quote(source.revision, safe='')}" if source.revision else ""
    with _loading(source):
        response = http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/datasets/{source.name}{revision}",
            headers=build_hf_headers(),
            timeout=30,
            max_retries=web.RETRIES,
            base_wait_time=web.BACKOFF_SECONDS,
            retry_on_status_codes=web.RETRIED_STATUSES,
        )
        hf_raise_for_status(response)
        return dataclasses.replace(source, revision=response.json()["sha"])


def hub_stamp(source: HubDataset, role: str) -> list[Any]:
    """For a data set that is `pinned`."""
    files = files_under(source.name) if os.path.isdir(source.name) else []
    stamps = [(file.path, file.stamp()) for file in files]
    return [source.name, source.config, source.split or role, source.revision, stamps]


@contextmanager
def _loading(source: HubDataset) -> Iterator[None]:
    """datasets raises many types, from its own code, the Hub client, HTTP and Arrow."""
    try:
        yield
    except (MetalmError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().rstrip(".") or type(error).__name__
        if os.path.isdir(os.path.expanduser(source.name)):
            raise MetalmError(f"{source.name}: datasets cannot load it: {cause}. Try naming its files.") from error
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status not in (None, 401, 404):
            raise MetalmError(
                f"{source.name}: the Hub answered {status}. Try again, or run `hf auth login` for a gated data set."
            ) from error
        raise MetalmError(
            f"{source.name}: no such file or folder, and it did not load from the Hub: {cause}. "
            "Check the name, its config, the connection, and `hf auth login` for a gated data set."
        ) from error
