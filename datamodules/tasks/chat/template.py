"""Render conversations with a chat template, and find the tokens of the assistant's turns.

Generation marks are not relied on: many templates have none, and others put them around more or less than the turn.
A turn is where the rendering differs from one that has a placeholder for it.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from tokenizers import AddedToken, Encoding, Tokenizer

from datamodules.errors import MetalmError, RecordError, suggestion
from datamodules.metadata.document import as_text, follow
from datamodules.store.tokenising import Encoder

Message = dict[str, Any]

FIELDS = ("messages", "conversations", "prompt", "completion", "system", "tools")
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{(?=.*"(role|from)"\s*:)(?=.*"(content|value)"\s*:)', re.DOTALL)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    "human": "user",
    "observation": "tool",
}

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")

TURN = np.dtype(
    [
        ("start", "i4"),  # Its targets: the content, and the token that ends it.
        ("stop", "i4"),
        ("cut", "i4"),  # Where a conversation ends that is cut after this turn.
        ("bytes", "i4"),  # Of the content.
    ]
)
TRIAL = [
    {"role": "user", "content": "Which way?"},
    {"role": "assistant", "content": "North."},
    {"role": "user", "content": "How far?"},
    {"role": "assistant", "content": "Two miles."},
]
_PLACEHOLDER = "\ue000placeholder\ue001"
_FIRST_WORD = re.compile(r"\s*\S*")
_WORD = re.compile(r"\w+")
_TAG = re.compile(r"</?\w+>")
_WRITTEN_FIELDS = ("content", "reasoning_content", "reasoning", "thinking")


class Conversation(NamedTuple):
    """In the form that `apply_chat_template` takes."""

    messages: list[Message]
    tools: list[Any] | None = None


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def read_conversation(record: Mapping[str, Any], field: str | None = None) -> Conversation:
    """`field` holds the list of messages. By default it is any of the usual ones.

    >>> read_conversation({"prompt": "Which way?", "completion": "North."}).messages
    [{'role': 'user', 'content': 'Which way?'}, {'role': 'assistant', 'content': 'North.'}]
    """
    messages = checked_messages(_turns(record, field))
    if not any(map(is_trained, messages)):
        raise RecordError("the conversation has no assistant turn to train on.")
    system = record.get("system")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _as_list(record["tools"], "tools") if record.get("tools") else None
    return Conversation(messages, tools or None)


def checked_messages(turns: list[Any]) -> list[Message]:
    return [_message(turn, f"turn {number}") for number, turn in enumerate(turns, 1)]


def _turns(record: Mapping[str, Any], field: str | None) -> list[Any]:
    # A table has every column in every row, so a null is a field that is not there.
    for name in [field] if field else FIELDS[:2]:
        value = record[name] if name in record else follow(record, name)
        if value not in (None, ""):
            return _as_list(value, name)
    if not field and record.get("prompt") is not None and record.get("completion") is not None:
        if isinstance(record["completion"], str) and not record["completion"].strip():
            raise RecordError("the `completion` is empty.")
        prompt = checked_messages(_side(record["prompt"], "user"))
        context = [turn | {"weight": 0} if is_trained(turn) else turn for turn in prompt]
        return context + _side(record["completion"], "assistant")
    names = [str(name) for name, value in record.items() if value not in (None, "")]
    if field:
        raise RecordError(f"there is no field {field!r}, only {names[:20]}.{suggestion(field, names)}")
    raise RecordError(
        f"there is no `messages`, `conversations`, or `prompt` with `completion`, only {names[:20]}. "
        "If another field holds the turns, name it in data.messages_field."
    )


def _side(value: Any, role: str) -> list[Any]:
    if isinstance(value, str) and _MESSAGES_AS_JSON.match(value):
        return _as_list(value, "prompt" if role == "user" else "completion")
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _as_list(value: Any, field: str) -> list[Any]:
    """A table holds a list as JSON text."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, list):
        raise RecordError(f"the field {field!r} is {value!r:.60}, which is neither a list nor one written in JSON.")
    return found


