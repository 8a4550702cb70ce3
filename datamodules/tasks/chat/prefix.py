"""Choose a chat template, open a conversation with its metadata, and write the template that exports do it with."""

import datetime
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.description import DataDescription
from datamodules.errors import MetalmError, RecordError
from datamodules.metadata.config import MetadataConfig, trained_format
from datamodules.metadata.formats import Entry, Prefix, is_custom, value_steps
from datamodules.metadata.transforms import as_expression, is_date
from datamodules.store.vocabulary import Vocabulary, template_file
from datamodules.tasks.chat.conversation import read_conversation
from datamodules.tasks.chat.cutting import PREFIX_SLACK, Example, encode_prompt
from datamodules.tasks.chat.template import ChatTemplate
from datamodules.tasks.prompts import formatted_values, require_keys

_FIXED_DATE = "{#- metalm: the date of training #}\n"
_DATE_DIRECTIVE = re.compile(r"(?<!\{)%-?[aAbBcCdDeFGgHIjmMpSTuUVwWxXyY]")

NO_KEY = -1

_START = "{#- metalm: the metadata prefix #}\n"
_END = "{#- metalm: the model's own template follows #}\n"
_HEADER = """\
{%- macro refuse_value(value, remedy) %}
    {{- raise_exception("This template cannot write " ~ value ~ " as training did. " ~ remedy) }}
{%- endmacro %}
{%- macro without_controls(text) %}
    {%- for control in CONTROLS if control in text %}{{ refuse_value(text, "It spells a control token.") }}{% endfor %}
    {{- text }}
{%- endmacro %}
{%- set metalm = namespace(given=metadata or {}, written=written_metadata or {}, entries=[]) %}
{%- for key in metalm.given | list + metalm.written | list if key not in KEYS %}
    {{- raise_exception("The model has no metadata key " ~ key ~ ", only " ~ KEYS) }}
{%- endfor %}
ENTRIES
{%- if CONDITION %}
    OPENING
{%- endif %}
"""
_ENTRY = """\
{%- for value in [metalm.given.get(KEY)] %}
    {%- if KEY in metalm.written or (value not in (none, "", []) and value == value) %}
        {%- set text = metalm.written[KEY] if KEY in metalm.written else VALUE %}
        {%- set metalm.entries = metalm.entries + [LABEL ~ TEXT] %}
    {%- endif %}
{%- endfor %}"""
_AS_WRITTEN = """refuse_value(value, "Give its text in written_metadata, as the model card's code does.")"""
# Each does what the function of its name does in training, or else raises. A macro's result is text.
_MACROS = {
    "as_text": """(value) %}
    {#- transformers may have replaced an object with the name of its type. #}
    {%- if value is string and value[:1] ~ value[-1:] == "<>" and value[1:-1].isidentifier() %}{{ AS_WRITTEN }}
    {%- elif value is string %}{{ value }}
    {%- elif value is boolean or value is mapping %}{{ AS_WRITTEN if '"<' in value | tojson else value | tojson }}
    {%- elif value is float and value.is_integer() %}{{ value | int }}
    {%- elif value.decode is defined %}{{ value.decode("utf-8", "replace") }}
    {%- elif value.index is defined %}
        {%- for each in value %}{{ as_text(each) }}{{ "" if loop.last else ", " }}{% endfor %}
    {%- else %}{{ value }}
    {%- endif %}""",
    "domain": """(value) %}
    {%- set url = value.strip() %}
    {%- set scheme, slashes, rest = url.lower().partition("//") %}
    {%- set has_scheme = scheme[:1].isalpha() and scheme.strip("abcdefghijklmnopqrstuvwxyz0123456789+.-") == ":" %}
    {%- set has_host = slashes and (not scheme or (has_scheme and scheme.endswith(":"))) %}
    {%- set authority = (rest if has_host else url.lower()).split("/")[0].split("?")[0].split("#")[0] %}
    {%- if url.lower().startswith(("mailto:", "urn:", "data:", "doi:", "about:", "javascript:")) %}
    {#- A capital sigma's lower case depends on what follows it. #}
    {%- elif not url.isprintable() or "%" in authority or "Σ" in url or (slashes and not scheme.isascii()) %}
        {{- AS_WRITTEN }}
    {%- elif "[" in authority or "]" in authority %}
        {%- set address, _, port = authority[1:].partition("]") %}
        {%- set groups = address.replace("::", ":", 1).split(":") %}
        {%- set groups = groups[address.startswith("::") | int : groups | length - address.endswith("::") | int] %}
        {%- set is_whole = groups | length < 8 if "::" in address else groups | length == 8 %}
        {%- set is_hex = "" not in groups and not (groups | join).strip("0123456789abcdef") %}
        {%- set is_short = not groups | map("length") | select("gt", 4) | list %}
        {%- set is_closed = "]" in authority and port.rstrip("0123456789") in ("", ":") and not port[:1].isdigit() %}
        {{- address if authority[0] == "[" and is_closed and is_whole and is_hex and is_short else AS_WRITTEN }}
    {%- else %}
        {%- for each in authority if not each.isascii() and not each.isalnum() %}{{ AS_WRITTEN }}{% endfor %}
        {%- set host = authority.split("@")[-1].split(":")[0].rstrip(".") %}
        {{- "" if " " in host else host }}
    {%- endif %}""",
    "unquote_plus": """(url) %}
    {%- set parts = url.replace("+", " ").split("%") %}
    {%- set run = namespace(digits="") %}
    {{- parts[0] }}
    {%- for part in parts[1:] %}
        {%- set is_byte = part | length > 1 and not part[:2].strip("0123456789abcdefABCDEF") %}
        {%- set run.digits = run.digits ~ (part[:2] if is_byte else "") %}
        {%- set rest = part[2:] if is_byte else "%" ~ part %}
        {%- if rest or loop.last %}
            {{- "".encode().fromhex(run.digits).decode("utf-8", "replace") ~ rest }}
            {%- set run.digits = "" %}
        {%- endif %}
    {%- endfor %}""",
    "parse_date": """(value, order) %}
    {%- set text = value | string %}
    {%- set shape = namespace(text="") %}
    {%- for each in text %}{% set shape.text = shape.text ~ ("9" if each in "0123456789" else each) %}{% endfor %}
    {%- set zone = shape.text[15:].lstrip("9:.,").removeprefix(" ") %}
    {%- set has_zone = zone[:2] in ("+9", "-9") and not zone[1:].strip("9:") %}
    {%- set has_time = shape.text[10:15] in ("T99:9", " 99:9") and (has_zone or zone in ("", "Z")) %}
    {%- set year, month, day = text[:4] | int, (text[5:7] or 1) | int, (text[8:10] or 1) | int %}
    {%- set is_leap = year % 4 == 0 and (year % 100 > 0 or year % 400 == 0) %}
    {%- set days = 28 + is_leap | int if month == 2 else 30 if month in (4, 6, 9, 11) else 31 %}
    {%- set is_iso = shape.text[:10] in ("9999", "9999-99", "9999-99-99") and (has_time or not text[10:]) %}
    {%- set exists = 1000 <= year < 3000 and 1 <= month <= 12 and 1 <= day <= days %}
    {{- text[:10] if is_iso and exists else refuse_value(value, "Write the date as 2021-04-03.") }}""",
    "iso_date": """(date, count) %}
    {{- date.split("-")[:count] | join("-") }}""",
    "date_in_words": """(date, count, separator) %}
    {%- set parts = date.split("-")[:count] %}
    {%- set months = "January February March April May June July August September October November December" %}
    {{- parts[0] }}
    {%- for month in parts[1:2] %}{{ separator }}Month: {{ months.split()[month | int - 1] }}{% endfor %}
    {%- for day in parts[2:] %}{{ separator }}Day: {{ day | int }}{% endfor %}""",
    "bucket": """(value, key, edges) %}
    {%- set number = value | float(none) %}
    {%- if number is none or number != number %}{{ refuse_value(value, "Buckets need a number.") }}{% endif %}
    {%- set index = edges | select("le", number) | list | length %}
    {%- if index == 0 %}<{{ as_text(edges[0]) }}
    {%- elif index == edges | length %}{{ as_text(edges[-1]) }}+
    {%- else %}{{ as_text(edges[index - 1]) }}-{{ as_text(edges[index]) }}
    {%- endif %}""",
}


