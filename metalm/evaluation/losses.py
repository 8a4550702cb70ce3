"""Run a model over a split, and keep its losses by document and by position. `score` gives them by record."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import pandas as pd
import torch

from datamodules.base import DataModule
from datamodules.batches import IGNORE, ClassificationBatch, Seq2SeqBatch
from datamodules.errors import MetalmError, RecordError
from datamodules.metadata.config import with_keys
from datamodules.metadata.document import as_text, follow, read_document, read_text
from datamodules.read.options import Source
from datamodules.read.reader import read_records
from datamodules.read.records import BadRecord, Record
from datamodules.split import Split
from datamodules.tasks.causal import MetadataDataModule
from lightning_modules.base import TaskModule
from lightning_modules.causal_lm import CausalLM
from lightning_modules.devices import readable
from lightning_modules.metrics import language_model_metrics
from metalm.evaluation.scorer import Scorer

# Where each band of positions among a chunk's text tokens starts.
POSITION_BANDS = (0, 8, 32, 128, 512, 2048)
_PASSAGES = 4
PASSAGE_TOKENS = 160
_CHUNKS_SEARCHED_FOR_A_DOCUMENT_START = 256
_LEAST_ROWS_TO_MERGE = 4096
_TEXT = "the text"  # No metadata key has this name.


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
        # Chunks and positions are numbers, and JSON has written them as text.
        passages = json.loads(str(arrays["passages"]), object_hook=lambda keyed: {int(n): keyed[n] for n in keyed})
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
    data: DataModule,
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
        gives_logits = isinstance(output, torch.Tensor)  # As a classifier does.
        self._batch_losses = module.example_losses(inputs[0], output) if gives_logits else output.each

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


def score(
    model: CausalLM | str | Path,
    records: Source | pd.DataFrame,
    metadata: Mapping[str, Any] | None = None,
    *,
    text_field: str = "text",
    seq_len: int | None = None,
    batch_tokens: int | None = None,
    trainer: L.Trainer | None = None,
) -> pd.DataFrame:
    """Give each record's loss: a row with `nll`, the summed nats of its text, and its `tokens` and `bytes`.

    Example:
        ```python
        frame = metalm.score("distilbert/distilgpt2", "train.jsonl", metadata={"source": "log"})
        print(frame["nll"].sum() / frame["tokens"].sum())
        ```

    Args:
        model: A module, a checkpoint, an export, or a Hub name.
        records: The texts, from any source or a DataFrame, whose index is kept. If they have an `id`, so do the rows.
        metadata: Values to use in place of each record's own. `{}` gives none.
        text_field: The field, or dotted path, that holds the text.
        seq_len: The longest chunk. By default that of training, or else the model's positions up to 2,048.
        batch_tokens: The size of a batch on each device. By default 2,048, and 16,384 on a GPU.
        trainer: Chooses the device and the precision. By default, as the model last ran.
    """
    if metadata is not None and not isinstance(metadata, Mapping):
        raise MetalmError(f"metadata is {metadata!r}. Give values by key, as in {{url: example.org}}, or {{}}.")
    scorer = Scorer(model, metadata or (), seq_len=seq_len, batch_tokens=batch_tokens, trainer=trainer)
    source = as_source(records)
    ids, keys, has_text = _survey(source, text_field, scorer)
    config = scorer.as_trained if metadata is None else scorer.config
    frame = pd.DataFrame({"nll": 0.0, "tokens": 0, "bytes": 0}, index=range(len(ids)))
    with tempfile.TemporaryDirectory() as scratch:
        if metadata:
            # Raise for an unknown key or an unreadable value now. Later, the error would blame a record.
            scorer.opening({key: value for key, value in metadata.items() if key not in config.suffix_keys})
            with open(f"{scratch}/records.jsonl", "w", encoding="utf-8") as file:
                for _, text in records_with_texts(source, text_field):
                    file.write(json.dumps({_TEXT: text, **metadata}, default=str) + "\n")
            source, text_field = file.name, _TEXT
            config = dataclasses.replace(config, paths={})
            keys = {key for key, value in metadata.items() if value is not None}
        # Without metadata the text is chunked as it is with its own, so that the two compare token for token.
        settings = config.to_dict() | ({"condition": "absent"} if metadata == {} else {})
        if has_text:
            data = MetadataDataModule(
                test=source,
                text_field=text_field,
                tokenizer=scorer.vocabulary.tokenizer,
                # A data module refuses a key that no record has, which is a mistake only in training.
                metadata=with_keys(settings, [key for key in config.keys if key in keys]),
                seq_len=scorer.seq_len,
                batch_size=max(scorer.batch_tokens // scorer.seq_len, 1),
                rows="packed" if scorer.was_packed else "buckets",  # Every model can take buckets.
                cache_dir=f"{scratch}/cache",
            )
            _fill(frame, scorer, data)
    if any(identifier is not None for identifier in ids):
        frame.insert(0, "id", ids)
    return frame.set_axis(records.index) if isinstance(records, pd.DataFrame) else frame


def _survey(source: Source, text_field: str, scorer: Scorer) -> tuple[list[Any], set[str], bool]:
    """Each record's id, the model's metadata keys that any record has, and whether any has text."""
    ids = []
    keys: set[str] = set()
    has_text = False
    for record, text in records_with_texts(source, text_field):
        ids.append(follow(record.fields, "id"))
        has_text |= bool(text.strip())
        if len(keys) < len(scorer.config.keys):
            try:
                document = read_document(record.fields, text, scorer.config)
            except RecordError as error:
                raise MetalmError(f"{record.place}: {error}\nFix the record.") from None
            keys |= {*document.values, *document.spans}
    return ids, keys, has_text


def _fill(frame: pd.DataFrame, scorer: Scorer, data: MetadataDataModule) -> None:
    scores = score_split(scorer.trainer, scorer.module, data, "test")
    documents = data.pipeline.required_split("test").documents()
    if len(scores.documents) < len(documents.number):
        raise MetalmError("Some records were not scored. Remove trainer.limit_test_batches and fast_dev_run.")
    rows = documents.record[documents.number.searchsorted(scores.documents)]
    frame.loc[rows, "nll"] = scores.losses.sum(axis=1)
    frame.loc[rows, "tokens"] = scores.tokens.sum(axis=1)
    frame.loc[rows, "bytes"] = scores.text_bytes


def as_source(records: Source | pd.DataFrame) -> Source:
    """A DataFrame goes through JSON, which turns its missing cells into None and its nested arrays into lists."""
    if not isinstance(records, pd.DataFrame):
        return records
    return json.loads(records.to_json(orient="records", date_format="iso", double_precision=15, default_handler=str))


def good_records(records: Source | pd.DataFrame, expected: Sequence[str], split: str = "test") -> Iterator[Record]:
    for record in read_records(as_source(records), split=split, expected=expected):
        if isinstance(record, BadRecord):
            raise MetalmError(f"{record.place}: {record.cause}\nFix or remove the record.")
        yield record


def records_with_texts(
    records: Source | pd.DataFrame, text_field: str, keys: Sequence[str] = ()
) -> Iterator[tuple[Record, str]]:
    for record in good_records(records, [text_field, *keys]):
        try:
            yield record, read_text(record.fields, text_field)
        except RecordError as error:
            raise MetalmError(f"{record.place}: {error}\nFix the record, or set text_field.") from None


def record_id(fields: Mapping[str, Any], number: int) -> str | int:
    """Its `id`, or else its place from 0. Numbers stay numbers, or a join would find nothing."""
    identifier = number if fields.get("id") is None else fields["id"]
    return identifier if type(identifier) is int and abs(identifier) < 2**63 else as_text(identifier)
