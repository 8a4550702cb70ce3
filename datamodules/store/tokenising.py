"""Tokenise text, with fastokens where it agrees with transformers, and in windows where a text is long.

This imports neither torch nor transformers, so that preparation workers start fast.
"""

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import fastokens
import numpy as np
import orjson
from tokenizers import Tokenizer

from datamodules.errors import RecordError

AWKWARD_TEXT = "The  ferry left\n\t Oban, café 東京 🌊 1926. "
_SENTENCE_END = re.compile(r"[.!?…][\"'”’)\]]*$")
_HARD_END = re.compile(r"\n|[。！？]")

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


class Encoder:
    """Encodes text in which nothing is a special token, and markup in which the added markers are.

    Args:
        definition: The content of a tokenizer.json.
        markers: The ids of the markers, which the definition has as special tokens.
        size: The number of tokens.
        unknown_id: The token for what the vocabulary lacks, if there is one.
        target_definition: As `definition`, where targets are split otherwise than inputs.
    """

    def __init__(
        self,
        definition: str,
        markers: dict[str, int],
        size: int,
        unknown_id: int | None,
        target_definition: str | None = None,
    ) -> None:
        self.target_definition = target_definition
        self.definition = definition
        self.markers = markers
        self.size = size
        self.unknown_id = unknown_id
        self.dtype = np.uint16 if size <= 2**16 else np.uint32
        self.digest = hashlib.sha256((definition + (target_definition or "")).encode()).hexdigest()

    @functools.cached_property
    def for_targets(self) -> "Encoder | None":
        if self.target_definition is None:
            return None
        return Encoder(self.target_definition, self.markers, self.size, self.unknown_id)

    @functools.cached_property
    def backend(self) -> Tokenizer:
        return Tokenizer.from_str(self.definition)

    @functools.cached_property
    def plain_definition(self) -> str:
        """The definition of `plain`."""
        if type(self.backend.model).__name__ != "Unigram":
            return self.definition
        # A Unigram model has the special tokens among its pieces too, and would pick them. So they are renamed, with
        # Unicode noncharacters that no text has.
        parsed = orjson.loads(self.definition)
        pieces = parsed["model"]["vocab"]
        for token in parsed["added_tokens"]:
            if token["special"] and token["id"] < len(pieces):
                unmatchable = f"\U0010ffff{token['id']}\U0010fffe"
                token["content"] = unmatchable
                pieces[token["id"]][0] = unmatchable
        return orjson.dumps(parsed).decode()

    @functools.cached_property
    def plain(self) -> Tokenizer:
        """The tokenizer for users' text, where `<|endoftext|>` is thirteen ordinary characters."""
        plain = Tokenizer.from_str(self.plain_definition)
        plain.encode_special_tokens = True
        return plain

    @functools.cached_property
    def text_digest(self) -> str:
        """Changes when a text's tokens would. Adding a marker leaves it alone."""
        parsed = orjson.loads(self.plain_definition)
        parsed["added_tokens"] = [token for token in parsed["added_tokens"] if not token["special"]]
        if self.for_targets is not None:
            parsed["targets"] = self.for_targets.text_digest
        return hashlib.sha256(orjson.dumps(parsed)).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode on all cores."""
        return [encoding.ids for encoding in self.plain.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_markup(self, texts: Sequence[str], encode: Callable[[Sequence[str]], Any] | None = None) -> list[Any]:
        """Encode labels, separators and tags, in which each marker is one token. `encode` does the rest of them."""
        encode = encode or self.encode
        if not self.markers:
            return encode(texts)
        longest_first = sorted(self.markers, key=len, reverse=True)
        pattern = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        # Splitting at a group gives text and markers in turn, starting and ending with text.
        split = [pattern.split(text) for text in texts]
        between_markers = iter(encode([part for parts in split for part in parts[::2]]))
        encoded = []
        for parts in split:
            tokens = list(next(between_markers))
            for marker in parts[1::2]:
                tokens.append(self.markers[marker])
                tokens.extend(next(between_markers))
            encoded.append(tokens)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    @functools.cached_property
    def pieces(self) -> list[str]:
        """Each token as the vocabulary spells it."""
        return [self.backend.id_to_token(index) or "" for index in range(self.size)]

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        """Each token's bytes: exact for byte-level tokenizers, and close for others."""
        if type(self.backend.decoder).__name__ == "ByteLevel":
            return np.array([len(piece) for piece in self.pieces])
        bare = (piece.removeprefix("##").replace("▁", " ") for piece in self.pieces)
        return np.array([1 if re.fullmatch("<0x..>", piece) else max(len(piece.encode()), 1) for piece in bare])

    @functools.cached_property
    def spells_bytes(self) -> bool:
        """Whether tokens' offsets follow from their lengths. Asking the tokenizer for them costs half as much again."""
        if self.plain.normalizer is not None or type(self.plain.decoder).__name__ != "ByteLevel":
            return False
        encoding = self.plain.encode(AWKWARD_TEXT, add_special_tokens=False)
        ranges = self.ranges_from_lengths(AWKWARD_TEXT.encode(), np.array(encoding.ids))
        return ranges is not None and np.array_equal(ranges, encoding.offsets)

    def ranges_from_lengths(self, text: bytes, tokens: np.ndarray) -> np.ndarray | None:
        """With `spells_bytes`: the tokens' ranges of characters, as [tokens, 2]."""
        lengths = self.byte_lengths.take(tokens)
        if lengths.sum() != len(text):
            return None  # Some vocabularies lack a few bytes, and leave them out.
        ends = lengths.cumsum()
        # Bytes of the form 10xxxxxx continue a character.
        continuing = np.flatnonzero((np.frombuffer(text, np.uint8) & 0xC0) == 0x80)
        starts = ends - lengths
        if len(continuing):
            starts -= continuing.searchsorted(starts, "right")
            ends -= continuing.searchsorted(ends)
        return np.stack([starts, ends]).T

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        """For each token, whether whitespace comes before or at its start."""
        if type(self.backend.model).__name__ == "WordPiece":
            return np.array([not piece.startswith("##") for piece in self.pieces])
        return np.array([piece.startswith(("Ġ", "Ċ", "ĉ", "▁", " ", "\n", "<0x0A>")) for piece in self.pieces])

    @functools.cached_property
    def _endings(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token, whether it ends a sentence if whitespace follows, and whether it always does."""
        texts = self.backend.decode_batch([[index] for index in range(self.size)])
        soft = np.array([bool(_SENTENCE_END.search(text)) for text in texts])
        hard = np.array([bool(_HARD_END.search(text)) for text in texts])
        return soft, hard

    def sentence_ends(self, tokens: np.ndarray) -> np.ndarray:
        """The positions after a line break, a CJK full stop, or a stop that whitespace follows."""
        soft, hard = self._endings
        return np.flatnonzero(hard[tokens[:-1]] | (soft[tokens[:-1]] & self.starts_word[tokens[1:]])) + 1


class TokenizersDisagree(Exception):
    """fastokens gave other tokens than transformers' tokenizer, so nothing that it gave for this shard is kept."""


class Tokens(NamedTuple):
    ids: np.ndarray
    ranges: np.ndarray = np.empty((0, 2), np.int32)  # [tokens, 2]: each token's characters, if they were asked for.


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
        for text, fast, reference in zip(sample, self._encode_fast(sample), self.encoder.encode(sample), strict=True):
            if fast.tolist() != reference:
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
