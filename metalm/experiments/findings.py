"""An experiment's report: its analysis as sentences, tables and figures."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from lightning.pytorch.utilities import rank_zero_only

from datamodules.errors import MetalmError
from datamodules.files import resolve_url, write_file
from metalm.evaluation.breakdowns import GIVEAWAY, why_some_have_no_interval
from metalm.experiments.analysis import (
    ArmEffect,
    Budget,
    Effect,
    Group,
    Look,
    LossEffect,
    SettingEffects,
    SplitEffects,
    analyse,
)
from metalm.experiments.results import Curve, Results, SettingResult
from metalm.reports.exhibits import Cell, Number, Plot, Point, Table, intervals, joined_by_id, lines
from metalm.reports.report import Report
from metalm.reports.statistics import POWER, Interval, over_seeds

_VIEWS = ("with_metadata", "without_metadata")
_TASK_METRICS = {"accuracy": "accuracy", "bits_per_byte": "bits per byte"}
_DIFFERENCES = ["difference [95%, seeds]", "overall [interval]", "verdict"]
_SUMMARY_COLUMNS = (
    *("setting", "arm", "difference", "low", "high", "verdict"),
    *("multiplier", "multiplier_low", "multiplier_high"),
)
_SUMMARY_NAMES = (*_SUMMARY_COLUMNS, "loss", "mean", "seeds needed")
_CURVES_CAPTION = "Validation loss during training, as the mean over seeds, and its difference with a 95% interval."
_BUDGETS_CAPTION = "Finished runs. The multiplier is how far an arm lies to the left of the baseline's line."


def write_report(results: Results, root: str, output: str | None = None) -> "Findings":
    """Analyse the results as the next look at the experiment in `root`, and save the report there or in `output`."""
    report = Findings(results, _earlier_looks(root))
    rank_zero_only(write_file)(f"{root}/looks.json", json.dumps(report.data["looks"], indent=1).encode())
    report.save(output or root)
    return report


def _earlier_looks(root: str) -> list[Look]:
    filesystem, path = resolve_url(root)
    try:
        if filesystem.exists(f"{path}/looks.json"):
            return [Look(**look) for look in json.loads(filesystem.cat_file(f"{path}/looks.json"))]
        if not filesystem.exists(f"{path}/report.json"):
            return []
        report = json.loads(filesystem.cat_file(f"{path}/report.json"))
    except (ValueError, TypeError) as error:
        raise MetalmError(
            f"{root} has a damaged looks.json or report.json: {error}. Remove both, and this counts as the first look."
        ) from error
    # Formats 1 and 2 kept no looks, but such a report was one.
    if report["format_version"] > 2 or len(report.get("seeds", ())) < 2:
        return []
    return [Look(sorted(report["seeds"]), {"": list(report["arms"])}, len(report["arms"]) - 1)]


class Findings(Report):
    """The result of `experiment`."""

    _title: ClassVar[str] = "What helps training?"
    _format_version: ClassVar[int] = 3

    def __init__(self, results: Results, earlier_looks: Sequence[Look] = ()) -> None:
        analysis = analyse(results, earlier_looks)
        self._results = results
        self._baseline = results.baseline
        self._settings = analysis.settings
        self._trends = analysis.trends
        self._has_settings = list(results.settings) != [""]
        self._arms = [(setting, *arm) for setting, each in self._settings.items() for arm in each.arms.items()]
        self._others = [(setting, name, arm) for setting, name, arm in self._arms if name != self._baseline]
        self._tasks = list(dict.fromkeys(task for each in self._settings.values() for task in each.tasks))
        self._split_names = list(dict.fromkeys(split for each in self._settings.values() for split in each.splits))
        self._loss_unit = f"nats per {results.unit}"
        self._unit = "bits per byte" if results.measure in ("tasks", *self._tasks) else self._loss_unit
        names = {"loss": "the validation loss", "tasks": "the mean over tasks"}
        self._measure = names.get(results.measure, f"the loss on {results.measure}")
        self._notes = list(dict.fromkeys(note for setting in results.settings.values() for note in setting.notes))
        shows_metadata = any(arm.scored_under == "real" for *_, arm in self._arms)
        settings = {name: _setting_data(results.settings[name], each) for name, each in self._settings.items()}
        data = {
            "kind": "experiment",
            "answer": self._verdict(),
            "baseline": results.baseline,
            "seeds": results.seeds,
            "measure": results.measure,
            "unit": results.unit,
            "effect": results.effect,
            "level": min(arm.level for *_, arm in self._others),
            "looks": analysis.looks,
            **settings.pop("", {}),
            "across": settings,
            "trends": self._trends,
            "passages": {
                _in(title, name): passages
                for name, setting in results.settings.items()
                for title, passages in setting.passages.items()
            },
            "conclusions": [*self._arm_sentences(), *self._warnings()],
            "notes": self._notes + [GIVEAWAY] * shows_metadata,
        }
        super().__init__(data)

    # Sentences

    def _verdict(self) -> str:
        """One sentence: the arm with the clearest effect in figures, and the others by their verdicts."""
        if all(each.arms[self._baseline].verdict == "diverged" for each in self._settings.values()):
            return f"There is no verdict, since the baseline, {self._baseline}, diverged."
        if len(self._results.seeds) == 1:
            return "There is no verdict, since nothing can be concluded from one seed."
        reasons = [each.no_interval for each in self._settings.values()]
        if all(reasons):
            return f"Nothing can be concluded from so little validation text: {reasons[0]}."
        shown = [(name, arm) for _, name, arm in self._others if arm.verdict in ("better", "worse")]
        shown.sort(key=lambda pair: (pair[1].verdict, -abs(pair[1].difference.mean)))
        clauses = [self._leading_clause(name) for name, _ in shown[:1]]
        by_verdict: dict[str, list[str]] = {}
        for name in dict.fromkeys(name for _, name, _ in self._others if not shown or name != shown[0][0]):
            verdicts = {arm.verdict for _, each, arm in self._others if each == name}
            by_verdict.setdefault(verdicts.pop() if len(verdicts) == 1 else "mixed", []).append(name)
        for verdict, names in by_verdict.items():
            be = "is" if len(names) == 1 else "are"
            predicates = {
                "equivalent": f"{be} equivalent, within {self._results.effect:g} {self._unit}",
                "inconclusive": f"{be} inconclusive{_needs([arm for _, name, arm in self._others if name in names])}",
                "diverged": "diverged",
                "mixed": f"{'has' if len(names) == 1 else 'have'} different verdicts in different settings",
            }
            clauses.append(f"{_listed(list(map(self._named, names)))} {predicates.get(verdict, f'{be} {verdict}')}")
        opening = "Scored without metadata, and compared" if self._all_without_metadata else "Compared"
        is_training_text = any(each.splits["validation"].is_training_text for each in self._settings.values())
        ending = ", but on text that every arm trained on" if is_training_text else ""
        return f"{opening} with {self._named(self._baseline)}, {'; '.join(clauses)}{ending}."

    def _leading_clause(self, name: str) -> str:
        phrases: list[str] = []
        measure, unit = self._measure, f" {self._unit}"
        for setting, arm in ((setting, arm) for setting, each, arm in self._others if each == name):
            phrase = "diverged" if arm.verdict == "diverged" else f"is {arm.verdict}"
            if arm.verdict in ("better", "worse"):
                verb = "lowers" if arm.verdict == "better" else "raises"
                phrase = f"{verb} {measure} by {abs(arm.difference.mean):.4f}{unit}"
                measure, unit = "it", ""
            phrases.append(_in(phrase, setting) + ("" if self._has_settings else _worth(arm)))
        return f"{self._named(name)} {_listed(phrases)}"

    @property
    def _all_without_metadata(self) -> bool:
        return all(arm.scored_under == "absent" for *_, arm in self._arms)

    def _is_cooled(self, name: str) -> bool:
        """Whether the arm trained with metadata and is scored without, while others are scored with theirs."""
        arms = [setting.arms[name] for setting in self._results.settings.values() if name in setting.arms]
        differs = any(arm.views.get("with_metadata", arm.intended) != arm.intended for arm in arms)
        return differs and not self._all_without_metadata

    def _named(self, name: str) -> str:
        return f"{name} (scored without metadata)" if self._is_cooled(name) else name

    def _arm_sentences(self) -> Iterator[str]:
        for setting, name, arm in self._others:
            sentence = f"{_in(name, setting)}, scored {_scoring(arm.scored_under)}: {arm.verdict}{_needs([arm])}."
            if arm.verdict != "diverged" and not math.isnan(arm.difference.mean):
                sentence += f" It changes {self._measure} by {arm.difference_overall} {self._unit}{_worth(arm)}."
            yield sentence
        for setting, each in self._settings.items():
            if not self._all_without_metadata and (arms := each.splits["validation"].views.get("without_metadata")):
                yield f"{_in('Scored without metadata', setting)}, {self._by_verdict(arms)}."
            for task, effects in each.tasks.items():
                for metric, label in _TASK_METRICS.items():
                    verdicts = self._by_verdict({name: metrics[metric] for name, metrics in effects.arms.items()})
                    yield f"{_in(f'By {label} on {task}', setting)}, {verdicts}."

    def _by_verdict(self, arms: Mapping[str, Effect]) -> str:
        others = [(name, arm.verdict) for name, arm in arms.items() if name != self._baseline]
        return _listed([f"{name} {'' if verdict == 'diverged' else 'is '}{verdict}" for name, verdict in others])

    def _warnings(self) -> Iterator[str]:
        """What a reader of the first table must also know."""
        for name, trend in self._trends.items():
            if trend.sign_holds is False:
                arms = [(setting, arm) for setting, each, arm in self._others if each == name]
                signs = [f"{arm.difference.mean:+.4f} in {setting} ({arm.verdict})" for setting, arm in arms]
                yield f"The sign of the effect of {name} does not hold across the settings: it is {_listed(signs)}."
            elif trend.change.sign:
                yield f"The effect of {name} changes by {trend.change} from the first setting to the last."
        for setting, result in self._results.settings.items():
            yield from _setting_warnings(setting, result, self._settings[setting])
        for setting, name, arm in self._arms:
            if arm.diverged_seeds:
                yield f"{_in(name, setting)} diverged with seed {_listed(list(map(str, arm.diverged_seeds)))}."
            for seed in arm.outlying_seeds:
                yield f"Seed {seed} of {_in(name, setting)} is an outlier. It is counted like the others."

    def _remarks(self) -> list[str]:
        return [*self._warnings(), *self._notes]

    def _setup(self) -> list[tuple[str, str]]:
        """What all settings share is said once."""
        texts: dict[str, dict[str, str]] = {}
        for name, setting in self._results.settings.items():
            effects = self._settings[name]
            scored = [
                f"{size.tokens:,} text tokens of {size.documents:,} {split} documents"
                if self._results.unit == "token"
                else f"{size.tokens:,} {split} examples"
                for split, size in effects.splits.items()
            ]
            scored += [
                f"{each.items:,} items of {task}, {setting.setup['tasks']}" for task, each in effects.tasks.items()
            ]
            entries = {label: setting.setup.get(label.lower(), "") for label in ("Model", "Data", "Training")}
            entries |= {"Setting": _assignments(setting.overrides), "Tuned": _assignments(setting.tuned)}
            entries |= {"Scored on": "; ".join(scored), "Seeds": ", ".join(map(str, self._results.seeds))}
            for arm, result in setting.arms.items():
                entries[f"Arm {arm}"] = "; ".join([_assignments(result.settings) or "no changes", *result.history])
            for label, text in (entries | {"Versions": setting.setup.get("versions", "")}).items():
                texts.setdefault(label, {})[name] = text
        shown: dict[str, str] = {}
        for label, by_setting in texts.items():
            is_shared = len(set(by_setting.values())) == 1
            shown |= {label if is_shared else _in(label, name): text for name, text in by_setting.items() if text}
        return list(shown.items())

    # Tables

    def _tables(self) -> list[Table]:
        tables = [self._summary(), *self._across_tables(), self._budget_table(), self._tuning_table()]
        for split in self._split_names:
            tables += [self._loss_table(split, view) for view in _VIEWS]
            tables += [self._grid(split, field) for field in self._group_fields(split)]
        tables += [self._task_table(task, metric) for task in self._tasks for metric in _TASK_METRICS]
        means = [(setting, *arm) for setting, each in self._settings.items() for arm in each.task_mean.items()]
        rows = [[setting, name, Number(arm.values.mean()), *_difference_cells(arm)] for setting, name, arm in means]
        tables.append(self._table("Mean over tasks", ["arm", "bits per byte", *_DIFFERENCES], rows, "task_mean"))
        return [table for table in (*tables, self._seed_table(), self._pilot_table()) if table.rows]

    def _table(
        self, title: str, columns: list[str], rows: Sequence[Sequence[Cell]], name: str, note: str = "", **options: Any
    ) -> Table:
        """Each row starts with its setting, which is left out if there is no `across`."""
        skipped = 0 if self._has_settings else 1
        options = {"labels": 2 - skipped, "in_terminal": False} | options
        return Table(title, ["setting", *columns][skipped:], [row[skipped:] for row in rows], name, note, **options)

    def _summary(self) -> Table:
        """The table for a paper. Its DataFrame has fixed columns, whatever the study."""
        rows: list[dict[str, Cell]] = []
        records = []
        for setting, name, arm in self._arms:
            each = self._settings[setting]
            tasks = {task: effects.arms[name]["bits_per_byte"].values.mean() for task, effects in each.tasks.items()}
            tasks = {f"task_{task}" if task in _SUMMARY_NAMES else task: score for task, score in tasks.items()}
            row: dict[str, Cell] = {"setting": setting, "arm": self._marked(name), "loss": Number(arm.loss.mean())}
            row["difference"] = Number(None) if arm.verdict == "baseline" else arm.difference_overall
            row["verdict"] = arm.verdict
            row["seeds needed"] = Number(None)
            if arm.verdict == "inconclusive" and arm.pilot:
                row["seeds needed"] = Number(arm.pilot.seeds_needed, "d") if arm.pilot.seeds_needed else "too many"
            row |= {task: Number(score, ".3f") for task, score in tasks.items()}
            row["mean"] = Number(each.task_mean[name].values.mean() if len(tasks) > 1 else None, ".3f")
            row["multiplier"] = Number(arm.multiplier, ".2f")
            rows.append(row)
            numbers = np.array([*arm.difference_overall, *arm.multiplier], float)
            record = [setting, name, *numbers[:3], arm.verdict, *numbers[3:]]
            records.append(dict(zip(_SUMMARY_COLUMNS, record, strict=True)) | tasks)
        columns = [key for key in max(rows, key=len) if key == "setting" or any(str(row.get(key, "")) for row in rows)]
        cells = [[row.get(key, Number(None)) for key in columns] for row in rows]
        seeds = len(self._results.seeds)
        title = f"Each arm against {self._baseline}, over {seeds} {'seed' if seeds == 1 else 'seeds'}"
        options = {"in_terminal": True, "records": pd.DataFrame(records)}
        return self._table(title, columns[1:], cells, "summary", self._summary_note(), **options)

    def _summary_note(self) -> str:
        levels = sorted({arm.level for *_, arm in self._others if arm.bound is not None})
        note = f"Differences are in {self._measure}, in {self._unit}"
        note += f", with {_listed([f'{100 * level:.4g}%' for level in levels])} intervals." if levels else "."
        if levels and len(self.data["looks"]) > 1:
            note += " Levels rise each time the study is extended."
        if self._tasks:
            note += " Tasks are in bits per byte."
        if any(each.budgets for each in self._settings.values()):
            note += f" The multiplier is an arm's worth in the tokens of {self._baseline}, if the budgets reach it."
        if any(arm.verdict == "inconclusive" and arm.pilot for *_, arm in self._others):
            note += f" The seeds needed are for an effect of {self._results.effect:g}."
        return note + self._footnote()

    def _marked(self, name: str) -> str:
        return name + "†" * self._is_cooled(name)

    def _footnote(self) -> str:
        """How the arms are scored, unless each is scored as it was trained."""
        condition, *others = {arm.scored_under for *_, arm in self._arms}
        if not others:
            return f" Every arm is scored {_scoring(condition)}."
        return " † Scored without metadata." if any(self._is_cooled(name) for _, name, _ in self._arms) else ""

    def _across_tables(self) -> list[Table]:
        if not self._trends:
            return []
        rows: list[list[Cell]] = []
        for setting, name, arm in self._arms:
            sizes = [Number(arm.weights, ",.0f"), Number(arm.trained_tokens, ",.0f"), Number(arm.flops, ".2e")]
            rows.append([setting, name, *sizes, *_difference_cells(arm)[1:]])
        columns = ["arm", "non-embedding weights", "tokens", "FLOPs", *_DIFFERENCES[1:]]
        across = self._table("The effect against the setting", columns, rows, "across")
        holds = {True: "yes", False: "no", None: "no effect shown"}
        rows = [[name, trend.change, holds[trend.sign_holds]] for name, trend in self._trends.items()]
        first, *_, last = self._settings
        title = f"How each difference changes from {first} to {last}"
        return [across, Table(title, ["arm", "change [interval]", "sign holds"], rows, "trends", in_terminal=False)]

    def _budget_table(self) -> Table:
        rows: list[list[Cell]] = [
            [setting, Number(budget.multiple, "g"), Number(budget.trained_tokens, ",.0f"), Number(budget.values.mean())]
            for setting, each in self._settings.items()
            for budget in each.budgets
        ]
        return self._table("The baseline at each budget", ["budget", "tokens", self._unit], rows, "budgets")

    def _tuning_table(self) -> Table:
        settings = self._results.settings
        keys = list(dict.fromkeys(key for each in settings.values() for trial in each.trials for key in trial.values))
        rows: list[list[Cell]] = []
        for name, setting in settings.items():
            for trial in setting.trials:
                outcome = "diverged" if trial.loss is None else "chosen" * (trial.values == setting.tuned)
                rows.append([name, *(str(trial.values.get(key, "")) for key in keys), Number(trial.loss), outcome])
        return self._table("Tuning the baseline", [*keys, "loss", "outcome"], rows, "tuning")

    def _splits(self, split: str) -> Iterator[tuple[str, SplitEffects]]:
        return ((setting, each.splits[split]) for setting, each in self._settings.items() if split in each.splits)

    def _loss_table(self, split: str, view: str) -> Table:
        rows = [
            [setting, name, *_loss_cells(arm)]
            for setting, effects in self._splits(split)
            for name, arm in effects.views.get(view, {}).items()
        ]
        columns = ["arm", "scored under", "loss", "bits per byte", *self._difference_columns()]
        return self._table(f"{split.capitalize()} loss, {view.replace('_', ' ')}", columns, rows, f"{split}_{view}")

    def _difference_columns(self) -> list[str]:
        return [f"minus {self._baseline} [95%, seeds]", *_DIFFERENCES[1:]]

    def _group_fields(self, split: str) -> list[str | None]:
        """None stands for the position in the chunk."""
        fields = dict.fromkeys(field for _, effects in self._splits(split) for field in effects.by_field)
        return [*[None] * (self._results.unit == "token"), *fields]

    def _groups(self, split: str, field: str | None) -> Iterator[tuple[str, str, Group]]:
        for setting, effects in self._splits(split):
            groups = effects.by_position if field is None else effects.by_field.get(field, {})
            yield from ((setting, value, group) for value, group in groups.items())

    def _grid(self, split: str, field: str | None) -> Table:
        """A row for each group and a column for each arm. Programs get a row for each of the grid's cells."""
        label = field or "position"
        others = list(dict.fromkeys(name for _, name, _ in self._others))
        rows, cells, reasons = [], [], {}
        for setting, value, group in self._groups(split, field):
            start: list[Cell] = [setting, value, Number(group.documents, ",")]
            overall = [
                group.arms[name].difference_overall if name in group.arms else Interval(math.nan) for name in others
            ]
            differences = [Number(each.mean, "+.4f", "*" if each.sign else " ") for each in overall]
            rows.append([*start, Number(group.arms[self._baseline].loss.mean()), *differences])
            cells += [[*start, name, *_loss_cells(arm)] for name, arm in group.arms.items()]
            reasons[value] = group.no_interval
        columns = [label, "documents", "arm", "scored under", "loss", "bits per byte", *self._difference_columns()]
        records = self._table("", columns, cells, "").frame()
        note = (
            f"The loss of {self._baseline}, and each arm's difference. * The interval excludes zero; it is not widened"
        )
        note += f" for the number of groups.{self._footnote()} {why_some_have_no_interval(reasons)}".rstrip()
        columns = [label, "documents", self._baseline, *map(self._marked, others)]
        title = f"{split.capitalize()} loss by {label}"
        is_asked_for = field in self._results.by
        return self._table(title, columns, rows, f"{split}_by_{label}", note, in_terminal=is_asked_for, records=records)

    def _task_effects(self, task: str, metric: str) -> Iterator[tuple[str, str, Effect]]:
        for setting, each in self._settings.items():
            if task in each.tasks:
                yield from ((setting, name, metrics[metric]) for name, metrics in each.tasks[task].arms.items())

    def _task_table(self, task: str, metric: str) -> Table:
        rows = [
            [setting, name, Number(arm.values.mean()), *_difference_cells(arm)]
            for setting, name, arm in self._task_effects(task, metric)
        ]
        chance = next(each.tasks[task].chance for each in self._settings.values() if task in each.tasks)
        note = f"Chance is {chance:.2f}." if metric == "accuracy" else "The bits are those of the right answer."
        columns = ["arm", _TASK_METRICS[metric], *self._difference_columns()]
        return self._table(f"{task}: {_TASK_METRICS[metric]}", columns, rows, f"task_{task}_{metric}", note)

    def _seed_table(self) -> Table:
        rows: list[list[Cell]] = []
        columns = list(dict.fromkeys(f"{name} ({arm.scored_under})" for _, name, arm in self._arms))
        for setting, each in self._settings.items():
            for index, seed in enumerate(self._results.seeds):
                cells = {f"{name} ({arm.scored_under})": arm.perplexity[index] for name, arm in each.arms.items()}
                outliers = ", ".join(name for name, arm in each.arms.items() if seed in arm.outlying_seeds)
                rows.append([setting, Number(seed, "d"), *(Number(cells.get(key), ".2f") for key in columns), outliers])
        title = "Validation perplexity of each run"
        return self._table(title, ["seed", *columns, "outliers"], rows, "seeds", "In brackets: how it is scored.")

    def _pilot_table(self) -> Table:
        rows: list[list[Cell]] = []
        for setting, name, arm in self._others:
            if arm.pilot:
                *effects, seeds = vars(arm.pilot).values()
                rows.append([setting, name, *map(Number, effects), Number(seeds, "d")])
        columns = [
            "arm",
            "standard deviation of the difference",
            f"smallest effect, {len(self._results.seeds)} seeds",
            "smallest effect, any number",
            f"seeds needed for {self._results.effect:g}",
        ]
        note = f"An effect of that size gets a verdict {POWER:.0%} of the time. From few seeds these are rough."
        return self._table("Power analysis", columns, rows, "pilot", note)

    def _details(self) -> dict[str, pd.DataFrame]:
        """A row for each document, and for each item of a task, in each run."""
        frames: dict[str, list[pd.DataFrame]] = {"documents": [], "items": []}
        for name, setting in self._results.settings.items():
            for arm, run in ((arm, run) for arm, result in setting.arms.items() for run in result.runs):
                labels = ({"setting": name} if self._has_settings else {}) | {"arm": arm, "seed": run.seed}
                for (split, condition), scores in run.scores.items():
                    scored = setting.splits[split]
                    sums = {"nll": scores.losses.sum(axis=1), "tokens": scores.tokens.sum(axis=1)}
                    frame = scored.documents.assign(split=split, **labels, scored_under=condition, **sums)
                    frames["documents"].append(frame.assign(bytes=scores.text_bytes if scored.has_bytes else None))
                for task, answers in run.answers.items():
                    columns = {"task": task, "id": answers.ids, "group": answers.groups, **labels}
                    columns |= {"correct": answers.correct, "correct_norm": answers.correct_norm}
                    frames["items"].append(pd.DataFrame(columns | {"nll": answers.nats, "bytes": answers.bytes}))
        return {name: joined_by_id(parts) for name, parts in frames.items() if parts}

    # Figures

    def _figures(self) -> list[Plot]:
        label = f"{self._measure.removeprefix('the ')} minus that of {self._baseline}"
        caption = f"Each arm's difference in {self._unit}, with its interval. A tick is one seed."
        plots = [
            self._differences("differences", caption, f"{label} ({self._unit})", self._arms),
            self._lines("curves", _CURVES_CAPTION, self._curve_points(), "text tokens trained on"),
            self._across_plot(label),
            self._lines("budgets", _BUDGETS_CAPTION, self._budget_points(), "tokens trained on, with metadata"),
            self._tuning_plot(),
        ]
        for split in self._split_names:
            plots += [plot for field in self._group_fields(split) for plot in self._group_plots(split, field)]
        for metric, words in _TASK_METRICS.items():
            effects = [
                (_in(task, setting), name, arm)
                for task in self._tasks
                for setting, name, arm in self._task_effects(task, metric)
            ]
            label = f"{words} minus that of {self._baseline}"
            plots.append(self._differences(f"tasks_{metric}", f"Each task's difference in {words}.", label, effects))
        return [plot for plot in plots if plot]

    def _differences(
        self, name: str, caption: str, label: str, effects: Sequence[tuple[str, str, Effect]]
    ) -> Plot | None:
        """`effects` are by panel and arm."""
        baselines = {panel: effect.values for panel, arm, effect in effects if arm == self._baseline}
        points = []
        for panel, arm, effect in effects:
            if arm != self._baseline and not math.isnan(effect.difference.mean):
                points.append(Point(label, panel, "", self._named(arm), effect.difference_overall))
                for seed, value in zip(self._results.seeds, effect.values - baselines[panel], strict=True):
                    points.append(Point(label, panel, f"seed {seed}", self._named(arm), Interval(value)))
        return intervals(name, caption, points) if points else None

    def _lines(self, name: str, caption: str, points: Iterable[Point], x_label: str) -> Plot | None:
        """An arm has the same style in every figure."""
        known = [point for point in points if not math.isnan(point.estimate.mean)]
        order = [self._named(arm) for arm in (self._baseline, *(arm for _, arm, _ in self._others))]
        return lines(name, caption, known, x_label, order) if known else None

    def _curve_points(self) -> Iterator[Point]:
        for setting, name, arm in self._arms:
            for tokens, loss in mean_curve(arm.curves):
                yield Point(f"loss ({self._loss_unit})", setting, self._named(name), tokens, Interval(loss.mean))
        for setting, name, arm in self._others:
            baseline = self._settings[setting].arms[self._baseline]
            for tokens, difference in mean_curve(list(map(relative_to, arm.curves, baseline.curves))):
                yield Point(f"loss minus that of {self._baseline}", setting, self._named(name), tokens, difference)

    def _across_plot(self, label: str) -> Plot | None:
        places = {}
        for setting, each in self._settings.items():
            baseline = each.arms[self._baseline]
            size = f"\n{baseline.weights:,.0f} weights\n{baseline.flops:.1e} FLOPs"
            places[setting] = setting + ("" if math.isnan(baseline.flops) else size)
        points = [
            Point(label, "", self._named(name), places[setting], arm.difference_overall)
            for setting, name, arm in self._others
        ]
        caption = "The effect against the setting, with the baseline's non-embedding weights and FLOPs."
        return self._lines("across", caption, points if self._trends else [], "setting")

    def _budget_points(self) -> Iterator[Point]:
        for setting, name, arm in self._arms:
            budgets = self._settings[setting].budgets
            runs: Sequence[Budget | ArmEffect] = budgets if name == self._baseline else [arm] * bool(budgets)
            for run in runs:
                if not math.isnan(run.trained_tokens):
                    yield Point(self._unit, setting, self._named(name), run.trained_tokens, Interval(run.values.mean()))

    def _tuning_plot(self) -> Plot | None:
        """The grid's first key is on the axis, and there is a line for each choice of the others."""
        trials = [(name, each, trial) for name, each in self._results.settings.items() for trial in each.trials]
        if not trials:
            return None
        key = next(iter(trials[0][2].values))
        is_log = all(_is_number(trial.values[key]) and trial.values[key] > 0 for *_, trial in trials)
        points = []
        for name, setting, trial in trials:
            others = _assignments({each: value for each, value in trial.values.items() if each != key})
            at = trial.values[key] if is_log else str(trial.values[key])
            loss = Interval(math.nan if trial.loss is None else trial.loss)
            for series in [others or self._baseline, *["chosen"] * (trial.values == setting.tuned)]:
                points.append(Point(f"loss ({self._loss_unit})", name, series, at, loss))
        panels = list(self._settings)
        points.sort(key=lambda point: (panels.index(point.panel), point.series == "chosen", is_log and point.at))
        return lines("tuning", "The baseline's validation loss at each point of the grid.", points, key, log=is_log)

    def _group_plots(self, split: str, field: str | None) -> Iterator[Plot | None]:
        label = f"loss minus that of {self._baseline}"
        cells = [
            (setting, value, self._named(name), arm.difference_overall)
            for setting, value, group in self._groups(split, field)
            for name, arm in group.arms.items()
            if name != self._baseline
        ]
        if field is None:
            points = [Point(label, setting, arm, band, difference) for setting, band, arm, difference in cells]
            caption = f"Each arm's difference in {split} loss, by position."
            yield self._lines(f"{split}_by_position", caption, points, "position in the chunk's text")
            return
        for setting in dict.fromkeys(setting for setting, *_ in cells):
            points = [Point(label, arm, "", value, difference) for at, value, arm, difference in cells if at == setting]
            caption = _in(f"Each arm's difference in {split} loss by {field}", setting)
            yield intervals(f"{split}_by_{field}_{setting}", f"{caption}.", points)

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        for setting, name, arm in self._arms:
            run = f"{setting}/{name}".removeprefix("/")
            yield f"experiment/difference/{run}", arm.difference.mean, 0
            for seed, curve in zip(self._results.seeds, arm.curves, strict=False):
                yield from ((f"loss_by_text_tokens/{run}/seed-{seed}", loss, int(tokens)) for tokens, loss in curve)
            for task, effects in self._settings[setting].tasks.items():
                yield from (
                    (f"{task}/{metric}/{run}", each.values.mean(), 0) for metric, each in effects.arms[name].items()
                )


