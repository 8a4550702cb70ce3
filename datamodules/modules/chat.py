"""The data module for conversations."""

from pathlib import Path
from typing import Any, Literal

from datamodules.examples.fitting import LongExamples
from datamodules.metadata.config import MetadataConfig
from datamodules.modules.base import DataModule
from datamodules.modules.causal_lm import MetadataDataModule
from datamodules.planning.steps import RowMode
from datamodules.sources.options import ReadOptions, Source, ValidationSource
from datamodules.specs.chat import ChatSpec


class ChatDataModule(MetadataDataModule):
    """Conversations with metadata, for a causal language model. The loss is on the assistant's turns.

    A record has `messages`, ShareGPT's `conversations`, or `prompt` with `completion`. Its text tokens are the content
    of each assistant turn, and the token that ends it.

    Batches are those of `MetadataDataModule`.

    Example:
        ```python
        model = metalm.CausalLM("HuggingFaceTB/SmolLM2-135M-Instruct")
        metalm.Trainer(max_steps=100).fit(model, metalm.ChatDataModule("chats.jsonl", seq_len=128))
        ```

    Args:
        messages_field: The field, or dotted path, that holds the turns, if it has another name.
        chat_template: Jinja, or a file of it. The default is the tokenizer's, or a plain one if it has none.
        long_examples: `cut` a conversation after the last assistant turn that fits, or `skip` it. Either is reported.
        matched_with: Cut and order the text so that it is the same under each of these metadata settings.
        rows: `packed`, one example padded to `max_length` or to the `longest`, or a few fixed `buckets`.
    """

    spec_class = ChatSpec

    def __init__(
        self,
        train: Source | None = None,
        validation: ValidationSource | None = None,
        test: Source | None = None,
        *,
        messages_field: str | None = None,
        chat_template: str | None = None,
        long_examples: LongExamples = "cut",
        matched_with: list[MetadataConfig] | None = None,
        mixture: dict[str, Any] | None = None,
        stages: list[dict[str, Any]] | None = None,
        where: dict[str, Any] | None = None,
        tokenizer: Any = None,
        seq_len: int = 1024,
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
