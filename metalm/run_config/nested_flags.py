"""Let a flag change one value deep inside `data.mixture` or `data.where`, and leave its neighbours alone.

jsonargparse merges only the first level of a dict, so `--data.mixture.web.weight=3` would drop the source of `web`.
Such a flag is parsed as one key without dots, and put in its place afterwards.
"""

import re
from collections.abc import Sequence
from typing import Any

_FLAG = re.compile(r"(--data\.(?:init_args\.)?(?:mixture|where)\.)([^=]+)(.*)", re.DOTALL)
_DOT = "\u2192"


def without_deep_dots(arguments: Sequence[str]) -> list[str]:
    matches = ((word, _FLAG.fullmatch(word)) for word in arguments)
    return [flag[1] + flag[2].replace(".", _DOT) + flag[3] if flag else word for word, flag in matches]


def merged(name: str, given: dict[Any, Any]) -> dict[Any, Any]:
    """The `mixture` or the `where`, with those keys in their places.

    >>> merged("mixture", {"web": {"source": "a", "where": {"x.y": {"min": 1}}}, "web→where→x→y→max": 3})
    {'web': {'source': 'a', 'where': {'x.y': {'min': 1, 'max': 3}}}}
    """
    result = {key: value for key, value in given.items() if _DOT not in str(key)}
    for key in (key for key in given if _DOT in str(key)):
        parts = key.split(_DOT)
        path, field = (parts[:2], parts[2:]) if name == "mixture" else ([], parts)
        # A field's own name may have dots.
        bound = field[-1:] if field[-1:] in (["min"], ["max"]) and len(field) > 1 else []
        path += [".".join(field[: len(field) - len(bound)]), *bound] if field else []
        result = _with_value(result, path, given[key])
    return result


def _with_value(mapping: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    known = mapping if isinstance(mapping, dict) else {}
    return known | {path[0]: _with_value(known.get(path[0]), path[1:], value)}
