"""Attention on the CPU, a band of queries at a time.

torch's fast CPU kernel has no dropout, and up to 512 tokens it computes the whole square of a causal chunk. The kernel
that it falls back to for dropout also keeps that square three times over. This skips the keys that a band cannot see,
shares keys between the heads of a group, and keeps only which weights were dropped.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

BAND = 128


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
