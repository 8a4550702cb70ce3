"""What an experiment's seeds can show, how many a given effect needs, and which of them stand apart."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from metalm.reports.statistics import effective_documents, lasting_error, why_no_interval

POWER = 0.8
MOST_SEEDS = 1000


@dataclass(frozen=True)
class Noise:
    """The noise in one arm's difference from the baseline, as this experiment's seeds measured it."""

    seed_deviation: float  # The standard deviation of the difference over seeds.
    document_error: float  # The standard error over documents, which more seeds do not reduce.
    documents: float  # Their effective number.
    level: float

    @classmethod
    def measure(cls, differences: np.ndarray, tokens: np.ndarray, level: float) -> "Noise | None":
        """From summed differences of shape [seeds, documents]. None if there are too few of either."""
        if len(differences) < 2 or why_no_interval(tokens):
            return None
        deviation = float(np.std(differences.sum(axis=1) / tokens.sum(), ddof=1))
        return cls(deviation, lasting_error(differences, tokens), effective_documents(tokens), level)

    def smallest_effect(self, seeds: int) -> float:
        """The true effect that this many seeds find four times in five."""
        errors = np.array([self.seed_deviation / math.sqrt(seeds), self.document_error])
        degrees_of_freedom = np.array([seeds - 1, self.documents - 1])
        margin = np.linalg.norm(errors * stats.t.ppf((1 + self.level) / 2, degrees_of_freedom))
        return float(margin + np.linalg.norm(errors * stats.t.ppf(POWER, degrees_of_freedom)))

    def seeds_needed(self, effect: float) -> int | None:
        """None if no likely number of seeds will do."""
        if self.smallest_effect(MOST_SEEDS) > effect:
            return None
        return next(seeds for seeds in range(2, MOST_SEEDS + 1) if self.smallest_effect(seeds) <= effect)


def outlying_runs(losses: np.ndarray, baseline: int = 0) -> np.ndarray:
    """Which runs of [arms, seeds] lie further from the rest than chance allows, in 95% of experiments.

    Each arm's losses are tested, and so are its differences from the baseline, each against its own spread. An odd
    difference is put down to the run that is further from its arm's median.
    """
    tests = 2 * len(losses) - 1
    flags = np.array([_stands_apart(own, tests) for own in losses])
    distances = np.abs(losses - np.median(losses, axis=1, keepdims=True))
    for arm, own in enumerate(losses):
        for seed in np.flatnonzero(_stands_apart(own - losses[baseline], tests)):
            further_out = arm if distances[arm, seed] >= distances[baseline, seed] else baseline
            flags[further_out, seed] = True
    return flags


def _stands_apart(values: np.ndarray, tests: int) -> np.ndarray:
    """Grubbs's test for outliers, at the 5% level divided among `tests` tests."""
    count = len(values)
    squares = (values - values.mean()) ** 2
    if count < 3 or squares.sum() < 1e-18:
        return np.zeros(count, bool)
    own_squares = squares * count / (count - 1)
    variance_of_rest = np.maximum(squares.sum() - own_squares, 0) / (count - 2)
    limit = stats.t.ppf(1 - 0.05 / 2 / tests / count, count - 2)
    return own_squares > limit**2 * variance_of_rest
