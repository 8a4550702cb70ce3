"""Make one example of each conversation, and put it together with its metadata.

In the table, `stop` counts all the tokens that a conversation keeps, and `text_tokens` those that are targets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datamodules.chat.prefix import Opening, opening
from datamodules.chat.template import ChatTemplate
from datamodules.encoder import Encoder
from datamodules.examples.affixes import Affixes
from datamodules.examples.assembly import Assembled, Assembler
from datamodules.examples.building import Block, Tally
from datamodules.examples.controls import Occurrence
from datamodules.examples.fitting import LISTED_PLACES, LongExamples
from datamodules.examples.table import ExampleTable
from datamodules.kinds import Kind
from datamodules.metadata.config import MetadataConfig
from datamodules.store.arrays import Store
from datamodules.store.conversations import stored_turns
from datamodules.store.metadata import GLOBAL
from datamodules.store.pairs import stored_text
from datamodules.vocabulary import Vocabulary

# A prefix's budget adds up the tokens of its parts. Tokenised as running text, with the conversation's first word, it
# can be this much longer.
PREFIX_SLACK = 2
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class TurnPolicy:
    seq_len: int
    long_examples: LongExamples

    @property
    def affix_cap(self) -> int:
        return self.seq_len // 2

    def examples(self, block: Block, encoder: Encoder, tally: Tally) -> np.ndarray:
        rows = block.rows
        prefix_budget = _with_slack(block.affix_budget)
        budgets = (self.seq_len - prefix_budget).tolist()
        for row, document, budget in zip(rows, block.in_text_store.tolist(), budgets, strict=True):
            turns = stored_turns(block.text, document)
            if block.text["lacks_words"][document]:
                _report(tally, "shortened_by_template", block.text, document)
            if row["stop"] > budget:
                uncut_targets = _target_count(turns)
                turns = turns[(turns["cut"] <= budget) & (self.long_examples == "cut")]
                row["stop"] = turns["cut"].max(initial=0)
                tally.counts["dropped_tokens"] += uncut_targets - _target_count(turns)
                _report(tally, "cut_examples" if len(turns) else "long_examples", block.text, document)
            row["text_tokens"] = _target_count(turns)
            row["bytes"] = turns["bytes"].sum()
        rows["bare_length"] = rows["stop"]
        rows["full_length"] = rows["stop"] + prefix_budget
        return rows[rows["text_tokens"] > 0]


class _Sequence(NamedTuple):
    """A conversation, or its opening. Each array has an entry for each token."""

    tokens: np.ndarray
    kinds: np.ndarray
    is_target: np.ndarray


_EMPTY = _Sequence(np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, bool))


class ChatAssembler(Assembler):
    """The template's tokens, with the prefix after BOS or else before them all. The assistant's turns are the text."""

    def __init__(
        self,
        table: ExampleTable,
        affixes: Affixes,
        vocabulary: Vocabulary,
        config: MetadataConfig,
        seed: int,
        controlled_keys: Sequence[str] | None,
        template: ChatTemplate,
    ) -> None:
        super().__init__(table, affixes, vocabulary, config, seed, controlled_keys)
        self._template = template

    def drawn_lengths(self, examples: np.ndarray) -> np.ndarray:
        return examples["bare_length"] + _with_slack(self.affixes.budget(examples, self._drawn(examples)))

    def target_count(self, examples: np.ndarray) -> int:
        if self._trained.any():
            return int(self.assemble(examples).is_target.sum())
        return int(examples["text_tokens"].sum())

    def assemble(self, examples: np.ndarray) -> Assembled:
        shown = self._shown(examples)
        budgets = _with_slack(self.affixes.budget(examples, shown)).tolist()
        written = np.asarray(shown.keys) & (examples["presence"] == GLOBAL)
        conversations = []
        stored = zip(examples, self.table.text(examples), self.table.documents(examples), strict=True)
        for index, (example, tokens, (store, document)) in enumerate(stored):
            conversation = self._without_prefix(tokens, stored_turns(store, document))
            if budgets[index]:
                lead = tokens[: store["lead_tokens"][document]].tolist()
                values = self._values(example, written[index])
                first_word = stored_text(store, "first_word", document)
                uncapped = opening(self._template, self.config, values, lead, first_word)
                start = self._opening_part(uncapped.within(len(lead) + budgets[index]), example)
                conversation = _with_opening(conversation, start, replaced=len(lead))
            conversations.append(conversation)
        tokens, kinds, is_target = map(np.concatenate, zip(_EMPTY, *conversations, strict=True))
        lengths = np.array([len(conversation.tokens) for conversation in conversations], np.int64)
        return Assembled(tokens, kinds, is_target, lengths)

    def _without_prefix(self, tokens: np.ndarray, turns: np.ndarray) -> _Sequence:
        kinds = np.full(len(tokens), Kind.CONTEXT, np.uint8)
        if self._template.bos:
            kinds[:1] = Kind.BOS
        for start, stop, cut, _ in turns.tolist():
            if cut <= len(tokens):
                kinds[start:stop] = Kind.TEXT
        return _Sequence(tokens, kinds, is_target=kinds == Kind.TEXT.value)

    def _values(self, example: np.void, written: np.ndarray) -> list[str | None]:
        store = self.table.shards[example["shard"]].metadata
        first = int(example["document"]) * len(written)
        longest = self.affixes.cap * _MOST_CHARACTERS_PER_TOKEN
        return [
            stored_text(store, "value_texts", first + key)[:longest] if is_written else None
            for key, is_written in enumerate(written)
        ]

    def _opening_part(self, first: Opening, example: np.void) -> _Sequence:
        tokens = first.ids
        for key, control in enumerate(self._controls):
            replaced = first.in_value & (first.keys == key)
            if control and replaced.any():
                occurrence = Occurrence(
                    key, local=False, number=int(example["number"]), start=0, epoch=int(example["epoch"])
                )
                tokens[replaced] = control.tokens(int(replaced.sum()), occurrence)
        kinds = np.where(first.in_prefix, Kind.PREFIX, Kind.CONTEXT).astype(np.uint8)
        if self._template.bos:
            kinds[:1] = Kind.BOS
        is_target = np.isin(first.keys, np.flatnonzero(self._trained))
        is_target[0] = False  # Without a BOS, nothing predicts it.
        return _Sequence(tokens, kinds, is_target)


def _with_opening(conversation: _Sequence, start: _Sequence, replaced: int) -> _Sequence:
    """The conversation with `start` in place of its first `replaced` tokens."""
    return _Sequence(*(np.concatenate([new, old[replaced:]]) for new, old in zip(start, conversation, strict=True)))


def _with_slack(budgets: np.ndarray) -> np.ndarray:
    return budgets + PREFIX_SLACK * (budgets > 0)


def _target_count(turns: np.ndarray) -> int:
    return int((turns["stop"] - turns["start"]).sum())


def _report(tally: Tally, name: str, store: Store, document: int) -> None:
    tally.counts[name] += 1
    if len(tally.places[name]) < LISTED_PLACES:
        tally.places[name].append(stored_text(store, "place", document))