def chat_template(vocabulary: Vocabulary, setting: str | None = None, date: str | None = None) -> ChatTemplate:
    """The one in `setting`, as Jinja or as a file; or else the tokenizer's; or else a plain one.

    With a `date`, such as 2021-04-03, the template writes that in place of today's.
    """
    chosen = _read(setting) if setting else vocabulary.tokenizer.chat_template
    sources = chosen if isinstance(chosen, dict) else {"default": chosen}  # A tokenizer may have several, by name.
    dated = [(name, _on_date(without_prefix(source), date)) for name, source in sources.items() if source]
    return _build(vocabulary, tuple(dated))


def template_files(template: ChatTemplate, config: MetadataConfig, custom_formats: Sequence[str]) -> dict[str, str]:
    """Each of the tokenizer's templates, made to take `metadata`. `config` is a `trained_format`."""
    header = _header(template, config, custom_formats)
    return {template_file(name): header + program for name, program in template.programs.items()}


def files_to_export(data: DataDescription) -> dict[str, str]:
    """The tokenizer's files. An older checkpoint's template gets its prefix written anew."""
    if data.objective != "chat" or "written_metadata" in data.tokenizer_files[template_file("default")]:
        return data.tokenizer_files
    if not all(map(is_custom, data.custom_formats)):
        raise MetalmError(
            f"The template needs the labels of {data.custom_formats}. Call register_format first, in Python."
        )
    template = chat_template(Vocabulary(data.load_tokenizer()))
    return data.tokenizer_files | template_files(template, trained_format(vars(data)), data.custom_formats)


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


