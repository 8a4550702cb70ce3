"""Turn jsonargparse's errors into a few lines, with the nearest setting for a misspelt one."""

import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

import metalm
from datamodules.errors import MetalmError, suggestion

_UNKNOWN = re.compile(
    r"(?:Option|[Kk]ey) '([\w.]+)' is not (?:accepted|expected)"
    r"|[Uu]nrecognized arguments: --([\w.]+)|does not accept option '([\w.]+)'"
)
_WRONG_VALUE = re.compile(r'Parser key "([\w.]+)"')


def require_yaml(path: str) -> None:
    """jsonargparse parses a file's text, and so its errors do not name the file."""
    try:
        settings = yaml.safe_load(Path(path).read_text(encoding="utf-8"))
    except UnicodeDecodeError as error:
        raise MetalmError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        cause = str(error).replace('"<unicode string>"', path)
        raise MetalmError(f"{path}: the YAML is broken: {cause}") from error
    if not isinstance(settings, dict):
        raise MetalmError(f"{path}: it holds no settings. A config has keys such as model, data and trainer.")


def explain(message: str, command: str, files: Sequence[str], arguments: Sequence[str]) -> str:
    found = list(_UNKNOWN.finditer(message))
    if not found:
        keys = _WRONG_VALUE.findall(message)
        place = _place(keys[-1], files, arguments) if keys else ""
        cause = message.strip().replace('in "<unicode string>", ', "at ")
        return f"{place}{cause}\nSee metalm {command} --help."
    key = next(group for group in found[-1].groups() if group).replace("init_args.", "")
    name = key.rpartition(".")[2]
    names = _setting_names()
    remedy = suggestion(name, names)
    if name in names:
        remedy = f" {name!r} belongs to another section or class: see metalm {command} --help."
    return f"{_place(key, files, arguments)}There is no setting {key!r}.{remedy}"


def _place(key: str, files: Sequence[str], arguments: Sequence[str]) -> str:
    """The file that has the key, unless a flag may be to blame."""
    name = re.escape(key.rpartition(".")[2])
    if any(re.match(rf"--([\w.]+\.)?{name}\b", word) for word in arguments):
        return ""
    holders = [path for path in files if re.search(rf"\b{name}\W?:", Path(path).read_text(encoding="utf-8"))]
    return f"{holders[0]}: " if len(holders) == 1 else ""


def _setting_names() -> set[str]:
    public = [getattr(metalm, name) for name in metalm.__all__]
    classes: list[Any] = [value for value in public if inspect.isclass(value)]
    constructors = [base.__init__ for kind in classes for base in kind.__mro__ if inspect.isfunction(base.__init__)]
    names = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    top_level = {"model", "data", "trainer", "seed_everything", "ckpt_path"}
    return (names - {"self", "args", "kwargs"}) | top_level
