"""LongRoPE has other frequencies for a long input than for a short one. transformers chooses once for a whole batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_modules.network.bypass import replaced


def short_length(config: Any) -> int | None:
    """The longest input that gets the short frequencies, or None for a model without LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings


def in_long_chunk(segment_ids: Tensor, short: int) -> Tensor:
    """For each token, whether its chunk has more than `short` tokens."""
    segments = segment_ids.long()
    sizes = segments.new_zeros(len(segments), segments.shape[1] + 1).scatter_add(1, segments, torch.ones_like(segments))
    return sizes.gather(1, segments) > short


@contextlib.contextmanager
def chosen_by_chunk(network: Any, is_long: Tensor, short: int) -> Iterator[None]:
    """For a while, each token is rotated as it would be if its chunk were alone."""
    rotary = next(layer for layer in network.modules() if getattr(layer, "rope_type", None) == "longrope")
    original = rotary.forward

    def forward(hidden: Tensor, position_ids: Tensor, **options: Any) -> tuple[Tensor, ...]:
        if_short = original(hidden, position_ids.clamp(max=short - 1), **options)
        if_long = original(hidden, position_ids, **options)
        return tuple(torch.where(is_long[..., None], *pair) for pair in zip(if_long, if_short, strict=True))

    with replaced(rotary, forward):
        yield
