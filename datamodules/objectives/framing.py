"""The special tokens that a tokenizer puts around a text or a pair."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.batches import Kind
from datamodules.errors import MetalmError


class Framed(NamedTuple):
    """Some examples, end to end."""

    tokens: np.ndarray
    kinds: np.ndarray
    types: np.ndarray
    lengths: np.ndarray  # [examples]

    def shortened(self, lengths: np.ndarray) -> "Framed":
        """The first `lengths` tokens of each example."""
        starts = np.repeat(self.lengths.cumsum() - self.lengths, self.lengths)
        kept = np.arange(len(self.tokens)) - starts < np.repeat(lengths, self.lengths)
        return Framed(self.tokens[kept], self.kinds[kept], self.types[kept], lengths)


class Frame:
    """Such as `[CLS] first [SEP] second [SEP]`. It is read off a trial encoding, so it suits any tokenizer.

    Args:
        encoded: What the tokenizer made of a trial text or pair.
        end: A token to end with, if the tokenizer adds none there.
    """

    def __init__(self, encoded: Any, texts: int, end: int | None = None) -> None:
        ids = encoded["input_ids"]
        text_indices = encoded.sequence_ids()  # None for a special token.
        types = encoded.get("token_type_ids") or [0] * len(ids)
        # The special tokens before, between and after the texts, as (id, type).
        gaps: list[list[tuple[int, int]]] = [[]]
        self._text_types: list[int] = []
        for token, text_index, token_type in zip(ids, text_indices, types, strict=True):
            if text_index is None:
                gaps[-1].append((token, token_type))
            elif text_index == len(self._text_types):
                gaps.append([])
                self._text_types.append(token_type)
        if len(self._text_types) != texts:
            raise MetalmError("The tokenizer makes no token of the word 'a', so it cannot be used. Set data.tokenizer.")
        if end is not None and not gaps[-1]:
            gaps[-1].append((end, self._text_types[-1]))
        self._gaps = [np.array(gap, np.int64).reshape(-1, 2).T for gap in gaps]
        self.texts = texts
        self.size = sum(len(gap) for gap in gaps)
        self.closing_size = len(gaps[-1])

    def around(self, texts: Sequence["Framed"]) -> Framed:
        """Frame each example. `texts` has the examples' first texts, and their second ones if it is for pairs."""
        count = len(texts[0].lengths)
        parts = []
        for index, (ids, types) in enumerate(self._gaps):
            kinds = np.full(len(ids) * count, Kind.BOS if index == 0 else Kind.EOS, np.uint8)
            parts.append(Framed(np.tile(ids, count), kinds, np.tile(types, count), np.full(count, len(ids))))
            if index < len(texts):
                text = texts[index]
                parts.append(text._replace(types=np.full(len(text.tokens), self._text_types[index])))
        # Each part has its tokens for all examples. A stable sort by example interleaves the parts.
        example_of = np.concatenate([np.repeat(np.arange(count), part.lengths) for part in parts])
        order = np.argsort(example_of, kind="stable")
        return Framed(
            tokens=np.concatenate([part.tokens for part in parts])[order],
            kinds=np.concatenate([part.kinds for part in parts])[order],
            types=np.concatenate([part.types for part in parts])[order],
            lengths=np.bincount(example_of, minlength=count),
        )
