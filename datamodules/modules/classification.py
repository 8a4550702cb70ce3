"""The data module for labelled texts and pairs."""

from pathlib import Path
from typing import Any, Literal

from datamodules.examples.fitting import LongExamples
from datamodules.loader import Loader
from datamodules.metadata.config import MetadataConfig
from datamodules.modules.base import DataModule
from datamodules.planning.steps import RowMode
from datamodules.sources.options import ReadOptions, Source, ValidationSource
from datamodules.specs.paired import ClassificationSpec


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
        return self._evaluation_loader("test")
