"""Let a flag change one value deep inside `data.mixture` or `data.where`, and leave its neighbours alone.

jsonargparse merges only the first level of a dict, so `--data.mixture.web.weight=3` would drop the source of `web`.
Such a flag is parsed as one key without dots, and put in its place afterwards.
"""

import re
from collections.abc import Sequence
from typing import Any

_FLAG = re.compile(r"(--data\.(?:init_args\.)?(?:mixture|where)\.)([^=]+)(.*)", re.DOTALL)
_DOT = "\u2192"  # An arrow, which stands in for a dot while jsonargparse reads the flag.


def without_deep_dots(arguments: Sequence[str]) -> list[str]:
    return [_hide_dots(word) for word in arguments]


def _hide_dots(word: str) -> str:
    flag = _FLAG.fullmatch(word)
    if flag is None:
        return word
    setting, key, value = flag.groups()
    return setting + key.replace(".", _DOT) + value


def merged(name: str, given: dict[Any, Any]) -> dict[Any, Any]:
    """The `mixture` or the `where`, with those keys in their places.

    >>> merged("mixture", {"web": {"source": "a", "where": {"x.y": {"min": 1}}}, "web→where→x→y→max": 3})
    {'web': {'source': 'a', 'where': {'x.y': {'min': 1, 'max': 3}}}}
    """
    result = {key: value for key, value in given.items() if _DOT not in str(key)}
    for key, value in given.items():
        if _DOT not in str(key):
            continue
        parts = key.split(_DOT)
        # In a mixture, a source's name and one of its settings come before the field.
        field_start = 2 if name == "mixture" else 0
        path = parts[:field_start] + _field_path(parts[field_start:])
        result = _with_value(result, path, value)
    return result


def _field_path(parts: list[str]) -> list[str]:
    """A field's name, which may have dots of its own, and then `min` or `max` if the flag sets a bound."""
    if not parts:
        return []
    if len(parts) > 1 and parts[-1] in ("min", "max"):
        return [".".join(parts[:-1]), parts[-1]]
    return [".".join(parts)]


def _with_value(mapping: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    known = mapping if isinstance(mapping, dict) else {}
    return known | {path[0]: _with_value(known.get(path[0]), path[1:], value)}
