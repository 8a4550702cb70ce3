"""One process that drives one XLA device, or all of a host's devices through SPMD."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO, MixedPrecision, Precision, XLAPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy, SingleDeviceXLAStrategy, Strategy
from lightning.pytorch.utilities import find_shared_parameters
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from callbacks.checkpointing.writers import AtomicCheckpointIO
from datamodules.errors import MetalmError
from lightning_modules.devices import StrategyTraits, cut_graph
from lightning_modules.lightning_internals import given_checkpoint_io, set_root_device
from metalm.accelerators.tensors import keeping_ties
from metalm.accelerators.xla import precision as xla_precision
from metalm.accelerators.xla import runtime as xla_runtime
from metalm.accelerators.xla.sharding import DeviceMesh


class PJRTStrategy(StrategyTraits, SingleDeviceXLAStrategy):
    """Runs on the Trainer's `devices`. To Lightning, several of them are one device, and `world_size` is 1.

    The graph is cut before each batch, after its backward pass and after the optimizer step. So a batch's graph
    depends on its shape alone, and not on whatever ran before it, and all shapes share one optimizer graph.

    Args:
        shard_weights: Split weights, gradients and optimizer state over the devices, as well as the batch.
    """

    strategy_name = "pjrt"

    def __init__(self, shard_weights: bool = False) -> None:
        xla_runtime.require_torch_xla()
        # The parent's constructor would claim one device, and SPMD could no longer be turned on.
        SingleDeviceStrategy.__init__(self, device=torch.device("xla", 0))
        self.debug = False
        self.shard_weights = shard_weights
        self._devices: list[torch.device] = []
        self._mesh: DeviceMesh | None = None
        self._hooks: list[RemovableHandle] = []

    @property
    def devices_per_process(self) -> int:
        return max(1, len(self._devices))

    @property
    def parallel_devices(self) -> list[torch.device]:
        return self._devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        # The Trainer sets this, and `num_nodes`, while it is being built.
        if devices[0].type != "xla":
            raise MetalmError(f"PJRTStrategy cannot run on {devices[0].type}. Pass accelerator=PJRTAccelerator().")
        if self.shard_weights and len(devices) == 1:
            raise MetalmError("strategy=fsdp needs several devices to shard over. Add devices, or set strategy=auto.")
        set_root_device(self, xla_runtime.claim(devices))
        self._mesh = DeviceMesh(len(devices)) if len(devices) > 1 else None
        self._devices = devices

    @property
    def num_nodes(self) -> int:
        return 1

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        if count != 1:
            raise MetalmError("XLA runs use the devices of one host. Set num_nodes=1.")

    @property  # type: ignore[override]
    def precision_plugin(self) -> Precision:
        return Strategy.precision_plugin.fget(self)  # type: ignore[attr-defined]

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        if isinstance(plugin, XLAPrecision):
            # The stock Trainer builds this plugin, which sets these variables. torch_xla has not read them yet.
            os.environ.pop("XLA_USE_BF16", None)
            os.environ.pop("XLA_USE_F16", None)
        if isinstance(plugin, XLAPrecision | MixedPrecision):
            plugin = xla_precision.precision_plugin(plugin.precision)
        Strategy.precision_plugin.fset(self, plugin)  # type: ignore[attr-defined]

    @property  # type: ignore[override]
    def checkpoint_io(self) -> CheckpointIO:
        plugin = given_checkpoint_io(self)
        if plugin is None:
            plugin = AtomicCheckpointIO()
            self.checkpoint_io = plugin
        elif hasattr(plugin, "checkpoint_io") and plugin.checkpoint_io is None:
            # A wrapper, such as AsyncCheckpointIO, that was given nothing to wrap.
            plugin.checkpoint_io = AtomicCheckpointIO()
        return plugin

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: CheckpointIO | None) -> None:
        Strategy.checkpoint_io.fset(self, plugin)  # type: ignore[attr-defined]

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _weight_mesh(self) -> DeviceMesh | None:
        return self._mesh if self.shard_weights else None

    def model_to_device(self) -> None:
        for part in self._module.modules():
            # transformers turns Hub kernels on by default. None is for XLA, and looking for one makes `eval()` raise.
            if getattr(part, "use_kernels", False) and hasattr(part, "set_use_kernels"):
                part.set_use_kernels(False)  # type: ignore[operator]
        with keeping_ties(self._module):
            self._module.to(self.root_device)
        if self._weight_mesh:
            self._hooks = self._weight_mesh.shard_weights(self._module)

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        cut_graph(self.root_device)

    def teardown(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self.lightning_module is not None:
            with keeping_ties(self.lightning_module):
                super().teardown()

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        cut_graph(self.root_device)
        return super().batch_to_device(apply_to_collection(batch, Tensor, self._send), device, dataloader_idx)

    def _send(self, tensor: Tensor) -> Tensor:
        from torch_xla.core import xla_model

        if tensor.device.type != "cpu":
            return tensor
        if self._mesh:
            return self._mesh.send_rows(tensor, self.root_device)
        # `Tensor.to` would write a scalar that happens to be 0 or 1 into the graph, and so make a new graph.
        return xla_model.send_cpu_data_to_device([tensor], self.root_device)[0]

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        import torch_xla

        # `seed_everything` does not reach XLA's generator. Seeding by position also gives a resumed run its dropout.
        trainer = self._module.trainer
        position = [torch.initial_seed(), trainer.global_step, batch_idx % trainer.accumulate_grad_batches]
        seed = np.random.SeedSequence(position).generate_state(1)[0]
        torch_xla.manual_seed(int(seed))

    def post_backward(self, closure_loss: Tensor) -> None:
        if self._weight_mesh:
            self._weight_mesh.shard_gradients(self._module)
        cut_graph(self.root_device)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: nn.Module | None = None, **kwargs: Any
    ) -> Any:
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self._weight_mesh:
            self._weight_mesh.shard_optimizer_state(optimizer)
        cut_graph(self.root_device)
        return result

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._finished(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._finished(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._finished(super().predict_step(*args, **kwargs))

    def _finished(self, output: Any) -> Any:
        cut_graph(self.root_device)
        return output

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The weights, still on the device. Tied keys hold one tensor object, so that a writer can tell."""
        state = super().lightning_module_state_dict()
        for names in find_shared_parameters(self._module):
            saved = [name for name in names if name in state]
            state.update(dict.fromkeys(saved, state[saved[0]]))
        return state

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if self._weight_mesh:
            for optimizer in self.optimizers:
                self._weight_mesh.shard_optimizer_state(optimizer)
