"""Turn jsonargparse's errors into a few lines, with the nearest setting for a misspelt one."""

import inspect
import re
from typing import Any

import metalm
from datamodules.errors import suggestion

_UNKNOWN = re.compile(
    r"(?:Option|[Kk]ey) '([\w.]+)' is not (?:accepted|expected)"
    r"|[Uu]nrecognized arguments: --([\w.]+)|does not accept option '([\w.]+)'"
)


def explain(message: str, command: str) -> str:
    if not (found := list(_UNKNOWN.finditer(message))):
        return f"{message.strip()}\nSee metalm {command} --help."
    key = next(group for group in found[-1].groups() if group).replace("init_args.", "")
    return f"There is no setting {key!r}.{suggestion(key.rpartition('.')[2], _setting_names())}"


def _setting_names() -> set[str]:
    classes: list[Any] = [value for name in metalm.__all__ if inspect.isclass(value := getattr(metalm, name))]
    constructors = [base.__init__ for kind in classes for base in kind.__mro__ if inspect.isfunction(base.__init__)]
    names = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    return names - {"self", "args", "kwargs"} | {"model", "data", "trainer", "seed_everything", "ckpt_path"}
