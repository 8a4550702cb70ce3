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
    """The noise in one paired difference, as a pilot measured it."""

    seed_deviation: float
    document_error: float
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
        freedom = np.array([seeds - 1, self.documents - 1])
        margin = np.linalg.norm(errors * stats.t.ppf((1 + self.level) / 2, freedom))
        return float(margin + np.linalg.norm(errors * stats.t.ppf(POWER, freedom)))

    def seeds_needed(self, effect: float) -> int | None:
        """None if no likely number of seeds will do."""
        if self.smallest_effect(MOST_SEEDS) > effect:
            return None
        return next(seeds for seeds in range(2, MOST_SEEDS + 1) if self.smallest_effect(seeds) <= effect)


def outlying_runs(losses: np.ndarray) -> np.ndarray:
    """Which runs of [arms, seeds] lie further from the rest than chance allows, in 95% of experiments.

    A run is held against what its arm and its seed predict. A whole seed is held against the other seeds.
    """
    arms, seeds = losses.shape
    seed_effects = losses.mean(axis=0) - losses.mean()
    residuals = losses - losses.mean(axis=1, keepdims=True) - seed_effects
    runs = _stands_apart(residuals, (arms - 1) * (seeds - 1))
    # One outlying run pulls its seed's mean along, which is no fault of the other arms.
    whole_seeds = _stands_apart(seed_effects, seeds - 1) & ~runs.any(axis=0)
    return runs | whole_seeds


def _stands_apart(residuals: np.ndarray, freedom: int) -> np.ndarray:
    """Grubbs's test, for the residuals of a balanced design with this many degrees of freedom."""
    total = float((residuals**2).sum())
    if freedom < 2 or total < 1e-18:
        return np.zeros(residuals.shape, bool)
    own = residuals**2 * residuals.size / freedom
    rest = np.maximum(total - own, 0) / (freedom - 1)
    # Two tests share the 5%, and each has two tails.
    limit = stats.t.ppf(1 - 0.05 / 4 / residuals.size, freedom - 1)
    return own > limit**2 * rest
