"""Python that rebuilds a model's training tokens with transformers alone, for its model card."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from datamodules.chat.exported import given_as_written
from datamodules.metadata.config import MetadataConfig, has_constant_prefix
from datamodules.metadata.formats import format_of
from datamodules.metadata.transforms import DATE_PARTS, is_date
from datamodules.vocabulary import Vocabulary

_TEMPLATE = '''{imports}

from transformers import AutoTokenizer

folder = "."  # Where this file is, or the model's name on the Hub.
tokenizer = AutoTokenizer.from_pretrained(folder)


def encode(text):
    return tokenizer(text, add_special_tokens=False, split_special_tokens={split})["input_ids"]


{helpers}# For each key: its tokens as the first entry, its tokens as a later one, and how its value is written.
{tables}


def entries(keys, metadata, announce):
    tokens = []
    for key, (first, later, write) in keys.items():
        value = metadata.get(key)
        if value not in (None, "", []) and value == value:  # NaN is no value either.
            tokens += (later if tokens else first) + encode(write(value)){announcing}
    return tokens


def training_tokens(metadata, text{second}, announce=()):
    """`metadata` has a value for any of the keys. `announce` names the local keys whose tags the text has."""
    prefix = entries(PREFIX, metadata, announce)
    limit = {cap}
    end = {end}[:limit]{if_any}
    room = limit - len(end)
    prefix = prefix[:room]
    suffix = entries(SUFFIX, metadata, announce)[: room - len(prefix)]
    tokens = {opening} + prefix + end + encode(text) + suffix
{ending}
'''
_CHAT_TEMPLATE = """{imports}from transformers import AutoTokenizer

folder = "."  # Where this file is, or the model's name on the Hub.
tokenizer = AutoTokenizer.from_pretrained(folder)


{helpers}def training_tokens(metadata, messages, **options):{writing}
    return tokenizer.apply_chat_template(messages, metadata=metadata, **options)["input_ids"]
"""
_WRITING = """
    metadata = metadata | {key: write(metadata[key]) for key, write in WRITTEN.items() if metadata.get(key)}"""
_ANNOUNCING = """
        elif key in announce:
            first, later = ANNOUNCED[key]
            tokens += later if tokens else first"""
_AS_TEXT = """def as_text(value):
    if isinstance(value, (list, tuple)):
        return ", ".join(map(as_text, value))
    if isinstance(value, (bool, dict)):
        return json.dumps(value, ensure_ascii=False)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
"""
_HELPERS = {
    "domain(": """def domain(url):
    url = url.strip()
    if re.match("(mailto|urn|data|doi|about|javascript):", url, re.IGNORECASE):
        return ""
    has_host = re.match("([a-z][a-z0-9+.-]*:)?//", url, re.IGNORECASE)
    host = (urlsplit(url if has_host else "//" + url).hostname or "").rstrip(".")
    return "" if any(map(str.isspace, host)) else host
""",
    "digest(": """def digest(text):
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
""",
    "bucket(": """def bucket(value, edges):
    names = [as_text(edge) for edge in edges]
    names = ["<" + names[0], *map("-".join, zip(names, names[1:])), names[-1] + "+"]
    return names[sum(float(value) >= edge for edge in edges)]
""",
    "date_parts(": '''def date_parts(date, count):
    """Of a date that is written as 2021, 2021-04 or 2021-04-03, with or without a time."""
    found = re.fullmatch(r"(\\d{4})(?:-(\\d\\d)(?:-(\\d\\d)(?:[T ].*)?)?)?", str(date))
    if not found:
        raise ValueError(f"Write the date {date!r} as 2021-04-03.")
    return [int(part) for part in found.groups()[:count] if part]
''',
    "in_words(": """def in_words(parts, separator):
    months = "January February March April May June July August September October November December".split()
    words = [str(parts[0]), *(f"Month: {months[month - 1]}" for month in parts[1:2])]
    return separator.join(words + [f"Day: {day}" for day in parts[2:]])
""",
}
_IMPORTS = {
    "hashlib.": "import hashlib",
    "json.": "import json",
    " re.": "import re",
    "unquote_plus(": "from urllib.parse import unquote_plus",
    "urlsplit(": "from urllib.parse import urlsplit",
}


class _TextFrame(NamedTuple):
    """The special tokens around one text."""

    before: list[int]
    after: list[int]


class _PairFrame(NamedTuple):
    """The special tokens around a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]


