"""A comparison's report: its sentences, tables and figures."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import pandas as pd

from datamodules.metadata.config import CONDITIONS
from metalm.reports import plots
from metalm.reports.report import Report
from metalm.reports.statistics import Interval
from metalm.reports.tables import Cell, Number, Table
from metalm.studies.verdicts import missing_intervals, rounded_up

# Half a percent of perplexity. With enough documents any difference is significant, but a smaller one is negligible.
_SLIGHT = 0.005


def answer(shuffled: Interval, no_interval: str | None) -> str:
    """Whether the model uses its metadata. `shuffled` is the rise in loss with another document's metadata."""
    if shuffled.bound is None:
        return f"Nothing can be concluded from so little text: {no_interval}."
    size = f"{abs(shuffled.mean):.4f} nats per token, or {abs(math.expm1(shuffled.mean)):.2%} in perplexity"
    if shuffled.sign == 0:
        return (
            "No use of what the metadata says is shown: another document's changes the loss by at most "
            f"{rounded_up(shuffled.bound)} nats per token."
        )
    if shuffled.sign < 0:
        return f"The model does better with another document's metadata than with the real one, by {size}."
    verb = "makes almost no use of" if shuffled.mean < _SLIGHT else "uses"
    return f"The model {verb} what its metadata says: given another document's, its loss rises by {size}."


class Comparison(Report):
    """The result of `compare`."""

    _title: ClassVar[str] = "What does this model use?"
    _format_version: ClassVar[int] = 2

    def __init__(self, data: dict[str, Any], documents: pd.DataFrame) -> None:
        super().__init__(data)
        self._documents = documents

    def _setup(self) -> list[tuple[str, str]]:
        data = self.data
        scored = f"{data['conditions']['real']['tokens']:,} text tokens of {data['documents']:,} documents"
        return [
            ("Model", data["setup"]["model"]),
            ("Data", data["setup"]["data"]),
            ("Scored on", scored),
            ("Versions", data["setup"]["versions"]),
        ]

    def _details(self) -> dict[str, pd.DataFrame]:
        return {"documents": self._documents}

    def _tables(self) -> list[Table]:
        data = self.data
        rows: list[list[Cell]] = [
            [
                name,
                Number(row["perplexity"], ".3f"),
                Number(row["bits_per_byte"]),
                Interval(**row["difference"]) if "difference" in row else Number(None),
            ]
            for name, row in data["conditions"].items()
        ]
        note = ""
        if data["no_interval"]:
            note = f"There are no intervals, since {data['no_interval']}."
        elif len(rows) > len(CONDITIONS):
            note = "Leaving a key out also changes the format. Shuffling it alone changes only what it says."
        title = f"{data['conditions']['real']['tokens']:,} text tokens of {data['documents']:,} documents"
        columns = ["condition", "perplexity", "bits per byte", "loss minus real [95%]"]
        tables = [Table(title, columns, rows, "conditions", note), _group_table("position", data["by_position"])]
        return tables + [_group_table(field, groups) for field, groups in data["by_field"].items()]

    def _figures(self) -> dict[str, Any]:
        label = "loss minus real (nats per token)"
        conditions = self.data["conditions"]
        overall = {name: Interval(**row["difference"]) for name, row in conditions.items() if name != "real"}
        bands = self.data["by_position"]
        series = {}
        for name in CONDITIONS[1:]:
            series[str(name)] = [(band, Interval(**found["differences"][name])) for band, found in bands.items()]
        position = "position among the chunk's text tokens"
        differences = plots.intervals("differences", overall, label)
        by_position = plots.bands("by_position", series, position, label, zero_line=True)
        return {
            "Each condition's difference from real, with its 95% interval.": differences,
            "The differences by position.": by_position,
        }

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        for name, row in self.data["conditions"].items():
            figures = {key: row[key] for key in ("perplexity", "bits_per_byte") if row[key] is not None}
            if "difference" in row:
                figures["difference"] = row["difference"]["mean"]
            for figure, value in figures.items():
                yield f"compare/{figure}/{name}", value, 0
        for band in self.data["by_position"].values():
            for name, found in band["differences"].items():
                yield f"compare/by_position/{name}", found["mean"], band["start"]


def _group_table(field: str, groups: Mapping[str, Any]) -> Table:
    has_bits = any(group["bits_per_byte"] is not None for group in groups.values())
    rows: list[list[Cell]] = []
    for name, group in groups.items():
        row: list[Cell] = [name, Number(group["documents"], ","), Number(group["tokens"], ","), Number(group["loss"])]
        if has_bits:
            row.append(Number(group["bits_per_byte"]))
        row += [Interval(**group["differences"][condition]) for condition in ("absent", "shuffled")]
        rows.append(row)
    columns = [field, "documents", "tokens", "loss"]
    if has_bits:
        columns.append("bits per byte")
    columns += ["absent minus real [95%]", "shuffled minus real [95%]"]
    return Table(f"By {field}", columns, rows, note=missing_intervals(groups))
