"""The classes of a classifier's data, and which class each label in the files is."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from datamodules.description import match_label
from datamodules.errors import MetalmError, suggestion
from datamodules.preparation.preparer import PreparedShard
from datamodules.specs.base import SPLITS, DataSpec
from datamodules.specs.paired import ClassificationSpec
from datamodules.splits.accounts import Sources, all_shards
from datamodules.splits.checks import first_place
from datamodules.splits.opening import Opener
from datamodules.store.paired_corpus import UNLABELLED, PairedCorpus, split_as_words
from datamodules.store.pairs import labels_in

_NUMBERED = re.compile(r"(LABEL_)?\d+")
_FRACTION = re.compile(r"0\.\d+")


class Classes(NamedTuple):
    """`order` says who put the names in order. Unless they were only `sorted`, a number is an index into them."""

    names: list[str]
    order: Literal["user", "model", "data", "sorted"]


def find_classes(spec: DataSpec, opener: Opener, model_labels: Sequence[str] | None) -> Classes:
    """The classes of `data.labels`, or else the training data's, the model's, or those of the first other split."""
    if not isinstance(spec, ClassificationSpec) or spec.fields().numeric:
        return Classes([], "user")
    if spec.declared_labels:
        return Classes(spec.declared_labels, "user")
    if spec.source("train") is None and model_labels is not None:
        return Classes(list(model_labels), "model")
    role = next((role for role in SPLITS if spec.source(role) is not None), None)
    shards = all_shards(opener.prepared(role).sources) if role else []
    found = {label for shard in shards for _, label in _labels(shard)}
    if role == "train" and not found:
        raise MetalmError("No example in data.train has a label. Check data.label_field.")
    if role == "train" and len(found) < 2:
        raise MetalmError(f"Every label in data.train is {min(found)!r}. Check data.label_field and max_documents.")
    named = [name for shard in shards for names in shard.text.facts["class_names"] for name in names]
    if named:
        return Classes(list(dict.fromkeys(named)), "data")
    flags = max((shard.text.facts["flags"] for shard in shards), default=0)
    if flags:
        return Classes([str(index) for index in range(flags)], "data")
    # Numbers go by their value, so that class 10 follows class 9.
    are_numbers = all(name.removeprefix("-").isdecimal() for name in found)
    names = sorted(found, key=int if are_numbers else None)
    others = [name for name in names if name != UNLABELLED]
    # As one of two classes, or on a scale with other negative numbers, -1 is plainly a class.
    is_class = len(others) < 2 or (are_numbers and names[0] != UNLABELLED)
    if spec.multi_label and not spec.fields().literal_labels:
        _refuse_doubtful(found, role)
    if UNLABELLED in found and not is_class and not spec.fields().literal_labels:
        raise MetalmError(
            f"data.{role}: the label -1 may be a class, or may mean that an example has no label. If it means no "
            f"label, set data.labels=[{','.join(others):.200}], and those examples are left out. If it is a class, "
            "list it there too."
        )
    return Classes(names, "sorted")


def _refuse_doubtful(labels: set[str], role: str | None) -> None:
    """Among several labels, `news sport` beside `news` and `sport` is hardly a third class, nor is 0.9 a class."""
    for label in sorted(labels):
        words = split_as_words(label)
        if len(words) > 1 and all(word in labels or word.isdecimal() for word in words):
            raise MetalmError(f"data.{role}: {label!r} may be one class or several. List the classes in data.labels.")
        if _FRACTION.fullmatch(label):
            raise MetalmError(f"data.{role}: {label} may be a class or a score. Round scores, or set data.labels.")


def class_indices(sources: Sources, classes: Classes, strict: bool) -> dict[str, int]:
    """Each label's index among the classes. If `strict`, one that is none of them is an error."""
    names = classes.names
    own = {name: index for index, name in enumerate(names)}
    matched: dict[str, int] = {}
    for shard in all_shards(sources):
        facts = shard.text.facts
        if strict and facts["flags"] not in (0, len(names)):
            raise MetalmError(
                f"{shard.task.shard.names[0]}: each record has {facts['flags']} flags, and the classes are "
                f"{names[:20]}. List a class for each flag in data.labels."
            )
        for stored, label in _labels(shard):
            column = next((column for column in facts["class_names"] if label in column), None)
            spelt = str(column.index(label)) if column and _goes_by_number(column, classes) else label
            index = int(label) if facts["flags"] and classes.order != "sorted" else own.get(spelt)
            if index is None and classes.order != "sorted":
                index = match_label(spelt, names)
            if index is not None and matched.setdefault(label, index) == index:
                continue
            if strict:
                remedy = "Fix the record, or list every class in data.labels."
                if column:
                    remedy = f"Its column's classes are {column[:20]}. Say which each one is, in order, in data.labels."
                raise MetalmError(
                    f"{first_place(shard, shard.text['label'] == stored)}: the label {label!r} is not one of "
                    f"{names[:20]}.{suggestion(label, names)}\n{remedy}"
                )
    return own | matched


def _goes_by_number(column: list[str], classes: Classes) -> bool:
    """Whether a `ClassLabel` column's numbers, and not its names, say which class is meant.

    They do where the classes are numbers themselves, or where the user listed other names for them in the same order.
    """
    are_numbered = all(map(_NUMBERED.fullmatch, classes.names))
    if set(column) <= set(classes.names) or not (are_numbered or classes.order == "user"):
        return False
    folded = [name.casefold() for name in classes.names]
    named = [(number, name.casefold()) for number, name in enumerate(column) if name.casefold() in folded]
    return are_numbered or all(folded.index(name) == number for number, name in named)


def _labels(shard: PreparedShard) -> list[tuple[int, str]]:
    """The labels of the documents that the filter keeps, each after its index in the text store's fact `labels`."""
    corpus = shard.task.corpus
    assert isinstance(corpus, PairedCorpus)
    facts = shard.text.facts
    indices = [index for index in shard.metadata[0].facts["labels"] if index != facts["no_label"]]
    return [
        (index, label) for index in indices for label in labels_in(facts["labels"][index], corpus.fields.multi_label)
    ]
