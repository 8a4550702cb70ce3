"""Span corruption: each span of a chunk becomes a sentinel, and the target is each sentinel followed by its span."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from datamodules.base import DataModule
from datamodules.batches import Kind, Seq2SeqBatch
from datamodules.batching.assembly import Assembler
from datamodules.batching.collation import Frame, Framed, Objective, first_texts, seq2seq_batch, seq2seq_frames
from datamodules.batching.draws import Purpose, generator
from datamodules.batching.packing import RowMode, Shape
from datamodules.description import DataDescription, Usage
from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.metadata.config import MetadataConfig
from datamodules.read.options import ReadOptions, Source, ValidationSource
from datamodules.store.cutting import LongDocuments
from datamodules.store.examples import Rows
from datamodules.store.text import Corpus
from datamodules.store.vocabulary import Vocabulary, sentinels
from datamodules.tasks.card import document_code, usage_of
from datamodules.tasks.causal import DocumentSpec, MetadataDataModule
from datamodules.tasks.spans.cutting import Corruption, SpanCorpus, SpanPolicy


@dataclass(frozen=True, kw_only=True, eq=False)
class SpanCorruptionSpec(DocumentSpec):
    noise_density: float = 0.15
    mean_span_length: float = 3.0
    span_key: str | None = None
    rows: RowMode = "buckets"

    task = "text_to_text"
    variant = "span_corruption"
    takes_tags = False
    passed_on = ("text_field", "noise_density", "mean_span_length", "span_key")
    fixed_on_resume = (*DocumentSpec.fixed_on_resume, "noise_density", "mean_span_length", "span_key")
    note_templates = DocumentSpec.note_templates | {
        "chunks_without_spans": "{:,} chunks were skipped, since they have no span to hide."
    }

    def __post_init__(self) -> None:
        require_choice("data.rows", self.rows, ("buckets", "max_length", "longest"))
        require_at_least("data.mean_span_length", self.mean_span_length, 1)
        if isinstance(self.noise_density, str) or not 0 < self.noise_density <= 0.9:
            raise MetalmError(f"data.noise_density is {self.noise_density!r}. Give a number above 0, up to 0.9.")
        super().__post_init__()
        self.refuse_training_on_metadata("Metadata is never hidden, so it cannot be trained on.")
        if self.span_key in self.metadata.keys:
            raise MetalmError(
                f"data.span_key is {self.span_key!r}, whose values would give the spans away. "
                "Remove it from data.metadata.keys."
            )

    @property
    def corruption(self) -> Corruption:
        return Corruption(self.noise_density, self.mean_span_length, self.span_key is not None, self.seq_len)

    @property
    def limit(self) -> Shape:
        return (self.seq_len, self.corruption.target_len)

    def corpus(self, source: Source, role: str) -> Corpus:
        key = self.span_key
        if key is None:
            return super().corpus(source, role)
        path = self.metadata.paths.get(key)
        return SpanCorpus(source=source, role=role, options=self.read, text_field=self.text_field, key=key, path=path)

    def policy(self, vocabulary: Vocabulary, split: str) -> SpanPolicy:
        frame, target_frame = seq2seq_frames(vocabulary)
        return SpanPolicy(
            self.seq_len,
            self.long_documents,
            self.min_last_chunk,
            end_every_chunk=True,
            corruption=self.corruption,
            sentinels=len(_sentinel_ids(vocabulary)),
            special_tokens=frame.size,
            target_special_tokens=target_frame.size,
        )

    def objective(self, assembler: Assembler, vocabulary: Vocabulary) -> Objective:
        policy = self.policy(vocabulary, "train")
        ids = _sentinel_ids(vocabulary)
        return SpanObjective(assembler, policy, seq2seq_frames(vocabulary), ids, vocabulary.pad_id, self.seed)

    def why_no_examples(self, counts: Counter[str]) -> str:
        if not counts["chunks_without_spans"]:
            return super().why_no_examples(counts)
        return (
            "has no span to hide. Check that data.span_key names a local key of its records, "
            "such as the `entity` that metalm annotate writes."
        )

    def described(self, vocabulary: Vocabulary) -> dict[str, Any]:
        return {
            "target_len": self.corruption.target_len,
            "allowed_special": list(sentinels(vocabulary.tokenizer)),
        }

    @staticmethod
    def usage(data: DataDescription, vocabulary: Vocabulary) -> Usage:
        code = document_code(data, vocabulary, seq2seq_frames(vocabulary)[0].gap_ids)
        note = "Spans of the text were replaced by `<extra_id_0>`, `<extra_id_1>` and so on, to be filled in."
        return usage_of(data, "to fill in spans of text", code, note)


def _sentinel_ids(vocabulary: Vocabulary) -> list[int]:
    ids = list(sentinels(vocabulary.tokenizer).values())
    if not ids or vocabulary.eos_id is None:
        raise MetalmError(
            "The tokenizer has no EOS token, or no sentinels. Use one that has, such as T5's, or list "
            "<extra_id_0>, <extra_id_1> and so on in data.metadata.special_tokens."
        )
    return ids


class SpanCorruptionDataModule(MetadataDataModule):
    """Documents with metadata, as chunks with spans hidden for a `Seq2SeqLM`: anew each epoch, fixed for evaluation.

    `seq_len` is the longest input, after its spans have become sentinels. The longest target follows from it.

    Batches are those of `TextToTextDataModule`.

    Example:
        ```python
        data = metalm.SpanCorruptionDataModule("train.jsonl", tokenizer="google-t5/t5-small", seq_len=128)
        print(data.preview())
        ```

    Args:
        noise_density: The share of each chunk's text tokens to hide.
        mean_span_length: The mean tokens in a random span.
        span_key: A local metadata key, such as `entity`, whose spans are hidden in place of random ones.
        text_field: The field, or dotted path, that holds the text.
        long_documents: Cut into full chunks (`chunk`), cut at the ends of `sentences`, or keep the `first` chunk.
        min_last_chunk: Drop a long document's last chunk if it has fewer text tokens than this.
        matched_with: Cut and order the text so that it is the same under each of these metadata settings.
        rows: A few fixed `buckets`, or one chunk padded to `max_length` or to the `longest`.
    """

    spec_class = SpanCorruptionSpec

    def __init__(
        self,
        train: Source | None = None,
        validation: ValidationSource | None = None,
        test: Source | None = None,
        *,
        noise_density: float = 0.15,
        mean_span_length: float = 3.0,
        span_key: str | None = None,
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
        rows: Literal["buckets", "max_length", "longest"] = "buckets",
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


class _MarkedTokens(NamedTuple):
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

    def _with_sentinels(self, tokens: np.ndarray, kinds: np.ndarray, places: np.ndarray) -> _MarkedTokens:
        sentinels = self._sentinels[: len(places)]
        return _MarkedTokens(np.insert(tokens, places, sentinels), np.insert(kinds, places, Kind.CONTEXT))

    def _spans(self, examples: np.ndarray) -> list[np.ndarray]:
        """For each chunk, [spans, 2] among its text tokens, in order."""
        corruption = self._policy.corruption
        by_example = []
        for chunk, (store, document) in zip(examples, self.assembler.table.documents(examples), strict=True):
            rng = generator(self._seed, Purpose.SPANS, int(chunk["epoch"]), int(chunk["number"]), int(chunk["start"]))
            length = int(chunk["text_tokens"])
            hidden = int(corruption.hidden(length))
            if corruption.keyed:
                candidates = rng.permutation(self._policy.candidates(store, document, chunk))
                by_example.append(_chosen_spans(candidates, hidden, len(self._sentinels), self._policy.target_budget))
            else:
                count = int(corruption.spans(length, len(self._sentinels)))
                by_example.append(_random_spans(length, hidden, count, rng))
        return by_example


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


def _joined(examples: list[_MarkedTokens]) -> Framed:
    tokens = np.concatenate([np.empty(0, np.int64), *(example.tokens for example in examples)])
    kinds = np.concatenate([np.empty(0, np.uint8), *(example.kinds for example in examples)])
    lengths = np.array([len(example.tokens) for example in examples], np.int64)
    return Framed(tokens, kinds, types=np.empty(0), lengths=lengths)