def _message(turn: Any, place: str) -> Message:
    if not isinstance(turn, Mapping):
        raise RecordError(f"{place} is {turn!r:.60}, not an object with a `role` and a `content`.")
    others = {name: value for name, value in turn.items() if value is not None}
    given = others.pop("role", others.pop("from", None))
    content = others.pop("content", others.pop("value", None))
    if given is None:
        raise RecordError(f"{place} has no `role` or `from`.")
    role = _ROLES.get(str(given).lower())
    if role is None:
        raise RecordError(
            f"{place} has the role {given!r:.40}, not system, user, assistant or tool.{suggestion(str(given), _ROLES)}"
        )
    if content is None and not others.get("tool_calls"):
        raise RecordError(f"{place} has no `content` or `value`.")
    if others.get("weight", 1) not in (0, 1):
        raise RecordError(f"{place} has the weight {others['weight']!r:.40}, and a turn's weight is 0 or 1.")
    return {"role": role, "content": "" if content is None else _text(content, place), **others}


def _text(content: Any, place: str) -> str:
    if isinstance(content, Mapping):
        raise RecordError(f"the content of {place} is an object, not text.")
    if not isinstance(content, list):
        return as_text(content)
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise RecordError(f"the content of {place} has a part that is not text.")
    return "".join(map(str, texts))


