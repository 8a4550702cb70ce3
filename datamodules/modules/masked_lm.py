"""The data module for masked language modelling."""

from pathlib import Path
from typing import Any, Literal

from datamodules.examples.cutting import LongDocuments
from datamodules.loader import Loader
from datamodules.metadata.config import MetadataConfig
from datamodules.modules.base import DataModule
from datamodules.modules.causal_lm import MetadataDataModule
from datamodules.planning.steps import RowMode
from datamodules.sources.options import ReadOptions, Source, ValidationSource
from datamodules.specs.documents import MaskedSpec
from datamodules.splits.split import Split


class MaskedLMDataModule(MetadataDataModule):
    """Documents with metadata, as chunks with some text tokens hidden: anew each epoch, and fixed for evaluation.

    Of the hidden tokens, 80% become the mask token, 10% become a random token and 10% stay as they are.

    A batch has `input_ids` as [rows, length], and the hidden tokens' `columns` and `labels` as [rows, slots].

    Example:
        ```python
        data = metalm.MaskedLMDataModule("train.jsonl", tokenizer="FacebookAI/roberta-base", whole_words=True)
        print(data.preview())
        ```

    Args:
        mask_probability: The share of each chunk's text tokens to hide.
        whole_words: Hide all of a word's tokens or none.
        text_field: The field, or dotted path, that holds the text.
        long_documents: Cut into full chunks (`chunk`), cut at the ends of `sentences`, or keep the `first` chunk.
        min_last_chunk: Drop a long document's last chunk if it has fewer text tokens than this.
        matched_with: Cut and order the text so that it is the same under each of these metadata settings.
        rows: `packed`, one example padded to `max_length` or to the `longest`, or a few fixed `buckets`.
    """

    spec_class = MaskedSpec

    def __init__(
        self,
        train: Source | None = None,
        validation: ValidationSource | None = None,
        test: Source | None = None,
        *,
        mask_probability: float = 0.15,
        whole_words: bool = False,
        text_field: str = "text",
        long_documents: LongDocuments = "chunk",
        min_last_chunk: int = 0,
        matched_with: list[MetadataConfig] | None = None,
        mixture: dict[str, Any] | None = None,
        stages: list[dict[str, Any]] | None = None,
        where: dict[str, Any] | None = None,
        tokenizer: Any = None,
        seq_len: int = 512,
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
        DataModule.__init__(self, locals())

    def predict_dataloader(self) -> Loader:
        """The test data with nothing hidden. Where a text spells the mask token, that is to be filled in."""
        self._filling = self.replace(masks_are_given=True)
        self._filling.trainer = self.trainer
        return self._filling._evaluation_loader("test")

    def prediction_split(self) -> Split:
        return self._filling.pipeline.required_split("test")
