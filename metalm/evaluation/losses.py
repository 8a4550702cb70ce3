"""Run a model over a split, and keep its losses by document and by position."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import lightning as L
import numpy as np
import torch

from datamodules.batches import IGNORE, ClassificationBatch, Seq2SeqBatch
from datamodules.errors import MetalmError
from datamodules.splits.split import Split
from lightning_modules.base import TaskModule
from lightning_modules.readback import readable
from lightning_modules.sequence_classifier import SequenceClassifier
from lightning_modules.training.metrics import language_model_figures

# Where each band of positions among a chunk's text tokens starts.
POSITION_BANDS = (0, 8, 32, 128, 512, 2048)
_PASSAGES = 4
PASSAGE_TOKENS = 160
_CHUNKS_SEARCHED_FOR_AN_OPENING = 256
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
        passages = {int(chunk): {int(at): loss for at, loss in own.items()} for chunk, own in stored.items()}
        return cls(arrays["documents"], arrays["losses"], arrays["tokens"], arrays["text_bytes"], passages)

    def to_arrays(self) -> dict[str, Any]:
        return vars(self) | {"passages": json.dumps(self.passages)}

    def only(self, rows: np.ndarray) -> "Scores":
        return Scores(self.documents[rows], self.losses[rows], self.tokens[rows], self.text_bytes[rows], self.passages)

    def figures(self, has_bytes: bool) -> dict[str, Any]:
        """A masked model scores only some of the text, so it has no bits per byte."""
        figures = language_model_figures(float(self.losses.sum()), int(self.tokens.sum()), int(self.text_bytes.sum()))
        return figures if has_bytes else figures | {"bits_per_byte": None}


def score_split(
    trainer: Any,
    module: TaskModule,
    data: Any,
    split: str,
    excluded: tuple[int, ...] = (),
    callbacks: Sequence[L.Callback] = (),
) -> Scores:
    """Through the Trainer, so that the device, the precision and the numbers are those of validation."""
    module.offer_defaults(data)
    recorder = _Recorder(data.pipeline.required_split(split))
    usual_callbacks = trainer.callbacks
    description = module.description
    trainer.callbacks = [*usual_callbacks, recorder, *callbacks]
    try:
        with (
            module.register_forward_pre_hook(lambda _, inputs: (*inputs, excluded) if excluded else inputs),
            module.register_forward_hook(recorder.keep),
        ):
            (trainer.test if split == "test" else trainer.validate)(module, datamodule=data, verbose=False)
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


def _scored_tokens(batch: Any, each: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each: its chunk's place in the batch, its own among that chunk's text or in its target, and its loss."""
    if isinstance(batch, Seq2SeqBatch):
        places, positions = np.nonzero(_read(batch.labels) != IGNORE)
        return places, positions, each[places, positions]
    scored = _read(batch.scored)
    if isinstance(batch, ClassificationBatch):  # An example counts as one token.
        return np.arange(scored.sum()), np.zeros(scored.sum(), np.int64), each[scored]
    chunks_in_row = _read(batch.segment_ids).max(axis=1)
    segments = _read(getattr(batch, "scored_segments", batch.segment_ids))
    places = (segments - 1 + (chunks_in_row.cumsum() - chunks_in_row)[:, None])[scored]
    if hasattr(batch, "scored_positions"):
        return places, _read(batch.scored_positions)[scored], each[scored]
    return places, np.arange(len(places)) - places.searchsorted(places), each[scored]


def _spaced_openings(split: Split) -> set[int]:
    """A few chunks from all over the split, each the first of its document where one is near."""
    chosen = set()
    for start in np.linspace(0, len(split), _PASSAGES, endpoint=False).astype(int):
        near = np.arange(start, min(start + _CHUNKS_SEARCHED_FOR_AN_OPENING, len(split)))
        chosen.add(int(near[np.argmax(split.table[near]["start"] == 0)]))
    return chosen


class _Recorder(L.Callback):
    def __init__(self, split: Split) -> None:
        self.parts = [Scores.zeros(np.zeros(0, np.int64))]
        self._table = split.table
        self._sampled = _spaced_openings(split)
        self._unmerged_rows = 0

    def keep(self, module: Any, inputs: Any, output: Any) -> None:
        is_classifier = isinstance(module, SequenceClassifier)
        self._each = module.example_losses(inputs[0], output) if is_classifier else output.each

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:  # type: ignore[override]
        places, positions, losses = _scored_tokens(batch, _read(self._each).astype(np.float64))
        chunks = self._table[batch.info.examples]
        part = Scores.zeros(chunks["number"].astype(np.int64))
        cells = (places, np.searchsorted(POSITION_BANDS, positions, side="right") - 1)
        np.add.at(part.losses, cells, losses)
        np.add.at(part.tokens, cells, 1)
        part.text_bytes[:] = chunks["bytes"]
        for chunk in self._sampled.intersection(batch.info.examples.tolist()):
            own = (batch.info.examples[places] == chunk) & (positions < PASSAGE_TOKENS)
            part.passages[chunk] = dict(zip(positions[own].tolist(), losses[own].tolist(), strict=True))
        self._add(part)

    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def _add(self, part: Scores) -> None:
        """A part has a row for each chunk. Merging now and then keeps memory in step with the documents."""
        self.parts.append(part)
        self._unmerged_rows += len(part.documents)
        if self._unmerged_rows > max(len(self.parts[0].documents), _LEAST_ROWS_TO_MERGE):
            self.parts = [Scores.merged(self.parts)]
            self._unmerged_rows = 0
