"""G13: with no true effect, a 95% interval excludes zero in at most 7% of studies, at every size that gets one."""

import numpy as np
import pytest
from scipy import stats

from metalm.experiments.analysis import Sums, look_again, multiplier, paired
from metalm.experiments.figures import mean_curve, relative_to
from metalm.reports import statistics
from metalm.reports.statistics import (
    Interval,
    Noise,
    level_for,
    outlying_runs,
    over_both,
    over_documents,
    over_seeds,
    why_no_interval,
)
from tests.metalm.reports import synthetic

# Each has a mean of zero.
NOISES = {
    "normal": lambda rng, count: rng.normal(size=count),
    "heavy tails": lambda rng, count: rng.standard_t(3, size=count),
    "skewed": lambda rng, count: rng.exponential(size=count) - 1,
    "lognormal": lambda rng, count: rng.lognormal(size=count) - np.exp(0.5),
    "mostly zero": lambda rng, count: rng.normal(size=count) * (rng.random(count) < 0.15),
}


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLES", 200)


def false_findings(documents, noise, length_spread, studies):
    rng = np.random.default_rng(0)
    signs = []
    while len(signs) < studies:
        tokens = np.ceil(rng.lognormal(6, length_spread, documents))
        interval = over_documents(NOISES[noise](rng, documents) * tokens, tokens)
        if interval.low is not None:
            signs.append(interval.sign)
    return np.count_nonzero(signs) / studies


@pytest.mark.parametrize(("documents", "length_spread"), [(20, 0), (20, 1.3), (60, 1.3)])
@pytest.mark.parametrize("noise", ["normal", "skewed"])
def test_an_interval_over_documents_seldom_excludes_a_true_zero(few_resamples, documents, length_spread, noise):
    assert false_findings(documents, noise, length_spread, 600) <= 0.07


@pytest.mark.slow
@pytest.mark.parametrize("documents", [20, 120, 2500])
@pytest.mark.parametrize("length_spread", [0, 1.3])
@pytest.mark.parametrize("noise", NOISES)
def test_that_holds_at_every_size_and_for_every_kind_of_noise(few_resamples, documents, length_spread, noise):
    assert false_findings(documents, noise, length_spread, 1200) <= 0.07


@pytest.mark.parametrize("documents", [1, 2, 5, 10, 19])
def test_few_documents_get_no_interval_and_a_reason(documents):
    assert over_documents(np.arange(documents) + 1.0, np.ones(documents)).low is None
    assert f"needs 20 documents, and this has {documents}" in why_no_interval(np.ones(documents))


def test_many_documents_get_no_interval_if_one_holds_most_of_the_text():
    tokens = np.array([10_000] + [10] * 99)
    assert over_documents(tokens * 0.1, tokens).low is None
    assert "100 count as 1.2" in why_no_interval(tokens)


def test_the_interval_over_documents_weights_tokens_and_is_no_wider_than_it_must_be():
    per_token = np.random.default_rng(0).normal(1, 2, 400)
    interval = over_documents(per_token * 1000, np.full(400, 1000))
    assert interval.high - interval.low == pytest.approx(2 * 1.96 * 2 / 20, rel=0.1)
    assert over_documents(np.array([4.0, 9.0, 0.0]), np.array([1, 9, 0])).mean == pytest.approx(1.3)


def test_the_interval_over_seeds_is_students():
    # The mean is 2 and the standard error 1 / sqrt(3); t at 97.5% with two degrees of freedom is 4.303.
    assert over_seeds([1, 2, 3]) == pytest.approx((2, -0.484, 4.484), abs=1e-3)
    assert over_seeds([5]) == Interval(5)
    assert over_seeds([5]).sign == 0


def study(rng, seeds, by_seed, by_document, by_both, documents=30):
    """Paired differences of [seeds, documents], for documents of one token."""
    return (
        rng.normal(0, by_seed, (seeds, 1))
        + rng.normal(0, by_document, documents)
        + rng.normal(0, by_both, (seeds, documents))
    )


