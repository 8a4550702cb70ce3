"""Mixed precision that runs on the device it was asked for."""

from collections.abc import Callable
from typing import Any, Literal

from lightning import LightningModule
from lightning.fabric.utilities.types import Optimizable
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.optim import Optimizer

from lightning_modules.lightning_internals import run_pre_step_hooks

MixedName = Literal["16-mixed", "bf16-mixed"]


class AutocastPrecision(MixedPrecision):
    """Lightning's mixed precision, except that fp16 gradients are unscaled before any hook sees them.

    Lightning leaves the unscaling to a fused optimizer. It then has to refuse clipping, and a logged gradient norm is
    too large by the loss scale.
    """

    unscales_first = True

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizable, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if self.scaler is None:
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        if closure() is None and model.automatic_optimization:
            # The step was skipped, so there are no gradients for the scaler to check.
            return None
        self.scaler.unscale_(optimizer)  # type: ignore[arg-type]
        run_pre_step_hooks(self, model, optimizer)
        output = self.scaler.step(optimizer, **kwargs)  # type: ignore[arg-type]
        self.scaler.update()
        return output

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        Precision.clip_gradients(self, optimizer, clip_val, gradient_clip_algorithm)
