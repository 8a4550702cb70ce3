"""Training on one MLU, or on several with DDP over CNCL."""

from typing import Any

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.fabric.utilities.types import ReduceOp
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from callbacks.checkpointing.writers import AtomicCheckpointIO
from lightning_modules.lightning_internals import HookedDDPStrategy
from metalm.accelerators.mlu.accelerator import MLUPrecision
from metalm.accelerators.mlu.runtime import mlu_backend
from metalm.accelerators.tensors import keeping_ties, map_tensors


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
