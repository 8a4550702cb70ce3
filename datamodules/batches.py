"""The batches that data modules hand to Lightning modules, and how they are shown in a terminal or a notebook."""

import enum
import html
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text
from torch import Tensor

from datamodules.errors import printable
from datamodules.store.tokenising import Encoder

IGNORE = -100


_SHOWN_ROWS = 16


class Kind(enum.IntEnum):
    """What a position in a row holds."""

    PADDING = 0
    BOS = 1
    PREFIX = 2
    TAG = 3
    TEXT = 4
    SUFFIX = 5
    EOS = 6
    CONTEXT = 7  # A chat template's tokens, the turns that are not trained on, and sentinels.


class BatchInfo(NamedTuple):
    """Facts that stay on the host, so that reading them never waits for the device."""

    text_tokens: int
    padding: int
    positions: int
    examples: np.ndarray  # Which examples are here, row by row, as indices into their split.
    lengths: np.ndarray  # Each of those examples' length.
    row_lengths: np.ndarray  # Each row's length without its padding.


class TokenBatch(NamedTuple):
    """Rows of chunks for next-token prediction. Tensors are [rows, length] unless noted."""

    input_ids: Tensor
    position_ids: Tensor  # They restart at each chunk.
    segment_ids: Tensor  # A row's chunks count from 1. Padding is 0.
    kinds: Tensor
    labels: Tensor  # The next token where it is a training target, else IGNORE.
    scored: Tensor  # Whether the next token is text, and so counts for perplexity.
    text_bytes: Tensor  # [rows]
    step_targets: Tensor  # []: the targets of the whole optimizer step, over ranks and accumulated batches.
    info: BatchInfo

    def _repr_html_(self) -> str:
        return batch_html(self)


class MaskedBatch(NamedTuple):
    """Rows of chunks with some text tokens hidden. A row's hidden tokens fill its slots from the left, in order."""

    input_ids: Tensor  # [rows, length], as are the next three.
    position_ids: Tensor
    segment_ids: Tensor
    kinds: Tensor
    columns: Tensor  # [rows, slots], as are the next four: where in its row each hidden token stands.
    labels: Tensor  # The token that stood there, or IGNORE in an empty slot.
    scored: Tensor  # Whether the slot is in use.
    scored_segments: Tensor  # The segment id of the token's chunk.
    scored_positions: Tensor  # The token's index among its chunk's text tokens.
    step_targets: Tensor
    info: BatchInfo

    def _repr_html_(self) -> str:
        return batch_html(self)


class ClassificationBatch(NamedTuple):
    """Rows of texts or pairs. A row's examples fill its slots from the left, and only a packed row has several."""

    input_ids: Tensor  # [rows, length], as are the next four.
    token_type_ids: Tensor
    position_ids: Tensor
    segment_ids: Tensor
    kinds: Tensor
    starts: Tensor  # [rows, slots], as are the next three: the column of each example's first token.
    ends: Tensor  # The column of its last token.
    # An index into the description's label names, or a number to regress on. With several labels for an example,
    # [rows, slots, names] of 0 and 1.
    labels: Tensor
    scored: Tensor  # Whether the slot is in use.
    step_targets: Tensor
    info: BatchInfo

    def _repr_html_(self) -> str:
        return batch_html(self)


class Seq2SeqBatch(NamedTuple):
    """One input and its target in each row. Filler rows, which are all padding, come last."""

    input_ids: Tensor  # [rows, length]
    kinds: Tensor
    target_ids: Tensor  # [rows, target length]
    target_kinds: Tensor
    labels: Tensor  # `target_ids`, with IGNORE for padding.
    references: tuple[str, ...]  # Each example's target as it was written, never cut.
    longest: tuple[int, int]  # Of the inputs and of the targets.
    step_targets: Tensor
    info: BatchInfo

    def _repr_html_(self) -> str:
        return batch_html(self)


Batch = TokenBatch | MaskedBatch | ClassificationBatch | Seq2SeqBatch


def batch_html(batch: Batch) -> str:
    """The tensors' shapes, and each row as a bar coloured by what its positions hold."""
    shapes = {name: list(value.shape) for name, value in batch._asdict().items() if isinstance(value, Tensor)}
    counts = {
        "text tokens": f"{batch.info.text_tokens:,}",
        "padding": f"{batch.info.padding / batch.info.positions:.1%}",
    }
    bars = []
    for parts in itertools.islice(zip(*(kinds.tolist() for _, kinds in sequences(batch)), strict=True), _SHOWN_ROWS):
        groups = itertools.groupby(itertools.chain(*parts))
        runs = [(STYLES[Kind(kind)].background, len(list(run))) for kind, run in groups]
        cells = "".join(f'<span style="flex:{size};background:{colour}"></span>' for colour, size in runs)
        bars.append(f'<div style="display:flex;height:1.2em;margin:2px 0">{cells}</div>')
    hint = "<p><code>data.show(batch)</code> gives the text.</p>"
    return table_html(type(batch).__name__, counts | shapes) + f"<p>{legend_html()}</p>{''.join(bars)}{hint}"


