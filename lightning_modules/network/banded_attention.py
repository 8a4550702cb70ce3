"""Attention on the CPU, a band of queries at a time.

torch's fast CPU kernel has no dropout, and up to 512 tokens it computes the whole square of a causal chunk. The kernel
that it falls back to for dropout also keeps that square three times over. This skips the keys that a band cannot see,
shares keys between the heads of a group, and keeps only which weights were dropped.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

BAND = 128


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
        for rows, seen, _, weights in _bands(query, key, lengths, causal, scale):
            if dropout:
                masks.append(_dropped(weights.shape, dropout))
                weights.masked_fill_(masks[-1], 0)
            _put(output[rows], weights @ value[seen].transpose(0, 1))
        if dropout:
            output.div_(1 - dropout)
        ctx.save_for_backward(query, key, value, output, *masks)
        ctx.settings = lengths, causal, scale, dropout
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        (query, key, value, output, *masks) = ctx.saved_tensors
        (lengths, causal, scale, dropout) = ctx.settings
        keys = key.transpose(0, 1)
        values = value.transpose(0, 1)
        groups = key.shape[1]
        of_query = torch.empty_like(query)
        of_keys = key.new_zeros(keys.shape)
        of_values = key.new_zeros(values.shape)
        for band, (rows, seen, scaled, weights) in enumerate(_bands(query, key, lengths, causal, scale)):
            # The softmax's derivative subtracts each row's weighted mean, which equals this product.
            mean = _grouped((upstream[rows] * output[rows]).sum(dim=2, keepdim=True), groups)
            of_output = _grouped(upstream[rows] / (1 - dropout), groups)
            of_scores = of_output @ values[:, seen].mT
            if dropout:
                of_scores.masked_fill_(masks[band], 0)
            of_scores.sub_(mean).mul_(weights)
            if dropout:
                weights.masked_fill_(masks[band], 0)
            of_values[:, seen] += weights.mT @ of_output
            of_keys[:, seen] += of_scores.mT @ scaled
            _put(of_query[rows], (of_scores @ keys[:, seen]).mul_(scale))
        return of_query, of_keys.transpose(0, 1), of_values.transpose(0, 1), None, None, None, None


def _bands(
    query: Tensor, key: Tensor, lengths: list[int], causal: bool, scale: float
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Each band's tokens, the tokens that it sees, its scaled queries and its attention weights."""
    ahead = query.new_full((BAND, BAND), -torch.inf).triu_(1)
    first = 0
    for length in lengths:
        for start in range(first, first + length, BAND):
            size = min(BAND, first + length - start)
            rows = slice(start, start + size)
            seen = slice(first, start + size if causal else first + length)
            scaled = _grouped(query[rows] * scale, key.shape[1])
            scores = scaled @ key[seen].permute(1, 2, 0)
            if causal:
                scores.unflatten(1, (-1, size))[..., -size:].add_(ahead[:size, :size])
            yield rows, seen, scaled, torch.softmax(scores, dim=2, out=scores)
        first += length


def _grouped(band: Tensor, groups: int) -> Tensor:
    """From [tokens, heads, width] to [groups, heads in a group * tokens, width]."""
    return band.transpose(0, 1).reshape(groups, -1, band.shape[2])


def _put(band: Tensor, grouped: Tensor) -> None:
    band.copy_(grouped.view(band.shape[1], len(band), -1).transpose(0, 1))


def _dropped(shape: torch.Size, dropout: float) -> Tensor:
    # Four 16-bit numbers from each draw: the generator is the slow part, and runs on one core.
    words = torch.empty(-(-shape.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.int16)[: shape.numel()].view(shape) < round(dropout * 2**16) - 2**15
