"""Greedy decoding with an encoder-decoder, in shapes that do not change from token to token.

transformers' `generate` grows its tensors with each token, and XLA would compile a graph for each length.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from datamodules.errors import MetalmError
from lightning_modules.devices import cut_graph
from lightning_modules.network.bypass import gather, replaced
from lightning_modules.network.packed import additive_mask
from lightning_modules.readback import readable

# Their decoders take the position from a tensor. The others read it on the host, so they go without a cache.
_CACHED_TYPES = ("t5", "mt5")
_CHECK_EVERY = 8  # Tokens between checks of whether all rows have finished. Each check waits for the device.
# Settings that `greedy` cannot honour, each with the value at which it does nothing.
_UNSUPPORTED = {
    "num_beams": 1,
    "do_sample": False,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


def causal_mask(length: int, like: Tensor) -> Tensor:
    places = torch.arange(length, device=like.device)
    return additive_mask(places[:, None] >= places, like.dtype)[None, None]


def require_plain_greedy(generation: Any) -> None:
    for name, idle in _UNSUPPORTED.items():
        if getattr(generation, name, None) not in (None, idle):
            setting = "model.beams" if name == "num_beams" else name
            raise MetalmError(
                f"On XLA, generation is plain greedy search, and cannot honour {setting}. "
                "Unset it in model.generation, or set model.generate=false and score the export on another device."
            )


def greedy(model: Any, input_ids: Tensor, mask: Tensor, finished: Tensor) -> Tensor:
    """What `model.generate` gives, padded. `mask` is additive, [rows, 1, 1, input length]. `finished` marks fillers."""
    generation = model.generation_config
    length = generation.max_new_tokens or generation.max_length - 1
    pad = generation.pad_token_id
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    forced = {0: generation.forced_bos_token_id, length - 1: generation.forced_eos_token_id}
    device = input_ids.device
    rows = len(input_ids)
    encoded = model.get_encoder()(input_ids=input_ids, attention_mask=mask)
    places = torch.arange(length + 1, device=device)
    tokens = torch.where(places == 0, generation.decoder_start_token_id, pad).expand(rows, -1).contiguous()
    step = torch.zeros(1, dtype=torch.long, device=device)
    if model.config.model_type in _CACHED_TYPES:
        next_logits = _cached(model, encoded, mask, length)
    else:
        next_logits = _uncached(model, encoded, mask, length)
    cut_graph(device)
    for count in range(1, length + 1):
        chosen = next_logits(tokens[:, :-1], step).argmax(dim=-1)
        for place, token in forced.items():
            if token is not None:
                chosen = torch.where(step == place, token, chosen)
        chosen = torch.where(finished, pad, chosen)
        for end in ends:
            finished = finished | (chosen == end)
        step = step + 1
        tokens = torch.where(places == step, chosen[:, None], tokens)
        all_finished = finished.all()
        cut_graph(device)
        if count % _CHECK_EVERY == 0 and all_finished.cpu():
            break
    return readable(tokens)


def _cached(model: Any, encoded: Any, mask: Tensor, length: int) -> Callable[[Tensor, Tensor], Tensor]:
    from transformers import DynamicCache, EncoderDecoderCache, StaticCache

    cache = EncoderDecoderCache(StaticCache(model.get_decoder().config, max_cache_len=length), DynamicCache())
    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def next_logits(tokens: Tensor, step: Tensor) -> Tensor:
        seen = additive_mask(torch.arange(length, device=step.device) <= step, mask.dtype)[None, None, None]
        inputs = {"decoder_input_ids": tokens.index_select(1, step), "decoder_attention_mask": seen, name: cache}
        return model(encoder_outputs=encoded, attention_mask=mask, use_cache=True, **inputs).logits[:, 0]

    return next_logits


def _uncached(model: Any, encoded: Any, mask: Tensor, length: int) -> Callable[[Tensor, Tensor], Tensor]:
    head = model.get_output_embeddings()
    project = head.forward

    def next_logits(tokens: Tensor, step: Tensor) -> Tensor:
        inputs = {"decoder_input_ids": tokens, "decoder_attention_mask": causal_mask(length, mask)}
        with replaced(head, lambda hidden: project(gather(hidden, step.expand(len(tokens), 1)))):
            return model(encoder_outputs=encoded, attention_mask=mask, use_cache=False, **inputs).logits[:, 0]

    return next_logits
