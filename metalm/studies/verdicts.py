"""An experiment's results in words. Each function takes the report's data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from metalm.evaluation.breakdowns import GIVEAWAY
from metalm.reports.statistics import Interval

_MOST_ARMS_IN_THE_ANSWER = 4
_CONDITION_PHRASES = {"absent": "without metadata", "real": "with its metadata"}


def answer(data: Mapping[str, Any]) -> str:
    """One sentence for the whole experiment."""
    obstacle = _obstacle(data)
    if obstacle:
        return f"Nothing can be concluded{obstacle}."
    others = _others(data["arms"], data["baseline"])
    differing = [name for name, arm in others.items() if arm["verdict"] != "inconclusive"]
    differing.sort(key=lambda name: others[name]["difference"]["mean"])
    clauses = []
    for name in differing[:_MOST_ARMS_IN_THE_ANSWER]:
        difference = others[name]["difference"]["mean"]
        direction = "lowers" if difference < 0 else "raises"
        clauses.append(
            f"{_named(name, data)} {direction} the validation loss by {abs(difference):.4f} nats per {data['unit']}"
        )
    further = differing[_MOST_ARMS_IN_THE_ANSWER:]
    if further:
        clauses.append(f"{_listed(further)} change it too")
    alike = [name for name in others if name not in differing]
    if alike:
        bound = max(others[name]["bound"] for name in alike)
        verb = "has" if len(alike) == 1 else "have"
        unit = "" if differing else f" nats per {data['unit']} on the validation loss"
        names = _listed([_named(name, data) for name in alike])
        clauses.append(f"{names} {verb} no effect larger than {rounded_up(bound)}{unit}")
    opening = "Scored without metadata, and compared with" if _all_scored_without_metadata(data) else "Compared with"
    warning = ", but on text that every arm trained on" if data["splits"]["validation"]["is_training_text"] else ""
    return f"{opening} {_named(data['baseline'], data)}: {'; '.join(clauses)}{warning}."


def conclusions(data: Mapping[str, Any]) -> list[str]:
    """A sentence for each arm but the baseline, then for each task, then on the seeds."""
    lines = [_arm_sentence(name, arm, data) for name, arm in _others(data["arms"], data["baseline"]).items()]
    if not _obstacle(data):
        lines += _without_metadata(data)
    if len(data["seeds"]) > 1:
        lines += [_task_sentence(name, task, data) for name, task in data["tasks"].items()]
    if not _obstacle(data):
        lines.append(_pilot_sentence(data))
    for name, arm in data["arms"].items():
        for seed in arm["outlying_seeds"]:
            lines.append(f"Seed {seed} of {name} is an outlier: look at its curve. It is counted like the others.")
    return lines


def notes(data: Mapping[str, Any]) -> list[str]:
    found = [
        f"In {name}, {task['cut']:,} items lost their start to fit data.seq_len."
        for name, task in data["tasks"].items()
        if task["cut"]
    ]
    if any(arm["scored_under"] == "real" for arm in data["arms"].values()):
        found.append(GIVEAWAY)
    return found


def in_brief(result: Mapping[str, Any]) -> str:
    """A verdict for a table's cell."""
    if result["verdict"] != "inconclusive":
        return result["verdict"]
    return "none" if result["bound"] is None else f"within ±{rounded_up(result['bound'])}"


def missing_intervals(groups: Mapping[str, Any]) -> str:
    """Why some groups have no interval."""
    lacking = [(name, group["no_interval"]) for name, group in groups.items() if group["no_interval"]]
    if not lacking:
        return ""
    name, reason = lacking[0]
    return f"A group with too few documents has no interval. For {name}, {reason}."


def rounded_up(bound: float, digits: int = 4) -> str:
    """A bound that is rounded down would claim too much.

    >>> rounded_up(0.01231)
    '0.0124'
    """
    return f"{math.ceil(round(bound * 10**digits, 6)) / 10**digits:.{digits}f}"


def _named(arm: str, data: Mapping[str, Any]) -> str:
    """The arm's name, with a remark if it trained with metadata and is scored without, unless all arms are."""
    with_metadata = data["splits"]["validation"]["views"].get("with_metadata", {}).get(arm)
    if not with_metadata or _all_scored_without_metadata(data):
        return arm
    if with_metadata["scored_under"] == data["arms"][arm]["scored_under"]:
        return arm
    return f"{arm} (scored without metadata)"


