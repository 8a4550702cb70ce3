"""The chunks that stand end to end in one row, and the plain way to attend within each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lightning_modules.devices import send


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
    seen: list[Heads] | None = None  # In a trial, each attention layer appends its `Heads`.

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
