"""Extend a tokenizer: special tokens that a text may contain, and characters that the vocabulary lacks."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import orjson
from tokenizers import models

from datamodules.encoder import Encoder
from datamodules.errors import MetalmError

SENTINELS = "sentinels"


def sentinels(tokenizer: Any) -> dict[str, int]:
    """`<extra_id_0>`, `<extra_id_1>` and so on, with their ids. mT5's are ordinary pieces, after a space."""
    backend = tokenizer.backend_tokenizer
    found: dict[str, int] = {}
    for number in itertools.count():
        name = f"<extra_id_{number}>"
        ids = [index for index in map(backend.token_to_id, (f"▁{name}", name)) if index is not None]
        if not ids:
            break
        found[name] = ids[0]
    return found


def named_tokens(tokenizer: Any, allowed: Sequence[str]) -> list[str]:
    """The tokens of `data.allowed_special`."""
    sentinel_names = list(sentinels(tokenizer))
    if SENTINELS in allowed and not sentinel_names:
        raise MetalmError("The tokenizer has no sentinels. List the tokens themselves in data.allowed_special.")
    tokens = []
    for name in allowed:
        tokens += sentinel_names if name == SENTINELS else [name]
    return tokens


def reading_as_tokens(encoder: Encoder, tokens: Sequence[str]) -> Encoder:
    """The same vocabulary, but these special tokens are recognised in a text instead of being split."""

    def changed(definition: str) -> str:
        parsed = orjson.loads(definition)
        for token in parsed["added_tokens"]:
            if token["content"] in tokens:
                token["special"] = False
        return orjson.dumps(parsed).decode()

    for_targets = changed(encoder.target_definition) if encoder.target_definition else None
    return Encoder(changed(encoder.definition), encoder.markers, encoder.size, encoder.unknown_id, for_targets)


def lacking_characters(encoder: Encoder, characters: Iterable[str]) -> list[str]:
    """The characters, after the tokenizer's normalisation, that become the unknown token."""
    normalizer = encoder.backend.normalizer
    if normalizer:
        characters = map(normalizer.normalize_str, characters)
    normal = sorted(set("".join(characters)))
    return [char for char, ids in zip(normal, encoder.encode(normal), strict=True) if encoder.unknown_id in ids]


def with_additions(tokenizer: Any, tokens: Sequence[str], characters: Sequence[str]) -> Any:
    """A copy that has these tokens and characters. No id changes."""
    tokenizer = copy.deepcopy(tokenizer)
    if characters:
        _add_pieces(tokenizer.backend_tokenizer, characters)
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in tokens if token not in known], special_tokens=True)
    return tokenizer


def _add_pieces(backend: Any, characters: Sequence[str]) -> None:
    """Add characters to the Unigram model. As added tokens, they would lose the space before and gain one after."""
    model = orjson.loads(backend.to_str())["model"]
    if model["type"] != "Unigram":
        raise MetalmError(
            f"data.add_characters needs a unigram tokenizer, such as T5's, and this is {model['type']}. "
            "List the characters in data.allowed_special instead."
        )
    pieces = [(piece, score) for piece, score in model["vocab"]]
    rarest = min(score for _, score in pieces)
    # Added tokens have the ids that follow the model's, so they become pieces first.
    added = sorted(backend.get_added_tokens_decoder().items())
    new = [*(token.content for index, token in added if index >= len(pieces)), *characters]
    backend.model = models.Unigram(pieces + [(piece, rarest) for piece in new], model["unk_id"], model["byte_fallback"])
