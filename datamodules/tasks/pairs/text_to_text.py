"""Inputs with a text as their answer, for an encoder-decoder model."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from datamodules.base import DataModule
from datamodules.batches import Seq2SeqBatch
from datamodules.batching.assembly import Assembler
from datamodules.batching.collation import (
    Frame,
    Objective,
    first_texts,
    seq2seq_batch,
    seq2seq_frames,
)
from datamodules.batching.loader import Loader
from datamodules.batching.packing import RowMode, Shape
from datamodules.description import DataDescription, Usage
from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.metadata.config import MetadataConfig
from datamodules.read.options import ReadOptions, Source, ValidationSource
from datamodules.spec import SPLITS
from datamodules.store.arrays import stored_text
from datamodules.store.cutting import LongExamples
from datamodules.store.examples import Rows
from datamodules.store.text import TextUse
from datamodules.store.tokenising import Encoder
from datamodules.store.vocabulary import Vocabulary, named_tokens, reading_as_tokens
from datamodules.tasks.card import document_code, usage_of
from datamodules.tasks.pairs.corpus import (
    Fields,
    parse_template,
)
from datamodules.tasks.pairs.cutting import FitPolicy
from datamodules.tasks.pairs.spec import PairedSpec, second_texts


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

    task = "text_to_text"
    passed_on = ("target_template", "source_language")
    fixed_on_resume = (*PairedSpec.fixed_on_resume, "target_len", "target_language")

    def __post_init__(self) -> None:
        require_choice("data.rows", self.rows, ("buckets", "max_length", "longest"))
        require_at_least("data.target_len", self.target_len, 3)
        allowed = self.allowed_special or ()
        self.set_field("allowed_special", (allowed,) if isinstance(allowed, str) else tuple(allowed))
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
        frame, _ = seq2seq_frames(vocabulary)
        return frame

    def policy(self, vocabulary: Vocabulary, split: str) -> FitPolicy:
        policy = super().policy(vocabulary, split)
        _, frame = seq2seq_frames(vocabulary)
        return dataclasses.replace(
            policy,
            target_len=self.target_len,
            target_special_tokens=frame.size,
            dropped_after_truncation=frame.closing_size if self.order >= 3 else 0,
        )

    def objective(self, assembler: Assembler, vocabulary: Vocabulary) -> Objective:
        return TextToTextObjective(assembler, *seq2seq_frames(vocabulary), vocabulary.pad_id)

    def described(self, vocabulary: Vocabulary) -> dict[str, Any]:
        return {
            "target_len": self.target_len,
            "target_language": vocabulary.target_language,
            "input_template": self.input_template,
            "allowed_special": named_tokens(vocabulary.tokenizer, self.allowed_special),
        }

    def fixed_settings(self) -> dict[str, Any]:
        return super().fixed_settings() | {"data.allowed_special": list(self.allowed_special) or None}

    @staticmethod
    def usage(data: DataDescription, vocabulary: Vocabulary) -> Usage:
        code = document_code(data, vocabulary, seq2seq_frames(vocabulary)[0].gap_ids)
        note = "The text is `input_template`, from the settings above, with its fields filled in."
        return usage_of(data, "to write a target for each input", code, note)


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
        return self.evaluation_loader("test")


class TextToTextObjective:
    def __init__(self, assembler: Assembler, frame: Frame, target_frame: Frame, pad_id: int) -> None:
        self.assembler = assembler
        self._frame = frame
        self._target_frame = target_frame
        self._pad_id = pad_id

    def target_count(self, examples: np.ndarray) -> int:
        return int(examples["target_length"].sum())

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> Seq2SeqBatch:
        inputs = self._frame.around([first_texts(self.assembler, rows.examples)])
        targets = self._target_frame.around([second_texts(self.assembler, rows.examples)])
        targets = targets.shortened(rows.examples["target_length"].astype(np.int64))  # A truncated one has no EOS.
        documents = self.assembler.table.documents(rows.examples)
        references = tuple(stored_text(store, "reference", document) for store, document in documents)
        return seq2seq_batch(rows, shape, step_targets, inputs, targets, references, self._pad_id)
