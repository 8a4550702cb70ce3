"""The data module for labelled texts and pairs."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from datamodules.description import DataDescription, match_label
from datamodules.errors import MetalmError, suggestion
from datamodules.pairs.corpus import Fields, label_text
from datamodules.pairs.examples import LabelledExamples
from datamodules.pairs.framing import Frame
from datamodules.pairs.glue import find_task
from datamodules.sources import Source
from datamodules.store.arrays import Store
from datamodules.store.pairs import stored_text
from datamodules.tasks.paired import PairedDataModule


class ClassificationDataModule(PairedDataModule):
    """Texts or pairs of texts, each with a class or a number.

    It also takes what every data module does: `tokenizer`, `seq_len`, `batch_size`, `metadata` and more. See
    docs/configuration.md.

    Args:
        glue_task: A GLUE task, such as `sst2`, which sets the fields, labels and metrics. With no files, the Hub's.
        text_field: The field, or dotted path, that holds the text.
        pair_field: The field of a second text.
        label_field: The field of the label.
        labels: The classes, in order. The default is those of the training data, or without any the model's.
        regression: Whether the label is a number to predict.
        seq_len: The longest row, in tokens. A packed row holds as many examples as fit.
    """

    _task: ClassVar[str] = "classification"

    def __init__(
        self,
        train: Source | None = None,
        validation: Source | None = None,
        test: Source | None = None,
        *,
        glue_task: str | None = None,
        text_field: str = "text",
        pair_field: str | None = None,
        label_field: str = "label",
        labels: list[bool | int | str] | None = None,
        regression: bool = False,
        seq_len: int = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, validation, test, seq_len=seq_len, **kwargs)
        if any(isinstance(label, bool) for label in labels or ()):
            raise MetalmError("YAML reads yes, no, true and false as booleans. Quote them in data.labels.")
        self._labels = [label_text(str(label)) for label in labels or ()]
        if labels is not None and (
            regression or isinstance(labels, str) or not 1 < len(set(self._labels)) == len(labels)
        ):
            raise MetalmError(f"data.labels is {labels!r}. List two or more different classes, or none for regression.")
        second = (("", pair_field),) if pair_field else None
        self._fields = Fields(first=(("", text_field),), second=second, label=label_field, numeric=regression)
        self._metrics = ["pearson", "spearman"] if regression else ["accuracy", "f1", "matthews"]
        if glue_task is None:
            return
        if (text_field, pair_field, label_field, labels, regression) != ("text", None, "label", None, False):
            raise MetalmError("data.glue_task sets the fields and the labels. Remove it, or the settings for those.")
        task = find_task(glue_task)
        self._fields, self._labels, self._metrics = task.fields, list(task.labels), list(task.metrics)
        if all(source is None for source in self.sources.values()):
            self.sources = {split: task.on_hub(split) for split in self.sources}

    def describe(self) -> DataDescription:
        return dataclasses.replace(
            super().describe(), label_names=self._label_names(), regression=self._fields.numeric, metrics=self._metrics
        )

    def _label_names(self) -> list[str]:
        if self._labels or self._fields.numeric:
            return self._labels
        if self.sources["train"] is None and self.trainer is not None:
            known: list[str] = getattr(self.trainer.lightning_module, "default_labels", list)()
            # The inputs of a prediction may have a label column, and it says nothing about the model.
            if known or self.trainer.state.fn == "predict":
                return known
        role = next((role for role, source in self.sources.items() if source is not None), None)
        if role is None:
            return []
        # Checkpoints ask too, when the source may have changed or gone.
        opened: Any = self._splits.get(role)
        found = (self._store(role) if opened is None else opened.chunks.store).facts["labels"]
        if role == "train" and len(found) < 2:
            raise MetalmError(f"Every label in data.train is {found[0]!r}. Check data.label_field and max_documents.")
        # Numbers by their value, so that class 10 follows class 9.
        return sorted(found, key=int if all(name.removeprefix("-").isdecimal() for name in found) else None)

    def _frame(self) -> Frame:
        texts = ["a", "a"] if self._fields.second else ["a"]
        encoded = self._vocabulary.tokenizer(*texts)
        return Frame(encoded, len(texts))

    def _examples(self, split: str, *common: Any) -> LabelledExamples:
        store = common[0].store
        # Test data may be there to be predicted, and then its labels do not matter.
        classes = None if self._fields.numeric else self._classes(store, strict=split != "test")
        is_pair = self._fields.second is not None
        return LabelledExamples(*common, is_pair=is_pair, packed=self.rows == "packed", classes=classes)

    def _classes(self, store: Store, strict: bool) -> np.ndarray:
        names, found = self._label_names(), store.facts["labels"]
        exact = {name: index for index, name in enumerate(names)}
        # The order of classes that were merely found in the training data is no one's numbering.
        declared = self._labels or self.sources["train"] is None
        classes = [
            match_label(label, names) if declared and label not in exact else exact.get(label) for label in found
        ]
        if strict and None in classes:
            unseen = classes.index(None)
            place = stored_text(store, "place", int(np.argmax(store["label"] == unseen)))
            raise MetalmError(
                f"{place}: the label {found[unseen]!r} is not one of {names[:20]}.{suggestion(found[unseen], names)}\n"
                "Fix the record, or list every class in data.labels."
            )
        return np.array([index or 0 for index in classes], np.int64)

    def _require_answers(self, store: Store) -> None:
        if len(missing := np.flatnonzero(np.isnan(store["label"]))):
            raise MetalmError(
                f"{stored_text(store, 'place', int(missing[0]))}: there is no label in the field "
                f"{self._fields.label!r}, so it cannot be scored. Add the labels, or use metalm predict."
            )
        if not self._fields.numeric:
            self._classes(store, strict=True)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"data.labels": self._label_names()}
