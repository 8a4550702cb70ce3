"""Small chat templates that have the habits of well-known ones, and seeded conversations with tools for them."""

import functools
import json
import random
from typing import NamedTuple

from tests import tiny, tiny_chat

_OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|im_start|>tools{{ tools | tojson }}<|im_end|>{% endif %}"
_CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"


class Family(NamedTuple):
    source: str
    ends: tuple[str, ...] = ("<|im_end|>",)
    reasons: bool = False
    most_calls: int = 2  # In one turn.
    arguments_as_text: bool = False
    writes_ends: bool = True  # Whether a conversation's last turn has its end.


FAMILIES = {
    # It only ever appends, and has a default system turn.
    "qwen 2.5": Family(
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
        + _TOOLS
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        + _CALLS
        + "<|im_end|>\n{% endfor %}"
        + _OPEN
    ),
    # It keeps reasoning only since the last question, and gives the last turn an empty block if it has none.
    "qwen 3": Family(
        _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% set is_current = 'user' not in messages[loop.index0 :] | map(attribute='role') %}"
        "{% if m.role == 'assistant' and is_current and (loop.last or m.reasoning_content) %}"
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        + _CALLS
        + "<|im_end|>\n{% endfor %}"
        + _OPEN
        + "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        reasons=True,
    ),
    # It trims, takes one call a turn, and ends that with another token.
    "llama 3": Family(
        "{{ bos_token }}" + _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
        "{{ f.name }} {{ f.arguments | tojson }}<|call|>"
        "{% else %}{{ m.content | trim }}<|im_end|>{% endif %}{% endfor %}" + _OPEN,
        ends=("<|im_end|>", "<|call|>"),
        most_calls=1,
    ),
    # It has no tools, and folds the system turn into the first question.
    "gemma": Family(
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
        "<|im_start|>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content | trim }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>model\n{% endif %}",
        most_calls=0,
    ),
    # It has no generation prompt, moves the tools and the system turn to the last question, and needs ids.
    "mistral": Family(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
        "{% if tools and 'user' not in messages[loop.index :] | map(attribute='role') %}"
        "[TOOLS]{{ tools | map(attribute='function') | list | tojson }}{% endif %}"
        "[INST] {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id + ' ' + m.content }}[/RESULT]"
        "{% elif m.tool_calls %}" + _CALLS + "{{ eos_token }}"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
        ends=("<|endoftext|>",),
    ),
    # Its prompt opens the reasoning, which no finished turn has, and it takes arguments as text.
    "deepseek": Family(
        "{{ bos_token }}" + _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% if loop.previtem.role != 'tool' %}<|im_start|>bot{% endif %}{{ m.content.split('</think>')[-1] }}"
        "{% for c in m.tool_calls %}<call>{{ c.function.name + ' ' + c.function.arguments }}</call>{% endfor %}"
        "{{ eos_token }}{% else %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|im_start|>bot<think>\n{% endif %}",
        ends=("<|endoftext|>",),
        reasons=True,
        arguments_as_text=True,
    ),
    # A turn has channels. Reasoning goes once an answer follows, the last answer has its own end token, and a result
    # is headed by the name of its call.
    "gpt-oss": Family(
        _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% set answered = messages[loop.index :] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
        "{% if m.reasoning_content and (loop.last or (m.tool_calls and not answered | list)) %}"
        "<|im_start|>assistant<|channel|>analysis {{ m.reasoning_content }}<|im_end|>{% endif %}<|im_start|>assistant"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to={{ f.name }} {{ f.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final {{ m.content }}{{ eos_token if loop.last else '<|im_end|>' }}{% endif %}"
        "{% elif m.role == 'tool' %}<|im_start|>{{ loop.previtem.tool_calls[0].function.name }} "
        "{{ m.content | tojson }}<|im_end|>{% else %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}",
        ends=("<|endoftext|>", "<|call|>"),
        reasons=True,
        most_calls=1,
    ),
    # Nothing ends a turn but the role of the next, and reasoning is kept only since the last question.
    "glm": Family(
        "{% if tools %}<|im_start|>tools{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ {'user': '<|user|>', 'tool': '<|observation|>'}.get(m.role, '<|im_start|>' + m.role) }}"
        "{% if m.role == 'assistant' %}"
        "{% set is_current = 'user' not in messages[loop.index :] | map(attribute='role') %}"
        "<think>{{ m.reasoning_content if is_current }}</think>{% endif %}{{ m.content }}"
        + _CALLS
        + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}",
        ends=("<|user|>", "<|observation|>"),
        reasons=True,
        writes_ends=False,
    ),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": {"properties": {}}}}
    for name in ("tide", "fare")
]


@functools.cache
def tokenizer(family, kind="bytes"):
    # transformers drops the first line break after a block.
    made = tiny_chat.tokenizer.__wrapped__(FAMILIES[family].source.replace("%}\n", "%}\n\n"), kind)
    made.add_tokens(["<|call|>", "<|channel|>", "<|user|>", "<|observation|>"], special_tokens=True)
    made.add_tokens(["<call>", "</call>"])
    return made


def conversation(family, seed):
    """A record that the family can write. Each text ends in a number, by which a test can find it."""
    rng = random.Random(seed)
    numbers = iter(range(100, 1000))

    def text():
        return f"{' '.join(rng.choices(tiny.WORDS[:-2], k=rng.randint(1, 2)))} {next(numbers)}"

    def answer(**fields):
        reasons = family.reasons and messages[-1]["role"] == "user" and rng.random() < 0.6
        return {"role": "assistant", **fields, **({"reasoning_content": text()} if reasons else {})}

    has_tools = family.most_calls and rng.random() < 0.6
    messages = [{"role": "system", "content": text()}] if rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        for _ in range(rng.randint(0, 2) if has_tools else 0):
            functions = [{"name": name, "arguments": {"port": text()}} for name in ("tide", "fare")]
            calls = [
                {"id": f"call00{next(numbers)}", "type": "function", "function": function}
                for function in functions[: rng.randint(1, family.most_calls)]
            ]
            messages.append(answer(content="", tool_calls=calls))
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": text()} for call in calls]
        messages.append(answer(content=text()))
    return {"messages": messages, "tools": TOOLS if has_tools else None}


def with_arguments_as_text(messages):
    """As OpenAI's files have them."""
    messages = json.loads(json.dumps(messages))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return messages
