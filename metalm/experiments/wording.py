"""An experiment's report in words: the verdict, the warnings, and what was run."""

import math
from collections.abc import Iterator, Mapping, Sequence

from metalm.experiments.analysis import Analysis, ArmEffect, Effect, Group, SettingEffects, SplitEffects
from metalm.experiments.results import Results, SettingResult
from metalm.reports.exhibits import Number

TASK_METRICS = {"accuracy": "accuracy", "bits_per_byte": "bits per byte"}


class Study:
    """An experiment's results and their analysis, as the sentences, the tables and the figures go through them."""

    def __init__(self, results: Results, analysis: Analysis) -> None:
        self.results = results
        self.baseline = results.baseline
        self.settings = analysis.settings
        self.trends = analysis.trends
        self.looks = analysis.looks
        self.has_settings = list(results.settings) != [""]
        self.arms = [(setting, *arm) for setting, each in self.settings.items() for arm in each.arms.items()]
        self.others = [(setting, name, arm) for setting, name, arm in self.arms if name != self.baseline]
        self.tasks = list(dict.fromkeys(task for each in self.settings.values() for task in each.tasks))
        self.split_names = list(dict.fromkeys(split for each in self.settings.values() for split in each.splits))
        self.loss_unit = f"nats per {results.unit}"
        self.unit = "bits per byte" if results.measure in ("tasks", *self.tasks) else self.loss_unit
        names = {"loss": "the validation loss", "tasks": "the mean over tasks"}
        self.measure = names.get(results.measure, f"the loss on {results.measure}")
        self.notes = list(dict.fromkeys(note for setting in results.settings.values() for note in setting.notes))

    @property
    def all_without_metadata(self) -> bool:
        return all(arm.scored_under == "absent" for *_, arm in self.arms)

    def is_cooled(self, name: str) -> bool:
        """Whether the arm trained with metadata and is scored without, while others are scored with theirs."""
        arms = [setting.arms[name] for setting in self.results.settings.values() if name in setting.arms]
        differs = any(arm.views.get("with_metadata", arm.intended) != arm.intended for arm in arms)
        return differs and not self.all_without_metadata

    def named(self, name: str) -> str:
        return f"{name} (scored without metadata)" if self.is_cooled(name) else name

    def splits(self, split: str) -> Iterator[tuple[str, SplitEffects]]:
        return ((setting, each.splits[split]) for setting, each in self.settings.items() if split in each.splits)

    def group_fields(self, split: str) -> list[str | None]:
        """None stands for the position in the chunk."""
        fields = dict.fromkeys(field for _, effects in self.splits(split) for field in effects.by_field)
        return [*[None] * (self.results.unit == "token"), *fields]

    def groups(self, split: str, field: str | None) -> Iterator[tuple[str, str, Group]]:
        for setting, effects in self.splits(split):
            groups = effects.by_position if field is None else effects.by_field.get(field, {})
            yield from ((setting, value, group) for value, group in groups.items())

    def task_effects(self, task: str, metric: str) -> Iterator[tuple[str, str, Effect]]:
        for setting, each in self.settings.items():
            if task in each.tasks:
                yield from ((setting, name, metrics[metric]) for name, metrics in each.tasks[task].arms.items())


