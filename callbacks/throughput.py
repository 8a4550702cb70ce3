"""How fast a run trains, counted in text tokens."""

import os
import time
import warnings
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch import nn

from datamodules.trainer_view import device_count
from lightning_modules import devices
from lightning_modules.metrics import log_scalars, logs_now


@dataclass
class _Totals:
    """Summed over some batches."""

    text_tokens: int = 0
    padding: int = 0
    positions: int = 0
    seconds: float = 0.0
    seconds_waiting: float = 0.0


class Throughput(L.Callback):
    """Log useful tokens a second, padding, data wait, peak memory and, where the device's peak is known, MFU.

    Useful tokens are text tokens, over all ranks. Time spent validating is left out.

    Example:
        ```python
        trainer = lightning.Trainer(callbacks=[metalm.Throughput()])  # `metalm.Trainer` adds it by itself.
        ```

    Args:
        warmup_steps: Steps left out of the rates, because they compile and allocate.
        peak_flops: One device's peak FLOP/s, where it is not known to Lightning.
    """

    def __init__(self, warmup_steps: int = 2, peak_flops: float | None = None) -> None:
        self.warmup_steps = warmup_steps
        self.peak_flops = peak_flops

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._recent = _Totals()
        self._overall = _Totals()
        self._warm_after = trainer.global_step + self.warmup_steps
        self._mark = time.perf_counter()
        self._waited = 0.0
        self._warm = False
        self._peak = device_count(trainer) * (self.peak_flops or _known_peak(trainer) or 0)
        self._flops_per_token = flops_per_token(pl_module)
        devices.reset_peak_memory(pl_module.device)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._mark = time.perf_counter()

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._waited = time.perf_counter() - self._mark
        if not self._warm and trainer.global_step >= self._warm_after:
            self._warm = True
            self._recent = _Totals()

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        info = getattr(batch, "info", None)
        if info is None:
            return
        now = time.perf_counter()
        self._recent.text_tokens += info.text_tokens
        self._recent.padding += info.padding
        self._recent.positions += info.positions
        self._recent.seconds += now - self._mark
        self._recent.seconds_waiting += self._waited
        self._mark = now
        if logs_now(trainer, batch_idx):
            self._log(trainer, pl_module.device)

    def _log(self, trainer: L.Trainer, device: torch.device) -> None:
        recent = self._recent
        self._recent = _Totals()
        if trainer.world_size > 1:
            counts = torch.tensor([recent.text_tokens, recent.padding, recent.positions], device=device)
            summed = trainer.strategy.reduce(counts, reduce_op="sum")
            recent.text_tokens, recent.padding, recent.positions = summed.tolist()
        figures = {
            "padding_share": recent.padding / recent.positions,
            "data_wait_share": recent.seconds_waiting / recent.seconds,
            "peak_memory_gb": devices.peak_memory(device) / 1e9,
        }
        if self._warm:
            self._overall.text_tokens += recent.text_tokens
            self._overall.seconds += recent.seconds
            figures["useful_tokens_per_s"] = recent.text_tokens / recent.seconds
            figures["useful_tokens_per_s_overall"] = self._overall.text_tokens / self._overall.seconds
            if self._peak:
                computed = (recent.positions - recent.padding) * self._flops_per_token
                figures["mfu"] = computed / recent.seconds / self._peak
        log_scalars(trainer, {f"throughput/{name}": float(value) for name, value in figures.items()})


def flops_per_token(module: nn.Module) -> float:
    """Of the matrix products with weights: 2 forward, 2 backward, and 2 more for a weight that is trained."""
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim > 1]
    flops = sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in weights)
    # A token of an encoder-decoder passes through one of its two stacks.
    config = getattr(getattr(module, "model", None), "config", None)
    return flops / 2 if getattr(config, "is_encoder_decoder", False) else flops


def _known_peak(trainer: L.Trainer) -> float | None:
    device = trainer.strategy.root_device
    precision = str(trainer.precision)
    # Asking an XLA backend that is no TPU for its type would go to the cloud's metadata server.
    if device.type != "cuda" and not (device.type == "xla" and os.environ.get("PJRT_DEVICE") == "TPU"):
        return None
    dtype = torch.float32
    if "bf16" in precision:
        dtype = torch.bfloat16
    elif "16" in precision:
        dtype = torch.float16
    with warnings.catch_warnings(action="ignore"):
        try:
            return get_available_flops(device, dtype)
        except (KeyError, OSError, ValueError):
            return None
