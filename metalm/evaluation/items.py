"""Read the items of a downstream task: multiple choice, cloze and minimal pairs."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules.errors import MetalmError, RecordError, require_at_least
from datamodules.metadata.document import as_text
from datamodules.read.options import Source
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord

_FIELDS = ("query", "choices", "gold", "answer", "sentence_good", "sentence_bad")
_LAYOUTS = "`query`, `choices` and `gold`; `query` and `answer`; or `sentence_good` and `sentence_bad`"
_OTHER_CHOICES = ("options", "endings", "choice", "candidates")  # As other benchmarks name them.
_GROUP_FIELDS = ("group", "UID")


@dataclass(frozen=True)
class Item:
    """A cloze has one choice. A minimal pair has two, and an empty query."""

    id: str | int
    group: str
    query: str
    choices: tuple[str, ...]
    gold: int
    place: str
    record: Mapping[str, Any] = field(repr=False)

    def continuation(self, choice: int) -> str:
        """What follows the query. Without a query the choice opens the text, as a document would."""
        return (" " if self.query else "") + self.choices[choice]


@dataclass(frozen=True)
class Task:
    name: str
    items: list[Item] = field(repr=False)

    @property
    def digest(self) -> str:
        """A hash of the items and their metadata, which survives moving the source."""
        content = [[item.id, dict(item.record)] for item in self.items]
        return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:32]


def read_task(name: str, source: Source, max_items: int | None = None) -> Task:
    """`max_items` are spaced evenly over the source, because benchmarks are often sorted by subject."""
    items = []
    for number, record in enumerate(read_records(source, split="test", expected=_FIELDS)):
        if isinstance(record, BadRecord):
            raise MetalmError(f"{record.place}: {record.cause}\nFix or remove this item of the task {name!r}.")
        try:
            items.append(_item(record.fields, number, record.place))
        except RecordError as error:
            raise MetalmError(f"{record.place}: {error}\nFix or remove this item of the task {name!r}.") from None
    if not items:
        raise MetalmError(f"The task {name!r} has no items. Check its source.")
    if max_items is not None:
        require_at_least("max_items", max_items, 1)
        count = min(max_items, len(items))
        items = [items[index] for index in np.arange(count) * len(items) // count]
    return Task(name, items)


def _item(record: Mapping[str, Any], number: int, place: str) -> Item:
    if record.get("choices") is not None and "query" in record:
        choices = _listed(record["choices"])
        gold = _gold(record.get("gold"), choices)
    elif record.get("sentence_good") is not None and "sentence_bad" in record:
        choices = [record["sentence_good"], record["sentence_bad"]]
        gold = 0
    elif "answer" in record and "query" in record:
        for name in _OTHER_CHOICES:
            if record.get(name) is not None:
                raise RecordError(f"it has `{name}`. Name the list `choices`, and the right one's index `gold`.")
        choices = [record["answer"]]
        gold = 0
    else:
        raise RecordError(f"it has the fields {list(record)[:20]}, and an item needs {_LAYOUTS}.")
    query = "" if record.get("query") is None else _text("query", record["query"])
    texts = tuple(_text("choice", choice) for choice in choices)
    if query:  # The two are joined by a space, which the file may have on either side.
        query = query.removesuffix(" ")
        texts = tuple(text.removeprefix(" ") for text in texts)
    if not all(text.strip() for text in texts):
        raise RecordError("one of its choices is empty.")
    group = next((record[name] for name in _GROUP_FIELDS if record.get(name) is not None), "")
    return Item(record_id(record, number), as_text(group), query, texts, gold, place, record)


def record_id(record: Mapping[str, Any], number: int) -> str | int:
    """Its `id`, or else its place from 0. Numbers stay numbers, or a join would find nothing."""
    given = number if record.get("id") is None else record["id"]
    return given if type(given) is int and abs(given) < 2**63 else as_text(given)


def _text(role: str, value: Any) -> str:
    if value is None or isinstance(value, list | tuple | Mapping):
        raise RecordError(f"the {role} {value!r:.60} is not text.")
    return as_text(value)


def _listed(choices: Any) -> list[Any]:
    if isinstance(choices, str):  # A table can hold a list only as JSON text.
        try:
            choices = json.loads(choices)
        except (ValueError, RecursionError):
            raise RecordError(f'`choices` is {choices!r:.60}. Write a JSON list, such as ["yes", "no"].') from None
    if not isinstance(choices, list | tuple | np.ndarray) or not len(choices):
        raise RecordError(f"`choices` is {choices!r:.60}, and must be a list of texts.")
    return list(choices)


def _gold(gold: Any, choices: list[Any]) -> int:
    if gold is None and len(choices) == 1:
        return 0
    indices = {str(index): index for index in range(len(choices))}
    written = as_text(gold).strip()
    if written not in indices:
        raise RecordError(f"`gold` is {gold!r:.60}, and must be the right choice's index, 0 to {len(choices) - 1}.")
    return indices[written]
