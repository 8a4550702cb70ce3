"""Classification and regression, on texts or pairs of texts."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from datamodules.base import DataModule
from datamodules.batches import ClassificationBatch
from datamodules.batching.assembly import Assembler
from datamodules.batching.collation import Frame, Objective, RowLayout, Slots, first_texts
from datamodules.batching.loader import Loader
from datamodules.batching.packing import RowMode, Shape
from datamodules.description import DataDescription, Usage
from datamodules.errors import MetalmError
from datamodules.metadata.config import MetadataConfig
from datamodules.pipeline import Pipeline
from datamodules.read.options import ReadOptions, Source, ValidationSource
from datamodules.spec import SPLITS, DataSpec
from datamodules.split import Split, built_sources
from datamodules.store.builder import all_shards
from datamodules.store.cutting import LongExamples
from datamodules.store.examples import ExamplesManifest, Rows
from datamodules.store.text import TextUse
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.card import document_code, usage_of
from datamodules.tasks.pairs.corpus import (
    UNLABELLED,
    Fields,
    PairedCorpus,
    field_template,
    label_text,
)
from datamodules.tasks.pairs.cutting import FitPolicy, PairManifest, labels_in
from datamodules.tasks.pairs.labels import Classes, class_indices, classes_in, find_task
from datamodules.tasks.pairs.spec import PairedSpec, second_texts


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

    task = "classification"
    passed_on = ("glue_task", "text_field", "pair_field", "label_field")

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
        self.set_field("labels", tuple(labels))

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
        defaults = ClassificationSpec()
        sets_fields = any(getattr(self, name) != getattr(defaults, name) for name in of_task)
        is_glue = self.glue_task or (settings.get("glue_task") and not sets_fields)
        return {name: value for name, value in settings.items() if name not in (of_task if is_glue else ["glue_task"])}

    def frame(self, vocabulary: Vocabulary) -> Frame:
        texts = ["a", "a"] if self.fields().second else ["a"]
        return Frame(vocabulary.tokenizer(*texts), len(texts))

    def objective(
        self, assembler: Assembler, vocabulary: Vocabulary, classes: dict[str, int] | None = None
    ) -> Objective:
        """`classes` gives the index of each label in the data. Regression has none."""
        return ClassificationObjective(
            assembler, self.frame(vocabulary), vocabulary.pad_id, self.rows == "packed", classes, self.multi_label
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

    @staticmethod
    def usage(data: DataDescription, vocabulary: Vocabulary) -> Usage:
        single, pair = (Frame(vocabulary.tokenizer(*["a"] * texts), texts).gap_ids for texts in (1, 2))
        purpose = "to give texts a number" if data.regression else "to classify texts"
        return usage_of(data, purpose, document_code(data, vocabulary, single, pair))


class ClassificationPipeline(Pipeline):
    """The classes may come from the training data or the model, and the labels of every split must be among them."""

    spec: ClassificationSpec

    @functools.cached_property
    def classes(self) -> Classes:
        """Those of `data.labels`, or else the training data's, the model's, or those of the first other split."""
        spec = self.spec
        if spec.fields().numeric or spec.declared_labels:
            return Classes(spec.declared_labels, "user")
        # The inputs of a prediction may have a label column, and it says nothing about the model.
        if spec.source("train") is None and (self.model.labels or self.model.stage == "predict"):
            return Classes(list(self.model.labels), "model")
        role = next((role for role in SPLITS if spec.source(role) is not None), None)
        sources = built_sources(spec, role, self.vocabulary, self.builder) if role else []
        return classes_in(all_shards(sources), role, spec.fields())

    def prepare(self, name: str) -> Split | None:
        split = super().prepare(name)
        if split is not None:
            self._class_indices(split, strict=name != "test")
        return split

    def require_answers(self, name: str) -> None:
        super().require_answers(name)
        self._class_indices(self.required_split(name), strict=True)

    def objective(self, split: Split, assembler: Assembler) -> Objective:
        return self.spec.objective(assembler, self.vocabulary, self._class_indices(split, strict=False))

    def describe(self) -> DataDescription:
        description = super().describe()
        names, order = self.classes
        return dataclasses.replace(description, label_names=names, labels_are_sorted=order == "sorted")

    def fixed_settings(self) -> dict[str, Any]:
        return super().fixed_settings() | {"data.labels": self.classes.names}

    def _class_indices(self, split: Split, strict: bool) -> dict[str, int] | None:
        return None if self.spec.fields().numeric else class_indices(split.sources, self.classes, strict)


class ClassificationDataModule(DataModule):
    """Texts or pairs of texts, each with a class or a number. A packed row holds as many examples as fit.

    A batch has `input_ids` as [rows, length], and `labels` as [rows, slots], with a slot for each example in a row.

    Example:
        ```python
        data = metalm.ClassificationDataModule("reviews.csv", tokenizer="google-bert/bert-base-cased")
        print(data.preview())
        ```

    Args:
        glue_task: A GLUE task, such as `sst2`, which sets the fields, labels and metrics. With no files, the Hub's.
        text_field: The field, or dotted path, that holds the text.
        pair_field: The field of a second text.
        label_field: The field of the label.
        labels: The classes, in order. The default is those that the training data names or has, or else the model's.
        regression: Whether the label is a number to predict.
        multi_label: Whether an example has any number of labels: a list, joined text, or 0/1 flags.
        long_examples: `cut` an example that does not fit, or `skip` it. Either is reported.
        rows: `packed`, one example padded to `max_length` or to the `longest`, or a few fixed `buckets`.
    """

    spec_class = ClassificationSpec
    pipeline_class = ClassificationPipeline

    def __init__(
        self,
        train: Source | None = None,
        validation: ValidationSource | None = None,
        test: Source | None = None,
        *,
        glue_task: str | None = None,
        text_field: str = "text",
        pair_field: str | None = None,
        label_field: str = "label",
        labels: list[str | bool | int] | None = None,  # With `bool` first, jsonargparse makes a quoted "no" false.
        regression: bool = False,
        multi_label: bool = False,
        long_examples: LongExamples = "cut",
        mixture: dict[str, Any] | None = None,
        stages: list[dict[str, Any]] | None = None,
        where: dict[str, Any] | None = None,
        tokenizer: Any = None,
        seq_len: int = 128,
        batch_size: int = 8,
        metadata: MetadataConfig | None = None,
        add_characters: bool | None = None,
        rows: RowMode = "packed",
        buckets: int = 4,
        validation_fraction: float = 0.05,
        max_held_out: int | None = 2000,
        max_documents: int | None = None,
        on_bad_record: Literal["error", "skip"] = "error",
        read: ReadOptions | None = None,
        num_workers: int = 0,
        cache_dir: str | Path | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(locals())

    def predict_dataloader(self) -> Loader:
        return self.evaluation_loader("test")


class ClassificationObjective:
    """`classes` gives the description's index of each label in the data. It is None for regression."""

    def __init__(
        self,
        assembler: Assembler,
        frame: Frame,
        pad_id: int,
        packed: bool,
        classes: dict[str, int] | None,
        multi_label: bool = False,
    ) -> None:
        self.assembler = assembler
        self._frame = frame
        self._pad_id = pad_id
        self._classes = classes
        self._multi_label = multi_label
        manifests = [shard.examples.manifest(ExamplesManifest) for shard in assembler.table.shards]
        shortest = min(manifest.shortest for manifest in manifests if manifest.counts["examples"])
        self._shortest = max(shortest, 1) if packed else None

    def target_count(self, examples: np.ndarray) -> int:
        return len(examples)

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> ClassificationBatch:
        texts = [first_texts(self.assembler, rows.examples)]
        if self._frame.texts == 2:
            texts.append(second_texts(self.assembler, rows.examples))
        framed = self._frame.around(texts)
        layout = RowLayout(rows, framed.lengths, shape[0])
        most_in_a_row = shape[0] // self._shortest if self._shortest else 1
        slots = Slots(rows.sizes, most_in_a_row)
        labels = self._label_sets(rows.examples) if self._multi_label else self._labels(rows.examples)
        lengths = slots.place(framed.lengths)
        ends = lengths.cumsum(dim=1)
        return ClassificationBatch(
            input_ids=layout.place(framed.tokens, self._pad_id),
            token_type_ids=layout.place(framed.types),
            position_ids=layout.position_ids(),
            segment_ids=layout.segment_ids(),
            kinds=layout.place(framed.kinds),
            starts=(ends - lengths) * slots.used,
            ends=(ends - 1) * slots.used,
            labels=slots.place(labels),
            scored=slots.used,
            step_targets=torch.tensor(step_targets),
            info=layout.info(int(rows.examples["text_tokens"].sum())),
        )

    def _labels(self, examples: np.ndarray) -> np.ndarray:
        # A missing or unknown label becomes 0. That happens only in prediction, which reads no labels.
        labels = np.zeros(len(examples), np.float32 if self._classes is None else np.int64)
        for index, (store, document) in enumerate(self.assembler.table.documents(examples)):
            stored = store["label"][document]
            if np.isnan(stored):
                continue
            if self._classes is None:
                labels[index] = stored
            else:
                labels[index] = self._classes.get(store.manifest(PairManifest).labels[int(stored)], 0)
        return labels

    def _label_sets(self, examples: np.ndarray) -> np.ndarray:
        classes = self._classes or {}
        applies = np.zeros((len(examples), max(classes.values(), default=0) + 1), np.float32)
        for index, (store, document) in enumerate(self.assembler.table.documents(examples)):
            stored = store["label"][document]
            labels = (
                []
                if np.isnan(stored)
                else labels_in(store.manifest(PairManifest).labels[int(stored)], multi_label=True)
            )
            applies[index, [classes[label] for label in labels if label in classes]] = 1
        return applies
