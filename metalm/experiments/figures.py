"""The figures of an experiment's report."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from metalm.experiments.analysis import ArmEffect, Budget, Effect
from metalm.experiments.results import Curve
from metalm.experiments.wording import TASK_METRICS, Study, assignments, is_number, within
from metalm.reports.exhibits import Plot, Point, intervals, lines
from metalm.reports.statistics import Interval, over_seeds

_CURVES_CAPTION = "Validation loss during training, as the mean over seeds, and its difference with a 95% interval."
_BUDGETS_CAPTION = "Finished runs. The multiplier is how far an arm lies to the left of the baseline's line."


def figures_of(study: Study) -> list[Plot]:
    label = f"{study.measure.removeprefix('the ')} minus that of {study.baseline}"
    caption = f"Each arm's difference in {study.unit}, with its interval. A tick is one seed."
    plots = [
        _differences(study, "differences", caption, f"{label} ({study.unit})", study.arms),
        _lines(study, "curves", _CURVES_CAPTION, _curve_points(study), "text tokens trained on"),
        _across_plot(study, label),
        _lines(study, "budgets", _BUDGETS_CAPTION, _budget_points(study), "tokens trained on, with metadata"),
        _tuning_plot(study),
    ]
    for split in study.split_names:
        plots += [plot for field in study.group_fields(split) for plot in _group_plots(study, split, field)]
    for metric, words in TASK_METRICS.items():
        effects = [
            (within(task, setting), name, arm)
            for task in study.tasks
            for setting, name, arm in study.task_effects(task, metric)
        ]
        label = f"{words} minus that of {study.baseline}"
        plots.append(_differences(study, f"tasks_{metric}", f"Each task's difference in {words}.", label, effects))
    return [plot for plot in plots if plot]


def _differences(
    study: Study, name: str, caption: str, label: str, effects: Sequence[tuple[str, str, Effect]]
) -> Plot | None:
    """`effects` are by panel and arm."""
    baselines = {panel: effect.values for panel, arm, effect in effects if arm == study.baseline}
    points = []
    for panel, arm, effect in effects:
        if arm != study.baseline and not math.isnan(effect.difference.mean):
            points.append(Point(label, panel, "", study.named(arm), effect.difference_overall))
            for seed, value in zip(study.results.seeds, effect.values - baselines[panel], strict=True):
                points.append(Point(label, panel, f"seed {seed}", study.named(arm), Interval(value)))
    return intervals(name, caption, points) if points else None


def _lines(study: Study, name: str, caption: str, points: Iterable[Point], x_label: str) -> Plot | None:
    """An arm has the same style in every figure."""
    known = [point for point in points if not math.isnan(point.estimate.mean)]
    order = [study.named(arm) for arm in (study.baseline, *(arm for _, arm, _ in study.others))]
    return lines(name, caption, known, x_label, order) if known else None


def _curve_points(study: Study) -> Iterator[Point]:
    for setting, name, arm in study.arms:
        for tokens, loss in mean_curve(arm.curves):
            yield Point(f"loss ({study.loss_unit})", setting, study.named(name), tokens, Interval(loss.mean))
    for setting, name, arm in study.others:
        baseline = study.settings[setting].arms[study.baseline]
        for tokens, difference in mean_curve(list(map(relative_to, arm.curves, baseline.curves))):
            yield Point(f"loss minus that of {study.baseline}", setting, study.named(name), tokens, difference)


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


def _across_plot(study: Study, label: str) -> Plot | None:
    places = {}
    for setting, each in study.settings.items():
        baseline = each.arms[study.baseline]
        size = f"\n{baseline.weights:,.0f} weights\n{baseline.flops:.1e} FLOPs"
        places[setting] = setting + ("" if math.isnan(baseline.flops) else size)
    points = [
        Point(label, "", study.named(name), places[setting], arm.difference_overall)
        for setting, name, arm in study.others
    ]
    caption = "The effect against the setting, with the baseline's non-embedding weights and FLOPs."
    return _lines(study, "across", caption, points if study.trends else [], "setting")


def _budget_points(study: Study) -> Iterator[Point]:
    for setting, name, arm in study.arms:
        budgets = study.settings[setting].budgets
        runs: Sequence[Budget | ArmEffect] = budgets if name == study.baseline else [arm] * bool(budgets)
        for run in runs:
            if not math.isnan(run.trained_tokens):
                yield Point(study.unit, setting, study.named(name), run.trained_tokens, Interval(run.values.mean()))


def _tuning_plot(study: Study) -> Plot | None:
    """The grid's first key is on the axis, and there is a line for each choice of the others."""
    trials = [(name, each, trial) for name, each in study.results.settings.items() for trial in each.trials]
    if not trials:
        return None
    key = next(iter(trials[0][2].values))
    is_log = all(is_number(trial.values[key]) and trial.values[key] > 0 for *_, trial in trials)
    points = []
    for name, setting, trial in trials:
        others = assignments({each: value for each, value in trial.values.items() if each != key})
        at = trial.values[key] if is_log else str(trial.values[key])
        loss = Interval(math.nan if trial.loss is None else trial.loss)
        for series in [others or study.baseline, *["chosen"] * (trial.values == setting.tuned)]:
            points.append(Point(f"loss ({study.loss_unit})", name, series, at, loss))
    panels = list(study.settings)
    points.sort(key=lambda point: (panels.index(point.panel), point.series == "chosen", is_log and point.at))
    return lines("tuning", "The baseline's validation loss at each point of the grid.", points, key, log=is_log)


def _group_plots(study: Study, split: str, field: str | None) -> Iterator[Plot | None]:
    label = f"loss minus that of {study.baseline}"
    cells = [
        (setting, value, study.named(name), arm.difference_overall)
        for setting, value, group in study.groups(split, field)
        for name, arm in group.arms.items()
        if name != study.baseline
    ]
    if field is None:
        points = [Point(label, setting, arm, band, difference) for setting, band, arm, difference in cells]
        caption = f"Each arm's difference in {split} loss, by position."
        yield _lines(study, f"{split}_by_position", caption, points, "position in the chunk's text")
        return
    for setting in dict.fromkeys(setting for setting, *_ in cells):
        points = [Point(label, arm, "", value, difference) for at, value, arm, difference in cells if at == setting]
        caption = within(f"Each arm's difference in {split} loss by {field}", setting)
        yield intervals(f"{split}_by_{field}_{setting}", f"{caption}.", points)
