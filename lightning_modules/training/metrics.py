"""Metrics as sums, which stay on the device and do not depend on how the data was batched."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_modules.devices import needs_fixed_shapes, sum_dtype


class SumMetric(Metric):
    """Keeps float `sums` and integer `counts`. A subclass adds to them, and makes ratios of them on the host."""

    full_state_update = False
    sums: Tensor
    counts: Tensor

    def __init__(self, sums: int, counts: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(sums), dist_reduce_fx="sum")
        self.add_state("counts", torch.zeros(counts, dtype=torch.int64), dist_reduce_fx="sum")

    def add(self, sums: Sequence[Tensor], counts: Sequence[Tensor]) -> None:
        self.sums = self.sums + torch.stack(list(sums)).detach().to(sum_dtype(self.sums.device))
        self.counts = self.counts + torch.stack(list(counts))

    def reset(self) -> None:
        super().reset()
        device = self.sums.device
        if needs_fixed_shapes(device):
            # Sent from the host. Copying the zeros on the device is one more graph, first met at the first logged step.
            self.sums = torch.zeros(self.sums.shape, dtype=self.sums.dtype).to(device)
            self.counts = torch.zeros(self.counts.shape, dtype=self.counts.dtype).to(device)

    def read(self) -> tuple[list[float], list[int]]:
        return self.sums.cpu().tolist(), self.counts.cpu().tolist()


class LanguageModelMetrics(SumMetric):
    """Loss, perplexity and bits per byte over text tokens alone."""

    def __init__(self) -> None:
        super().__init__(sums=1, counts=2)

    def update(self, losses: Tensor, scored: Tensor, text_bytes: Tensor) -> None:
        # Weight instead of index: a boolean index has a data-dependent shape, and XLA would recompile.
        self.add([(losses * scored).sum()], [scored.sum(), text_bytes.sum()])

    def compute(self) -> dict[str, float]:
        (loss,), (tokens, text_bytes) = self.read()
        return language_model_figures(loss, tokens, text_bytes)


def language_model_figures(loss: float, tokens: int, size: int) -> dict[str, float]:
    """From a summed loss in nats, its tokens, and their UTF-8 bytes."""
    mean = loss / max(tokens, 1)
    bits_per_byte = loss / math.log(2) / max(size, 1)
    return {"loss": mean, "perplexity": math.exp(min(mean, 80)), "bits_per_byte": bits_per_byte, "tokens": tokens}


class StepCounts(NamedTuple):
    healthy: bool  # Whether every loss and gradient has been finite, but for the gradients of skipped steps.
    steps: int  # The steps before the first with a non-finite loss or gradient.
    skipped: int  # How many of the latest steps, in a row, fp16's scaler left out.


class FiniteSteps(Metric):
    """Counts optimizer steps up to the first with a non-finite loss or gradient, without reading from the device."""

    full_state_update = False
    healthy: Tensor
    steps: Tensor
    skipped: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("healthy", torch.ones(1, dtype=torch.int64), dist_reduce_fx="min")
        self.add_state("steps", torch.zeros(1, dtype=torch.int64), dist_reduce_fx="min")
        self.add_state("skipped", torch.zeros(1, dtype=torch.int64), dist_reduce_fx="max")

    def update(self, value: Tensor, ends_step: bool, may_overflow: bool = False) -> None:
        # Products instead of `if`, which would read from the device.
        is_finite = value.detach().isfinite()
        if may_overflow:
            self.skipped = (self.skipped + 1) * ~is_finite
        else:
            self.healthy = self.healthy * is_finite
        if ends_step:
            self.steps = self.steps + self.healthy

    def compute(self) -> StepCounts:
        healthy, steps, skipped = (count.cpu().item() for count in (self.healthy, self.steps, self.skipped))
        return StepCounts(bool(healthy), int(steps), int(skipped))
