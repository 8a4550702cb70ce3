"""A classifier's classes: those of the GLUE tasks (Wang et al., 2019), those of the data, and each label's class."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from datamodules.description import match_label
from datamodules.errors import MetalmError, require_choice, suggestion
from datamodules.read.options import HubDataset
from datamodules.store.builder import PreparedShard, PreparedSource, all_shards
from datamodules.tasks.pairs.corpus import UNLABELLED, Fields, PairedCorpus, field_template, split_as_words
from datamodules.tasks.pairs.cutting import PairManifest, labels_in
from datamodules.tasks.pairs.spec import first_place

_NUMBERED = re.compile(r"(LABEL_)?\d+")
_FRACTION = re.compile(r"0\.\d+")

_PAIR = ("sentence1", "sentence2")
_ENTAILMENT = ("entailment", "not_entailment")


class Classes(NamedTuple):
    """`order` says who put the names in order. Unless they were only `sorted`, a number is an index into them."""

    names: list[str]
    order: Literal["user", "model", "data", "sorted"]


def classes_in(shards: Sequence[PreparedShard], role: str | None, fields: Fields) -> Classes:
    """The classes that one role's data names or has."""
    manifests = [shard.text.manifest(PairManifest) for shard in shards]
    distinct = {label for shard in shards for _, label in _labels(shard)}
    if role == "train" and not distinct:
        raise MetalmError("No example in data.train has a label. Check data.label_field.")
    if role == "train" and len(distinct) < 2:
        raise MetalmError(f"Every label in data.train is {min(distinct)!r}. Check data.label_field and max_documents.")
    named = [name for manifest in manifests for names in manifest.class_names for name in names]
    if named:
        return Classes(list(dict.fromkeys(named)), "data")
    flags = max((manifest.flags for manifest in manifests), default=0)
    if flags:
        return Classes([str(index) for index in range(flags)], "data")
    # Numbers go by their value, so that class 10 follows class 9.
    are_numbers = all(name.removeprefix("-").isdecimal() for name in distinct)
    names = sorted(distinct, key=int if are_numbers else None)
    others = [name for name in names if name != UNLABELLED]
    # As one of two classes, or on a scale with other negative numbers, -1 is plainly a class.
    is_class = len(others) < 2 or (are_numbers and names[0] != UNLABELLED)
    if fields.multi_label and not fields.literal_labels:
        _refuse_doubtful(distinct, role)
    if UNLABELLED in distinct and not is_class and not fields.literal_labels:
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


def class_indices(sources: Sequence[PreparedSource], classes: Classes, strict: bool) -> dict[str, int]:
    """Each label's index among the classes. If `strict`, one that is none of them is an error."""
    names = classes.names
    index_of = {name: index for index, name in enumerate(names)}
    matched: dict[str, int] = {}
    for shard in all_shards(sources):
        manifest = shard.text.manifest(PairManifest)
        if strict and manifest.flags not in (0, len(names)):
            raise MetalmError(
                f"{shard.job.shard.names[0]}: each record has {manifest.flags} flags, and the classes are "
                f"{names[:20]}. List a class for each flag in data.labels."
            )
        for stored, label in _labels(shard):
            column = next((column for column in manifest.class_names if label in column), None)
            spelt = str(column.index(label)) if column and _goes_by_number(column, classes) else label
            index = int(label) if manifest.flags and classes.order != "sorted" else index_of.get(spelt)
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
    return index_of | matched


def _goes_by_number(column: Sequence[str], classes: Classes) -> bool:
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
    """The labels of the documents that the filter keeps, each after its index in `PairManifest.labels`."""
    corpus = shard.job.corpus
    assert isinstance(corpus, PairedCorpus)
    manifest = shard.text.manifest(PairManifest)
    indices = [index for index in shard.metadata_manifest().labels if index != manifest.no_label]
    return [
        (index, label) for index in indices for label in labels_in(manifest.labels[index], corpus.fields.multi_label)
    ]


@dataclass(frozen=True)
class GlueTask:
    name: str
    texts: tuple[str, ...]  # As the Hub names them.
    labels: tuple[str, ...]  # In the order of their numbers. Regression has none.
    metrics: tuple[str, ...] = ("accuracy",)
    in_tsv: dict[str, str] = dataclasses.field(default_factory=dict)  # The columns that the TSV files name otherwise.
    headerless: tuple[str, ...] = ()

    @property
    def fields(self) -> Fields:
        is_pair = len(self.texts) > 1
        return Fields(
            first=field_template(self.texts[0]),
            second=field_template(self.texts[1]) if is_pair else None,
            label="label",
            numeric=not self.labels,
            no_label=("", "-1"),  # The Hub's test splits have -1 throughout.
            aliases=self.in_tsv,
            headerless=self.headerless,
        )

    def on_hub(self, split: str) -> HubDataset:
        suffix = "_matched" if self.name == "mnli" and split != "train" else ""
        return HubDataset("nyu-mll/glue", self.name, split + suffix)


_TASKS = [
    GlueTask(
        "cola",
        ("sentence",),
        ("unacceptable", "acceptable"),
        ("accuracy", "matthews"),
        headerless=("source", "label", "mark", "sentence"),
    ),
    GlueTask("sst2", ("sentence",), ("negative", "positive")),
    GlueTask(
        "mrpc",
        _PAIR,
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
        {"sentence1": "#1 String", "sentence2": "#2 String", "label": "Quality"},
    ),
    GlueTask(
        "qqp", ("question1", "question2"), ("not_duplicate", "duplicate"), ("accuracy", "f1"), {"label": "is_duplicate"}
    ),
    GlueTask("stsb", _PAIR, (), ("pearson", "spearman"), {"label": "score"}),
    GlueTask(
        "mnli",
        ("premise", "hypothesis"),
        ("entailment", "neutral", "contradiction"),
        in_tsv={"premise": "sentence1", "hypothesis": "sentence2", "label": "gold_label"},
    ),
    GlueTask("qnli", ("question", "sentence"), _ENTAILMENT),
    GlueTask("rte", _PAIR, _ENTAILMENT),
    GlueTask("wnli", _PAIR, _ENTAILMENT[::-1]),
]


def find_task(name: str) -> GlueTask:
    """By the Hub's name, such as `sst2`, or by that of GLUE's folder, `SST-2`."""
    tasks = {task.name: task for task in _TASKS}
    plain = name.lower().replace("-", "")
    require_choice("data.glue_task", plain, list(tasks))
    return tasks[plain]
