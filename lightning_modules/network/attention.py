"""Attention within each chunk of a row, without paying for the row's whole square.

It is registered with transformers as an attention implementation. A call that passes no chunks gets plain sdpa.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_modules.network.banded_attention import attend_in_bands
from lightning_modules.network.chunks import Chunks, Heads, one_by_one

NAME = "metalm_chunks"


def enable(model: Any) -> bool:
    """Switch a model that uses sdpa to this implementation, and say whether that was possible."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, sdpa_mask)
    if model.config._attn_implementation == "sdpa" and model._supports_attention_backend:
        model.config._attn_implementation = NAME
    return bool(model.config._attn_implementation == NAME)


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
