"""Tokenise conversations into examples, and truncate each example at a turn so that it fits a row.

A conversation is one document, so its examples are held out together. Its tokens are those of its examples, end to end.
Arrays, for D conversations:

    examples (D items)     in JSON, each `Example` with its length in place of its ids
    lacks_words            [D]: whether the template left out a part of an assistant's turn
    is_whole               [D]: whether the rendering of the whole conversation has every turn after its prompt
    place (D items)        where the record is, in UTF-8, for messages
"""

import bisect
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson
from tokenizers import Encoding

from datamodules.errors import RecordError
from datamodules.read.shards import digest_of
from datamodules.store.arrays import Store, utf8
from datamodules.store.cutting import DocumentBlock, LongExamples, Tally
from datamodules.store.text import Corpus, Document, Texts, TextWriter
from datamodules.store.tokenising import WINDOW_CHARACTERS, Encoder, Tokens
from datamodules.tasks.chat.conversation import CONTEXT_FIELDS, TURN_FIELDS, Conversation, is_trained, read_conversation
from datamodules.tasks.chat.template import ChatTemplate, ControlTokens, Rendered, Turn, shared_start, template_name

# A prefix's budget adds up the tokens of its parts. Tokenised as running text, with the conversation's first word, it
# can be this much longer.
PREFIX_SLACK = 2

_FIRST_WORD = re.compile(r"\s*\S*")


class Span(NamedTuple):
    """An assistant's turn. Its tokens are counted from the start of its example."""

    start: int
    stop: int
    cut: int  # Where an example ends that is cut after this turn.
    bytes: int  # Without the token that ends it.


class Example(NamedTuple):
    ids: np.ndarray
    turns: list[Span]
    # A prefix can change the tokens of the word that follows it, so these are tokenised again with it.
    lead_tokens: int  # BOS, if it opens the conversation, and the first word or control token.
    first_word: str  # Empty if a control token comes first.

    @property
    def target_count(self) -> int:
        return sum(turn.stop - turn.start for turn in self.turns)

    def within(self, length: int) -> "Example":
        """Cut after the last turn that fits. If none does, nothing is left."""
        if len(self.ids) <= length:
            return self
        turns = [turn for turn in self.turns if turn.cut <= length]
        return self._replace(ids=self.ids[: turns[-1].cut if turns else 0], turns=turns)


class _Shared(NamedTuple):
    """A text, and the turns that it has right after their prompts."""

    text: str
    turns: list[Turn]


def encode(template: ChatTemplate, conversations: Sequence[Rendered]) -> list[list[Example]]:
    """The examples of each conversation. Its turns share one wherever that gives each of them its prompt's tokens."""
    by_conversation = [_shared_texts(rendered) for rendered in conversations]
    pieces = [_swapped_pieces(template.controls, shared) for texts in by_conversation for shared in texts]
    encoded = zip(pieces, template.controls.encode(["".join(each) for each in pieces]), strict=True)
    return [
        [example for shared in texts for example in _examples(template, shared.turns, *next(encoded))]
        for texts in by_conversation
    ]


def encode_prompt(template: ChatTemplate, prompt: str) -> Example:
    text = template.controls.swapped(prompt)
    ((ids, encoding),) = template.controls.encode([text])
    return Example(ids, [], *_lead(template, text, ids, encoding, len(ids)))


def _shared_texts(rendered: Rendered) -> list[_Shared]:
    texts: list[_Shared] = []
    for turn in reversed(rendered.turns):
        text = turn.prompt + turn.written
        for shared in texts:
            if shared.text.startswith(text) and len(text) <= len(shared.turns[0].prompt):
                shared.turns.insert(0, turn)
                break
        else:
            # What follows the last turn is kept, so that a plain conversation has the template's own tokens.
            is_whole = not texts and rendered.whole.startswith(text)
            texts.append(_Shared(rendered.whole if is_whole else text, [turn]))
    return texts[::-1]


def _swapped_pieces(controls: ControlTokens, shared: _Shared) -> list[str]:
    """Context and turns alternate, with context at both ends."""
    edges = [edge for prompt, written in shared.turns for edge in (len(prompt), len(prompt) + len(written))]
    return [controls.swapped(shared.text[start:stop]) for start, stop in itertools.pairwise([0, *edges, None])]


