"""Run a model over a split, and keep its losses by document and by position."""

from dataclasses import dataclass
from typing import Any

import lightning as L
import numpy as np
import torch

from datamodules.batches import Kind
from datamodules.modules.causal_lm import MetadataDataModule
from datamodules.splits.split import Split
from lightning_modules.base import TaskModule
from lightning_modules.readback import readable
from lightning_modules.training.metrics import language_model_figures

# Where each band of positions among a chunk's text tokens starts.
POSITION_BANDS = (0, 8, 32, 128, 512, 2048)
_PASSAGES = 4
_PASSAGE_TOKENS = 160


@dataclass
class Scores:
    """Sums for each document of the split, so that two runs over one split line up."""

    losses: np.ndarray  # [documents, bands]
    tokens: np.ndarray  # [documents, bands]
    text_bytes: np.ndarray  # [documents]
    passages: dict[int, dict[int, float]]  # For a few chunks, the loss at each scored text position.

    def figures(self, has_bytes: bool) -> dict[str, Any]:
        """A masked model scores only some of the text, so it has no bits per byte."""
        figures = language_model_figures(float(self.losses.sum()), int(self.tokens.sum()), int(self.text_bytes.sum()))
        return figures if has_bytes else figures | {"bits_per_byte": None}


def score(
    trainer: L.Trainer,
    module: TaskModule,
    data: MetadataDataModule,
    split: str,
    excluded: tuple[int, ...] = (),
    *more: L.Callback,
) -> Scores:
    """Through the Trainer, so that the device, the precision and the numbers are those of validation."""
    module.offer_defaults(data)
    recorder, callbacks = _Recorder(data.pipeline.required_split(split)), trainer.callbacks  # type: ignore[attr-defined]
    description = module.description
    trainer.callbacks = [*callbacks, recorder, *more]  # type: ignore[attr-defined]
    try:
        with (
            module.register_forward_pre_hook(lambda _, inputs: (*inputs, excluded)),
            module.register_forward_hook(recorder.keep),
        ):
            (trainer.test if split == "test" else trainer.validate)(module, datamodule=data, verbose=False)
    finally:
        module.description = description
        trainer.callbacks = callbacks  # type: ignore[attr-defined]
    if trainer.world_size == 1:
        return recorder.scores
    parts: list[Any] = [None] * trainer.world_size
    torch.distributed.all_gather_object(parts, recorder.scores)
    sums = (sum(getattr(part, name) for part in parts) for name in ("losses", "tokens", "text_bytes"))
    return Scores(*sums, {chunk: losses for part in parts for chunk, losses in part.passages.items()})  # type: ignore[arg-type, call-arg]


def passage(data: MetadataDataModule, split: str, chunk: int, gains: dict[int, float]) -> list[tuple[str, Any]]:
    """The start of a chunk as (text, value) runs: a gain in nats, None for unscored text, or "metadata"."""
    assembled = data.pipeline.required_split(split).assemble([chunk])
    is_text = assembled.kinds == Kind.TEXT.value
    shown = np.flatnonzero(~np.isin(assembled.kinds, [Kind.BOS, Kind.EOS]) & (is_text.cumsum() <= _PASSAGE_TOKENS))
    runs: list[tuple[str, Any]] = []
    waiting: list[int] = []
    for place, position in zip(shown.tolist(), (is_text.cumsum() - 1)[shown].tolist(), strict=True):
        waiting.append(place)
        # With the token before, since some tokenizers drop the space that starts a text.
        ids = assembled.tokens[[waiting[0] - 1, *waiting]].tolist()
        text = data.vocabulary.decode(ids).removeprefix(data.vocabulary.decode(ids[:1]))
        if text.endswith("\ufffd") and len(waiting) < 4:
            continue  # A character that takes several tokens is shown once, with their sum.
        if waiting[0] > 1 and data.vocabulary.decode(ids[:1]).endswith("\ufffd"):
            text = data.vocabulary.decode(ids[1:])
        scored = [gains[at] for at in range(position - len(waiting) + 1, position + 1) if at in gains]
        runs.append((text, "metadata" if not is_text[place] else sum(scored) if scored else None))
        waiting = []
    return runs


def _read(rows: torch.Tensor) -> np.ndarray:
    return readable(rows).to(rows.dtype).cpu().numpy()


class _Recorder(L.Callback):
    def __init__(self, split: Split) -> None:
        self._table = split.table[:]
        numbers = self._table["number"]
        self._documents = np.cumsum(np.diff(numbers, prepend=numbers[0]) != 0)  # Each example's, counted in the split.
        documents = int(self._documents[-1]) + 1
        shape = (documents, len(POSITION_BANDS))
        self.scores = Scores(np.zeros(shape), np.zeros(shape, np.int64), np.zeros(documents, np.int64), {})
        openings = np.flatnonzero(self._table["start"] == 0)
        self._sampled = set(openings[np.linspace(0, len(openings) - 1, _PASSAGES).astype(int)].tolist())

    def keep(self, module: Any, inputs: Any, losses: Any) -> None:
        self._each = losses.each

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:  # type: ignore[override]
        scored, per_row = _read(batch.scored), _read(batch.segment_ids).max(axis=1)
        segments = _read(getattr(batch, "scored_segments", batch.segment_ids))
        which = (segments - 1 + (per_row.cumsum() - per_row)[:, None])[scored]
        if hasattr(batch, "scored_positions"):
            positions = _read(batch.scored_positions)[scored]
        else:
            positions = np.arange(len(which)) - which.searchsorted(which)
        losses, chunks = _read(self._each)[scored].astype(np.float64), batch.info.examples[which]
        cells = self._documents[chunks], np.searchsorted(POSITION_BANDS, positions, side="right") - 1
        np.add.at(self.scores.losses, cells, losses)
        np.add.at(self.scores.tokens, cells, 1)
        rows = self._table[batch.info.examples]
        np.add.at(self.scores.text_bytes, self._documents[batch.info.examples], rows["bytes"])
        for chunk in self._sampled.intersection(batch.info.examples.tolist()):
            own = (chunks == chunk) & (positions < _PASSAGE_TOKENS)
            self.scores.passages[chunk] = dict(zip(positions[own].tolist(), losses[own].tolist(), strict=True))

    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]
