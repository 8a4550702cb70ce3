"""Masked language modelling on chunks."""

import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from datamodules.batches import IGNORE, Kind, MaskedBatch
from datamodules.draws import Purpose, uniform
from datamodules.encoder import Encoder
from datamodules.examples.assembly import Assembler
from datamodules.examples.table import Rows
from datamodules.objectives.rows import RowLayout
from datamodules.objectives.slots import Slots
from datamodules.planning.steps import Shape
from datamodules.vocabulary import Vocabulary

_ROUNDING, _ORDER, _TREATMENT, _REPLACEMENT = range(4)
_AS_MASK = 0.8
_AS_RANDOM = 0.1


@dataclass(frozen=True)
class Masking:
    share: float
    whole_words: bool
    seed: int
    given: bool = False  # The text has its own mask tokens, to be filled in.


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
        each_shards = [shard.examples["text_length_counts"] for shard in assembler.table.shards]
        self._by_length = np.zeros(max(map(len, each_shards)), np.int64)
        for counts in each_shards:
            self._by_length[: len(counts)] += counts

    def target_count(self, examples: np.ndarray) -> int:
        return len(self._hidden(examples).chunks)

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> MaskedBatch:
        chunks = self.assembler.assemble(rows.examples)
        hidden = self._hidden(rows.examples)
        text = np.flatnonzero(chunks.kinds == Kind.TEXT.value)
        places = text[hidden.among_text]
        tokens = chunks.tokens.copy()
        if not self._masking.given:
            tokens[places] = self._disguised(tokens[places], rows.examples, hidden)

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
        owners = np.repeat(np.arange(len(examples)), lengths)
        positions = np.arange(len(owners)) - _starts(lengths)[owners]
        tokens = np.concatenate([np.empty(0, np.int64), *self.assembler.table.text(examples)])
        if self._masking.given:
            chosen = tokens == self._mask_id
        else:
            eligible = self._is_ordinary[tokens]
            opens = np.ones(len(tokens), bool) if self._starts_word is None else self._starts_word[tokens]
            opens |= positions == 0
            words = opens.cumsum() - 1
            # Rounded up or down at random, so that short chunks get their share too.
            chance = self._draw(_ROUNDING, examples, np.arange(len(examples)), 0)
            budgets = np.floor(self._masking.share * np.bincount(owners, eligible, len(examples)) + chance)
            ranks = self._draw(_ORDER, examples, owners[opens], positions[opens])
            chosen = choose_words(owners[opens], np.bincount(words, eligible), ranks, budgets)[words] & eligible
        return _Hidden(np.flatnonzero(chosen), owners[chosen], positions[chosen])

    def _disguised(self, tokens: np.ndarray, examples: np.ndarray, hidden: _Hidden) -> np.ndarray:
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
        """No row can hide more than one filled with those of the split's chunks that hide the most for their room."""
        if self._masking.given:
            return length
        sizes = np.flatnonzero(self._by_length)
        room = sizes + 2  # With BOS and EOS.
        density = np.minimum(np.floor(self._masking.share * sizes) + 1, sizes) / room
        order = np.argsort(-density)
        taken = np.diff(np.minimum((room * self._by_length[sizes])[order].cumsum(), length), prepend=0)
        return min(length, -(-int(np.ceil(taken @ density[order])) // 8) * 8)


def choose_words(owners: np.ndarray, sizes: np.ndarray, ranks: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """Within each owner, go through the words by rank and take each one that still fits its budget of tokens.

    >>> choose_words(np.array([0, 0, 0, 1]), np.array([2, 2, 1, 3]), np.array([1, 2, 3, 1]), np.array([3, 2])).tolist()
    [True, False, True, False]
    """
    chosen = np.zeros(len(owners), bool)
    left = budgets.astype(np.float64)
    waiting = np.lexsort((ranks, owners))
    while len(waiting := waiting[sizes[waiting] <= left[owners[waiting]]]):
        owner = owners[waiting]
        size = sizes[waiting]
        fits = size.cumsum() - _starts(np.bincount(owner, size))[owner] <= left[owner]
        chosen[waiting[fits]] = True
        left -= np.bincount(owner, size * fits, len(left))
        waiting = waiting[~fits]
    return chosen


def reading_masks(vocabulary: Vocabulary) -> Encoder:
    """The same vocabulary, but for a text that spells the mask token: there it is the mask token."""
    definition = json.loads(vocabulary.plain_definition)
    tokenizer = vocabulary.tokenizer
    for token in definition["added_tokens"]:
        if token["id"] == tokenizer.mask_token_id:
            token |= {"content": tokenizer.mask_token, "special": False}
    pieces = definition["model"].get("vocab")
    if isinstance(pieces, list) and tokenizer.mask_token_id < len(pieces):
        pieces[tokenizer.mask_token_id][0] = tokenizer.mask_token  # A Unigram model's piece had been renamed.
    return Encoder(json.dumps(definition), vocabulary.markers, vocabulary.size, vocabulary.unknown_id)


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths
