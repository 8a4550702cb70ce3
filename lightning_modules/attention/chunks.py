"""Attention within each chunk of a row, without paying for the row's whole square.

It is registered with transformers as an attention implementation. A call that passes no chunks gets plain sdpa.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lightning_modules.devices import send

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_IMPLEMENTATION = "metalm_chunks"
BAND = 128


class Heads(NamedTuple):
    """What one layer asks of an attention kernel."""

    query_count: int
    key_count: int
    width: int
    value_width: int
    window: int | None  # A token sees those that are fewer than this many places away.


@dataclass
class Chunks:
    lengths: list[int]
    starts: Tensor  # Where each chunk starts, and then where the last one ends. On the device.
    longest: int  # The longest chunk's length, or any upper bound on it.
    causal: bool
    slides: bool = False  # Whether a chunk may be longer than a layer's window.
    kernel: Callable[..., Tensor] | None = None  # On a GPU. It is called as `one_by_one` is.
    seen: list[Heads] | None = None  # In a probe, each attention layer appends its `Heads`.

    @classmethod
    def of(cls, lengths: list[int], causal: bool, device: torch.device) -> Self:
        starts = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
        return cls(lengths, send(starts, device), max(lengths), causal)


def one_by_one(
    query: Tensor, key: Tensor, value: Tensor, chunks: Chunks, scale: float, dropout: float, window: int | None
) -> Tensor:
    """Tensors are [tokens, heads, width]. Keys and values may have fewer heads."""
    shared: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": key.shape[1] < query.shape[1]}
    outputs = []
    for parts in zip(*(tensor.split(chunks.lengths) for tensor in (query, key, value)), strict=True):
        length = len(parts[0])
        options: dict[str, Any] = {"is_causal": chunks.causal}
        if window is not None and length > window:
            band = torch.ones(length, length, dtype=torch.bool, device=query.device).triu_(1 - window)
            options = {"attn_mask": band.tril_(0 if chunks.causal else window - 1)}
        queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
        output = scaled_dot_product_attention(queries, keys, values, **shared, **options)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def enable_chunk_attention(model: "PreTrainedModel") -> bool:
    """Switch a model that uses sdpa to this implementation, and say whether that was possible."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    if model.config._attn_implementation == "sdpa" and model._supports_attention_backend:
        model.config._attn_implementation = _IMPLEMENTATION
    return bool(model.config._attn_implementation == _IMPLEMENTATION)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Tensors are [1, heads, tokens, width] going in, and [1, tokens, heads, width] coming out."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    chunks = options.pop("metalm_chunks", None)
    if chunks is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # Rotary embeddings leave the query and the key in float32 under autocast.
    query, key, value = [tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value)]
    scale = options.get("scaling") or query.shape[2] ** -0.5
    dropout = options.get("dropout", 0.0)
    window = options.get("sliding_window") if chunks.slides else None
    if chunks.seen is not None:
        chunks.seen.append(Heads(query.shape[1], key.shape[1], query.shape[2], value.shape[2], window))
    if chunks.kernel is not None:
        return chunks.kernel(query, key, value, chunks, scale, dropout, window)[None], None
    may_band = query.is_cpu and query.dtype == torch.float32 and (window is None or chunks.longest <= window)
    if may_band and _bands_are_faster(chunks, query.shape[2], dropout):
        return attend_in_bands(query, key, value, chunks.lengths, chunks.causal, scale, dropout)[None], None
    return one_by_one(query, key, value, chunks, scale, dropout, window)[None], None


def _bands_are_faster(chunks: Chunks, width: int, dropout: float) -> bool:
    """The thresholds were measured. They apply to the chunks' mean length, weighted by their tokens."""
    mean_length = sum(length**2 for length in chunks.lengths) / sum(chunks.lengths)
    if dropout:
        return dropout < 1 and mean_length >= 64
    return chunks.causal and width >= 64 and 256 <= mean_length <= 1024


# Attention on the CPU, a band of queries at a time.
#
# torch's fast CPU kernel has no dropout, and up to 512 tokens it computes the whole square of a causal chunk. The
# kernel that it falls back to for dropout also keeps that square three times over. This skips the keys that a band
# cannot see, shares keys between the heads of a group, and keeps only which weights were dropped.


