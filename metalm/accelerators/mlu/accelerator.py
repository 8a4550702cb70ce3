"""Cambricon MLUs, through torch_mlu: the accelerator and its mixed precision."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from datamodules.errors import MetalmError
from metalm.accelerators.indices import device_indices
from metalm.accelerators.mlu.runtime import mlu_backend, torch_mlu_is_installed
from metalm.accelerators.precision import AutocastPrecision, MixedName


class MLUAccelerator(Accelerator):
    """Cambricon MLUs. Under the stock Trainer, pair it with `SingleMLUStrategy` or `MLUDDPStrategy`."""

    device_type = "mlu"

    def __init__(self) -> None:
        if not mlu_backend().is_available():
            raise MetalmError(
                "torch_mlu finds no MLU. Check the driver with cnmon, check MLU_VISIBLE_DEVICES, "
                "or set trainer.accelerator=cpu."
            )

    def setup_device(self, device: torch.device) -> None:
        # Given one device of a type that it does not know, Lightning picks a CPU strategy and says nothing.
        if device.type != self.device_type:
            raise MetalmError(
                f"The accelerator is an MLU, but the strategy would run on {device}. "
                "Use metalm.Trainer, or pass strategy=SingleMLUStrategy()."
            )
        mlu_backend().set_device(device)

    def setup(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        precision = trainer.precision_plugin
        if type(strategy) is DDPStrategy:
            raise MetalmError(
                "Lightning's DDP strategy needs CUDA streams. Use metalm.Trainer, or pass strategy=MLUDDPStrategy()."
            )
        if isinstance(precision, MixedPrecision) and precision.device != self.device_type:
            raise MetalmError(
                f"{precision.precision} would autocast for {precision.device} and leave the MLU in fp32. "
                f"Use metalm.Trainer, or pass plugins=MLUPrecision({precision.precision!r})."
            )
        if precision.precision == "64-true":
            raise MetalmError("An MLU computes float64 as float32. Set trainer.precision=32-true.")

    def teardown(self) -> None:
        mlu_backend().empty_cache()

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return dict(mlu_backend().memory_stats(device))

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        return device_indices(devices, MLUAccelerator.auto_device_count(), "MLU")

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("mlu", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return int(mlu_backend().device_count())

    @staticmethod
    def is_available() -> bool:
        return torch_mlu_is_installed() and bool(mlu_backend().is_available())

    @staticmethod
    def name() -> str:
        return "mlu"


class MLUPrecision(AutocastPrecision):
    """Mixed precision on an MLU.

    Args:
        precision: `16-mixed`, which scales the loss with torch_mlu's own scaler, or `bf16-mixed`.
    """

    def __init__(self, precision: MixedName) -> None:
        if precision == "bf16-mixed":
            require_mlu_bf16()
        scaler = mlu_backend().amp.GradScaler() if precision == "16-mixed" else None
        super().__init__(precision, "mlu", scaler)


def require_mlu_bf16() -> None:
    # torch.autocast would only warn, and run in fp32.
    if not mlu_backend().is_bf16_supported():
        raise MetalmError("This MLU has no bfloat16. Set trainer.precision=16-mixed or 32-true.")