def _setting_data(setting: SettingResult, effects: SettingEffects) -> dict[str, Any]:
    arms = {name: {"settings": arm.settings, "history": arm.history} for name, arm in setting.arms.items()}
    return {
        "tokens": effects.splits["validation"].tokens,
        "setup": {**setting.setup, "overrides": setting.overrides, "arms": arms},
        "tuning": {"trials": setting.trials, "chosen": setting.tuned, "at_edge": _at_edge(setting)},
        **vars(effects),
    }


def _setting_warnings(name: str, setting: SettingResult, effects: SettingEffects) -> Iterator[str]:
    for key in _at_edge(setting):
        yield f"The best {_in(key, name)}, {setting.tuned[key]}, is at the edge of the grid. Extend the grid in tune."
    for multiple, runs in setting.budgets.items():
        if any(run.diverged for run in runs):
            yield f"The budget {_in(f'{multiple:g}', name)} diverged, and is left out of the multipliers."
    uncounted = (math.isnan(arm.trained_tokens) and not arm.diverged_seeds for arm in effects.arms.values())
    if setting.budgets and any(uncounted):
        yield "Runs from an earlier metalm did not count their metadata tokens, so they give no multiplier."
    for task, task_effects in effects.tasks.items():
        if task_effects.cut:
            yield f"{task_effects.cut:,} items of {_in(task, name)} lost their start to fit data.seq_len."


