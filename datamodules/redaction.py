"""Keep credentials out of every file and message, and this machine's folders out of what is passed around."""

import argparse
import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

# A password may hold `@` or `/`. A colon before a port, a drive's slash or fsspec's `::` begins none.
_USER = re.compile(r"\b(\w+)://(?:[^/\s:@\[]*:(?![:/]|\d+[/?])[^\s@]*@)?(?:[^/\s?]*@)?")
# In these, what stands before the `@` is a container or a repository.
_WITHOUT_USERS = {"abfs", "abfss", "az", "wasb", "wasbs", "oci", "hf", "github"}
# Outside HTTP, a question mark alone is a wildcard.
_QUERY = re.compile(r"(?:(https?://[^\s?#]*)[?#]|(://[^\s?]*)\?[\w.-]+=)(?:[^\s'\"]|'(?=[\w&=]))*", re.IGNORECASE)

# These match a name in snake case.
_SECRET = re.compile(
    r"(^|_)(pass(word|wd|phrase)|pwd|secrets?|credentials?|auth|authorization|cookies?|webhook|dsn|sas|apikey"
    r"|connection_string|storage_options"
    r"|(api|access|account|private|license|signing|encryption|subscription|aws|hf|wandb|comet|openai)_keys?)(_|$)"
)
_TOKEN = re.compile(r"token$")
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|special|start|end|stop|first|last|next|new|per|sentinel|marker)_token$"
)
# The keys within these are the names of a user's sources and fields, and not of settings.
_USERS_NAMES = {"mixture", "validation", "weights", "paths", "labels", "transforms", "dropout"}
# These are matched with the text or written into it, so any change would give other data.
_VERBATIM = re.compile(r"(^|\.)(where(\..*)?|\w*template)$")

_ABSOLUTE = re.compile(r"(?:file://|[A-Za-z]:)?[/\\]+\S.*[/\\].|(?:~\w*|\.\.)/.")
# Every run has folders of these names, so they say nothing without the one above.
_IN_EVERY_RUN = re.compile(r"export|checkpoints|forks|seed-\d+")


def without_secrets(value: Any) -> Any:
    """A text or settings, without the user, password and query of any URL, and without entries named as secrets.

    >>> without_secrets({"train": ["https://ann:pw@example.org/a.jsonl?sig=1"], "api_token": "x", "eos_token": "y"})
    {'train': ['https://example.org/a.jsonl'], 'eos_token': 'y'}
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, str):
        without_users = _USER.sub(lambda url: url[0] if url[1] in _WITHOUT_USERS else f"{url[1]}://", value)
        return _QUERY.sub(r"\1\2", without_users)
    if isinstance(value, Mapping):
        return {name: _entry(str(name), each) for name, each in value.items() if not _is_secret(str(name), each)}
    return type(value)(map(without_secrets, value)) if type(value) in (list, tuple) else value


def shareable(value: Any) -> Any:
    """For reports and exports: as `without_secrets`, and a text that is an absolute path keeps only its last parts.

    >>> shareable(["/home/ann/acme/base", "/scratch/runs/news/checkpoints/best.ckpt", "distilbert/distilgpt2"])
    ['.../base', '.../news/checkpoints/best.ckpt', 'distilbert/distilgpt2']
    """
    return _without_folders(without_secrets(value))


def _entry(name: str, value: Any) -> Any:
    if _VERBATIM.search(name):
        return value
    if name.rpartition(".")[2] in _USERS_NAMES and isinstance(value, Mapping):
        return {key: without_secrets(each) for key, each in value.items()}
    return without_secrets(value)


def _is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name.rpartition(".")[2]).lower()
    if _SECRET.search(words):
        return True
    # A number is a token's id, and `<think>` or `[MASK]` its text.
    may_be_credential = isinstance(value, str) and not value.startswith(("<", "["))
    return may_be_credential and bool(_TOKEN.search(words)) and not _VOCABULARY_TOKEN.search(words)


def _without_folders(value: Any) -> Any:
    if isinstance(value, str):
        return "::".join(map(_last_parts, value.split("::")))
    if isinstance(value, Mapping):
        return {name: each if _VERBATIM.search(str(name)) else _without_folders(each) for name, each in value.items()}
    return type(value)(map(_without_folders, value)) if type(value) in (list, tuple) else value


def _last_parts(path: str) -> str:
    if not _ABSOLUTE.match(path):
        return path
    below_home = path.removeprefix("file://").removeprefix(os.path.expanduser("~") + os.sep)
    *folders, name = re.split(r"[/\\]+", below_home.rstrip("/\\"))
    kept = [name]
    while folders and (_IN_EVERY_RUN.fullmatch(kept[0]) or _IN_EVERY_RUN.fullmatch(folders[-1])):
        kept.insert(0, folders.pop())
    return "/".join(["...", *kept])
