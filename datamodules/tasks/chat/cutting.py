"""Tokenise conversations through their template, and truncate each at a turn so that it fits a row.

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
from typing import Any

import numpy as np

from datamodules.errors import RecordError
from datamodules.read.shards import digest_of
from datamodules.store.arrays import Store, utf8
from datamodules.store.cutting import DocumentBlock, LongExamples, Tally
from datamodules.store.text import Corpus, Document, Texts, TextWriter
from datamodules.store.tokenising import WINDOW_CHARACTERS, Encoder, Tokens
from datamodules.tasks.chat.template import FIELDS, TURN, ChatTemplate, Conversation, read_conversation

# A prefix's budget adds up the tokens of its parts. Tokenised as running text, with the conversation's first word, it
# can be this much longer.
PREFIX_SLACK = 2


@dataclass(frozen=True, kw_only=True)
class ChatCorpus(Corpus):
    """A conversation's text is its messages as JSON, so the hold-out depends on neither layout nor template."""

    messages_field: str | None = None
    # These are known once the tokenizer is.
    template: str = ""
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    control_tokens: Mapping[int, str] = dataclasses.field(default_factory=dict)
    keeps_value_texts = True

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

    def writer_class(self) -> type[TextWriter]:
        return _ConversationWriter

    @functools.cached_property
    def _format_digest(self) -> str:
        return digest_of([self.template, sorted(self.variables.items()), sorted(self.control_tokens.items())])


def stored_turns(store: Store, document: int) -> np.ndarray:
    return store.item("turns", document).view(TURN)


@functools.lru_cache(maxsize=1)
def _template(source: str, variables: tuple[tuple[str, str], ...], encoder: Encoder) -> ChatTemplate:
    return ChatTemplate(source, dict(variables), encoder)


class _ConversationWriter(TextWriter):
    corpus: ChatCorpus

    def encode(self, block: list[Document]) -> list[tuple[Document, Tokens]]:
        template = _template(self.corpus.template, tuple(self.corpus.variables.items()), self.tokenizer.encoder)
        documents = []
        rendered = []
        for document in block:
            try:
                rendered.append(template.render(Conversation(*json.loads(document.texts.first))))
            except RecordError as error:
                self.bad.reject(document.number, document.record, error)
                continue
            documents.append(document)
        encoded = template.encode(rendered)
        store = self.store
        store.append_items("turns", [each.turns.view(np.int32) for each in encoded], np.int32)
        store.append("lead_tokens", [each.lead_tokens for each in encoded], np.int32)
        store.append("lacks_words", [each.lacks_words for each in rendered], np.uint8)
        store.append_items("first_word", [utf8(each.first_word) for each in encoded], np.uint8)
        store.append_items("place", [utf8(self.shard.stored_place(each.record.place)) for each in documents], np.uint8)
        return [(document, Tokens(each.ids)) for document, each in zip(documents, encoded, strict=True)]


@dataclass(frozen=True)
class TurnPolicy:
    """In the table, `stop` counts all the tokens that a conversation keeps, and `text_tokens` its targets."""

    seq_len: int
    long_examples: LongExamples

    @property
    def affix_cap(self) -> int:
        return self.seq_len // 2

    def examples(self, block: DocumentBlock, encoder: Encoder, tally: Tally) -> np.ndarray:
        rows = block.rows
        prefix_budget = with_slack(block.affix_budget)
        budgets = (self.seq_len - prefix_budget).tolist()
        for row, document, budget in zip(rows, block.in_text_store.tolist(), budgets, strict=True):
            turns = stored_turns(block.text, document)
            if block.text["lacks_words"][document]:
                tally.report("shortened_by_template", block.text, [document])
            if row["stop"] > budget:
                uncut_targets = _target_count(turns)
                turns = turns[(turns["cut"] <= budget) & (self.long_examples == "cut")]
                row["stop"] = turns["cut"].max(initial=0)
                tally.counts["dropped_tokens"] += uncut_targets - _target_count(turns)
                tally.report("cut_examples" if len(turns) else "long_examples", block.text, [document])
            row["text_tokens"] = _target_count(turns)
            row["bytes"] = turns["bytes"].sum()
        rows["bare_length"] = rows["stop"]
        rows["full_length"] = rows["stop"] + prefix_budget
        return rows[rows["text_tokens"] > 0]


def with_slack(budgets: np.ndarray) -> np.ndarray:
    return budgets + PREFIX_SLACK * (budgets > 0)


def _target_count(turns: np.ndarray) -> int:
    return int((turns["stop"] - turns["start"]).sum())
