"""The specs of the tasks in which each record is one example: classification, and text to text."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

from datamodules.additions import named_tokens, reading_as_tokens
from datamodules.encoder import Encoder
from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.examples.assembly import Assembler
from datamodules.examples.fitting import FitPolicy, LongExamples
from datamodules.objectives.framing import Frame
from datamodules.objectives.objective import Objective
from datamodules.objectives.paired import ClassificationObjective, TextToTextObjective
from datamodules.planning.steps import RowMode, Shape
from datamodules.sources import Source
from datamodules.specs.base import SPLITS, DataSpec
from datamodules.specs.glue import find_task
from datamodules.store.character_corpus import TextUse
from datamodules.store.corpus import Texts
from datamodules.store.paired_corpus import (
    UNLABELLED,
    Fields,
    PairedCorpus,
    Template,
    field_template,
    label_text,
    parse_template,
)
from datamodules.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class _InheritedFieldsCorpus(PairedCorpus):
    """A record that lacks a field of the model's training data may have `text` or `label` in its place."""

    usual_names: Mapping[str, str]

    @property
    def text_fields(self) -> list[str]:
        return [*super().text_fields, *self.usual_names.values()]

    def settings(self) -> list[Any]:
        return [*super().settings(), self.usual_names]

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        renamed = {
            name: fields[usual]
            for name, usual in self.usual_names.items()
            if usual in fields and self._lacks(fields, field_template(name))
        }
        return super().texts({**fields, **renamed} if renamed else fields)


@dataclass(frozen=True, kw_only=True, eq=False)
class PairedSpec(DataSpec):
    long_examples: LongExamples = "cut"

    paired: ClassVar[bool] = True
    takes_tags: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("read", dataclasses.replace(self.read, documents=self.read.documents or "line"))
        require_choice("data.long_examples", self.long_examples, get_args(LongExamples))
        self._refuse_training_on_metadata("In this task metadata is only ever input.")
        self.fields()  # Refuses a broken template or an unknown GLUE task.

    @abc.abstractmethod
    def fields(self) -> Fields:
        """Where a record has the parts of an example."""

    @abc.abstractmethod
    def frame(self, vocabulary: Vocabulary) -> Frame:
        """The special tokens of an input row."""

    def _usual_names(self) -> dict[str, str]:
        """For the fields that are those of a model's training data, the names that other data may have instead."""
        fields = self.fields()
        names: dict[str, str] = {}
        if {"input_template", "text_field", "glue_task"}.intersection(self.inherited):
            names |= _only_field_as("text", fields.first)
        if "target_template" in self.inherited:
            names |= _only_field_as("label", fields.second or ())
        if "label_field" in self.inherited and fields.label:
            names[fields.label] = "label"
        return names

    def aligned(self, role: str) -> Source | None:
        """The file of targets, a line for each line of the role's source, if there is one."""
        return None

    def corpus(self, source: Source, role: str) -> PairedCorpus:
        usual_names = self._usual_names()
        kind = functools.partial(_InheritedFieldsCorpus, usual_names=usual_names) if usual_names else PairedCorpus
        corpus = kind(source=source, role=role, options=self.read, fields=self.fields(), aligned=self.aligned(role))
        return corpus.with_columns()

    def policy(self, vocabulary: Vocabulary, split: str) -> FitPolicy:
        if vocabulary.eos_id is None:
            raise MetalmError("The tokenizer has no EOS or SEP token to end a text with. Set its eos_token.")
        special_tokens = self.frame(vocabulary).size
        return FitPolicy(
            seq_len=self.seq_len,
            special_tokens=special_tokens,
            long_examples=self.long_examples,
            # Scoring keeps empty texts so that every line counts, unless their rows would have no token at all.
            skip_empty=split == "train" or not special_tokens,
        )

    def fixed_settings(self) -> dict[str, Any]:
        return super().fixed_settings() | {"data.long_examples": self.long_examples}


