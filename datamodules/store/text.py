"""The text store: each document of a shard tokenised alone. It depends on no metadata setting.

Arrays, for D documents:

    text (D items)            the text's tokens
    text_bytes, record, hash  [D]: UTF-8 size, place among the shard's records, and a hash of the text
    ranges (D items)          each token's range of characters, only for a document that may have spans, and only if
                              the ranges cannot be worked out from the tokens' lengths

A paired corpus adds the arrays of `datamodules.store.pairs`.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from datamodules.errors import MetalmError, RecordError
from datamodules.store import tokenising
from datamodules.store.arrays import Store, StoreWriter
from datamodules.store.corpus import BadRecords, Document, OwnTokens
from datamodules.store.pairs import PairWriter
from datamodules.store.tokenising import TextTokenizer, Tokens

_NO_RANGES = np.empty((0, 2), np.int32)


class Tokenised(NamedTuple):
    position: int  # In the text store.
    document: Document
    tokens: Tokens  # Its ranges are empty unless they are stored.
    hash: int
    label: float = 0.0  # As the store of a paired corpus has it.


class TextWriter:
    def __init__(
        self,
        writer: StoreWriter,
        tokenizer: TextTokenizer,
        bad: BadRecords,
        pairs: PairWriter | None,
        own_tokens: OwnTokens | None = None,
    ) -> None:
        self.documents = 0
        self.emptied = 0  # Texts that gave no tokens: a tokenizer may normalise a whole text away.
        self._writer = writer
        self._tokenizer = tokenizer
        self._bad = bad
        self._pairs = pairs
        self._own_tokens = own_tokens

    def tokenise(self, block: list[Document]) -> list[Tokenised]:
        """Tokenise and store the documents, and give those that are kept."""
        kept: list[Tokenised] = []
        sizes = []
        for document, tokens in self._tokens(block):
            if not len(tokens.ids) and self._pairs is None:
                self.emptied += 1
                continue
            raw = document.texts.first.encode()
            sizes.append(len(raw))
            kept.append(Tokenised(self.documents + len(kept), document, tokens, text_hash(raw)))
        self.documents += len(kept)

        writer = self._writer
        writer.append_items("text", [each.tokens.ids for each in kept], self._tokenizer.encoder.dtype)
        writer.append_items("ranges", [each.tokens.ranges for each in kept], np.int32)
        writer.append("text_bytes", sizes, np.int64)
        writer.append("record", [each.document.number for each in kept], np.int64)
        writer.append("hash", [each.hash for each in kept], np.uint64)
        if self._pairs is None:
            return kept
        labels = self._pairs.write([each.document for each in kept], [each.tokens.ids for each in kept])
        return [each._replace(label=label) for each, label in zip(kept, labels, strict=True)]

    def _tokens(self, block: list[Document]) -> list[tuple[Document, Tokens]]:
        if self._own_tokens is not None:
            return [(document, Tokens(ids, _NO_RANGES)) for document, ids in self._own_tokens(block)]
        spells_bytes = self._tokenizer.encoder.spells_bytes
        needs_ranges = [not spells_bytes and _may_have_spans(document.record.fields) for document in block]
        is_long = [len(document.texts.first) > tokenising.WINDOW_CHARACTERS for document in block]
        is_batched = [not (ranges or long) for ranges, long in zip(needs_ranges, is_long, strict=True)]
        texts = [document.texts.first for document, batched in zip(block, is_batched, strict=True) if batched]
        batched_ids = iter(self._tokenizer.encode(texts))

        found = []
        for document, batched, keeps_ranges in zip(block, is_batched, needs_ranges, strict=True):
            if batched:
                found.append((document, Tokens(next(batched_ids), _NO_RANGES)))
                continue
            try:
                tokens = self._tokenizer.with_ranges(document.texts.first)
            except RecordError as error:
                self._bad.reject(document.number, document.record, error)
                continue
            found.append((document, tokens if keeps_ranges else Tokens(tokens.ids, _NO_RANGES)))
        return found


class StoredText:
    """Gives what `TextWriter` gave for the same documents, from its store."""

    def __init__(self, store: Store, name: str, paired: bool) -> None:
        self._store = store
        self._name = name
        self._paired = paired

    def tokenise(self, block: list[Document]) -> list[Tokenised]:
        store = self._store
        indices = store["record"].searchsorted([document.number for document in block]).tolist()
        kept = []
        for document, index in zip(block, indices, strict=True):
            if index == store.length("record") or store["record"][index] != document.number:
                continue
            stored_hash = int(store["hash"][index])
            if stored_hash != text_hash(document.texts.first.encode()):
                raise MetalmError(
                    f"{self._name} gives other texts than when it was tokenised, though it seems unchanged.\n"
                    f"Run `metalm cache --remove --cache_dir {store.folder.parent}`, and start again."
                )
            tokens = Tokens(store.item("text", index), store.item("ranges", index).reshape(-1, 2))
            label = float(store["label"][index]) if self._paired else 0.0
            kept.append(Tokenised(index, document, tokens, stored_hash, label))
        return kept


def text_hash(text: bytes) -> int:
    return int.from_bytes(hashlib.sha256(text).digest()[:8])


def _may_have_spans(fields: Mapping[str, Any]) -> bool:
    """Whatever key is asked for later, a span is an entry with a `char_end_idx`."""
    for value in fields.values():
        if isinstance(value, str):
            if value.startswith(("{", "[")) and "char_end_idx" in value:
                return True
        elif isinstance(value, list | Mapping) and b"char_end_idx" in _serialised(value):
            return True
    return False


def _serialised(value: Any) -> bytes:
    try:
        return orjson.dumps(value, repr, orjson.OPT_NON_STR_KEYS)
    except TypeError:  # An integer beyond 64 bits.
        return ascii(value).encode()
