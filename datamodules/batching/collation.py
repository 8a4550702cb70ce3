"""What an objective is, and the parts that objectives share to lay examples out in padded tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from datamodules.batches import IGNORE, BatchInfo, Kind, Seq2SeqBatch, TokenBatch
from datamodules.batching.assembly import Assembled, Assembler
from datamodules.batching.packing import Shape
from datamodules.errors import MetalmError
from datamodules.store.examples import Rows
from datamodules.store.vocabulary import Vocabulary


class Objective(Protocol):
    """Turns rows of the table of examples into a batch. It must pickle small, since data workers may be spawned."""

    @property
    def assembler(self) -> Assembler: ...

    def target_count(self, examples: np.ndarray) -> int:
        """What the summed loss of these examples is divided by."""

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> Any:
        """A batch with these lengths."""


class RowLayout:
    """Where the tokens of examples, given end to end, stand in a [rows, length] tensor."""

    def __init__(self, rows: Rows, lengths: np.ndarray, length: int) -> None:
        self._rows = rows
        self._lengths = lengths
        self._row_of = np.repeat(np.arange(len(rows.sizes)), rows.sizes)
        self._row_lengths = self.per_row(lengths).numpy()
        self._filled = np.arange(length) < self._row_lengths[:, None]

    def place(self, values: np.ndarray, padding: int = 0) -> Tensor:
        """One value per token."""
        padded = np.full(self._filled.shape, padding, values.dtype)
        padded[self._filled] = values
        return torch.from_numpy(padded)

    def per_row(self, counts: np.ndarray) -> Tensor:
        """Sum one count per example over each row."""
        return torch.from_numpy(np.bincount(self._row_of, counts, len(self._rows.sizes)).astype(np.int64))

    def position_ids(self) -> Tensor:
        starts = self._lengths.cumsum() - self._lengths
        return self.place(np.arange(self._lengths.sum()) - np.repeat(starts, self._lengths))

    def segment_ids(self) -> Tensor:
        firsts = self._rows.sizes.cumsum() - self._rows.sizes
        return self.place(np.repeat(np.arange(len(self._lengths)) - firsts[self._row_of] + 1, self._lengths))

    def info(self, text_tokens: int) -> BatchInfo:
        padding = self._filled.size - int(self._lengths.sum())
        return BatchInfo(text_tokens, padding, self._filled.size, self._rows.indices, self._lengths, self._row_lengths)


class Slots:
    """Row i uses the first `counts[i]` of its `width` slots.

    >>> Slots(np.array([2, 0, 1]), width=2).place(np.array([7, 8, 9]), empty=-1).tolist()
    [[7, 8], [-1, -1], [9, -1]]
    """

    def __init__(self, counts: np.ndarray, width: int) -> None:
        self._used = np.arange(width) < counts[:, None]
        self.used = torch.from_numpy(self._used)

    def place(self, values: np.ndarray, empty: int = 0) -> Tensor:
        slots = np.full((*self._used.shape, *values.shape[1:]), empty, values.dtype)
        slots[self._used] = values
        return torch.from_numpy(slots)


class Framed(NamedTuple):
    """Some examples, end to end."""

    tokens: np.ndarray
    kinds: np.ndarray
    types: np.ndarray
    lengths: np.ndarray  # [examples]

    def shortened(self, lengths: np.ndarray) -> "Framed":
        """The first `lengths` tokens of each example."""
        starts = np.repeat(self.lengths.cumsum() - self.lengths, self.lengths)
        kept = np.arange(len(self.tokens)) - starts < np.repeat(lengths, self.lengths)
        return Framed(self.tokens[kept], self.kinds[kept], self.types[kept], lengths)


class Frame:
    """Such as `[CLS] first [SEP] second [SEP]`. It is read off a trial encoding, so it suits any tokenizer.

    Args:
        encoded: What the tokenizer made of a trial text or pair.
        end: A token to end with, if the tokenizer adds none there.
    """

    def __init__(self, encoded: Any, texts: int, end: int | None = None) -> None:
        ids = encoded["input_ids"]
        text_indices = encoded.sequence_ids()  # None for a special token.
        types = encoded.get("token_type_ids") or [0] * len(ids)
        # The special tokens before, between and after the texts, as (id, type).
        gaps: list[list[tuple[int, int]]] = [[]]
        self._text_types: list[int] = []
        for token, text_index, token_type in zip(ids, text_indices, types, strict=True):
            if text_index is None:
                gaps[-1].append((token, token_type))
            elif text_index == len(self._text_types):
                gaps.append([])
                self._text_types.append(token_type)
        if len(self._text_types) != texts:
            raise MetalmError("The tokenizer makes no token of the word 'a', so it cannot be used. Set data.tokenizer.")
        if end is not None and not gaps[-1]:
            gaps[-1].append((end, self._text_types[-1]))
        self._gaps = [np.array(gap, np.int64).reshape(-1, 2).T for gap in gaps]
        self.gap_ids = [[token for token, _ in gap] for gap in gaps]
        self.texts = texts
        self.size = sum(len(gap) for gap in gaps)
        self.closing_size = len(gaps[-1])

    def around(self, texts: Sequence["Framed"]) -> Framed:
        """Frame each example. `texts` has the examples' first texts, and their second ones if it is for pairs."""
        count = len(texts[0].lengths)
        parts = []
        for index, (ids, types) in enumerate(self._gaps):
            kinds = np.full(len(ids) * count, Kind.BOS if index == 0 else Kind.EOS, np.uint8)
            parts.append(Framed(np.tile(ids, count), kinds, np.tile(types, count), np.full(count, len(ids))))
            if index < len(texts):
                text = texts[index]
                parts.append(text._replace(types=np.full(len(text.tokens), self._text_types[index])))
        # Each part has its tokens for all examples. A stable sort by example interleaves the parts.
        example_of = np.concatenate([np.repeat(np.arange(count), part.lengths) for part in parts])
        order = np.argsort(example_of, kind="stable")
        return Framed(
            tokens=np.concatenate([part.tokens for part in parts])[order],
            kinds=np.concatenate([part.kinds for part in parts])[order],
            types=np.concatenate([part.types for part in parts])[order],
            lengths=np.bincount(example_of, minlength=count),
        )


