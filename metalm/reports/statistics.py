"""Intervals for paired differences (over documents, over seeds, and over both), their levels, and their power."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

# With fewer, skewed differences make any interval too short. tests/metalm/reports/test_statistics.py simulates that.
LEAST_DOCUMENTS = 20
LEAST_EFFECTIVE_DOCUMENTS = 5
# A small sample often misses a long tail altogether, and no resampling can see that. So an interval over n documents
# is widened by the factor 1 + _UNSEEN_TAIL / n, which holds a 95% interval to 7% of false findings when the
# differences are lognormal.
_UNSEEN_TAIL = 4
_RESAMPLES = 2000
# With more documents than this, Student's interval needs no help from the bootstrap.
_MOST_RESAMPLED = 2000
POWER = 0.8
MOST_SEEDS = 1000


class Interval(NamedTuple):
    """An estimate and its interval. With too few observations there is no interval."""

    mean: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is on that side of zero, else 0."""
        if self.low is None or self.high is None:
            return 0
        if self.low > 0:
            return 1
        return -1 if self.high < 0 else 0

    @property
    def bound(self) -> float | None:
        """The largest effect, in either direction, that the interval allows."""
        if self.low is None or self.high is None:
            return None
        return max(abs(self.low), abs(self.high))

    def __format__(self, style: str) -> str:
        style = style or "+.4f"
        if math.isnan(self.mean):
            return ""
        if self.low is None and self.high is None:
            return format(self.mean, style)
        low, high = ("…" if end is None else format(end, style) for end in (self.low, self.high))
        return f"{self.mean:{style}} [{low}, {high}]"

    def __str__(self) -> str:
        return format(self)


def level_for(comparisons: int, look: int = 1) -> float:
    """The level of each of a look's intervals, which share its chance of a false finding equally (Bonferroni).

    The first look at a study has a chance of 5%. Later ones have 1%, 1/3%, 1/6% and so on, which add up to 2%.

    >>> level_for(2), level_for(1, look=2)
    (0.975, 0.99)
    """
    chance = 0.05 if look == 1 else 0.02 / (look * (look - 1))
    return 1 - chance / max(comparisons, 1)


def effective_documents(tokens: np.ndarray) -> float:
    """How many documents of equal length would give as steady a mean (Kish's effective sample size)."""
    weights = tokens.astype(np.float64)
    return float(weights.sum() ** 2 / max((weights**2).sum(), 1))


def why_no_interval(tokens: np.ndarray, unit: str = "documents") -> str | None:
    """The reason that documents with these token counts get no interval, or None if they get one."""
    count = np.count_nonzero(tokens)
    if count < LEAST_DOCUMENTS:
        return f"an honest interval needs {LEAST_DOCUMENTS} {unit}, and this has {count}"
    effective = effective_documents(tokens)
    if effective < LEAST_EFFECTIVE_DOCUMENTS:
        return (
            f"a few long {unit} hold most of the text, so that {count} count as {effective:.1f}, "
            f"and an honest interval needs {LEAST_EFFECTIVE_DOCUMENTS}"
        )
    return None


def over_documents(differences: np.ndarray, tokens: np.ndarray, level: float = 0.95) -> Interval:
    """The difference per token, from each document's summed difference and token count.

    The unit is the document, because its tokens are far from independent. On each side the interval is the wider of
    Student's, which allows for few or unequal documents, and the studentised bootstrap's, which allows for skew.
    """
    sums = differences[tokens > 0].astype(np.float64)
    counts = tokens[tokens > 0].astype(np.float64)
    mean = float(sums.sum() / max(counts.sum(), 1))
    if why_no_interval(counts):
        return Interval(mean)
    error = float(standard_error(sums, counts))
    tail = (1 - level) / 2
    effective = effective_documents(counts)
    below = above = stats.t.ppf(1 - tail, effective - 1)
    if error and len(counts) <= _MOST_RESAMPLED:
        pivots = _resampled_pivots(sums, counts, mean, error)
        below = max(below, np.quantile(pivots, 1 - tail))
        above = max(above, -np.quantile(pivots, tail))
    widened_error = error * (1 + _UNSEEN_TAIL / effective)
    return Interval(mean, float(mean - below * widened_error), float(mean + above * widened_error))


