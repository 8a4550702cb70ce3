"""For the commands that use a trained model: whatever the user does not set comes from its export or checkpoint."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from datamodules.modules.inheriting import named_settings
from datamodules.preparation.local_copies import local_folder
from lightning_modules.network.opening import read_description
from lightning_modules.training.checkpoint import own_part, read_index
from metalm.models import DATA_MODULES, MODULES
from metalm.run_config.parser import RunConfig
from metalm.run_config.recipes import find_config

_DATA_FLAG = re.compile(r"--data\.(?:init_args\.)?(\w+)(?:\.(\w+))?")
_CHOOSING_CLASSES = {"--config", "-c", "--model", "--data", "--model.class_path", "--data.class_path"}


def with_task(arguments: Sequence[str]) -> list[str]:
    """The arguments, with the classes of the stored model's task if they choose none."""
    flags = dict(_flags(arguments))
    name = flags.get("--model.name_or_path") or flags.get("--model.init_args.name_or_path")
    checkpoint = flags.get("--ckpt_path")
    if _CHOOSING_CLASSES & flags.keys() or not (name or checkpoint):
        return list(arguments)
    stored = (
        own_part(read_index(checkpoint))["description"] if checkpoint else read_description(local_folder(str(name)))
    )
    if stored is None:
        return list(arguments)
    data_module = DATA_MODULES[stored.get("objective") or stored["task"]]
    return [f"--model=metalm.{MODULES[stored['task']]}", f"--data=metalm.{data_module}", *arguments]


def build_data(config: RunConfig, arguments: Sequence[str]) -> Any:
    """Flags and the user's own files set a setting. A recipe's value gives way to the trained model's."""
    data = config.build("data")
    named = set()
    for flag, value in _flags(arguments):
        if found := _DATA_FLAG.match(flag):
            changes_stored_metadata = (
                found[1] == "metadata" and found[2] not in (None, "keys") and not data.metadata.keys
            )
            if not changes_stored_metadata:
                named.add(found[1])
        elif flag == "--data":
            named |= _named_in(Path(value).read_text(encoding="utf-8") if Path(value[:255]).is_file() else value)
        elif flag in ("--config", "-c") and (Path(value).is_file() or "://" in value):
            named |= _named_in(Path(find_config(value)).read_text(encoding="utf-8"), "data")
    data.leave_to_model(set(vars(config.config.data.init_args)) - named)
    return data


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in itertools.pairwise([*arguments, ""]):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            yield flag, value if equals else following


def _named_in(text: str, section: str | None = None) -> set[str]:
    """The data's settings in YAML, which has them under `init_args` or bare."""
    settings = yaml.safe_load(text)
    if section and isinstance(settings, Mapping):
        settings = settings.get(section)
        if isinstance(settings, str) and Path(settings).is_file():
            return _named_in(Path(settings).read_text(encoding="utf-8"))
    if not isinstance(settings, Mapping):
        return set()
    return set(named_settings(settings.get("init_args") or settings))
