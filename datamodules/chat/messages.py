"""Find the conversation in a record: `messages`, ShareGPT's `conversations`, or `prompt` with `completion`."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from datamodules.errors import RecordError, suggestion
from datamodules.metadata.document import as_text, follow

Message = dict[str, Any]

FIELDS = ("messages", "conversations", "prompt", "completion", "system", "tools")
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{(?=.*"(role|from)"\s*:)(?=.*"(content|value)"\s*:)', re.DOTALL)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    "human": "user",
    "observation": "tool",
}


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
