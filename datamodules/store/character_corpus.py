"""A corpus that keeps no document. Its text store has one fact, `characters`: all those of a shard's records.

So characters are found as tokens are: shard by shard, on any executor, and once for any content.
"""

import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from datamodules.additions import layout_in
from datamodules.errors import RecordError
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.metadata.document import find_value, read_document
from datamodules.metadata.formats import custom_formats, format_of
from datamodules.metadata.render import ordered_tags
from datamodules.metadata.where import Where, matches
from datamodules.sources import BadRecord, Record
from datamodules.sources.shards import Shard
from datamodules.store.arrays import StoreWriter
from datamodules.store.corpus import BadRecords, Corpus, Document, OwnTokens, Texts
from datamodules.store.tokenising import TextTokenizer

# What a record's first or second text is to the model. A `conversation` is JSON whose strings are targets.
TextUse = Literal["target", "input", "conversation", "ignored"]


@dataclass(frozen=True, kw_only=True)
class CharacterCorpus(Corpus):
    """Line breaks, tabs and indentation count in targets and metadata, and not in an input."""

    scanned: Corpus
    uses: tuple[TextUse, TextUse]
    formats: Sequence[MetadataConfig]
    where: Where
    whole_tokens: Sequence[str]  # Each is one token already, so its characters do not count.

    @property
    def text_fields(self) -> list[str]:
        return self.scanned.text_fields

    def settings(self) -> list[Any]:
        formats = [[format_settings(config), custom_formats(config)] for config in self.formats]
        return [self.scanned.settings(), "characters", self.uses, formats, self.where, self.whole_tokens]

    def records(self, shard: Shard, other_fields: Sequence[str] = ()) -> Iterator[Record | BadRecord]:
        return self.scanned.records(shard, other_fields)

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        """A record with an empty first text would be skipped, though an example may have just a second."""
        texts = self.scanned.texts(fields)
        return texts if texts.first.strip() or not self.scanned.paired else texts._replace(first="a")

    def own_tokens(self, writer: StoreWriter, tokenizer: TextTokenizer, shard: Shard, bad: BadRecords) -> OwnTokens:
        return functools.partial(self._collect, writer, tokenizer.encoder.backend.normalizer)

    def _collect(self, writer: StoreWriter, normalizer: Any, block: list[Document]) -> list[Any]:
        found = set(writer.facts.get("characters", ()))
        whole_token = re.compile("|".join(map(re.escape, self.whole_tokens)))
        for document in filter(self._is_kept, block):
            for text, is_input in self._texts(document):
                text = whole_token.sub("", text) if self.whole_tokens else text
                found.update(set(text) - {"\n", "\t"} if is_input else [*set(text), *layout_in(text)])
                if normalizer and not unicodedata.is_normalized("NFKC", text):
                    # A letter and its accent may become one character, which neither becomes alone.
                    found.update(set(normalizer.normalize_str(text)) - {"\n", "\t"})
        writer.facts["characters"] = sorted(found)
        return []

    def _is_kept(self, document: Document) -> bool:
        config = self.formats[0]
        fields = document.record.fields
        try:
            return all(matches(key, find_value(fields, key, config), wanted, config) for key, wanted in self.where)
        except RecordError:
            return True  # The order of an ambiguous date is not known yet, so the record may be kept.

    def _texts(self, document: Document) -> Iterator[tuple[str, bool]]:
        """Each text and piece of metadata, and whether it is only an input."""
        for text, use in zip((document.texts.first, document.texts.second), self.uses, strict=True):
            if text and use != "ignored":
                parts = _strings(json.loads(text)) if use == "conversation" else [text]
                yield from ((part, use == "input") for part in parts)
        for config in self.formats:
            yield "".join(_written_metadata(document, config)), False


def _written_metadata(document: Document, config: MetadataConfig) -> Iterator[str]:
    """A bad value is left out here. It is reported when the text is tokenised."""
    with contextlib.suppress(RecordError):
        metadata = read_document(document.record.fields, document.texts.first, config)
        for key, value in metadata.values.items():
            with contextlib.suppress(RecordError):
                yield format_of(key).label(key, config) + format_of(key).value(key, value, config)
        tags = ordered_tags(metadata, config) if metadata.spans else None
        if tags is not None:
            yield from set(tags.texts)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
