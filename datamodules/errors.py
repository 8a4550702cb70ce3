"""Errors that a user can mend, which the command line prints without a traceback, and the log for notices."""

import difflib
import logging
import re
from collections.abc import Iterable, Sequence

from datamodules.redaction import without_secrets

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Show control characters, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def made_safe(record: logging.LogRecord) -> bool:
    """A logging filter. A message may reach a terminal, or a job's log file."""
    record.msg = printable(without_secrets(record.getMessage()))
    record.args = None
    return True


# A child of Lightning's logger, so that it shares that logger's handlers and level.
log = logging.getLogger("lightning.pytorch.metalm")
log.addFilter(made_safe)


class MetalmError(ValueError):
    """A mistake in the data, the settings or the environment. The message names the place and the remedy."""

    def __str__(self) -> str:
        return printable(without_secrets(super().__str__()))


class Diverged(MetalmError):
    """Training has stopped giving finite numbers. An experiment marks such a run, and goes on with the others."""


class RecordError(MetalmError):
    """One record cannot be used. The message is the cause alone; whoever reads the record adds its place."""


def require_choice(setting: str, value: object, choices: Sequence[object]) -> None:
    """Refuse a value that is not one of the choices. YAML is checked by its types; Python callers are checked here."""
    if value not in choices:
        raise MetalmError(f"{setting} is {value!r}. Choose one of: {', '.join(map(str, choices))}.")


def require_at_least(setting: str, value: float, least: float) -> None:
    if isinstance(value, str) or not value >= least:
        raise MetalmError(f"{setting} is {value!r}. Give a number of at least {least}.")


def missing_extra(need: str, extra: str) -> MetalmError:
    """`need` says what needs which package. The remedy names a folder, since metalm is not on PyPI."""
    return MetalmError(f"{need}. In a clone of metalm, run: pip install '.[{extra}]'")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space, or nothing."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
