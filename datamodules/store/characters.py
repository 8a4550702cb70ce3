"""A corpus that keeps no document, and lists all the characters of a shard's records in its manifest.

So the characters that a tokenizer lacks are found as tokens are: shard by shard, on any executor, and once.
"""

import contextlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from datamodules.errors import RecordError
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.metadata.document import read_document
from datamodules.metadata.formats import custom_formats, format_of, ordered_tags
from datamodules.metadata.transforms import Where, passes_filter
from datamodules.read.records import BadRecord, Record
from datamodules.read.shards import Shard
from datamodules.store.text import Corpus, Document, Texts, TextUse, TextWriter
from datamodules.store.tokenising import Tokens
from datamodules.store.vocabulary import layout_in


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
        return texts if texts.first.strip() or not self.scanned.keeps_empty_texts else texts._replace(first="a")

    def writer_class(self) -> type[TextWriter]:
        return _CharacterWriter

    def characters(self, block: list[Document], normalizer: Any) -> set[str]:
        characters: set[str] = set()
        whole_token = re.compile("|".join(map(re.escape, self.whole_tokens)))
        for document in filter(self._is_kept, block):
            for text, is_input in self._texts(document):
                text = whole_token.sub("", text) if self.whole_tokens else text
                characters.update(set(text) - {"\n", "\t"} if is_input else [*set(text), *layout_in(text)])
                if normalizer and not unicodedata.is_normalized("NFKC", text):
                    # A letter and its accent may become one character, which neither becomes alone.
                    characters.update(set(normalizer.normalize_str(text)) - {"\n", "\t"})
        return characters

    def _is_kept(self, document: Document) -> bool:
        try:
            return passes_filter(document.record.fields, self.where, self.formats[0])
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


class CharacterManifest(NamedTuple):
    characters: list[str]


class _CharacterWriter(TextWriter):
    corpus: CharacterCorpus
    _characters: frozenset[str] = frozenset()

    def encode(self, block: list[Document]) -> list[tuple[Document, Tokens]]:
        self._characters |= self.corpus.characters(block, self.tokenizer.encoder.backend.normalizer)
        return []

    def finish(self, counts: Counter[str]) -> None:
        super().finish(counts)
        self.store.record(CharacterManifest(sorted(self._characters)))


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
