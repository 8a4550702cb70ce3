"""The part of a tokenizer that preparation needs. It imports neither torch nor transformers, so workers start fast."""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import orjson
from tokenizers import Tokenizer

AWKWARD_TEXT = "The  ferry left\n\t Oban, café 東京 🌊 1926. "
_SENTENCE_END = re.compile(r"[.!?…][\"'”’)\]]*$")
_HARD_END = re.compile(r"\n|[。！？]")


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
