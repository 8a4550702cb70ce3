"""One result in every form: the terminal, a page, JSON, tables, figure files and TensorBoard."""

import abc
import base64
import html
import importlib.metadata
import io
import json
import platform
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import fsspec
import matplotlib
import pandas as pd
from lightning.pytorch.utilities import rank_zero_only
from matplotlib.figure import Figure
from rich.console import Console, Group
from rich.table import Table as RichTable
from rich.text import Text

import metalm
from datamodules.base import DataModule
from datamodules.errors import MetalmError, printable
from datamodules.redaction import shareable
from datamodules.settings import overview
from lightning_modules.base import TaskModule
from metalm.reports.exhibits import Table, csv_text, file_stem


class Report(abc.ABC):
    """Print it, show it in a notebook, or `save` it. `data` is what the JSON file holds.

    Of `data`, this class reads `conclusions`, and if they are there `answer`, `notes` and `passages`.
    """

    _title: ClassVar[str]
    _format_version: ClassVar[int] = 1

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = {"format_version": self._format_version, **json.loads(json.dumps(data))}

    @abc.abstractmethod
    def _tables(self) -> list[Table]: ...

    @abc.abstractmethod
    def _figures(self) -> dict[str, Any]:
        """matplotlib figures, by caption. A figure's label, if it has one, names its files."""

    @abc.abstractmethod
    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        """Tag, value and step, for TensorBoard."""

    def _setup(self) -> list[tuple[str, str]]:
        """What was run, as labels and their texts."""
        return []

    def _details(self) -> dict[str, pd.DataFrame]:
        """Tables that are too long to show, such as a row for each document."""
        return {}

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Each table by name, with its numbers unrounded."""
        return {name: table.frame() for name, table in self._named_tables().items()} | self._details()

    @rank_zero_only
    def save(self, folder: str | Path) -> None:
        """Write report.html, report.json, tables, figures and TensorBoard events. Only rank 0 writes."""
        filesystem, path = fsspec.core.url_to_fs(str(folder))
        try:
            filesystem.makedirs(path, exist_ok=True)
            filesystem.pipe_file(f"{path}/report.json", json.dumps(self.data, indent=1).encode())
            filesystem.pipe_file(f"{path}/report.html", document(self._title, self._repr_html_()).encode())
            _replace_files(filesystem, f"{path}/report_tables", self._table_files())
            _replace_files(filesystem, f"{path}/report_figures", self._figure_files())
            _replace_files(filesystem, f"{path}/report_events", self._event_files())
        except OSError as error:
            raise MetalmError(f"Cannot write the report to {folder}: {error}. Choose another folder.") from error

    def _named_tables(self) -> dict[str, Table]:
        named: dict[str, Table] = {}
        for table in self._tables():
            name = file_stem(table.name or table.title)
            if name in named:
                name = f"{name}_{len(named)}"
            named[name] = table
        return named

    def _table_files(self) -> dict[str, bytes]:
        files = {f"{name}.csv": csv_text(frame).encode() for name, frame in self.tables.items()}
        files |= {f"{name}.tex": table.latex().encode() for name, table in self._named_tables().items()}
        return files | {f"{name}.parquet": frame.to_parquet(index=False) for name, frame in self._details().items()}

    def _figure_files(self) -> dict[str, bytes]:
        files = {}
        for caption, figure in self._figures().items():
            for kind in ("pdf", "png"):
                image = io.BytesIO()
                with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
                    figure.savefig(image, format=kind, dpi=200)
                figure.set_layout_engine("none")  # The first drawing has placed everything.
                files[f"{file_stem(figure.get_label() or caption)}.{kind}"] = image.getvalue()
        return files

    def _event_files(self) -> dict[str, bytes]:
        from torch.utils.tensorboard import SummaryWriter

        with tempfile.TemporaryDirectory() as scratch:
            with SummaryWriter(scratch) as writer:
                for tag, value, step in self._scalars():
                    writer.add_scalar(tag, value, step)
                writer.add_text("report", "\n".join(f"    {line}" for line in repr(self).splitlines()))
            return {file.name: file.read_bytes() for file in Path(scratch).iterdir()}

    def __rich__(self) -> Group:
        """The answer comes last, so that it stays on the screen after long tables."""
        parts: list[Any] = []
        for table in self._tables():
            parts += [Text(printable(table.title), style="italic"), _rich_table(table)]
            if table.note:
                parts.append(Text(printable(table.note), style="dim"))
            parts.append(Text())
        lines = [*self.data.get("notes", ()), *self.data["conclusions"]]
        parts += [Text(printable(line)) for line in lines]
        if "answer" in self.data:
            parts += [Text(), Text(printable(self.data["answer"]), style="bold")]
        return Group(*parts)

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=120, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        tables = [table(each) for each in self._tables()]
        parts = [
            paragraph(self.data.get("answer", ""), "answer"),
            facts("What was run", self._setup()),
            *tables[:1],
            figures(self._figures()),
            *(paragraph(line) for line in self.data["conclusions"]),
            *(paragraph(line, "note") for line in self.data.get("notes", ())),
            *tables[1:],
            *(passages(title, found) for title, found in self.data.get("passages", {}).items() if found),
        ]
        return body(self._title, parts)


def _replace_files(filesystem: Any, folder: str, files: Mapping[str, bytes]) -> None:
    """Remove an earlier report's files. Subfolders stay, since an experiment's arm may have this folder's name."""
    filesystem.invalidate_cache(folder)
    if filesystem.exists(folder):
        for entry in filesystem.ls(folder, detail=True):
            if entry["type"] == "file":
                filesystem.rm_file(entry["name"])
    for name, content in files.items():
        filesystem.makedirs(folder, exist_ok=True)
        filesystem.pipe_file(f"{folder}/{name}", content)


