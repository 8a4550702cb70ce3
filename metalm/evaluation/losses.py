"""Run a model over a split, and keep its losses by document and by position."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import torch

from datamodules.batches import IGNORE, ClassificationBatch, Seq2SeqBatch
from datamodules.errors import MetalmError
from datamodules.split import Split
from lightning_modules.base import TaskModule
from lightning_modules.devices import readable
from lightning_modules.metrics import language_model_metrics
from lightning_modules.sequence_classifier import SequenceClassifier

# Where each band of positions among a chunk's text tokens starts.
POSITION_BANDS = (0, 8, 32, 128, 512, 2048)
_PASSAGES = 4
PASSAGE_TOKENS = 160
_CHUNKS_SEARCHED_FOR_A_DOCUMENT_START = 256
_LEAST_ROWS_TO_MERGE = 4096


@dataclass(frozen=True)
class Scores:
    """Sums for each document that was scored, in the order of their numbers in the split."""

    documents: np.ndarray  # [documents]
    losses: np.ndarray  # [documents, bands]
    tokens: np.ndarray  # [documents, bands]
    text_bytes: np.ndarray  # [documents]
    passages: dict[int, dict[int, float]]  # For a few chunks, the loss at each scored text position.

    @classmethod
    def merged(cls, parts: Sequence["Scores"]) -> "Scores":
        """A document may have rows in several parts, and several in one."""
        documents, rows = np.unique(np.concatenate([part.documents for part in parts]), return_inverse=True)

        def summed(name: str) -> np.ndarray:
            values = np.concatenate([getattr(part, name) for part in parts])
            sums = np.zeros((len(documents), *values.shape[1:]), values.dtype)
            np.add.at(sums, rows, values)
            return sums

        passages = {chunk: losses for part in parts for chunk, losses in part.passages.items()}
        return cls(documents, summed("losses"), summed("tokens"), summed("text_bytes"), passages)

    @classmethod
    def zeros(cls, documents: np.ndarray) -> "Scores":
        shape = (len(documents), len(POSITION_BANDS))
        return cls(documents, np.zeros(shape), np.zeros(shape, np.int64), np.zeros(len(documents), np.int64), {})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Scores":
        stored = json.loads(str(arrays["passages"]))
        passages = {}
        for chunk, losses in stored.items():
            passages[int(chunk)] = {int(position): loss for position, loss in losses.items()}
        return cls(arrays["documents"], arrays["losses"], arrays["tokens"], arrays["text_bytes"], passages)

    def to_arrays(self) -> dict[str, Any]:
        return vars(self) | {"passages": json.dumps(self.passages)}

    def only(self, rows: np.ndarray) -> "Scores":
        return Scores(self.documents[rows], self.losses[rows], self.tokens[rows], self.text_bytes[rows], self.passages)

    def figures(self, has_bytes: bool) -> dict[str, Any]:
        """A masked model scores only some of the text, so it has no bits per byte."""
        figures = language_model_metrics(float(self.losses.sum()), int(self.tokens.sum()), int(self.text_bytes.sum()))
        return figures if has_bytes else figures | {"bits_per_byte": None}


def score_split(
    trainer: Any,
    module: TaskModule,
    data: Any,
    split: str,
    excluded: tuple[int, ...] = (),
    callbacks: Sequence[L.Callback] = (),
) -> Scores:
    """Score through the Trainer, so that the device, the precision and the numbers are those of validation.

    `excluded` are token ids to take out of the softmax.
    """
    module.offer_defaults(data)
    recorder = _Recorder(data.pipeline.required_split(split))
    usual_callbacks = trainer.callbacks
    description = module.description
    run_loop = trainer.test if split == "test" else trainer.validate
    trainer.callbacks = [*usual_callbacks, recorder, *callbacks]
    try:
        with (
            module.register_forward_pre_hook(lambda _, inputs: (*inputs, excluded) if excluded else inputs),
            module.register_forward_hook(recorder.keep),
        ):
            run_loop(module, datamodule=data, verbose=False)
    finally:
        module.description = description
        trainer.callbacks = usual_callbacks
    parts: list[Any] = [Scores.merged(recorder.parts)] * trainer.world_size
    if trainer.world_size > 1 and torch.distributed.is_initialized():
        torch.distributed.all_gather_object(parts, parts[0])
    scores = Scores.merged(parts)
    if not scores.tokens.any():
        raise MetalmError(
            f"No {split} text was scored. Raise the Trainer's limit on batches; or, in a notebook, score on one device."
        )
    return scores.only(np.flatnonzero(scores.tokens.any(axis=1)))


def _read(rows: torch.Tensor) -> np.ndarray:
    return readable(rows).to(rows.dtype).cpu().numpy()


class _ScoredTokens(NamedTuple):
    """One value for each scored token of a batch."""

    chunks: np.ndarray  # The index of its chunk in the batch.
    positions: np.ndarray  # Its position among that chunk's text tokens, or in a sequence-to-sequence target.
    losses: np.ndarray


def _scored_tokens(batch: Any, losses: np.ndarray) -> _ScoredTokens:
    if isinstance(batch, Seq2SeqBatch):
        chunks, positions = np.nonzero(_read(batch.labels) != IGNORE)
        return _ScoredTokens(chunks, positions, losses[chunks, positions])
    scored = _read(batch.scored)
    if isinstance(batch, ClassificationBatch):  # An example counts as one token.
        examples = scored.sum()
        return _ScoredTokens(np.arange(examples), np.zeros(examples, np.int64), losses[scored])
    chunks_in_row = _read(batch.segment_ids).max(axis=1)
    chunks_before_row = chunks_in_row.cumsum() - chunks_in_row
    segments = _read(getattr(batch, "scored_segments", batch.segment_ids))  # Numbered from 1 in each row.
    chunks = (segments - 1 + chunks_before_row[:, None])[scored]
    if hasattr(batch, "scored_positions"):
        positions = _read(batch.scored_positions)[scored]
    else:
        first_of_chunk = chunks.searchsorted(chunks)
        positions = np.arange(len(chunks)) - first_of_chunk
    return _ScoredTokens(chunks, positions, losses[scored])


def _passage_chunks(split: Split) -> set[int]:
    """A few chunks from all over the split, each the first of its document where one is near."""
    chosen = set()
    for start in np.linspace(0, len(split), _PASSAGES, endpoint=False).astype(int):
        near = np.arange(start, min(start + _CHUNKS_SEARCHED_FOR_A_DOCUMENT_START, len(split)))
        starts_document = split.table[near]["start"] == 0
        chosen.add(int(near[np.argmax(starts_document)]))
    return chosen


class _Recorder(L.Callback):
    """Takes each batch's losses from the module's forward hook, `keep`, and sums them by document and band."""

    def __init__(self, split: Split) -> None:
        self.parts = [Scores.zeros(np.zeros(0, np.int64))]
        self._table = split.table
        self._sampled = _passage_chunks(split)
        self._unmerged_rows = 0

    def keep(self, module: Any, inputs: Any, output: Any) -> None:
        if isinstance(module, SequenceClassifier):
            self._batch_losses = module.example_losses(inputs[0], output)
        else:
            self._batch_losses = output.each

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:  # type: ignore[override]
        scored = _scored_tokens(batch, _read(self._batch_losses).astype(np.float64))
        chunks = self._table[batch.info.examples]
        part = Scores.zeros(chunks["number"].astype(np.int64))
        bands = np.searchsorted(POSITION_BANDS, scored.positions, side="right") - 1
        np.add.at(part.losses, (scored.chunks, bands), scored.losses)
        np.add.at(part.tokens, (scored.chunks, bands), 1)
        part.text_bytes[:] = chunks["bytes"]
        for chunk in self._sampled.intersection(batch.info.examples.tolist()):
            in_passage = (batch.info.examples[scored.chunks] == chunk) & (scored.positions < PASSAGE_TOKENS)
            positions = scored.positions[in_passage].tolist()
            part.passages[chunk] = dict(zip(positions, scored.losses[in_passage].tolist(), strict=True))
        self._add(part)

    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def _add(self, part: Scores) -> None:
        """A part has a row for each chunk. Merging now and then keeps that to about a row for each document."""
        self.parts.append(part)
        self._unmerged_rows += len(part.documents)
        if self._unmerged_rows > max(len(self.parts[0].documents), _LEAST_ROWS_TO_MERGE):
            self.parts = [Scores.merged(self.parts)]
            self._unmerged_rows = 0
