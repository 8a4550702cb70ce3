"""The data module for documents with metadata."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from datamodules.examples.cutting import LongDocuments
from datamodules.metadata.config import MetadataConfig
from datamodules.modules.base import DataModule
from datamodules.planning.steps import RowMode
from datamodules.sources.options import ReadOptions, Source, ValidationSource
from datamodules.specs.base import DataSpec
from datamodules.specs.documents import CausalSpec


class MetadataDataModule(DataModule):
    """Documents with metadata, as chunks for a causal language model.

    A batch has `input_ids`, `position_ids`, `segment_ids` and `labels`, each as [rows, length]. The labels are already
    shifted: each is the next token, or -100.

    Example:
        ```python
        data = metalm.MetadataDataModule("train.jsonl", tokenizer="distilbert/distilgpt2", metadata={"keys": ["title"]})
        data.setup()
        batch = next(iter(data.train_dataloader()))
        ```

    Args:
        text_field: The field, or dotted path, that holds the text.
        long_documents: Cut into full chunks (`chunk`), cut at the ends of `sentences`, or keep the `first` chunk.
        min_last_chunk: Drop a long document's last chunk if it has fewer text tokens than this.
        matched_with: Cut and order the text so that it is the same under each of these metadata settings.
        rows: `packed`, one example padded to `max_length` or to the `longest`, or a few fixed `buckets`.
    """

    spec_class: ClassVar[type[DataSpec]] = CausalSpec

    def __init__(
        self,
        train: Source | None = None,
        validation: ValidationSource | None = None,
        test: Source | None = None,
        *,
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
        super().__init__(locals())
