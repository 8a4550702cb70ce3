"""The chat template that is saved with a model: the one that it was trained with, after lines that write the prefix."""

import itertools
import json
import re
from collections.abc import Sequence

from datamodules.chat.prefix import closing
from datamodules.chat.template import ChatTemplate
from datamodules.metadata.config import MetadataConfig, has_constant_prefix
from datamodules.metadata.document import as_text
from datamodules.metadata.formats import format_of
from datamodules.metadata.transforms import DATE_PARTS, is_date

_START = "{#- metalm: the metadata prefix #}\n"
_END = "{#- metalm: the model's own template follows #}\n"
_HEADER = """\
{%- set metalm = namespace(given=metadata or {}, entries=[]) %}
{%- for key in metalm.given if key not in KEYS %}
    {{- raise_exception("The model has no metadata key " ~ key ~ ", only " ~ KEYS) }}
{%- endfor %}
ENTRIES
{%- if CONDITION %}
    OPENING
{%- endif %}
"""
_ENTRY = """\
{%- if metalm.given.get(KEY) not in (none, "", []) %}
    {%- set value = metalm.given[KEY] %}
    {%- set metalm.entries = metalm.entries + [LABEL ~ VALUE] %}
{%- endif %}"""
_MACROS = {
    "metalm_text(": """\
{%- macro metalm_text(value) %}
    {%- if value is string %}{{ value }}
    {%- elif value is boolean or value is mapping %}{{ value | tojson }}
    {%- elif value is number %}{{ value | int if value == value | int else value }}
    {%- else %}{% for each in value %}{{ metalm_text(each) }}{{ "" if loop.last else ", " }}{% endfor %}
    {%- endif %}
{%- endmacro %}
""",
    "metalm_domain(": """\
{%- macro metalm_domain(url) %}
    {%- set rest = url.strip().split("//", 1)[-1] if "//" in url.split(".")[0] else url.strip() %}
    {{- rest.split("/")[0].split("?")[0].split("#")[0].split("@")[-1].split(":")[0].lower().rstrip(".") }}
{%- endmacro %}
""",
    "metalm_unquoted(": """\
{%- macro metalm_unquoted(url) %}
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
    {%- endfor %}
{%- endmacro %}
""",
    "metalm_date(": """\
{%- macro metalm_date(value, count, separator=none) %}
    {%- set parts = (value | string).split("T")[0].split(" ")[0].split("-") %}
    {%- if parts | map("length") | list not in ([4], [4, 2], [4, 2, 2]) or not (parts | join).isdigit() %}
        {{- raise_exception("Write the date " ~ value ~ " as 2021-04-03.") }}
    {%- elif separator is none %}
        {{- parts[:count] | join("-") }}
    {%- else %}
        {%- set months = "January February March April May June July August September October November December" %}
        {{- parts[0] }}
        {%- for month in parts[:count][1:2] %}{{ separator }}Month: {{ months.split()[month | int - 1] }}{% endfor %}
        {%- for day in parts[:count][2:] %}{{ separator }}Day: {{ day | int }}{% endfor %}
    {%- endif %}
{%- endmacro %}
""",
}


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
    """The model's own template, from one that `with_prefix` may have made."""
    return source.partition(_END)[2] if source.startswith(_START) else source


def with_prefix(template: ChatTemplate, config: MetadataConfig, custom_formats: Sequence[str]) -> str:
    """It takes `metadata`, a dict of values by key. Those of `given_as_written` are not formatted."""
    if not config.keys and not has_constant_prefix(config):
        return template.source
    as_written = given_as_written(config, custom_formats)
    entries = [
        _filled(
            _ENTRY,
            KEY=_literal(key),
            LABEL=_literal(format_of(key).label(key, config)),
            VALUE="value" if key in as_written else _value(key, config),
        )
        for key in config.keys
    ]
    joined = f"metalm.entries | join({_literal(config.separator)})"
    opening = f"{{{{- {_literal(template.bos + config.prefix_start)} ~ {joined} ~ {_literal(closing(config))} }}}}"
    if template.bos:
        opening += '\n    {%- set bos_token = "" %}'
    header = _filled(
        _HEADER,
        KEYS=f"[{', '.join(map(_literal, config.keys))}]",
        ENTRIES="\n".join(entries),
        CONDITION="true" if has_constant_prefix(config) else "metalm.entries",
        OPENING=opening,
    )
    macros = "".join(macro for call, macro in _MACROS.items() if call in header)
    return _START + macros + header + _END + template.source


def given_as_written(config: MetadataConfig, custom_formats: Sequence[str]) -> list[str]:
    """The keys whose format Jinja cannot compute."""
    return [key for key in config.keys if key in custom_formats or config.transforms.get(key) == "hash"]


def _value(key: str, config: MetadataConfig) -> str:
    """An expression for what `MetadataFormat.value` gives."""
    transform = config.transforms.get(key)
    written = "metalm_text(value)"
    if is_date(key, config):
        count = DATE_PARTS[str(transform or "month")]
        in_words = key == "timestamp" and key not in config.labels
        written = f"metalm_date(value, {count}, {_literal(config.separator) if in_words else 'none'})"
    elif transform == "domain":
        written = f"metalm_domain({written})"
    elif isinstance(transform, list):
        edges = [float(edge) for edge in transform]
        texts = [as_text(edge) for edge in edges]
        names = [f"<{texts[0]}", *map("-".join, itertools.pairwise(texts)), f"{texts[-1]}+"]
        written = f'{json.dumps(names)}[{edges} | select("le", value | float) | list | length]'
    return f"metalm_unquoted({written})" if key == "url" else written


def _literal(text: str) -> str:
    """Jinja reads Python's escapes. With its line breaks escaped, no label can be taken for the end of the header."""
    return repr(text)


def _filled(pattern: str, **parts: str) -> str:
    """In one pass, since a part holds the user's keys and labels."""
    return re.sub(rf"\b({'|'.join(parts)})\b", lambda found: parts[found[0]], pattern)
