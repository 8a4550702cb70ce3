"""Python that rebuilds a model's training tokens with transformers alone, for its model card."""

import ast
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from datamodules.metadata.config import MetadataConfig, has_constant_prefix, trained_format
from datamodules.metadata.formats import Prefix, format_of, value_steps
from datamodules.metadata.transforms import as_expression
from datamodules.store.vocabulary import Vocabulary

_OPENING = """{imports}

from transformers import AutoTokenizer

folder = "."  # Where this file is, or the model's name on the Hub.
tokenizer = AutoTokenizer.from_pretrained(folder)


{functions}# How each key's value is written.
KEYS = {keys!r}
{writers}


def written(metadata, announce=()):
    for key in [*metadata, *announce]:
        if key not in KEYS:
            raise ValueError(f"The model has no metadata key {{key!r}}, only {{KEYS}}.")
    values = {{key: metadata.get(key) for key in WRITE}}
    # NaN, which differs from itself, is no value either.
    return {{key: WRITE[key](value) for key, value in values.items() if value not in (None, "", []) and value == value}}


"""
_DOCUMENT = '''{encode}


# For each key: its tokens as the first entry, its tokens as a later one, and the spaces before its value.
{tables}


def entries(heads, texts, announce):
    found = []
    for key, (first, later, spaces) in heads.items():
        if key in texts:
            found.append((later if found else first) + encode(spaces + texts[key])){announcing}
    return found


def training_tokens(metadata, text{second}, announce=()):
    """`metadata` has a value for any of the keys. `announce` names the local keys whose tags the text has."""
    texts = written(metadata, announce)
    before = entries(PREFIX, texts, announce)
    limit = {cap}
    end = {end}[:limit]{if_any}
    prefix = sum(before, [])[: limit - len(end)] + end
    suffix = sum(entries(SUFFIX, texts, announce), [])[: limit - len(prefix)]
    tokens = {opening} + prefix + encode(text) + suffix
{ending}
'''
_CHAT = """def training_tokens(metadata, messages, **options):
    tokens, bare = (
        tokenizer.apply_chat_template(messages, written_metadata=texts, return_dict=True, **options)["input_ids"]
        for texts in (written(metadata), {{}})
    )
    if len(tokens) - len(bare) > {cap}:
        raise ValueError("Training cut metadata of over {cap} tokens. Shorten it.")
    return tokens
"""
_ANNOUNCING = """
        elif key in announce:
            first, later = ANNOUNCED[key]
            found.append(later if found else first)"""
_ENCODE = """def encode(text):
    return tokenizer(text, add_special_tokens=False, split_special_tokens={split})["input_ids"]"""
_ENCODE_BY_BACKEND = """# Text that spells a special token stays text, but for these.
ALLOWED = {allowed!r}
definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {{"truncation": None, "padding": None}}
pieces = definition["model"]["vocab"] if definition["model"]["type"] == "Unigram" else []
for token in definition["added_tokens"]:
    token["special"] &= token["content"] not in ALLOWED
    if token["special"] and token["id"] < len(pieces):
        token["content"] = pieces[token["id"]][0] = f"\\U0010ffff{{token['id']}}"
plain = type(tokenizer.backend_tokenizer).from_str(json.dumps(definition))
plain.encode_special_tokens = True


def encode(text):
    return plain.encode(text, add_special_tokens=False).ids"""
