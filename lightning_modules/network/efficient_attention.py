"""torch's memory-efficient attention for sequences of several lengths, as an operator with a derivative of its own.

torch's own derivative drops the sliding window, and its compiler cannot trace the backward operator.
"""

from typing import Any

import torch
from torch import Tensor

_NAME = "metalm::efficient_attention"
_SUMS_ALIGNMENT = 32
# Written out, because torch 2.6 cannot infer it from `list[Tensor]`.
_BACKWARD_SCHEMA = (
    "(Tensor upstream, Tensor[] saved, SymInt longest, bool causal, float scale, float dropout, SymInt? window)"
    " -> (Tensor, Tensor, Tensor)"
)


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
    _NAME, torch.library.infer_schema(_forward, mutates_args=()), tags=[torch.Tag.nondeterministic_seeded]
)
torch.library.impl(_NAME, "cuda", _forward)
torch.library.register_fake(_NAME, _output_shapes)
torch.library.register_autograd(_NAME, _backward, setup_context=_keep)
efficient_attention = torch.ops.metalm.efficient_attention.default
