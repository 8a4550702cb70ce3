"""Sharded training with FSDP2, on CUDA or on CPU ranks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.distributed import tensor as sharded_tensors
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer
from transformers.optimization import Adafactor

from callbacks.checkpointing.writers import AtomicCheckpointIO
from datamodules.errors import MetalmError
from lightning_modules.base import TaskModule
from lightning_modules.devices import StrategyTraits
from lightning_modules.models.deferred import deferring, is_placeholder
from lightning_modules.models.loading import blocks
from lightning_modules.saving.archive import lend_shards, with_shards
from lightning_modules.saving.checkpoint import read_index
from metalm.accelerators.common import map_tensors

LEAST_TORCH = "2.9"  # The oldest that sharding is tested on. 2.6 can neither shard on CPUs nor load a shard alone.
_COLUMN_FACTOR = "exp_avg_sq_col"  # Adafactor's statistic for each column, which every rank keeps whole.
_MIXED = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class ShardedStrategy(StrategyTraits, DDPStrategy):
    """Split weights, gradients and optimizer state over the ranks. Checkpoints are those of a single device.

    Each transformer block is gathered only while it runs. The rest, with the embeddings and the head, is gathered for
    the whole of the module's `forward`, so every use of a weight has to happen inside that call.

    A module that is made under `trainer.init_module()` gets each block's weights only as that block is sharded.
    """

    strategy_name = "fsdp2"
    shard_weights = True
    fills_blocks = True
    lends_shards = True
    _gathers_late = False
    _writer: Callable[[dict[str, Any]], None] | None = None
    _load_when_sharded: Callable[[], None] | None = None

    def __init__(self, **kwargs: Any) -> None:
        if torch.__version__ < LEAST_TORCH:
            raise MetalmError(
                f"strategy=fsdp needs torch {LEAST_TORCH} or later, and this is {torch.__version__}. "
                "Upgrade it, or use ddp."
            )
        super().__init__(**kwargs)

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with deferring():
            yield

    def _mesh(self) -> DeviceMesh:
        return init_device_mesh(self.root_device.type, (self.world_size,))

    def setup(self, trainer: Trainer) -> None:
        module = self.lightning_module
        assert module is not None and self.accelerator is not None
        self.accelerator.setup(trainer)
        if not isinstance(module, FSDPModule):
            # Sharding takes one block at a time, so the whole model never has to fit on the host or the device.
            shard(module, self._mesh(), mixed_precision(self.precision_plugin.precision), self._materialise)
            extra_loss = getattr(type(module), "extra_loss", TaskModule.extra_loss)
            if extra_loss is not TaskModule.extra_loss:
                register_fsdp_forward_method(module, "extra_loss")  # It gathers the weights as `forward` does.
        self.model_to_device()
        if self._load_when_sharded is not None:
            load = self._load_when_sharded
            self._load_when_sharded = None
            load()
        # FSDP keeps the buffers that it gathers into, and one made in inference mode could not be trained with later.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _materialise(self, part: nn.Module) -> None:
        assert self.lightning_module is not None
        for module in self.lightning_module.modules():
            if isinstance(module, TaskModule):  # A subclass may hold another, as its teacher.
                module.deferred.fill(part)
        self.precision_plugin.convert_module(part)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            if isinstance(optimizer, Adafactor):
                _start_factors(optimizer)

    def teardown(self) -> None:
        # The shards stay where they are: their mesh is tied to the device.
        assert self.cluster_environment is not None and self.accelerator is not None
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Whole tensors on rank 0's host, and their shapes alone on the others. Every rank has to call this."""
        assert self.lightning_module is not None
        # `keep_vars` leaves tied weights as one object, so they are gathered and stored once.
        return map_tensors(self.lightning_module.state_dict(keep_vars=True), self._gather)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return map_tensors(super().optimizer_state(optimizer), self._gather)

    @contextmanager
    def saving(self, writer: Callable[[dict[str, Any]], None] | None = None) -> Iterator[None]:
        """Leave tensors sharded for our writer to gather one at a time.

        With a `writer`, every rank hands its checkpoint to that instead, and nothing is gathered.
        """
        gathered_late = self._gathers_late
        earlier_writer = self._writer
        self._writer = writer or self._writer
        self._gathers_late = self._writer is not None or isinstance(self.checkpoint_io, AtomicCheckpointIO)
        try:
            yield
        finally:
            self._gathers_late = gathered_late
            self._writer = earlier_writer

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._writer is not None:
            self._writer(checkpoint)
            return
        if self._gathers_late and not self.is_global_zero:
            lend_shards(checkpoint)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """A rank reads only its own rows, from a mapped file or from a folder of shards."""
        if not isinstance(self.checkpoint_io, AtomicCheckpointIO):
            return super().load_checkpoint(checkpoint_path, weights_only)
        index = read_index(str(checkpoint_path))
        allocate = partial(sharded_tensors.empty, device_mesh=self._mesh(), placements=[Shard(0)])
        return with_shards(index, index, str(checkpoint_path), allocate)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None
        if not isinstance(module, FSDPModule):
            # The module is whole the first time it meets a Trainer, and sharded from then on.
            self._load_when_sharded = partial(self.load_model_state_dict, checkpoint, strict)
            return
        current = module.state_dict()
        state = {
            # A placeholder stands for a frozen weight that the checkpoint left out, and that the module has by now.
            name: current[name] if is_placeholder(value) else _split_like(value, current.get(name))
            for name, value in checkpoint["state_dict"].items()
        }
        module.load_state_dict(state, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state = {
                index: {name: _split_like(value, weights[index], name) for name, value in entries.items()}
                for index, entries in saved["state"].items()
            }
            optimizer.load_state_dict(saved | {"state": state})

    def _gather(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if not isinstance(tensor, DTensor):
            return tensor.cpu()
        if self._gathers_late:
            return tensor
        whole = tensor.full_tensor()
        # A copy, because uneven shards are gathered into a padded buffer, all of which torch.save would write.
        return whole.to("cpu", copy=True) if self.is_global_zero else torch.empty_like(whole, device="meta")


def mixed_precision(precision: str) -> MixedPrecisionPolicy:
    """Weights are gathered in 16 bits, which autocast then has no need to copy. Gradients are summed in float32."""
    if precision not in _MIXED:
        return MixedPrecisionPolicy()
    # Inputs stay as they are: a batch may have numbers to regress on, and rotary tables are in float32 on purpose.
    return MixedPrecisionPolicy(param_dtype=_MIXED[precision], reduce_dtype=torch.float32, cast_forward_inputs=False)


def shard(
    module: nn.Module, mesh: DeviceMesh, policy: MixedPrecisionPolicy, materialise: Callable[[nn.Module], None]
) -> None:
    """Shard a module in place: one group for each block, and one for everything else. Each is materialised first."""
    uses = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
    for block in blocks(module):
        # FSDP keeps a tie only inside one group, so a block with a tied weight is left to the root.
        is_untied = all(uses[id(weight)] == 1 for weight in block.parameters())
        materialise(block)
        if is_untied:
            fully_shard(block, mesh=mesh, mp_policy=policy)
    materialise(module)
    # By default the root stays gathered after a forward pass with no backward, and `parameters()` would then give
    # tensors that the optimizer does not own.
    fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def _start_factors(optimizer: Optimizer) -> None:
    """Adafactor would make its row and column statistics as ordinary tensors, which do not mix with sharded ones."""
    matrices = [weight for group in optimizer.param_groups for weight in group["params"] if weight.ndim >= 2]
    for weight in matrices:
        shapes = {"exp_avg_sq_row": weight.shape[:-1], _COLUMN_FACTOR: weight.shape[:-2] + weight.shape[-1:]}
        factors = {name: _split_like(torch.zeros(shape), weight, name) for name, shape in shapes.items()}
        optimizer.state[weight] = {"step": 0, **factors}


def _split_like(value: Any, weight: Tensor | None, name: str = "") -> Any:
    """Shard a whole tensor by rows, as `weight` is sharded. `name` is its key, if it is optimizer state."""
    if not isinstance(value, Tensor) or isinstance(value, DTensor):
        return value
    if not isinstance(weight, DTensor) or value.ndim == 0:
        return value.clone()  # Or it would keep the checkpoint's file mapped.
    mesh = weight.device_mesh
    if name == _COLUMN_FACTOR:
        return DTensor.from_local(value.to(weight.device, copy=True), mesh, [Replicate()])
    rows_per_rank = math.ceil(len(value) / mesh.size())
    first_row = rows_per_rank * mesh.get_local_rank()
    shard = value[first_row : first_row + rows_per_rank].to(weight.device, copy=True).contiguous()
    stride = torch.empty(value.shape, device="meta").stride()
    return DTensor.from_local(shard, mesh, weight.placements, shape=value.shape, stride=stride)