@dataclass(frozen=True, kw_only=True, eq=False)
class ClassificationSpec(PairedSpec):
    glue_task: str | None = None
    text_field: str = "text"
    pair_field: str | None = None
    label_field: str = "label"
    labels: Sequence[bool | int | str] | None = None
    regression: bool = False
    multi_label: bool = False
    seq_len: int = 128

    task: ClassVar[str] = "classification"
    passed_on: ClassVar[tuple[str, ...]] = ("glue_task", "text_field", "pair_field", "label_field")

    def __post_init__(self) -> None:
        super().__post_init__()
        labels = self.labels
        if any(isinstance(label, bool) for label in labels or ()):
            raise MetalmError("YAML reads yes, no, true and false as booleans. Quote them in data.labels.")
        has_default_fields = self.text_field == "text" and self.pair_field is None and self.label_field == "label"
        has_default_labels = (labels, self.regression) == (None, False)
        if self.glue_task is not None and not (has_default_fields and has_default_labels):
            raise MetalmError("data.glue_task sets the fields and the labels. Remove it, or the settings for those.")
        if self.multi_label and (self.regression or self.glue_task is not None):
            raise MetalmError("data.multi_label does not go with data.regression or data.glue_task. Remove one.")
        if labels is None:
            return
        if self.regression or isinstance(labels, str) or not 1 < len(set(self.declared_labels)) == len(labels):
            raise MetalmError(f"data.labels is {labels!r}. List two or more different classes, or none for regression.")
        self._set("labels", tuple(labels))

    @property
    def declared_labels(self) -> list[str]:
        if self.glue_task is not None:
            return list(find_task(self.glue_task).labels)
        return [label_text(str(label)) for label in self.labels or ()]

    def source(self, role: str) -> Any:
        """A GLUE task comes from the Hub, unless a source is given for any split."""
        is_given = any(DataSpec.source(self, split) is not None for split in SPLITS)
        if is_given or self.glue_task is None:
            return super().source(role)
        return find_task(self.glue_task).on_hub(role)

    def fields(self) -> Fields:
        literal_labels = self.order < 3
        if self.glue_task is not None:
            return dataclasses.replace(find_task(self.glue_task).fields, literal_labels=literal_labels)
        return Fields(
            first=field_template(self.text_field),
            second=field_template(self.pair_field) if self.pair_field else None,
            label=self.label_field,
            numeric=self.regression,
            multi_label=self.multi_label,
            classes=tuple(sorted(self.declared_labels)),
            literal_labels=literal_labels,
        )

    def corpus(self, source: Source, role: str) -> PairedCorpus:
        """-1 is no label in a `datasets.ClassLabel` column, or where the classes are listed without it."""
        corpus = super().corpus(source, role)
        declared = self.declared_labels
        features = getattr(source, "features", None) or {}
        is_class_label = hasattr(features.get(self.label_field), "names")
        if UNLABELLED in declared or corpus.fields.numeric or not (declared or is_class_label):
            return corpus
        fields = dataclasses.replace(corpus.fields, unlabelled=(UNLABELLED,))
        return dataclasses.replace(corpus, fields=fields)

    def policy(self, vocabulary: Vocabulary, split: str) -> FitPolicy:
        return dataclasses.replace(super().policy(vocabulary, split), skip_unlabelled=split != "test")

    @property
    def text_uses(self) -> tuple[TextUse, TextUse]:
        """A classifier writes no text, so it keeps its pretrained tokenizer for inputs unless more is asked for."""
        return ("input", "input") if self.add_characters else ("ignored", "ignored")

    def inheritable(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A GLUE task stands for the fields and the labels, so it never goes with them."""
        of_task = ("text_field", "pair_field", "label_field", "labels", "regression", "multi_label")
        usual = ClassificationSpec()
        has_own = any(getattr(self, name) != getattr(usual, name) for name in of_task)
        is_glue = self.glue_task or (settings.get("glue_task") and not has_own)
        return {name: value for name, value in settings.items() if name not in (of_task if is_glue else ["glue_task"])}

    def frame(self, vocabulary: Vocabulary) -> Frame:
        texts = ["a", "a"] if self.fields().second else ["a"]
        return Frame(vocabulary.tokenizer(*texts), len(texts))

    def objective(self, assembler: Assembler, vocabulary: Vocabulary, classes: dict[str, int]) -> Objective:
        known = None if self.fields().numeric else classes
        return ClassificationObjective(
            assembler, self.frame(vocabulary), vocabulary.pad_id, self.rows == "packed", known, self.multi_label
        )

    def described(self, vocabulary: Vocabulary) -> dict[str, Any]:
        if self.multi_label:
            metrics = ["accuracy", "f1", "micro_f1"]
        elif self.glue_task is not None:
            metrics = list(find_task(self.glue_task).metrics)
        elif self.regression:
            metrics = ["pearson", "spearman"]
        else:
            metrics = ["accuracy", "f1", "matthews"]
        return {"regression": self.fields().numeric, "multi_label": self.multi_label, "metrics": metrics}


@dataclass(frozen=True, kw_only=True, eq=False)
class TextToTextSpec(PairedSpec):
    input_template: str = "{text}"
    target_template: str = "{label}"
    train_target: str | list[str] | None = None
    validation_target: str | list[str] | None = None
    test_target: str | list[str] | None = None
    target_len: int = 128
    source_language: str | None = None
    target_language: str | None = None
    allowed_special: Sequence[str] = ()
    rows: RowMode = "buckets"

    task: ClassVar[str] = "text_to_text"
    passed_on: ClassVar[tuple[str, ...]] = ("target_template", "source_language")

    def __post_init__(self) -> None:
        require_choice("data.rows", self.rows, ("buckets", "max_length", "longest"))
        require_at_least("data.target_len", self.target_len, 3)
        allowed = self.allowed_special or ()
        self._set("allowed_special", (allowed,) if isinstance(allowed, str) else tuple(allowed))
        if not all(isinstance(token, str) and token.strip() for token in self.allowed_special):
            raise MetalmError(f"data.allowed_special is {allowed!r}. List tokens, or `sentinels` for all of T5's.")
        super().__post_init__()
        for role in SPLITS:
            if self.aligned(role) is None:
                continue
            if getattr(self, role) is None or (role == "validation" and self.validation_sets):
                raise MetalmError(f"data.{role}_target has no inputs to go with. Set data.{role} to one source.")
            if not self.fields().headerless:
                raise MetalmError("Aligned files have only the fields {text} and {label}. Use those in the templates.")

    @property
    def limit(self) -> Shape:
        return (self.seq_len, self.target_len)

    @property
    def languages(self) -> tuple[str | None, str | None]:
        return (self.source_language, self.target_language)

    def encoder(self, vocabulary: Vocabulary) -> Encoder:
        if vocabulary.unset_languages and self.order >= 3:
            raise MetalmError(
                f"The tokenizer marks each text with its language, and would take {vocabulary.tokenizer.src_lang} for "
                f"granted. Set {' and '.join(vocabulary.unset_languages)} to such a code."
            )
        allowed = named_tokens(vocabulary.tokenizer, self.allowed_special)
        return reading_as_tokens(vocabulary, allowed) if allowed else vocabulary

    @property
    def text_uses(self) -> tuple[TextUse, TextUse]:
        return ("input", "target")

    def whole_tokens(self, vocabulary: Vocabulary) -> list[str]:
        return [*super().whole_tokens(vocabulary), *named_tokens(vocabulary.tokenizer, self.allowed_special)]

    def aligned(self, role: str) -> Source | None:
        return getattr(self, f"{role}_target")

    def fields(self) -> Fields:
        fields = Fields(
            first=parse_template("data.input_template", self.input_template),
            second=parse_template("data.target_template", self.target_template),
            second_is_answer=True,
            literal_labels=self.order < 3,
        )
        headerless = ("text", "label") if set(fields.names) <= {"text", "label"} else ()
        # `{Question:}` reads `Question` or, where there is none, `Question:`.
        templates = self.input_template + self.target_template
        aliases = {name: f"{name}:" for name in fields.names if f"{{{name}:}}" in templates}
        aliases |= {"text": "input", "label": "target"}
        return dataclasses.replace(fields, headerless=headerless, aliases=aliases)

    def frame(self, vocabulary: Vocabulary) -> Frame:
        return Frame(vocabulary.tokenizer("a"), texts=1, end=vocabulary.eos_id)

    def target_frame(self, vocabulary: Vocabulary) -> Frame:
        return Frame(vocabulary.tokenizer(text_target="a"), texts=1, end=vocabulary.eos_id)

    def policy(self, vocabulary: Vocabulary, split: str) -> FitPolicy:
        policy = super().policy(vocabulary, split)
        frame = self.target_frame(vocabulary)
        return dataclasses.replace(
            policy,
            target_len=self.target_len,
            target_special_tokens=frame.size,
            dropped_after_truncation=frame.closing_size if self.order >= 3 else 0,
        )

    def objective(self, assembler: Assembler, vocabulary: Vocabulary, classes: dict[str, int]) -> Objective:
        return TextToTextObjective(assembler, self.frame(vocabulary), self.target_frame(vocabulary), vocabulary.pad_id)

    def described(self, vocabulary: Vocabulary) -> dict[str, Any]:
        return {
            "target_len": self.target_len,
            "target_language": vocabulary.target_language,
            "input_template": self.input_template,
            "allowed_special": named_tokens(vocabulary.tokenizer, self.allowed_special),
        }

    def fixed_settings(self) -> dict[str, Any]:
        return super().fixed_settings() | {
            "data.target_len": self.target_len,
            "data.target_language": self.target_language,
            "data.allowed_special": list(self.allowed_special) or None,
        }


def _only_field_as(alias: str, template: Template) -> dict[str, str]:
    names = {name for _, name in template if name}
    return dict.fromkeys(names - {alias}, alias) if len(names) == 1 else {}
