"""Tokenise a rendered conversation in one piece, with the template's control tokens as tokens and the users' as text.

Each control token has a stand-in that no text holds. In the messages, a spelt control token is replaced by its
stand-in before the template sees it. After rendering the two are swapped, and the tokenizer knows only the stand-ins.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from tokenizers import AddedToken, Encoding, Tokenizer

from datamodules.encoder import Encoder

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


class ControlTokens:
    """The special tokens, and the other added tokens that the chat template writes."""

    def __init__(self, encoder: Encoder, template: str) -> None:
        added = encoder.backend.get_added_tokens_decoder()
        tokens = {index: token for index, token in added.items() if _is_control(token, template)}
        # Digits, because no template's filter changes them.
        secret = secrets.randbelow(10**24)
        self.stand_ins = {index: f"[{secret}.{index}]" for index in tokens}
        self.texts = {index: token.content for index, token in tokens.items()}

        self._partners = {self.texts[index]: self.stand_ins[index] for index in tokens}
        self._partners |= {stand_in: text for text, stand_in in self._partners.items()}
        self._any = _pattern(self.texts.values())
        self._special = _pattern(token.content for token in tokens.values() if token.special)
        self._stand_in = re.compile(rf"\[{secret}\.\d+\]")
        self._either = re.compile(f"{self._stand_in.pattern}|{self._any.pattern}")
        self._tokenizer, self._true_ids = _reading_stand_ins(encoder, tokens, self.stand_ins)

    def escaped(self, value: Any, only_special: bool = False) -> Any:
        """A message, or any JSON value, with stand-ins where its strings spell control tokens."""
        if isinstance(value, str):
            return (self._special if only_special else self._any).sub(self._partner, value)
        if isinstance(value, Mapping):
            return {self.escaped(name, only_special): self.escaped(each, only_special) for name, each in value.items()}
        return [self.escaped(each, only_special) for each in value] if isinstance(value, list) else value

    def swapped(self, rendered: str) -> str:
        """The text that `encode` takes: stand-ins for the control tokens, and what was escaped as it was written."""
        return self._either.sub(self._partner, rendered)

    def readable(self, swapped: str) -> str:
        return self._stand_in.sub(self._partner, swapped)

    def encode(self, swapped: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and their ranges of characters as [tokens, 2]."""
        self._tokenizer.encode_special_tokens = True  # Set each time, since a copy or a pickle loses it.
        return [self._arrays(each) for each in self._tokenizer.encode_batch(swapped, add_special_tokens=False)]

    def _arrays(self, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
        return self._true_ids[encoding.ids], np.array(encoding.offsets, np.int64).reshape(-1, 2)

    def _partner(self, found: re.Match[str]) -> str:
        return self._partners[found[0]]


def _is_control(token: AddedToken, template: str) -> bool:
    return token.special or (token.content in template and not token.content.isspace())


def _pattern(texts: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _reading_stand_ins(
    encoder: Encoder, tokens: Mapping[int, AddedToken], stand_ins: Mapping[int, str]
) -> tuple[Tokenizer, np.ndarray]:
    """A tokenizer for which the stand-ins are the only control tokens, and the true id of each of its ids."""
    definition = orjson.loads(encoder.plain_definition)
    definition["post_processor"] = None  # It may trim the ranges.
    for token in definition["added_tokens"]:
        token["special"] = token["id"] in tokens
    tokenizer = Tokenizer.from_str(orjson.dumps(definition).decode())
    flags = {index: {name: getattr(token, name) for name in _FLAGS} for index, token in tokens.items()}
    tokenizer.add_tokens([AddedToken(stand_ins[index], **flags[index]) for index in tokens])

    new_ids: list[Any] = [tokenizer.token_to_id(stand_ins[index]) for index in tokens]
    true_ids = np.arange(max([encoder.size, *new_ids]) + 1)
    true_ids[new_ids] = list(tokens)
    return tokenizer, true_ids
