"""Find an example's texts and label in a record, a headerless table, or two line-aligned files."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.errors import MetalmError, RecordError
from datamodules.metadata.document import as_text, follow, read_text
from datamodules.read.options import CorpusOptions, ReadOptions
from datamodules.read.records import BadRecord, ClassNumber, Float32, Record
from datamodules.read.shards import Shard
from datamodules.store.text import Corpus, Texts, TextWriter
from datamodules.tasks.pairs.cutting import LabelSet, MaybeFlags, MaybeUnlabelled, PairWriter

# Pieces of fixed text, each with the field that follows it.
Template = tuple[tuple[str, str | None], ...]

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


def split_as_words(label: str) -> list[str]:
    """Spaces and slashes occur within names too, so they separate only labels that are listed."""
    return re.split(r"[\s/]+", label.strip())


def _class_name(number: str, names: tuple[str, ...]) -> str:
    if not number.isdecimal() or int(number) >= len(names):
        raise RecordError(f"the label is {number}, and its column names {len(names)} classes.")
    return names[int(number)]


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
    classes: tuple[str, ...] = ()  # Those that the user listed, sorted.
    # Runs of data orders 1 and 2 resume with their own classes: numbers for names, and only commas between labels.
    literal_labels: bool = False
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
    keeps_empty_texts = True

    @property
    def text_fields(self) -> list[str]:
        return self.fields.names

    def settings(self) -> list[Any]:
        return [dataclasses.astuple(self.options), dataclasses.asdict(self.fields), self.role == "test"]

    def writer_class(self) -> type[TextWriter]:
        return PairWriter

    def records(self, shard: Shard, other_fields: Sequence[str] = ()) -> Iterator[Record | BadRecord]:
        if self.aligned is not None:
            return self._aligned_records(*shard.members)
        return super().records(shard, other_fields)

    def with_columns(self) -> "PairedCorpus":
        """The same corpus, with names for the columns of a TSV file that has no header."""
        options = dataclasses.replace(CorpusOptions.of(self.options), default_columns=self.fields.headerless)
        return dataclasses.replace(self, options=options)

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        layout = self.fields
        is_test = self.role == "test"
        second = None
        if layout.second and layout.second_is_answer:
            second = self._target(layout.second, fields)
        elif layout.second:
            second = self._fill(layout.second, fields)
        first = self._fill(layout.first, fields)
        if not layout.label or (is_test and self._lacks(fields, field_template(layout.label))):
            return Texts(first, second)
        raw_label = self._value(fields, layout.label)
        number = raw_label[0] if isinstance(raw_label, list) and raw_label else raw_label
        names = number.names if isinstance(number, ClassNumber) and not layout.literal_labels else ()
        if layout.multi_label:
            if not isinstance(raw_label, list):
                raw_label = [raw_label] if names else self._split(self._read(fields, layout.label))
            return Texts(first, second, self._label_set(raw_label, names), names)
        if isinstance(raw_label, list):
            raise RecordError(
                f"the field {layout.label!r} holds a list. For several labels, set data.multi_label=true."
            )
        if isinstance(raw_label, Float32) and layout.numeric and layout.literal_labels:
            text = str(float(np.float32(raw_label)))  # Such a run's digest of its labels has all the digits.
        else:
            text = label_text(self._read(fields, layout.label))
        return Texts(first, second, self._label(text, names), names)

    def _split(self, text: str) -> list[Any]:
        """Several labels, from a list in JSON or from text with `,`, `;` or `|` between them."""
        if text.lstrip().startswith("["):
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise RecordError(f"the labels {text!r:.60} are not JSON. Write them as a,b.") from None
        marks = "," if self.fields.literal_labels else ",;|"
        readings = [text.split(mark) for mark in marks if mark in text]
        for labels in [[text], *readings, split_as_words(text)]:
            if all(label_text(label) in self.fields.classes for label in labels):
                return labels
        if len(readings) > 1:
            raise RecordError(f"the labels {text!r:.60} can be separated in two ways. List the classes in data.labels.")
        return readings[0] if readings else [text]

    def _label_set(self, raw_labels: list[Any], names: tuple[str, ...]) -> LabelSet:
        """An empty list is an example to which no class applies."""
        if any(isinstance(label, list | dict) or label is None for label in raw_labels):
            raise RecordError(f"the labels {raw_labels!r:.60} are not all names or numbers.")
        texts = [label_text(as_text(int(each) if isinstance(each, bool) else each)) for each in raw_labels]
        labels = [_class_name(text, names) if names else text for text in texts if text]
        if len(labels) > 1 and set(labels) <= {"0", "1"} and not names and not self.fields.literal_labels:
            return MaybeFlags(json.dumps(labels))
        if len(set(labels)) < len(labels):
            raise RecordError(f"the labels {raw_labels!r:.60} repeat.")
        return LabelSet.of(labels)

    def _label(self, text: str, names: tuple[str, ...]) -> str | float | None:
        layout = self.fields
        if text in layout.no_label:
            if self.role == "test":
                return None
            raise RecordError(f"there is no label in the field {layout.label!r}.")
        if text in layout.unlabelled or (names and text == UNLABELLED):
            return None
        if layout.numeric:
            with contextlib.suppress(ValueError):
                if math.isfinite(number := float(text)):
                    return number
            raise RecordError(f"the label {text!r:.40} is not a number, and the task is regression.")
        if text == UNLABELLED and not layout.classes and not layout.literal_labels:
            return MaybeUnlabelled(text)
        return _class_name(text, names) if names else text

    def _fill(self, template: Template, fields: Mapping[str, Any]) -> str:
        return "".join(text + (self._read(fields, name) if name else "") for text, name in template)

    def _target(self, template: Template, fields: Mapping[str, Any]) -> str | None:
        """A `ClassLabel` is written as its name. None is for test data that lacks the answer."""
        pieces = []
        for text, name in template:
            value = self._value(fields, name) if name else ""
            names = value.names if isinstance(value, ClassNumber) and not self.fields.literal_labels else ()
            if self.role == "test" and (value is None or (names and str(value) == UNLABELLED)):
                return None
            written = self._read(fields, name) if name else ""
            pieces += [text, _class_name(written, names) if names else written]
        return "".join(pieces)

    def _read(self, fields: Mapping[str, Any], name: str) -> str:
        return read_text(fields, self._name_in(fields, name))

    def _lacks(self, fields: Mapping[str, Any], template: Template) -> bool:
        return any(self._value(fields, name) is None for _, name in template if name)

    def _value(self, fields: Mapping[str, Any], name: str) -> Any:
        name = self._name_in(fields, name)
        return fields[name] if name in fields else follow(fields, name)

    def _name_in(self, fields: Mapping[str, Any], name: str) -> str:
        """The field's name, or its alias if the record has only that."""
        alias = self.fields.aliases.get(name, name)
        return alias if name not in fields and alias in fields else name

    def _aligned_records(self, of_inputs: Shard, of_targets: Shard) -> Iterator[Record | BadRecord]:
        by_line = ReadOptions(format="text", encoding=self.options.encoding, documents="line")
        # Counted first: with data.max_documents the ends of the files are never reached.
        inputs = sum(1 for _ in of_inputs.records(by_line, ()))
        targets = sum(1 for _ in of_targets.records(by_line, ()))
        if inputs != targets:
            raise MetalmError(
                f"data.{self.role} has {inputs:,} lines and data.{self.role}_target has {targets:,}. "
                "Blank lines at the end do not count. Give files whose lines answer each other, one for one."
            )
        for first, second in zip(of_inputs.records(by_line, ()), of_targets.records(by_line, ()), strict=True):
            if isinstance(first, Record) and isinstance(second, Record):
                texts = (first.fields["text"], second.fields["text"])
                yield Record(first.place, dict(zip(self.fields.headerless, texts, strict=True)))
            else:
                yield first if isinstance(first, BadRecord) else second


@dataclass(frozen=True, kw_only=True)
class InheritedFieldsCorpus(PairedCorpus):
    """A record that lacks a field of the model's training data may have `text` or `label` in its place."""

    default_names: Mapping[str, str]

    @property
    def text_fields(self) -> list[str]:
        return [*super().text_fields, *self.default_names.values()]

    def settings(self) -> list[Any]:
        return [*super().settings(), self.default_names]

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        renamed = {
            name: fields[default_name]
            for name, default_name in self.default_names.items()
            if default_name in fields and self._lacks(fields, field_template(name))
        }
        return super().texts({**fields, **renamed} if renamed else fields)
