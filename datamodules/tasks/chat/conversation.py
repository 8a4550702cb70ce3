"""Bring the layouts in which conversations are published to the one form that `apply_chat_template` takes."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from datamodules.errors import RecordError, suggestion
from datamodules.metadata.document import as_text, follow
from datamodules.read.records import Structs

Message = dict[str, Any]

TURN_FIELDS = ("messages", "conversations", "prompt", "completion", "instruction", "input", "output", "history")
CONTEXT_FIELDS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_WEIGHT_FIELDS = ("weight", "loss_weight", "train", "training")
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{(?=.*"(role|from)"\s*:)(?=.*"(content|value)"\s*:)', re.DOTALL)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
    "human": "user",
}


class Conversation(NamedTuple):
    """A call's arguments are an object. A tool's result is text, or the object that the record has."""

    messages: list[Message]
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = {}  # For the template, with `documents` among them.

    def to_json(self) -> str:
        """The hold-out is chosen by a hash of this, which was without `variables` in earlier releases."""
        return json.dumps(self if self.variables else self[:2], ensure_ascii=False, default=str)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def read_conversation(record: Mapping[str, Any], field: str | None = None) -> Conversation:
    """`field` holds the list of messages. By default it is any of the usual ones.

    >>> read_conversation({"prompt": "Which way?", "completion": "North."}).messages
    [{'role': 'user', 'content': 'Which way?'}, {'role': 'assistant', 'content': 'North.'}]
    """
    messages = [_message(turn, f"turn {number}") for number, turn in enumerate(_turns(record, field), 1)]
    system = record.get("system")
    if system and isinstance(system, str) and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _as_list(record.get("tools") or record.get("functions") or [], "tools")
    variables = _as_object(record.get("chat_template_kwargs") or {}, "the field 'chat_template_kwargs'")
    if documents := _as_list(record.get("documents") or [], "documents"):
        variables["documents"] = [each if isinstance(each, Mapping) else {"text": each} for each in documents]
    return Conversation(
        messages,
        [_function(tool, "a tool") for tool in tools] or None,
        {name: value for name, value in variables.items() if value is not None},
    )


def _turns(record: Mapping[str, Any], field: str | None) -> list[Any]:
    # A table has every column in every row, so a null is a field that is not there.
    for name in [field] if field else TURN_FIELDS[:2]:
        value = record[name] if name in record else follow(record, name)
        if value not in (None, ""):
            return _as_list(value, name)
    if not field and record.get("prompt") is not None and record.get("completion") is not None:
        context = [_message(turn, "a turn of `prompt`") for turn in _side(record["prompt"], "prompt", "user")]
        context = [turn | {"weight": 0} if is_trained(turn) else turn for turn in context]
        return context + _side(record["completion"], "completion", "assistant")
    if not field and record.get("instruction") is not None and record.get("output") is not None:
        return _alpaca_turns(record)
    names = [str(name) for name, value in record.items() if value not in (None, "")]
    if field:
        raise RecordError(f"there is no field {field!r}, only {names[:20]}.{suggestion(field, names)}")
    raise RecordError(
        "there is no `messages`, `conversations`, `prompt` with `completion`, or `instruction` with `output`, "
        f"only {names[:20]}. If another field holds the turns, name it in data.messages_field."
    )


def _side(value: Any, field: str, role: str) -> list[Any]:
    """A field that holds one turn's text, or a list of messages."""
    if isinstance(value, list) or (isinstance(value, str) and _MESSAGES_AS_JSON.match(value)):
        return _as_list(value, field)
    if role == "assistant" and not as_text(value).strip():
        raise RecordError(f"the `{field}` is empty.")
    return [{"role": role, "content": value}]


