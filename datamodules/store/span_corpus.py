"""A corpus whose text store also has the spans of one local key.

Arrays, for D documents:

    spans (D items)  each span's first token, and the one after its last
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules.errors import RecordError
from datamodules.metadata.config import MetadataConfig
from datamodules.metadata.document import read_document
from datamodules.sources.shards import Shard
from datamodules.store.arrays import StoreWriter
from datamodules.store.corpus import BadRecords, Corpus, Document, OwnTokens, Texts
from datamodules.store.tokenising import TextTokenizer


@dataclass(frozen=True, kw_only=True)
class SpanCorpus(Corpus):
    key: str
    path: str | None = None

    @property
    def text_fields(self) -> list[str]:
        return [self.text_field, self.path or self.key]

    def settings(self) -> list[Any]:
        return [*super().settings(), "spans", self.key, self.path]

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        """The second text is the spans' ranges of characters in JSON, so that the split's digest covers them."""
        text = super().texts(fields).first
        spans = read_document(fields, text, self._config).spans.get(self.key, ())
        ranges = sorted({(span.start, span.end) for span in spans if span.start < span.end})
        return Texts(text, json.dumps(ranges))

    def own_tokens(self, writer: StoreWriter, tokenizer: TextTokenizer, shard: Shard, bad: BadRecords) -> OwnTokens:
        return functools.partial(_tokenise, writer, tokenizer, bad)

    @functools.cached_property
    def _config(self) -> MetadataConfig:
        return MetadataConfig(keys=[self.key], paths={self.key: self.path} if self.path else {})


def _tokenise(
    writer: StoreWriter, tokenizer: TextTokenizer, bad: BadRecords, block: list[Document]
) -> list[tuple[Document, np.ndarray]]:
    found = []
    spans = []
    for document in block:
        try:
            ids, ranges = tokenizer.with_ranges(document.texts.first)
        except RecordError as error:
            bad.reject(document.number, document.record, error)
            continue
        found.append((document, ids))
        if len(ids):
            span_ranges = np.array(json.loads(document.texts.second or "[]"), np.int64).reshape(-1, 2)
            span_starts, span_ends = span_ranges.T
            token_starts, token_ends = ranges.T
            # Every token that has one of the span's characters.
            first = token_ends.searchsorted(span_starts, "right")
            stop = token_starts.searchsorted(span_ends)
            spans.append(np.stack([first, stop], axis=1)[first < stop])
    writer.append_items("spans", spans, np.int32)
    return found
