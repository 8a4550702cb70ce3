"""For the commands that use a trained model: whatever the user does not set comes from its export or checkpoint."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from datamodules.store.cache import local_folder
from lightning_modules.models.opening import read_description
from lightning_modules.saving.checkpoint import own_part, read_index
from metalm.models import DATA_MODULES, MODULES
from metalm.run_config.parser import CONFIG_FLAGS, RunConfig

_CHOOSING_CLASSES = {*CONFIG_FLAGS, "--model", "--data", "--model.class_path", "--data.class_path"}


def task_flags(arguments: Sequence[str]) -> list[str]:
    """The flags that choose the classes of the model that the arguments name, if those choose none."""
    flags = dict(_flags(arguments))
    if _CHOOSING_CLASSES & flags.keys():
        return []
    if checkpoint := flags.get("--ckpt_path"):
        return class_flags(own_part(read_index(checkpoint))["description"])
    name = flags.get("--model.name_or_path") or flags.get("--model.init_args.name_or_path")
    return class_flags(read_description(local_folder(name))) if name else []


def class_flags(stored: Mapping[str, Any] | None) -> list[str]:
    if stored is None:
        return []
    data_module = DATA_MODULES[stored.get("objective") or stored["task"]]
    return [f"--model=metalm.{MODULES[stored['task']]}", f"--data=metalm.{data_module}"]


def build_data(config: RunConfig, arguments: Sequence[str]) -> Any:
    """Flags and the user's own files set a setting. A recipe's value gives way to the trained model's."""
    own = [
        f"{flag}={value}"
        for flag, value in _flags(arguments)
        if flag.startswith("--data") or (flag in CONFIG_FLAGS and (Path(value).is_file() or "://" in value))
    ]
    data = config.build("data")
    data.leave_to_model(config.data_settings_in(own))
    data.tokenizer = config.config.data.init_args.tokenizer  # Without one, the trained model's is used.
    return data


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in itertools.pairwise([*arguments, ""]):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            yield flag, value if equals else following