def _at_edge(setting: SettingResult) -> list[str]:
    """The tuned keys whose best value is the grid's least or greatest, so that a better one may lie beyond it."""
    grids = {key: [trial.values[key] for trial in setting.trials] for key in setting.tuned}
    ordered = {key: sorted(set(grid)) for key, grid in grids.items() if all(map(_is_number, grid))}
    return [key for key, grid in ordered.items() if len(grid) > 1 and setting.tuned[key] in (grid[0], grid[-1])]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def relative_to(curve: Curve, baseline: Curve) -> Curve:
    """A curve minus the baseline's at the same token counts, over the range that both cover."""
    if not curve or not baseline:
        return []
    tokens, losses = np.array(curve).T
    known_tokens, known_losses = np.array(baseline).T
    differences = losses - np.interp(tokens, known_tokens, known_losses, left=np.nan, right=np.nan)
    return np.stack([tokens, differences], axis=1)[~np.isnan(differences)].tolist()


def mean_curve(curves: Sequence[Curve]) -> list[tuple[float, Interval]]:
    """For each point that all seeds have: the mean of their token counts, which differ a little, and their loss."""
    # Counted from the end, since a branched run of format 1 or 2 may lack the first points.
    points = [np.array([curve[index] for curve in curves]).T for index in range(-min(map(len, curves), default=0), 0)]
    return [(float(tokens.mean()), over_seeds(losses)) for tokens, losses in points]


