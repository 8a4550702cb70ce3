"""A module's running figures: summed on the device, and read only when they are logged."""

from collections.abc import Callable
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


class Scoreboard(nn.Module):
    """A metric for each stage, and a watch for losses and gradients that are not finite."""

    def __init__(self, make_metric: Callable[[str], Metric]) -> None:
        super().__init__()
        # `train` is a method of every module, and so cannot be a key.
        self._metrics = nn.ModuleDict({f"{stage}_": make_metric(stage) for stage in STAGES})
        self._finite = FiniteSteps()
        self._first_step = 0
        self._learning_rate = 0.0
        self._gradient_norm: Tensor | None = None

    def __getitem__(self, stage: str) -> Any:
        return self._metrics[f"{stage}_"]

    def __setitem__(self, stage: str, metric: Metric) -> None:
        self._metrics[f"{stage}_"] = metric

    def start_training(self, step: int) -> None:
        self._first_step = step
        self._finite.reset()
        self["train"].reset()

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
        for name, value in self._take(stage).items():
            tensor = torch.tensor(value, dtype=devices.sum_dtype(module.device))
            if has_ranks:
                tensor = tensor.to(module.device)
            # Every rank has the same value, and the maximum leaves it exact.
            module.log(name, tensor, reduce_fx="max", sync_dist=has_ranks, batch_size=1)

    def _take(self, stage: str) -> dict[str, float]:
        figures = {f"{stage}/{name}": value for name, value in self[stage].compute().items()}
        self[stage].reset()
        return figures
