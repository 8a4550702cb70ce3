"""Cambricon MLUs, through torch_mlu: the accelerator, its mixed precision, and its two strategies."""

from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.seed import reset_seed
from lightning.fabric.utilities.types import ReduceOp
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from callbacks.checkpointing.writers import AtomicCheckpointIO
from datamodules.errors import MetalmError
from datamodules.lightning_internals import HookedDDPStrategy
from metalm.accelerators.common import AutocastPrecision, MixedName, device_indices, keeping_ties, map_tensors
from metalm.accelerators.runtimes import mlu_backend, torch_mlu_is_installed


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


class _MLUStrategy(Strategy):
    """What both strategies correct in Lightning's handling of a device that is not CUDA."""

    _rng_state_before_sanity_check: Tensor | None = None

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # The stock Trainer turns `precision="16-mixed"` into a plugin for CUDA, which does nothing on an MLU.
        if type(plugin) is MixedPrecision and plugin.device == "cuda":
            plugin = MLUPrecision(plugin.precision)  # type: ignore[arg-type]
        Strategy.precision_plugin.fset(self, plugin)  # type: ignore[attr-defined]

    def model_to_device(self) -> None:
        with keeping_ties(self.lightning_module):
            super().model_to_device()  # type: ignore[safe-super]

    def teardown(self) -> None:
        with keeping_ties(self.lightning_module):
            super().teardown()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        # A file with MLU tensors in it cannot be opened without torch_mlu. Our writer moves them one at a time.
        if self.is_global_zero and not isinstance(self.checkpoint_io, AtomicCheckpointIO):
            checkpoint = map_tensors(checkpoint, Tensor.cpu)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def on_validation_start(self) -> None:
        # Lightning puts the CPU's and CUDA's generators back after the sanity check, and no others.
        if self.lightning_module is not None and self.lightning_module.trainer.sanity_checking:
            self._rng_state_before_sanity_check = mlu_backend().get_rng_state(self.root_device)

    def on_validation_end(self) -> None:
        if self._rng_state_before_sanity_check is not None:
            mlu_backend().set_rng_state(self._rng_state_before_sanity_check, self.root_device)
            self._rng_state_before_sanity_check = None


class SingleMLUStrategy(_MLUStrategy, SingleDeviceStrategy):
    """Train on one MLU.

    Args:
        device: The MLU's index.
    """

    strategy_name = "single_mlu"

    def __init__(self, device: int = 0) -> None:
        mlu_backend()  # torch does not know the device's name before this.
        super().__init__(torch.device("mlu", device))


class MLUDDPStrategy(_MLUStrategy, HookedDDPStrategy):
    """Train with a copy of the model on each MLU.

    Args:
        find_unused_parameters: Allow weights that take no part in the loss, at the cost of a graph walk per step.
    """

    strategy_name = "mlu_ddp"

    def __init__(self, find_unused_parameters: bool = False) -> None:
        mlu_backend()  # Registers cncl.
        super().__init__(
            process_group_backend="cncl", find_unused_parameters=find_unused_parameters, gradient_as_bucket_view=True
        )

    def setup_distributed(self) -> None:
        # As Lightning's, without the `device_id` that torch 2.6 takes only for CUDA. The current MLU is already set.
        reset_seed()
        self.set_world_ranks()
        self.join_process_group("cncl")

    def wrap_model(self, model: nn.Module, options: dict[str, Any]) -> DistributedDataParallel:
        # The side stream that Lightning builds DDP on, but the MLU's instead of CUDA's.
        mlu = mlu_backend()
        with mlu.stream(mlu.Stream()):
            return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **options)

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: ReduceOp | str | None = "mean") -> Tensor:
        if not isinstance(tensor, Tensor) or not torch.distributed.is_initialized():
            return tensor
        is_mean = reduce_op.lower() in ("mean", "avg") if isinstance(reduce_op, str) else reduce_op == ReduceOp.AVG
        # CNCL takes MLU tensors only, and its older releases cannot average.
        operation = "sum" if is_mean or not reduce_op else reduce_op
        result = super().reduce(tensor.to(self.root_device), group, operation)
        if is_mean:
            result = result / torch.distributed.get_world_size(group)
        # Lightning's callers rely on the reduction being in place.
        return tensor.copy_(result)
