"""The tables of an experiment's report."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from metalm.evaluation.breakdowns import why_some_have_no_interval
from metalm.experiments.analysis import Effect, LossEffect
from metalm.experiments.wording import TASK_METRICS, Study, how_scored, listed, shown_multiplier
from metalm.reports.exhibits import Cell, Number, Table, joined_by_id
from metalm.reports.statistics import POWER, Interval

Rows = Sequence[Sequence[Cell]]
_VIEWS = ("with_metadata", "without_metadata")
_OVERALL = ["overall [interval]", "verdict"]
_SUMMARY_COLUMNS = (
    *("setting", "arm", "difference", "low", "high", "verdict"),
    *("multiplier", "multiplier_low", "multiplier_high"),
)
_SUMMARY_NAMES = (*_SUMMARY_COLUMNS, "loss", "mean", "seeds needed")


def tables_of(study: Study) -> list[Table]:
    tables = [_summary(study), *_across_tables(study), _budget_table(study), _tuning_table(study)]
    for split in study.split_names:
        tables += [_loss_table(study, split, view) for view in _VIEWS]
        tables += [_grid(study, split, field) for field in study.group_fields(split)]
    tables += _task_tables(study)
    return [table for table in (*tables, _seed_table(study), _pilot_table(study)) if table.rows]


def _table(study: Study, title: str, columns: list[str], rows: Rows, name: str, note: str = "", **rest: Any) -> Table:
    """Each row starts with its setting, which is left out if there is no `across`."""
    skipped = 0 if study.has_settings else 1
    options: dict[str, Any] = {"labels": 2 - skipped, "in_terminal": False} | rest
    return Table(title, ["setting", *columns][skipped:], [row[skipped:] for row in rows], name, note, **options)


def _summary(study: Study) -> Table:
    """The table for a paper. Its DataFrame has fixed columns, whatever the study."""
    rows: list[dict[str, Cell]] = []
    records = []
    for setting, name, arm in study.arms:
        each = study.settings[setting]
        tasks = {task: effects.arms[name]["bits_per_byte"].values.mean() for task, effects in each.tasks.items()}
        tasks = {f"task_{task}" if task in _SUMMARY_NAMES else task: score for task, score in tasks.items()}
        row: dict[str, Cell] = {"setting": setting, "arm": _marked(study, name), "loss": Number(arm.loss.mean())}
        row["difference"] = Number(None) if arm.verdict == "baseline" else arm.difference_overall
        row["verdict"] = arm.verdict
        row["seeds needed"] = Number(None)
        if arm.verdict == "inconclusive" and arm.pilot:
            row["seeds needed"] = Number(arm.pilot.seeds_needed, "d") if arm.pilot.seeds_needed else "too many"
        row |= {task: Number(score, ".3f") for task, score in tasks.items()}
        row["mean"] = Number(each.task_mean[name].values.mean() if len(tasks) > 1 else None, ".3f")
        row["multiplier"] = shown_multiplier(arm)
        rows.append(row)
        numbers = np.array([*arm.difference_overall, *arm.multiplier], float)
        record = [setting, name, *numbers[:3], arm.verdict, *numbers[3:]]
        records.append(dict(zip(_SUMMARY_COLUMNS, record, strict=True)) | tasks)
    columns = [key for key in max(rows, key=len) if key == "setting" or any(str(row.get(key, "")) for row in rows)]
    cells = [[row.get(key, Number(None)) for key in columns] for row in rows]
    seeds = len(study.results.seeds)
    title = f"Each arm against {study.baseline}, over {seeds} {'seed' if seeds == 1 else 'seeds'}"
    options = {"in_terminal": True, "records": pd.DataFrame(records)}
    return _table(study, title, columns[1:], cells, "summary", _summary_note(study), **options)


def _summary_note(study: Study) -> str:
    levels = sorted({arm.level for *_, arm in study.others if arm.bound is not None})
    note = f"Differences are in {study.measure}, in {study.unit}"
    note += f", with {listed([f'{100 * level:.4g}%' for level in levels])} intervals." if levels else "."
    if levels and len(study.looks) > 1:
        note += " Levels rise each time the study is extended."
    if study.tasks:
        note += " Tasks are in bits per byte."
    if any(each.budgets for each in study.settings.values()):
        note += f" The multiplier is an arm's worth in the tokens of {study.baseline}, if the budgets reach it."
    if any(arm.verdict == "inconclusive" and arm.pilot for *_, arm in study.others):
        note += f" The seeds needed are for an effect of {study.results.effect:g}."
    return note + _footnote(study)


def _marked(study: Study, name: str) -> str:
    return name + "†" * study.is_cooled(name)


def _footnote(study: Study) -> str:
    """How the arms are scored, unless each is scored as it was trained."""
    condition, *others = {arm.scored_under for *_, arm in study.arms}
    if not others:
        return f" Every arm is scored {how_scored(condition)}."
    return " † Scored without metadata." if any(study.is_cooled(name) for _, name, _ in study.arms) else ""


def _across_tables(study: Study) -> list[Table]:
    if not study.trends:
        return []
    rows: list[list[Cell]] = []
    for setting, name, arm in study.arms:
        sizes = [Number(arm.weights, ",.0f"), Number(arm.trained_tokens, ",.0f"), Number(arm.flops, ".2e")]
        rows.append([setting, name, *sizes, *_difference_cells(arm)[1:]])
    columns = ["arm", "non-embedding weights", "tokens", "FLOPs", *_OVERALL]
    across = _table(study, "The effect against the setting", columns, rows, "across")
    holds = {True: "yes", False: "no", None: "no effect shown"}
    rows = [[name, trend.change, holds[trend.sign_holds]] for name, trend in study.trends.items()]
    first, *_, last = study.settings
    title = f"How each difference changes from {first} to {last}"
    return [across, Table(title, ["arm", "change [interval]", "sign holds"], rows, "trends", in_terminal=False)]


def _budget_table(study: Study) -> Table:
    rows: list[list[Cell]] = [
        [setting, Number(budget.multiple, "g"), Number(budget.trained_tokens, ",.0f"), Number(budget.values.mean())]
        for setting, each in study.settings.items()
        for budget in each.budgets
    ]
    return _table(study, "The baseline at each budget", ["budget", "tokens", study.unit], rows, "budgets")


def _tuning_table(study: Study) -> Table:
    settings = study.results.settings
    keys = list(dict.fromkeys(key for each in settings.values() for trial in each.trials for key in trial.values))
    rows: list[list[Cell]] = []
    for name, setting in settings.items():
        for trial in setting.trials:
            outcome = "diverged" if trial.loss is None else "chosen" * (trial.values == setting.tuned)
            rows.append([name, *(str(trial.values.get(key, "")) for key in keys), Number(trial.loss), outcome])
    return _table(study, "Tuning the baseline", [*keys, "loss", "outcome"], rows, "tuning")


def _loss_table(study: Study, split: str, view: str) -> Table:
    rows = [
        [setting, name, *_loss_cells(arm)]
        for setting, effects in study.splits(split)
        for name, arm in effects.views.get(view, {}).items()
    ]
    columns = ["arm", "scored under", "loss", "bits per byte", *_difference_columns(study)]
    return _table(study, f"{split.capitalize()} loss, {view.replace('_', ' ')}", columns, rows, f"{split}_{view}")


def _difference_columns(study: Study) -> list[str]:
    return [f"minus {study.baseline} [95%, seeds]", *_OVERALL]


def _grid(study: Study, split: str, field: str | None) -> Table:
    """A row for each group and a column for each arm. Programs get a row for each of the grid's cells."""
    label = field or "position"
    others = list(dict.fromkeys(name for _, name, _ in study.others))
    rows, cells, reasons = [], [], {}
    for setting, value, group in study.groups(split, field):
        start: list[Cell] = [setting, value, Number(group.documents, ",")]
        overall = [group.arms[name].difference_overall if name in group.arms else Interval(math.nan) for name in others]
        differences = [Number(each.mean, "+.4f", "*" if each.sign else " ") for each in overall]
        rows.append([*start, Number(group.arms[study.baseline].loss.mean()), *differences])
        cells += [[*start, name, *_loss_cells(arm)] for name, arm in group.arms.items()]
        reasons[value] = group.no_interval
    columns = [label, "documents", "arm", "scored under", "loss", "bits per byte", *_difference_columns(study)]
    records = _table(study, "", columns, cells, "").frame()
    note = f"The loss of {study.baseline}, and each arm's difference. * The interval excludes zero; it is not widened"
    note += f" for the number of groups.{_footnote(study)} {why_some_have_no_interval(reasons)}".rstrip()
    columns = [label, "documents", study.baseline, *(_marked(study, name) for name in others)]
    title = f"{split.capitalize()} loss by {label}"
    is_asked_for = field in study.results.by
    return _table(study, title, columns, rows, f"{split}_by_{label}", note, in_terminal=is_asked_for, records=records)


