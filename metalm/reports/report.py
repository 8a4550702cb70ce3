"""One result in every form: the terminal, a page, JSON, tables, figure files and TensorBoard."""

import abc
import base64
import dataclasses
import html
import importlib.metadata
import io
import json
import math
import platform
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import matplotlib
import numpy as np
import pandas as pd
from lightning.pytorch.utilities import rank_zero_only
from matplotlib.figure import Figure
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

import metalm
from datamodules.base import DataModule
from datamodules.errors import MetalmError, printable
from datamodules.files import resolve_url, write_file
from datamodules.redaction import shareable
from datamodules.settings import overview
from lightning_modules.base import TaskModule
from metalm.reports.exhibits import Plot, Table, csv_text, file_stem
from metalm.reports.statistics import Interval

_LIBRARIES = ("torch", "lightning", "transformers", "tokenizers")
_FULL_COLOUR = 2.0  # The change in a token's loss, in nats, at which its colour is strongest.
_STYLE = """
.metalm{font:15px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:68em;margin:auto;padding:.5em;
overflow-wrap:break-word}.metalm h1{font-size:1.3em;margin:0}.metalm h2{font-size:1em;margin:1em 0 .2em}
.metalm .answer{font-size:1.1em;background:#f1f5fa;border-left:4px solid #2576dc;padding:.5em .8em;margin:.5em 0}
.metalm dl{display:grid;grid-template-columns:fit-content(30%) minmax(0,1fr);gap:.15em 1em;margin:0;font-size:.93em}
.metalm dt{color:#566070}.metalm dd{margin:0}.metalm .note{color:#566070;font-size:.87em;margin:.4em 0}
.metalm .figures{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(100%,26em),1fr));gap:1em;
align-items:start;margin:.8em 0}.metalm figure{margin:0}.metalm img{width:100%}.metalm .scroll{overflow-x:auto}
.metalm table{border-collapse:collapse;font-variant-numeric:tabular-nums;font-size:.93em}
.metalm td,.metalm th{padding:.12em .55em;border-bottom:1px solid #dde2e8;text-align:left;white-space:pre}
.metalm th{white-space:normal;vertical-align:bottom}.metalm .number{text-align:right}
.metalm details{border-top:1px solid #dde2e8;padding:.4em 0}.metalm summary{cursor:pointer;font-weight:600}
.metalm pre{font:13px/1.7 ui-monospace,monospace;white-space:pre-wrap;overflow-wrap:anywhere;color:inherit;
background:#fff;border-left:3px solid #dde2e8;padding-left:1em}.metalm .metadata{color:#66707e;font-style:italic}
@media(max-width:500px){.metalm table{font-size:.72em}.metalm td,.metalm th{padding:.2em .3em}}
"""