@pytest.mark.parametrize("seeds", [2, 8])
@pytest.mark.parametrize("sizes", [(1, 0, 0.1), (0, 1, 0.1), (0.5, 1, 0.1), (0, 0, 1)])
def test_an_interval_over_seeds_and_documents_holds_whichever_is_the_noisier(few_resamples, seeds, sizes):
    rng = np.random.default_rng(0)
    assert np.mean([over_both(study(rng, seeds, *sizes), np.ones(30)).sign != 0 for _ in range(500)]) <= 0.07


def test_five_arms_together_give_no_more_false_findings_than_one():
    losses = np.random.default_rng(0).normal(size=(800, 6, 4))
    found = [any(over_seeds(arm - baseline, level_for(5)).sign for arm in arms) for baseline, *arms in losses]
    assert np.mean(found) <= 0.07


def test_the_seeds_that_a_pilot_asks_for_find_the_effect_four_times_in_five():
    noise = Noise(seed_deviation=0.01, document_error=0, documents=100, level=0.95)
    seeds = noise.seeds_needed(0.01)

    def power(count):
        return stats.nct.sf(stats.t.ppf(0.975, count - 1), count - 1, np.sqrt(count))

    assert power(seeds) >= 0.8 > power(seeds - 1)
    assert Noise(0.01, document_error=0.01, documents=100, level=0.95).seeds_needed(0.01) is None


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_the_smallest_effect_is_found_four_times_in_five_even_with_few_seeds(seeds):
    effect = Noise(seed_deviation=1, document_error=0, documents=100, level=0.95).smallest_effect(seeds)
    studies = np.random.default_rng(0).normal(effect, 1, (20_000, seeds))
    assert np.mean(stats.ttest_1samp(studies, 0, axis=1).pvalue < 0.05) == pytest.approx(0.8, abs=0.01)


def test_a_pilot_tells_the_noise_of_seeds_from_that_of_documents():
    differences = study(np.random.default_rng(0), 200, by_seed=0.5, by_document=2, by_both=3, documents=400)
    noise = Noise.measure(differences, np.ones(400), 0.95)
    assert noise.seed_deviation == pytest.approx(np.hypot(0.5, 3 / 20), rel=0.1)
    assert noise.document_error == pytest.approx(2 / 20, rel=0.1)


def test_outlying_runs_and_seeds_are_flagged_and_ordinary_ones_seldom():
    rng = np.random.default_rng(0)
    ordinary = rng.normal(size=(500, 4, 5)) + rng.normal(0, 3, (500, 1, 5)) + np.arange(4)[:, None]
    assert np.mean([outlying_runs(losses).any() for losses in ordinary]) <= 0.07
    one_run = ordinary[0].copy()
    one_run[2, 1] += 30
    assert np.argwhere(outlying_runs(one_run)).tolist() == [[2, 1]]
    assert np.argwhere(outlying_runs(one_run[1:3])).tolist() == [[1, 1]]
    assert np.argwhere(outlying_runs(one_run, baseline=2)).tolist() == [[2, 1]]
    unequal = rng.normal(size=(500, 4, 5)) * np.array([1, 1, 1, 5])[:, None]
    assert np.mean([outlying_runs(losses).any() for losses in unequal]) <= 0.07
    one_seed = ordinary[0] + [0, 0, 0, 300, 0]
    assert np.argwhere(outlying_runs(one_seed)).tolist() == [[arm, 3] for arm in range(4)]


@pytest.mark.parametrize(("items", "effect"), [(20, 0.05), (100, 0.01), (100, 0.02)])
def test_a_bound_on_accuracy_allows_for_items_that_seldom_differ(items, effect):
    gains = np.random.default_rng(0).random((40, 1, items)) < effect
    nothing = Sums(np.zeros((3, items)), np.ones(items))
    arms = [Sums(nothing.values + gain, nothing.weights) for gain in gains]
    bounds = [paired(arm, nothing, 0.95, 0.01, is_accuracy=True).bound for arm in arms]
    assert np.mean(np.array(bounds) < effect) <= 0.05


def looks_after(*extensions):
    """Each arm's level at a study that has these arms, beside the baseline, and this many seeds, one after another."""
    looks = []
    for arms, seeds in extensions:
        looks, levels = look_again(looks, synthetic.some_arms(arms, seeds))
        yield levels[""]


