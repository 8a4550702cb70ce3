"""A module's running figures: summed on the device, and read only when they are logged."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torchmetrics import Metric

from datamodules.errors import MetalmError
from lightning_modules import devices
from lightning_modules.training.logging import log_scalars
from lightning_modules.training.metrics import FiniteSteps, StepCounts

STAGES = ("train", "val", "test")
# fp16's scale starts at 2^16 and is halved at each skipped step. After this many, no scale is going to help.
_MOST_SKIPPED = 32


class _Tee:
    """Passes each call on to two metrics."""

    def __init__(self, *metrics: Any) -> None:
        self._metrics = metrics

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: [getattr(metric, method)(*arguments) for metric in self._metrics]


class Scoreboard(nn.Module):
    """A metric for each stage, and a watch for losses and gradients that are not finite."""

    def __init__(self, make_metric: Callable[[], Metric]) -> None:
        super().__init__()
        # `train` is a method of every module, and so cannot be a key.
        self._metrics = nn.ModuleDict({f"{stage}_": make_metric() for stage in STAGES})
        self._finite = FiniteSteps()
        self._sets: dict[str, Metric] = {}  # Named validation sets, during a pass.
        # Stays on the host, outside the module's tree, because copying a metric on XLA would compile a graph.
        self._blank = {"val": make_metric()}
        self._running_set: str | None = None
        # None if there has been a batch since they were read.
        self._counts: StepCounts | None = StepCounts(healthy=True, steps=0, skipped=0)
        self._training_device = torch.device("cpu")
        self._first_step = 0
        self._learning_rate = 0.0
        self._gradient_norm: Tensor | None = None

    def __getitem__(self, stage: str) -> Any:
        metric = self._metrics[f"{stage}_"]
        if stage == "val" and self._running_set:
            return _Tee(metric, self._sets[self._running_set])
        return metric

    def __setitem__(self, stage: str, metric: Metric) -> None:
        """`metric` is new, and on the host."""
        self._blank[stage] = metric.clone()
        self._metrics[f"{stage}_"] = metric.to(self._finite.device)

    def start_training(self, step: int) -> None:
        self._first_step = step
        self._finite.reset()
        self._counts = StepCounts(healthy=True, steps=0, skipped=0)
        self._training_device = self._finite.device
        self["train"].reset()

    def start_validation(self, set_names: Sequence[str]) -> None:
        self["val"].reset()  # An interrupted pass leaves its sums.
        self._sets = {name: self._blank["val"].clone().to(self._finite.device) for name in set_names}

    @contextlib.contextmanager
    def also_for(self, set_name: str | None) -> Iterator[None]:
        """Meanwhile, what is added to the validation metric is added to this set's too."""
        self._running_set = set_name if set_name in self._sets else None
        try:
            yield
        finally:
            self._running_set = None

    def note_loss(self, loss: Tensor) -> None:
        self._finite.update(loss, ends_step=False)
        self._counts = None

    def note_step(self, learning_rate: float, gradient_norm: Tensor, may_overflow: bool) -> None:
        """Under fp16 an infinite gradient is how the scaler finds its scale, and that step is skipped."""
        self._finite.update(gradient_norm, ends_step=True, may_overflow=may_overflow)
        self._counts = None
        self._learning_rate = learning_rate
        self._gradient_norm = gradient_norm

    def _read_counts(self) -> StepCounts:
        """The counts over all ranks. They are cached, so that one rank alone may export after a fit."""
        if self._counts is None:
            # After an interrupted fit the module is back on the host, whose tensors NCCL does not take.
            if self._finite.device != self._training_device:
                self._finite.to(self._training_device)
            self._counts = self._finite.compute()
        return self._counts

    def require_finite(self) -> None:
        counts = self._read_counts()
        if not counts.healthy:
            raise MetalmError(
                f"The loss or its gradient was not finite at step {self._first_step + counts.steps + 1}, so the run "
                "stops, and its checkpoints stay as they were.\n"
                "Lower model.learning_rate, or use bf16-mixed or 32-true precision."
            )
        if counts.skipped >= _MOST_SKIPPED:
            raise MetalmError(
                f"The gradient has overflowed fp16 in each of the last {counts.skipped} steps, however the loss was "
                "scaled, so the run stops, and its checkpoints stay as they were.\n"
                "Use bf16-mixed or 32-true precision."
            )

    def end_training(self) -> None:
        self.require_finite()
        counts = self._read_counts()
        if counts.steps > 0 and counts.skipped == counts.steps:
            rank_zero_warn(
                f"The gradient overflowed fp16 in all {counts.steps} steps, so no weight has changed. "
                "Train for longer, or use bf16-mixed or 32-true precision."
            )

    def log_training(self, trainer: L.Trainer) -> None:
        if self._gradient_norm is None:
            return
        self.require_finite()
        figures = self._take("train")
        figures["train/learning_rate"] = self._learning_rate
        figures["train/grad_norm"] = self._gradient_norm.cpu().item()
        log_scalars(trainer, figures)

    def log_evaluation(self, module: L.LightningModule, stage: str) -> None:
        has_ranks = module.trainer.world_size > 1
        figures = self._take(stage)
        for set_name, metric in self._sets.items():
            if metric.update_called:
                figures |= {f"{stage}/{set_name}/{name}": value for name, value in metric.compute().items()}
        self._sets = {}
        for name, value in figures.items():
            tensor = torch.tensor(value, dtype=devices.sum_dtype(module.device))
            if has_ranks:
                tensor = tensor.to(module.device)
            # Every rank has the same value, and the maximum leaves it exact.
            module.log(name, tensor, reduce_fx="max", sync_dist=has_ranks, batch_size=1)

    def _take(self, stage: str) -> dict[str, float]:
        if not self[stage].update_called:
            return {}  # A subclass has a step of its own.
        figures = {f"{stage}/{name}": value for name, value in self[stage].compute().items()}
        self[stage].reset()
        return figures
