"""A GPU's attention kernels for packed rows, and the probe that chooses among them.

Flash and memory-efficient attention are called as the operators behind sdpa on nested tensors. The public
`varlen_attn` has no dropout, and no kernel for float32 or for a GPU older than Ampere.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_modules.attention.chunks import Chunks, Heads, one_by_one

Kernel = Callable[..., Tensor]
# The chunks lie end to end; or they keep their padding, and empty ones fill their list; or each is a whole row.
Layout = Literal["ragged", "padded", "rows"]
_PROBE_LENGTHS = [5, 1, 300, 130]  # Some are longer than a kernel's tiles.
_PROBE_ROWS = [200, 200]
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


class _Unsuitable(Exception):
    """Why a kernel does not apply, in words for the user."""


def whole_rows(
    query: Tensor, key: Tensor, value: Tensor, chunks: Chunks, scale: float, dropout: float, window: int | None
) -> Tensor:
    """Each row is one causal chunk. sdpa takes cuDNN's kernel where torch knows it to be the faster, as on Hopper."""
    rows = [tensor.unflatten(0, (-1, chunks.longest)).transpose(1, 2) for tensor in (query, key, value)]
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": key.shape[1] < query.shape[1]}
    output = nn.functional.scaled_dot_product_attention(rows[0], rows[1], rows[2], is_causal=True, **options)
    return output.transpose(1, 2).flatten(0, 1)


def cudnn(
    query: Tensor, key: Tensor, value: Tensor, chunks: Chunks, scale: float, dropout: float, window: int | None
) -> Tensor:
    """Without dropout or a window. The inputs are made contiguous, which is the layout that the probe tries."""
    from torch.nn.attention.varlen import varlen_attn

    bounds = chunks.starts, chunks.starts, chunks.longest, chunks.longest
    sides = (-1, 0 if chunks.causal else -1)
    options: dict[str, Any] = {"scale": scale, "window_size": sides, "enable_gqa": key.shape[1] < query.shape[1]}
    output: Any = varlen_attn(query.contiguous(), key.contiguous(), value.contiguous(), *bounds, **options)
    return output


def varlen_prefers_cudnn(device: torch.device) -> bool:
    """Whether torch's `varlen_attn` takes cuDNN's kernel on this card. In torch 2.13 and before it never does."""
    try:
        from torch.nn.attention.varlen import _should_use_cudnn
    except ImportError:
        return False
    return torch.backends.cuda.cudnn_sdp_enabled() and _should_use_cudnn(device.index)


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
        raise _Unsuitable("it has no window that looks both ways")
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
def choose(
    device: torch.device,
    dtype: torch.dtype,
    layers: frozenset[Heads],
    causal: bool,
    dropout: bool,
    layout: Layout,
    deterministic: bool,
) -> Choice:
    """The fastest kernel that gives the plain result for all of a model's layers. Support varies by GPU and version."""
    kernels: dict[str, Kernel] = {}
    reasons = []
    if dtype.itemsize != 2:
        reasons.append("The flash kernel does not apply: it needs bf16 or fp16.")
    elif torch.cuda.get_device_capability(device) < (8, 0):
        reasons.append("The flash kernel does not apply: it needs an Ampere card or a later one.")
    else:
        # For other heads sdpa would fall back to a kernel that keeps each row's whole square.
        is_plain = all(heads.window is None and heads.width == heads.value_width <= 128 for heads in layers)
        if is_plain and layout == "rows":
            kernels["plain causal"] = whole_rows
        # cuDNN plans anew for each shape, and its backward pass sums in any order.
        if is_plain and layout != "ragged" and not (dropout or deterministic) and varlen_prefers_cudnn(device):
            kernels["cuDNN"] = cudnn
        kernels["flash"] = flash
    kernels["memory-efficient"] = efficient
    for name, kernel in kernels.items():
        failures = (failure(kernel, device, dtype, heads, causal, dropout, layout) for heads in layers)
        reason = next(filter(None, failures), None)
        if reason is None:
            return Choice(kernel, " ".join([f"within each chunk, by the {name} kernel.", *reasons]))
        reasons.append(f"The {name} kernel does not apply: {reason}.")
    return Choice(None, " ".join(["over whole rows, with a mask.", *reasons]))


def failure(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    heads: Heads,
    causal: bool,
    dropout: bool,
    layout: Layout = "ragged",
) -> str | None:
    """Why a kernel cannot be used, if it cannot. The probe leaves the random state as it is."""
    # The hooks keep this probe out of the count of saved tensors that activation checkpointing checks.
    untracked = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
    same_draws = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        chunks = Chunks.of(_PROBE_ROWS if kernel is whole_rows else _PROBE_LENGTHS, causal, device)
        if layout != "ragged":
            chunks.starts = torch.cat([chunks.starts, chunks.starts[-1:].expand(3)])
        try:
            with untracked, same_draws:
                return _compare(kernel, chunks, dtype, heads, dropout)
        except torch.OutOfMemoryError:
            raise
        except _Unsuitable as reason:
            return str(reason)
        except (RuntimeError, TypeError, ValueError):
            return f"torch cannot run it on this card for heads of width {heads.width}"


def _compare(kernel: Kernel, chunks: Chunks, dtype: torch.dtype, heads: Heads, dropout: bool) -> str | None:
    device = chunks.starts.device
    generator = torch.Generator().manual_seed(0)
    shapes = (heads.query_count, heads.width), (heads.key_count, heads.width), (heads.key_count, heads.value_width)
    drawn = [torch.randn(sum(chunks.lengths), *shape, generator=generator) for shape in shapes]
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in drawn]
    scale = 0.8 * heads.width**-0.5
    window = heads.window and min(heads.window, _PROBE_WINDOW)

    def output_and_gradients(attend: Kernel, tensors: list[Tensor], dropout_rate: float) -> list[Tensor]:
        output = attend(*tensors, chunks, scale, dropout_rate, window).float()
        return [output.detach(), *torch.autograd.grad(output, inputs, output.detach())]

    actual = output_and_gradients(kernel, inputs, 0.0)
    expected = output_and_gradients(one_by_one, [tensor.float() for tensor in inputs], 0.0)
    if not all(map(_is_near, actual, expected)):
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


def _is_near(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm())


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