@pytest.mark.parametrize(
    "extensions",
    [
        [("a", 5), ("a", 8), ("a", 13)],
        [("a", seeds) for seeds in range(2, 41)],
        [("abcdefghijkl"[:arms], 4) for arms in range(1, 13)],
        [("ab", 3), ("abc", 3), ("abc", 5), ("cd", 5), ("abcd", 9)],
    ],
    ids=["three looks", "after every seed", "after every arm", "arms and seeds"],
)
def test_a_study_that_is_extended_and_looked_at_again_seldom_finds_what_is_not_there(extensions):
    losses = {arm: np.random.default_rng(ord(arm)).normal(size=(6000, 40)) for arm in "0abcdefghijkl"}
    fooled = np.zeros(6000, bool)
    for (arms, seeds), levels in zip(extensions, looks_after(*extensions), strict=True):
        for arm in arms:
            chance = stats.ttest_rel(losses[arm][:, :seeds], losses["0"][:, :seeds], axis=1).pvalue
            fooled |= chance < 1 - levels[arm]
    assert 0.04 < fooled.mean() <= 0.07


@pytest.mark.slow
def test_that_holds_for_the_verdicts_too_where_documents_add_noise(few_resamples):
    rng = np.random.default_rng(0)
    levels = {n: each["a"] for n, each in enumerate(looks_after(*(("a", n) for n in range(3, 13))), 3)}

    def is_fooled():
        differences = study(rng, 12, 1, 1, 0.1)
        pairs = [(Sums(differences[:n], np.ones(30)), Sums(np.zeros((n, 30)), np.ones(30))) for n in levels]
        return any(
            paired(*pair, level, 0).verdict != "inconclusive"
            for pair, level in zip(pairs, levels.values(), strict=True)
        )

    assert np.mean([is_fooled() for _ in range(500)]) <= 0.07


def test_the_chances_of_any_number_of_looks_add_up_to_seven_percent():
    assert 0.0699 < sum(1 - level_for(1, look) for look in range(1, 10_000)) <= 0.07


@pytest.mark.parametrize(
    ("worth", "budgets", "seeds", "by_seed", "by_document"),
    [
        (0.85, (0.7, 1.4), 8, 0.02, 0.0),
        pytest.param(1.18, (0.7, 1.4), 3, 0.01, 0.02, marks=pytest.mark.slow),
        pytest.param(1.0, (0.7, 1.4), 5, 0.002, 0.1, marks=pytest.mark.slow),
        pytest.param(1.5, (0.5, 2), 5, 0.005, 0.01, marks=pytest.mark.slow),
        pytest.param(1.2, (1.4,), 2, 0.005, 0.01, marks=pytest.mark.slow),
    ],
)
def test_the_multipliers_interval_holds_the_truth(few_resamples, worth, budgets, seeds, by_seed, by_document):
    rng = np.random.default_rng(0)

    def runs(tokens):
        return Sums(synthetic.scaling_law(tokens) + study(rng, seeds, by_seed, by_document, 0.02), np.ones(30))

    lengths = synthetic.TOKENS * np.array([1, *budgets])
    tokens = 1.05 * synthetic.TOKENS
    estimates = [
        multiplier(runs(worth * tokens), tokens, [(length, runs(length)) for length in lengths], 0.95)
        for _ in range(400)
    ]
    means, lows, highs = np.array(estimates, float).T
    assert np.mean((lows > worth) | (highs < worth)) <= 0.07
    assert np.nanmedian(means) == pytest.approx(worth, rel=0.01)
    assert np.mean(np.isfinite(lows)) > 0.5


def test_curves_are_compared_at_the_same_tokens_and_averaged_by_step():
    assert relative_to([(150, 3.0), (400, 1.0)], [(100, 5.0), (200, 3.0)]) == [[150, -1]]
    ((tokens, loss),) = mean_curve([[(90, 1.0)], [(100, 2.0)], [(110, 3.0)]])
    assert (tokens, *loss) == pytest.approx((100, 2, -0.484, 4.484), abs=1e-3)