def usage_snippet(data: Any) -> str:
    """Python that defines `training_tokens(metadata, text)`, for a `DataDescription`."""
    config = MetadataConfig.from_dict(data.metadata)
    if data.objective == "chat":
        return _chat_snippet(config, data.custom_formats)
    vocabulary = Vocabulary(data.load_tokenizer(), [*config.special_tokens, *data.allowed_special])
    pair = None
    if data.task == "causal_lm":
        frame = _TextFrame([vocabulary.bos_id], [])
    elif data.task == "masked_lm":
        frame = _TextFrame([vocabulary.bos_id], [vocabulary.eos_id])
    else:
        frame = _TextFrame(*_special_tokens(vocabulary.tokenizer("a")))
        if data.task == "classification":
            pair = _PairFrame(*_special_tokens(vocabulary.tokenizer("a", "a")))
        elif not frame.after and vocabulary.eos_id is not None:
            frame = frame._replace(after=[vocabulary.eos_id])
    # Metadata may take half a row. Where a row is one example, its special tokens are set aside first.
    is_chunk = data.task in ("causal_lm", "masked_lm")
    set_aside = 0 if is_chunk else sum(map(len, frame))
    cap = str((data.seq_len - set_aside) // 2)
    if pair:
        pair_cap = (data.seq_len - sum(map(len, pair))) // 2
        cap = f"({cap} if second is None else {pair_cap})"
    return _snippet(config, vocabulary, data.custom_formats, cap, frame, pair, bool(data.allowed_special))


def _special_tokens(encoded: Any) -> list[list[int]]:
    """The special tokens before, between and after the texts of an encoding."""
    gaps: list[list[int]] = [[]]
    for token, text in zip(encoded["input_ids"], encoded.sequence_ids(), strict=True):
        if text is None:
            gaps[-1].append(token)
        elif text == len(gaps) - 1:
            gaps.append([])
    return gaps


def _chat_snippet(config: MetadataConfig, custom: Sequence[str]) -> str:
    """The chat template writes the prefix. It is given only what Jinja cannot compute."""
    lines = []
    for key in given_as_written(config, custom):
        if key in custom:
            lines.append(f"{key!r}: None,  # A format in the trainer's own code wrote it. Put that here.")
        else:
            lines.append(f"{key!r}: lambda value: {_value(key, config)},")
    table = _table("WRITTEN", lines)
    helpers = [text for call, text in {"as_text(": _AS_TEXT, **_HELPERS}.items() if call in table]
    if lines:
        helpers.append(f"# The chat template takes the values of these keys as they are written.\n{table}\n")
    code = "".join(f"{helper}\n\n" for helper in helpers)
    return _CHAT_TEMPLATE.format(
        imports="".join(f"{line}\n" for use, line in _IMPORTS.items() if use in code),
        helpers=code,
        writing=_WRITING if lines else "",
    )


def _snippet(
    config: MetadataConfig,
    vocabulary: Vocabulary,
    custom: Sequence[str],
    cap: str,
    frame: _TextFrame,
    pair: _PairFrame | None,
    spells_special: bool,
) -> str:
    """`cap` is an expression for the most tokens of metadata. With `spells_special`, texts may have special tokens."""
    is_shown = config.condition != "absent" and config.probability > 0
    keys = [key for key in config.keys if is_shown and key not in config.leave_out and config.dropout.get(key, 0) < 1]
    prefix = [key for key in keys if key not in config.suffix_keys]
    tables = [
        _table("PREFIX", [_entry(key, config, vocabulary, key in custom) for key in prefix]),
        _table("SUFFIX", [_entry(key, config, vocabulary, key in custom) for key in keys if key not in prefix]),
    ]
    if config.announce:
        markers = {key: config.announce_markers.get(key, key) for key in config.keys}
        lines = [f"{key!r}: {tuple(_heads(key, text, config, vocabulary))}," for key, text in markers.items()]
        tables.append(_table("ANNOUNCED", lines))
    code = "\n".join(tables)
    helpers = [_AS_TEXT, *(text for call, text in _HELPERS.items() if call in code)]
    start = config.prefix_start if is_shown and has_constant_prefix(config) else ""
    closing = config.prefix_end + ("" if config.prefix_end[-1:].isspace() else " ")
    ending = f"    return tokens + {frame.after}" if frame.after else "    return tokens"
    if pair:
        with_second = f"tokens + {pair.between} + encode(second) + {pair.after}"
        ending = f"    if second is not None:\n        return {with_second}\n{ending}"
    return _TEMPLATE.format(
        imports="\n".join(line for use, line in _IMPORTS.items() if use in code + "".join(helpers)),
        helpers="".join(f"{helper}\n\n" for helper in helpers),
        split=not spells_special,
        tables=code,
        announcing=_ANNOUNCING if config.announce else "",
        second=", second=None" if pair else "",
        end=[token for part in vocabulary.encode_markup([start, closing]) for token in part],
        if_any="" if start else " if prefix else []",
        cap=cap,
        opening=frame.before,
        ending=ending,
    )


def _table(name: str, lines: list[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"{name} = {{\n{body}}}" if lines else f"{name} = {{}}"


def _entry(key: str, config: MetadataConfig, vocabulary: Vocabulary, is_custom: bool) -> str:
    label = format_of(key).label(key, config)
    name = label.rstrip(" ")
    first, later = _heads(key, name, config, vocabulary)
    if is_custom:
        return f"{key!r}: ({first}, {later}, None),  # A format in the trainer's own code wrote it. Put that here."
    # The spaces after a label are tokenised with the value, as in running text.
    spaces = f"{label[len(name) :]!r} + " if label != name else ""
    return f"{key!r}: ({first}, {later}, lambda value: {spaces}{_value(key, config)}),  # {name!r}"


def _heads(key: str, name: str, config: MetadataConfig, vocabulary: Vocabulary) -> list[list[int]]:
    """The tokens before a key's value: as the first entry, and as a later one."""
    start = config.suffix_start if key in config.suffix_keys else config.prefix_start
    return vocabulary.encode_markup([start + name, config.separator + name])


def _value(key: str, config: MetadataConfig) -> str:
    """An expression for what `MetadataFormat.value` gives."""
    transform = config.transforms.get(key)
    written = "as_text(value)"
    if is_date(key, config):
        parts = f"date_parts(value, {DATE_PARTS[str(transform or 'month')]})"
        if key == "timestamp" and key not in config.labels:
            return f"in_words({parts}, {config.separator!r})"
        written = f'"-".join(f"{{part:02}}" for part in {parts})'
    elif transform == "domain":
        written = f"domain({written})"
    elif transform == "hash":
        written = f"digest(domain({written}))" if key == "url" else f"digest({written})"
    elif transform is not None:
        written = f"bucket(value, {[float(edge) for edge in transform]})"
    return f"unquote_plus({written})" if key == "url" else written
