"""What a model card says of the data: code that rebuilds the training tokens with transformers alone, and examples.

Each task's spec has a `usage` that calls these with what is its own.
"""

import ast
import contextlib
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from datamodules.description import DataDescription, Usage
from datamodules.errors import MetalmError
from datamodules.metadata.config import MetadataConfig, trained_format
from datamodules.metadata.formats import Prefix, value_steps
from datamodules.metadata.transforms import as_expression, is_date
from datamodules.store.cutting import Affixes
from datamodules.store.metadata import GLOBAL, LOCAL
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.prompts import formatted_values

_TOKENISED_APART = "Labels, values and the text were tokenised apart. As one string they give other tokens."
_OPENING = """{imports}from transformers import AutoTokenizer

folder = "."  # Where this file is, or the model's name on the Hub.
tokenizer = AutoTokenizer.from_pretrained(folder)
KEYS = {keys!r}  # Of the metadata.


"""
_WRITING = """{functions}# How each key's value is written.
{writers}


def written(metadata, announce=()):
    for key in [*metadata, *announce]:
        if key not in KEYS:
            raise ValueError(f"The model has no metadata key {{key!r}}, only {{KEYS}}.")
    values = {{key: metadata.get(key) for key in WRITE}}
    # NaN, which differs from itself, is no value either.
    return {{key: WRITE[key](value) for key, value in values.items() if value not in (None, "", []) and value == value}}


"""
_WITHOUT_METADATA = """def training_tokens(metadata, text{second}):
    tokens = {opening} + encode(text)
"""
_WITH_METADATA = '''# For each key: its tokens as a later entry and as the first, and the spaces before its value.
{tables}


def entries(heads, texts, announce):
    parts = []
    for key, (later, first, spaces) in heads.items():
        if key in texts:
            parts.append((later if parts else first) + encode(spaces + texts[key])){announcing}
    return parts


def training_tokens(metadata, text{second}, announce=()):
    """`metadata` has a value for any of the keys. `announce` names the local keys whose tags the text has."""
    texts = written(metadata, announce)
    before = entries(PREFIX, texts, announce)
    limit = {cap}
    end = {end}[:limit]{if_any}
    prefix = sum(before, [])[: limit - len(end)] + end
    suffix = sum(entries(SUFFIX, texts, announce), [])[: limit - len(prefix)]
    tokens = {opening} + prefix + encode(text) + suffix
'''
_ANNOUNCING = """
        elif key in announce:
            parts.append(ANNOUNCED[key][not parts])"""
_ENCODE = """def encode(text):
    return tokenizer(text, add_special_tokens=False, split_special_tokens={split})["input_ids"]


"""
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
    return plain.encode(text, add_special_tokens=False).ids


"""
# In place of metalm's own. Its reader of dates is too long for a card.
_STAND_INS = {
    "RecordError": "RecordError = ValueError\n",
    "parse_date": """def parse_date(value, order):
    time = r"[T ]\\d\\d:[\\d:.,]+ ?(?:Z|[+-][\\d:]+)?"
    match = re.fullmatch(rf"([12]\\d{{3}})(?:-(\\d\\d)(?:-(\\d\\d)(?:{time})?)?)?", str(value), re.ASCII)
    if not match:
        raise ValueError(f"Write the date {value!r} as 2021-04-03.")
    datetime.date(*map(int, match.groups("1")))  # It refuses a day that does not exist.
    return [part and int(part) for part in match.groups()]
