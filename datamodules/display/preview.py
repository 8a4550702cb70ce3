"""A split's summary and sample rows, for a terminal, a notebook and TensorBoard."""

import html
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text

from datamodules.encoder import Encoder
from datamodules.errors import printable
from datamodules.kinds import Kind

Row = list[tuple[str, Kind]]


class Look(NamedTuple):
    name: str
    terminal: str
    background: str


LOOKS = {
    Kind.PREFIX: Look("prefix", "bold cyan", "#bfe3f7"),
    Kind.TAG: Look("tags", "bold magenta", "#f3c9ee"),
    Kind.SUFFIX: Look("suffix", "bold blue", "#cfd2fb"),
    Kind.TEXT: Look("scored text", "green", "#dcf3d6"),
    Kind.CONTEXT: Look("context", "default", "#f4efe6"),
    Kind.BOS: Look("start and end", "yellow", "#fbe9b0"),
    Kind.EOS: Look("start and end", "yellow", "#fbe9b0"),
    Kind.PADDING: Look("padding", "bright_black", "#dddddd"),
}
_LEGEND: Row = [(look.name, kind) for kind, look in LOOKS.items() if kind != Kind.EOS]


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
        legend = Text("  ").join(Text(name, LOOKS[kind].terminal) for name, kind in _LEGEND)
        rows = [
            Text.assemble("\n", *((printable(text), LOOKS[kind].terminal) for text, kind in row)) for row in self.rows
        ]
        return Group(table, *([legend, *rows] if rows else []))

    def _repr_html_(self) -> str:
        cells = "".join(f"<tr><td>{html.escape(name)}</td><td>{html.escape(v)}</td></tr>" for name, v in self._lines())
        rows = "".join(
            '<pre style="white-space:pre-wrap;margin:.8em 0">' + "".join(_span(*run) for run in row) + "</pre>"
            for row in self.rows
        )
        return f"<table><tr><th>{self.split}</th><th></th></tr>{cells}</table><p>{legend_html()}</p>{rows}"


def batch_preview(batch: Any, vocabulary: Encoder) -> Preview:
    summary = {"text_tokens": batch.info.text_tokens, "padding": batch.info.padding}
    return Preview("batch", summary, batch_rows(batch, vocabulary))


def batch_rows(batch: Any, vocabulary: Encoder) -> list[Row]:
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


def sequences(batch: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = [("input_ids", "kinds"), ("target_ids", "target_kinds")]
    return [(getattr(batch, a).cpu().numpy(), getattr(batch, b).cpu().numpy()) for a, b in pairs if hasattr(batch, b)]


def legend_html() -> str:
    return " ".join(_span(*entry) for entry in _LEGEND)


def _span(text: str, kind: Kind) -> str:
    return f'<span style="background:{LOOKS[kind].background};color:#111">{html.escape(printable(text))}</span>'


def table_html(title: str, rows: Mapping[str, Any]) -> str:
    cells = ((html.escape(printable(name)), html.escape(printable(str(value)))) for name, value in rows.items())
    body = "".join(f"<tr><td>{name}</td><td>{value}</td></tr>" for name, value in cells)
    return f"<table><tr><th>{html.escape(title)}</th><th></th></tr>{body}</table>"
