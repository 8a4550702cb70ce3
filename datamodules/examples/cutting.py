"""Cut documents into chunks that fit a row with all their metadata."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from datamodules.encoder import Encoder
from datamodules.examples.building import Block, Tally
from datamodules.store.arrays import Store

LongDocuments = Literal["chunk", "sentences", "first"]


class _Cuts(NamedTuple):
    """One entry for each chunk."""

    documents: np.ndarray  # Its document's index in the block.
    starts: np.ndarray
    stops: np.ndarray
    tag_budgets: np.ndarray  # The most tag tokens that it has in any format.
    tag_starts: np.ndarray  # Its own tag tokens, counted from its document's first.
    tag_stops: np.ndarray


@dataclass(frozen=True)
class CutPolicy:
    seq_len: int
    long_documents: LongDocuments = "chunk"
    min_last_chunk: int = 0
    end_every_chunk: bool = False  # As encoders expect. Otherwise EOS ends only a document.

    @property
    def affix_cap(self) -> int:
        return self.seq_len // 2

    def examples(self, block: Block, encoder: Encoder, tally: Tally) -> np.ndarray:
        lengths = block.rows["stop"].astype(np.int64)
        budgets = self._budgets(block)
        has_tags = any(format.metadata.length("tags") for format in block.formats)
        if has_tags or self.long_documents == "sentences":
            by_document = [self._cut_one(block, index, int(budget), encoder) for index, budget in enumerate(budgets)]
            cuts = _Cuts(*map(np.concatenate, zip(*by_document, strict=True)))
        else:
            cuts = self._cut_evenly(lengths, budgets)
        cuts = self._without_dropped(cuts, lengths, tally)

        chunks = block.rows[cuts.documents]
        chunks["start"] = cuts.starts
        chunks["stop"] = cuts.stops
        chunks["text_at"] += cuts.starts
        chunks["text_tokens"] = cuts.stops - cuts.starts
        chunks["ends"] = self.end_every_chunk | (cuts.stops == lengths[cuts.documents])
        chunks["bare_length"] = 1 + chunks["text_tokens"] + chunks["ends"]
        without_tags = chunks["bare_length"] + block.affix_budget[cuts.documents]
        chunks["full_length"] = np.minimum(without_tags + cuts.tag_budgets, self.seq_len)
        _share_bytes(chunks, cuts.documents, block, encoder)
        if has_tags:
            _add_tags(chunks, cuts, self.seq_len - without_tags, block.formats[0].metadata, tally)
        return chunks

    @property
    def _eos_in_last_chunk_only(self) -> int:
        """The tokens that a document's last chunk needs beyond what `_budgets` sets aside in every chunk."""
        return 0 if self.end_every_chunk else 1

    def _budgets(self, block: Block) -> np.ndarray:
        """For each document, the tokens that a chunk has left for text and tags."""
        special_tokens = 2 if self.end_every_chunk else 1  # BOS, and perhaps EOS.
        return self.seq_len - special_tokens - block.affix_budget

    def _cut_evenly(self, lengths: np.ndarray, budgets: np.ndarray) -> _Cuts:
        """What `cut_points` gives without tags, for all documents at once."""
        needed = lengths + self._eos_in_last_chunk_only
        counts = -(-needed // budgets)
        documents = np.repeat(np.arange(len(lengths)), counts)
        within = np.arange(len(documents)) - np.repeat(counts.cumsum() - counts, counts)
        # EOS is never alone in a chunk: it takes the last token along.
        starts = np.minimum(within * budgets[documents], lengths[documents] - 1)
        is_last = within == counts[documents] - 1
        stops = np.where(is_last, lengths[documents], np.roll(starts, -1))
        no_tags = np.zeros(len(documents), np.int64)
        return _Cuts(documents, starts, stops, tag_budgets=no_tags, tag_starts=no_tags, tag_stops=no_tags)

    def _cut_one(self, block: Block, index: int, budget: int, encoder: Encoder) -> _Cuts:
        tokens = block.text.item("text", block.in_text_store[index])
        document = block.rows["document"][index]
        by_format = [_tags_before(format.metadata, document, len(tokens)) for format in block.formats]
        own_tags_before = by_format[0]
        most_tags_before = own_tags_before
        if len(by_format) > 1:
            most_tags_at = np.diff(by_format).max(axis=0)
            most_tags_before = np.concatenate([[0], most_tags_at.cumsum()])
        cost = np.arange(len(tokens) + 1) + most_tags_before
        cost[-1] += self._eos_in_last_chunk_only
        preferred = encoder.sentence_ends(tokens) if self.long_documents == "sentences" else None
        starts, stops = np.array(list(cut_points(cost, budget, preferred))).T
        return _Cuts(
            documents=np.full(len(starts), index),
            starts=starts,
            stops=stops,
            tag_budgets=most_tags_before[stops] - most_tags_before[starts],
            tag_starts=own_tags_before[starts],
            tag_stops=own_tags_before[stops],
        )

    def _without_dropped(self, cuts: _Cuts, lengths: np.ndarray, tally: Tally) -> _Cuts:
        sizes = cuts.stops - cuts.starts
        dropped = cuts.starts > 0
        if self.long_documents != "first":
            is_last = cuts.stops == lengths[cuts.documents]
            dropped &= is_last & (sizes < self.min_last_chunk)
        tally.counts["dropped_tokens"] += int(sizes[dropped].sum())
        return _Cuts(*(column[~dropped] for column in cuts))


def cut_points(cost: np.ndarray, budget: int, preferred: np.ndarray | None = None) -> Iterator[tuple[int, int]]:
    """Take as many tokens as fit, back to a preferred position if one is inside, and always at least one.

    `cost[i]` is how much of a row the first i text tokens take.

    >>> list(cut_points(np.array([0, 1, 2, 6, 7, 8]), budget=3))
    [(0, 2), (2, 3), (3, 5)]
    """
    start = 0
    length = len(cost) - 1
    while start < length:
        stop = max(int(cost.searchsorted(cost[start] + budget, side="right")) - 1, start + 1)
        if preferred is not None and stop < length:
            index = int(preferred.searchsorted(stop, side="right")) - 1
            if index >= 0 and preferred[index] > start:
                stop = int(preferred[index])
        yield start, stop
        start = stop


def _share_bytes(chunks: np.ndarray, documents: np.ndarray, block: Block, encoder: Encoder) -> None:
    """Divide each document's bytes among its chunks, which all start with the whole count.

    Tokens' bytes are scaled to the text's true size, which makes whole documents exact with any tokenizer.
    """
    first_chunks = documents.searchsorted(np.arange(len(block.rows) + 1))
    was_cut = chunks["stop"][first_chunks[:-1]] < block.rows["stop"]
    stops = chunks["stop"]
    sizes = chunks["bytes"]
    for index in np.flatnonzero(was_cut).tolist():
        own = slice(first_chunks[index], first_chunks[index + 1])
        tokens = block.text.item("text", block.in_text_store[index])
        estimated = encoder.byte_lengths.take(tokens).cumsum()
        true_size = int(sizes[own.start])
        byte_stops = estimated[stops[own] - 1] * true_size // max(estimated[-1], 1)
        sizes[own] = byte_stops
        sizes[own][1:] -= byte_stops[:-1]


def _add_tags(chunks: np.ndarray, cuts: _Cuts, space: np.ndarray, metadata: Store, tally: Tally) -> None:
    wanted = cuts.tag_stops - cuts.tag_starts
    kept = np.minimum(wanted, space)
    tally.counts["capped_tag_tokens"] += int((wanted - kept).sum())
    chunks["tag_start"] += cuts.tag_starts
    chunks["tag_stop"] = chunks["tag_start"] + kept
    for counts, start, stop in zip(chunks["tag_counts"], chunks["tag_start"], chunks["tag_stop"], strict=True):
        counts[:] = np.bincount(metadata["tag_keys"][start:stop], minlength=len(counts))


def _tags_before(metadata: Store, document: int, length: int) -> np.ndarray:
    """For each place where a document could be cut, from 0 to `length`, the tag tokens that stay before the cut."""
    first, last = metadata["tags_offsets"][document : document + 2]
    slots = metadata["tag_slots"][first:last]
    before = slots.searchsorted(np.arange(0, 2 * length + 1, 2, dtype=slots.dtype), side="right")
    before[0] = 0
    before[-1] = len(slots)
    return before
