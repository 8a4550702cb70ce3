"""Tokenise a shard's texts: with fastokens where it agrees with transformers, and in windows where they are long."""

import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import fastokens
import numpy as np

from datamodules.encoder import AWKWARD_TEXT, Encoder
from datamodules.errors import RecordError

# transformers' tokenizer takes 120 bytes of memory for each character of a text.
WINDOW_CHARACTERS = 1_000_000
_OVERLAP_SHARE = 0.02
_AGREEING_TOKENS = 32
# Loading fastokens takes as long as tokenising this much without it.
FAST_FROM_CHARACTERS = 500_000
_LARGE_SHARD_BYTES = 4 << 20
_CHECK_EVERY_CHARACTERS = 1_000_000
_SAMPLE_CHARACTERS = 1000
_FIRST_SAMPLE_TEXTS = 32


class TokenizersDisagree(Exception):
    """fastokens gave other tokens than transformers' tokenizer, so nothing that it gave for this shard is kept."""


class Tokens(NamedTuple):
    ids: np.ndarray
    ranges: np.ndarray  # [tokens, 2]: each token's characters.


class TextTokenizer:
    """For one shard. A sample of every million characters is tokenised both ways.

    `shard_bytes`, where it is known, lets a large shard use fastokens from its first text.
    """

    def __init__(self, encoder: Encoder, allow_fast: bool, shard_bytes: int = 0) -> None:
        self.encoder = encoder
        self._may_load_fast = allow_fast  # Loading is tried only once.
        self._fast: Any = None
        self._fast_from = 0 if shard_bytes >= _LARGE_SHARD_BYTES else FAST_FROM_CHARACTERS
        self._characters = 0
        self._checked_at = 0

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of texts that are no longer than a window."""
        self._characters += sum(map(len, texts))
        loads_fast = self._may_load_fast and bool(texts) and self._characters >= self._fast_from
        if loads_fast:
            self._may_load_fast = False
            self._fast = _fast_tokenizer(self.encoder.plain_definition) if _threads_work() else None
        if self._fast is None or not texts:
            return [np.array(ids, np.uint32) for ids in self.encoder.encode(texts)]
        if loads_fast or self._characters >= self._checked_at + _CHECK_EVERY_CHARACTERS:
            self._check(texts, thoroughly=loads_fast)
            self._checked_at = self._characters
        return self._encode_fast(texts)

    def with_ranges(self, text: str) -> Tokens:
        """The ids and the ranges of a text of any length.

        A long one goes in overlapping windows, which are joined where both give the same tokens.
        """
        overlap = int(WINDOW_CHARACTERS * _OVERLAP_SHARE)
        pieces = []
        start = 0
        current = self._window(text, start)
        while start + WINDOW_CHARACTERS < len(text):
            # The next window opens at the start of a token, since a run of digits or of one letter splits from there.
            starts = current.ranges[:, 0]
            later = starts[starts >= start + WINDOW_CHARACTERS - overlap]
            start = int(later[0]) if len(later) else start + WINDOW_CHARACTERS - overlap
            following = self._window(text, start)
            done, current = _join(current, following, start + overlap // 4)
            pieces.append(done)
        pieces.append(current)
        return Tokens(*map(np.concatenate, zip(*pieces, strict=True)))

    def _window(self, text: str, start: int) -> Tokens:
        window = text[start : start + WINDOW_CHARACTERS]
        if self.encoder.spells_bytes:
            (ids,) = self.encode([window])
            ranges = self.encoder.ranges_from_lengths(window.encode(), ids)
            if ranges is not None:
                return Tokens(ids, (ranges + start).astype(np.int32))
        encoding = self.encoder.plain.encode(window, add_special_tokens=False)
        offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int32)
        return Tokens(np.array(encoding.ids, np.uint32), offsets.reshape(-1, 2) + start)

    def _encode_fast(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            flat, offsets = self._fast.encode_batch_flat(list(texts), split_special_tokens=True)
        except ValueError:
            # fastokens refuses a byte that the vocabulary lacks (SmolLM2's lacks six). transformers leaves it out.
            return [np.array(ids, np.uint32) for ids in self.encoder.encode(texts)]
        ids = np.frombuffer(flat, np.uint32)
        bounds = np.frombuffer(offsets, np.uint64).tolist()
        return [ids[start:stop] for start, stop in itertools.pairwise(bounds)]

    def _check(self, texts: Sequence[str], thoroughly: bool) -> None:
        count = _FIRST_SAMPLE_TEXTS if thoroughly else 1
        spread = texts[:: max(len(texts) // count, 1)]
        sample = [text[:_SAMPLE_CHARACTERS] for text in spread]
        if thoroughly:
            added = self.encoder.plain.get_added_tokens_decoder().values()
            sample += [AWKWARD_TEXT, *(f"a {token.content} b{token.content}" for token in added)]
        for text, fast, usual in zip(sample, self._encode_fast(sample), self.encoder.encode(sample), strict=True):
            if fast.tolist() != usual:
                raise TokenizersDisagree(f"they differ on {text[:60]!r}")


def _join(earlier: Tokens, later: Tokens, seam: int) -> tuple[Tokens, Tokens]:
    """The tokens of `earlier` before the character `seam`, and those of `later` from there."""
    stop = int(earlier.ranges[:, 0].searchsorted(seam))
    start = int(later.ranges[:, 0].searchsorted(seam))
    rest = Tokens(later.ids[start:], later.ranges[start:])
    for before, after in zip(earlier, rest, strict=True):
        shared = before[stop : stop + _AGREEING_TOKENS]
        if len(shared) < _AGREEING_TOKENS or not np.array_equal(shared, after[:_AGREEING_TOKENS]):
            raise RecordError(
                f"the text is too long to tokenise at once, and near character {seam:,} it cannot be divided "
                "without changing its tokens. Split it into smaller records."
            )
    return Tokens(earlier.ids[:stop], earlier.ranges[:stop]), rest


@functools.lru_cache(maxsize=2)
def _fast_tokenizer(definition: str) -> Any:
    """None for the kinds that fastokens does not have, such as BERT's and T5's."""
    try:
        return fastokens.Tokenizer.from_json_str(definition)
    except ValueError:
        return None


@functools.cache
def _first_pid() -> int:
    """The process that first loaded fastokens. A fork inherits the cached answer."""
    return os.getpid()


def _threads_work() -> bool:
    """The threads of fastokens do not survive a fork, and a forked rank would wait for them for ever."""
    return _first_pid() == os.getpid()
