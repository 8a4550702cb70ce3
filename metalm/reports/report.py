"""One result in every form: the terminal, a page, JSON, tables, figure files and TensorBoard."""

import abc
import io
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import fsspec
import matplotlib
import pandas as pd
from lightning.pytorch.utilities import rank_zero_only
from rich.console import Console, Group
from rich.table import Table as RichTable
from rich.text import Text

from datamodules.errors import MetalmError, printable
from metalm.reports import page
from metalm.reports.tables import Table, csv_text, file_stem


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
            filesystem.pipe_file(f"{path}/report.html", page.document(self._title, self._repr_html_()).encode())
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
        tables = [page.table(table) for table in self._tables()]
        parts = [
            page.paragraph(self.data.get("answer", ""), "answer"),
            page.facts("What was run", self._setup()),
            *tables[:1],
            page.figures(self._figures()),
            *(page.paragraph(line) for line in self.data["conclusions"]),
            *(page.paragraph(line, "note") for line in self.data.get("notes", ())),
            *tables[1:],
            *(page.passages(title, found) for title, found in self.data.get("passages", {}).items() if found),
        ]
        return page.body(self._title, parts)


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
