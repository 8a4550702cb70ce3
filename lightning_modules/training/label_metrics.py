"""Metrics of classes and of numbers, which do not depend on how the data was batched."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_modules.readback import readable
from lightning_modules.training.metrics import SumMetric


class ClassMetrics(SumMetric):
    """Accuracy, F1 and Matthews' correlation. F1 is that of the class `positive`, or else the mean over classes."""

    def __init__(self, names: Sequence[str], classes: int, positive: int | None) -> None:
        super().__init__(sums=1, counts=0)
        self._names = names
        self._positive = positive
        # For each class, its true, predicted and right examples.
        self.add_state("counts", torch.zeros(3, classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, losses: Tensor, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        """`logits` are [examples, classes], and the others [examples]."""
        classes = torch.arange(logits.shape[-1], device=logits.device)
        true = (labels[:, None] == classes) & scored[:, None]
        predicted = (logits.argmax(dim=-1)[:, None] == classes) & scored[:, None]
        self.add([losses.sum()], [true.sum(dim=0), predicted.sum(dim=0), (true & predicted).sum(dim=0)])

    def compute(self) -> dict[str, float]:
        (loss,), counts = self.read()
        true, predicted, right = np.array(counts, np.float64)
        total = true.sum()
        seen = true + predicted > 0
        f1 = 2 * right / np.maximum(true + predicted, 1)
        spread = math.sqrt((total**2 - true @ true) * (total**2 - predicted @ predicted))
        figures = {
            "accuracy": right.sum() / max(total, 1),
            "f1": f1[seen].sum() / max(seen.sum(), 1) if self._positive is None else f1[self._positive],
            "matthews": (right.sum() * total - true @ predicted) / spread if spread else 0.0,
        }
        return {"loss": loss / max(total, 1)} | {name: float(figures[name]) for name in self._names}


class LabelSetMetrics(SumMetric):
    """For several labels: the share of examples with exactly theirs, and F1 as the mean over classes and pooled."""

    def __init__(self, names: Sequence[str], classes: int) -> None:
        # The examples, the exact ones, and for each class its true, predicted and right examples.
        super().__init__(sums=1, counts=2 + 3 * classes)
        self._names = names

    def update(self, losses: Tensor, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        """`logits` and `labels` are [examples, classes], and the others [examples]."""
        true = (labels > 0) & scored[:, None]
        predicted = (logits > 0) & scored[:, None]
        exact = (true == predicted).all(dim=1) & scored
        columns = torch.cat([scored[:, None], exact[:, None], true, predicted, true & predicted], dim=1)
        self.add([losses.sum()], columns.sum(dim=0).unbind())

    def compute(self) -> dict[str, float]:
        (loss,), (examples, exact, *counts) = self.read()
        true, predicted, right = np.array(counts, np.float64).reshape(3, -1)
        either = true + predicted
        figures = {
            "accuracy": exact / max(examples, 1),
            "f1": (2 * right / np.maximum(either, 1)).sum() / max(np.count_nonzero(either), 1),
            "micro_f1": 2 * right.sum() / max(either.sum(), 1),
        }
        return {"loss": loss / max(examples, 1)} | {name: float(figures[name]) for name in self._names}


class RegressionMetrics(SumMetric):
    """The mean squared error. The correlations need every prediction, which is kept only if they are named."""

    pairs: list[Tensor] | Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(sums=1, counts=1)
        self._names = names
        if names:
            self.add_state("pairs", [], dist_reduce_fx="cat")

    def update(self, losses: Tensor, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        self.add([losses.sum()], [scored.sum()])
        if self._names and isinstance(self.pairs, list):
            self.pairs.append(readable(torch.stack([logits[:, 0].detach(), labels.float(), scored.float()], dim=1)))

    def compute(self) -> dict[str, float]:
        from scipy.stats import rankdata

        (loss,), (count,) = self.read()
        figures = {"loss": loss / max(count, 1)}
        if not self._names or not count:
            return figures
        # Joined on the host, where a new length compiles nothing.
        parts = self.pairs if isinstance(self.pairs, list) else [self.pairs]
        rows = torch.cat([part.cpu() for part in parts]).double().numpy()
        _, _, scored = rows.T
        predicted, true, _ = rows[scored > 0].T
        found = {"pearson": _pearson(predicted, true), "spearman": _pearson(rankdata(predicted), rankdata(true))}
        return figures | {name: found[name] for name in self._names}


def _pearson(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if one.std() and other.std() else 0.0
