"""Tokenise tags, and place them between the tokens of a text that was tokenised without them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from datamodules.metadata.render import Tags
from datamodules.store.tokenising import TextTokenizer

_MAX_REMEMBERED = 100_000


class TagTokens(NamedTuple):
    """One entry per tag token. Slot 2p follows text token p - 1, and slot 2p + 1 precedes text token p.

    Both stand in the same gap, but a cut there sends them to different chunks.
    """

    tokens: np.ndarray
    slots: np.ndarray
    keys: np.ndarray


NO_TAGS = TagTokens(np.empty(0, np.uint32), np.empty(0, np.uint32), np.empty(0, np.uint8))


class TagEncoder:
    """Most tags recur, so each is tokenised once."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}

    def encode(self, documents: Iterable[Tags]) -> Mapping[str, bytes]:
        """The tokens of these documents' tags, among others, as the bytes of uint32s."""
        if len(self._known) > _MAX_REMEMBERED:
            self._known = {}
        texts = set().union(*(tags.texts.tolist() for tags in documents))
        new = [text for text in texts if text not in self._known]
        encoded = self._tokenizer.encoder.encode_markup(new, self._tokenizer.encode)
        self._known.update(zip(new, (np.asarray(ids, np.uint32).tobytes() for ids in encoded), strict=True))
        return self._known


def place(tags: Tags, tokens_of: Mapping[str, bytes], ranges: np.ndarray) -> TagTokens:
    """`ranges` are the text tokens' characters, [tokens, 2]. A span widens to whole tokens and characters."""
    positions = _token_positions(tags.offsets, tags.closes, ranges)
    order = np.argsort(positions, kind="stable")
    # In the gap before text token p, a closing tag takes slot 2p and an opening one slot 2p + 1.
    opens = ~tags.closes
    slots = (2 * positions + opens)[order]
    # A closing tag that follows an opening one in its gap takes that one's slot, so that their order survives.
    slots = np.maximum.accumulate(slots)
    encoded = list(map(tokens_of.__getitem__, tags.texts[order].tolist()))
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded)) // np.dtype(np.uint32).itemsize
    tokens = np.frombuffer(b"".join(encoded), np.uint32)
    keys = tags.keys[order].astype(np.uint8)
    return TagTokens(tokens, slots.astype(np.uint32).repeat(lengths), keys.repeat(lengths))


def _token_positions(offsets: np.ndarray, closes: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    starts, ends = (np.maximum.accumulate(column) for column in ranges.T)
    # Tokens that share a character form one group, and tags go only between groups.
    gaps = np.concatenate([[0], np.flatnonzero(starts[1:] >= ends[:-1]) + 1, [len(ranges)]])
    before = np.searchsorted(ends[gaps[1:] - 1], offsets, side="right")
    after = np.searchsorted(starts[gaps[:-1]], offsets, side="left")
    return gaps[np.where(closes, after, before)]