def answer(study: Study) -> str:
    """One sentence: the arm with the clearest effect in figures, and the others by their verdicts."""
    if all(each.arms[study.baseline].verdict == "diverged" for each in study.settings.values()):
        return f"There is no verdict, since the baseline, {study.baseline}, diverged."
    if len(study.results.seeds) == 1:
        return "There is no verdict, since nothing can be concluded from one seed."
    reasons = [each.no_interval for each in study.settings.values()]
    if all(reasons):
        return f"Nothing can be concluded from so little validation text: {reasons[0]}."
    shown = [(name, arm) for _, name, arm in study.others if arm.verdict in ("better", "worse")]
    shown.sort(key=lambda pair: (pair[1].verdict, -abs(pair[1].difference.mean)))
    clauses = [_leading_clause(study, name) for name, _ in shown[:1]]
    by_verdict: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for _, name, _ in study.others if not shown or name != shown[0][0]):
        verdicts = {arm.verdict for _, each, arm in study.others if each == name}
        by_verdict.setdefault(verdicts.pop() if len(verdicts) == 1 else "mixed", []).append(name)
    for verdict, names in by_verdict.items():
        be = "is" if len(names) == 1 else "are"
        predicates = {
            "equivalent": f"{be} equivalent, within {study.results.effect:g} {study.unit}",
            "inconclusive": f"{be} inconclusive{_needs([arm for _, name, arm in study.others if name in names])}",
            "diverged": "diverged",
            "mixed": f"{'has' if len(names) == 1 else 'have'} different verdicts in different settings",
        }
        clauses.append(f"{listed(list(map(study.named, names)))} {predicates.get(verdict, f'{be} {verdict}')}")
    opening = "Scored without metadata, and compared" if study.all_without_metadata else "Compared"
    is_training_text = any(each.splits["validation"].is_training_text for each in study.settings.values())
    ending = ", but on text that every arm trained on" if is_training_text else ""
    role = "the baseline, scored without metadata" if study.is_cooled(study.baseline) else "the baseline"
    return f"{opening} with {study.baseline} ({role}): {'; '.join(clauses)}{ending}."


def _leading_clause(study: Study, name: str) -> str:
    phrases: list[str] = []
    measure, unit = study.measure, f" {study.unit}"
    for setting, arm in ((setting, arm) for setting, each, arm in study.others if each == name):
        phrase = "diverged" if arm.verdict == "diverged" else f"is {arm.verdict}"
        if arm.verdict in ("better", "worse"):
            verb = "lowers" if arm.verdict == "better" else "raises"
            phrase = f"{verb} {measure} by {abs(arm.difference.mean):.4f}{unit}"
            measure, unit = "it", ""
        phrases.append(within(phrase, setting) + ("" if study.has_settings else _worth(arm)))
    return f"{study.named(name)} {listed(phrases)}"


def arm_sentences(study: Study) -> Iterator[str]:
    for setting, name, arm in study.others:
        sentence = f"{within(name, setting)}, scored {how_scored(arm.scored_under)}: {arm.verdict}{_needs([arm])}."
        if arm.verdict != "diverged" and not math.isnan(arm.difference.mean):
            sentence += f" It changes {study.measure} by {arm.difference_overall} {study.unit}{_worth(arm)}."
        yield sentence
    for setting, each in study.settings.items():
        if not study.all_without_metadata and (arms := each.splits["validation"].views.get("without_metadata")):
            yield f"{within('Scored without metadata', setting)}, {_by_verdict(study, arms)}."
        for task, effects in each.tasks.items():
            for metric, label in TASK_METRICS.items():
                verdicts = _by_verdict(study, {name: metrics[metric] for name, metrics in effects.arms.items()})
                yield f"{within(f'By {label} on {task}', setting)}, {verdicts}."


def _by_verdict(study: Study, arms: Mapping[str, Effect]) -> str:
    others = [(name, arm.verdict) for name, arm in arms.items() if name != study.baseline]
    return listed([f"{name} {'' if verdict == 'diverged' else 'is '}{verdict}" for name, verdict in others])


def warnings_of(study: Study) -> Iterator[str]:
    """What a reader of the first table must also know."""
    for name, trend in study.trends.items():
        if trend.sign_holds is False:
            arms = [(setting, arm) for setting, each, arm in study.others if each == name]
            signs = [f"{arm.difference.mean:+.4f} in {setting} ({arm.verdict})" for setting, arm in arms]
            yield f"The sign of the effect of {name} does not hold across the settings: it is {listed(signs)}."
        elif trend.change.sign:
            yield f"The effect of {name} changes by {trend.change} from the first setting to the last."
    for setting, result in study.results.settings.items():
        yield from _setting_warnings(setting, result, study.settings[setting])
    for setting, name, arm in study.arms:
        if arm.diverged_seeds:
            yield f"{within(name, setting)} diverged with seed {listed(list(map(str, arm.diverged_seeds)))}."
        for seed in arm.outlying_seeds:
            yield f"Seed {seed} of {within(name, setting)} is an outlier. It is counted like the others."


