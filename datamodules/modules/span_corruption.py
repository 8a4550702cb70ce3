"""The data module for T5's pretraining objective."""

from pathlib import Path
from typing import Any, Literal

from datamodules.examples.cutting import LongDocuments
from datamodules.metadata.config import MetadataConfig
from datamodules.modules.base import DataModule
from datamodules.modules.causal_lm import MetadataDataModule
from datamodules.sources.options import ReadOptions, Source, ValidationSource
from datamodules.specs.spans import SpanCorruptionSpec


class SpanCorruptionDataModule(MetadataDataModule):
    """Documents with metadata, as chunks with spans hidden for a `Seq2SeqLM`: anew each epoch, fixed for evaluation.

    `seq_len` is the longest input, after its spans have become sentinels. The longest target follows from it.

    Batches are those of `TextToTextDataModule`.

    Example:
        ```python
        data = metalm.SpanCorruptionDataModule("train.jsonl", tokenizer="google-t5/t5-small", seq_len=128)
        print(data.preview())
        ```

    Args:
        noise_density: The share of each chunk's text tokens to hide.
        mean_span_length: The mean tokens in a random span.
        span_key: A local metadata key, such as `entity`, whose spans are hidden in place of random ones.
        text_field: The field, or dotted path, that holds the text.
        long_documents: Cut into full chunks (`chunk`), cut at the ends of `sentences`, or keep the `first` chunk.
        min_last_chunk: Drop a long document's last chunk if it has fewer text tokens than this.
        matched_with: Cut and order the text so that it is the same under each of these metadata settings.
        rows: A few fixed `buckets`, or one chunk padded to `max_length` or to the `longest`.
    """

    spec_class = SpanCorruptionSpec

    def __init__(
        self,
        train: Source | None = None,
        validation: ValidationSource | None = None,
        test: Source | None = None,
        *,
        noise_density: float = 0.15,
        mean_span_length: float = 3.0,
        span_key: str | None = None,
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
        DataModule.__init__(self, locals())
