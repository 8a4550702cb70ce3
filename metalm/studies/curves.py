"""Validation loss against the text tokens trained on."""

from collections.abc import Sequence

import numpy as np

from metalm.reports.statistics import Interval, over_seeds

Curve = Sequence[Sequence[float]]  # Points of (tokens, loss).


def tokens_to_reach(curve: Curve, loss: float) -> float | None:
    """Where a curve first gets down to `loss`, along a straight line between its points."""
    for index, (tokens, reached) in enumerate(curve):
        if reached <= loss:
            if index == 0:
                return tokens
            earlier_tokens, earlier = curve[index - 1]
            return earlier_tokens + (tokens - earlier_tokens) * (earlier - loss) / (earlier - reached)
    return None


def relative_to(curve: Curve, baseline: Curve) -> Curve:
    """A curve less the baseline's at the same tokens, as far as both go."""
    tokens, losses = np.array(curve).T
    known_tokens, known_losses = np.array(baseline).T
    differences = losses - np.interp(tokens, known_tokens, known_losses, left=np.nan, right=np.nan)
    return np.stack([tokens, differences], axis=1)[~np.isnan(differences)].tolist()


def mean_curve(curves: Sequence[Curve]) -> list[tuple[float, Interval]]:
    """The seeds' mean and its interval at each point that all have. Seeds differ a little in the tokens by then."""
    points = [np.array(at_one_step) for at_one_step in zip(*curves, strict=False)]
    return [(float(point[:, 0].mean()), over_seeds(point[:, 1])) for point in points]