def _task_tables(study: Study) -> Iterator[Table]:
    def table(title: str, name: str, label: str, effects: Iterable[tuple[str, str, Effect]], note: str = "") -> Table:
        rows = [[setting, arm, Number(each.values.mean()), *_difference_cells(each)] for setting, arm, each in effects]
        return _table(study, title, ["arm", label, *_difference_columns(study)], rows, name, note)

    for task in study.tasks:
        chance = next(each.tasks[task].chance for each in study.settings.values() if task in each.tasks)
        for metric, label in TASK_METRICS.items():
            note = f"Chance is {chance:.2f}." if metric == "accuracy" else "The bits are those of the right answer."
            yield table(f"{task}: {label}", f"task_{task}_{metric}", label, study.task_effects(task, metric), note)
    means = [(setting, *arm) for setting, each in study.settings.items() for arm in each.task_mean.items()]
    yield table("Mean over tasks", "task_mean", "bits per byte", means)


def _seed_table(study: Study) -> Table:
    rows: list[list[Cell]] = []
    columns = list(dict.fromkeys(f"{name} ({arm.scored_under})" for _, name, arm in study.arms))
    for setting, each in study.settings.items():
        for index, seed in enumerate(study.results.seeds):
            cells = {f"{name} ({arm.scored_under})": arm.perplexity[index] for name, arm in each.arms.items()}
            outliers = ", ".join(name for name, arm in each.arms.items() if seed in arm.outlying_seeds)
            rows.append([setting, Number(seed, "d"), *(Number(cells.get(key), ".2f") for key in columns), outliers])
    title = "Validation perplexity of each run"
    return _table(study, title, ["seed", *columns, "outliers"], rows, "seeds", "In brackets: how it is scored.")


