"""From an experiment's outcomes to the data of its report: differences, intervals, verdicts and power."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from metalm.evaluation.tasks import Answers
from metalm.reports.exhibits import joined_by_id
from metalm.reports.statistics import (
    allowing_for_rare_items,
    level_for,
    over_both,
    over_documents,
    over_seeds,
    why_no_interval,
)
from metalm.studies import verdicts
from metalm.studies.curves import tokens_to_reach
from metalm.studies.outcomes import Outcomes, SplitLosses
from metalm.studies.power import MOST_SEEDS, Noise, outlying_runs

_NATS_PER_BIT = math.log(2)


def analyse(outcomes: Outcomes, effect: float) -> dict[str, Any]:
    """`effect` is the difference in loss for which the seeds needed are worked out."""
    baseline = outcomes.baseline
    validation = outcomes.splits["validation"]
    level = level_for(len(outcomes.intended) - 1)
    arms = _losses(validation, outcomes.intended, baseline, level)
    flags = outlying_runs(np.array([arm["loss"] for arm in arms.values()]), list(arms).index(baseline))
    for (name, arm), flagged in zip(arms.items(), flags, strict=True):
        arm["outlying_seeds"] = np.array(outcomes.seeds)[flagged].tolist()
        arm |= _progress(outcomes, name)
        if name != baseline:
            arm["pilot"] = _pilot(outcomes, name, level, effect)
    data = {
        "kind": "experiment",
        "baseline": baseline,
        "seeds": outcomes.seeds,
        "tokens": int(validation.tokens.sum()),
        "unit": outcomes.unit,
        "level": level,
        "effect": effect,
        "setup": outcomes.setup,
        "arms": arms,
        "splits": {name: _split(split, outcomes, level) for name, split in outcomes.splits.items()},
        "tasks": {name: _task(answers, baseline, level) for name, answers in outcomes.answers.items()},
        "passages": outcomes.passages,
    }
    return data | {
        "answer": verdicts.answer(data),
        "conclusions": verdicts.conclusions(data),
        "notes": outcomes.notes + verdicts.notes(data),
    }


def paired(
    sums: np.ndarray, baseline: np.ndarray, weights: np.ndarray, level: float, is_accuracy: bool = False
) -> dict[str, Any]:
    """Compare an arm's `sums` with the baseline's. Both are [seeds, items].

    A seed's result is its total divided by the total of `weights`, such as nats divided by tokens.
    """
    differences = sums - baseline
    overall = over_both(differences, weights, level)
    documents = over_documents(differences.mean(axis=0), weights)
    if is_accuracy:
        overall = allowing_for_rare_items(overall, len(weights), level)
        documents = allowing_for_rare_items(documents, len(weights))
    improving_sign = 1 if is_accuracy else -1
    if overall.sign == 0:
        verdict = "inconclusive"
    elif overall.sign == improving_sign:
        verdict = "better"
    else:
        verdict = "worse"
    return {
        "difference": over_seeds(differences.sum(axis=1) / weights.sum())._asdict(),
        "difference_over_documents": documents._asdict(),
        "difference_overall": overall._asdict(),
        "verdict": verdict,
        "bound": overall.bound,
    }


def document_table(outcomes: Outcomes) -> pd.DataFrame:
    """A row for each document under each arm, condition and seed."""
    frames = []
    for name, split in outcomes.splits.items():
        for (arm, condition), nats in split.nats.items():
            for seed, own in zip(outcomes.seeds, nats, strict=True):
                run = {"split": name, "arm": arm, "seed": seed, "scored_under": condition}
                frames.append(split.documents.assign(**run, nll=own, tokens=split.tokens, bytes=split.text_bytes))
    return joined_by_id(frames)


def item_table(outcomes: Outcomes) -> pd.DataFrame:
    """A row for each item of each task, under each arm and seed."""
    frames = []
    for task, arms in outcomes.answers.items():
        for arm, runs in arms.items():
            for seed, found in zip(outcomes.seeds, runs, strict=True):
                columns = {"task": task, "id": found.ids, "group": found.groups, "arm": arm, "seed": seed}
                columns |= {"correct": found.correct, "correct_norm": found.correct_norm}
                frames.append(pd.DataFrame(columns | {"nll": found.nats, "bytes": found.bytes}))
    return joined_by_id(frames)


def _split(split: SplitLosses, outcomes: Outcomes, level: float) -> dict[str, Any]:
    views = {}
    for view, conditions in outcomes.views.items():
        scored = {arm: condition for arm, condition in conditions.items() if (arm, condition) in split.nats}
        if outcomes.baseline in scored and len(scored) > 1:
            views[view] = _losses(split, scored, outcomes.baseline, level)
    by_field = {
        field: {value: _group(split, documents, outcomes, level) for value, documents in groups.items()}
        for field, groups in split.groups.items()
    }
    return _size(split.tokens) | {"is_training_text": split.is_training_text, "views": views, "by_field": by_field}


def _group(split: SplitLosses, documents: np.ndarray, outcomes: Outcomes, level: float) -> dict[str, Any]:
    part = SplitLosses(
        documents=split.documents.iloc[documents],
        tokens=split.tokens[documents],
        text_bytes=None if split.text_bytes is None else split.text_bytes[documents],
        nats={key: nats[:, documents] for key, nats in split.nats.items()},
    )
    return _size(part.tokens) | {"arms": _losses(part, outcomes.intended, outcomes.baseline, level)}


def _size(tokens: np.ndarray) -> dict[str, Any]:
    return {"documents": len(tokens), "tokens": int(tokens.sum()), "no_interval": why_no_interval(tokens)}


def _losses(split: SplitLosses, conditions: Mapping[str, str], baseline: str, level: float) -> dict[str, Any]:
    arms = {}
    for name, condition in conditions.items():
        nats = split.nats[name, condition]
        totals = nats.sum(axis=1)
        loss = totals / split.tokens.sum()
        bits: list[float | None] = [None] * len(totals)
        if split.text_bytes is not None:
            bits = (totals / split.text_bytes.sum() / _NATS_PER_BIT).tolist()
        arms[name] = {
            "scored_under": condition,
            "loss": loss.tolist(),
            "perplexity": np.exp(loss).tolist(),
            "bits_per_byte": bits,
            **paired(nats, split.nats[baseline, conditions[baseline]], split.tokens, level),
        }
    arms[baseline]["verdict"] = "baseline"
    return arms


def _progress(outcomes: Outcomes, name: str) -> dict[str, Any]:
    if not outcomes.curves:
        return {"curves": [], "tokens_to_baseline": []}
    final_losses = [curve[-1][1] for curve in outcomes.curves[outcomes.baseline]]
    pairs = zip(outcomes.curves[name], final_losses, strict=True)
    return {
        "curves": outcomes.curves[name],
        "tokens_to_baseline": [tokens_to_reach(curve, loss) for curve, loss in pairs],
    }


def _pilot(outcomes: Outcomes, name: str, level: float, effect: float) -> dict[str, Any] | None:
    split = outcomes.splits["validation"]
    own = split.nats[name, outcomes.intended[name]]
    baseline = split.nats[outcomes.baseline, outcomes.intended[outcomes.baseline]]
    noise = Noise.measure(own - baseline, split.tokens, level)
    if noise is None:
        return None
    return {
        "seed_deviation": noise.seed_deviation,
        "smallest_effect": noise.smallest_effect(len(outcomes.seeds)),
        "smallest_effect_with_any_seeds": noise.smallest_effect(MOST_SEEDS),
        "seeds_needed": noise.seeds_needed(effect),
    }


def _task(arms: Mapping[str, Sequence[Answers]], baseline: str, level: float) -> dict[str, Any]:
    first = arms[baseline][0]
    ones = np.ones(len(first.ids))

    def measure(arm: str, column: str, weights: np.ndarray) -> dict[str, Any]:
        own = np.array([getattr(run, column) for run in arms[arm]], float)
        of_baseline = np.array([getattr(run, column) for run in arms[baseline]], float)
        if column == "nats":
            own /= _NATS_PER_BIT
            of_baseline /= _NATS_PER_BIT
        result = paired(own, of_baseline, weights, level, is_accuracy=column != "nats" and arm != baseline)
        result["difference_over_items"] = result.pop("difference_over_documents")
        if arm == baseline:
            result["verdict"] = "baseline"
        return {"values": (own.sum(axis=1) / weights.sum()).tolist()} | result

    return {
        "items": len(ones),
        "chance": first.figures()["chance"],
        "cut": max(int(run.cut.sum()) for runs in arms.values() for run in runs),
        "no_interval": why_no_interval(ones, "items"),
        "arms": {
            arm: {
                "accuracy": measure(arm, "correct", ones),
                "accuracy_norm": measure(arm, "correct_norm", ones),
                "bits_per_byte": measure(arm, "nats", first.bytes),
            }
            for arm in arms
        },
    }
