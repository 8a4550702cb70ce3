"""JSON Lines that appear under their name only when whole."""

import datetime
import gzip
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import orjson

from datamodules.files import whole_file

_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS


@contextmanager
def json_lines(path: str) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Give a function that writes one record. A failure leaves what was at `path` as it was."""
    with ExitStack() as stack:
        stream: Any = stack.enter_context(whole_file(path))
        if path.lower().endswith(".gz"):
            stream = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=3, fileobj=stream, mtime=0))
        elif path.lower().endswith(".zst"):
            import zstandard

            stream = stack.enter_context(zstandard.ZstdCompressor().stream_writer(stream, closefd=False))
        yield lambda record: stream.write(_line(record))


def _line(record: Mapping[str, Any]) -> bytes:
    try:
        return orjson.dumps(record, _plain, _OPTIONS)
    except TypeError:  # An integer beyond 64 bits.
        return json.dumps(record, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    """What Parquet and data sets can hold, and JSON cannot."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, float):  # orjson takes no subclass of it.
        return float(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.tolist() if hasattr(value, "tolist") else str(value)
