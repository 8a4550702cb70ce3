"""Next-token prediction on documents, and the spec that all tasks on chunks of documents share."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from datamodules.base import DataModule
from datamodules.batches import TokenBatch
from datamodules.batching.assembly import Assembler
from datamodules.batching.collation import Objective, token_batch
from datamodules.batching.packing import RowMode, Shape
from datamodules.description import DataDescription, Usage
from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.metadata.config import MetadataConfig, trained_format
from datamodules.read.options import ReadOptions, Source, ValidationSource
from datamodules.spec import DataSpec
from datamodules.store.builder import PreparedSource
from datamodules.store.checks import RECORD_NOTES, Account
from datamodules.store.cutting import CutPolicy, LongDocuments
from datamodules.store.examples import ExampleTable, Rows
from datamodules.store.text import Corpus, Texts
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.card import document_code, usage_of
from datamodules.tasks.prompts import opening_tokens

# What opens the assistant's turn in ChatML, Llama, Gemma, Mistral, Phi, Zephyr, DeepSeek, Alpaca and Vicuna.
_ASSISTANT = re.compile(
    r"<\|im_start\|>assistant|<\|start_header_id\|>assistant|<start_of_turn>model|\[/INST\]|<\|assistant\|>"
    r"|<｜Assistant｜>|### ?(?:Response|Assistant):|^Assistant:|\bASSISTANT:",
    re.MULTILINE,
)
# Articles about chat models quote their formats.
_LEAST_SHARE = 0.25
_CHUNKS_LOOKED_AT = 16


@dataclass(frozen=True, kw_only=True)
class _InheritedFieldCorpus(Corpus):
    """`text_field` is that of a model's training data. Other data may have the usual `text` in its place."""

    @property
    def text_fields(self) -> list[str]:
        return [self.text_field, "text"]

    def settings(self) -> list[Any]:
        return [*super().settings(), "text"]

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        has_only_text = "text" in fields and self.text_field.partition(".")[0] not in fields
        return super().texts({self.text_field: fields["text"]} if has_only_text else fields)


@dataclass(frozen=True, kw_only=True, eq=False)
class DocumentSpec(DataSpec):
    """For any task on chunks of documents. A subclass names its `task` and gives its `objective`."""

    text_field: str = "text"
    long_documents: LongDocuments = "chunk"
    min_last_chunk: int = 0

    ends_every_chunk: ClassVar[bool] = False
    passed_on: ClassVar[tuple[str, ...]] = ("text_field",)
    fixed_on_resume: ClassVar[tuple[str, ...]] = ("long_documents", "min_last_chunk")
    note_templates: ClassVar[dict[str, str]] = {
        "empty_texts": "{:,} empty texts were skipped.",
        **RECORD_NOTES,
        "dropped_tokens": "{:,} text tokens were dropped by data.long_documents or data.min_last_chunk.",
        "capped_prefixes": "{:,} chunks had their metadata capped at half of data.seq_len.",
        "capped_tag_tokens": "{:,} tag tokens were cut, where they left no room for text.",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("data.long_documents", self.long_documents, get_args(LongDocuments))
        require_at_least("data.min_last_chunk", self.min_last_chunk, 0)

    def corpus(self, source: Source, role: str) -> Corpus:
        corpus_class = _InheritedFieldCorpus if "text_field" in self.inherited else Corpus
        return corpus_class(source=source, role=role, options=self.read, text_field=self.text_field)

    def policy(self, vocabulary: Vocabulary, split: str) -> CutPolicy:
        if vocabulary.eos_id is None:
            raise MetalmError("The tokenizer has no EOS token to end a document with. Set its eos_token.")
        return CutPolicy(self.seq_len, self.long_documents, self.min_last_chunk, self.ends_every_chunk)

    def summary(self, account: Account) -> dict[str, Any]:
        sizes = {"documents": account.counts["documents"], "chunks": account.counts["examples"]}
        return sizes | account.counts_of("text_tokens", *self.note_templates)

    def notes(self, account: Account) -> list[str]:
        return account.sentences(self.note_templates)

    def why_no_documents(self, corpus: Corpus, counts: Counter[str]) -> str:
        return (
            f"has no text to use: of {counts['records']} records, "
            f"{counts['empty_texts']} are empty and {counts['bad_records']} are bad.\n"
            f"Check the source, and that data.text_field ({corpus.text_field!r}) names the text."
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class CausalSpec(DocumentSpec):
    task = "causal_lm"

    def objective(self, assembler: Assembler, vocabulary: Vocabulary) -> Objective:
        return CausalObjective(assembler, vocabulary.pad_id)

    def check_examples(self, sources: Sequence[PreparedSource], table: ExampleTable, vocabulary: Vocabulary) -> None:
        for source, (origin, _) in enumerate(sources):
            indices = table.source_range(source)
            stride = max(len(indices) // _CHUNKS_LOOKED_AT, 1)
            sample = table[indices[::stride][:_CHUNKS_LOOKED_AT]]
            marker = chat_marker([vocabulary.decode(tokens.tolist()) for tokens in table.text(sample)])
            if marker is not None:
                warnings.warn(
                    f"{origin.setting} looks like conversations in a chat template: it has {marker!r}. As plain "
                    "documents, their control tokens are split as text, and every turn is trained on. "
                    "Give the messages to metalm.ChatDataModule instead.",
                    stacklevel=1,
                )

    @staticmethod
    def usage(data: DataDescription, vocabulary: Vocabulary) -> Usage:
        code = document_code(data, vocabulary, [[vocabulary.bos_id], []], cap=data.seq_len // 2)
        usage = usage_of(data, "to predict the next token", code, "A whole document was followed by the EOS token.")
        config = trained_format(vars(data))
        (text,) = vocabulary.encode([usage.text])
        prompts = [opening_tokens(values, (), vocabulary, config, data.seq_len) + text for values in usage.metadata]
        return replace(usage, prompts=prompts, takes_tags=True)


@dataclass(frozen=True)
class CausalObjective:
    assembler: Assembler
    pad_id: int

    def target_count(self, examples: np.ndarray) -> int:
        return self.assembler.target_count(examples)

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> TokenBatch:
        return token_batch(rows, shape, step_targets, self.assembler.assemble(rows.examples), self.pad_id)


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


def chat_marker(texts: Sequence[str]) -> str | None:
    """What shows that these texts are conversations, if many of them are.

    >>> chat_marker(["[INST] Which way? [/INST] North.", "The ferry left."]), chat_marker(["The ferry left."])
    ('[/INST]', None)
    """
    markers = [match[0] for match in map(_ASSISTANT.search, texts) if match]
    return markers[0] if markers and len(markers) >= _LEAST_SHARE * len(texts) else None
