"""From an experiment's results to each arm's effect: differences, intervals, verdicts, multipliers and power.

The records' fields are the keys of report.json. A run that diverged counts as NaN, and so does all that rests on it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator

from datamodules.errors import MetalmError
from metalm.evaluation.breakdowns import SET, bands_of, groups_of, summed_by_document
from metalm.evaluation.losses import POSITION_BANDS
from metalm.experiments.results import Curve, Results, RunResult, SettingResult
from metalm.reports.statistics import (
    MOST_SEEDS,
    Interval,
    Noise,
    allowing_for_rare_items,
    level_for,
    outlying_runs,
    over_both,
    over_documents,
    over_seeds,
    why_no_interval,
)

Verdict = Literal["baseline", "better", "worse", "equivalent", "inconclusive", "diverged"]
_NATS_PER_BIT = math.log(2)
_TINY = 1e-7
_TASK_COLUMNS = {"accuracy": "correct", "accuracy_norm": "correct_norm", "bits_per_byte": "nats"}


class Sums(NamedTuple):
    """A seed's score is the sum of its `values` over that of the `weights`, such as nats over tokens."""

    values: np.ndarray  # [seeds, documents]
    weights: np.ndarray  # [documents]

    @property
    def scores(self) -> np.ndarray:
        return self.values.sum(axis=1) / self.weights.sum()


@dataclass(frozen=True)
class Look:
    """A report with comparisons that no earlier one had: of other seeds, arms, tuned values, text or measure."""

    seeds: list[int]
    arms: dict[str, list[str]]  # By setting.
    comparisons: int = 0  # How many were new.
    # Each arm's mean on the measure, by setting, which changes with whatever it rests on. Old reports did not keep it.
    values: dict[str, dict[str, float | None]] = field(default_factory=dict)

    def has_seen(self, setting: str, arm: str, now: "Look") -> bool:
        if self.seeds != now.seeds or arm not in self.arms.get(setting, ()):
            return False
        value = now.values[setting][arm]
        # The margin is for rounding, if a run is scored again on another device.
        return math.isclose(self.values.get(setting, {}).get(arm, value) or 0, value or 0, rel_tol=1e-6)


@dataclass(frozen=True)
class Effect:
    """An arm's score for each seed, and its difference from the baseline."""

    values: np.ndarray
    difference: Interval  # 95%, over seeds.
    difference_over_documents: Interval  # 95%.
    difference_overall: Interval  # Over both, at `level`.
    level: float
    verdict: Verdict
    bound: float | None


@dataclass(frozen=True)
class TaskEffect(Effect):
    difference_over_items: Interval


@dataclass(frozen=True)
class LossEffect(Effect):
    scored_under: str
    loss: np.ndarray
    perplexity: np.ndarray
    bits_per_byte: np.ndarray


@dataclass(frozen=True)
class Pilot:
    seed_deviation: float
    smallest_effect: float
    smallest_effect_with_any_seeds: float
    seeds_needed: int | None


@dataclass(frozen=True)
class ArmEffect(LossEffect):
    """Its `values`, differences and verdict are on the experiment's `measure`, which need not be the loss."""

    multiplier: Interval
    pilot: Pilot | None
    outlying_seeds: list[int]
    diverged_seeds: list[int]
    trained_tokens: float
    weights: float
    flops: float
    curves: list[Curve]
    tokens_to_baseline: list[float | None]


@dataclass(frozen=True)
class Group:
    """Some of a split's text."""

    documents: int
    tokens: int
    no_interval: str | None
    arms: dict[str, LossEffect]


@dataclass(frozen=True)
class SplitEffects(Group):
    is_training_text: bool
    views: dict[str, dict[str, LossEffect]]
    by_position: dict[str, Group]
    by_field: dict[str, dict[str, Group]]


@dataclass(frozen=True)
class TaskEffects:
    items: int
    chance: float
    cut: int
    no_interval: str | None
    arms: dict[str, dict[str, TaskEffect]]  # By arm and metric.


@dataclass(frozen=True)
class Budget:
    """The baseline's runs at one multiple of its length."""

    multiple: float
    trained_tokens: float
    values: np.ndarray


@dataclass(frozen=True)
class SettingEffects:
    arms: dict[str, ArmEffect]
    no_interval: str | None  # For the measure.
    splits: dict[str, SplitEffects]
    tasks: dict[str, TaskEffects]
    task_mean: dict[str, Effect]
    budgets: list[Budget]