def _all_scored_without_metadata(data: Mapping[str, Any]) -> bool:
    return all(arm["scored_under"] == "absent" for arm in data["arms"].values())


def _obstacle(data: Mapping[str, Any]) -> str:
    """What rules out any verdict, as the end of a sentence."""
    if len(data["seeds"]) == 1:
        return " from one seed, since seeds alone often differ by more than arms do"
    reason = data["splits"]["validation"]["no_interval"]
    return f" from so little validation text: {reason}" if reason else ""


def _arm_sentence(name: str, arm: Mapping[str, Any], data: Mapping[str, Any]) -> str:
    obstacle = _obstacle(data)
    if obstacle:
        return f"{name}: nothing can be concluded{obstacle}."
    baseline = data["baseline"]
    interval = Interval(**arm["difference_overall"])
    condition = arm["scored_under"]
    scoring = _CONDITION_PHRASES.get(condition, f"under {condition}")
    if arm["verdict"] == "inconclusive":
        return (
            f"{name}, scored {scoring}: no effect larger than {rounded_up(arm['bound'])} nats per {data['unit']}. "
            f"Its difference from {baseline} is {interval}, so nothing can be concluded about a smaller one."
        )
    return (
        f"{name}, scored {scoring}: {arm['verdict']} than {baseline} by {abs(interval.mean):.4f} "
        f"nats per {data['unit']}, or {abs(math.expm1(interval.mean)):.1%} in perplexity. The difference is {interval}."
    )


def _without_metadata(data: Mapping[str, Any]) -> list[str]:
    """A sentence on the table without metadata, unless the answer is already about that."""
    arms = data["splits"]["validation"]["views"].get("without_metadata")
    if not arms or _all_scored_without_metadata(data):
        return []
    verdicts = _verdicts(_others(arms, data["baseline"]), scale=1, unit=" nats per token", digits=4)
    return [f"Scored without metadata, {verdicts}."]


def _task_sentence(name: str, task: Mapping[str, Any], data: Mapping[str, Any]) -> str:
    baseline = data["baseline"]
    if task["no_interval"]:
        return f"{name}: nothing can be concluded, since {task['no_interval']}."
    others = _others(task["arms"], baseline)
    accuracies = {arm: own["accuracy"] for arm, own in others.items()}
    bits = {arm: own["bits_per_byte"] for arm, own in others.items()}
    in_accuracy = _verdicts(accuracies, scale=100, unit=" points", digits=1)
    in_bits = _verdicts(bits, scale=1, unit="", digits=4)
    return (
        f"{name} ({data['setup']['tasks']}), against {baseline}: "
        f"In accuracy, {in_accuracy}. In bits per byte of the right answer, {in_bits}."
    )


def _verdicts(results: Mapping[str, Any], scale: int, unit: str, digits: int) -> str:
    clauses = [
        f"{arm} is {result['verdict']} by {abs(result['difference']['mean']) * scale:.{digits}f}{unit}"
        for arm, result in results.items()
        if result["verdict"] != "inconclusive"
    ]
    bounds = [result["bound"] for result in results.values() if result["verdict"] == "inconclusive"]
    if bounds:
        subject = "no other arm" if clauses else "no arm"
        clauses.append(f"{subject} has an effect larger than {rounded_up(max(bounds) * scale, digits)}{unit}")
    return _listed(clauses)


def _pilot_sentence(data: Mapping[str, Any]) -> str:
    pilots = [arm["pilot"] for arm in _others(data["arms"], data["baseline"]).values()]
    seeds = len(data["seeds"])
    smallest = max(pilot["smallest_effect"] for pilot in pilots)
    opening = f"These {seeds} seeds can show an effect of {rounded_up(smallest)} nats per {data['unit']} in every arm."
    needed = [pilot["seeds_needed"] for pilot in pilots]
    if None in needed:
        floor = max(pilot["smallest_effect_with_any_seeds"] for pilot in pilots)
        return (
            f"{opening} No likely number of seeds would show one of {data['effect']:g}: "
            f"with these validation documents and this recipe, the limit is {rounded_up(floor)}."
        )
    if max(needed) <= seeds:
        return f"{opening} That is enough for one of {data['effect']:g}."
    return f"{opening} One of {data['effect']:g} needs about {max(needed) - seeds} more."


def _others(arms: Mapping[str, Any], baseline: str) -> dict[str, Any]:
    return {name: arm for name, arm in arms.items() if name != baseline}


def _listed(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