class ControlTokens:
    """The special tokens, and the other added tokens that the chat template writes.

    Each has a stand-in that no text holds. A control token that a message spells is replaced by its stand-in before the
    template sees it. After rendering the two are swapped, and the tokenizer knows only the stand-ins.
    """

    def __init__(self, encoder: Encoder, template: str) -> None:
        added = encoder.backend.get_added_tokens_decoder()
        tokens = {index: token for index, token in added.items() if _is_control(token, template)}
        # Digits, because no template's filter changes them.
        secret = secrets.randbelow(10**24)
        self.stand_ins = {index: f"[{secret}.{index}]" for index in tokens}
        self.texts = {index: token.content for index, token in tokens.items()}

        self._partners = {self.texts[index]: self.stand_ins[index] for index in tokens}
        self._partners |= {stand_in: text for text, stand_in in self._partners.items()}
        self._any = _pattern(self.texts.values())
        self._special = _pattern(token.content for token in tokens.values() if token.special)
        self._stand_in = re.compile(rf"\[{secret}\.\d+\]")
        self._either = re.compile(f"{self._stand_in.pattern}|{self._any.pattern}")
        self._tokenizer, self._true_ids = _reading_stand_ins(encoder, tokens, self.stand_ins)

    def escaped(self, value: Any, only_special: bool = False) -> Any:
        """A message, or any JSON value, with stand-ins where its strings spell control tokens."""
        if isinstance(value, str):
            return (self._special if only_special else self._any).sub(self._partner, value)
        if isinstance(value, Mapping):
            return {self.escaped(name, only_special): self.escaped(each, only_special) for name, each in value.items()}
        return [self.escaped(each, only_special) for each in value] if isinstance(value, list) else value

    def swapped(self, rendered: str) -> str:
        """The text that `encode` takes: stand-ins for the control tokens, and what was escaped as it was written."""
        return self._either.sub(self._partner, rendered)

    def readable(self, swapped: str) -> str:
        return self._stand_in.sub(self._partner, swapped)

    def encode(self, swapped: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and their ranges of characters as [tokens, 2]."""
        self._tokenizer.encode_special_tokens = True  # Set each time, since a copy or a pickle loses it.
        return [self._arrays(each) for each in self._tokenizer.encode_batch(swapped, add_special_tokens=False)]

    def _arrays(self, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
        return self._true_ids[encoding.ids], np.array(encoding.offsets, np.int64).reshape(-1, 2)

    def _partner(self, found: re.Match[str]) -> str:
        return self._partners[found[0]]


def _is_control(token: AddedToken, template: str) -> bool:
    return token.special or (token.content in template and not token.content.isspace())


def _pattern(texts: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _reading_stand_ins(
    encoder: Encoder, tokens: Mapping[int, AddedToken], stand_ins: Mapping[int, str]
) -> tuple[Tokenizer, np.ndarray]:
    """A tokenizer for which the stand-ins are the only control tokens, and the true id of each of its ids."""
    definition = orjson.loads(encoder.plain_definition)
    definition["post_processor"] = None  # It may trim the ranges.
    for token in definition["added_tokens"]:
        token["special"] = token["id"] in tokens
    tokenizer = Tokenizer.from_str(orjson.dumps(definition).decode())
    flags = {index: {name: getattr(token, name) for name in _FLAGS} for index, token in tokens.items()}
    tokenizer.add_tokens([AddedToken(stand_ins[index], **flags[index]) for index in tokens])

    new_ids: list[Any] = [tokenizer.token_to_id(stand_ins[index]) for index in tokens]
    true_ids = np.arange(max([encoder.size, *new_ids]) + 1)
    true_ids[new_ids] = list(tokens)
    return tokenizer, true_ids


class Rendered(NamedTuple):
    text: str  # With stand-ins for the control tokens.
    spans: list[tuple[int, int]]  # The characters of each turn that is trained on.
    lacks_words: bool = False  # The template left out a part of such a turn, as many do with reasoning.


class Encoded(NamedTuple):
    ids: np.ndarray
    turns: np.ndarray  # Of `TURN`.
    # A prefix can change the tokens of the word that follows it, so these are tokenised again with it.
    lead_tokens: int  # BOS, if it opens the conversation, and the first word or control token.
    first_word: str  # Empty if a control token comes first.


class ChatTemplate:
    """`variables` are the tokenizer's named special tokens, which a template may use."""

    def __init__(self, source: str, variables: Mapping[str, str], encoder: Encoder) -> None:
        self.source = source
        self.variables = dict(variables)
        self.controls = ControlTokens(encoder, source)
        self.bos = ""
        self._tail: list[int] = []
        try:
            self.bos = self._opening_bos()
            (trial,) = self.encode([self.render(Conversation(TRIAL))])
        except RecordError as error:
            raise MetalmError(f"On a trial conversation, {error}\nGive another in data.chat_template.") from error
        stop = trial.turns["stop"][-1]
        self._tail = trial.ids[stop:].tolist()
        last = int(trial.ids[stop - 1])
        self.end_of_turn_id = last if last in self.controls.stand_ins else None

    def render(self, conversation: Conversation) -> Rendered:
        messages = self._escaped(conversation.messages)
        tools = self.controls.escaped(conversation.tools)
        text = self._apply(messages, tools)
        trained = [index for index, message in enumerate(messages) if is_trained(message)]
        spans = self._verbatim_spans(text, messages, tools, trained)
        if spans:
            return Rendered(text, spans)
        spans = [self._differing_span(text, messages, tools, index) for index in trained]
        lacks_words = False
        for index, (start, stop) in zip(trained, spans, strict=True):
            if messages[index].get("tool_calls"):
                self._check_tool_calls(text, messages, tools, index, stop)
            lacks_words |= _lacks_words(self.controls.readable(text[start:stop]), conversation.messages[index])
        return Rendered(text, spans, lacks_words)

    def render_prompt(self, messages: list[Message]) -> Rendered:
        """Up to where the assistant's next turn starts."""
        return Rendered(self._apply(self._escaped(messages), None, add_generation_prompt=True), [])

    def encode(self, conversations: Sequence[Rendered]) -> list[Encoded]:
        encoded = self.controls.encode([each.text for each in conversations])
        return [self._with_turns(each, *arrays) for each, arrays in zip(conversations, encoded, strict=True)]

    def _escaped(self, messages: list[Message]) -> list[Message]:
        # An assistant writes the added tokens that are not special, such as <think> and <tool_call>.
        return [self.controls.escaped(message, only_special=message["role"] == "assistant") for message in messages]

    def _apply(self, messages: list[Message], tools: Any, **changes: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = render_jinja_template([messages], tools, chat_template=self.source, **self.variables | changes)
        except Exception as error:  # A template is a program, and may raise anything.
            raise RecordError(f"the chat template fails: {self.controls.readable(str(error)):.200}") from error
        return self.controls.swapped(texts[0])

    def _opening_bos(self) -> str:
        """The BOS token, if the template writes `bos_token` at the start and nowhere else."""
        bos = self.variables.get("bos_token", "")
        without = self._apply(TRIAL, None, bos_token="")
        is_one_token = bos in self.controls.texts.values()
        return bos if is_one_token and self._apply(TRIAL, None) == self.controls.swapped(bos) + without else ""

    def _verbatim_spans(
        self, text: str, messages: list[Message], tools: Any, trained: list[int]
    ) -> list[tuple[int, int]] | None:
        """One more rendering finds all turns, if the template writes their content as it is, or stripped."""
        hollow = [message | {"content": _PLACEHOLDER} if is_trained(message) else message for message in messages]
        first, *between = self._apply(hollow, tools).split(_PLACEHOLDER)
        has_more = any(messages[index].keys() - {"role", "content", "weight"} for index in trained)
        if has_more or len(between) != len(trained) or not text.startswith(first):
            return None
        spans = []
        start = len(first)
        for index, following in zip(trained, between, strict=True):
            content = self.controls.swapped(messages[index]["content"])
            written = [form for form in (content, content.strip()) if text.startswith(form + following, start)]
            if not written:
                return None
            spans.append((start, start + len(written[0])))
            start += len(written[0]) + len(following)
        return spans

    def _differing_span(self, text: str, messages: list[Message], tools: Any, index: int) -> tuple[int, int]:
        """For a turn that the template rewrites, as it does tool calls and reasoning."""
        hollow = [*messages[:index], {"role": "assistant", "content": _PLACEHOLDER}, *messages[index + 1 :]]
        before, found, after = self._apply(hollow, tools).partition(_PLACEHOLDER)
        if not found:
            raise RecordError(f"the chat template leaves out turn {index + 1}, so it cannot be trained on.")
        start = _shared_start(text, before)
        shared_end = _shared_start(text[start:][::-1], after[::-1])
        return start, len(text) - shared_end

    def _check_tool_calls(self, text: str, messages: list[Message], tools: Any, index: int, stop: int) -> None:
        """The turn's span, which ends at `stop`, must hold the calls and not their results."""
        earlier = messages[:index]
        turn, *later = messages[index:]
        without_calls = {name: value for name, value in turn.items() if name != "tool_calls"}
        if self._apply([*earlier, without_calls, *later], tools) == text:
            raise RecordError(
                f"the chat template leaves out the tool calls of turn {index + 1}. See data.chat_template."
            )
        if later and later[0]["role"] != "assistant":
            marked = self._apply([*earlier, turn, later[0] | {"content": _PLACEHOLDER}, *later[1:]], tools)
            if 0 <= marked.find(_PLACEHOLDER) < stop:
                raise RecordError(
                    f"the chat template writes the tool's result inside turn {index + 1}, to be trained on."
                )

    def _with_turns(self, rendered: Rendered, ids: np.ndarray, ranges: np.ndarray) -> Encoded:
        turns = np.zeros(len(rendered.spans), TURN)
        done = 1  # Nothing predicts the first token.
        for number, (start, stop) in enumerate(rendered.spans):
            first = max(int(ranges[:, 1].searchsorted(start, side="right")), done)
            done = max(self._after_end_token(rendered.text, ids, ranges, stop), first)
            tail = _shared_start(ids[done:], self._tail)
            size = len(self.controls.readable(rendered.text[start:stop]).encode())
            turns[number] = (first, done, done + tail, size)
        return Encoded(ids, turns, *self._lead(rendered.text, ids, ranges, turns))

    def _after_end_token(self, text: str, ids: np.ndarray, ranges: np.ndarray, stop: int) -> int:
        """A turn ends with the control token that follows it, after any whitespace; or else with the next token."""
        following = int(ranges[:, 1].searchsorted(stop, side="right"))
        for place in range(following, len(ids)):
            if ids[place] in self.controls.stand_ins:
                return place + 1
            if text[max(ranges[place, 0], stop) : ranges[place, 1]].strip():
                break
        return min(following + 1, len(ids))

    def _lead(self, text: str, ids: np.ndarray, ranges: np.ndarray, turns: np.ndarray) -> tuple[int, str]:
        first = int(bool(self.bos))
        limit = int(turns["start"].min(initial=len(ids)))
        if first >= limit:
            return first, ""
        if ids[first] in self.controls.stand_ins:
            return first + 1, ""
        word = _FIRST_WORD.match(text, ranges[first, 0])
        assert word is not None
        count = first + 1
        while count < limit and ranges[count, 0] < word.end() and ids[count] not in self.controls.stand_ins:
            count += 1
        return count, text[ranges[first, 0] : ranges[count - 1, 1]]


def _lacks_words(written: str, message: Message) -> bool:
    """
    >>> _lacks_words("North.", {"content": "<think>The sun is behind us.</think>North."})
    True
    """
    given = " ".join(str(message.get(field, "")) for field in _WRITTEN_FIELDS)
    return not set(_WORD.findall(_TAG.sub(" ", given))) <= set(_WORD.findall(_TAG.sub(" ", written)))


def _shared_start(first: Any, second: Any) -> int:
    """How many items two sequences have in common at their start."""
    differing = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
