"""Plain text, as one document or as one per line or paragraph."""

import io
from collections.abc import Iterator

from datamodules.sources.decoding import DamagedLine, TextFile
from datamodules.sources.options import TextUnit
from datamodules.sources.records import MAX_RECORD_CHARACTERS, BadRecord, Record, too_large

_SPLIT_IT = "Split the file, or set data.read.documents to line or paragraph."


def read_plain_text(file: TextFile, unit: TextUnit) -> Iterator[Record | BadRecord]:
    readers = {"file": _whole, "line": _lines, "paragraph": _paragraphs}
    return readers[unit](file)


def _whole(file: TextFile) -> Iterator[Record | BadRecord]:
    blocks = []
    size = 0
    while block := file.read(1 << 20):
        blocks.append(block)
        size += len(block)
        if size > MAX_RECORD_CHARACTERS:
            raise too_large(file.name, _SPLIT_IT)
    text = file.checked("".join(blocks))
    if isinstance(text, DamagedLine):
        yield _document(file, text.lines_before + 1, text, text.cause)
    else:
        # Editors differ on whether a file ends with a newline, and the document should not.
        yield Record(file.name, {"text": text.lstrip("\ufeff").replace("\r\n", "\n").strip("\n")})


def _lines(file: TextFile) -> Iterator[Record | BadRecord]:
    """Blank lines before the last text are records too, so that line-aligned files stay aligned."""
    last = 0
    for number, line in enumerate(file.lines(), 1):
        if not line or line.isspace():
            continue
        for blank in range(last + 1, number):
            yield Record(f"{file.name}, line {blank}", {"text": ""})
        last = number
        yield _document(file, number, line, line.cause if isinstance(line, DamagedLine) else None)


def _paragraphs(file: TextFile) -> Iterator[Record | BadRecord]:
    paragraph = io.StringIO()
    first = 0  # The number of the paragraph's first line, or 0 between paragraphs.
    damage = None
    for number, line in enumerate(file.lines(), 1):
        if line and not line.isspace():
            first = first or number
            if isinstance(line, DamagedLine):
                damage = line.cause
            paragraph.write(line)
            if paragraph.tell() > MAX_RECORD_CHARACTERS:
                raise too_large(f"{file.name}, line {first}", "Set data.read.documents=line, or add blank lines.")
        elif first:
            yield _document(file, first, paragraph.getvalue(), damage)
            paragraph = io.StringIO()
            first = 0
            damage = None
    if first:
        yield _document(file, first, paragraph.getvalue(), damage)


def _document(file: TextFile, line: int, text: str, damage: str | None) -> Record | BadRecord:
    place = f"{file.name}, line {line}"
    text = text.removesuffix("\n")
    return BadRecord(place, damage, text) if damage else Record(place, {"text": text})