# In place of metalm's own. Its reader of dates is too long for a card.
_STAND_INS = {
    "RecordError": "RecordError = ValueError\n",
    "parse_date": """def parse_date(value, order):
    time = r"[T ]\\d\\d:[\\d:.,]+ ?(?:Z|[+-][\\d:]+)?"
    found = re.fullmatch(rf"([12]\\d{{3}})(?:-(\\d\\d)(?:-(\\d\\d)(?:{time})?)?)?", str(value), re.ASCII)
    if not found:
        raise ValueError(f"Write the date {value!r} as 2021-04-03.")
    datetime.date(*map(int, found.groups("1")))  # It refuses a day that does not exist.
    return [part and int(part) for part in found.groups()]
""",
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
    config = trained_format(vars(data))
    opening = _writing_values(config, data.custom_formats)
    if data.objective == "chat":
        return opening + _CHAT.format(cap=data.seq_len // 2)
    tokenizer = data.load_tokenizer()
    vocabulary = Vocabulary(tokenizer, [*config.special_tokens, *data.allowed_special])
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
    encode = _ENCODE.format(split=not data.allowed_special)
    # `split_special_tokens` spares none, and a Unigram model finds them among its pieces all the same.
    is_unigram = type(vocabulary.backend.model).__name__ == "Unigram"
    if hasattr(tokenizer, "backend_tokenizer") and (data.allowed_special or is_unigram):
        encode = _ENCODE_BY_BACKEND.format(allowed=data.allowed_special)
    return opening + _document_code(config, vocabulary, encode, cap, frame, pair)


def _writing_values(config: MetadataConfig, custom_formats: Sequence[str]) -> str:
    """The imports, and the functions that wrote the values in training."""
    imports = {"import json"}
    functions: dict[str, str] = {}
    writers = []
    for key in config.keys:
        if key in config.leave_out:
            continue
        if key in custom_formats:
            writers.append(f"{key!r}: None,  # The trainer's own format wrote it. Put that here, and check its label.")
            continue
        steps = value_steps(key, config)
        writers.append(f"{key!r}: lambda value: {as_expression(steps)},")
        for step in steps:
            _collect(step.function, functions, imports)
    if "parse_date" in functions:
        imports |= {"import datetime", "import re"}
    return _OPENING.format(
        imports="\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        functions="".join(f"{source}\n\n" for source in functions.values()),
        keys=config.keys,
        writers=_table("WRITE", writers),
    )


def _collect(used: Callable[..., Any], functions: dict[str, str], imports: set[str]) -> None:
    """Add the source of one of our functions and of all that it uses, or the import of anything else."""
    name = used.__name__
    if inspect.ismodule(used):
        imports.add(f"import {name}")
    elif not used.__module__.startswith("datamodules."):
        imports.add(f"from {used.__module__} import {name}")
    elif name in _STAND_INS:
        functions[name] = _STAND_INS[name]
    elif name not in functions:
        functions[name] = inspect.getsource(used)
        for node in ast.walk(ast.parse(functions[name])):
            if isinstance(node, ast.Name) and node.id in used.__globals__:
                _collect(used.__globals__[node.id], functions, imports)


def _special_tokens(encoded: Any) -> list[list[int]]:
    """The special tokens before, between and after the texts of an encoding."""
    gaps: list[list[int]] = [[]]
    for token, text in zip(encoded["input_ids"], encoded.sequence_ids(), strict=True):
        if text is None:
            gaps[-1].append(token)
        elif text == len(gaps) - 1:
            gaps.append([])
    return gaps


def _document_code(
    config: MetadataConfig, vocabulary: Vocabulary, encode: str, cap: str, frame: _TextFrame, pair: _PairFrame | None
) -> str:
    """`cap` is an expression for the most tokens of metadata."""
    keys = [key for key in config.keys if key not in config.leave_out]
    tables = [
        _table("PREFIX", [_entry(key, config, vocabulary) for key in keys if key not in config.suffix_keys]),
        _table("SUFFIX", [_entry(key, config, vocabulary) for key in keys if key in config.suffix_keys]),
    ]
    if config.announce:
        markers = {key: config.announce_markers.get(key, key) for key in keys}
        lines = [f"{key!r}: {tuple(_heads(key, text, config, vocabulary))}," for key, text in markers.items()]
        tables.append(_table("ANNOUNCED", lines))
    start = config.prefix_start if config.condition != "absent" and has_constant_prefix(config) else ""
    ending = f"    return tokens + {frame.after}" if frame.after else "    return tokens"
    if pair:
        with_second = f"tokens + {pair.between} + encode(second) + {pair.after}"
        ending = f"    if second is not None:\n        return {with_second}\n{ending}"
    return _DOCUMENT.format(
        encode=encode,
        tables="\n".join(tables),
        announcing=_ANNOUNCING if config.announce else "",
        second=", second=None" if pair else "",
        end=[token for part in vocabulary.encode_markup([start, Prefix(config).end]) for token in part],
        if_any="" if start else " if before else []",
        cap=cap,
        opening=frame.before,
        ending=ending,
    )


def _table(name: str, lines: list[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"{name} = {{\n{body}}}" if lines else f"{name} = {{}}"


def _entry(key: str, config: MetadataConfig, vocabulary: Vocabulary) -> str:
    label = format_of(key).label(key, config)
    name = label.rstrip(" ")
    spaces = label.removeprefix(name)
    first, later = _heads(key, name, config, vocabulary)
    return f"{key!r}: ({first}, {later}, {spaces!r}),  # {name!r}"


def _heads(key: str, name: str, config: MetadataConfig, vocabulary: Vocabulary) -> list[list[int]]:
    """The tokens before a key's value: as the first entry, and as a later one."""
    start = config.suffix_start if key in config.suffix_keys else config.prefix_start
    return vocabulary.encode_markup([start + name, config.separator + name])
