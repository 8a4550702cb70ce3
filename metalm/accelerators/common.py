"""What the devices' accelerators and strategies share: the `devices` setting, mixed precision, and tied weights."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal

from lightning import LightningModule
from lightning.fabric.utilities.types import Optimizable
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import GradClipAlgorithmType, find_shared_parameters, set_shared_parameters
from torch import Tensor, nn
from torch.optim import Optimizer

from datamodules.errors import MetalmError
from datamodules.lightning_internals import run_pre_step_hooks
from lightning_modules.saving.archive import tensor_identity

Devices = int | str | Sequence[int]


def device_indices(devices: Devices, visible: int, label: str) -> list[int]:
    """The devices that a setting names, in Lightning's spellings: a count, a list, "0,1", -1 or "auto".

    >>> device_indices(2, visible=4, label="GPU"), device_indices("3,", visible=4, label="GPU")
    ([0, 1], [3])
    """
    indices = _parse(devices, visible)
    if not indices or min(indices) < 0 or len(set(indices)) < len(indices):
        raise MetalmError(
            f"trainer.devices={devices!r} is not valid. Give a count, a list of distinct indices, or auto."
        )
    if max(indices) >= visible:
        raise MetalmError(
            f"trainer.devices={devices!r} needs {label} {max(indices)}, but this machine shows {visible}, counted "
            f"from 0. Set trainer.devices={visible} or auto."
        )
    return indices


def _parse(devices: Devices, visible: int) -> list[int]:
    if devices in ("auto", -1, "-1"):
        return list(range(visible))
    try:
        if isinstance(devices, str) and "," in devices:
            return [int(part) for part in devices.split(",") if part.strip()]
        if isinstance(devices, int | str):
            return list(range(int(devices)))
        return [int(index) for index in devices]
    except (TypeError, ValueError):
        return []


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


def map_tensors(state: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Copy nested dicts, lists and tuples with each tensor converted. Tied tensors are converted once and stay tied.

    >>> import torch
    >>> map_tensors({"step": 3, "moments": [torch.ones(1)]}, torch.neg)
    {'step': 3, 'moments': [tensor([-1.])]}
    """
    converted: dict[Hashable, Tensor] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            key = tensor_identity(value)
            if key not in converted:
                converted[key] = convert(value)
            return converted[key]
        if isinstance(value, dict):
            # A shallow copy keeps the dict's class and a state dict's `_metadata`.
            result = copy.copy(value)
            result.update({name: visit(item) for name, item in value.items()})
            return result
        if type(value) in (list, tuple):
            return type(value)(visit(item) for item in value)
        return value

    return visit(state)


@contextlib.contextmanager
def keeping_ties(module: nn.Module | None) -> Iterator[None]:
    """A move to or from XLA or an MLU makes a new parameter for each name, so tied weights come apart."""
    tied = [] if module is None else find_shared_parameters(module)
    try:
        yield
    finally:
        if module is not None:
            set_shared_parameters(module, tied)
