"""torch's two variable-length attention kernels, and the trial that chooses between them.

These are the operators behind sdpa on nested tensors. The public `varlen_attn` has no dropout, and no kernel for
float32 or for a GPU older than Ampere.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_modules.network.chunks import Chunks, Heads, one_by_one
from lightning_modules.network.efficient_attention import efficient_attention

Kernel = Callable[..., Tensor]
_TRIAL_LENGTHS = [5, 1, 300, 130]  # Some are longer than a kernel's tiles.
_TRIAL_WINDOW = 20
_TOLERANCE = 0.03


class Choice(NamedTuple):
    kernel: Kernel | None
    description: str


def flash(
    query: Tensor, key: Tensor, value: Tensor, chunks: Chunks, scale: float, dropout: float, window: int | None
) -> Tensor:
    """Ampere or later, in 16 bits."""
    width = max(query.shape[2], value.shape[2])
    sides = {}
    if window is not None:
        sides = {"window_size_left": window - 1, "window_size_right": 0 if chunks.causal else window - 1}
    inputs = [_widened(tensor, width) for tensor in (query, key, value)]
    bounds = chunks.starts, chunks.starts, chunks.longest, chunks.longest
    outputs = torch.ops.aten._flash_attention_forward(
        *inputs, *bounds, dropout, chunks.causal, False, scale=scale, **sides
    )
    return outputs[0][:, :, : value.shape[2]]


def efficient(
    query: Tensor, key: Tensor, value: Tensor, chunks: Chunks, scale: float, dropout: float, window: int | None
) -> Tensor:
    """Any GPU, and float32 too."""
    if window is not None and not chunks.causal:
        raise NotImplementedError("it has no window that looks both ways")
    groups = query.shape[1] // key.shape[1]
    shared = [tensor.repeat_interleave(groups, dim=1) if groups > 1 else tensor for tensor in (key, value)]
    inputs = [_widened(tensor, tensor.shape[2])[None] for tensor in (query, *shared)]
    outputs = efficient_attention(*inputs, chunks.starts, chunks.longest, chunks.causal, scale, dropout, window)
    return outputs[0][0, :, :, : value.shape[2]]


def _widened(tensor: Tensor, width: int) -> Tensor:
    """Pad each head with zeros to `width`, rounded up to a multiple of 8. The zeros change no score."""
    padding = width + -width % 8 - tensor.shape[2]
    if padding:
        return nn.functional.pad(tensor, (0, padding))
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


@functools.cache
def choose(device: torch.device, dtype: torch.dtype, layers: frozenset[Heads], causal: bool, dropout: bool) -> Choice:
    """The fastest kernel that gives the plain result for all of a model's layers. Support varies by GPU and version."""
    reasons: list[str] = []
    for name, kernel in (("flash", flash), ("memory-efficient", efficient)):
        failures = (failure(kernel, device, dtype, heads, causal, dropout) for heads in layers)
        reason = next(filter(None, failures), None)
        if reason is None:
            return Choice(kernel, " ".join([f"within each chunk, by the {name} kernel.", *reasons]))
        reasons.append(f"The {name} kernel does not apply: {reason}.")
    return Choice(None, " ".join(["over whole rows, with a mask.", *reasons]))


def failure(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: Heads, causal: bool, dropout: bool
) -> str | None:
    """Why a kernel cannot be used, if it cannot. The trial leaves the random state as it is."""
    # The hooks keep this trial out of the count of saved tensors that activation checkpointing checks.
    untracked = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
    same_draws = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        try:
            with untracked, same_draws:
                return _compare(kernel, device, dtype, heads, causal, dropout)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return str(error).strip().partition("\n")[0][:100].rstrip(".")


def _compare(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: Heads, causal: bool, dropout: bool
) -> str | None:
    chunks = Chunks.of(_TRIAL_LENGTHS, causal, device)
    generator = torch.Generator().manual_seed(0)
    shapes = (heads.query_count, heads.width), (heads.key_count, heads.width), (heads.key_count, heads.value_width)
    drawn = [torch.randn(sum(_TRIAL_LENGTHS), *shape, generator=generator) for shape in shapes]
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in drawn]
    scale = 0.8 * heads.width**-0.5
    window = heads.window and min(heads.window, _TRIAL_WINDOW)

    def output_and_gradients(attend: Kernel, given: list[Tensor], rate: float) -> list[Tensor]:
        output = attend(*given, chunks, scale, rate, window).float()
        return [output.detach(), *torch.autograd.grad(output, inputs, output.detach())]

    found = output_and_gradients(kernel, inputs, 0.0)
    expected = output_and_gradients(one_by_one, [tensor.float() for tensor in inputs], 0.0)
    if not all(map(_is_near, found, expected)):
        return "its results differ from the plain ones"
    if not dropout:
        return None
    # The output is linear in the values, so these two sums are equal if both passes drop the same weights.
    output, _, _, grad_value = output_and_gradients(kernel, inputs, 0.5)
    _, _, value = inputs
    dropped_nothing = _is_near(output, expected[0])
    if dropped_nothing or not _is_near((grad_value.float() * value).sum(), output.square().sum()):
        return "its dropout differs between the forward and the backward pass"
    return None


def _is_near(found: Tensor, expected: Tensor) -> bool:
    return bool((found.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm())
