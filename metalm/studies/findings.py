"""An experiment's report: its tables and figures."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from metalm.reports.exhibits import Cell, Number, Plot, Point, Table, intervals, lines
from metalm.reports.report import Report
from metalm.reports.statistics import Interval, over_seeds
from metalm.studies.analysis import analyse, document_table, item_table
from metalm.studies.curves import mean_curve
from metalm.studies.outcomes import Outcomes
from metalm.studies.power import POWER
from metalm.studies.verdicts import in_brief, missing_intervals

_VIEWS = {"with_metadata": "each arm with the metadata it was trained on", "without_metadata": "without metadata"}
_TASK_FIGURES = {"accuracy": "accuracy", "bits_per_byte": "bits per byte of the right answer"}
_TOKENS = "text tokens trained on"


class Findings(Report):
    """The result of `experiment`."""

    _title: ClassVar[str] = "What helps training?"
    _format_version: ClassVar[int] = 2

    def __init__(self, outcomes: Outcomes, effect: float) -> None:
        super().__init__(analyse(outcomes, effect))
        self._outcomes = outcomes
        self._baseline = outcomes.baseline
        self._others = {name: arm for name, arm in self.data["arms"].items() if name != outcomes.baseline}

    def _setup(self) -> list[tuple[str, str]]:
        setup = self.data["setup"]
        entries = [(label, setup[label.lower()]) for label in ("Model", "Data", "Training")]
        scored = []
        for name, split in self.data["splits"].items():
            if self.data["unit"] == "token":
                scored.append(f"{split['tokens']:,} text tokens of {split['documents']:,} {name} documents")
            else:
                scored.append(f"{split['documents']:,} {name} examples")
        scored += [f"{task['items']:,} items of {name}, {setup['tasks']}" for name, task in self.data["tasks"].items()]
        entries.append(("Scored on", "; ".join(scored)))
        entries.append(("Seeds", ", ".join(map(str, self.data["seeds"]))))
        for name, arm in setup["arms"].items():
            settings = [f"{key} = {value}" for key, value in arm["settings"].items()] or ["no changes"]
            entries.append((f"Arm {name}", "; ".join(settings + arm["history"])))
        return [*entries, ("Versions", setup["versions"])]

    def _details(self) -> dict[str, pd.DataFrame]:
        details = {"documents": document_table(self._outcomes)}
        if self._outcomes.answers:
            details["items"] = item_table(self._outcomes)
        return details

    def _tables(self) -> list[Table]:
        splits = self.data["splits"]
        tables = [self._loss_table(name, view) for name, split in splits.items() for view in split["views"]]
        tables += [self._task_table(name, figure) for name in self.data["tasks"] for figure in _TASK_FIGURES]
        tables += [self._group_table(name, field) for name, split in splits.items() for field in split["by_field"]]
        tables.append(self._seed_table())
        if self.data["arms"][self._baseline]["curves"]:
            tables.append(self._progress_table())
        if all(arm["pilot"] for arm in self._others.values()):
            tables.append(self._pilot_table())
        return tables

    def _difference_columns(self, unit: str) -> list[str]:
        return [
            f"minus {self._baseline} [95%, seeds]",
            f"overall [{self.data['level']:.1%}, seeds and {unit}]",
            "verdict",
        ]

    def _loss_table(self, split: str, view: str) -> Table:
        own = self.data["splits"][split]
        rows = [[name, arm["scored_under"], *_loss_cells(arm)] for name, arm in own["views"][view].items()]
        columns = ["arm", "scored under", "loss", "bits per byte", *self._difference_columns("documents")]
        note = f"Losses are in nats per {self.data['unit']}. The verdict rests on the overall interval"
        note += ", which is widened for the number of arms." if len(self._others) > 1 else "."
        if own["no_interval"]:
            note += f" There is none, since {own['no_interval']}."
        conditions = {arm["scored_under"] for arm in own["views"][view].values()}
        scoring = f"under {conditions.pop()}" if view == "with_metadata" and len(conditions) == 1 else _VIEWS[view]
        return Table(f"{split.capitalize()} loss, {scoring}", columns, rows, f"{split}_{view}", note)

    def _task_table(self, name: str, figure: str) -> Table:
        task = self.data["tasks"][name]
        results = {arm: own[figure] for arm, own in task["arms"].items()}
        rows = [[arm, Number(np.mean(own["values"])), *_difference_cells(own)] for arm, own in results.items()]
        columns = ["arm", figure.replace("_", " "), *self._difference_columns("items")]
        note = f"Chance is {task['chance']:.2f}." if figure == "accuracy" else ""
        return Table(f"{name}: {_TASK_FIGURES[figure]}", columns, rows, f"task_{name}_{figure}", note)

    def _group_table(self, split: str, field: str) -> Table:
        groups = self.data["splits"][split]["by_field"][field]
        rows = [
            [value, Number(group["documents"], ","), name, arm["scored_under"], *_loss_cells(arm)]
            for value, group in groups.items()
            for name, arm in group["arms"].items()
        ]
        columns = [field, "documents", "arm", "scored under", "loss", "bits per byte"]
        note = f"The intervals are not widened for the number of groups. {missing_intervals(groups)}".strip()
        title = f"{split.capitalize()} loss by {field}"
        return Table(title, columns + self._difference_columns("documents"), rows, f"{split}_by_{field}", note)

    def _seed_table(self) -> Table:
        arms = self.data["arms"]
        rows: list[list[Cell]] = []
        for index, seed in enumerate(self.data["seeds"]):
            outliers = ", ".join(name for name, arm in arms.items() if seed in arm["outlying_seeds"])
            perplexities = [Number(arm["perplexity"][index], ".2f") for arm in arms.values()]
            rows.append([Number(seed, "d"), *perplexities, outliers])
        columns = ["seed", *(f"{name} ({arm['scored_under']})" for name, arm in arms.items()), "outliers"]
        return Table("Validation perplexity of each run", columns, rows, "seeds", "In brackets: how it is scored.")

    def _progress_table(self) -> Table:
        rows: list[list[Cell]] = []
        notes = ["Read from the curves. There is a figure only if every seed gets there."]
        for name, arm in self.data["arms"].items():
            counts = arm["tokens_to_baseline"]
            reached = [count for count in counts if count is not None]
            interval = over_seeds(reached) if len(reached) == len(counts) else None
            rows.append([name, Number(len(reached), "d"), Number(interval, ",.0f")])
            if any(count == curve[0][0] for count, curve in zip(counts, arm["curves"], strict=True)):
                notes.append(f"{name} was there by its curve's first point, so its figure is an upper limit.")
        columns = ["arm", "seeds that reach it", "text tokens [95%, seeds]"]
        title = f"Tokens to reach the final loss of {self._baseline}"
        return Table(title, columns, rows, "tokens_to_reach", " ".join(notes))

    def _pilot_table(self) -> Table:
        figures = ("seed_deviation", "smallest_effect", "smallest_effect_with_any_seeds")
        rows: list[list[Cell]] = [
            [name, *(Number(arm["pilot"][figure]) for figure in figures), Number(arm["pilot"]["seeds_needed"], "d")]
            for name, arm in self._others.items()
        ]
        columns = [
            "arm",
            "standard deviation of the difference",
            f"smallest effect, {len(self.data['seeds'])} seeds",
            "smallest effect, any number",
            f"seeds needed for {self.data['effect']:g}",
        ]
        note = f"An effect of that size gets a verdict {POWER:.0%} of the time. From few seeds these are rough."
        return Table("What these seeds can show", columns, rows, "pilot", note)

    def _figures(self) -> list[Plot]:
        overall = [
            Point("difference", "", "", name, Interval(**arm["difference_overall"]))
            for name, arm in self._others.items()
        ]
        plots = [intervals("differences", "Each arm's difference.", overall)]
        arms = self.data["arms"]
        curves = [
            Point("loss", "", name, *point)
            for name, arm in arms.items()
            if arm["curves"]
            for point in mean_curve(arm["curves"])
        ]
        return plots + ([lines("curves", "Validation loss.", curves, _TOKENS)] if curves else [])

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        for name, arm in self.data["arms"].items():
            yield f"experiment/difference/{name}", arm["difference"]["mean"], 0
            for seed, curve in zip(self.data["seeds"], arm["curves"], strict=False):
                for tokens, loss in curve:
                    yield f"loss_by_text_tokens/{name}/seed-{seed}", loss, tokens
        for task, results in self.data["tasks"].items():
            for name, arm in results["arms"].items():
                for figure, result in arm.items():
                    yield f"{task}/{figure}/{name}", np.mean(result["values"]), 0


def _loss_cells(arm: Mapping[str, Any]) -> list[Cell]:
    bits = None if None in arm["bits_per_byte"] else np.mean(arm["bits_per_byte"])
    return [Number(np.mean(arm["loss"])), Number(bits), *_difference_cells(arm)]


def _difference_cells(result: Mapping[str, Any]) -> list[Cell]:
    if result["verdict"] == "baseline":
        return [Number(None), Number(None), "baseline"]
    return [Interval(**result["difference"]), Interval(**result["difference_overall"]), in_brief(result)]
