"""Count what a model keeps for its backward pass, or holds at once without one, on tensors that have no data."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_modules.models.loading import blocks


@dataclass(frozen=True)
class Saved:
    """Bytes kept by one forward pass."""

    in_blocks: float
    largest_block: float
    block_inputs: float  # All that checkpointing keeps of the blocks.
    elsewhere: float


def trace(
    model: nn.Module, inputs: dict[str, Any], device_type: str, autocast: torch.dtype | None, whole: nn.Module
) -> Saved:
    """Count what a forward pass of `model` saves for the backward pass.

    Call this under the fake-tensor mode that `model` and `inputs` were made in. `whole` is the model with its head,
    whose weights are not counted.
    """
    layers = list(blocks(model))
    seen = {weight.untyped_storage()._cdata for weight in whole.parameters()}
    # Holding the tensors stops a freed storage's address from being taken for one that was counted.
    held: list[Tensor] = []
    by_block: dict[nn.Module | None, int] = dict.fromkeys([None, *layers], 0)
    running: nn.Module | None = None
    block_inputs = 0

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in seen:
            seen.add(storage._cdata)
            held.append(tensor)
            by_block[running] += storage.nbytes()
        return tensor.detach()

    def enter(block: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal running, block_inputs
        running = block
        block_inputs += args[0].nbytes if args else 0

    def leave(*_: Any) -> None:
        nonlocal running
        running = None

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(enter))
            stack.enter_context(layer.register_forward_hook(leave))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor))
        stack.enter_context(_computing_as(device_type, autocast))
        model(**inputs)
    elsewhere = by_block.pop(None)
    return Saved(
        in_blocks=sum(by_block.values()),
        largest_block=max(by_block.values(), default=0),
        block_inputs=block_inputs,
        elsewhere=elsewhere,
    )


def peak_without_gradients(
    model: nn.Module, inputs: dict[str, Any], device_type: str, autocast: torch.dtype | None, whole: nn.Module
) -> float:
    """The most bytes that a forward pass holds at once. The arguments are those of `trace`."""
    live = _LiveTensors({weight.untyped_storage()._cdata for weight in whole.parameters()})
    with ExitStack() as stack:
        stack.callback(whole.train, whole.training)
        whole.eval()
        stack.enter_context(torch.no_grad())
        stack.enter_context(_computing_as(device_type, autocast))
        stack.enter_context(live)
        model(**inputs)
    return live.peak


@contextmanager
def _computing_as(device_type: str, autocast: torch.dtype | None) -> Iterator[None]:
    """Give fake CPU tensors the precision and the kernels that the device would use."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False))
        stack.enter_context(_KernelsOf(device_type))
        if device_type == "xla":
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


class _LiveTensors(TorchDispatchMode):
    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self.peak = 0
        self._weights = weights
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        output = func(*args, **(kwargs or {}))
        outputs = output if isinstance(output, tuple | list) else [output]
        for tensor in outputs:
            if isinstance(tensor, Tensor):
                self._count(tensor.untyped_storage())
        return output

    def _count(self, storage: Any) -> None:
        if storage._cdata not in self._weights and storage._cdata not in self._sizes:
            self._sizes[storage._cdata] = storage.nbytes()
            weakref.finalize(storage, self._sizes.pop, storage._cdata)
            self.peak = max(self.peak, sum(self._sizes.values()))


class _KernelsOf(TorchFunctionMode):
    """The fake tensors are the CPU's. This swaps in the CPU kernels that keep what another device's would."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and self.device_type != "cpu" and kwargs.get("training") and kwargs.get("p"):
            # A mask of bytes, where the CPU keeps one of floats.
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is functional.scaled_dot_product_attention and self.device_type == "cuda":
            # CUDA's fused attention keeps no square of scores even with dropout or a learned bias. The CPU's does.
            mask = kwargs.get("attn_mask")
            kwargs = kwargs | {"dropout_p": 0.0, "attn_mask": None if mask is None else mask.detach()}
        return func(*args, **kwargs)
