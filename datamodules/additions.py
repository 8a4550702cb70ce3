"""Extend a tokenizer: special tokens that a text may contain, and characters that the vocabulary lacks."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import orjson
from tokenizers import Regex, Tokenizer, decoders

from datamodules.encoder import Encoder
from datamodules.errors import MetalmError
from datamodules.languages import has_language_codes

SENTINELS = "sentinels"
_INDENT = "  "
# Many tokenizers turn these into one space before their model sees the text, so they are added as whole tokens.
_LAYOUT = ("\n", "\t", _INDENT)
_RAREST_CHARACTER = "\U0002a6d6"  # A vocabulary that can write it has a token for each byte.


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


def layout_in(text: str) -> list[str]:
    r"""The tokens that a text's lines and indentation need.

    >>> layout_in("if tide:\n    sail"), layout_in("Late.  Again.")
    (['\n', '  '], [])
    """
    return [token for token, sign in zip(_LAYOUT, ("\n", "\t", "\n" + _INDENT), strict=True) if sign in text]


def may_lack_characters(encoder: Encoder) -> bool:
    """Whether some text would be lost. A vocabulary of whole words is closed on purpose, and is left alone."""
    backend = encoder.backend
    is_byte_level = "ByteLevel" in repr(backend.pre_tokenizer)
    if is_byte_level or type(backend.model).__name__ == "WordLevel":
        return False
    return bool(lacking_characters(encoder, [_RAREST_CHARACTER, "\n"]))


def lacking_characters(encoder: Encoder, characters: Iterable[str]) -> list[str]:
    """Those that become the unknown token, after the tokenizer's normalisation, and the layout that it drops."""
    characters = set(characters)
    dropped = [token for token in _LAYOUT if token in characters and _drops(encoder, token)]
    if "\n" in dropped and _INDENT in characters - set(dropped):
        dropped.append(_INDENT)  # After an added token, a line's first space is taken for the start of its word.
    normalizer = encoder.backend.normalizer
    normal = map(normalizer.normalize_str, characters) if normalizer else characters
    candidates = sorted(set("".join(normal)) - set(_LAYOUT))
    # WordPiece has one piece for a character that starts a word, and another for one within it.
    encoded = encoder.encode([2 * character for character in candidates])
    return [
        character for character, ids in zip(candidates, encoded, strict=True) if encoder.unknown_id in ids
    ] + dropped


def _drops(encoder: Encoder, layout: str) -> bool:
    ids, *without = encoder.encode([f"a{layout}a", "a a", "aa"])
    return ids in without or encoder.unknown_id in ids


def with_additions(tokenizer: Any, tokens: Sequence[str], characters: Sequence[str]) -> Any:
    """A copy that has these special tokens and characters. No id changes."""
    from transformers import AddedToken, PreTrainedTokenizerFast

    tokenizer = copy.deepcopy(tokenizer)
    layout = [token for token in _LAYOUT if token in characters]
    pieces = [character for character in characters if character not in layout]
    if pieces:
        _add_pieces(tokenizer.backend_tokenizer, pieces)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in layout])
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in tokens if token not in known], special_tokens=True)
    if has_language_codes(tokenizer) or not decode_layout(tokenizer):
        return tokenizer
    # A model's own tokenizer class would bring back its usual decoder at the next load.
    kept = {name: getattr(tokenizer, name) for name in ("model_max_length", "model_input_names", "chat_template")}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map, **kept)


def decode_layout(tokenizer: Any) -> bool:
    """SentencePiece starts every word with a space. Have the decoder drop it after layout, and say if it had to."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or type(backend.decoder).__name__ != "Metaspace":
        return False
    if tokenizer.get_added_vocab().keys().isdisjoint(_LAYOUT):
        return False
    space_before_word = Regex(r"(?<=\s) (?=\S)")
    backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Replace(space_before_word, "")])
    return True


def _add_pieces(backend: Any, characters: Sequence[str]) -> None:
    """Add characters to the model. As added tokens, they would lose the space before and gain one after."""
    definition = orjson.loads(backend.to_str())
    model = definition["model"]
    vocabulary = model["vocab"]
    # Added tokens have the ids that follow the model's, so they become pieces first.
    added = [token["content"] for token in definition["added_tokens"] if token["id"] >= len(vocabulary)]
    if model["type"] == "Unigram":
        rarest = min(score for _, score in vocabulary)
        vocabulary += [[piece, rarest] for piece in (*added, *characters)]
    else:
        prefixes = ("", model.get("continuing_subword_prefix") or "")
        suffixes = ("", model.get("end_of_word_suffix") or "")
        for piece in (*added, *map("".join, itertools.product(prefixes, characters, suffixes))):
            vocabulary.setdefault(piece, len(vocabulary))
    backend.model = Tokenizer.from_str(orjson.dumps(definition).decode()).model
