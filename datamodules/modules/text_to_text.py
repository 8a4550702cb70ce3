"""The data module for inputs with a text as their answer."""

from pathlib import Path
from typing import Any, Literal

from datamodules.examples.fitting import LongExamples
from datamodules.loader import Loader
from datamodules.metadata.config import MetadataConfig
from datamodules.modules.base import DataModule
from datamodules.sources.options import ReadOptions, Source, ValidationSource
from datamodules.specs.paired import TextToTextSpec


class TextToTextDataModule(DataModule):
    """Inputs and targets, from records, from `input TAB target` lines, or from two line-aligned files.

    In lines and in aligned files, the input is the field `text` and the target is the field `label`. Records may also
    name those two `input` and `target`.

    A batch has `input_ids` as [rows, length], and `labels` as [rows, target length], with -100 for padding.

    Example:
        ```python
        data = metalm.TextToTextDataModule("pairs.tsv", tokenizer="google-t5/t5-small", input_template="fix: {text}")
        print(data.preview())
        ```

    Args:
        input_template: The input, with fields in braces, such as `question: {question} passage: {passage}`.
        target_template: The target, likewise.
        train_target: A file whose lines are the targets of the lines of `train`.
        validation_target: As `train_target`.
        test_target: As `train_target`.
        target_len: The longest target in tokens, and the most that is generated.
        source_language: The inputs' language code, for a tokenizer such as mBART's or NLLB's.
        target_language: The targets' code. Generation starts with it too.
        allowed_special: Special tokens that a text may spell, and that outputs keep. `sentinels` stands for all of
            T5's, and a token that the vocabulary lacks is added.
        long_examples: `cut` an example that does not fit, or `skip` it. Either is reported.
        rows: A few fixed `buckets`, whose batches hold up to `batch_size x (seq_len + target_len)` tokens; or
            `batch_size` examples padded to `max_length` or to the `longest`.
    """

    spec_class = TextToTextSpec

    def __init__(
        self,
        train: Source | None = None,
        validation: ValidationSource | None = None,
        test: Source | None = None,
        *,
        input_template: str = "{text}",
        target_template: str = "{label}",
        train_target: str | list[str] | None = None,
        validation_target: str | list[str] | None = None,
        test_target: str | list[str] | None = None,
        target_len: int = 128,
        source_language: str | None = None,
        target_language: str | None = None,
        allowed_special: list[str] | None = None,
        long_examples: LongExamples = "cut",
        mixture: dict[str, Any] | None = None,
        stages: list[dict[str, Any]] | None = None,
        where: dict[str, Any] | None = None,
        tokenizer: Any = None,
        seq_len: int = 512,
        batch_size: int = 8,
        metadata: MetadataConfig | None = None,
        add_characters: bool | None = None,
        rows: Literal["buckets", "max_length", "longest"] = "buckets",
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
