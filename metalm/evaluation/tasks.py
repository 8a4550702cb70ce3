"""Downstream tasks: read the items in any known layout, put shots before them, and have a model answer."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from datamodules.errors import MetalmError, RecordError, require_at_least
from datamodules.metadata.document import as_text, follow
from datamodules.read.hub import NoSuchSplit
from datamodules.read.options import Source
from datamodules.read.records import Record
from metalm.evaluation.losses import good_records, record_id
from metalm.evaluation.scorer import Choice, Scorer

Fields: TypeAlias = Mapping[str, Any]


class Question(NamedTuple):
    """A cloze has one choice. A minimal pair has two, with empty contexts."""

    choices: list[Choice]
    gold: int
    subject: str = ""  # MMLU names it before the shots.


class _NoAnswer(RecordError):
    """The item's answer is hidden, as it is in the test split of many suites."""


# Layouts. Each turns the fields of a record into a question.


def _multiple_choice(item: Fields) -> Question:
    choices = [_joined(item["query"], choice) for choice in _listed(item, "choices")]
    is_cloze = len(choices) == 1 and item.get("gold") is None
    return Question(choices, 0 if is_cloze else _index(item, "gold", len(choices)))


def _cloze(item: Fields) -> Question:
    for name in ("options", "endings", "choice", "candidates"):  # With one of these, `answer` may be an index.
        if item.get(name) is not None:
            raise RecordError(f"it has `{name}`. Name the list `choices`, and the right one's index `gold`.")
    return Question([_joined(item["query"], item["answer"])], 0)


def _minimal_pair(item: Fields) -> Question:
    return Question([_joined("", item["sentence_good"]), _joined("", item["sentence_bad"])], 0)


def _several_contexts(item: Fields) -> Question:
    choices = [_joined(context, item["continuation"]) for context in _listed(item, "context_options")]
    return Question(choices, _index(item, "gold", len(choices)))


# The published suites have lm-evaluation-harness's prompts to the letter, so that the figures compare with its own.


def _asked(context: str, answers: Sequence[Any], gold: int, subject: str = "") -> Question:
    return Question([Choice(context, f" {_text(answer)}") for answer in answers], gold, subject)


