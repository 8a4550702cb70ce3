"""Read the items of a downstream task: multiple choice, cloze and minimal pairs."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import MetalmError, RecordError, require_at_least
from datamodules.metadata.document import as_text
from datamodules.read.options import Source
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord
from metalm.evaluation.scorer import Scorer
from metalm.evaluation.trees import Request, common_length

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


_SHOT_SEPARATOR = "\n\n"
_ITEMS_ENCODED_AT_ONCE = 1024


@dataclass(frozen=True, kw_only=True)
class Answers:
    """One value for each item, in order."""

    ids: list[str | int]
    groups: list[str]
    correct: np.ndarray  # The right choice is the likeliest. For a cloze, each of its tokens is.
    correct_norm: np.ndarray  # The same, with each choice's loss divided by its length in characters.
    nats: np.ndarray  # The loss of the right answer.
    bytes: np.ndarray  # The size of the right answer, with the space before it.
    choices: np.ndarray  # How many the item has.
    tied: np.ndarray  # Several choices are the likeliest, and the first was taken.
    cut: np.ndarray  # The start of the query, or of the shots, did not fit.
    prefixed: np.ndarray  # The item had a metadata prefix.

    def figures(self, items: np.ndarray | slice = slice(None)) -> dict[str, Any]:
        choices = self.choices[items]
        return {
            "items": len(choices),
            "accuracy": float(self.correct[items].mean()),
            "accuracy_norm": float(self.correct_norm[items].mean()),
            "bits_per_byte": float(self.nats[items].sum() / self.bytes[items].sum() / math.log(2)),
            "chance": float(np.where(choices > 1, 1 / choices, 0).mean()),
        }


class _EncodedChoice(NamedTuple):
    item_number: int
    tokens: np.ndarray  # The context, then the choice.
    targets: int  # How many of the last tokens are scored.


def answer_with(
    scorer: Scorer,
    task: Task,
    *,
    shots: int = 0,
    metadata: Mapping[str, Any] | None = None,
    examples: Task | None = None,
    seed: int = 0,
) -> Answers:
    """The shots are drawn from `examples`, or else from the task's other items.

    `metadata` replaces each item's own, so `{}` gives no prefix.
    """
    items = task.items
    contexts = few_shot_contexts(task, examples or task, shots, seed)
    openings = [
        scorer.own_opening(item.record, item.place) if metadata is None else scorer.opening(metadata) for item in items
    ]
    requests: list[Request] = []
    cut = np.zeros(len(items), bool)
    for number, text, targets in _encoded_choices(scorer, items, contexts):
        try:
            requests.append(scorer.request(openings[number], text, targets))
        except RecordError as error:
            raise MetalmError(
                f"{items[number].place}: {error}\nRaise seq_len, or remove this item of the task {task.name!r}."
            ) from None
        cut[number] |= len(requests[-1].tokens) < len(openings[number]) + len(text)
    found = scorer.likelihoods(requests)

    choices = np.array([len(item.choices) for item in items])
    starts = choices.cumsum() - choices
    right = starts + [item.gold for item in items]
    characters = [len(choice) for item in items for choice in item.choices]
    likeliest, tied = _lowest(found.nats, starts, choices)
    likeliest_norm, _ = _lowest(found.nats / characters, starts, choices)
    scored = [_scored_text(item, context) for item, context in zip(items, contexts, strict=True)]
    return Answers(
        ids=[item.id for item in items],
        groups=[item.group for item in items],
        correct=np.where(choices > 1, likeliest == right, found.greedy[right]),
        correct_norm=np.where(choices > 1, likeliest_norm == right, found.greedy[right]),
        nats=found.nats[right],
        bytes=np.array([len(text.encode()) for text in scored]),
        choices=choices,
        tied=tied,
        cut=cut,
        prefixed=np.array([len(opening) > 1 for opening in openings]),
    )


def few_shot_contexts(task: Task, examples: Task, shots: int, seed: int = 0) -> list[str]:
    """Every item gets the same shots, so that items can share their computation. None is shown its own answer."""
    require_at_least("shots", shots, 0)
    if not shots:
        return [item.query for item in task.items]
    order = np.random.default_rng(seed).permutation(len(examples.items))
    drawn: dict[Any, str] = {}
    for example in (examples.items[index] for index in order):
        drawn.setdefault(_question(example), example.query + example.continuation(example.gold) + _SHOT_SEPARATOR)
        if len(drawn) > shots:  # The spare one is for an item that is itself among the shots.
            break
    contexts = []
    for item in task.items:
        others = [text for question, text in drawn.items() if question != _question(item)]
        if len(others) < shots:
            raise MetalmError(
                f"shots is {shots}, and the task {task.name!r} has only {len(others)} other examples. Lower it."
            )
        contexts.append("".join(others[:shots]) + item.query)
    return contexts


def _question(item: Item) -> Any:
    return item.query, frozenset(item.choices)


def _scored_text(item: Item, context: str) -> str:
    trailing_whitespace = context[len(context.rstrip()) :]
    return trailing_whitespace + item.continuation(item.gold)


def _encoded_choices(scorer: Scorer, items: list[Item], contexts: list[str]) -> Iterator[_EncodedChoice]:
    """Each choice of each item, in order.

    The text is tokenised in one piece, as in training. Whitespace that ends a context belongs to the next token.
    """
    for first in range(0, len(items), _ITEMS_ENCODED_AT_ONCE):
        numbers = range(first, min(first + _ITEMS_ENCODED_AT_ONCE, len(items)))
        texts = [
            contexts[number] + items[number].continuation(choice)
            for number in numbers
            for choice in range(len(items[number].choices))
        ]
        wholes = iter(scorer.encode(texts))
        encoded_contexts = scorer.encode([contexts[number].rstrip() for number in numbers])
        for number, context in zip(numbers, encoded_contexts, strict=True):
            for choice in items[number].choices:
                whole = next(wholes)
                targets = len(whole) - common_length(context, whole)
                if not targets:
                    raise MetalmError(f"{items[number].place}: the choice {choice!r} has no tokens. Fix the item.")
                yield _EncodedChoice(number, whole, targets)


def _lowest(values: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each run of values, the index of its first lowest, and whether there are several.

    >>> _lowest(np.array([2.0, 1.0, 3.0, 3.0]), np.array([0, 2]), np.array([2, 2]))
    (array([1, 2]), array([False,  True]))
    """
    is_lowest = values == np.repeat(np.minimum.reduceat(values, starts), counts)
    indices = np.flatnonzero(is_lowest)
    first_lowest = indices[indices.searchsorted(starts)]
    lowest_counts = np.add.reduceat(is_lowest.astype(np.int64), starts)
    return first_lowest, lowest_counts > 1