def _read(setting: str) -> str:
    if "{%" in setting or "{{" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise MetalmError(f"data.chat_template is {setting!r:.200}. Give a template in Jinja, or its file.") from error


@functools.lru_cache(maxsize=2)
def _build(vocabulary: Vocabulary, sources: tuple[tuple[str, str], ...]) -> ChatTemplate:
    named = vocabulary.tokenizer.special_tokens_map
    if "default" not in dict(sources) and "eos_token" not in named:
        raise MetalmError("The tokenizer has no chat template, and no EOS token to end a turn with. Set its eos_token.")
    variables = {name: token for name, token in named.items() if isinstance(token, str)}
    return ChatTemplate({"default": plain_template("bos_token" in named)} | dict(sources), variables, vocabulary)


class Opening(NamedTuple):
    """The tokens that stand in place of a conversation's lead."""

    ids: np.ndarray
    in_prefix: np.ndarray
    keys: np.ndarray  # The index of the key whose entry a token is in, or `NO_KEY`.
    in_value: np.ndarray

    def within(self, length: int) -> "Opening":
        """Cut to `length` by dropping the entries' last tokens. The tokens that close the prefix are kept."""
        if len(self.ids) <= length:
            return self
        order = np.lexsort((-np.arange(len(self.ids)), ~self.in_prefix, self.keys == NO_KEY))
        dropped = order[: len(self.ids) - length]
        return Opening(*(np.delete(column, dropped) for column in self))


def opening(template: ChatTemplate, prefix: Prefix, texts: Mapping[str, str], example: Example) -> Opening:
    """The example's lead, with the prefix of the values that are written as `texts`."""
    swapped = template.controls.swapped
    text = swapped(template.bos + prefix.constant)
    entries = []
    for index, head, value in prefix.written(texts):
        # A date's month and day follow separators, which may be control tokens.
        if prefix.entries[index].key == "timestamp":
            value = value.replace(prefix.separator, swapped(prefix.separator))
        entry_start = len(text)
        text += swapped(head) + value
        entries.append((index, entry_start, len(text) - len(value), len(text)))
    text += swapped(prefix.end)
    stop = len(text)
    lead = (template.controls.stand_ins[token] for token in example.ids[: example.lead_tokens].tolist())
    text += example.first_word or "".join(lead).removeprefix(swapped(template.bos))

    ((ids, encoding),) = template.controls.encode([text])
    token_starts, token_stops = np.array(encoding.offsets).T
    keys = np.full(len(ids), NO_KEY)
    in_value = np.zeros(len(ids), bool)
    for index, entry_start, value_start, entry_stop in entries:
        keys[(token_stops > entry_start) & (token_starts < entry_stop)] = index
        in_value |= (token_stops > value_start) & (token_starts < entry_stop)
    is_after_bos = np.arange(len(ids)) >= bool(template.bos)
    return Opening(ids, is_after_bos & (token_stops <= stop), keys, in_value)