def _rich_table(table: Table) -> RichTable:
    shown = RichTable(box=None, pad_edge=False)
    rows = table.shown_rows()
    for index, column in enumerate(table.columns):
        # As wide as the widest cell or word of the heading, so that a long heading wraps and the cells do not.
        unbroken = [*column.split(), *(row[index] for row in rows), " "]
        width = max(map(len, unbroken))
        justify: Any = "right" if table.is_numeric(index) else "left"
        shown.add_column(Text(printable(column)), justify=justify, overflow="fold", max_width=width)
    for row in rows:
        shown.add_row(*map(Text, row))
    return shown


_FULL_COLOUR = 2.0  # The change in a token's loss, in nats, at which its colour is strongest.
_STYLE = """
.metalm{font:15px/1.5 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:66em;margin:auto;padding:1em;
overflow-wrap:break-word}.metalm h1{font-size:1.6em;margin:.3em 0}.metalm h2{font-size:1.15em;margin:1.5em 0 .4em}
.metalm .answer{font-size:1.15em;background:#f1f5fa;border-left:4px solid #2576dc;padding:.6em .9em}
.metalm dl{display:grid;grid-template-columns:fit-content(30%) minmax(0,1fr);gap:.15em 1em;margin:0;font-size:.93em}
.metalm dt{color:#566070}.metalm dd{margin:0}.metalm .note{color:#566070;font-size:.9em;margin:.4em 0}
.metalm .figures{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(100%,24em),1fr));gap:1em;
align-items:start;margin-top:1em}.metalm figure{margin:0}.metalm img{width:100%}
.metalm .scroll{overflow-x:auto}.metalm table{border-collapse:collapse;font-variant-numeric:tabular-nums}
.metalm td,.metalm th{padding:.25em .7em;border-bottom:1px solid #dde2e8;text-align:left;white-space:nowrap}
.metalm th{white-space:normal;vertical-align:bottom}.metalm .number{text-align:right}
.metalm pre{font:13px/1.7 ui-monospace,monospace;white-space:pre-wrap;overflow-wrap:anywhere;color:inherit;
background:#fff;border-left:3px solid #dde2e8;padding-left:1em}.metalm .metadata{color:#66707e;font-style:italic}
"""


def body(title: str, parts: Sequence[str]) -> str:
    inside = "\n".join([f"<h1>{_escape(title)}</h1>", *parts])
    return f'<style>{_STYLE}</style><div class="metalm">{inside}</div>'


def document(title: str, content: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width,initial-scale=1"><title>{_escape(title)}</title>'
        f"{content}</html>\n"
    )


def paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{_escape(text)}</p>' if text else ""


def facts(title: str, entries: Sequence[tuple[str, str]]) -> str:
    items = "".join(f"<dt>{_escape(label)}</dt><dd>{_escape(text)}</dd>" for label, text in entries)
    return f"<h2>{_escape(title)}</h2><dl>{items}</dl>" if entries else ""


def table(shown: Table) -> str:
    styles = [' class="number"' if shown.is_numeric(index) else "" for index in range(len(shown.columns))]

    def row(tag: str, cells: Sequence[str]) -> str:
        inside = "".join(f"<{tag}{style}>{_escape(cell)}</{tag}>" for style, cell in zip(styles, cells, strict=True))
        return f"<tr>{inside}</tr>"

    rows = row("th", shown.columns) + "".join(row("td", cells) for cells in shown.shown_rows())
    note = paragraph(shown.note, "note")
    return f'<h2>{_escape(shown.title)}</h2><div class="scroll"><table>{rows}</table></div>{note}'


def figures(by_caption: Mapping[str, Figure]) -> str:
    inside = "".join(_figure(caption, figure) for caption, figure in by_caption.items())
    return f'<div class="figures">{inside}</div>' if inside else ""


def passages(title: str, found: Sequence[Sequence[Any]]) -> str:
    legend = f"{_coloured('Blue', 1.5)} tokens became easier and {_coloured('orange', -1.5)} ones harder."
    texts = ""
    for passage in found:
        spans = "".join(_coloured(text, gain) for text, gain in passage)
        texts += f"<pre>{spans}</pre>"
    return f"<h2>{_escape(title)}</h2><p>{legend} Point at one for its change in loss.</p>{texts}"


def _figure(caption: str, figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    text = _escape(caption)
    return f'<figure><img alt="{text}" src="{source}"><figcaption class="note">{text}</figcaption></figure>'


def _coloured(text: str, gain: Any) -> str:
    if gain is None:
        return _escape(text)
    if gain == "metadata":
        return f'<span class="metadata">{_escape(text)}</span>'
    colour = "37,118,220" if gain > 0 else "235,125,20"
    strength = 0.7 * min(abs(gain) / _FULL_COLOUR, 1)
    return f'<span style="background:rgba({colour},{strength:.2f})" title="{-gain:+.2f} nats">{_escape(text)}</span>'


def _escape(text: str) -> str:
    return html.escape(printable(text))


_LIBRARIES = ("torch", "lightning", "transformers", "tokenizers")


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
