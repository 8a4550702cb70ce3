"""TPUs, and any other PJRT backend of torch_xla, as a Lightning accelerator."""

import os
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.accelerators import XLAAccelerator
from lightning.pytorch.strategies import Strategy

from datamodules.errors import MetalmError
from lightning_modules.devices import xla_memory
from metalm.accelerators.xla import runtime as xla_runtime
from metalm.accelerators.xla.precision import precision_plugin
from metalm.accelerators.xla.strategy import PJRTStrategy


class PJRTAccelerator(XLAAccelerator):
    """The devices of the backend that `PJRT_DEVICE` names. Lightning's own accelerator sees only TPU chips."""

    device_type = "xla"

    def __init__(self) -> None:
        xla_runtime.require_torch_xla()
        super().__init__()

    @staticmethod
    def is_available() -> bool:  # type: ignore[override]
        return xla_runtime.torch_xla_is_installed()

    @staticmethod
    def auto_device_count() -> int:  # type: ignore[override]
        return xla_runtime.count_devices()

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """The indices of one device or of all: an SPMD mesh cannot leave a device out."""
        count = xla_runtime.count_devices()
        everything = list(range(count))
        text = str(devices).strip()
        if isinstance(devices, list | tuple):
            text = ",".join(map(str, devices)) + ","  # The last comma tells the index "1," from the count "1".
        if text in ("auto", "-1", str(count)):
            return everything
        if text == "1":
            return [0]
        parts = [part.strip() for part in text.split(",") if part.strip()]
        if "," in text and all(part.isdecimal() for part in parts):
            indices = sorted(map(int, parts))
            if indices == everything or (len(indices) == 1 and indices[0] < count):
                return indices
        raise MetalmError(
            f"devices={devices!r} cannot be used: XLA has {count} here, and runs on one of them or on all. "
            "Set devices=1 or devices=auto; on XLA's CPU backend, CPU_NUM_DEVICES sets how many there are."
        )

    @staticmethod
    def get_parallel_devices(devices: int | list[int]) -> list[torch.device]:
        return [torch.device("xla", index) for index in PJRTAccelerator.parse_devices(devices)]

    def setup(self, trainer: Trainer) -> None:
        if not isinstance(trainer.strategy, PJRTStrategy):
            raise MetalmError(
                f"{type(trainer.strategy).__name__} unties weights and lets graphs grow across batches. "
                "Pass strategy=PJRTStrategy() with this accelerator, or use metalm.Trainer."
            )

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return dict(xla_memory())


def xla_arguments(
    accelerator: str, devices: int | str | list[int], strategy: str | Strategy, precision: str | int | None
) -> dict[str, Any]:
    """The arguments of `lightning.Trainer` that run on XLA.

    Args:
        accelerator: `tpu`, which insists on a TPU, or `xla`, which takes the backend that `PJRT_DEVICE` names.
        devices: One device or all of them.
        strategy: `auto` or `ddp` keeps a copy of the weights on each device, and `fsdp` shards them.
        precision: `32-true` (the default), `bf16-mixed` or `bf16-true`.
    """
    if not isinstance(strategy, PJRTStrategy) and strategy not in ("auto", "ddp", "fsdp"):
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        raise MetalmError(f"strategy={name} does not run on XLA. Use auto or ddp (data parallel), or fsdp (sharded).")
    plugin = precision_plugin(precision)
    if accelerator == "tpu":
        _require_tpu()
    return {
        "accelerator": PJRTAccelerator(),
        "strategy": strategy if isinstance(strategy, PJRTStrategy) else PJRTStrategy(shard_weights=strategy == "fsdp"),
        "devices": PJRTAccelerator.parse_devices(devices),
        "plugins": [plugin],
        # Lightning refuses a precision beside a precision plugin.
        "precision": None,
    }


def _require_tpu() -> None:
    if xla_runtime.count_tpu_chips() == 0:
        raise MetalmError(
            f"accelerator=tpu, but this machine has no TPU on its PCI bus ({xla_runtime.installed_versions()}). "
            "In a notebook, choose a TPU runtime. To rehearse, set accelerator=xla and PJRT_DEVICE=CPU."
        )
    # Left unset, torch_xla would fall back to its CPU backend when libtpu is missing.
    backend = os.environ.setdefault("PJRT_DEVICE", "TPU")
    if backend != "TPU":
        raise MetalmError(f"accelerator=tpu, but PJRT_DEVICE={backend}. Set PJRT_DEVICE=TPU, or accelerator=xla.")
