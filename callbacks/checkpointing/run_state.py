"""What `Checkpoints` adds to a checkpoint, under the key `metalm_run`, and which Trainers may carry on from it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.utilities import rank_zero_info

from callbacks.schedule import given_max_steps
from datamodules.errors import MetalmError
from datamodules.identity import RunIdentity
from datamodules.lightning_internals import timer_seconds
from datamodules.trainer_view import token_budget
from datamodules.upgrading import FORMAT_VERSION, upgraded_run_state
from lightning_modules.saving.checkpoint import own_part

_KEY = "metalm_run"


@dataclass
class RunState:
    fixed: dict[str, Any] = field(default_factory=dict)  # The Trainer's settings that may not change.
    limits: dict[str, Any] = field(default_factory=dict)  # Those that may.
    epochs: int = 0  # How many have had a step.
    finished: bool = False
    owes_validation: bool = False
    best: float | None = None
    monitor: list[Any] = field(default_factory=list)  # The metric and the mode by which `best` was chosen.
    started_from: str | None = None  # The `ckpt_path` that the run's first process was given, without secrets.
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, checkpoint: Mapping[str, Any]) -> Self | None:
        return cls(**upgraded_run_state(checkpoint[_KEY])) if _KEY in checkpoint else None

    @staticmethod
    def forget(checkpoint: dict[str, Any]) -> None:
        """Cut a checkpoint loose from the run that wrote it, so that another can begin with it."""
        checkpoint.pop(_KEY, None)
        ours = own_part(checkpoint)
        ours["identity"] = {}
        ours.pop("constructor", None)

    def write(self, checkpoint: dict[str, Any], trainer: L.Trainer) -> None:
        settings = {"fixed": dict(_fixed(trainer)), "limits": dict(_limits(trainer))}
        checkpoint[_KEY] = dataclasses.asdict(self) | settings

    def is_finished_for(self, trainer: L.Trainer) -> bool:
        return self.finished and self.limits == dict(_limits(trainer))

    def require_resumable(self, trainer: L.Trainer, step: int) -> None:
        RunIdentity(self.fixed).require_resumable_as(_fixed(trainer))
        for name, done in (("max_steps", step), ("max_epochs", self.epochs)):
            limit = getattr(trainer, name)
            if 0 <= limit < done:
                raise MetalmError(
                    f"Cannot resume: trainer.{name} is {limit}, and the checkpoint has reached {done}.\n"
                    "Raise it, or start a new run."
                )
        if changes := "; ".join(map(str, RunIdentity(self.limits).diff(_limits(trainer)))):
            rank_zero_info(
                f"The run's length changed: {changes}. From here on, the schedule is that of the new length."
            )


def stopped_for_good(trainer: L.Trainer) -> bool:
    """Whether a stop before the last step is one that the same settings would only repeat."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, EarlyStopping) and callback.stopping_reason_message:
            return True
        seconds_left = callback.time_remaining() if isinstance(callback, Timer) else None
        if seconds_left is not None and seconds_left <= 0:
            return True
    return False


def _fixed(trainer: L.Trainer) -> RunIdentity:
    algorithm = trainer.gradient_clip_algorithm
    seed = getattr(trainer, "configured_seed", None)
    settings = {
        "precision": str(trainer.precision),
        "gradient_clip_val": trainer.gradient_clip_val,
        "gradient_clip_algorithm": algorithm.value if algorithm else "norm",
        "limit_train_batches": trainer.limit_train_batches,
    }
    return RunIdentity.of_settings("trainer", settings) | ({} if seed is None else {"seed_everything": seed})


def _limits(trainer: L.Trainer) -> RunIdentity:
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
    budget = token_budget(trainer)
    limits = {
        "max_steps": given_max_steps(trainer),
        "max_epochs": -1 if trainer.max_epochs is None else trainer.max_epochs,
        "max_time": timer_seconds(timers[0]) if timers else None,
    }
    return RunIdentity.of_settings("trainer", limits if budget is None else {"max_tokens": budget} | limits)
