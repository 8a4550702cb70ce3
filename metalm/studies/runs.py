"""One arm with one seed: what it trains on, and how it is told from any other run."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.identity import RunIdentity
from metalm.run_config import RunConfig
from metalm.runs.identity import config_identity
from metalm.studies.run_folder import RunFolder
from metalm.trainer import Trainer

_WRITING_NOTHING = {
    "run_name": None,
    "callbacks": None,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "profiler": None,
}


@dataclass(frozen=True, eq=False)
class Run:
    """`data` is attached to a Trainer that only plans. Training takes a copy."""

    arm: str
    seed: int
    folder: RunFolder
    config: RunConfig
    data: Any

    @functools.cached_property
    def identity(self) -> RunIdentity:
        return config_identity(self.config.config) | self.data.identity()

    @functools.cached_property
    def steps(self) -> int:
        return self.data.total_steps()


def with_trainer_settings(config: RunConfig, settings: Mapping[str, Any]) -> RunConfig:
    """A copy, which may be changed further."""
    changed = copy.copy(config)
    changed.config = config.config.clone()
    for name, value in settings.items():
        changed.config.trainer[name] = value
    return changed


def silent_trainer(config: RunConfig, **settings: Any) -> Trainer:
    """A Trainer on the config's devices, with no logger, callback or folder of the user's."""
    return with_trainer_settings(config, _WRITING_NOTHING | settings).build("trainer")
