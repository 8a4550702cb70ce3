"""Choose the checkpoint that a run's folder carries on from."""

from dataclasses import dataclass, field

import lightning as L

from callbacks.checkpointing.folder import CheckpointFolder
from callbacks.checkpointing.run_state import RunState
from datamodules.errors import MetalmError
from datamodules.redaction import without_secrets
from lightning_modules.saving.checkpoint import read_index


@dataclass(frozen=True)
class Start:
    """Where a run starts from."""

    path: str | None = None  # The checkpoint to load, if any.
    step: int | None = None  # 0 for a new named run. None if the checkpoint is not from the run's own folder.
    finished: bool = False
    damaged: dict[int, str] = field(default_factory=dict)  # By step, what is wrong with each unusable checkpoint.


def find_start(trainer: L.Trainer, folder: CheckpointFolder, given: str | None) -> Start:
    """`given` is the caller's `ckpt_path`. Every rank finds the same, because nothing is changed here."""
    step, damaged = folder.newest_whole()
    if step is None:
        return Start(path=given, step=None if given else 0, damaged=damaged)
    path = folder.at(step)
    state = RunState.read(read_index(path)) or RunState()
    # A run that began from another run's checkpoint is resumed by the same command, with the same `ckpt_path`.
    if given and without_secrets(given) != without_secrets(state.started_from) and not folder.holds(given, step):
        raise MetalmError(
            f"ckpt_path is {given}, but this run has checkpoints of its own, up to {path}.\n"
            "Leave ckpt_path out to carry on, or choose a new trainer.run_name to branch off."
        )
    return Start(path, step, state.is_finished_for(trainer), damaged)
