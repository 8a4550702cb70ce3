"""From a file's bytes to lines of text. Compression is recognised by the bytes, and not by the file's name."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

from datamodules.read.records import MAX_RECORD_CHARACTERS, is_unicode, mend_surrogates, too_large

# Not zstandard, whose reader takes a truncated file for a finished one.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# The little-endian mark of UTF-32 starts with that of UTF-16, so it comes first.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
BYTE_ORDER_MARKS = tuple(_MARKED_ENCODINGS)
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")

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


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names."""
    return next((encoding for mark, encoding in _MARKED_ENCODINGS.items() if head.startswith(mark)), None)


class DamagedLine(str):
    """Text with bytes that its file's encoding does not allow."""

    cause: str
    lines_before: int  # Those of this text that come before the first such byte.


class TextFile:
    """A file's text, to be read once, by lines or by blocks. `head` is its beginning, for telling the format."""

    def __init__(self, name: str, head: bytes, stream: IO[bytes], encoding: str | None) -> None:
        self.name = name
        encoding = marked_encoding(head) or encoding or "utf-8"
        self._encoding = codecs.lookup(encoding).name
        self._wide = self._encoding.startswith(("utf-16", "utf-32"))
        errors = "surrogatepass" if self._wide else "surrogateescape"
        sample = codecs.getincrementaldecoder(encoding)(errors).decode(head)
        # A lone CR ends lines only in a file where most lines end so. Elsewhere it is text, like U+2028 and form feed.
        old_mac = "\r\n" not in sample and sample.count("\r") > sample.count("\n")
        line_end = "\r" if old_mac else "\r\n"
        self.head = sample.replace(line_end, "\n").lstrip("\ufeff")
        self._stream = io.TextIOWrapper(stream, encoding, errors, newline=None if old_mac else "\n")

    def lines(self, remedy: str = "Split it into smaller records.") -> Iterator[str]:
        """Each line, ending in LF unless it is the last."""
        number = 0
        while line := self._stream.readline(MAX_RECORD_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_RECORD_CHARACTERS:
                raise too_large(f"{self.name}, line {number}", remedy)
            if line.endswith("\r\n"):
                line = line[:-2].rstrip("\r") + "\n"
            # Files joined with cat keep their byte-order marks.
            yield line if line.isascii() else self.checked(line.lstrip("\ufeff"))

    def read(self, size: int) -> str:
        """The next `size` characters, which the caller passes through `checked`."""
        return self._stream.read(size)

    def checked(self, text: str) -> str:
        """The text without surrogates, as a `DamagedLine` if any of them stands for a byte that was not decoded."""
        if is_unicode(text):
            return text
        if self._wide:
            return mend_surrogates(text)
        raw = text.encode("utf-8", "surrogateescape")
        try:
            return mend_surrogates(raw.decode("utf-8", "surrogatepass"))
        except UnicodeDecodeError as error:
            byte = raw[error.start]
        damaged = DamagedLine(mend_surrogates(text))
        encoding = self._encoding.removesuffix("-sig").upper()
        damaged.cause = (
            f"byte 0x{byte:02X} is not valid {encoding} "
            "(save the file as UTF-8, or set data.read.encoding: cp1252 is Excel's usual one)"
        )
        damaged.lines_before = _ESCAPED_BYTE.split(text, maxsplit=1)[0].count("\n")
        return damaged
