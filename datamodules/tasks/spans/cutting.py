"""Cut documents into chunks that fit a row once their spans have been replaced by sentinels.

With `span_key`, the text store has one more array, `spans`: each span's first token, and the one after its last.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.errors import RecordError
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.document import read_document
from datamodules.store.arrays import Store
from datamodules.store.cutting import CutPolicy, DocumentBlock, Tally
from datamodules.store.text import Corpus, Document, Texts, TextWriter
from datamodules.store.tokenising import Encoder, Tokens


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

    def examples(self, block: DocumentBlock, encoder: Encoder, tally: Tally) -> np.ndarray:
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

    def budgets(self, block: DocumentBlock) -> np.ndarray:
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


@dataclass(frozen=True, kw_only=True)
class SpanCorpus(Corpus):
    key: str
    path: str | None = None

    @property
    def text_fields(self) -> list[str]:
        return [self.text_field, self.path or self.key]

    def settings(self) -> list[Any]:
        return [*super().settings(), "spans", self.key, self.path]

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        """The second text is the spans' ranges of characters in JSON, so that the split's digest covers them."""
        text = super().texts(fields).first
        spans = read_document(fields, text, self._config).spans.get(self.key, ())
        ranges = sorted({(span.start, span.end) for span in spans if span.start < span.end})
        return Texts(text, json.dumps(ranges))

    def writer_class(self) -> type[TextWriter]:
        return _SpanWriter

    @functools.cached_property
    def _config(self) -> MetadataConfig:
        return MetadataConfig(keys=[self.key], paths={self.key: self.path} if self.path else {})


class _SpanWriter(TextWriter):
    def encode(self, block: list[Document]) -> list[tuple[Document, Tokens]]:
        encoded = []
        spans = []
        for document in block:
            try:
                ids, ranges = self.tokenizer.with_ranges(document.texts.first)
            except RecordError as error:
                self.bad.reject(document.number, document.record, error)
                continue
            encoded.append((document, Tokens(ids)))
            if len(ids):
                span_ranges = np.array(json.loads(document.texts.second or "[]"), np.int64).reshape(-1, 2)
                span_starts, span_ends = span_ranges.T
                token_starts, token_ends = ranges.T
                # Every token that has one of the span's characters.
                first = token_ends.searchsorted(span_starts, "right")
                stop = token_starts.searchsorted(span_ends)
                spans.append(np.stack([first, stop], axis=1)[first < stop])
        self.store.append_items("spans", spans, np.int32)
        return encoded
