"""From bytes to lines of text."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

import chardet

from datamodules.errors import MetalmError, log
from datamodules.sources.records import MAX_RECORD_CHARACTERS, is_unicode, mend_surrogates, too_large

BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_LIKE_TOKEN_IDS = ("utf-32-le", "utf-32-be")  # What passes for UTF-32 without a mark is an array of integers.
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class DamagedLine(str):
    """A line with bytes that its file's encoding does not allow."""

    cause: str


class TextFile:
    """A file's text, to be read once, by lines or by blocks. `head` is its beginning, for telling the format."""

    def __init__(self, name: str, head: bytes, stream: IO[bytes], encoding: str | None) -> None:
        self.name = name
        if encoding is None or head.startswith(BYTE_ORDER_MARKS):
            encoding = _detect_encoding(name, head)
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
            yield line if line.isascii() else self._checked(line.lstrip("\ufeff"))

    def read(self, size: int, line: int) -> str:
        """The next `size` characters, which start on `line`."""
        block = self._stream.read(size)
        checked = block if block.isascii() else self._checked(block)
        if isinstance(checked, DamagedLine):
            line += _ESCAPED_BYTE.split(block, maxsplit=1)[0].count("\n")
            raise MetalmError(f"{self.name}, line {line}: {checked.cause}. Mend the file.")
        return checked

    def _checked(self, text: str) -> str:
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
        damaged.cause = f"byte 0x{byte:02X} is not valid {encoding} (for another encoding, set data.read.encoding)"
        return damaged


def _detect_encoding(name: str, head: bytes) -> str:
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(head, encoding_era=era, prefer_superset=True, exclude_encodings=_LIKE_TOKEN_IDS)["encoding"]
    # A head of plain ASCII fits most encodings, and what follows it is usually UTF-8.
    if found is None or head.decode(found, "replace") == head.decode("utf-8", "replace"):
        return "utf-8"
    if not found.lower().startswith("utf"):
        log.warning("%s: not UTF-8; reading it as %s. If that is wrong, set data.read.encoding.", name, found)
    return found
