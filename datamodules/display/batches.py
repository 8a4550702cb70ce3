"""How a batch looks as a notebook cell's last value."""

import itertools
from typing import Any

from torch import Tensor

from datamodules.display.preview import LOOKS, legend_html, sequences, table_html
from datamodules.kinds import Kind

_SHOWN_ROWS = 16


def batch_html(batch: Any) -> str:
    """The tensors' shapes, and each row as a bar coloured by what its positions hold."""
    shapes = {name: list(value.shape) for name, value in batch._asdict().items() if isinstance(value, Tensor)}
    counts = {
        "text tokens": f"{batch.info.text_tokens:,}",
        "padding": f"{batch.info.padding / batch.info.positions:.1%}",
    }
    bars = []
    for parts in itertools.islice(zip(*(kinds.tolist() for _, kinds in sequences(batch)), strict=True), _SHOWN_ROWS):
        runs = [(Kind(kind), len(list(run))) for kind, run in itertools.groupby(itertools.chain(*parts))]
        cells = "".join(f'<span style="flex:{size};background:{LOOKS[kind].background}"></span>' for kind, size in runs)
        bars.append(f'<div style="display:flex;height:1.2em;margin:2px 0">{cells}</div>')
    hint = "<p><code>data.show(batch)</code> gives the text.</p>"
    return table_html(type(batch).__name__, counts | shapes) + f"<p>{legend_html()}</p>{''.join(bars)}{hint}"
