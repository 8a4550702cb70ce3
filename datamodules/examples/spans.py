"""Cut documents into chunks that fit a row once their spans have been replaced by sentinels."""

from dataclasses import dataclass

import numpy as np

from datamodules.encoder import Encoder
from datamodules.examples.building import Block, Tally
from datamodules.examples.cutting import CutPolicy
from datamodules.store.arrays import Store


@dataclass(frozen=True)
class Corruption:
    """How much of a chunk is hidden. With `keyed`, the spans are those of a local key, and otherwise random."""

    density: float
    mean_span: float
    keyed: bool
    seq_len: int

    def hidden(self, lengths: np.ndarray | int) -> np.ndarray:
        """The tokens to hide. At least one is, and one is not."""
        return np.maximum(np.minimum(np.round(self.density * lengths), lengths - 1), 1).astype(np.int64)

    def spans(self, lengths: np.ndarray | int, sentinels: int) -> np.ndarray:
        """How many random spans hold them. Text comes before each."""
        hidden = self.hidden(lengths)
        most = np.minimum(lengths - hidden, sentinels)
        return np.maximum(np.minimum(np.round(hidden / self.mean_span), most), 1).astype(np.int64)

    def sizes(self, sentinels: int) -> tuple[np.ndarray, np.ndarray]:
        """The input's length and the target's with random spans, indexed by a chunk's length. Both are sorted."""
        lengths = np.arange(int(self.seq_len / (1 - self.density)) + 2)
        hidden = self.hidden(lengths)
        spans = self.spans(lengths, sentinels)
        return lengths - hidden + spans, hidden + spans

    @property
    def target_len(self) -> int:
        """The longest target, with its EOS.

        >>> Corruption(0.15, 3, keyed=False, seq_len=512).target_len
        114
        """
        if self.keyed:
            return 2 * int(self.hidden(self.seq_len)) + 1  # Each span may be one token.
        inputs, targets = self.sizes(sentinels=self.seq_len)
        return int(targets[inputs < self.seq_len].max()) + 1


@dataclass(frozen=True, kw_only=True)
class SpanPolicy(CutPolicy):
    """With a key's spans, the lengths in the table are the most that any epoch's choice can have."""

    corruption: Corruption
    sentinels: int
    special_tokens: int  # Those that the tokenizer puts around an input.
    target_special_tokens: int

    @property
    def affix_cap(self) -> int:
        return (self.seq_len - self.special_tokens) // 2

    @property
    def target_budget(self) -> int:
        return self.corruption.target_len - self.target_special_tokens

    def examples(self, block: Block, encoder: Encoder, tally: Tally) -> np.ndarray:
        chunks = super().examples(block, encoder, tally)
        in_block = block.rows["document"].searchsorted(chunks["document"])
        lengths = chunks["text_tokens"]
        if self.corruption.keyed:
            inputs = lengths
            documents = block.in_text_store[in_block]
            most = [
                self._most_targets(block.text, document, chunk)
                for document, chunk in zip(documents, chunks, strict=True)
            ]
            targets = np.array(most, np.int64)
        else:
            input_lengths, target_lengths = self.corruption.sizes(self.sentinels)
            inputs = input_lengths[lengths]
            targets = target_lengths[lengths]
        chunks["ends"] = 0  # The frame has the tokenizer's own end.
        chunks["bare_length"] = self.special_tokens + inputs
        chunks["full_length"] = chunks["bare_length"] + block.affix_budget[in_block]
        chunks["target_length"] = self.target_special_tokens + targets
        usable = (targets > 0) & (lengths > 1)
        tally.counts["chunks_without_spans"] += int((~usable).sum())
        return chunks[usable]

    def candidates(self, store: Store, document: int, chunk: np.void) -> np.ndarray:
        """The key's spans that are within a chunk and fit a target, as [spans, 2] among the chunk's tokens."""
        spans = store.item("spans", document).reshape(-1, 2) - chunk["start"]
        starts, stops = spans.T
        is_within = (starts >= 0) & (stops <= chunk["text_tokens"])
        return spans[is_within & (stops - starts < self.target_budget)]

    def _budgets(self, block: Block) -> np.ndarray:
        budgets = self.seq_len - self.special_tokens - block.affix_budget
        if self.corruption.keyed:
            return budgets
        inputs, targets = self.corruption.sizes(self.sentinels)
        longest = np.minimum(inputs.searchsorted(budgets, "right"), targets.searchsorted(self.target_budget, "right"))
        return np.maximum(longest - 1, 1)

    def _most_targets(self, store: Store, document: int, chunk: np.void) -> int:
        """The longest target that any choice of a chunk's spans can give, with a sentinel for each span."""
        sizes = np.diff(self.candidates(store, document, chunk)).ravel() + 1
        by_density = 2 * int(self.corruption.hidden(int(chunk["text_tokens"])))
        return int(min(sizes.sum(), max(by_density, sizes.max(initial=0)), self.target_budget))
