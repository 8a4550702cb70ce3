"""Look after a Trainer's run: hold its name, choose where it starts, and leave it alone once it has finished."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_info

from callbacks.checkpointing.checkpoints import Checkpoints
from callbacks.checkpointing.folder import CheckpointFolder
from callbacks.checkpointing.run_state import RunState
from callbacks.export import Export
from datamodules.errors import MetalmError
from datamodules.files import InUse
from datamodules.redaction import without_secrets
from lightning_modules.saving.checkpoint import read_index
from metalm.runs.folder import claiming, require_folder_name
from metalm.runs.logs import carry_on_logs, keep_csv_rows


@dataclass(frozen=True)
class Start:
    """Where a run starts from."""

    path: str | None = None  # The checkpoint to load, if any.
    step: int | None = None  # 0 for a new named run. None if the checkpoint is not from the run's own folder.
    finished: bool = False
    damaged: dict[int, str] = field(default_factory=dict)  # By step, what is wrong with each unusable checkpoint.


def find_start(trainer: L.Trainer, folder: CheckpointFolder, ckpt_path: str | None) -> Start:
    """Every rank finds the same, because nothing is changed here."""
    step, damaged = folder.newest_whole(trainer.strategy)
    if step is None:
        return Start(path=ckpt_path, step=None if ckpt_path else 0, damaged=damaged)
    path = folder.at(step)
    state = RunState.read(read_index(path)) or RunState()
    # A run that began from another run's checkpoint is resumed by the same command, with the same `ckpt_path`.
    if ckpt_path and without_secrets(ckpt_path) != state.started_from and not folder.holds(ckpt_path, step):
        raise MetalmError(
            f"ckpt_path is {ckpt_path}, but this run has checkpoints of its own, up to {path}.\n"
            "Leave ckpt_path out to carry on, or choose a new trainer.run_name to branch off."
        )
    return Start(path, step, state.is_finished_for(trainer), damaged)


class RunKeeper:
    def __init__(self, name: str | None) -> None:
        if name is not None:
            require_folder_name("trainer.run_name", name)
        self.name = name
        self._start = Start()
        self._refusal: str | None = None  # Why the first rank may not have the run's folder.
        self._interrupted: tuple[L.LightningModule, CheckpointFolder] | None = None
        self._fitted: L.LightningModule | None = None  # Of the last fit, if it ran to its end.

    @contextlib.contextmanager
    def holding_the_name(self, trainer: L.Trainer) -> Iterator[None]:
        """Lock the run's folder. The first rank does so for all ranks, before it starts the others."""
        self._refusal = None
        with contextlib.ExitStack() as stack:
            if self.name is not None and trainer.is_global_zero and _writes_files(trainer):
                try:
                    stack.enter_context(claiming(str(trainer.log_dir)))
                except InUse as error:
                    cluster = getattr(trainer.strategy, "cluster_environment", None)
                    if trainer.world_size == 1 or not (cluster and cluster.creates_processes_externally):
                        raise
                    # A launcher's other ranks are waiting for this one. `run_loop` tells them once they are connected.
                    self._refusal = str(error)
            yield

    @contextlib.contextmanager
    def starting(self, trainer: L.Trainer, model: L.LightningModule, ckpt_path: str | None) -> Iterator[str | None]:
        """Give the checkpoint to start from, with the loggers ready for it."""
        loggers = trainer.loggers
        fits = trainer.state.fn == "fit"
        if fits and trainer.world_size > 1:
            # Connect the ranks before Lightning does, so that the first can say which checkpoint is whole.
            trainer.strategy.connect(model)
            trainer.strategy.setup_environment()
        self._start = self.start_of_fit(trainer, model, ckpt_path) if fits else Start(ckpt_path)
        if fits:
            self._require_unused(trainer, model)
        if self._start.finished or (fits and self._refusal):
            trainer.loggers = []  # Opening one would add a file to the run.
        elif self._start.step is not None:
            carry_on_logs(loggers, self._start.step)
        elif fits and self._start.path and self._start.path.endswith(".ckpt"):
            keep_csv_rows(loggers, self._start.path)
        try:
            yield self._start.path
        finally:
            trainer.loggers = loggers
        if fits:
            self._fitted = model

    def run_loop(self, trainer: L.Trainer, loop: Callable[[], Any]) -> Any:
        """Run the loop, unless the run has finished. By now the ranks are connected, and the checkpoint is loaded."""
        if trainer.state.fn != "fit" or (self.name is None and not saves_checkpoints(trainer)):
            return loop()
        folder = CheckpointFolder(str(trainer.log_dir))
        refusal, first_ranks_step = trainer.strategy.broadcast((self._refusal, trainer.global_step))
        if refusal:
            raise InUse(refusal)
        if first_ranks_step != trainer.global_step:
            raise MetalmError(f"The ranks found different checkpoints in {folder.url}. Use a folder that all share.")
        if trainer.is_global_zero:
            for step, damage in self._start.damaged.items():
                folder.set_aside(step, damage)
        if self._start.finished:
            rank_zero_info(
                f"The run {trainer.log_dir} has already finished, at step {trainer.global_step}. It is left as it is."
            )
            return None
        self._interrupted = (trainer.lightning_module, folder)
        loop()
        self._interrupted = None
        return None

    def start_of_fit(self, trainer: L.Trainer, model: L.LightningModule, ckpt_path: str | None) -> Start:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return Start(ckpt_path)
        if self.name is not None:
            return find_start(trainer, CheckpointFolder(str(trainer.log_dir)), ckpt_path)
        if self._interrupted is not None:
            interrupted_model, folder = self._interrupted
            if interrupted_model is model:
                return find_start(trainer, folder, ckpt_path)
        return Start(ckpt_path)

    def _require_unused(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        """A Trainer keeps its step count, so without a checkpoint to set it a second fit would train too little."""
        has_finished = self._fitted is model
        self._fitted = None
        if not trainer.global_step or self._start.path:
            return
        if not has_finished:
            raise MetalmError(
                f"This Trainer has already taken {trainer.global_step} steps, and has no checkpoint of this model to "
                "carry on from. Make a new Trainer."
            )
        if trainer.global_step == trainer.max_steps or trainer.current_epoch == trainer.max_epochs:
            rank_zero_info("This Trainer has already reached its limit. To train for longer, make a new one.")


def saves_checkpoints(trainer: L.Trainer) -> bool:
    return any(isinstance(callback, Checkpoints) for callback in trainer.checkpoint_callbacks)


def _writes_files(trainer: L.Trainer) -> bool:
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return False
    exports = any(isinstance(callback, Export) for callback in trainer.callbacks)  # type: ignore[attr-defined]
    return exports or bool(trainer.loggers or trainer.checkpoint_callbacks)