Row = list[tuple[str, Kind]]


class KindStyle(NamedTuple):
    name: str
    terminal: str
    background: str


STYLES = {
    Kind.PREFIX: KindStyle("prefix", "bold cyan", "#bfe3f7"),
    Kind.TAG: KindStyle("tags", "bold magenta", "#f3c9ee"),
    Kind.SUFFIX: KindStyle("suffix", "bold blue", "#cfd2fb"),
    Kind.TEXT: KindStyle("scored text", "green", "#dcf3d6"),
    Kind.CONTEXT: KindStyle("context", "default", "#f4efe6"),
    Kind.BOS: KindStyle("start and end", "yellow", "#fbe9b0"),
    Kind.EOS: KindStyle("start and end", "yellow", "#fbe9b0"),
    Kind.PADDING: KindStyle("padding", "bright_black", "#dddddd"),
}
_LEGEND: Row = [(style.name, kind) for kind, style in STYLES.items() if kind != Kind.EOS]


@dataclass(frozen=True, repr=False)
class Preview:
    """Print it, or leave it as a notebook cell's last value."""

    split: str
    summary: dict[str, Any]
    rows: list[Row]

    def _lines(self) -> list[tuple[str, str]]:
        lines = []
        for name, value in self.summary.items():
            if isinstance(value, dict):
                lines += [(f"{name} of {key}", f"{share:.1%}") for key, share in value.items()]
            elif value:
                lines.append((name.replace("_", " "), f"{value:,}" if isinstance(value, int) else str(value)))
        return [(printable(name), printable(value)) for name, value in lines]

    def __repr__(self) -> str:
        rows = ["".join(printable(text) for text, _ in row) for row in self.rows]
        return "\n".join([self.split, *(f"  {name}: {value}" for name, value in self._lines()), *rows])

    def __rich__(self) -> Group:
        table = Table(self.split, "")
        table.columns[1].justify = "right"
        for name, value in self._lines():
            table.add_row(Text(name), Text(value))
        legend = Text("  ").join(Text(name, STYLES[kind].terminal) for name, kind in _LEGEND)
        rows = [
            Text.assemble("\n", *((printable(text), STYLES[kind].terminal) for text, kind in row)) for row in self.rows
        ]
        return Group(table, *([legend, *rows] if rows else []))

    def _repr_html_(self) -> str:
        rows = "".join(
            '<pre style="white-space:pre-wrap;margin:.8em 0">' + "".join(_span(*run) for run in row) + "</pre>"
            for row in self.rows
        )
        return f"{table_html(self.split, dict(self._lines()))}<p>{legend_html()}</p>{rows}"


def batch_preview(batch: Batch, vocabulary: Encoder) -> Preview:
    summary = {"text_tokens": batch.info.text_tokens, "padding": batch.info.padding}
    return Preview("batch", summary, batch_rows(batch, vocabulary))


def batch_rows(batch: Batch, vocabulary: Encoder) -> list[Row]:
    """Each row as runs of one kind. A row's target, where a task has one, follows its input."""
    rows: list[Row] = [[] for _ in batch.input_ids]
    for number, (ids, kinds) in enumerate(sequences(batch)):
        for row, row_ids, row_kinds in zip(rows, ids.tolist(), kinds.tolist(), strict=True):
            if number > 0:
                row.append((" → ", Kind.BOS))
            for kind, run in itertools.groupby(zip(row_ids, row_kinds, strict=True), key=lambda pair: pair[1]):
                tokens = [token for token, _ in run]
                text = f"[{len(tokens)} padding]" if kind == Kind.PADDING else vocabulary.decode(tokens)
                row.append((text, Kind(kind)))
    return rows


def sequences(batch: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = [("input_ids", "kinds"), ("target_ids", "target_kinds")]
    return [(getattr(batch, a).cpu().numpy(), getattr(batch, b).cpu().numpy()) for a, b in pairs if hasattr(batch, b)]


def legend_html() -> str:
    return " ".join(_span(*entry) for entry in _LEGEND)


def _span(text: str, kind: Kind) -> str:
    return f'<span style="background:{STYLES[kind].background};color:#111">{html.escape(printable(text))}</span>'


def table_html(title: str, rows: Mapping[str, Any]) -> str:
    cells = ((html.escape(printable(name)), html.escape(printable(str(value)))) for name, value in rows.items())
    body = "".join(f"<tr><td>{name}</td><td>{value}</td></tr>" for name, value in cells)
    return f"<table><tr><th>{html.escape(title)}</th><th></th></tr>{body}</table>"