class _Band(NamedTuple):
    rows: slice  # The tokens whose queries are in the band.
    visible: slice  # The tokens whose keys they attend to.
    scaled_query: Tensor  # In the layout of `_grouped`, as the weights are.
    weights: Tensor  # After the softmax, and before dropout.


def attend_in_bands(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], causal: bool, scale: float, dropout: float
) -> Tensor:
    """Tensors are [tokens, heads, width], for chunks of these `lengths` end to end. Keys may have fewer heads."""
    return _BandedAttention.apply(query, key, value, lengths, causal, scale, dropout)


class _BandedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        lengths: list[int],
        causal: bool,
        scale: float,
        dropout: float,
    ) -> Tensor:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        masks = []
        for band in _bands(query, key, lengths, causal, scale):
            if dropout:
                masks.append(_dropped(band.weights.shape, dropout))
                band.weights.masked_fill_(masks[-1], 0)
            _put(output[band.rows], band.weights @ value[band.visible].transpose(0, 1))
        if dropout:
            output.div_(1 - dropout)
        ctx.save_for_backward(query, key, value, output, *masks)
        ctx.settings = lengths, causal, scale, dropout
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        query, key, value, output, *masks = ctx.saved_tensors
        lengths, causal, scale, dropout = ctx.settings
        keys = key.transpose(0, 1)
        values = value.transpose(0, 1)
        groups = key.shape[1]
        grad_query = torch.empty_like(query)
        grad_keys = key.new_zeros(keys.shape)
        grad_values = key.new_zeros(values.shape)
        for index, band in enumerate(_bands(query, key, lengths, causal, scale)):
            # The softmax's derivative subtracts each row's weighted mean, which equals this product.
            mean = _grouped((upstream[band.rows] * output[band.rows]).sum(dim=2, keepdim=True), groups)
            grad_output = _grouped(upstream[band.rows] / (1 - dropout), groups)
            grad_scores = grad_output @ values[:, band.visible].mT
            if dropout:
                grad_scores.masked_fill_(masks[index], 0)
            grad_scores.sub_(mean).mul_(band.weights)
            if dropout:
                band.weights.masked_fill_(masks[index], 0)
            grad_values[:, band.visible] += band.weights.mT @ grad_output
            grad_keys[:, band.visible] += grad_scores.mT @ band.scaled_query
            _put(grad_query[band.rows], (grad_scores @ keys[:, band.visible]).mul_(scale))
        return grad_query, grad_keys.transpose(0, 1), grad_values.transpose(0, 1), None, None, None, None


def _bands(query: Tensor, key: Tensor, lengths: list[int], causal: bool, scale: float) -> Iterator[_Band]:
    causal_mask = query.new_full((BAND, BAND), -torch.inf).triu_(1)
    chunk_start = 0
    for length in lengths:
        chunk_stop = chunk_start + length
        for start in range(chunk_start, chunk_stop, BAND):
            size = min(BAND, chunk_stop - start)
            rows = slice(start, start + size)
            visible = slice(chunk_start, rows.stop if causal else chunk_stop)
            scaled_query = _grouped(query[rows] * scale, key.shape[1])
            scores = scaled_query @ key[visible].permute(1, 2, 0)
            if causal:
                scores.unflatten(1, (-1, size))[..., -size:].add_(causal_mask[:size, :size])
            yield _Band(rows, visible, scaled_query, weights=torch.softmax(scores, dim=2, out=scores))
        chunk_start = chunk_stop


def _grouped(band: Tensor, groups: int) -> Tensor:
    """From [tokens, heads, width] to [groups, heads in a group * tokens, width]."""
    return band.transpose(0, 1).reshape(groups, -1, band.shape[2])


def _put(band: Tensor, grouped: Tensor) -> None:
    """Undo `_grouped`, and write the result into `band`."""
    band.copy_(grouped.view(band.shape[1], len(band), -1).transpose(0, 1))


def _dropped(shape: torch.Size, dropout: float) -> Tensor:
    # Four 16-bit numbers from each draw: the generator is the slow part, and runs on one core.
    draws = torch.empty(math.ceil(shape.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    numbers = draws.view(torch.int16)[: shape.numel()].view(shape)
    threshold = round(dropout * 2**16) - 2**15
    return numbers < threshold
