"""Which chat template a tokenizer is used with."""

import functools
from pathlib import Path

from datamodules.chat.exported import plain_template, without_prefix
from datamodules.chat.template import ChatTemplate
from datamodules.errors import MetalmError
from datamodules.vocabulary import Vocabulary


def chat_template(vocabulary: Vocabulary, given: str | None = None) -> ChatTemplate:
    """The one that is `given`, as Jinja or as a file; or else the tokenizer's; or else a plain one."""
    source = _read(given) if given else vocabulary.tokenizer.chat_template
    if isinstance(source, dict):  # A tokenizer may have several, by name.
        source = source.get("default")
    return _build(vocabulary, without_prefix(source) if source else None)


def _read(given: str) -> str:
    if "{%" in given or "{{" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise MetalmError(f"data.chat_template is {given!r:.200}. Give a template in Jinja, or its file.") from error


@functools.lru_cache(maxsize=2)
def _build(vocabulary: Vocabulary, source: str | None) -> ChatTemplate:
    named = vocabulary.tokenizer.special_tokens_map
    if source is None and "eos_token" not in named:
        raise MetalmError("The tokenizer has no chat template, and no EOS token to end a turn with. Set its eos_token.")
    variables = {name: token for name, token in named.items() if isinstance(token, str)}
    return ChatTemplate(source or plain_template("bos_token" in named), variables, vocabulary)