def chat_tokens(
    values: Mapping[str, Any], record: Mapping[str, Any], template: ChatTemplate, config: MetadataConfig, seq_len: int
) -> list[int]:
    """The conversation in `record` with its prefix, up to where the assistant's next turn starts."""
    require_keys(values, config)
    try:
        example = encode_prompt(template, template.prompt(read_conversation(record)))
    except RecordError as error:
        raise MetalmError(f"The messages cannot be used: {error}") from error
    texts = formatted_values(values, config)
    prefix = Prefix(config)
    if config.condition == "absent" or not (texts or prefix.is_constant):
        return example.ids.tolist()
    start = opening(template, prefix, texts, example).within(example.lead_tokens + seq_len // 2 + PREFIX_SLACK)
    return start.ids.tolist() + example.ids[example.lead_tokens :].tolist()


def plain_template(has_bos: bool) -> str:
    """For a model that has none. It needs no new tokens, since EOS ends the assistant's turns."""
    return (
        ("{{- bos_token }}\n" if has_bos else "")
        + '{%- for message in messages %}\n    {{- message.role | capitalize ~ ":\\n" }}\n'
        '    {%- if message.role == "assistant" %}\n'
        '        {%- if message.tool_calls %}{{ raise_exception("This template has no tool calls.") }}{% endif %}\n'
        "        {%- generation %}{{ message.content ~ eos_token }}{% endgeneration %}\n"
        "    {%- else %}\n        {{- message.content }}\n    {%- endif %}\n"
        '    {{- "\\n" }}\n{%- endfor %}\n'
        '{%- if add_generation_prompt %}{{ "Assistant:\\n" }}{% endif %}'
    )


def without_prefix(source: str) -> str:
    """The model's own template, from one that `template_files` may have made."""
    return source.partition(_END)[2] if source.startswith(_START) else source


def _header(template: ChatTemplate, config: MetadataConfig, custom_formats: Sequence[str]) -> str:
    """Jinja that writes the prefix. It takes values by key in `metadata`, or their texts in `written_metadata`."""
    prefix = Prefix(config)
    is_constant = prefix.is_constant and config.condition != "absent"
    if not config.keys and not is_constant:
        return ""
    shown = [entry for entry in prefix.entries if entry.key not in config.leave_out]
    entries = [_entry(entry, config, entry.key in custom_formats) for entry in shown]
    # Jinja reads Python's escapes. With its line breaks escaped, no label can be taken for the end of the header.
    opening = (
        f"{{{{- {template.bos + prefix.start!r} ~ metalm.entries | join({prefix.separator!r}) ~ {prefix.end!r} }}}}"
    )
    if template.bos:
        opening += '\n    {%- set bos_token = "" %}'
    header = _filled(
        _HEADER,
        CONTROLS=repr(_beginnings(template.controls.texts.values())),
        KEYS=repr(config.keys),
        ENTRIES="\n".join(entries),
        CONDITION="true" if is_constant else "metalm.entries",
        OPENING=opening,
    )
    macros = [
        "{%- macro " + name + _filled(body, AS_WRITTEN=_AS_WRITTEN) + "\n{%- endmacro %}\n"
        for name, body in _MACROS.items()
        if name == "as_text" or f"{name}(" in header
    ]
    return _START + "".join(macros) + header + _END


def _entry(entry: Entry, config: MetadataConfig, is_custom: bool) -> str:
    key = entry.key
    steps = value_steps(key, config)
    is_computed = not is_custom and all(step.function.__name__ in _MACROS for step in steps)
    return _filled(
        _ENTRY,
        KEY=repr(key),
        LABEL=repr(entry.label),
        VALUE=as_expression(steps) if is_computed else _AS_WRITTEN,
        # A date in words has separators, which may be control tokens.
        TEXT="text" if is_date(key, config) and not is_custom else "without_controls(text)",
    )


def _beginnings(controls: Iterable[str]) -> list[str]:
    """Tokenizers reserve hundreds of numbered tokens, and one beginning stands for them all.

    >>> _beginnings(["<|reserved_1|>", "<|reserved_2|>", "<h1>"])
    ['<h1>', '<|reserved_']
    """
    return sorted({re.sub(r"^(\D{6,})\d.*", r"\1", text) for text in controls})


def _filled(pattern: str, **parts: str) -> str:
    """In one pass, since a part holds the user's keys and labels."""
    return re.sub(rf"\b({'|'.join(parts)})\b", lambda match: parts[match[0]], pattern)