def _hellaswag(item: Fields) -> Question:
    def without_tags(text: str) -> str:  # The items from wikiHow have tags such as [title] and [step].
        return re.sub(r"\[.*?]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = f"{item['activity_label']}: {item['ctx_a']} {_text(item['ctx_b'] or '').capitalize()}"
    endings = [without_tags(_text(ending)) for ending in _listed(item, "endings")]
    return _asked(without_tags(context), endings, _index(item, "label", len(endings)))


def _arc(item: Fields) -> Question:
    """CommonsenseQA has the same columns. OpenBookQA differs in having the start of a sentence for a question."""
    context = _text(item["question_stem"]) if "question_stem" in item else _question(item["question"])
    labels = [_text(label) for label in _listed(item, "choices.label")]
    return _asked(context, _listed(item, "choices.text"), _position(item, "answerKey", labels))


def _piqa(item: Fields) -> Question:
    return _asked(_question(item["goal"]), [item["sol1"], item["sol2"]], _index(item, "label", 2))


def _winogrande(item: Fields) -> Question:
    before, blank, after = _text(item["sentence"]).partition("_")
    if not blank:
        raise RecordError("its `sentence` has no _ for the options to fill.")
    choices = [Choice(before + _text(item[option]), f" {after.strip()}") for option in ("option1", "option2")]
    return Question(choices, _position(item, "answer", ["1", "2"]))


def _mmlu(item: Fields) -> Question:
    answers = _listed(item, "choices")
    is_letter = item["answer"] in ("A", "B", "C", "D")
    gold = _position(item, "answer", "ABCD"[: len(answers)]) if is_letter else _index(item, "answer", len(answers))
    return _asked(_question(_text(item["question"]).strip()), answers, gold, _text(item.get("subject") or ""))


def _siqa(item: Fields) -> Question:
    context = f"Q: {_text(item['context'])} {_text(item['question'])}\nA:"
    return _asked(context, [item[f"answer{letter}"] for letter in "ABC"], _position(item, "label", ["1", "2", "3"]))


def _boolq(item: Fields) -> Question:
    gold = _position(item, "answer", ["false", "true"]) if "answer" in item else _index(item, "label", 2)
    return _asked(f"{_text(item['passage'])}\n{_question(_text(item['question']) + '?')}", ["no", "yes"], gold)


def _lambada(item: Fields) -> Question:
    if item.keys() - {"text", "domain", "id"}:  # It may be a classifier's data, or a corpus.
        raise _unknown_layout(item)
    context, _, last_word = _text(item["text"]).rpartition(" ")
    return _asked(context, [last_word], 0)


# A record has the first layout whose fields it has. A table's unused cells are null, so the first field must not be.
_LAYOUTS: dict[tuple[str, ...], Callable[[Fields], Question]] = {
    ("choices", "query"): _multiple_choice,
    ("sentence_good", "sentence_bad"): _minimal_pair,
    ("answer", "query"): _cloze,
    ("context_options", "continuation"): _several_contexts,
    ("context", "continuation"): lambda item: Question([_joined(item["context"], item["continuation"])], 0),
    ("endings", "activity_label", "ctx_a", "ctx_b", "label"): _hellaswag,
    ("question", "choices", "answerKey"): _arc,
    ("question_stem", "choices", "answerKey"): _arc,
    ("goal", "sol1", "sol2", "label"): _piqa,
    ("sentence", "option1", "option2", "answer"): _winogrande,
    ("question", "choices", "answer"): _mmlu,
    ("question", "context", "answerA", "answerB", "answerC", "label"): _siqa,
    ("passage", "question", "answer"): _boolq,
    ("passage", "question", "label"): _boolq,
    ("text",): _lambada,
}
_FIELDS = tuple(dict.fromkeys(["query", "gold", *itertools.chain(*_LAYOUTS)]))


def _unknown_layout(item: Fields) -> RecordError:
    return RecordError(
        f"it has the fields {list(item)[:20]}, and an item needs `query`, `choices` and `gold`; `query` and `answer`; "
        "`context_options`, `continuation` and `gold`; `sentence_good` and `sentence_bad`; or the published columns "
        "of HellaSwag, ARC, PIQA, WinoGrande, MMLU, OpenBookQA, CommonsenseQA, SIQA, BoolQ or LAMBADA."
    )


def _joined(query: Any, answer: Any) -> Choice:
    """One space joins the two, whichever has spaces there. A line break or a tab at the join is left as it is.

    >>> _joined("Answer:  ", " fish"), _joined("Answer:\\n", "fish")
    (Choice(context='Answer:', continuation=' fish'), Choice(context='Answer:\\n', continuation='fish'))
    """
    context = "" if query is None else _text(query).rstrip(" ")
    continuation = _text(answer).lstrip(" ")
    if not context:  # The answer opens the text, as a document would.
        return Choice("", continuation)
    if context[-1].isspace() or continuation[:1].isspace():
        return Choice(_text(query), _text(answer))
    return Choice(context, f" {continuation}")


def _question(text: Any) -> str:
    return f"Question: {_text(text)}\nAnswer:"


def _text(value: Any) -> str:
    if value is None or isinstance(value, list | tuple | Mapping):
        raise RecordError(f"{value!r:.60} is not text.")
    return as_text(value)


def _listed(item: Fields, path: str) -> list[Any]:
    values = follow(item, path)
    if isinstance(values, str):  # A table can hold a list only as JSON text.
        try:
            values = json.loads(values)
        except (ValueError, RecursionError):
            raise RecordError(f'`{path}` is {values!r:.60}. Write a JSON list, such as ["yes", "no"].') from None
    if not isinstance(values, list | tuple | np.ndarray) or not len(values):
        raise RecordError(f"`{path}` is {values!r:.60}, and must be a list of texts.")
    return list(values)


def _index(item: Fields, name: str, count: int) -> int:
    return _position(item, name, [str(index) for index in range(count)], f"the right choice's index, 0 to {count - 1}")


def _position(item: Fields, name: str, labels: Sequence[str], wanted: str = "") -> int:
    """Which of the labels the field holds."""
    label = "" if item.get(name) is None else as_text(item[name]).strip().lower()
    labels = [each.lower() for each in labels]
    if label in labels:
        return labels.index(label)
    error = _NoAnswer if label in ("", "-1") else RecordError
    raise error(f"`{name}` is {item.get(name)!r:.60}, and must be {wanted or f'one of {labels}'}.")


# Reading, and shots.


@dataclass(frozen=True)
class Item:
    id: str | int
    group: str
    question: Question
    record: Record = field(repr=False)
    shots: str = ""

    def prompts(self) -> list[Choice]:
        """The choices as the model sees them, after any heading and the shots."""
        subject = self.question.subject.replace("_", " ")
        before = (subject and f"The following are questions (with answers) about {subject}.\n\n") + self.shots
        return [Choice(before + context, continuation) for context, continuation in self.question.choices]


@dataclass(frozen=True)
class Task:
    name: str
    items: list[Item] = field(repr=False)
    digest: str  # Of the items, their metadata and their prompts. It survives moving the source.


def read_task(
    name: str,
    source: Source | pd.DataFrame,
    max_items: int | None = None,
    *,
    shots: int = 0,
    shots_from: Source | pd.DataFrame | None = None,
    seed: int = 0,
) -> Task:
    """`max_items` are spaced evenly over the source, because benchmarks are often sorted by subject."""
    require_at_least("shots", shots, 0)
    items = _read_items(name, source)
    if max_items is not None:
        require_at_least("max_items", max_items, 1)
        count = min(max_items, len(items))
        items = [items[index] for index in np.arange(count) * len(items) // count]
    examples = items if shots_from is None else _read_items(name, shots_from)
    examples = [examples[index] for index in np.random.default_rng(seed).permutation(len(examples))]
    if shots:
        items = _with_shots(name, items, examples, shots)
    content = [*([item.id, dict(item.record.fields)] for item in items), [item.prompts() for item in items]]
    return Task(name, items, hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:32])


def _read_items(name: str, source: Source | pd.DataFrame, split: str = "test") -> list[Item]:
    """Of a source with splits, `test` is read. If that is missing or hides its answers, `validation` is."""
    items: list[Item] = []
    try:
        for record in good_records(source, _FIELDS, split):
            items.append(_item(record, len(items)))
    except (RecordError, NoSuchSplit) as error:
        if isinstance(error, _NoAnswer | NoSuchSplit) and split == "test" and not items:
            return _read_items(name, source, "validation")
        if isinstance(error, NoSuchSplit):
            raise
        remedy = "Give a split that has the answers, or fix" if isinstance(error, _NoAnswer) else "Fix or remove"
        raise MetalmError(f"{record.place}: {error}\n{remedy} this item of the task {name!r}.") from None
    if not items:
        raise MetalmError(f"The task {name!r} has no items. Check its source.")
    return items


def _item(record: Record, number: int) -> Item:
    fields = record.fields
    for names, layout in _LAYOUTS.items():
        if fields.get(names[0]) is not None and all(name in fields for name in names):
            question = layout(fields)
            break
    else:
        raise _unknown_layout(fields)
    if not all(choice.continuation.strip() for choice in question.choices):
        raise RecordError("one of its choices is empty.")
    group = next((fields[name] for name in ("group", "UID") if fields.get(name) is not None), question.subject)
    return Item(record_id(fields, number), as_text(group), question, record)


def _with_shots(name: str, items: list[Item], examples: list[Item], shots: int) -> list[Item]:
    """Give each item the first examples that share no wording with it, preferring those of its own subject.

    Most items thus get the same shots, which are then computed once.
    """
    # Where all items have one context, such as an instruction, their choices are the question.
    contexts = {choice.context for item in items + examples for choice in item.question.choices}

    def wording(question: Question) -> set[str]:
        texts = {context if context and len(contexts) > 1 else answer for context, answer in question.choices}
        return {" ".join(text.casefold().split()) for text in texts}

    distinct: dict[frozenset[Choice], Question] = {}
    for example in examples:
        distinct.setdefault(frozenset(example.question.choices), example.question)
    pools = {
        subject: sorted(distinct.values(), key=lambda question: question.subject != subject)
        for subject in {item.question.subject for item in items}
    }
    with_shots = []
    for item in items:
        asked = wording(item.question)
        others = (other for other in pools[item.question.subject] if asked.isdisjoint(wording(other)))
        solved = ["".join(other.choices[other.gold]) + "\n\n" for other in itertools.islice(others, shots)]
        if len(solved) < shots:
            raise MetalmError(
                f"shots is {shots}, and the task {name!r} has only {len(solved)} other examples. Lower it."
            )
        with_shots.append(dataclasses.replace(item, shots="".join(solved)))
    return with_shots


# Answering.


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

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Answers":
        return cls(**{**arrays, "ids": arrays["ids"].tolist(), "groups": arrays["groups"].tolist()})

    def to_arrays(self) -> dict[str, Any]:
        return dict(vars(self))

    def figures(self, items: np.ndarray | slice = slice(None)) -> dict[str, Any]:
        choices = self.choices[items]
        return {
            "items": len(choices),
            "accuracy": float(self.correct[items].mean()),
            "accuracy_norm": float(self.correct_norm[items].mean()),
            "bits_per_byte": float(self.nats[items].sum() / self.bytes[items].sum() / math.log(2)),
            "chance": float(np.where(choices > 1, 1 / choices, 0).mean()),
        }


def answer_with(scorer: Scorer, task: Task, metadata: Mapping[str, Any] | None = None) -> Answers:
    """`metadata` replaces each item's own, so `{}` gives no prefix."""
    items = task.items
    requests = []
    sizes, truncated, prefixed = [], [], []
    for item in items:
        opening = scorer.record_opening(item.record) if metadata is None else scorer.opening(metadata)
        encoded = scorer.encode_choices(item.prompts())
        try:
            requests += [scorer.request(opening, choice.tokens, choice.targets) for choice in encoded]
        except RecordError as error:
            raise MetalmError(f"{item.record.place}, in the task {task.name!r}: {error}") from None
        sizes.append(encoded[item.question.gold].target_bytes)
        truncated.append(any(scorer.truncates(opening, choice.tokens) for choice in encoded))
        prefixed.append(len(opening) > 1)
    likelihoods = scorer.likelihoods(requests)

    # Tables of [items, choices], in which the choices that an item lacks have an infinite loss.
    counts = np.array([len(item.question.choices) for item in items])
    exists = np.arange(counts.max()) < counts[:, None]
    nats = np.full(exists.shape, np.inf)
    nats[exists] = likelihoods.nats
    characters = np.ones(exists.shape)
    characters[exists] = [len(answer.removeprefix(" ")) for item in items for _, answer in item.question.choices]
    gold = np.array([item.question.gold for item in items])
    right = counts.cumsum() - counts + gold
    return Answers(
        ids=[item.id for item in items],
        groups=[item.group for item in items],
        correct=np.where(counts > 1, nats.argmin(axis=1) == gold, likelihoods.greedy[right]),
        correct_norm=np.where(counts > 1, (nats / characters).argmin(axis=1) == gold, likelihoods.greedy[right]),
        nats=likelihoods.nats[right],
        bytes=np.array(sizes),
        choices=counts,
        tied=(nats == nats.min(axis=1, keepdims=True)).sum(axis=1) > 1,
        cut=np.array(truncated),
        prefixed=np.array(prefixed),
    )
