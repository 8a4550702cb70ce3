"""The specs of the tasks that cut documents into chunks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

from datamodules.encoder import Encoder
from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.examples.assembly import Assembler
from datamodules.examples.cutting import CutPolicy, LongDocuments
from datamodules.objectives.causal import CausalObjective
from datamodules.objectives.masked import MaskedObjective, Masking, reading_masks
from datamodules.objectives.objective import Objective
from datamodules.sources import Source
from datamodules.specs.base import DataSpec
from datamodules.store.corpus import Corpus, Texts
from datamodules.vocabulary import Vocabulary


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
class CausalSpec(DataSpec):
    text_field: str = "text"
    long_documents: LongDocuments = "chunk"
    min_last_chunk: int = 0

    task: ClassVar[str] = "causal_lm"
    ends_every_chunk: ClassVar[bool] = False
    passed_on: ClassVar[tuple[str, ...]] = ("text_field",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("data.long_documents", self.long_documents, get_args(LongDocuments))
        require_at_least("data.min_last_chunk", self.min_last_chunk, 0)

    def corpus(self, source: Source, role: str) -> Corpus:
        kind = _InheritedFieldCorpus if "text_field" in self.inherited else Corpus
        return kind(source=source, role=role, options=self.read, text_field=self.text_field)

    def policy(self, vocabulary: Vocabulary, split: str) -> CutPolicy:
        if vocabulary.eos_id is None:
            raise MetalmError("The tokenizer has no EOS token to end a document with. Set its eos_token.")
        return CutPolicy(self.seq_len, self.long_documents, self.min_last_chunk, self.ends_every_chunk)

    def objective(self, assembler: Assembler, vocabulary: Vocabulary, classes: dict[str, int]) -> Objective:
        return CausalObjective(assembler, vocabulary.pad_id)

    def fixed_settings(self) -> dict[str, Any]:
        own = {"data.long_documents": self.long_documents, "data.min_last_chunk": self.min_last_chunk}
        return super().fixed_settings() | own


@dataclass(frozen=True, kw_only=True, eq=False)
class MaskedSpec(CausalSpec):
    mask_probability: float = 0.15
    whole_words: bool = False
    masks_are_given: bool = False  # Not an argument: in prediction, the text has its own mask tokens.

    task: ClassVar[str] = "masked_lm"
    ends_every_chunk: ClassVar[bool] = True
    passed_on: ClassVar[tuple[str, ...]] = ("text_field", "mask_probability", "whole_words")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.mask_probability <= 1:
            raise MetalmError(
                f"data.mask_probability is {self.mask_probability}. Give a number above 0, and at most 1."
            )
        self._refuse_training_on_metadata("Metadata is never masked, so it cannot be trained on.")

    def encoder(self, vocabulary: Vocabulary) -> Encoder:
        if vocabulary.tokenizer.mask_token_id is None:
            raise MetalmError("The tokenizer has no mask token. Use one that has, such as BERT's or RoBERTa's.")
        return reading_masks(vocabulary) if self.masks_are_given else vocabulary

    def objective(self, assembler: Assembler, vocabulary: Vocabulary, classes: dict[str, int]) -> Objective:
        masking = Masking(self.mask_probability, self.whole_words, self.seed, self.masks_are_given)
        return MaskedObjective(assembler, vocabulary, masking)

    def fixed_settings(self) -> dict[str, Any]:
        own = {"data.mask_probability": self.mask_probability, "data.whole_words": self.whole_words}
        return super().fixed_settings() | own