def _examples(
    template: ChatTemplate, turns: list[Turn], pieces: list[str], encoded: tuple[np.ndarray, Encoding]
) -> Iterator[Example]:
    """The example of a shared text, after one for each turn whose first characters change its prompt's last tokens."""
    controls = template.controls
    ids, encoding = encoded
    range_of: Any = encoding.token_to_chars  # Listing every token's range would take longer than these few searches.
    text = "".join(pieces)
    edges = list(itertools.accumulate(map(len, pieces)))
    after_end = _ids(controls, controls.swapped(template.end + template.after_end))[1:]
    spans = []
    for turn, prompt_end, turn_end in zip(turns, edges[::2], edges[1::2], strict=False):
        start = bisect.bisect_right(range(len(ids)), prompt_end, key=lambda place: range_of(place)[1])
        stop = bisect.bisect_left(range(len(ids)), turn_end, key=lambda place: range_of(place)[0])
        # No token crosses a control token, so only those since the prompt's last one can differ.
        prompt_tail = _ids(controls, text[max(text.rfind(controls.secret, 0, prompt_end), 0) : prompt_end])
        if ids[start - len(prompt_tail) : start].tolist() == prompt_tail:
            cut = stop + len(shared_start(ids[stop : stop + len(after_end)].tolist(), after_end))
            spans.append(Span(max(start, 1), stop, cut, template.size(turn)))  # Nothing predicts the first token.
            continue
        prompt = encode_prompt(template, turn.prompt)
        apart = np.concatenate([prompt.ids, controls.continuation(text[prompt_end:turn_end])])
        yield prompt._replace(ids=apart, turns=[Span(len(prompt.ids), len(apart), len(apart), template.size(turn))])
    if spans:
        yield Example(ids, spans, *_lead(template, text, ids, encoding, limit=spans[0].start))


@functools.lru_cache(maxsize=16)
def _ids(controls: ControlTokens, swapped: str) -> list[int]:
    """Most prompts end alike, so few are tokenised."""
    ((ids, _),) = controls.encode([swapped])
    return ids.tolist()


def _lead(template: ChatTemplate, text: str, ids: np.ndarray, encoding: Encoding, limit: int) -> tuple[int, str]:
    """An example's `lead_tokens`, of which there are at most `limit`, and its `first_word`."""
    stand_ins = template.controls.stand_ins
    # A tokenizer's template for tools may lack the BOS that its default one has.
    first = int(bool(template.bos) and text.startswith(template.controls.swapped(template.bos)))
    if first >= limit:
        return first, ""
    if ids[first] in stand_ins:
        return first + 1, ""
    ranges = encoding.offsets
    word = _FIRST_WORD.match(text, ranges[first][0])
    assert word is not None
    count = first + 1
    while count < limit and ranges[count][0] < word.end() and ids[count] not in stand_ins:
        count += 1
    return count, text[ranges[first][0] : ranges[count - 1][1]]


@dataclass(frozen=True, kw_only=True)
class ChatCorpus(Corpus):
    """A conversation's text is its messages as JSON, so the hold-out depends on neither layout nor template."""

    messages_field: str | None = None
    # These are known once the tokenizer is.
    templates: Mapping[str, str] = dataclasses.field(default_factory=dict)
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    control_tokens: Mapping[int, str] = dataclasses.field(default_factory=dict)
    keeps_value_texts = True

    @property
    def text_fields(self) -> list[str]:
        return [*([self.messages_field] if self.messages_field else TURN_FIELDS), *CONTEXT_FIELDS]

    def settings(self) -> list[Any]:
        return [dataclasses.astuple(self.options), "examples", self.messages_field, self._format_digests]

    def texts(self, fields: Mapping[str, Any]) -> Texts:
        conversation = read_conversation(fields, self.messages_field)
        if not any(map(is_trained, conversation.messages)):
            raise RecordError("the conversation has no assistant turn to train on.")
        text = conversation.to_json()
        if len(text) > WINDOW_CHARACTERS:
            raise RecordError(f"the conversation is over the limit of {WINDOW_CHARACTERS:,} characters.")
        # The second text goes into the split's digest, so that resuming with another template is noticed.
        return Texts(text, self._format_digests.get(template_name(self.templates, conversation)))

    def writer_class(self) -> type[TextWriter]:
        return _ConversationWriter

    @functools.cached_property
    def _format_digests(self) -> dict[str, str]:
        digests = {}
        for name, source in self.templates.items():
            # Only the tokens that the template can write, so that adding a marker tokenises nothing again.
            written = "".join([source, *self.variables.values()])
            controls = sorted((index, text) for index, text in self.control_tokens.items() if text in written)
            digests[name] = digest_of([source, sorted(self.variables.items()), controls])
        return digests