def standard_error(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The jackknife's standard error of `sums.sum() / counts.sum()`, along the last axis."""
    total = counts.sum(axis=-1, keepdims=True)
    residuals = sums - counts * sums.sum(axis=-1, keepdims=True) / total
    return np.sqrt(((residuals / (total - counts)) ** 2).sum(axis=-1))


def _resampled_pivots(sums: np.ndarray, counts: np.ndarray, mean: float, error: float) -> np.ndarray:
    picks = np.random.default_rng(0).integers(len(counts), size=(_RESAMPLES, len(counts)))
    picked_sums = sums[picks]
    picked_counts = counts[picks]
    means = picked_sums.sum(axis=1) / picked_counts.sum(axis=1)
    # Where most differences are exactly zero, some resamples have no spread, and the interval would have no end.
    return (means - mean) / np.maximum(standard_error(picked_sums, picked_counts), error / 10)


def over_seeds(values: Sequence[float] | np.ndarray, level: float = 0.95) -> Interval:
    """Student's interval for the mean of one value per seed."""
    mean = float(np.mean(values))
    count = len(values)
    if count < 2:
        return Interval(mean)
    margin = float(stats.t.ppf((1 + level) / 2, count - 1) * np.std(values, ddof=1) / math.sqrt(count))
    return Interval(mean, mean - margin, mean + margin)


def allowing_for_rare_items(interval: Interval, items: int, level: float = 0.95) -> Interval:
    """Widen the interval of a difference in accuracy, which may come from items too rare to be in the sample.

    >>> f"{allowing_for_rare_items(Interval(0, 0, 0), 100):+.3f}"
    '+0.000 [-0.037, +0.037]'
    """
    if interval.low is None or interval.high is None:
        return interval
    unseen = -math.log((1 - level) / 2) / items  # The largest share that a sample of this size may miss altogether.
    low = min(interval.low, interval.mean - unseen)
    high = max(interval.high, interval.mean + unseen)
    return Interval(interval.mean, max(low, -1.0), min(high, 1.0))


def lasting_error(differences: np.ndarray, tokens: np.ndarray) -> float:
    """The standard error over documents that remains with any number of seeds. `differences` is [seeds, documents].

    A document's difference has a part that all seeds share, and a part that is noise in one run. The interval over
    seeds already counts the noise, so its variance is subtracted here.
    """
    sums = differences[:, tokens > 0].astype(np.float64)
    counts = tokens[tokens > 0].astype(np.float64)
    seeds = len(sums)
    variance_of_mean = float(standard_error(sums.mean(axis=0), counts)) ** 2
    variance_of_one_seed = float((standard_error(sums, counts) ** 2).mean())
    noise = (variance_of_one_seed - variance_of_mean) / (seeds - 1)
    return math.sqrt(max(variance_of_mean - noise, 0))


def over_both(differences: np.ndarray, tokens: np.ndarray, level: float = 0.95) -> Interval:
    """An interval that holds for other seeds and other documents at once. `differences` is [seeds, documents].

    The two margins add in quadrature. Asking only that each interval exclude zero would be wrong in one study of six.
    """
    seeds = over_seeds(differences.sum(axis=1) / tokens.sum(), level)
    averaged = differences.mean(axis=0)
    documents = over_documents(averaged, tokens, level)
    if seeds.high is None or documents.low is None or documents.high is None:
        return Interval(seeds.mean)
    error = float(standard_error(averaged[tokens > 0], tokens[tokens > 0]))
    share = lasting_error(differences, tokens) / error if error else 0.0
    margin = seeds.high - seeds.mean
    below = math.hypot(margin, share * (documents.mean - documents.low))
    above = math.hypot(margin, share * (documents.high - documents.mean))
    return Interval(seeds.mean, seeds.mean - below, seeds.mean + above)


class Noise(NamedTuple):
    """The noise in one arm's difference from the baseline, for a power analysis."""

    seed_deviation: float  # The standard deviation of the difference over seeds.
    document_error: float  # The standard error over documents, which more seeds do not reduce.
    documents: float  # Their effective number.
    level: float

    @classmethod
    def measure(cls, differences: np.ndarray, tokens: np.ndarray, level: float) -> "Noise":
        """From summed differences of shape [seeds, documents]."""
        deviation = float(np.std(differences.sum(axis=1) / tokens.sum(), ddof=1))
        return cls(deviation, lasting_error(differences, tokens), effective_documents(tokens), level)

    def smallest_effect(self, seeds: int) -> float:
        """The true effect for which the interval of `over_both` excludes zero four times in five."""
        errors = np.array([self.seed_deviation / math.sqrt(seeds), self.document_error])
        error = math.hypot(*errors)
        if not error:
            return 0.0
        shares = errors / error
        freedom = np.array([seeds - 1, self.documents - 1])
        widening = np.array([1, 1 + _UNSEEN_TAIL / self.documents])
        critical = math.hypot(*(shares * widening * stats.t.ppf((1 + self.level) / 2, freedom)))
        joint_freedom = 1 / (shares**4 / freedom).sum()  # Welch and Satterthwaite's.

        def excess_power(effect: float) -> float:
            return stats.nct.sf(critical, joint_freedom, effect) - POWER

        return error * optimize.brentq(excess_power, 0, 2 * critical + 2)

    def seeds_needed(self, effect: float, least: int = 2) -> int | None:
        """None if no likely number of seeds will do."""
        counts = range(least, MOST_SEEDS + 1)
        index = bisect.bisect_left(counts, True, key=lambda seeds: self.smallest_effect(seeds) <= effect)
        return counts[index] if index < len(counts) else None


def outlying_runs(losses: np.ndarray, baseline: int = 0) -> np.ndarray:
    """Which runs of [arms, seeds] lie further from the rest than chance allows, in 95% of experiments.

    Each arm's losses are tested, and so are its differences from the baseline, each against its own spread. An odd
    difference is put down to the run that is further from its arm's median.
    """
    tests = 2 * len(losses) - 1
    flags = np.array([_stands_apart(arm, tests) for arm in losses])
    distances = np.abs(losses - np.median(losses, axis=1, keepdims=True))
    for arm, of_arm in enumerate(losses):
        for seed in np.flatnonzero(_stands_apart(of_arm - losses[baseline], tests)):
            further_out = arm if distances[arm, seed] >= distances[baseline, seed] else baseline
            flags[further_out, seed] = True
    return flags


def _stands_apart(values: np.ndarray, tests: int) -> np.ndarray:
    """Grubbs's test for outliers, at the 5% level divided among `tests` tests."""
    count = len(values)
    squares = (values - values.mean()) ** 2
    if count < 3 or squares.sum() < 1e-18:
        return np.zeros(count, bool)
    left_out_squares = squares * count / (count - 1)
    variance_of_rest = np.maximum(squares.sum() - left_out_squares, 0) / (count - 2)
    limit = stats.t.ppf(1 - 0.05 / 2 / tests / count, count - 2)
    return left_out_squares > limit**2 * variance_of_rest