@dataclass(frozen=True)
class Trend:
    change: Interval  # The arm's difference in the last setting, minus that in the first.
    sign_holds: bool | None  # None if no setting shows an effect.


@dataclass(frozen=True)
class Analysis:
    settings: dict[str, SettingEffects]
    trends: dict[str, Trend]  # By arm.
    looks: list[Look]


def analyse(results: Results, earlier_looks: Sequence[Look] = ()) -> Analysis:
    looks, levels = look_again(earlier_looks, results)
    settings = {name: _Setting(results, name, levels[name], len(looks) + 1) for name in results.settings}
    effects = {name: setting.effects() for name, setting in settings.items()}
    first, *later = settings.values()
    arms = [arm for arm in first.levels if later and arm in later[-1].levels and arm != results.baseline]
    trends = {arm: Trend(_change(arm, first, later[-1]), _sign_holds(arm, effects)) for arm in arms}
    return Analysis(effects, trends, looks)


def look_again(earlier: Sequence[Look], results: Results) -> tuple[list[Look], dict[str, dict[str, float]]]:
    """All looks, this one included, and each arm's level by setting.

    G13: a comparison that was made before keeps the level of its look, and the new ones share the next look's.
    """
    values = {name: _Setting(results, name, {}, 0).mean_scores() for name in results.settings}
    now = Look(sorted(results.seeds), {name: list(arms) for name, arms in values.items()}, values=values)
    levels = {setting: dict.fromkeys(arms, 0.95) for setting, arms in values.items()}
    new = [(setting, arm) for setting in values for arm in values[setting] if arm != results.baseline]
    if len(results.seeds) < 2:  # One seed gives no verdict, so it cannot give a false one.
        return list(earlier), levels
    for number, look in enumerate(earlier, 1):
        for setting, arm in list(new):
            if look.has_seen(setting, arm, now) and look.has_seen(setting, results.baseline, now):
                levels[setting][arm] = level_for(look.comparisons, number)
                new.remove((setting, arm))
    for setting, arm in new:
        levels[setting][arm] = level_for(len(new), len(earlier) + 1)
    for arms in levels.values():
        arms[results.baseline] = min(level for arm, level in arms.items() if arm != results.baseline)
    return [*earlier, *[replace(now, comparisons=len(new))] * bool(new)], levels


def paired(arm: Sums, baseline: Sums, level: float, effect: float, is_accuracy: bool = False) -> Effect:
    """`effect` is the smallest difference that matters."""
    differences = arm.values - baseline.values
    verdict: Verdict = "inconclusive"
    if not np.isfinite(differences).all():
        unknown = Interval(math.nan)
        verdict = verdict if np.isfinite(arm.values).all() else "diverged"
        return Effect(arm.scores, unknown, unknown, unknown, level, verdict, None)
    overall = over_both(differences, arm.weights, level)
    documents = over_documents(differences.mean(axis=0), arm.weights)
    if is_accuracy and arm is not baseline:
        overall = allowing_for_rare_items(overall, len(arm.weights), level)
        documents = allowing_for_rare_items(documents, len(arm.weights))
    if arm is baseline:
        verdict = "baseline"
    elif overall.sign:
        verdict = "better" if (overall.sign > 0) == is_accuracy else "worse"
    elif overall.bound is not None and overall.bound <= effect:
        verdict = "equivalent"
    seeds = over_seeds(arm.scores - baseline.scores)
    return Effect(arm.scores, seeds, documents, overall, level, verdict, overall.bound)