class Report(abc.ABC):
    """Print it, show it in a notebook, or `save` it. `data` is what the JSON file holds.

    Of `data`, this class reads `answer`, `conclusions`, `setup`, and if they are there `notes` and `passages`. The
    page opens on the answer, the first table and the first two figures, and folds the rest away.
    """

    _title: ClassVar[str]
    _format_version: ClassVar[int] = 1

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.data: dict[str, Any] = {"format_version": self._format_version, **_plain(data)}

    @abc.abstractmethod
    def _tables(self) -> list[Table]: ...

    @abc.abstractmethod
    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        """Tag, value and step, for TensorBoard."""

    def _figures(self) -> list[Plot]:
        return []

    def _setup(self) -> list[tuple[str, str]]:
        """What was run, as labels and their texts."""
        return [(label.capitalize(), text) for label, text in self.data["setup"].items()]

    def _details(self) -> dict[str, pd.DataFrame]:
        """Tables that are too long to show, such as a row for each document."""
        return {}

    def _remarks(self) -> list[str]:
        """The sentences that a reader must see beside the answer. Any others are folded away."""
        return self._sentences()

    def _sentences(self) -> list[str]:
        return [line for line in (*self.data["conclusions"], *self.data.get("notes", ())) if line != self._answer]

    @property
    def _answer(self) -> str:
        return self.data.get("answer", "")

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Each table by name, with its numbers unrounded."""
        return {name: table.frame() for name, table in self._named_tables().items()} | self._details()

    @rank_zero_only
    def save(self, folder: str | Path) -> None:
        """Write report.html, report.json, tables, figures and TensorBoard events. Only rank 0 writes."""
        plots = self._figures()
        page = (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            f'<meta name="viewport" content="width=device-width,initial-scale=1"><title>{self._title}</title>'
            f"{self._page(plots)}</html>\n"
        )
        try:
            write_file(f"{folder}/report.json", json.dumps(self.data, indent=1).encode())
            write_file(f"{folder}/report.html", page.encode())
            _replace_files(f"{folder}/report_tables", self._table_files())
            _replace_files(f"{folder}/report_figures", _figure_files(plots))
            _replace_files(f"{folder}/report_events", self._event_files())
        except OSError as error:
            raise MetalmError(f"Cannot write the report to {folder}: {error}. Choose another folder.") from error

    def _named_tables(self) -> dict[str, Table]:
        tables = self._tables()
        return dict(zip(_stems([table.name or table.title for table in tables]), tables, strict=True))

    def _table_files(self) -> dict[str, bytes]:
        files = {f"{name}.csv": csv_text(frame).encode() for name, frame in self.tables.items()}
        files |= {f"{name}.tex": table.latex().encode() for name, table in self._named_tables().items()}
        return files | {f"{name}.parquet": frame.to_parquet(index=False) for name, frame in self._details().items()}

    def _event_files(self) -> dict[str, bytes]:
        from torch.utils.tensorboard import SummaryWriter

        with tempfile.TemporaryDirectory() as scratch:
            with SummaryWriter(scratch) as writer:
                for tag, value, step in self._scalars():
                    writer.add_scalar(tag, value, step)
                writer.add_text("report", "\n".join(f"    {line}" for line in repr(self).splitlines()))
            return {file.name: file.read_bytes() for file in Path(scratch).iterdir()}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """The answer comes last, so that it stays on the screen after long tables."""
        for table in self._tables():
            if table.in_terminal:
                yield Text(printable(table.title), style="italic")
                yield from _terminal_tables(table, options.max_width)
                yield Text(printable(table.note + "\n" * bool(table.note)), style="dim")
        yield from (Text(printable(line)) for line in self._remarks())
        yield Text("\n" * bool(self._remarks()) + printable(self._answer), style="bold")

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=120, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return self._page(self._figures())

    def _page(self, plots: Sequence[Plot]) -> str:
        """The page has no script, and makes no request."""
        first, *others = self._tables()
        remarks = self._remarks()
        setup = "".join(f"<dt>{_escape(label)}</dt><dd>{_escape(text)}</dd>" for label, text in self._setup())
        parts = [
            f"<h1>{self._title}</h1>",
            _paragraph(self._answer, "answer"),
            f"<h2>{_escape(first.title)}</h2>{_html_table(first)}",
            _html_figures(plots[:2]),
            *map(_paragraph, remarks),
            _folded("What was run", f"<dl>{setup}</dl>"),
            _folded("In words", "".join(_paragraph(line) for line in self._sentences() if line not in remarks)),
            _folded("More figures", _html_figures(plots[2:])),
            *(_folded(table.title, _html_table(table)) for table in others),
            _folded("Passages", _html_passages(self.data.get("passages", {}))),
        ]
        return f'<style>{_STYLE}</style><div class="metalm">' + "\n".join(parts) + "</div>"


def versions() -> str:
    libraries = [f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES]
    return ", ".join([f"metalm {metalm.__version__}", *libraries, f"Python {platform.python_version()}"])


def model_text(module: TaskModule, source: object = None) -> str:
    """`source` is what the module was opened from, such as a checkpoint's path."""
    config = module.model.config.get_text_config()
    weights = sum(weight.numel() for weight in module.parameters())
    shape = f"{config.model_type}, {weights:,} weights"
    if hasattr(config, "num_hidden_layers") and hasattr(config, "hidden_size"):
        shape += f", depth {config.num_hidden_layers}, width {config.hidden_size}"
    name = module.settings["name_or_path"]
    text = f"{shareable(name)}: {shape}" if name else shape
    return f"{shareable(source)}, {text}" if isinstance(source, str | Path) and str(source) != name else text


def data_text(by_role: Mapping[str, DataModule]) -> str:
    """The sources of each role (train, validation or test), then the settings of the first data module."""
    parts = []
    for role, data in by_role.items():
        for name, source in overview(data.spec).items():
            role_of_setting = name.partition(".")[0].replace("mixture", "train")
            if role_of_setting == role:
                parts.append(f"{name} = {shareable(source)}")
    data = next(iter(by_role.values()))
    parts.append(f"{data.vocabulary.size:,} tokens in the vocabulary")
    parts.append(f"chunks of up to {data.seq_len:,}")
    metadata = data.metadata
    keys = [f"{key} ({metadata.transforms[key]})" if key in metadata.transforms else key for key in metadata.keys]
    return "; ".join([*parts, f"metadata: {', '.join(keys) or 'none'}"])


