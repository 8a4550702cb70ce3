"""From bytes to lines: byte-order marks, encodings and line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from datamodules.errors import MetalmError, log
from datamodules.sources.compression import HEAD_BYTES
from datamodules.sources.records import MAX_RECORD_CHARACTERS, is_unicode, mend_surrogates, too_large

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_ENCODED_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
_MULTIBYTE = re.compile("[^\x00-\x7f\udc80-\udcff]")
_WESTERN = "cp1252"


class DamagedLine(str):
    """A line with bytes that its file's encoding does not allow."""

    cause: str


class TextFile:
    """A file's text, to be read once, by lines or by blocks. `head` is its beginning, for telling the format."""

    def __init__(self, name: str, head: bytes, stream: IO[bytes], encoding: str | None) -> None:
        self.name = name
        stated = next((marked for mark, marked in _MARKS if head.startswith(mark)), encoding)
        found = codecs.lookup(stated or _unmarked_encoding(head)).name
        if not stated and not found.startswith("utf"):
            _warn(name, found)
        # Windows-1252 is decoded line by line, since it is often joined to UTF-8, or follows pages of ASCII.
        # None until the first byte beyond ASCII settles it.
        self._is_western: bool | None = not stated and found == _WESTERN
        if not stated and found == "utf-8" and head.isascii():
            self._is_western = None
        self._encoding = "utf-8" if self._is_western else found
        self._wide = self._encoding.startswith(("utf-16", "utf-32"))
        errors = "surrogatepass" if self._wide else "surrogateescape"
        sample = codecs.getincrementaldecoder(found)(errors).decode(head)
        # A lone CR ends lines only where it is the rule. Elsewhere it is text, like U+2028 and the form feed.
        old_mac = "\r\n" not in sample and sample.count("\r") > sample.count("\n")
        self.head = sample.replace("\r\n", "\n").replace("\r", "\n" if old_mac else "\r").lstrip("\ufeff")
        self._stream = io.TextIOWrapper(stream, self._encoding, errors, newline=None if old_mac else "\n")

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
            yield line if line.isascii() else self._checked(line.lstrip("\ufeff"), number)

    def read(self, size: int, line: int) -> str:
        """The next `size` characters, which start on `line`."""
        block = self._stream.read(size)
        checked = block if block.isascii() else self._checked(block, line)
        if isinstance(checked, DamagedLine):
            raise self.refusal(checked, line + _lines_before_damage(block))
        return checked

    def refusal(self, damaged: DamagedLine, line: int) -> MetalmError:
        return MetalmError(f"{self.name}, line {line}: {damaged.cause}. Mend the file, or set data.read.encoding.")

    def _checked(self, text: str, line: int) -> str:
        if is_unicode(text):
            if self._is_western is None and not text.isascii():
                self._is_western = False
            return text
        if self._wide:
            return mend_surrogates(text)
        raw = text.encode("utf-8", "surrogateescape")
        try:
            return mend_surrogates(raw.decode("utf-8", "surrogatepass"))
        except UnicodeDecodeError as error:
            cause = f"byte 0x{raw[error.start]:02X} is not valid {self._encoding.removesuffix('-sig').upper()}"
        if self._is_western is None and _is_mostly_utf8(text[: 16 * HEAD_BYTES]):
            self._is_western = False
        if self._is_western is False:
            damaged = DamagedLine(mend_surrogates(text))
            damaged.cause = cause
            return damaged
        western = raw.decode(_WESTERN, "replace")
        place = f"{self.name}, line {line + _lines_before_damage(text)}"
        looks_western = self._is_western or western == raw.decode(_detect(raw) or "ascii", "replace")
        if not looks_western or "\ufffd" in western:
            raise MetalmError(
                f"{place}: {cause}, and the text does not look like Windows-1252. "
                "Set data.read.encoding (cp1252, cp1251, shift_jis, ...), or save the file as UTF-8."
            )
        if self._is_western is None:
            _warn(place, _WESTERN)
            self._is_western = True
        return western


def _warn(place: str, encoding: str) -> None:
    shown = re.sub(r"^cp(?=125)", "Windows-", encoding)
    log.warning("%s: not UTF-8; reading it as %s. If that is wrong, set data.read.encoding.", place, shown)


def _unmarked_encoding(head: bytes) -> str:
    """chardet would take UTF-8 with one stray byte for an older encoding, and ASCII for what HTML in it declares."""
    sample = _ENCODED_SURROGATE.sub(b"", head).decode("utf-8", "surrogateescape")
    # UTF-16 and ISO-2022 can be valid UTF-8 too.
    has_other_signs = head.count(0) > max(2, len(head) / 16) or (head.isascii() and b"\x1b$" in head)
    if not has_other_signs and (sample.isascii() or _is_mostly_utf8(sample)):
        return "utf-8"
    found = _detect(head) or "ascii"
    # What passes for UTF-32 without a mark is an array of token ids.
    return "utf-8" if found.startswith(("ascii", "utf-32")) else found


def _detect(data: bytes) -> str | None:
    import chardet

    found = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True)["encoding"]
    return found and codecs.lookup(found).name


def _is_mostly_utf8(sample: str) -> bool:
    return not sample.isascii() and len(_MULTIBYTE.findall(sample)) >= len(_ESCAPED_BYTE.findall(sample))


def _lines_before_damage(text: str) -> int:
    damage = _ESCAPED_BYTE.search(text)
    return text.count("\n", 0, damage.start()) if damage else 0