def multiplier(arm: Sums, tokens: float, budgets: Sequence[tuple[float, Sums]], level: float) -> Interval:
    """The tokens that the baseline needs to score as well as the arm, over the arm's `tokens`.

    `budgets` are the baseline's finished runs, each with its tokens. Nothing is extrapolated: outside their scores the
    estimate is NaN, and an end of the interval is None.
    """
    improving: list[tuple[float, Sums]] = []
    for count, sums in sorted(budgets, key=lambda budget: budget[0]):
        # A run that is no better than a shorter one says nothing of the tokens that a score needs.
        if not improving or (count > improving[-1][0] and sums.scores.mean() < improving[-1][1].scores.mean()):
            improving.append((count, sums))
    log_tokens = np.log([count for count, _ in improving])
    scores = np.array([sums.scores.mean() for _, sums in improving])
    score = arm.scores.mean()
    if len(scores) < 2 or not scores[-1] - _TINY <= score <= scores[0] + _TINY:  # The margin is for rounding.
        return Interval(math.nan)
    # A monotone cubic follows the bend of a scaling law, where straight lines would overstate the tokens.
    curve = PchipInterpolator(log_tokens, scores)
    grid = np.linspace(log_tokens[-1], log_tokens[0], 2001)
    needed = np.interp(score, curve(grid), grid)
    # The curve there is a mix of the budgets, each by how far it moves the curve. The arm is paired with that mix.
    moved = PchipInterpolator(log_tokens, scores[:, None] + _TINY * np.eye(len(scores)))
    shares = (moved(needed) - curve(needed)) / _TINY
    mix = np.tensordot(shares / shares.sum(), [sums.values for _, sums in improving], axes=1)
    difference = over_both(arm.values - mix, arm.weights, level)
    end_scores = score - difference.mean + np.array([difference.high, difference.low], float)
    ends = np.exp(np.interp(end_scores, curve(grid), grid, left=math.nan, right=math.nan)) / tokens
    return Interval(math.exp(needed) / tokens, *(None if math.isnan(end) else float(end) for end in ends))


