"""torch's two variable-length attention kernels, and the probe that chooses between them.

These are the operators behind sdpa on nested tensors. The public `varlen_attn` has no dropout, and no kernel for
float32 or for a GPU older than Ampere.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_modules.attention.chunks import Chunks, Heads, one_by_one

Kernel = Callable[..., Tensor]
_PROBE_LENGTHS = [5, 1, 300, 130]  # Some are longer than a kernel's tiles.
_PROBE_WINDOW = 20
_TOLERANCE = 0.03
_OPERATOR = "metalm::efficient_attention"
_SUMS_ALIGNMENT = 32
# Written out, because torch 2.6 cannot infer it from `list[Tensor]`.
_BACKWARD_SCHEMA = (
    "(Tensor upstream, Tensor[] saved, SymInt longest, bool causal, float scale, float dropout, SymInt? window)"
    " -> (Tensor, Tensor, Tensor)"
)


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
    """Why a kernel cannot be used, if it cannot. The probe leaves the random state as it is."""
    # The hooks keep this probe out of the count of saved tensors that activation checkpointing checks.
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
    chunks = Chunks.of(_PROBE_LENGTHS, causal, device)
    generator = torch.Generator().manual_seed(0)
    shapes = (heads.query_count, heads.width), (heads.key_count, heads.width), (heads.key_count, heads.value_width)
    drawn = [torch.randn(sum(_PROBE_LENGTHS), *shape, generator=generator) for shape in shapes]
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in drawn]
    scale = 0.8 * heads.width**-0.5
    window = heads.window and min(heads.window, _PROBE_WINDOW)

    def output_and_gradients(attend: Kernel, given: list[Tensor], dropout_rate: float) -> list[Tensor]:
        output = attend(*given, chunks, scale, dropout_rate, window).float()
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


# torch's memory-efficient attention for sequences of several lengths, as an operator with a derivative of its own.
#
# torch's own derivative drops the sliding window, and its compiler cannot trace the backward operator.


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    longest: int,
    causal: bool,
    scale: float,
    dropout: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Inputs are [1, tokens, heads, width]. After the output come its logsumexp, and dropout's seed and offset."""
    bounds = starts, starts, longest, longest
    return torch.ops.aten._efficient_attention_forward(
        query, key, value, None, *bounds, dropout, int(causal), True, scale=scale, window_size=window
    )[:4]


def _output_shapes(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int, *_: Any) -> Any:
    output = query.new_empty(*query.shape[:3], value.shape[3])
    aligned = longest + -longest % _SUMS_ALIGNMENT
    logsumexp = query.new_empty(starts.shape[0] - 1, query.shape[2], aligned, dtype=torch.float32)
    seed = torch.empty((), dtype=torch.int64)
    offset = torch.empty((), dtype=torch.int64)
    return output, logsumexp, seed, offset


@torch.library.custom_op("metalm::efficient_attention_backward", mutates_args=(), schema=_BACKWARD_SCHEMA)
def _gradients(
    upstream: Tensor, saved: list[Tensor], longest: int, causal: bool, scale: float, dropout: float, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, starts, output, logsumexp, seed, offset = saved
    inputs = upstream.contiguous(), query, key, value, None, output
    bounds = starts, starts, longest, longest
    grad_query, grad_key, grad_value, _ = torch.ops.aten._efficient_attention_backward(
        *inputs, *bounds, logsumexp, dropout, seed, offset, int(causal), False, scale=scale, window_size=window
    )
    return grad_query.contiguous(), grad_key.contiguous(), grad_value.contiguous()


@_gradients.register_fake
def _gradient_shapes(upstream: Tensor, saved: list[Tensor], *_: Any) -> Any:
    return tuple(tensor.new_empty(tensor.shape) for tensor in saved[:3])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, starts, *settings = inputs
    ctx.save_for_backward(query, key, value, starts, *output)
    ctx.settings = settings


def _backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    grad_query, grad_key, grad_value = _gradients(upstream, list(ctx.saved_tensors), *ctx.settings)
    return grad_query, grad_key, grad_value, None, None, None, None, None, None


# Without the tag, a compiled layer whose activations are checkpointed would drop other weights the second time.
torch.library.define(
    _OPERATOR, torch.library.infer_schema(_forward, mutates_args=()), tags=[torch.Tag.nondeterministic_seeded]
)
torch.library.impl(_OPERATOR, "cuda", _forward)
torch.library.register_fake(_OPERATOR, _output_shapes)
torch.library.register_autograd(_OPERATOR, _backward, setup_context=_keep)
efficient_attention = torch.ops.metalm.efficient_attention.default
