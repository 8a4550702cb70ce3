"""JSON Lines, JSON arrays and indented JSON, told apart by content since their names often mislead.

ijson is not used for arrays: it refuses NaN and long integers, which Python writes, and names no line.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from datamodules.errors import MetalmError
from datamodules.read.decoding import DamagedLine, TextFile
from datamodules.read.records import (
    MAX_RECORD_CHARACTERS,
    MAX_RECORD_VALUES,
    TOO_DEEP,
    TOO_MANY_VALUES,
    BadRecord,
    Record,
    is_too_deep,
    mend,
    too_large,
)

# Slower than orjson, but it takes what Python writes and orjson refuses: NaN and lone surrogates.
_LENIENT = json.JSONDecoder(strict=False)
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_INDENTED = re.compile(r'\s*\{(?:[^\n]*[,{\[])?[ \t]*\n\s*"')
_ARRAY_THEN_OBJECTS = re.compile(r"\s*\[[^\n]*\][ \t]*\n\s*\{")
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}
_BLOCK = 1 << 18


def read_json(file: TextFile, expected: Sequence[str]) -> Iterator[Record | BadRecord]:
    is_array = _is_array(file.head)
    records = _read_lines(file) if is_json_lines(file.head) else _read_values(file)
    first = next(records, None)
    if first is None:
        return
    if isinstance(first, Record) and not is_array:
        key = _wrapped_under(first, expected)
        if key:
            # Only a file's sole object is a wrapper. If another follows, both are records.
            second = next(records, None)
            if second is None:
                for number, value in enumerate(first.fields[key], 1):
                    yield Record(f"{file.name}, record {number} of {key!r}", value)
                return
            yield first
            first = second
    yield first
    yield from records


def is_json_lines(head: str) -> bool:
    return not _is_array(head) and not _INDENTED.match(head)


def _is_array(head: str) -> bool:
    return head.lstrip().startswith("[") and not _ARRAY_THEN_OBJECTS.match(head)


def _wrapped_under(record: Record, expected: Sequence[str]) -> str | None:
    """The one key that holds the records, in an export such as {"version": 1, "data": [...]}."""
    names = {expected[0], expected[0].split(".")[0]} if expected else set()
    if not names or names & record.fields.keys():
        return None
    keys = [
        key
        for key, value in record.fields.items()
        if isinstance(value, list)
        and all(isinstance(item, dict) for item in value)
        and any(names & item.keys() for item in value)
    ]
    return keys[0] if len(keys) == 1 else None


def _read_lines(file: TextFile) -> Iterator[Record | BadRecord]:
    for number, line in enumerate(file.lines(), 1):
        # Ctrl-Z is how DOS programs end a file.
        if line and not line.isspace() and line != "\x1a":
            yield parse_line(f"{file.name}, line {number}", line)


def parse_line(place: str, line: str) -> Record | BadRecord:
    if isinstance(line, DamagedLine):
        return BadRecord(place, line.cause, line.rstrip("\n"))
    if _has_too_many_values(line):
        return BadRecord(place, TOO_MANY_VALUES, line.rstrip("\n"))
    try:
        return _record(place, orjson.loads(line), line)
    except orjson.JSONDecodeError:
        line = line.rstrip("\n")
    try:
        return _record(place, _LENIENT.decode(line), line, needs_mending=True)
    except RecursionError:
        return BadRecord(place, TOO_DEEP, line)
    except ValueError as error:
        return BadRecord(place, _syntax_error(error, with_column=True), line)


def _record(place: str, value: Any, raw: str, *, needs_mending: bool = False) -> Record | BadRecord:
    if not isinstance(value, dict):
        return BadRecord(place, f"the record is {_KINDS.get(type(value), 'a number')}, not an object", raw.rstrip("\n"))
    if is_too_deep(value, from_json=True):
        return BadRecord(place, TOO_DEEP, raw.rstrip("\n"))
    return Record(place, mend(value) if needs_mending else value)


def _syntax_error(error: ValueError, *, with_column: bool = False) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "the JSON holds a number with thousands of digits"
    what = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    column = f" at column {error.colno}" if with_column else ""
    return f"the JSON is broken ({what}{column})"


def _has_too_many_values(text: str) -> bool:
    """Count before parsing, since parsing is what takes the memory."""
    if len(text) <= MAX_RECORD_VALUES or sum(map(text.count, ",[{")) <= MAX_RECORD_VALUES:
        return False
    values = start = 0
    for string in _STRING.finditer(text):
        between = text[start : string.start()]
        start = string.end()
        separators = between.count(",") + between.count("[") + between.count("{")
        if separators:
            values += separators
        elif ":" not in between:
            # A string with no comma before it counts as well, or a line of bare strings would be scanned to its end.
            values += 1
        if values > MAX_RECORD_VALUES:
            return True
    return values + sum(text.count(mark, start) for mark in ",[{") > MAX_RECORD_VALUES


def _read_values(file: TextFile) -> Iterator[Record | BadRecord]:
    """The items of top-level arrays, and top-level objects, one at a time however the lines fall."""
    cursor = _Cursor(file)
    number = 0
    while mark := cursor.peek():
        if mark != "[":
            number += 1
            yield cursor.record(number)
            continue
        cursor.advance(1)
        while cursor.peek() not in ("]", ""):
            number += 1
            yield cursor.record(number)
            if cursor.peek() == ",":
                cursor.advance(1)
            elif cursor.peek() not in ("]", ""):
                raise cursor.broken(f"the JSON is broken (no comma after record {number})")
        if not cursor.peek():
            raise cursor.broken("the file ends before its array is closed")
        cursor.advance(1)


class _Cursor:
    """A position in a file, with just enough text in memory to parse the value there."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not a space; empty at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self.advance(space.end() - self._at if space else 0)
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def record(self, number: int) -> Record | BadRecord:
        while True:
            try:
                value, end = _LENIENT.raw_decode(self._text, self._at)
                # A number may go on in the next block.
                if isinstance(value, dict) or end < len(self._text) - 2 or not self._extend():
                    break
            except RecursionError:
                raise self.broken(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (maybe_cut and self._extend()):
                    self.advance(error.pos - self._at)
                    raise self.broken(_syntax_error(error)) from None
            except ValueError as error:
                raise self.broken(_syntax_error(error)) from None
        place = f"{self._file.name}, line {self._line}, record {number}"
        raw = self._text[self._at : end]
        self.advance(end - self._at)
        checked = self._file.checked(raw)
        return _record(place, value, raw, needs_mending=True) if checked is raw else parse_line(place, checked)

    def broken(self, cause: str) -> MetalmError:
        # Unlike in JSON Lines, there is no telling where the next record starts.
        return MetalmError(
            f"{self._file.name}, line {self._line}: {cause}. Mend the file; it cannot be read past here."
        )

    def _extend(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_RECORD_CHARACTERS:
            raise too_large(f"{self._file.name}, line {self._line}", "Save the records as JSON Lines, or split them.")
        # Doubling keeps the repeated parsing of one long record linear.
        size = min(max(_BLOCK, held), MAX_RECORD_CHARACTERS + 1 - held)
        block = self._file.read(size)
        if block:
            self._text = self._text[self._at :] + block
            self._at = 0
            if _has_too_many_values(self._text):
                raise self.broken(TOO_MANY_VALUES)
        return bool(block)