""",
}

# The ids of the special tokens before, between and after an example's texts.
Gaps = Sequence[list[int]]


def usage_of(data: DataDescription, purpose: str, code: str, note: str = "") -> Usage:
    """With the examples that suit any task."""
    if data.metadata["keys"]:
        note = f"{_TOKENISED_APART} {note}"
    return Usage(purpose, note, code, _example_prefix(data), _example_metadata(data))


def document_code(
    data: DataDescription, vocabulary: Vocabulary, gaps: Gaps, pair: Gaps | None = None, cap: int | None = None
) -> str:
    """Python that defines `training_tokens(metadata, text)`. With `pair`, that takes a `second` text too.

    `cap` is the most tokens of metadata. By default that is half of what a row has beside its special tokens.
    """
    config = trained_format(vars(data))
    encode = _ENCODE.format(split=not data.allowed_special)
    # `split_special_tokens` spares none, and a Unigram model finds them among its pieces all the same.
    is_unigram = type(vocabulary.backend.model).__name__ == "Unigram"
    needs_backend = vocabulary.target_definition is None and bool(data.allowed_special or is_unigram)
    if needs_backend:
        encode = _ENCODE_BY_BACKEND.format(allowed=data.allowed_special)
    ending = f"    return tokens + {gaps[-1]}\n" if gaps[-1] else "    return tokens\n"
    if pair:
        ending = f"    if second is not None:\n        return tokens + {pair[1]} + encode(second) + {pair[2]}\n{ending}"
    fields = {"second": ", second=None" if pair else "", "opening": gaps[0]}
    if not config.keys and not config.prefix_start:
        opening = opening_code(config, ["import json"] if needs_backend else [])
        return opening + encode + _WITHOUT_METADATA.format(**fields) + ending

    caps = [cap or (data.seq_len - sum(map(len, each))) // 2 for each in (gaps, pair or gaps)]
    affixes = Affixes(vocabulary, config, caps[0])
    tables: dict[str, list[str]] = {"PREFIX": [], "SUFFIX": [], **({"ANNOUNCED": []} if config.announce else {})}
    for entry, heads in zip(affixes.prefix.entries, affixes.heads, strict=True):
        if entry.key in config.leave_out:
            continue
        later, first = (head.tolist() for head in heads[GLOBAL])
        line = f"{entry.key!r}: ({later}, {first}, {entry.spaces!r}),  # {entry.label!r}"
        tables["SUFFIX" if entry.in_suffix else "PREFIX"].append(line)
        if config.announce:
            tables["ANNOUNCED"].append(f"{entry.key!r}: {[head.tolist() for head in heads[LOCAL]]},")
    body = _WITH_METADATA.format(
        tables="\n".join(_table(name, lines) for name, lines in tables.items()),
        announcing=_ANNOUNCING if config.announce else "",
        cap=f"{caps[0]} if second is None else {caps[1]}" if pair else caps[0],
        end=affixes.end.tolist(),
        if_any="" if affixes.prefix.is_constant and config.condition != "absent" else " if before else []",
        **fields,
    )
    return writing_code(config, data.custom_formats) + encode + body + ending


def writing_code(config: MetadataConfig, custom_formats: Sequence[str]) -> str:
    """The imports, the tokenizer, and `written(metadata)`, which holds the functions that wrote values in training."""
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
    sources = "".join(f"{source}\n\n" for source in functions.values())
    return opening_code(config, imports) + _WRITING.format(functions=sources, writers=_table("WRITE", writers))


def opening_code(config: MetadataConfig, imports: Collection[str] = ()) -> str:
    lines = "".join(f"{line}\n" for line in sorted(imports, key=lambda line: (line.startswith("from"), line)))
    return _OPENING.format(imports=lines and lines + "\n", keys=config.keys)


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


def _table(name: str, lines: list[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"{name} = {{\n{body}}}" if lines else f"{name} = {{}}"


def _example_prefix(data: DataDescription) -> str:
    """The prefix of each key's commonest value, with an ellipsis for a key that has none. Empty if it has no prefix."""
    config = trained_format(vars(data))
    prefix = Prefix(config)
    keys = [key for key in data.common_values or config.keys if key not in config.leave_out]
    texts = {key: next(iter(data.common_values.get(key, ())), "…") for key in keys}
    has_prefix = config.condition != "absent" and (prefix.is_constant or prefix.written(texts))
    return prefix.text(texts) + prefix.end if has_prefix else ""


def _example_metadata(data: DataDescription) -> list[dict[str, Any]]:
    """Metadata to steer with: the commonest values and the next commonest, or else values that are made up."""
    config = trained_format(vars(data))
    keys = [
        key for key in data.common_values if key not in (*config.leave_out, *config.suffix_keys, *data.custom_formats)
    ]
    choices: dict[str, list[str]] = {}
    for key in keys:
        for value in data.common_values[key]:
            # The values are as they were written. A hash or a bucket would be written otherwise a second time.
            with contextlib.suppress(MetalmError):
                if formatted_values({key: value}, config) == {key: value}:
                    choices.setdefault(key, []).append(value)
    if not choices:
        return [{key: _made_up(key, config) for key in keys}] if keys else []
    count = min(max(map(len, choices.values())), 2)
    return [{key: values[rank % len(values)] for key, values in choices.items()} for rank in range(count)]


def _made_up(key: str, config: MetadataConfig) -> Any:
    transform = config.transforms.get(key)
    if isinstance(transform, list):
        return transform[0]
    if is_date(key, config):
        return "2021-04-03"
    return "https://example.org/" if key == "url" or transform == "domain" else "example"
