"""An experiment's results with known effects, made without training anything."""

import dataclasses

import numpy as np
import pandas as pd

from metalm.evaluation.losses import Scores
from metalm.evaluation.tasks import Answers
from metalm.experiments.results import ArmResult, Results, RunResult, ScoredSplit, SettingResult, Trial

TOKENS = 1_000_000
BANDS = np.array([8, 24, 8, 0, 0, 0])  # Each document's tokens, by position.
SOURCES = ["log", "letter", "almanac"]


def scaling_law(tokens):
    """The baseline's true loss."""
    return 3 + 1.5 * (tokens / TOKENS) ** -0.3


def documents(count):
    numbers = np.arange(count)
    columns = {"source": np.resize(SOURCES, count), "score": (numbers / count).astype(str)}
    return pd.DataFrame({"record": numbers, "id": numbers, **columns})


def run(rng, seed, losses, tokens=TOKENS, noise=0.003, tasks=(), weights=100_000):
    """`losses` are each document's true loss per token, by condition. `noise` is the deviation between runs."""
    luck = rng.normal(0, noise)
    scores = {}
    for condition, true in losses.items():
        per_token = true + luck + rng.normal(0, 3 * noise, len(true))
        bands = np.tile(BANDS, (len(true), 1))
        sizes = np.full(len(true), 160)
        scores["validation", condition] = Scores(np.arange(len(true)), per_token[:, None] * bands, bands, sizes, {})
    loss = next(iter(losses.values())).mean() + luck
    curve = [[TOKENS * step / 6, loss + scaling_law(TOKENS * step / 6) - 4.5] for step in range(1, 7)]
    answers = {task: _answers(rng, loss * (1 + index), 40 * (1 + index)) for index, task in enumerate(tasks)}
    counts = {"tokens": tokens, "weights": weights, "flops": 6.0 * weights * tokens}
    return RunResult(seed=seed, scores=scores, answers=answers, curve=curve, **counts)


def _answers(rng, loss, items):
    return Answers(
        ids=list(range(items)),
        groups=[""] * items,
        **dict.fromkeys(("correct", "correct_norm"), rng.random(items) < 0.6),
        **dict.fromkeys(("tied", "cut", "prefixed"), np.zeros(items, bool)),
        nats=5 * (loss + rng.normal(0, 0.02, items)),
        bytes=np.full(items, 20),
        choices=np.full(items, 2),
    )


def setting(rng, effects, seeds=(0, 1, 2, 3), count=60, budgets=(), rates=(), **options):
    """`effects` are each arm's true difference from the baseline, `none`. An arm with None diverges with one seed."""
    difficulty = rng.normal(0, 0.3, count)
    difficulty -= difficulty.mean()
    arms = {}
    for name, effect in {"none": 0.0, **effects}.items():
        true = 4.5 + difficulty + (effect or 0) * (1 + rng.normal(0, 0.3, count))
        shown = "absent" if name == "none" else "real"
        intended = "absent" if name == "cooled" else shown
        losses = {intended: true} | {other: true + 0.03 for other in ("absent", shown) if other != intended}
        tokens = TOKENS if name == "none" else int(1.05 * TOKENS)
        runs = [run(rng, seed, losses, tokens, **options) for seed in seeds]
        if effect is None:
            runs[-1] = RunResult(seed=seeds[-1], diverged=True)
        views = {"with_metadata": shown, "without_metadata": "absent"}
        arms[name] = ArmResult(runs=runs, intended=intended, views=views, settings={"data.metadata.condition": shown})
    lengths = {multiple: int(multiple * TOKENS) for multiple in budgets}
    trials = [
        Trial(values={"model.learning_rate": rate}, loss=4.5 + 0.1 * np.log10(rate / 0.01) ** 2) for rate in rates
    ]
    return SettingResult(
        arms=arms,
        splits={"validation": ScoredSplit(documents=documents(count), has_bytes=True)},
        budgets={
            multiple: [
                run(rng, seed, {"absent": scaling_law(tokens) + difficulty}, tokens, **options) for seed in seeds
            ]
            for multiple, tokens in lengths.items()
        },
        trials=trials,
        tuned=min(trials, key=lambda trial: trial.loss).values if trials else {},
        setup=dict.fromkeys(("model", "data", "training", "tasks", "versions"), "made up"),
    )


def results(effects, seeds=(0, 1, 2, 3), settings=None, **options):
    """One setting. `settings` are the experiment's, such as `measure`."""
    only = setting(np.random.default_rng(0), effects, seeds, **options)
    return Results(settings={"": only}, baseline="none", seeds=seeds, **(settings or {}))


def some_arms(names, seeds, count=1):
    """Arms named by single letters, without any effect. Each has the same runs whatever the other arms are."""
    settings = [setting(np.random.default_rng(ord(name)), {name: 0.0}, range(seeds), count) for name in ("0", *names)]
    arms = {"none": settings[0].arms["none"]} | {
        name: each.arms[name] for name, each in zip(names, settings[1:], strict=True)
    }
    return Results(settings={"": dataclasses.replace(settings[0], arms=arms)}, baseline="none", seeds=range(seeds))


def two_sizes(**settings):
    """Seven arms, of which `title` helps the small model and harms the large one."""
    rng = np.random.default_rng(1)
    shared = {"shuffled": 0.0, "cooled": -0.02, "noise": 0.04, "url_and_title": -0.011}
    options = {"seeds": range(5), "budgets": (0.7, 1.4), "tasks": ("blimp", "arc_easy"), "count": 90}
    small = setting(rng, {"url": -0.09, "title": -0.04, **shared}, rates=(3e-3, 1e-2, 3e-2), **options)
    large = setting(rng, {"url": -0.05, "title": 0.03, **shared}, rates=(1e-3, 3e-3, 1e-2), weights=900_000, **options)
    return Results(settings={"small": small, "large": large}, baseline="none", seeds=list(range(5)), **settings)
