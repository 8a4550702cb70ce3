"""Span corruption: each span of a chunk becomes a sentinel, and the target is each sentinel followed by its span."""

from typing import NamedTuple

import numpy as np

from datamodules.batches import Kind, Seq2SeqBatch
from datamodules.draws import Purpose, generator
from datamodules.examples.assembly import Assembler
from datamodules.examples.spans import SpanPolicy
from datamodules.examples.table import Rows
from datamodules.objectives.framing import Frame, Framed
from datamodules.objectives.paired import first_texts, seq2seq_batch
from datamodules.planning.steps import Shape


class _Sequence(NamedTuple):
    """One chunk's input or target."""

    tokens: np.ndarray
    kinds: np.ndarray


class SpanObjective:
    """A chunk's spans are keyed by its epoch and its place in its source, so metadata and batching never move them."""

    def __init__(
        self,
        assembler: Assembler,
        policy: SpanPolicy,
        frames: tuple[Frame, Frame],
        sentinel_ids: list[int],
        pad_id: int,
        seed: int,
    ) -> None:
        self.assembler = assembler
        self._policy = policy
        self._input_frame, self._target_frame = frames
        self._sentinels = np.array(sentinel_ids, np.int64)
        self._pad_id = pad_id
        self._seed = seed

    def target_count(self, examples: np.ndarray) -> int:
        if not self._policy.corruption.keyed:
            return int(examples["target_length"].sum())
        sizes = (int(np.diff(spans).sum()) + len(spans) for spans in self._spans(examples))
        return sum(sizes) + self._policy.target_special_tokens * len(examples)

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> Seq2SeqBatch:
        chunks = first_texts(self.assembler, rows.examples)
        inputs = []
        targets = []
        stops = chunks.lengths.cumsum()
        for start, stop, spans in zip(stops - chunks.lengths, stops, self._spans(rows.examples), strict=True):
            tokens = chunks.tokens[start:stop]
            kinds = chunks.kinds[start:stop]
            prefix_length = np.argmax(kinds == Kind.TEXT.value)
            spans = spans + prefix_length
            hidden = np.concatenate([np.arange(*span) for span in spans])
            sizes = np.diff(spans).ravel()
            hidden_before = sizes.cumsum() - sizes
            shown_before = spans[:, 0] - hidden_before
            inputs.append(self._with_sentinels(np.delete(tokens, hidden), np.delete(kinds, hidden), shown_before))
            targets.append(self._with_sentinels(tokens[hidden], kinds[hidden], hidden_before))
        framed_inputs = self._input_frame.around([_joined(inputs)])
        framed_targets = self._target_frame.around([_joined(targets)])
        references = ("",) * len(inputs)  # Nothing is generated, so no target is needed as text.
        return seq2seq_batch(rows, shape, step_targets, framed_inputs, framed_targets, references, self._pad_id)

    def _with_sentinels(self, tokens: np.ndarray, kinds: np.ndarray, places: np.ndarray) -> _Sequence:
        sentinels = self._sentinels[: len(places)]
        return _Sequence(np.insert(tokens, places, sentinels), np.insert(kinds, places, Kind.CONTEXT))

    def _spans(self, examples: np.ndarray) -> list[np.ndarray]:
        """For each chunk, [spans, 2] among its text tokens, in order."""
        corruption = self._policy.corruption
        found = []
        for chunk, (store, document) in zip(examples, self.assembler.table.documents(examples), strict=True):
            rng = generator(self._seed, Purpose.SPANS, int(chunk["epoch"]), int(chunk["number"]), int(chunk["start"]))
            length = int(chunk["text_tokens"])
            hidden = int(corruption.hidden(length))
            if corruption.keyed:
                candidates = rng.permutation(self._policy.candidates(store, document, chunk))
                found.append(_chosen_spans(candidates, hidden, len(self._sentinels), self._policy.target_budget))
            else:
                count = int(corruption.spans(length, len(self._sentinels)))
                found.append(_random_spans(length, hidden, count, rng))
        return found


def _random_spans(length: int, hidden: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """As in T5: text and spans alternate, starting with text, and every division into those is equally likely."""
    sizes = [_random_parts(total, count, rng) for total in (length - hidden, hidden)]
    return np.stack(sizes, axis=1).cumsum().reshape(-1, 2)


def _random_parts(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    edges = np.sort(rng.permutation(total - 1)[: count - 1]) + 1
    return np.diff(edges, prepend=0, append=total)


def _chosen_spans(candidates: np.ndarray, hidden: int, most: int, target_budget: int) -> np.ndarray:
    """Take the first, and then each that overlaps none before it and keeps within the tokens to hide.

    >>> _chosen_spans(np.array([[5, 7], [6, 8], [9, 12], [0, 1]]), hidden=4, most=9, target_budget=9).tolist()
    [[0, 1], [5, 7]]
    """
    chosen: list[tuple[int, int]] = []
    taken = 0
    for start, stop in candidates.tolist():
        total = taken + stop - start
        fits = total <= hidden and len(chosen) < most and total + len(chosen) < target_budget
        if not chosen or (fits and all(stop <= first or last <= start for first, last in chosen)):
            chosen.append((start, stop))
            taken = total
    return np.array(sorted(chosen), np.int64)


def _joined(examples: list[_Sequence]) -> Framed:
    tokens = np.concatenate([np.empty(0, np.int64), *(example.tokens for example in examples)])
    kinds = np.concatenate([np.empty(0, np.uint8), *(example.kinds for example in examples)])
    lengths = np.array([len(example.tokens) for example in examples], np.int64)
    return Framed(tokens, kinds, types=np.empty(0), lengths=lengths)
