"""A corpus of conversations, and what the text store holds for it beside the tokens.

Arrays, for D conversations:

    turns (D items)       the assistant's turns, as rows of `TURN`
    lead_tokens           [D], and first_word (D items) in UTF-8: what is tokenised again after a prefix
    lacks_words           [D]: whether the template left out a part of an assistant's turn
    place (D items)       where the record is, in UTF-8, for messages
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from datamodules.chat.messages import FIELDS, Conversation, read_conversation
from datamodules.chat.template import TURN, ChatTemplate
from datamodules.encoder import Encoder
from datamodules.errors import RecordError
from datamodules.sources.shards import Shard, digest_of
from datamodules.store.arrays import Store, StoreWriter
from datamodules.store.corpus import BadRecords, Corpus, Document, OwnTokens, Texts
from datamodules.store.pairs import utf8
from datamodules.store.tokenising import WINDOW_CHARACTERS, TextTokenizer


@dataclass(frozen=True, kw_only=True)
class ChatCorpus(Corpus):
    """A conversation's text is its messages as JSON, so the hold-out depends on neither layout nor template."""

    messages_field: str | None = None
    # These are known once the tokenizer is.
    template: str = ""
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    control_tokens: Mapping[int, str] = dataclasses.field(default_factory=dict)
    keeps_value_texts: ClassVar[bool] = True

    @property
    def text_fields(self) -> list[str]:
        return [self.messages_field, "system", "tools"] if self.messages_field else list(FIELDS)

    def settings(self) -> list[Any]:
        return [dataclasses.astuple(self.options), "chat", self.messages_field, self._format_digest]

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        text = json.dumps(read_conversation(fields, self.messages_field), ensure_ascii=False, default=str)
        if len(text) > WINDOW_CHARACTERS:
            raise RecordError(f"the conversation is over the limit of {WINDOW_CHARACTERS:,} characters.")
        # The second text goes into the split's digest, so that resuming with another template is noticed.
        return Texts(text, self._format_digest)

    def own_tokens(self, writer: StoreWriter, tokenizer: TextTokenizer, shard: Shard, bad: BadRecords) -> OwnTokens:
        template = _template(self.template, tuple(self.variables.items()), tokenizer.encoder)
        return functools.partial(_tokenise, template, writer, shard, bad)

    @functools.cached_property
    def _format_digest(self) -> str:
        return digest_of([self.template, sorted(self.variables.items()), sorted(self.control_tokens.items())])


def stored_turns(store: Store, document: int) -> np.ndarray:
    return store.item("turns", document).view(TURN)


@functools.lru_cache(maxsize=1)
def _template(source: str, variables: tuple[tuple[str, str], ...], encoder: Encoder) -> ChatTemplate:
    return ChatTemplate(source, dict(variables), encoder)


def _tokenise(
    template: ChatTemplate, writer: StoreWriter, shard: Shard, bad: BadRecords, block: list[Document]
) -> list[tuple[Document, np.ndarray]]:
    documents = []
    rendered = []
    for document in block:
        try:
            rendered.append(template.render(Conversation(*json.loads(document.texts.first))))
        except RecordError as error:
            bad.reject(document.number, document.record, error)
            continue
        documents.append(document)
    encoded = template.encode(rendered)
    writer.append_items("turns", [each.turns.view(np.int32) for each in encoded], np.int32)
    writer.append("lead_tokens", [each.lead_tokens for each in encoded], np.int32)
    writer.append("lacks_words", [each.lacks_words for each in rendered], np.uint8)
    writer.append_items("first_word", [utf8(each.first_word) for each in encoded], np.uint8)
    writer.append_items("place", [utf8(shard.stored_place(each.record.place)) for each in documents], np.uint8)
    return [(document, each.ids) for document, each in zip(documents, encoded, strict=True)]
