"""Where tensors lie on an SPMD mesh.

The program sees one device and whole tensors. These annotations say how each is split, and XLA's compiler adds the
collectives. Weights are sharded as in torch_xla's FSDPv2, but by hooks instead of its wrapper module, which would
put `_orig_module` into the name of every weight that a checkpoint or an export sees during training.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from datamodules.errors import MetalmError
from lightning_modules.models.loading import blocks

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