class _Setting:
    """Compares the arms of one setting."""

    def __init__(self, results: Results, name: str, levels: Mapping[str, float], next_look: int) -> None:
        self._results = results
        self._setting: SettingResult = results.settings[name]
        self._arms = self._setting.arms
        self._intended = {name: arm.intended for name, arm in self._arms.items()}
        self._finished = [run for arm in self._arms.values() for run in arm.runs if not run.diverged]
        self._next_look = next_look
        self.levels = levels
        self.measured = {name: self._measure(arm.runs, arm.intended) for name, arm in self._arms.items()}

    def mean_scores(self) -> dict[str, float | None]:
        means = {name: float(sums.scores.mean()) for name, sums in self.measured.items()}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}

    def effects(self) -> SettingEffects:
        baseline = self._results.baseline
        splits = {split: self._split(split) for split in self._setting.splits}
        lengths = {1.0: self._arms[baseline].runs, **self._setting.budgets} if self._setting.budgets else {}
        measured = {multiple: self._measure(runs, self._intended[baseline]) for multiple, runs in lengths.items()}
        budgets = [Budget(each, _mean(lengths[each], "tokens"), measured[each].scores) for each in sorted(lengths)]
        usable = [budget for budget in budgets if math.isfinite(budget.trained_tokens + budget.values.sum())]
        frontier = [(budget.trained_tokens, measured[budget.multiple]) for budget in usable]
        outliers = outlying_runs(
            np.array([sums.scores for sums in self.measured.values()]), [*self._arms].index(baseline)
        )
        arms = {}
        for (name, effect), flags in zip(self._compare(self.measured).items(), outliers, strict=True):
            runs = self._arms[name].runs
            tokens = _mean(runs, "tokens")
            worth = multiplier(self.measured[name], tokens, frontier, effect.level)
            arms[name] = ArmEffect(
                **vars(splits["validation"].arms[name]) | vars(effect),
                multiplier=Interval(1.0) if effect.verdict == "baseline" and len(frontier) > 1 else worth,
                pilot=self._pilot(name, effect),
                outlying_seeds=[run.seed for run, flag in zip(runs, flags, strict=True) if flag],
                diverged_seeds=[run.seed for run in runs if run.diverged],
                trained_tokens=tokens,
                weights=_mean(runs, "weights"),
                flops=_mean(runs, "flops"),
                curves=[run.curve for run in runs] if any(run.curve for run in runs) else [],
                tokens_to_baseline=list(map(_tokens_to_reach, runs, self._arms[baseline].runs)),
            )
        tasks = {task: self._task(task) for task in self._tasks}
        means = {name: self._task_mean(arm.runs) for name, arm in self._arms.items()} if tasks else {}
        unit = "items" if self._results.measure in ("tasks", *tasks) else "documents"
        no_interval = why_no_interval(self.measured[baseline].weights, unit)
        return SettingEffects(arms, no_interval, splits, tasks, self._compare(means), budgets)

    @property
    def _tasks(self) -> list[str]:
        return list(self._finished[0].answers) if self._finished else []

    def _compare(self, sums: Mapping[str, Sums], is_accuracy: bool = False) -> dict[str, Effect]:
        baseline, effect = self._results.baseline, self._results.effect
        return {arm: paired(sums[arm], sums[baseline], self.levels[arm], effect, is_accuracy) for arm in sums}

    def _measure(self, runs: Sequence[RunResult], condition: str) -> Sums:
        measure = self._results.measure
        documents = self._setting.splits["validation"].documents
        if measure == "loss" or not self._finished:
            return self._nats(runs, "validation", condition)
        if measure == "tasks" and self._tasks:
            return self._task_mean(runs)
        if measure in self._tasks:
            return self._answers(runs, measure, "bits_per_byte")
        rows = np.flatnonzero(documents.get(SET) == measure)
        if not len(rows):
            raise MetalmError(f"measure is {measure}, but the runs have no scores for it. Set measure to loss.")
        return self._nats(runs, "validation", condition, rows)

    def _counts(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Each record's tokens by band, and its bytes. All runs have the same."""
        for run in self._finished:
            for (scored_split, _), scores in run.scores.items():
                if scored_split == split:
                    return scores.tokens, scores.text_bytes
        records = len(self._setting.splits[split].documents)
        # Every run diverged, so only NaN is divided by these.
        return np.ones((records, len(POSITION_BANDS))), np.ones(records)

    def _nats(
        self,
        runs: Sequence[RunResult],
        split: str,
        condition: str,
        rows: np.ndarray | slice = slice(None),
        bands: slice = slice(None),
    ) -> Sums:
        documents = self._setting.splits[split].documents.iloc[rows]
        tokens = self._counts(split)[0][rows, bands].sum(axis=1)
        nats = np.full((len(runs), len(tokens)), np.nan)
        for index, run in enumerate(runs):
            if (split, condition) in run.scores:
                nats[index] = run.scores[split, condition].losses[rows, bands].sum(axis=1)
        return Sums(summed_by_document(nats, documents), summed_by_document(tokens, documents))

    def _group(
        self,
        split: str,
        conditions: Mapping[str, str],
        rows: np.ndarray | slice = slice(None),
        bands: slice = slice(None),
    ) -> Group:
        sums = {arm: self._nats(self._arms[arm].runs, split, each, rows, bands) for arm, each in conditions.items()}
        tokens = sums[self._results.baseline].weights
        has_bytes = self._setting.splits[split].has_bytes and bands == slice(None)
        text_bytes = self._counts(split)[1][rows].sum() if has_bytes else math.nan
        arms = {}
        for arm, effect in self._compare(sums).items():
            with np.errstate(over="ignore"):
                perplexity = np.exp(effect.values)
            bits = effect.values * tokens.sum() / text_bytes / _NATS_PER_BIT
            arms[arm] = LossEffect(
                **vars(effect),
                scored_under=conditions[arm],
                loss=effect.values,
                perplexity=perplexity,
                bits_per_byte=bits,
            )
        return Group(int(np.count_nonzero(tokens)), int(tokens.sum()), why_no_interval(tokens), arms)

    def _split(self, split: str) -> SplitEffects:
        scored = self._setting.splits[split]
        views = {}
        for view in self._arms[self._results.baseline].views:
            # An arm lacks a condition if its checkpoint was removed before that condition was asked for.
            conditions = {
                name: arm.views[view]
                for name, arm in self._arms.items()
                if all(run.diverged or (split, arm.views[view]) in run.scores for run in arm.runs)
            }
            if self._results.baseline in conditions and len(conditions) > 1:
                views[view] = self._group(split, conditions).arms
        return SplitEffects(
            **vars(self._group(split, self._intended)),
            is_training_text=scored.is_training_text,
            views=views,
            by_position={
                name: self._group(split, self._intended, bands=slice(band, band + 1))
                for name, band in bands_of(self._counts(split)[0]).items()
            },
            by_field={
                name: {value: self._group(split, self._intended, rows) for value, rows in groups.items()}
                for name, groups in groups_of(scored.documents, self._results.by).items()
            },
        )

    def _answers(self, runs: Sequence[RunResult], task: str, metric: str) -> Sums:
        sizes = self._finished[0].answers[task].bytes
        values = np.full((len(runs), len(sizes)), np.nan)
        for index, run in enumerate(runs):
            if task in run.answers:
                values[index] = getattr(run.answers[task], _TASK_COLUMNS[metric])
        return Sums(values / _NATS_PER_BIT, sizes) if metric == "bits_per_byte" else Sums(values, np.ones(len(sizes)))

    def _task_mean(self, runs: Sequence[RunResult]) -> Sums:
        """All items, scaled so that each task weighs the same."""
        tasks = [self._answers(runs, task, "bits_per_byte") for task in self._tasks]
        largest = max(task.weights.sum() for task in tasks)
        values = [task.values * largest / task.weights.sum() for task in tasks]
        weights = [task.weights * largest / task.weights.sum() for task in tasks]
        return Sums(np.hstack(values), np.hstack(weights))

    def _task(self, task: str) -> TaskEffects:
        arms: dict[str, dict[str, TaskEffect]] = {name: {} for name in self._arms}
        for metric in _TASK_COLUMNS:
            sums = {name: self._answers(arm.runs, task, metric) for name, arm in self._arms.items()}
            for name, effect in self._compare(sums, is_accuracy=metric != "bits_per_byte").items():
                arms[name][metric] = TaskEffect(**vars(effect), difference_over_items=effect.difference_over_documents)
        answers = [run.answers[task] for run in self._finished]
        items = len(answers[0].ids)
        cut = max(int(each.cut.sum()) for each in answers)
        return TaskEffects(items, answers[0].figures()["chance"], cut, why_no_interval(np.ones(items), "items"), arms)

    def _pilot(self, arm: str, effect: Effect) -> Pilot | None:
        if effect.bound is None or effect.verdict == "baseline":
            return None
        seeds = len(self._results.seeds)
        noise = Noise.measure(*self.differences(arm), effect.level)
        smallest = noise.smallest_effect(seeds)
        if effect.verdict == "inconclusive" or smallest > self._results.effect:
            # More seeds are another look at every arm, whose level is stricter.
            comparisons = sum(len(setting.arms) - 1 for setting in self._results.settings.values())
            noise = noise._replace(level=level_for(comparisons, self._next_look))
            needed = noise.seeds_needed(self._results.effect, least=seeds + 1)
        else:
            needed = noise.seeds_needed(self._results.effect)
        return Pilot(noise.seed_deviation, smallest, noise.smallest_effect(MOST_SEEDS), needed)

    def differences(self, arm: str) -> Sums:
        sums = self.measured[arm]
        return Sums(sums.values - self.measured[self._results.baseline].values, sums.weights)


def _mean(runs: Sequence[RunResult], count: str) -> float:
    """NaN if a run lacks the count."""
    return float(np.array([getattr(run, count) for run in runs], float).mean())


def _tokens_to_reach(run: RunResult, baseline: RunResult) -> float | None:
    """Where the run's curve first gets down to the baseline's last loss, along a straight line between its points."""
    for index, (tokens, loss) in enumerate(run.curve if baseline.curve else ()):
        if loss <= baseline.curve[-1][1]:
            earlier_tokens, earlier_loss = run.curve[max(index - 1, 0)]
            return float(np.interp(baseline.curve[-1][1], [loss, earlier_loss], [tokens, earlier_tokens]))
    return None


def _change(arm: str, first: _Setting, last: _Setting) -> Interval:
    before, after = first.differences(arm), last.differences(arm)
    level = max(first.levels[arm], last.levels[arm])
    change = after.scores.mean() - before.scores.mean()
    if math.isnan(change):
        return Interval(change)
    if np.array_equal(before.weights, after.weights):
        return over_both(after.values - before.values, after.weights, level)
    # The settings score other tokens, so documents cannot be paired, and the two margins add in quadrature.
    start, end = over_both(*before, level), over_both(*after, level)
    if start.low is None or start.high is None or end.low is None or end.high is None:
        return Interval(change)
    below = math.hypot(end.mean - end.low, start.high - start.mean)
    above = math.hypot(end.high - end.mean, start.mean - start.low)
    return Interval(change, change - below, change + above)


def _sign_holds(arm: str, settings: Mapping[str, SettingEffects]) -> bool | None:
    """False if one setting shows an effect, and the estimate in another is on the other side of zero."""
    differences = [setting.arms[arm].difference_overall for setting in settings.values() if arm in setting.arms]
    signs = {difference.sign for difference in differences} - {0}
    return not any(sign * difference.mean < 0 for sign in signs for difference in differences) if signs else None
