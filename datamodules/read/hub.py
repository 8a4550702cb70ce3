"""Sources that are not files: lists of dicts, `datasets` objects, and data sets streamed from the Hub."""

import dataclasses
import itertools
import os
import pickle
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

import orjson
import xxhash

from datamodules.errors import MetalmError
from datamodules.read import web
from datamodules.read.files import SourceFile, files_under
from datamodules.read.options import HubDataset, format_by_extension
from datamodules.read.records import (
    MAX_RECORD_CHARACTERS,
    TOO_DEEP,
    BadRecord,
    Part,
    Record,
    is_too_deep,
    mend,
    restorer,
    too_large,
)

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

_HUB_NAME = re.compile(r"([A-Za-z0-9][\w\-.]*)/[\w\-.]+")
_COMMIT = re.compile(r"[0-9a-f]{40}")


class NoSuchSplit(MetalmError):
    """A Hub data set lacks the split that was asked for."""


def checked_rows(source: Any) -> Iterable[Any]:
    """The rows of a Python object, or the reason why it has none to give."""
    type_name = type(source).__name__
    if isinstance(source, Mapping):
        raise MetalmError(
            f"The source is a {type_name} of {reprlib.repr(list(source))}. Pass one split, or a list of dicts."
        )
    if isinstance(source, Iterator):
        raise MetalmError(
            f"The source is a {type_name}, which can be read only once. Pass a list, or an IterableDataset."
        )
    if type_name == "DataFrame":
        raise MetalmError('The source is a DataFrame. Pass frame.to_dict("records").')
    if not isinstance(source, Iterable) or isinstance(source, bytes | set):
        raise MetalmError(f"The source is of type {type_name}. Pass a path, a Hub name, a Dataset or a list of dicts.")
    # The torch and numpy formats would turn offsets and labels into tensors.
    formatted = _is_dataset(source) and getattr(source, "format", {}).get("type") not in (None, "custom")
    return source.with_format(None) if formatted else source  # type: ignore[attr-defined]


def read_rows(rows: Iterable[Any], name: str) -> Iterator[Record | BadRecord]:
    features = getattr(rows, "features", None) if _is_dataset(rows) else None
    restore = restorer(features.arrow_schema, decodes_json=True) if features else None
    for number, row in enumerate(map(restore, rows) if restore else rows, 1):
        place = f"{name}, row {number}"
        if not isinstance(row, Mapping):
            yield BadRecord(place, f"the record is of type {type(row).__name__}, not a dict", reprlib.repr(row))
        elif is_too_deep(row):
            yield BadRecord(place, TOO_DEEP, reprlib.repr(row))
        elif sum(len(value) for value in row.values() if isinstance(value, str)) > MAX_RECORD_CHARACTERS:
            raise too_large(place)
        else:
            yield Record(place, mend(row))


class RowsStamp(NamedTuple):
    """What rows were when they were listed."""

    digest: str
    limit: int | None = None  # The digest covers only so many.
    is_of_content: bool = True


def rows_stamp(rows: Any, limit: int | None = None) -> RowsStamp:
    """A hash of the first `limit` rows. Only a `Dataset` on disk, which no code changes as it is read, is not read."""
    if _is_dataset(rows) and getattr(rows, "cache_files", None) and rows.format["type"] is None:
        files = [SourceFile(file["filename"], file["filename"]) for file in rows.cache_files]
        recipe = [rows._fingerprint, rows.features, [(file.identity, file.stamp()) for file in files]]
        return RowsStamp(xxhash.xxh3_128_hexdigest(ascii(recipe).encode()), is_of_content=False)
    digest = _new_digest(rows)
    for record in itertools.islice(read_rows(rows, "the data"), limit):
        digest.update(_serialised(record))
    return RowsStamp(digest.hexdigest(), limit)


def read_stamped(rows: Iterable[Any], name: str, stamp: RowsStamp) -> Iterator[Record | BadRecord]:
    """The rows that the stamp covers. If they are not as they were, an error comes in place of the last."""
    records = itertools.islice(read_rows(rows, name), stamp.limit)
    digest = _new_digest(rows)
    held: list[Record | BadRecord] = []
    for record in records:
        if stamp.is_of_content:
            digest.update(_serialised(record))
        yield from held
        held = [record]
    if (digest.hexdigest() if stamp.is_of_content else rows_stamp(rows).digest) != stamp.digest:
        raise MetalmError(
            f"{name}: the rows changed between one reading and the next. "
            "Seed whatever draws or shuffles them, or pass them as a list."
        )
    yield from held


def _is_dataset(rows: object) -> bool:
    return any(base.__module__.startswith("datasets.") for base in type(rows).__mro__)


def _new_digest(rows: Any) -> xxhash.xxh3_128:
    """The same numbers are other data under other features, such as the names of classes."""
    return xxhash.xxh3_128(ascii(getattr(rows, "features", None)).encode())


def _serialised(record: Record | BadRecord) -> bytes:
    content = record.fields if isinstance(record, Record) else record.cause
    try:
        return orjson.dumps(content, _plain, orjson.OPT_NON_STR_KEYS)
    except TypeError:  # An integer beyond 64 bits, a key that JSON cannot spell, or an object that does not pickle.
        return _ADDRESS.sub("", ascii(content)).encode()


def _plain(value: Any) -> Any:
    """An object's `repr` may leave out its content, and may hold its address."""
    return value.tolist() if hasattr(value, "tolist") else xxhash.xxh3_128_hexdigest(pickle.dumps(value))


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
        raise NoSuchSplit(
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