def _setting_warnings(name: str, setting: SettingResult, effects: SettingEffects) -> Iterator[str]:
    for key in keys_at_edge(setting):
        yield f"The best {within(key, name)}, {setting.tuned[key]}, is at the edge of the grid. Extend it in tune."
    for multiple, runs in setting.budgets.items():
        if any(run.diverged for run in runs):
            yield f"The budget {within(f'{multiple:g}', name)} diverged, and is left out of the multipliers."
    for task, task_effects in effects.tasks.items():
        if task_effects.cut:
            yield f"{task_effects.cut:,} items of {within(task, name)} lost their start to fit data.seq_len."


def keys_at_edge(setting: SettingResult) -> list[str]:
    """The tuned keys whose best value is the grid's least or greatest, so that a better one may lie beyond it."""
    grids = {key: [trial.values[key] for trial in setting.trials] for key in setting.tuned}
    ordered = {key: sorted(set(grid)) for key, grid in grids.items() if all(map(is_number, grid))}
    return [key for key, grid in ordered.items() if len(grid) > 1 and setting.tuned[key] in (grid[0], grid[-1])]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def setup_of(study: Study) -> list[tuple[str, str]]:
    """What all settings share is said once."""
    texts: dict[str, dict[str, str]] = {}
    for name, setting in study.results.settings.items():
        effects = study.settings[name]
        scored = [
            f"{size.tokens:,} text tokens of {size.documents:,} {split} documents"
            if study.results.unit == "token"
            else f"{size.tokens:,} {split} examples"
            for split, size in effects.splits.items()
        ]
        scored += [f"{each.items:,} items of {task}, {setting.setup['tasks']}" for task, each in effects.tasks.items()]
        entries = {label: setting.setup.get(label.lower(), "") for label in ("Model", "Data", "Training")}
        entries |= {"Setting": assignments(setting.overrides), "Tuned": assignments(setting.tuned)}
        entries |= {"Scored on": "; ".join(scored), "Seeds": ", ".join(map(str, study.results.seeds))}
        for arm, result in setting.arms.items():
            entries[f"Arm {arm}"] = "; ".join([assignments(result.settings) or "no changes", *result.history])
        for label, text in (entries | {"Versions": setting.setup.get("versions", "")}).items():
            texts.setdefault(label, {})[name] = text
    shown: dict[str, str] = {}
    for label, by_setting in texts.items():
        is_shared = len(set(by_setting.values())) == 1
        shown |= {label if is_shared else within(label, name): text for name, text in by_setting.items() if text}
    return list(shown.items())


def _needs(arms: Sequence[ArmEffect]) -> str:
    """What inconclusive arms need for a verdict, as the end of a clause."""
    needed = [arm.pilot.seeds_needed or math.inf for arm in arms if arm.verdict == "inconclusive" and arm.pilot]
    if not needed:
        return ""
    return " (more seeds alone would not do)" if max(needed) == math.inf else f" (about {max(needed)} seeds are needed)"


def how_scored(condition: str) -> str:
    return {"absent": "without metadata", "real": "with its metadata"}.get(condition, f"under {condition}")


def shown_multiplier(arm: ArmEffect) -> Number:
    """If both ends of its interval lie beyond the budgets, the estimate alone would look exact."""
    is_open = arm.verdict != "baseline" and arm.multiplier.low is None and arm.multiplier.high is None
    return Number(arm.multiplier, ".2f", " […, …]" * is_open)


def _worth(arm: ArmEffect) -> str:
    estimate, _, interval = str(shown_multiplier(arm)).partition(" ")
    return f", and is worth {estimate} times the tokens {interval}".rstrip() if estimate else ""


def within(text: str, setting: str) -> str:
    return f"{text} in {setting}" if setting else text


def assignments(values: Mapping[str, object]) -> str:
    return "; ".join(f"{key} = {value}" for key, value in values.items())


def listed(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
