"""Render a conversation's turns by one rule.

Each assistant turn follows exactly what the template gives as the generation prompt for the turns before it, and all
from there to the end of the turn is for the model to write. `cutting.py` turns those pairs into examples.
"""

import contextlib
import functools
import itertools
import json
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import orjson
from tokenizers import AddedToken, Encoding, Tokenizer

from datamodules.errors import MetalmError, RecordError
from datamodules.store.tokenising import Encoder
from datamodules.tasks.chat.conversation import REASONING_FIELDS, Conversation, Message, is_trained

_Items = TypeVar("_Items", str, list[int])

# What a template does is found out by rendering these.
_QUESTION = {"role": "user", "content": "Which way?"}
_ANSWER = {"role": "assistant", "content": "North."}
_LAST_ANSWER = {"role": "assistant", "content": "Two miles."}
_TRIAL = Conversation([_QUESTION, _ANSWER, {"role": "user", "content": "How far?"}, _LAST_ANSWER])
_OBJECT = {"port": "Oban"}
_RESULT = {"role": "tool", "content": ""}
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
_TOOL = {"name": "tide", "description": "The next tide.", "parameters": _PARAMETERS}

_WORD = re.compile(r"\w+")
_TAG = re.compile(r"</?\w+>")
_OPEN_TAG = re.compile(r"<(\w+)>(\s*)$")


