"""Which chat template a tokenizer is used with."""

import datetime
import functools
import re
from pathlib import Path
from typing import Any

from datamodules.chat.exported import plain_template, with_prefix, without_prefix
from datamodules.chat.template import ChatTemplate
from datamodules.errors import MetalmError
from datamodules.metadata.config import trained_format
from datamodules.metadata.formats import is_custom
from datamodules.vocabulary import Vocabulary

TEMPLATE_FILE = "chat_template.jinja"
_FIXED_DATE = "{#- metalm: the date of training #}\n"
_DATE_DIRECTIVE = re.compile(r"(?<!\{)%-?[aAbBcCdDeFGgHIjmMpSTuUVwWxXyY]")


def chat_template(vocabulary: Vocabulary, given: str | None = None, date: str | None = None) -> ChatTemplate:
    """The one that is `given`, as Jinja or as a file; or else the tokenizer's; or else a plain one.

    With a `date`, such as 2021-04-03, the template writes that in place of today's.
    """
    source = _read(given) if given else vocabulary.tokenizer.chat_template
    if isinstance(source, dict):  # A tokenizer may have several, by name.
        source = source.get("default")
    return _build(vocabulary, _on_date(without_prefix(source), date) if source else None)


def files_to_export(data: Any) -> dict[str, str]:
    """The tokenizer's files, from a `DataDescription`. An older checkpoint's template gets its prefix written anew."""
    source = data.tokenizer_files.get(TEMPLATE_FILE, "")
    if data.objective != "chat" or "written_metadata" in source:
        return data.tokenizer_files
    if not all(map(is_custom, data.custom_formats)):
        raise MetalmError(
            f"The template needs the labels of {data.custom_formats}. Call register_format first, in Python."
        )
    template = chat_template(Vocabulary(data.load_tokenizer()))
    return data.tokenizer_files | {
        TEMPLATE_FILE: with_prefix(template, trained_format(vars(data)), data.custom_formats)
    }


def today() -> str:
    """By the clock that templates read."""
    from transformers.utils.chat_template_utils import render_jinja_template

    (text,), _ = render_jinja_template([[]], chat_template="{{ strftime_now('%Y-%m-%d') }}")
    return text


def reads_the_clock(source: str) -> bool:
    return "strftime_now" in source and not source.startswith(_FIXED_DATE)


def _on_date(source: str, date: str | None) -> str:
    """The date goes into the source, so that it is in the key of every token store, and in the export."""
    if date is None or not reads_the_clock(source):
        return source
    midnight = datetime.datetime.fromisoformat(date)
    directives = sorted(set(_DATE_DIRECTIVE.findall(source)))
    filters = "".join(f" | replace({directive!r}, {midnight.strftime(directive)!r})" for directive in directives)
    return _FIXED_DATE + "{%- macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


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