def _alpaca_turns(record: Mapping[str, Any]) -> list[Any]:
    turns = []
    for pair in _as_list(record.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise RecordError(f"`history` has {pair!r:.60}, not a pair of an instruction and its output.")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    parts = [as_text(record[name]) for name in ("instruction", "input") if record.get(name) not in (None, "")]
    return [*turns, {"role": "user", "content": "\n\n".join(parts)}, *_side(record["output"], "output", "assistant")]


def _message(turn: Any, place: str) -> Message:
    if not isinstance(turn, Mapping):
        raise RecordError(f"{place} is {turn!r:.60}, not an object with a `role` and a `content`.")
    fields = {name: value for name, value in turn.items() if value is not None}
    speaker = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))
    if speaker is None:
        raise RecordError(f"{place} has no `role` or `from`.")
    role = _ROLES.get(str(speaker).lower())
    if role is None:
        raise RecordError(
            f"{place} has the role {speaker!r:.40}, not system, user, assistant or tool."
            + suggestion(str(speaker), _ROLES)
        )
    if str(speaker).lower() == "function_call":
        fields["function_call"], content = content, None
    if calls := _parsed(fields.get("tool_calls") or fields.pop("function_call", None)):
        calls = calls if isinstance(calls, list) else [calls]
        fields["tool_calls"] = [_function(call, f"a tool call of {place}") for call in calls]
    elif content is None:
        raise RecordError(f"{place} has no `content` or `value`.")
    for weight in [fields[name] for name in _WEIGHT_FIELDS if name in fields]:
        if weight not in (0, 1):
            raise RecordError(f"{place} has the weight {weight!r:.40}, and a turn's weight is 0 or 1.")
        if not weight:
            fields["weight"] = 0
    return {"role": role, **_content(content, role, place), **fields}


def _content(content: Any, role: str, place: str) -> Message:
    """The turn's `content`, and its `reasoning_content` if some parts are reasoning."""
    if not isinstance(content, Mapping | list):
        return {"content": "" if content is None else as_text(content)}
    parts = [_part(part) for part in content] if isinstance(content, list) else [None]
    if None not in parts:
        answer = "".join(part.text for part in parts if part and not part.is_reasoning)
        reasoning = "".join(part.text for part in parts if part and part.is_reasoning)
        return {"content": answer, "reasoning_content": reasoning} if reasoning else {"content": answer}
    if role in ("tool", "ipython"):
        return {"content": content}
    raise RecordError(f"the content of {place} has a part that is not text.")


class _Part(NamedTuple):
    text: str
    is_reasoning: bool


def _part(part: Any) -> _Part | None:
    """None for anything but text, such as an image or one of a tool's search results."""
    if not isinstance(part, Mapping):
        return None
    part_type = str(part.get("type", "text" if len(part) == 1 else ""))
    is_reasoning = part_type in REASONING_FIELDS
    texts = [part[name] for name in ("text", "value", "content", part_type) if isinstance(part.get(name), str)]
    return _Part(texts[0], is_reasoning) if texts and (is_reasoning or part_type.endswith("text")) else None


def _function(value: Any, what: str) -> dict[str, Any]:
    """A tool or a call, with or without OpenAI's `function` around it."""
    fields = _as_object(value, what)
    if "function" in fields:
        return fields | {"function": _function(fields["function"], what)}
    if not isinstance(fields.get("name"), str):
        raise RecordError(f"{what} has no `name`.")
    if "arguments" in fields:
        fields["arguments"] = _as_object(fields["arguments"] or {}, f"`arguments`, in {what},")
    return fields


def _parsed(value: Any) -> Any:
    """Tables hold lists and objects as JSON text, and so do OpenAI's `arguments`."""
    if isinstance(value, Structs):
        return _without_nulls(value)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_list(value: Any, field: str) -> list[Any]:
    if not isinstance(parsed := _parsed(value), list):
        raise RecordError(f"the field {field!r} is {value!r:.60}, which is neither a list nor one written in JSON.")
    return parsed


def _as_object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(parsed := _parsed(value), Mapping):
        raise RecordError(f"{what} is {value!r:.60}, which is neither an object nor one written in JSON.")
    return dict(parsed)