def _loss_cells(arm: LossEffect) -> list[Cell]:
    return [arm.scored_under, Number(arm.loss.mean()), Number(arm.bits_per_byte.mean()), *_difference_cells(arm)]


def _difference_cells(arm: Effect) -> list[Cell]:
    if arm.verdict == "baseline":
        return [Number(None), Number(None), arm.verdict]
    return [arm.difference, arm.difference_overall, arm.verdict]


def _needs(arms: Sequence[ArmEffect]) -> str:
    """What inconclusive arms need for a verdict, as the end of a clause."""
    needed = [arm.pilot.seeds_needed or math.inf for arm in arms if arm.verdict == "inconclusive" and arm.pilot]
    if not needed:
        return ""
    return " (more seeds alone would not do)" if max(needed) == math.inf else f" (about {max(needed)} seeds are needed)"


def _scoring(condition: str) -> str:
    return {"absent": "without metadata", "real": "with its metadata"}.get(condition, f"under {condition}")


def _worth(arm: ArmEffect) -> str:
    estimate, _, interval = f"{arm.multiplier:.2f}".partition(" ")
    return f", and is worth {estimate} times the tokens {interval}".rstrip() if estimate else ""


def _in(text: str, setting: str) -> str:
    return f"{text} in {setting}" if setting else text


def _assignments(values: Mapping[str, object]) -> str:
    return "; ".join(f"{key} = {value}" for key, value in values.items())


def _listed(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
