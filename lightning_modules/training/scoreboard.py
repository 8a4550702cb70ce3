"""A module's running figures: summed on the device, and read only when they are logged."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from datamodules.errors import MetalmError
from lightning_modules import devices
from lightning_modules.training.logging import log_scalars
from lightning_modules.training.metrics import FiniteSteps

STAGES = ("train", "val", "test")


class _Both:
    """Passes each call on to two metrics."""

    def __init__(self, *metrics: Any) -> None:
        self._metrics = metrics

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: [getattr(metric, method)(*arguments) for metric in self._metrics]


class Scoreboard(nn.Module):
    """A metric for each stage, and a watch for losses and gradients that are not finite."""

    def __init__(self, make_metric: Callable[[str], Metric]) -> None:
        super().__init__()
        # `train` is a method of every module, and so cannot be a key.
        self._metrics = nn.ModuleDict({f"{stage}_": make_metric(stage) for stage in STAGES})
        self._finite = FiniteSteps()
        self._sets: dict[str, Metric] = {}  # Named validation sets, during a pass.
        # Stays on the host, outside the module's tree, because copying a metric on XLA would compile a graph.
        self._blank = {"val": make_metric("val")}
        self._running_set: str | None = None
        self._first_step = 0
        self._learning_rate = 0.0
        self._gradient_norm: Tensor | None = None

    def __getitem__(self, stage: str) -> Any:
        metric = self._metrics[f"{stage}_"]
        return _Both(metric, self._sets[self._running_set]) if stage == "val" and self._running_set else metric

    def __setitem__(self, stage: str, metric: Metric) -> None:
        """`metric` is new, and on the host."""
        self._blank[stage] = metric.clone()
        self._metrics[f"{stage}_"] = metric.to(self._finite.device)

    def start_training(self, step: int) -> None:
        self._first_step = step
        self._finite.reset()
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

    def note_step(self, learning_rate: float, gradient_norm: Tensor, may_overflow: bool) -> None:
        """Under fp16 an infinite gradient is how the scaler finds its scale, and that step is skipped."""
        self._finite.update(torch.zeros_like(gradient_norm) if may_overflow else gradient_norm, ends_step=True)
        self._learning_rate = learning_rate
        self._gradient_norm = gradient_norm

    def require_finite(self) -> None:
        good_steps = self._finite.compute() if self._finite.update_called else None
        if good_steps is not None:
            raise MetalmError(
                f"The loss or its gradient was not finite at step {self._first_step + good_steps + 1}, so the run "
                "stops, and its checkpoints stay as they were.\n"
                "Lower model.learning_rate, or use bf16-mixed or 32-true precision."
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
