"""Find an example's texts and label in a record, a headerless table, or two line-aligned files."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from datamodules.errors import MetalmError, RecordError
from datamodules.metadata.document import as_text, follow, read_text
from datamodules.sources import BadRecord, ReadOptions, Record, Source, read_records
from datamodules.sources.extensions import format_by_extension
from datamodules.sources.files import find_files
from datamodules.sources.hub import is_hub_name
from datamodules.sources.records import loose_name
from datamodules.sources.shards import Shard
from datamodules.store.corpus import Corpus, LabelSet, Texts

# Pieces of fixed text, each with the field that follows it.
Template = tuple[tuple[str, str | None], ...]
_ReadLines = Callable[[], Iterator[Record | BadRecord]]

UNLABELLED = "-1"
# Fixed text, up to a doubled brace, a field's name in braces, or the end.
# As in `str.format`, a last colon is no part of the name.
_PIECE = re.compile(r"([^{}]*)(?:(\{\{|\}\})|\{([^{}:][^{}]*?):?\}|\Z)")
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0*")


def field_template(name: str) -> Template:
    """The template that is one field, with no text around it."""
    return (("", name),)


def parse_template(setting: str, template: str) -> Template:
    """A name may hold `:` and `!`. `str.format` would take `dc:title` for `dc`, with a format.

    >>> parse_template("data.input_template", "title: {dc:title}?")
    (('title: ', 'dc:title'), ('?', None))
    """
    matches = [match for match in _PIECE.finditer(template) if match[0]]
    pieces = tuple((match[1] + (match[2] or "")[:1], match[3]) for match in matches)
    names = [name for _, name in pieces if name]
    has_stray_brace = "".join(match[0] for match in matches) != template
    has_json = any('":' in name for name in names)
    if names and not has_stray_brace and not has_json:
        return pieces
    raise MetalmError(
        f"{setting} is {template!r}. Name each field in braces, as in 'question: {{question}}', "
        "and double a brace that is text."
    )


def label_text(label: str) -> str:
    """A spreadsheet saves the label 1 as 1.0.

    >>> [label_text(label) for label in ("1.0", " yes ", "007", "1.5")]
    ['1', 'yes', '007', '1.5']
    """
    whole = _WHOLE_FLOAT.fullmatch(label.strip())
    return whole[1] if whole else label.strip()


@dataclass(frozen=True, kw_only=True)
class Fields:
    """Where a record has the parts of an example."""

    first: Template
    second: Template | None = None
    label: str | None = None
    numeric: bool = False
    multi_label: bool = False
    second_is_answer: bool = False  # The second text is a target, which test data may lack.
    no_label: tuple[str, ...] = ("",)  # Values that count as a missing label. Only test data may have them.
    unlabelled: tuple[str, ...] = ()  # Labels that say "none" on purpose. Such an example is left out of training.
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # Another name that a field may go by.
    headerless: tuple[str, ...] = ()  # The columns of a TSV file whose first line names no field.

    @property
    def names(self) -> list[str]:
        pieces = self.first + (self.second or ())
        named = [name for _, name in pieces if name]
        if self.label:
            named.append(self.label)
        return named + [self.aliases[name] for name in named if name in self.aliases]


@dataclass(frozen=True, kw_only=True)
class PairedCorpus(Corpus):
    """Test data may lack its answers, so that it can be predicted."""

    fields: Fields
    paired: ClassVar[bool] = True

    @property
    def text_fields(self) -> list[str]:
        return self.fields.names

    def settings(self) -> list[Any]:
        return [dataclasses.astuple(self.options), dataclasses.asdict(self.fields), self.role == "test"]

    def records(self, shard: Shard, other_fields: Sequence[str] = ()) -> Iterator[Record | BadRecord]:
        if self.aligned is not None:
            return self._aligned_records(
                *(functools.partial(side.records, self._by_line, ()) for side in shard.members)
            )
        return super().records(shard, other_fields)

    def all_records(self) -> Iterator[Record | BadRecord]:
        if self.aligned is not None:
            return self._aligned_records(
                *(functools.partial(self._lines, side) for side in (self.source, self.aligned))
            )
        return read_records(self.source, self.options, split=self.role, expected=self.text_fields)

    def with_columns(self) -> "PairedCorpus":
        """The same corpus, with names for the columns of a TSV file that has no header."""
        return self if self.aligned is not None else dataclasses.replace(self, options=self._table_options())

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        layout = self.fields
        is_test = self.role == "test"
        second = None
        if layout.second and not (is_test and layout.second_is_answer and self._lacks(fields, layout.second)):
            second = self._fill(layout.second, fields)
        label: str | float | None
        if not layout.label or (is_test and self._lacks(fields, field_template(layout.label))):
            label = None
        elif layout.multi_label:
            label = self._label_set(fields, layout.label)
        else:
            label = self._label(fields, layout.label, optional=is_test)
        return Texts(self._fill(layout.first, fields), second, label)

    def _label_set(self, fields: Mapping[str, Any], name: str) -> LabelSet:
        """From a list, a list in JSON, or text with commas. An empty one is an example with no label."""
        given = fields[name] if name in fields else follow(fields, name)
        if not isinstance(given, list):
            text = self._read(fields, name).strip()
            try:
                given = json.loads(text) if text.startswith("[") else text.split(",")
            except (ValueError, RecursionError):
                raise RecordError(f"the labels {text!r:.60} are not JSON. Write them as a,b.") from None
        if any(isinstance(label, list | dict | bool) or label is None for label in given):
            raise RecordError(f"the labels {given!r:.60} are not all names or numbers.")
        texts = [label_text(as_text(each)) for each in given]
        labels = [text for text in texts if text]
        if len(set(labels)) < len(labels):
            raise RecordError(f"the labels {given!r:.60} repeat. List the classes that apply, not a 0 or 1 for each.")
        return LabelSet.of(labels)

    def _label(self, fields: Mapping[str, Any], name: str, optional: bool) -> str | float | None:
        if isinstance(fields.get(name), list):
            raise RecordError(f"the field {name!r} holds a list. For several labels, set data.multi_label=true.")
        text = label_text(self._read(fields, name))
        if text in self.fields.no_label:
            if optional:
                return None
            raise RecordError(f"there is no label in the field {self.fields.label!r}.")
        if text in self.fields.unlabelled:
            return None
        if not self.fields.numeric:
            return text
        with contextlib.suppress(ValueError):
            number = float(text)
            if math.isfinite(number):
                return number
        raise RecordError(f"the label {text!r:.40} is not a number, and the task is regression.")

    def _fill(self, template: Template, fields: Mapping[str, Any]) -> str:
        return "".join(text + (self._read(fields, name) if name else "") for text, name in template)

    def _read(self, fields: Mapping[str, Any], name: str) -> str:
        alias = self.fields.aliases.get(name)
        if name not in fields and alias is not None and alias in fields:
            return read_text(fields, alias)
        return read_text(fields, name)

    def _lacks(self, fields: Mapping[str, Any], template: Template) -> bool:
        """Whether the record has no value for one of the template's fields, under its name or its alias."""
        for _, name in template:
            if not name:
                continue
            alias = self.fields.aliases.get(name, name)
            if follow(fields, name) is None and fields.get(alias) is None:
                return True
        return False

    @property
    def _by_line(self) -> ReadOptions:
        return ReadOptions(format="text", encoding=self.options.encoding, documents="line")

    def _lines(self, source: Source) -> Iterator[Record | BadRecord]:
        return read_records(source, self._by_line, split=self.role)

    def _aligned_records(self, read_inputs: _ReadLines, read_targets: _ReadLines) -> Iterator[Record | BadRecord]:
        # Counted first: with data.max_documents the ends of the files are never reached.
        inputs = sum(1 for _ in read_inputs())
        targets = sum(1 for _ in read_targets())
        if inputs != targets:
            raise MetalmError(
                f"data.{self.role} has {inputs:,} lines and data.{self.role}_target has {targets:,}. "
                "Blank lines at the end do not count. Give files whose lines answer each other, one for one."
            )
        for first, second in zip(read_inputs(), read_targets(), strict=True):
            if isinstance(first, Record) and isinstance(second, Record):
                texts = (first.fields["text"], second.fields["text"])
                yield Record(first.place, dict(zip(self.fields.headerless, texts, strict=True)))
            else:
                yield first if isinstance(first, BadRecord) else second

    def _table_options(self) -> ReadOptions:
        columns = self.fields.headerless
        options = self.options
        if not columns or options.columns or not self._is_tsv():
            return options
        lines = (line.fields["text"] for line in self._lines(self.source) if isinstance(line, Record))
        first_line = next((line for line in lines if line), "")
        cells = first_line.split(options.delimiter or "\t")
        named = {loose_name(cell.strip('"')) for cell in cells} & set(map(loose_name, self.fields.names))
        # One field's name beside a cell of prose is no header, but an answer that happens to be the word "text".
        has_prose = any(" " in cell.strip() for cell in cells)
        if len(named) > 1 or (named and not has_prose):
            return options
        if named:
            warnings.warn(
                f"data.{self.role}: the first line, {cells!r:.80}, is read as an example. "
                "If it is a header, list its names in data.read.columns.",
                stacklevel=1,
            )
        if self.role == "test":
            columns = columns[: len(cells)]  # Test data may lack the column of answers.
        return dataclasses.replace(options, columns=columns)

    def _is_tsv(self) -> bool:
        paths: list[Any] = self.source if isinstance(self.source, list) else [self.source]
        if not paths or not all(isinstance(path, str | os.PathLike) and not is_hub_name(str(path)) for path in paths):
            return False
        if self.options.format:
            return self.options.format == "tsv"
        files = find_files(paths, self.options, self.role)
        return format_by_extension(files[0].name) == "tsv"
