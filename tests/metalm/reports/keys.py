"""The keys of a report's data."""

import re
from pathlib import Path

MANUAL = Path(__file__).parents[3] / "docs/reports.md"


def key_paths(value, path=()):
    """The keys on the way to every value. Lists are passed through."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield (*path, key)
            yield from key_paths(inner, (*path, key))
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, path)


def undocumented(data, names):
    """`names` are the keys that the user chose, such as those of arms."""
    section = MANUAL.read_text().partition("## The keys of report.json")[2]
    return {path[-1] for path in key_paths(data)} - set(re.findall(r"`(\w+)`", section)) - set(names)