def _plain(value: Any) -> Any:
    """Records and arrays as JSON values. JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Interval):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _stems(names: Sequence[str]) -> list[str]:
    """Names that differ only in punctuation still get a file each."""
    stems: list[str] = []
    for stem in map(file_stem, names):
        stems.append(f"{stem}_{len(stems)}" if stem in stems else stem)
    return stems


def _image(figure: Figure, format: str) -> bytes:
    image = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
        figure.savefig(image, format=format, dpi=200, metadata={"Date": None} if format == "svg" else None)
    figure.set_layout_engine(None)  # The first drawing has placed everything.
    return image.getvalue()


def _figure_files(plots: Sequence[Plot]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for stem, plot in zip(_stems([plot.name for plot in plots]), plots, strict=True):
        files |= {f"{stem}.{format}": _image(plot.figure, format) for format in ("pdf", "png")}
        files[f"{stem}.csv"] = csv_text(plot.frame).encode()
    return files


def _replace_files(folder: str, files: Mapping[str, bytes]) -> None:
    """Remove an earlier report's files. Subfolders stay, since an experiment's arm may have this folder's name."""
    filesystem, path = resolve_url(folder)
    filesystem.invalidate_cache(path)
    if filesystem.exists(path):
        for entry in filesystem.ls(path, detail=True):
            if entry["type"] == "file":
                filesystem.rm_file(entry["name"])
    for name, content in files.items():
        write_file(f"{folder}/{name}", content)


def _terminal_tables(table: Table, width: int) -> Iterator[Padding]:
    """Headings wrap between words, and cells never do. Columns that do not fit go on in another block below."""
    rows = table.shown_rows()
    widths = [
        max(map(cell_len, [*printable(heading).split(), *(row[column] for row in rows), " "]))
        for column, heading in enumerate(table.columns)
    ]
    labels = list(range(table.labels))
    blocks = [list(labels)]
    for column in range(table.labels, len(widths)):
        if blocks[-1] != labels and sum(widths[each] + 2 for each in blocks[-1]) + widths[column] > width:
            blocks.append(list(labels))
        blocks[-1].append(column)
    for block in blocks:
        shown = RichTable(box=None, pad_edge=False)
        justify = {column: str.rjust if table.is_numeric(column) else str.ljust for column in block}
        for column in block:
            heading = Text(printable(table.columns[column]), justify="right" if table.is_numeric(column) else "left")
            shown.add_column(heading, overflow="fold", max_width=widths[column])
        for row in rows:
            shown.add_row(*(Text(justify[column](row[column], widths[column]).rstrip()) for column in block))
        yield Padding(shown, (0 if block is blocks[0] else 1, 0, 0, 0), expand=False)


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{_escape(text)}</p>' if text else ""


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{_escape(title)}</summary>{content}</details>" if content else ""


def _html_table(table: Table) -> str:
    styles = [' class="number"' if table.is_numeric(index) else "" for index in range(len(table.columns))]

    def row(tag: str, cells: Sequence[str]) -> str:
        inside = "".join(f"<{tag}{style}>{_escape(cell)}</{tag}>" for style, cell in zip(styles, cells, strict=True))
        return f"<tr>{inside}</tr>"

    rows = row("th", table.columns) + "".join(row("td", cells) for cells in table.shown_rows())
    return f'<div class="scroll"><table>{rows}</table></div>{_paragraph(table.note, "note")}'


def _html_figures(plots: Sequence[Plot]) -> str:
    inside = ""
    for plot in plots:
        source = "data:image/svg+xml;base64," + base64.b64encode(_image(plot.figure, "svg")).decode()
        text = _escape(plot.caption)
        inside += f'<figure><img alt="{text}" src="{source}"><figcaption class="note">{text}</figcaption></figure>'
    return f'<div class="figures">{inside}</div>' if inside else ""


def _html_passages(by_title: Mapping[str, Sequence[Sequence[Any]]]) -> str:
    legend = f"{_coloured('Blue', 1.5)} tokens became easier and {_coloured('orange', -1.5)} ones harder."
    inside = ""
    for title, passages in by_title.items():
        texts = "".join(f"<pre>{''.join(_coloured(*span) for span in spans)}</pre>" for spans in passages)
        inside += f"<h2>{_escape(title)}</h2>{texts}" if texts else ""
    return f"<p>{legend} Point at one for its change in loss.</p>{inside}" if inside else ""


def _coloured(text: str, gain: float | str | None) -> str:
    if gain is None:
        return _escape(text)
    if isinstance(gain, str):
        return f'<span class="metadata">{_escape(text)}</span>'
    colour = "37,118,220" if gain > 0 else "235,125,20"
    strength = 0.7 * min(abs(gain) / _FULL_COLOUR, 1)
    return f'<span style="background:rgba({colour},{strength:.2f})" title="{-gain:+.2f} nats">{_escape(text)}</span>'