def _pilot_table(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for setting, name, arm in study.others:
        if arm.pilot:
            *effects, seeds = vars(arm.pilot).values()
            rows.append([setting, name, *map(Number, effects), Number(seeds, "d")])
    columns = [
        "arm",
        "standard deviation of the difference",
        f"smallest effect, {len(study.results.seeds)} seeds",
        "smallest effect, any number",
        f"seeds needed for {study.results.effect:g}",
    ]
    note = f"An effect of that size gets a verdict {POWER:.0%} of the time. From few seeds these are rough."
    return _table(study, "Power analysis", columns, rows, "pilot", note)


def details_of(study: Study) -> dict[str, pd.DataFrame]:
    """A row for each document, and for each item of a task, in each run."""
    frames: dict[str, list[pd.DataFrame]] = {"documents": [], "items": []}
    for name, setting in study.results.settings.items():
        for arm, run in ((arm, run) for arm, result in setting.arms.items() for run in result.runs):
            labels = ({"setting": name} if study.has_settings else {}) | {"arm": arm, "seed": run.seed}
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


def _loss_cells(arm: LossEffect) -> list[Cell]:
    return [arm.scored_under, Number(arm.loss.mean()), Number(arm.bits_per_byte.mean()), *_difference_cells(arm)]


def _difference_cells(arm: Effect) -> list[Cell]:
    if arm.verdict == "baseline":
        return [Number(None), Number(None), arm.verdict]
    return [arm.difference, arm.difference_overall, arm.verdict]