def seq2seq_frames(vocabulary: Vocabulary) -> tuple[Frame, Frame]:
    """The frame of an input, and that of a target."""
    input_frame = Frame(vocabulary.tokenizer("a"), texts=1, end=vocabulary.eos_id)
    target_frame = Frame(vocabulary.tokenizer(text_target="a"), texts=1, end=vocabulary.eos_id)
    return input_frame, target_frame


def token_batch(rows: Rows, shape: Shape, step_targets: int, chunks: Assembled, pad_id: int) -> TokenBatch:
    """Lay assembled chunks out for next-token prediction. Only the tokens that are targets get a label."""
    layout = RowLayout(rows, chunks.lengths, shape[0])
    is_text = chunks.kinds == Kind.TEXT.value
    # Shifting across chunks is safe: each starts with BOS, which is never a target.
    labels = np.roll(np.where(chunks.is_target, chunks.tokens, IGNORE), -1)
    return TokenBatch(
        input_ids=layout.place(chunks.tokens, pad_id),
        position_ids=layout.position_ids(),
        segment_ids=layout.segment_ids(),
        kinds=layout.place(chunks.kinds),
        labels=layout.place(labels, IGNORE),
        scored=layout.place(np.roll(is_text, -1)),
        text_bytes=layout.per_row(rows.examples["bytes"]),
        step_targets=torch.tensor(step_targets),
        info=layout.info(int(is_text.sum())),
    )


def seq2seq_batch(
    rows: Rows,
    shape: Shape,
    step_targets: int,
    inputs: Framed,
    targets: Framed,
    references: tuple[str, ...],
    pad_id: int,
) -> Seq2SeqBatch:
    source = RowLayout(rows, inputs.lengths, shape[0])
    target = RowLayout(rows, targets.lengths, shape[1])
    info = source.info(int(rows.examples["text_tokens"].sum()))
    of_targets = target.info(0)
    return Seq2SeqBatch(
        input_ids=source.place(inputs.tokens, pad_id),
        kinds=source.place(inputs.kinds),
        target_ids=target.place(targets.tokens, pad_id),
        target_kinds=target.place(targets.kinds),
        labels=target.place(targets.tokens, IGNORE),
        references=references,
        longest=(int(inputs.lengths.max(initial=0)), int(targets.lengths.max(initial=0))),
        step_targets=torch.tensor(step_targets),
        info=info._replace(padding=info.padding + of_targets.padding, positions=info.positions + of_targets.positions),
    )


def first_texts(assembler: Assembler, examples: np.ndarray) -> Framed:
    chunks = assembler.assemble(examples)
    inside = chunks.kinds != Kind.BOS.value  # The frame has the tokenizer's own start.
    return Framed(chunks.tokens[inside], chunks.kinds[inside], np.empty(0), chunks.lengths - 1)