class ControlTokens:
    """The special tokens, and the other added tokens that the chat template writes.

    Each has a stand-in that no text holds. A control token that a message spells is replaced by its stand-in before the
    template sees it. After rendering the two are swapped, and the tokenizer knows only the stand-ins.
    """

    def __init__(self, encoder: Encoder, template: str) -> None:
        added = encoder.backend.get_added_tokens_decoder()
        tokens = {index: token for index, token in added.items() if _is_control(token, template)}
        self.secret = f"[{secrets.randbelow(10**24)}."  # Digits, because no template's filter changes them.
        self.stand_ins = {index: f"{self.secret}{index}]" for index in tokens}
        self.texts = {index: token.content for index, token in tokens.items()}
        self.pattern = _pattern(self.texts.values())
        # Under a normaliser that adds a space, the tokenizer itself finds a `normalized` token only after a space.
        normalise = encoder.backend.normalizer.normalize_str if encoder.backend.normalizer else str
        self.are_normalised = any(
            each.normalized and normalise(each.content) != each.content for each in tokens.values()
        )

        self._partners = {self.texts[index]: self.stand_ins[index] for index in tokens}
        self._partners |= {stand_in: text for text, stand_in in self._partners.items()}
        self._special = _pattern(token.content for token in tokens.values() if token.special)
        self._stand_in = re.compile(rf"{re.escape(self.secret)}\d+\]")
        self._either = re.compile(f"{self._stand_in.pattern}|{self.pattern.pattern}")

        definition = orjson.loads(encoder.plain_definition)
        definition["post_processor"] = None  # It may trim the ranges.
        for token in definition["added_tokens"]:
            token["special"] = token["id"] in tokens
        self._tokenizer = Tokenizer.from_str(orjson.dumps(definition).decode())
        # A stand-in is matched before the text is normalised and within words too, so none is ever left as text.
        readable = [
            AddedToken(self.stand_ins[index], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for index, token in tokens.items()
        ]
        self._tokenizer.add_tokens([*readable, AddedToken(f"{self.secret}]", normalized=False)])
        new_ids: list[Any] = [self._tokenizer.token_to_id(stand_in) for stand_in in self.stand_ins.values()]
        self._true_ids = np.arange(max(encoder.size, self._tokenizer.get_vocab_size()) + 1)
        self._true_ids[new_ids] = list(tokens)

    def escaped(self, value: Any, only_special: bool = False) -> Any:
        """A message, or any JSON value, with stand-ins where its strings spell control tokens."""
        if isinstance(value, str):
            return (self._special if only_special else self.pattern).sub(self._partner, value)
        if isinstance(value, Mapping):
            return {self.escaped(name, only_special): self.escaped(each, only_special) for name, each in value.items()}
        return [self.escaped(each, only_special) for each in value] if isinstance(value, list) else value

    def unescaped(self, rendered: str) -> str:
        return self._stand_in.sub(self._partner, rendered)

    def swapped(self, rendered: str) -> str:
        """The text that `encode` takes: stand-ins for the control tokens, and what was escaped as it was written."""
        return self._either.sub(self._partner, rendered)

    def encode(self, swapped: Sequence[str]) -> list[tuple[np.ndarray, Encoding]]:
        """Each text's ids, and its encoding for their ranges of characters."""
        self._tokenizer.encode_special_tokens = True  # Set each time, since a copy or a pickle loses it.
        encodings = self._tokenizer.encode_batch(swapped, add_special_tokens=False)
        return [(self._true_ids[encoding.ids], encoding) for encoding in encodings]

    def continuation(self, swapped: str) -> np.ndarray:
        """The ids of a text that follows other tokens. Some tokenizers put a space before a text that starts."""
        ((ids, _),) = self.encode([f"{self.secret}]{swapped}"])
        return ids[1:]

    def tokenizer_files(self, files: Mapping[str, str]) -> dict[str, str]:
        """The files of a tokenizer that finds control tokens as `encode` does: before the text is normalised."""
        if not self.are_normalised or "tokenizer.json" not in files:
            return dict(files)
        definition = json.loads(files["tokenizer.json"])
        for token in definition["added_tokens"]:
            token["normalized"] &= token["id"] not in self.texts
        return {**files, "tokenizer.json": _json(definition)}

    def _partner(self, match: re.Match[str]) -> str:
        return self._partners[match[0]]


def _is_control(token: AddedToken, template: str) -> bool:
    return token.special or (token.content in template and not token.content.isspace())


def _pattern(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Turn(NamedTuple):
    prompt: str
    written: str  # What the model must write after the prompt, with the token that ends the turn.


class Rendered(NamedTuple):
    whole: str
    turns: list[Turn]  # Those that are trained on.
    lacks_words: bool  # The template left out a part of such a turn, as some do with reasoning.


class ChatTemplate:
    """`sources` are Jinja by name: `default`, and any others that a tokenizer has, such as `tool_use`.

    `variables` are the tokenizer's named special tokens, which a template may use.
    """

    def __init__(self, sources: Mapping[str, str], variables: Mapping[str, str], encoder: Encoder) -> None:
        self.sources = dict(sources)
        self.variables = dict(variables)
        self.controls = ControlTokens(encoder, "".join(sources.values()))
        self.programs = dict(sources)  # What is rendered and exported: each source, with a generation prompt.
        try:
            whole = self._apply(_TRIAL)
            if _LAST_ANSWER["content"] not in whole:
                raise RecordError("the chat template leaves out the assistant's turn.")
            self.programs["default"] = self._with_generation_prompt(whole)
            self.bos = self._opening_bos(whole)
        except RecordError as error:
            raise MetalmError(f"On a trial conversation, {error}\nGive another in data.chat_template.") from error
        self.end, self.after_end = self._ending(whole)
        # GLM's template ends a turn with nothing, and the model stops by writing the role that comes next.
        followed = Conversation([_QUESTION, _ANSWER, _QUESTION])
        self._role_after_answer = "" if self.end else self._next_role(followed, _ANSWER["content"])
        if self._role_after_answer:
            self.end, self.after_end = self._role_after_answer.lstrip(), ""
        self._ids = {text: index for index, text in self.controls.texts.items()}
        self.end_of_turn_id = self._ids.get(self.end)

    @functools.cached_property
    def end_of_call_id(self) -> int | None:
        """Some templates end a tool call with another token than an answer."""
        trial = self._fitted(_trial_call(_OBJECT))
        return self._ids.get(self._end_token(self._ended(self._attempt(trial), trial.messages[-1]).rstrip()))

    def prompt(self, conversation: Conversation) -> str:
        """Up to where the assistant's next turn starts."""
        self._require_variables(conversation.variables)
        return self._checked_prompt(self._fitted(conversation), start=0)

    def render(self, conversation: Conversation) -> Rendered:
        # A switch such as `enable_thinking`, or an empty value, says nothing that an answer could depend on.
        self._require_variables(name for name, value in conversation.variables.items() if value and value is not True)
        conversation = self._fitted(conversation)
        messages = conversation.messages
        whole = self._apply(conversation)
        turns: list[Turn] = []
        lacks_words = False
        checked = 0
        for index, message in enumerate(messages):
            if not is_trained(message):
                continue
            if index == 0 and not self._attempt(conversation._replace(messages=[]), add_generation_prompt=True):
                continue  # The template has no prompt for a greeting that nothing precedes, so that is context.
            prompt = self._checked_prompt(conversation._replace(messages=messages[:index]), checked)
            checked = index + 1
            so_far = conversation._replace(messages=messages[:checked])
            written = self._written(so_far, prompt, whole if checked == len(messages) else self._apply(so_far))
            turns.append(Turn(prompt, written))
            lacks_words |= _lacks_words(written, message)
        if not turns:
            raise RecordError("the only assistant turn opens the conversation, so it has no generation prompt.")
        return Rendered(whole, turns, lacks_words)

    def size(self, turn: Turn) -> int:
        """The bytes of a turn, without the token that ends it."""
        return len(self.controls.unescaped(turn.written.removesuffix(self._end_token(turn.written))).encode())

    def _written(self, conversation: Conversation, prompt: str, rendered: str) -> str:
        """The conversation's last turn, as the model must write it after `prompt`."""
        place = f"turn {len(conversation.messages)}"
        written = rendered[len(prompt) :] if rendered.startswith(prompt) else self._written_alone(conversation, prompt)
        written = self._ended(written, conversation.messages[-1])
        names = Counter(_function(call)["name"] for call in conversation.messages[-1].get("tool_calls", ()))
        if any(written.count(name) < count for name, count in names.items()):
            raise _dropped(f"the tool calls of {place}")
        if not written.strip():
            raise _dropped(place)
        if self.end_of_turn_id is None:
            return written
        if not self._end_token(written.rstrip()):
            raise RecordError(f"the chat template ends {place} with no special token. See data.chat_template.")
        return written.rstrip()

    def _written_alone(self, conversation: Conversation, prompt: str) -> str:
        """For a template that rewrites what came before, once the turn follows. After one question it has little to."""
        turn = conversation.messages[-1]
        rendered = self._apply(conversation._replace(messages=[_QUESTION, turn]))
        short_prompt = self._apply(conversation._replace(messages=[_QUESTION]), add_generation_prompt=True)
        if rendered.startswith(short_prompt):
            return rendered[len(short_prompt) :]
        # The prompt has an ending that a finished turn lacks, such as a tag that opens the reasoning.
        finished = self._apply(conversation._replace(messages=[_QUESTION, _ANSWER]))
        header = re.sub("<[^<>]*$", "", shared_start(short_prompt, finished))
        if _QUESTION["content"] not in header or not rendered.startswith(header):
            raise RecordError(
                f"as the chat template writes turn {len(conversation.messages)}, it cannot follow the generation "
                "prompt. Check that the record's `chat_template_kwargs` suit the turn."
            )
        tag = _OPEN_TAG.search(short_prompt, len(header))
        written = rendered[len(header) :]
        return _closing(tag[1], tag[2], turn, written) if tag and prompt.endswith(tag[0]) else written

    def _ended(self, rendered: str, turn: Message) -> str:
        """A text whose last turn is `turn`, up to where the model stops."""
        role = self._role_after_answer
        if role and "tool_calls" in turn:
            role = self._role_after_call or role
        return rendered.removesuffix(self.after_end) + role

    @functools.cached_property
    def _role_after_call(self) -> str:
        return self._next_role(self._fitted(_trial_call(_OBJECT, _RESULT)), _OBJECT["port"])

    def _next_role(self, trial: Conversation, last_word: str) -> str:
        """The control token that opens a trial's last message, with any space. `last_word` is in the turn before."""
        before = self._attempt(trial._replace(messages=trial.messages[:-1])).rpartition(last_word)[2]
        message = self._attempt(trial).rpartition(last_word)[2].removeprefix(before)
        role = re.match(rf"\s*(?:{self.controls.pattern.pattern})", message)
        return role[0] if role else ""

    def _end_token(self, written: str) -> str:
        return next((text for text in (self.end, *self._ids) if written.endswith(text)), "")

    def _checked_prompt(self, conversation: Conversation, start: int) -> str:
        """The generation prompt, which must show the messages from `start` on; from 0, the tools and documents too."""
        prompt = self._apply(conversation, add_generation_prompt=True)
        marks: dict[str, str] = {}

        def mark(part: str) -> str:
            return marks.setdefault(part, f"{self.controls.secret}{len(marks)}.")

        # Templates trim, quote and encode what they write, so each part is looked for by a mark that stands for it.
        messages, tools, variables = conversation
        messages = list(messages)
        for index, turn in enumerate(messages[start:], start):
            if "tool_calls" in turn:
                name = mark(f"the tool calls of turn {index + 1}")
                messages[index] = turn | {
                    "tool_calls": [_with_function(call, name=name) for call in turn["tool_calls"]]
                }
            elif turn["role"] not in ("user", "assistant"):
                messages[index] = turn | {"content": mark(f"turn {index + 1} ({turn['role']})")}
        if tools and not start:
            tools = [_with_function(tool, name=mark("the `tools`")) for tool in tools]
        if variables.get("documents") and not start:
            variables = {**variables, "documents": [dict.fromkeys(variables["documents"][0], mark("the `documents`"))]}
        marked = marks and self._apply(Conversation(messages, tools, variables), add_generation_prompt=True)
        for part, text in marks.items():
            if text not in marked:
                raise _dropped(part)
        return prompt

    def _require_variables(self, names: Iterable[str]) -> None:
        for name in names:
            if not any(name in source for source in self.sources.values()):
                raise _dropped(f"`{name}`, since it has no such variable")

    def _fitted(self, conversation: Conversation) -> Conversation:
        """Escaped, and with reasoning, calls and results in the form that this template takes."""
        escaped = self.controls.escaped
        # An assistant writes the added tokens that are not special, such as <think> and <tool_call>.
        messages = [escaped(message, only_special=message["role"] == "assistant") for message in conversation.messages]
        for message in messages:
            if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
                message |= dict.fromkeys(REASONING_FIELDS, reasoning)  # Each template reads one of these names.
            if not (calls := message.get("tool_calls")):
                message.pop("tool_calls", None)  # Some templates take an empty list for a call.
            elif self._wants_arguments_as_text:
                message["tool_calls"] = [_with_function(call, arguments=_json(_arguments(call))) for call in calls]
            if not isinstance(message["content"], str) and not self._encodes_results:
                message["content"] = _json(message["content"])
        return self._in_openai_form(
            Conversation(messages, escaped(conversation.tools), escaped(conversation.variables))
        )

    def _in_openai_form(self, conversation: Conversation) -> Conversation:
        """Other layouts have no `function` around a tool or a call, and no ids. Add those that the template reads."""
        messages, tools, variables = conversation
        if not tools and not any("tool_calls" in message for message in messages):
            return conversation
        source = self._program(conversation)
        ids = (f"call{number:05}" for number in itertools.count(1))
        unanswered: list[dict[str, Any]] = []
        completed = []
        for message in messages:
            if "tool_calls" in message:
                calls = message["tool_calls"]
                if "function" in source:
                    calls = [_wrapped(_with_function(call, arguments=_arguments(call))) for call in calls]
                calls = [{"id": next(ids)} | call for call in calls] if "tool_call_id" in source else calls
                message = message | {"tool_calls": calls}
                unanswered = list(calls)
            elif message["role"] == "tool" and unanswered and "tool_call_id" in source:
                message = {"tool_call_id": unanswered.pop(0)["id"]} | message
            completed.append(message)
        return Conversation(
            completed, list(map(_wrapped, tools)) if tools and "function" in source else tools, variables
        )

    @functools.cached_property
    def _wants_arguments_as_text(self) -> bool:
        as_object, as_text = (self._in_openai_form(_trial_call(each)) for each in (_OBJECT, _json(_OBJECT)))
        return not _shows_object(self._attempt(as_object)) and _json(_OBJECT) in self._attempt(as_text)

    @functools.cached_property
    def _encodes_results(self) -> bool:
        answered = self._fitted(_trial_call({}, _RESULT))
        answered.messages[-1]["content"] = _OBJECT
        return _shows_object(self._attempt(answered))

    def _program(self, conversation: Conversation) -> str:
        return self.programs[template_name(self.programs, conversation)]

    def _apply(self, conversation: Conversation, **options: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        messages, tools, variables = conversation
        arguments: dict[str, Any] = {**self.variables, **variables, **options}
        try:
            texts, _ = render_jinja_template([messages], tools, chat_template=self._program(conversation), **arguments)
        except Exception as error:  # A template is a program, and may raise anything.
            raise RecordError(f"the chat template fails: {self.controls.unescaped(str(error)):.200}") from error
        return texts[0]

    def _attempt(self, conversation: Conversation, **options: Any) -> str:
        """Empty if the template refuses the conversation."""
        with contextlib.suppress(RecordError):
            return self._apply(conversation, **options)
        return ""

    def _with_generation_prompt(self, whole: str) -> str:
        """A template that has none gets what it writes before every answer. A space there goes with the next word."""
        source = self.sources["default"]
        if "add_generation_prompt" in source:
            return source
        question = self._apply(Conversation([_QUESTION]))
        other = self._apply(Conversation([_QUESTION, _LAST_ANSWER]))
        header = shared_start(whole, other)[len(question) :].rstrip(" ") if whole.startswith(question) else ""
        return source.removesuffix("\n") + f"{{{{ {header!r} if add_generation_prompt }}}}" if header else source

    def _opening_bos(self, whole: str) -> str:
        """The BOS token, if the template writes `bos_token` at the start and nowhere else."""
        bos = self.variables.get("bos_token", "")
        return bos if bos in self.controls.texts.values() and whole == bos + self._apply(_TRIAL, bos_token="") else ""

    def _ending(self, whole: str) -> tuple[str, str]:
        """What ends an answer, and what follows that at the end of a conversation.

        It is EOS if that follows every answer, or else the control token after the answer, or else the next character.
        """
        after_first, after_last = (whole.rpartition(turn["content"])[2] for turn in (_ANSWER, _LAST_ANSWER))
        eos = self.variables.get("eos_token")
        control = self.controls.pattern.match(after_last.lstrip())
        end = eos if eos and eos in shared_start(after_first, after_last) else control[0] if control else ""
        return (end, after_last.partition(end)[2]) if end else ("", after_last[1:])


def template_name(sources: Mapping[str, str], conversation: Conversation) -> str:
    """The one that `apply_chat_template` would choose."""
    return "tool_use" if conversation.tools and "tool_use" in sources else "default"


def shared_start(first: _Items, second: _Items) -> _Items:
    differing = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return first[: next(differing, len(second))]


def _dropped(part: str) -> RecordError:
    return RecordError(f"the chat template leaves out {part}. See data.chat_template.")


def _closing(tag: str, space: str, turn: Message, written: str) -> str:
    r"""What follows a prompt that opens `<tag>`: the turn's reasoning, the closing tag, and the rest of `written`.

    >>> _closing("think", "\n", {"content": "North.", "reasoning": "Sun up."}, "North.</s>")
    'Sun up.\n</think>North.</s>'
    """
    opening, closing = f"<{tag}>", f"</{tag}>"
    if closing not in written:
        inline, is_inline, _ = turn["content"].partition(closing)
        reasoning = f"{turn['reasoning']}{space}" if turn.get("reasoning") else ""
        written = (inline if is_inline else reasoning) + closing + written
    return written.lstrip().removeprefix(opening).lstrip()


def _lacks_words(written: str, message: Message) -> bool:
    """
    >>> _lacks_words("North.", {"content": "<think>The sun is behind us.</think>North."})
    True
    """
    texts = [str(message.get(field, "")) for field in ("content", "reasoning")]
    rewritten = " ".join(text for text in texts if text.strip() not in written)
    return any(word not in written for word in _WORD.findall(_TAG.sub(" ", rewritten)))


def _trial_call(arguments: Any, *results: Message) -> Conversation:
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": _TOOL["name"], "arguments": arguments}]}
    return Conversation([_QUESTION, call, *results], [_TOOL])


def _shows_object(rendered: str) -> bool:
    """Whether `_OBJECT` is written, and not as Python would print it."""
    return _OBJECT["port"] in rendered and str(_OBJECT) not in rendered


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _function(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    return tool_or_call.get("function", tool_or_call)


def _with_function(tool_or_call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    changed = _function(tool_or_call) | changes
    return tool_or_call | {"function": changed} if "function" in tool_or_call else changed


def _arguments(call: dict[str, Any]) -> Any:
    return _function(call).get("arguments", {})


def _wrapped(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    outer = {name: value for name, value in tool_or_call.items() if name in ("id", "type")}
    inner = {name: value for name, value in tool_or_call.items() if name not in outer}
    return {"type": "function"} | (tool_or_call if "function" in inner else outer | {"function": inner})
