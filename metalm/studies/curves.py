"""Validation loss against the text tokens trained on."""

from collections.abc import Sequence
from typing import Any

import lightning as L
import numpy as np

from metalm.reports.statistics import Interval, over_seeds

Curve = Sequence[Sequence[float]]  # Points of (tokens, loss).
CURVE_STATE = "_Curve"  # CurveRecorder's key among a checkpoint's callbacks. Stored checkpoints depend on it.


class CurveRecorder(L.Callback):
    """Records a point at each validation, and keeps the points in the run's checkpoints."""

    state_key = CURVE_STATE

    def __init__(self) -> None:
        self._points: list[list[float]] = []

    def on_validation_end(self, trainer: Any, pl_module: L.LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        tokens = trainer.datamodule.cursor.text_tokens
        earlier = [point for point in self._points if point[0] < tokens]
        self._points = [*earlier, [tokens, float(trainer.callback_metrics["val/loss"])]]

    def state_dict(self) -> dict[str, Any]:
        return {"points": self._points}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._points = list(state_dict["points"])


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
    """A curve minus the baseline's at the same token counts, over the range that both cover."""
    tokens, losses = np.array(curve).T
    known_tokens, known_losses = np.array(baseline).T
    differences = losses - np.interp(tokens, known_tokens, known_losses, left=np.nan, right=np.nan)
    return np.stack([tokens, differences], axis=1)[~np.isnan(differences)].tolist()


def mean_curve(curves: Sequence[Curve]) -> list[tuple[float, Interval]]:
    """For each point that all seeds have: the mean of their token counts, which differ a little, and their loss."""
    # Counted from the end, since a run that branched from another may lack the first points.
    shared = min(map(len, curves))
    means = []
    for index in range(-shared, 0):
        tokens, losses = np.array([curve[index] for curve in curves]).T
        means.append((float(tokens.mean()), over_seeds(losses)))
    return means
