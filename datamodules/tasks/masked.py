"""Masked language modelling on chunks of documents."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from datamodules.base import DataModule
from datamodules.batches import IGNORE, Kind, MaskedBatch
from datamodules.batching.assembly import Assembler
from datamodules.batching.collation import Objective, RowLayout, Slots
from datamodules.batching.draws import Purpose, uniform
from datamodules.batching.loader import Loader
from datamodules.batching.packing import RowMode, Shape
from datamodules.description import DataDescription, Usage
from datamodules.errors import MetalmError
from datamodules.metadata.config import MetadataConfig
from datamodules.read.options import ReadOptions, Source, ValidationSource
from datamodules.split import Split
from datamodules.store.cutting import LongDocuments
from datamodules.store.examples import Rows
from datamodules.store.tokenising import Encoder
from datamodules.store.vocabulary import Vocabulary, reading_as_tokens
from datamodules.tasks.card import document_code, usage_of
from datamodules.tasks.causal import DocumentSpec, MetadataDataModule

_ROUNDING, _ORDER, _TREATMENT, _REPLACEMENT = range(4)
_AS_MASK = 0.8
_AS_RANDOM = 0.1
_SLOT_MULTIPLE = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class MaskedSpec(DocumentSpec):
    mask_probability: float = 0.15
    whole_words: bool = False
    masks_are_given: bool = False  # Not an argument: in prediction, the text has its own mask tokens.

    task = "masked_lm"
    ends_every_chunk = True
    passed_on = ("text_field", "mask_probability", "whole_words")
    fixed_on_resume = (*DocumentSpec.fixed_on_resume, "mask_probability", "whole_words")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.mask_probability <= 1:
            raise MetalmError(
                f"data.mask_probability is {self.mask_probability}. Give a number above 0, and at most 1."
            )
        self.refuse_training_on_metadata("Metadata is never masked, so it cannot be trained on.")

    def encoder(self, vocabulary: Vocabulary) -> Encoder:
        if vocabulary.tokenizer.mask_token_id is None:
            raise MetalmError("The tokenizer has no mask token. Use one that has, such as BERT's or RoBERTa's.")
        return reading_as_tokens(vocabulary, [vocabulary.tokenizer.mask_token]) if self.masks_are_given else vocabulary

    def objective(self, assembler: Assembler, vocabulary: Vocabulary) -> Objective:
        masking = Masking(self.mask_probability, self.whole_words, self.seed, self.masks_are_given)
        return MaskedObjective(assembler, vocabulary, masking)

    @staticmethod
    def usage(data: DataDescription, vocabulary: Vocabulary) -> Usage:
        code = document_code(data, vocabulary, [[vocabulary.bos_id], [vocabulary.eos_id]], cap=data.seq_len // 2)
        return replace(usage_of(data, "to predict masked tokens", code), takes_tags=True)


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
        return self._filling.evaluation_loader("test")

    def prediction_split(self) -> Split:
        return self._filling.pipeline.required_split("test")


@dataclass(frozen=True)
class Masking:
    share: float
    whole_words: bool
    seed: int
    masks_are_given: bool = False  # The text has its own mask tokens, to be filled in.


class _Hidden(NamedTuple):
    """The hidden tokens of some chunks, in order."""

    among_text: np.ndarray  # Indices into the chunks' text tokens, end to end.
    chunks: np.ndarray
    positions: np.ndarray  # Among their own chunk's text tokens.


class MaskedObjective:
    """Each draw is keyed by the token's place in its document, so metadata, packing and batching never move a mask."""

    def __init__(self, assembler: Assembler, vocabulary: Vocabulary, masking: Masking) -> None:
        self.assembler = assembler
        self._masking = masking
        self._pad_id = vocabulary.pad_id
        self._mask_id = vocabulary.tokenizer.mask_token_id
        self._is_ordinary = ~np.isin(np.arange(vocabulary.size), vocabulary.special_ids)
        self._ordinary = np.flatnonzero(self._is_ordinary)
        self._starts_word = vocabulary.starts_word if masking.whole_words else None
        by_shard = [shard.examples["text_length_counts"] for shard in assembler.table.shards]
        self._text_length_counts = np.zeros(max(map(len, by_shard)), np.int64)
        for counts in by_shard:
            self._text_length_counts[: len(counts)] += counts

    def target_count(self, examples: np.ndarray) -> int:
        return len(self._hidden(examples).chunks)

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> MaskedBatch:
        chunks = self.assembler.assemble(rows.examples)
        hidden = self._hidden(rows.examples)
        text = np.flatnonzero(chunks.kinds == Kind.TEXT.value)
        places = text[hidden.among_text]
        tokens = chunks.tokens.copy()
        if not self._masking.masks_are_given:
            tokens[places] = self._corrupted(tokens[places], rows.examples, hidden)

        layout = RowLayout(rows, chunks.lengths, shape[0])
        info = layout.info(len(text))
        row = np.repeat(np.arange(len(rows.sizes)), rows.sizes)[hidden.chunks]
        slots = Slots(np.bincount(row, minlength=len(rows.sizes)), self._most_hidden(shape[0]))
        return MaskedBatch(
            input_ids=layout.place(tokens, self._pad_id),
            position_ids=layout.position_ids(),
            segment_ids=layout.segment_ids(),
            kinds=layout.place(chunks.kinds),
            columns=slots.place(places - _starts(info.row_lengths)[row]),
            labels=slots.place(chunks.tokens[places], IGNORE),
            scored=slots.used,
            scored_segments=slots.place(hidden.chunks - _starts(rows.sizes)[row] + 1),
            scored_positions=slots.place(hidden.positions),
            step_targets=torch.tensor(step_targets),
            info=info,
        )

    def _hidden(self, examples: np.ndarray) -> _Hidden:
        lengths = examples["text_tokens"].astype(np.int64)
        chunk_of = np.repeat(np.arange(len(examples)), lengths)
        positions = np.arange(len(chunk_of)) - _starts(lengths)[chunk_of]
        tokens = np.concatenate([np.empty(0, np.int64), *self.assembler.table.text(examples)])
        if self._masking.masks_are_given:
            chosen = tokens == self._mask_id
        else:
            eligible = self._is_ordinary[tokens]
            # Without `whole_words`, each token counts as a word.
            starts_word = np.ones(len(tokens), bool) if self._starts_word is None else self._starts_word[tokens]
            starts_word |= positions == 0
            word_of = starts_word.cumsum() - 1
            word_chunks = chunk_of[starts_word]
            word_sizes = np.bincount(word_of, eligible)
            eligible_counts = np.bincount(chunk_of, eligible, len(examples))
            # Rounded up or down at random, so that short chunks get their share too.
            chance = self._draw(_ROUNDING, examples, np.arange(len(examples)), 0)
            budgets = np.floor(self._masking.share * eligible_counts + chance)
            ranks = self._draw(_ORDER, examples, word_chunks, positions[starts_word])
            chosen_words = choose_words(word_chunks, word_sizes, ranks, budgets)
            chosen = chosen_words[word_of] & eligible
        return _Hidden(np.flatnonzero(chosen), chunk_of[chosen], positions[chosen])

    def _corrupted(self, tokens: np.ndarray, examples: np.ndarray, hidden: _Hidden) -> np.ndarray:
        """What stands in place of each hidden token: the mask token, a random token, or itself."""
        treatment = self._draw(_TREATMENT, examples, hidden.chunks, hidden.positions)
        replacement = self._draw(_REPLACEMENT, examples, hidden.chunks, hidden.positions)
        others = self._ordinary[(replacement * len(self._ordinary)).astype(np.int64)]
        return np.select([treatment < _AS_MASK, treatment < _AS_MASK + _AS_RANDOM], [self._mask_id, others], tokens)

    def _draw(self, what: int, examples: np.ndarray, chunks: np.ndarray, positions: np.ndarray | int) -> np.ndarray:
        """A number for each of these positions, in the examples that `chunks` picks."""
        offsets = examples["start"][chunks] + positions
        place = (examples["epoch"][chunks], examples["number"][chunks], offsets)
        return uniform(self._masking.seed, Purpose.MASKING, what, *place)

    def _most_hidden(self, length: int) -> int:
        """An upper bound on the hidden tokens in a row of this length.

        It is the count for a row filled with those of the split's chunks that hide the most tokens per position.
        """
        if self._masking.masks_are_given:
            return length
        text_lengths = np.flatnonzero(self._text_length_counts)
        chunk_lengths = text_lengths + 2  # With BOS and EOS.
        most_hidden = np.minimum(np.floor(self._masking.share * text_lengths) + 1, text_lengths)
        density = most_hidden / chunk_lengths
        densest_first = np.argsort(-density)
        available = (chunk_lengths * self._text_length_counts[text_lengths])[densest_first]
        taken = np.diff(np.minimum(available.cumsum(), length), prepend=0)
        bound = math.ceil(taken @ density[densest_first])
        return min(length, math.ceil(bound / _SLOT_MULTIPLE) * _SLOT_MULTIPLE)


def choose_words(owners: np.ndarray, sizes: np.ndarray, ranks: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """Go through each chunk's words by rank, and take each one that still fits the chunk's budget of tokens.

    `owners` gives each word's chunk.

    >>> choose_words(np.array([0, 0, 0, 1]), np.array([2, 2, 1, 3]), np.array([1, 2, 3, 1]), np.array([3, 2])).tolist()
    [True, False, True, False]
    """
    chosen = np.zeros(len(owners), bool)
    left = budgets.astype(np.float64)
    waiting = np.lexsort((ranks, owners))
    while True:
        waiting = waiting[sizes[waiting] <= left[owners[waiting]]]
        if not len(waiting):
            return chosen
        owner = owners[waiting]
        size = sizes[waiting]
        total_within_chunk = size.cumsum() - _starts(np.bincount(owner, size))[owner]
        fits = total_within_chunk <= left[owner]
        chosen[waiting[fits]] = True
        left -= np.bincount(owner, size * fits, len(left))
        waiting = waiting[~fits]


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths
