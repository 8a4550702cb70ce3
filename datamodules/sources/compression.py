"""A file's bytes, decompressed by what they hold and not by what the file is called."""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

# Not zstandard, whose reader takes a truncated file for a finished one.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 1 << 16

_GZIP = b"\x1f\x8b"
_XZ = b"\xfd7zXZ\x00"
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
# The Pile and others are compressed with a longer window than the default allows.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


def decompressed(stream: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes of the content, and a stream of all of it. Nothing seeks, so pipes and HTTP bodies work."""
    head, stream = _peek(_blocks(stream))
    if head.startswith(_GZIP):
        return _peek(_blocks(gzip.GzipFile(fileobj=stream)))
    if _ZSTD.match(head):
        return _peek(_blocks(zstd.ZstdFile(stream, options=_ZSTD_OPTIONS)))
    if _BZIP2.match(head):
        return _peek(_blocks(bz2.BZ2File(stream)))
    if head.startswith(_XZ):
        return _peek(_blocks(lzma.LZMAFile(stream)))
    return head, stream


def byte_ranges(file: IO[bytes], ranges: list[tuple[int, int]]) -> IO[bytes]:
    """A stream of these ranges of a seekable file, end to end."""

    def blocks() -> Iterator[bytes]:
        for start, stop in ranges:
            file.seek(start)
            for offset in range(start, stop, HEAD_BYTES):
                yield file.read(min(HEAD_BYTES, stop - offset))

    _, stream = _peek(blocks())
    return stream


def _blocks(stream: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    while block := stream.read(HEAD_BYTES):
        yield block


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, IO[bytes]]:
    start = b""
    while len(start) < HEAD_BYTES:
        block = next(blocks, b"")
        if not block:
            break
        start += block
    return start[:HEAD_BYTES], io.BufferedReader(BlockStream(start, blocks), HEAD_BYTES)


class BlockStream(io.RawIOBase):
    """A stream of the block `first`, and then of the blocks of `rest`."""

    def __init__(self, first: bytes, rest: Iterator[bytes]) -> None:
        self._block = memoryview(first)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._block or memoryview(next(self._rest, b""))
        size = min(len(buffer), len(block))
        buffer[:size] = block[:size]
        self._block = block[size:]
        return size
