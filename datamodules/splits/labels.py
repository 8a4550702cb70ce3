"""The classes of a classifier's data, and which class each label in the files is."""

import warnings
from collections.abc import Sequence

from datamodules.description import match_label
from datamodules.errors import MetalmError, printable, suggestion
from datamodules.preparation.preparer import PreparedShard
from datamodules.splits.accounts import Sources, all_shards
from datamodules.splits.checks import first_place
from datamodules.store.paired_corpus import UNLABELLED, PairedCorpus
from datamodules.store.pairs import labels_in


def found_labels(sources: Sources) -> list[str]:
    """Sorted. Numbers go by their value, so that class 10 follows class 9."""
    found = {label for shard in all_shards(sources) for _, label in _labels(shard)}
    are_numbers = all(name.removeprefix("-").isdecimal() for name in found)
    return sorted(found, key=int if are_numbers else None)


def warn_of_unlabelled(found: Sequence[str]) -> None:
    """Warn if the labels are -1, 0, 1 and so on: -1 may be a class, or may mean that there is no label."""
    others = [str(number) for number in range(len(found) - 1)]
    if len(others) > 1 and list(found) == [UNLABELLED, *others]:
        listed = printable(",".join(others))
        warnings.warn(
            f"The label -1 becomes a class. If it means no label, set data.labels=[{listed}], and those "
            "examples are left out. If it is a class, list it there too.",
            stacklevel=1,
        )


def warn_of_misread_sets(found: Sequence[str]) -> None:
    """In multi-label data, warn of labels that seem to be joined by `;` or `|`, or written as 0/1 flags."""
    joined = [label for label in found if ";" in label or "|" in label]
    if joined:
        warnings.warn(f"{joined[0]!r} becomes one class. Separate an example's labels with commas.", stacklevel=1)
    if list(found) == ["0", "1"]:
        warnings.warn(
            "The classes are 0 and 1, so [0, 1] means that both apply. If it is a flag for each class, list the "
            "classes that apply instead.",
            stacklevel=1,
        )


def classes_of(sources: Sources, names: Sequence[str], are_declared: bool, strict: bool) -> dict[str, int]:
    """Each label's index among `names`. If `strict`, one that is none of them is an error."""
    classes = {name: index for index, name in enumerate(names)}
    for shard in all_shards(sources):
        for stored, label in _labels(shard):
            index = classes.get(label)
            # A label may stand for a class's number only if the user chose the order of the classes.
            if index is None and are_declared:
                index = match_label(label, list(names))
            if index is not None:
                classes[label] = index
            elif strict:
                raise MetalmError(
                    f"{first_place(shard, shard.text['label'] == stored)}: the label {label!r} is not one of "
                    f"{names[:20]}.{suggestion(label, names)}\nFix the record, or list every class in data.labels."
                )
    return classes


def _labels(shard: PreparedShard) -> list[tuple[int, str]]:
    """The labels of the documents that the filter keeps, each after its index in the text store's fact `labels`."""
    corpus = shard.task.corpus
    assert isinstance(corpus, PairedCorpus)
    stored = shard.text.facts["labels"]
    indices = shard.metadata[0].facts["labels"]
    return [(index, label) for index in indices for label in labels_in(stored[index], corpus.fields.multi_label)]
