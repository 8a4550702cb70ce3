"""TPUs, and any other PJRT backend of torch_xla: the accelerator, its precision, its strategy and its mesh."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.accelerators import XLAAccelerator
from lightning.pytorch.plugins import CheckpointIO, HalfPrecision, MixedPrecision, Precision, XLAPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy, SingleDeviceXLAStrategy, Strategy
from lightning.pytorch.utilities import find_shared_parameters
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from callbacks.checkpointing.writers import AtomicCheckpointIO
from datamodules.errors import MetalmError
from datamodules.lightning_internals import given_checkpoint_io, set_root_device
from lightning_modules.devices import StrategyTraits, cut_graph, xla_memory
from lightning_modules.models.loading import blocks
from metalm.accelerators import runtimes
from metalm.accelerators.common import device_indices, keeping_ties


class PJRTAccelerator(XLAAccelerator):
    """The devices of the backend that `PJRT_DEVICE` names. Lightning's own accelerator sees only TPU chips."""

    device_type = "xla"

    def __init__(self) -> None:
        runtimes.require_torch_xla()
        super().__init__()

    @staticmethod
    def is_available() -> bool:  # type: ignore[override]
        return runtimes.torch_xla_is_installed()

    @staticmethod
    def auto_device_count() -> int:  # type: ignore[override]
        return runtimes.count_devices()

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """The indices of one device or of all: an SPMD mesh cannot leave a device out."""
        count = runtimes.count_devices()
        with contextlib.suppress(MetalmError):
            indices = sorted(device_indices(devices, count, "XLA device"))
            if len(indices) in (1, count):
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
    plugin = xla_precision(precision)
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
    if runtimes.count_tpu_chips() == 0:
        raise MetalmError(
            f"accelerator=tpu, but this machine has no TPU on its PCI bus ({runtimes.installed_versions()}). "
            "In a notebook, choose a TPU runtime. To rehearse, set accelerator=xla and PJRT_DEVICE=CPU."
        )
    # Left unset, torch_xla would fall back to its CPU backend when libtpu is missing.
    backend = os.environ.setdefault("PJRT_DEVICE", "TPU")
    if backend != "TPU":
        raise MetalmError(f"accelerator=tpu, but PJRT_DEVICE={backend}. Set PJRT_DEVICE=TPU, or accelerator=xla.")


class XLAMixedPrecision(Precision):
    """`bf16-mixed`: matrix products in bfloat16; weights, gradients and optimizer state in float32."""

    precision = "bf16-mixed"

    def forward_context(self) -> torch.autocast:  # type: ignore[override]
        return torch.autocast("xla", dtype=torch.bfloat16)


def xla_precision(precision: str | int | None) -> Precision:
    """Lightning's `XLAPrecision` has no mixed mode, and its `bf16-true` rounds every float32 tensor in the process."""
    if precision in (None, 32, "32", "32-true"):
        return Precision()
    if precision in ("bf16", "bf16-mixed"):
        return XLAMixedPrecision()
    if precision == "bf16-true":
        return HalfPrecision("bf16-true")
    raise MetalmError(f"precision={precision} does not run on XLA. Use bf16-mixed, bf16-true or 32-true.")


class PJRTStrategy(StrategyTraits, SingleDeviceXLAStrategy):
    """Runs on the Trainer's `devices`. To Lightning, several of them are one device, and `world_size` is 1.

    The graph is cut before each batch, after its backward pass and after the optimizer step. So a batch's graph
    depends on its shape alone, and not on whatever ran before it, and all shapes share one optimizer graph.

    Args:
        shard_weights: Split weights, gradients and optimizer state over the devices, as well as the batch.
    """

    strategy_name = "pjrt"

    def __init__(self, shard_weights: bool = False) -> None:
        runtimes.require_torch_xla()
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
        set_root_device(self, runtimes.claim(devices))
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
            plugin = xla_precision(plugin.precision)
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
    def _weight_mesh(self) -> "DeviceMesh | None":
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


# Where tensors lie on an SPMD mesh.
#
# The program sees one device and whole tensors. These annotations say how each is split, and XLA's compiler adds the
# collectives. Weights are sharded as in torch_xla's FSDPv2, but by hooks instead of its wrapper module, which would
# put `_orig_module` into the name of every weight that a checkpoint or an export sees during training.

AXIS = "fsdp"
Spec = tuple[str | None, ...]


def row_spec(dimensions: int) -> Spec:
    return (AXIS,) + (None,) * (dimensions - 1)


def weight_spec(shape: Sequence[int], devices: int) -> Spec:
    """Split the longest dimension that divides evenly, or failing that the longest, which XLA pads.

    >>> weight_spec((50257, 768), devices=8)
    (None, 'fsdp')
    """
    chosen = max(range(len(shape)), key=lambda index: (shape[index] % devices == 0, shape[index]))
    return tuple(AXIS if index == chosen else None for index in range(len(shape)))


class DeviceMesh:
    """All of the host's devices along one axis."""

    def __init__(self, size: int) -> None:
        from torch_xla.distributed import spmd

        self.size = size
        self._mesh = spmd.Mesh(np.arange(size), (size,), (AXIS,))

    def send_rows(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Send each device its own rows of a host tensor, and a scalar to all of them."""
        from torch_xla.core import xla_model
        from torch_xla.distributed import spmd

        if tensor.ndim and len(tensor) % self.size:
            raise MetalmError(
                f"A batch of {len(tensor)} rows does not split over {self.size} devices. "
                "Give each batch batch_size * trainer.strategy.devices_per_process rows."
            )
        sharding = spmd.ShardingSpec(self._mesh, row_spec(tensor.ndim)) if tensor.ndim else None
        return xla_model.send_cpu_data_to_device([tensor], device, sharding)[0]

    def shard_weights(self, module: nn.Module) -> list[RemovableHandle]:
        """Shard the weights and hook the layers. Removing the returned hooks leaves an ordinary module."""
        for weight in module.parameters():
            self._shard_like_a_weight(weight)
        hooks = []
        for layer in blocks(module):
            hooks.append(layer.register_forward_hook(self._keep_rows_apart))
            hooks.append(layer.register_full_backward_hook(_finish_layer))
        return hooks

    def shard_gradients(self, module: nn.Module) -> None:
        for weight in module.parameters():
            if weight.grad is not None:
                self._shard_like_a_weight(weight.grad)

    def shard_optimizer_state(self, optimizer: Optimizer) -> None:
        for weight, state in optimizer.state.items():
            for value in state.values():
                if isinstance(value, Tensor) and value.device == weight.device and value.shape == weight.shape:
                    self._shard_like_a_weight(value)

    def _shard_like_a_weight(self, tensor: Tensor) -> None:
        if tensor.ndim:
            self._mark(tensor, weight_spec(tensor.shape, self.size))

    def _keep_rows_apart(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        # Without this the compiler may split the activations as the weights are split, instead of gathering weights.
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.ndim:
            self._mark(hidden, row_spec(hidden.ndim))

    def _mark(self, tensor: Tensor, spec: Spec) -> None:
        from torch_xla.distributed import spmd

        spmd.mark_sharding(tensor, self._mesh, spec)


def _finish_layer(layer: nn.Module, input_gradients: Iterable[Tensor | None], output_gradients: Any) -> None:
    """Stop the compiler from fusing all layers' gradient reductions, which would hold every full gradient at once."""
    from torch_xla.core import xla_model

    gradients = [*(weight.grad for weight in layer.parameters()), *input_gradients]
    if present := [gradient for gradient in gradients if gradient is not None]:
        xla_model.optimization_barrier_(present)