@functools.lru_cache(maxsize=1)
def _template(sources: tuple[Any, ...], variables: tuple[Any, ...], encoder: Encoder) -> ChatTemplate:
    return ChatTemplate(dict(sources), dict(variables), encoder)


class _ConversationWriter(TextWriter):
    corpus: ChatCorpus

    def encode(self, block: list[Document]) -> list[tuple[Document, Tokens]]:
        corpus = self.corpus
        template = _template(tuple(corpus.templates.items()), tuple(corpus.variables.items()), self.tokenizer.encoder)
        documents = []
        rendered = []
        for document in block:
            try:
                rendered.append(template.render(Conversation(*json.loads(document.texts.first))))
            except RecordError as error:
                self.bad.reject(document.number, document.record, error)
                continue
            documents.append(document)
        encoded = encode(template, rendered)
        stored = [json.dumps([(len(ids), *rest) for ids, *rest in examples]) for examples in encoded]
        is_whole = [all(each.whole.startswith("".join(turn)) for turn in each.turns) for each in rendered]
        store = self.store
        store.append_items("examples", list(map(utf8, stored)), np.uint8)
        store.append("lacks_words", [each.lacks_words for each in rendered], np.uint8)
        store.append("is_whole", is_whole, np.uint8)
        store.append_items("place", [utf8(self.shard.stored_place(each.record.place)) for each in documents], np.uint8)
        tokens = [Tokens(np.concatenate([example.ids for example in examples])) for examples in encoded]
        return list(zip(documents, tokens, strict=True))


def stored_examples(store: Store, document: int) -> dict[int, Example]:
    """A conversation's examples, by the token of the conversation at which each starts."""
    ids = store.item("text", document)
    examples = {}
    start = 0
    for length, turns, lead_tokens, first_word in orjson.loads(store.item("examples", document).data):
        examples[start] = Example(ids[start : start + length], list(map(Span._make, turns)), lead_tokens, first_word)
        start += length
    return examples


@dataclass(frozen=True)
class TurnPolicy:
    """In the table, `start` and `stop` span all the tokens that an example keeps, and `text_tokens` are its targets."""

    seq_len: int
    long_examples: LongExamples

    @property
    def affix_cap(self) -> int:
        return self.seq_len // 2

    def examples(self, block: DocumentBlock, encoder: Encoder, tally: Tally) -> np.ndarray:
        prefix_budget = with_slack(block.affix_budget)
        documents = zip(block.in_text_store.tolist(), (self.seq_len - prefix_budget).tolist(), strict=True)
        kept = [self._kept(block.text, document, budget, tally) for document, budget in documents]
        counts = list(map(len, kept))
        rows = block.rows.repeat(counts)
        columns = np.array(list(itertools.chain(*kept)), np.int64).reshape(-1, 4).T
        rows["start"], rows["bare_length"], rows["text_tokens"], rows["bytes"] = columns
        rows["stop"] = rows["start"] + rows["bare_length"]
        rows["text_at"] += rows["start"]
        rows["full_length"] = rows["bare_length"] + prefix_budget.repeat(counts)
        return rows

    def _kept(self, text: Store, document: int, budget: int, tally: Tally) -> list[tuple[int, int, int, int]]:
        """The start, the length, the targets and the bytes of each of a conversation's examples that is kept."""
        examples = stored_examples(text, document)
        is_long = any(len(example.ids) > budget for example in examples.values())
        kept = {start: cut for start, example in examples.items() if (cut := example.within(budget)).turns}
        if is_long and self.long_examples == "skip":
            kept = {}
        if is_long:
            tally.counts["dropped_tokens"] += sum(example.target_count for example in examples.values())
            tally.counts["dropped_tokens"] -= sum(example.target_count for example in kept.values())
            tally.report("cut_examples" if kept else "long_examples", text, [document])
        if text["lacks_words"][document]:
            tally.report("shortened_by_template", text, [document])
        tally.counts["rebuilt"] += not text["is_whole"][document]
        return [
            (start, len(example.ids), example.target_count, sum(turn.bytes for turn in example.turns))
            for start, example in kept.items()
        ]


def with_slack(budgets: np.ndarray) -> np.ndarray:
    return budgets + PREFIX_SLACK * (budgets > 0)
