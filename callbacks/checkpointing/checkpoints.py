"""Save between optimizer steps: on a schedule, at a best score, at a signal and at the end."""

import math
import os
import time
from functools import partial
from typing import Any, Literal

import lightning as L
from lightning.pytorch.callbacks import Checkpoint, WeightAveraging
from lightning.pytorch.utilities import rank_zero_info

from callbacks.checkpointing.folder import CheckpointFolder
from callbacks.checkpointing.run_state import RunState, stopped_for_good
from callbacks.checkpointing.stopping import Stop, leave
from callbacks.checkpointing.writers import AtomicCheckpointIO, ShardWriter, use_atomic_io
from datamodules.errors import MetalmError, require_at_least, require_choice, suggestion
from datamodules.lightning_internals import may_stop_early, share_sigterm, validate_now, validates_after_this_batch
from datamodules.redaction import without_secrets
from datamodules.trainer_view import validates_on_sample
from lightning_modules.devices import strategy_traits
from lightning_modules.metrics import ends_step

_DEFAULT_MONITOR = "val/loss"


class Checkpoints(Checkpoint):
    """Write `step-N.ckpt` and `best.ckpt` to `checkpoints` in the run's folder. A signal to stop saves, then exits.

    Example:
        ```python
        trainer = metalm.Trainer(callbacks=[metalm.Checkpoints(every_n_steps=500, keep_last=3)])
        ```

    Args:
        every_n_steps: Save after every so many optimizer steps.
        every_n_minutes: Save when this long has passed since the last save.
        keep_last: How many step files to keep. `best.ckpt` is not one of them.
        monitor: The validation metric that chooses `best.ckpt`, or None for no such file.
        mode: Whether the best value is the `min` or the `max`.
        sharded: Under `strategy=fsdp`, each rank writes its own shards while training goes on, and a checkpoint is a
            folder. All ranks must share the run's folder.
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        every_n_minutes: float | None = 10,
        keep_last: int = 2,
        monitor: str | None = _DEFAULT_MONITOR,
        mode: Literal["min", "max"] = "min",
        sharded: bool = False,
    ) -> None:
        require_at_least("Checkpoints.every_n_steps", 1 if every_n_steps is None else every_n_steps, 1)
        require_at_least("Checkpoints.every_n_minutes", every_n_minutes or 0, 0)
        require_at_least("Checkpoints.keep_last", keep_last, 1)
        require_choice("Checkpoints.mode", mode, ("min", "max"))
        self.every_n_steps = every_n_steps
        self.every_n_minutes = every_n_minutes
        self.keep_last = keep_last
        self.monitor = monitor
        self.mode = mode
        self.sharded = sharded
        self._shards = ShardWriter()
        self.best_model_path = ""  # Lightning reads it for ckpt_path="best".
        self.last_model_path = ""
        self._state = RunState()
        self._training = False

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        use_atomic_io(trainer)
        if stage == "fit":
            self._folder = CheckpointFolder(str(trainer.log_dir))
            self._state = RunState()
            if self.sharded:
                self._require_shards(trainer)

    def _require_shards(self, trainer: L.Trainer) -> None:
        if not strategy_traits(trainer).lends_shards:
            raise MetalmError("Checkpoints.sharded is for trainer.strategy=fsdp on GPUs or CPUs. Set it to false.")
        if "://" in self._folder.url:
            raise MetalmError(
                f"Checkpoints.sharded needs a folder that all ranks have mounted, and {self._folder.url} is a URL. "
                "Change trainer.default_root_dir, or set it to false."
            )

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._state.write(checkpoint, trainer)

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        step = checkpoint["global_step"]
        path = str(trainer.ckpt_path)
        state = RunState.read(checkpoint)
        if state is not None:
            state.require_resumable(trainer, step)
            self._state = state
        if self._folder.holds(path):
            self.last_model_path = path
        else:
            self._state.best = None  # That best file is in another run's folder.
            self._state.started_from = without_secrets(path)
        if self._state.monitor != [self.monitor, self.mode]:
            self._state.best = None
        self.best_model_path = "" if self._state.best is None else self._folder.best

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        steps = self._folder.steps()
        if steps and steps[-1] > trainer.global_step:
            raise MetalmError(
                f"{self._folder.at(steps[-1])} is ahead of this run, which is at step {trainer.global_step}.\n"
                "Resume from it, or give this run a folder of its own."
            )
        if trainer.is_global_zero:
            self._folder.remove_partials()
        self._state.finished = False
        self._state.monitor = [self.monitor, self.mode]
        self._saved_at = time.monotonic()
        self._improved = False
        self._held_stop = False
        self._ends_epoch = False
        self._out_of_steps = False
        self._between_steps = trainer.global_step > 0  # A validation before the first step leaves nothing to save.
        self._stop = Stop(announce=trainer.local_rank == 0)
        self._training = True
        share_sigterm(trainer, False)

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._ends_epoch = False
        if self._training and self._state.owes_validation and trainer.enable_validation:
            # The last process was stopped in the middle of this pass.
            validate_now(trainer)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The run exits here and not right after the save, so that the module can still log the saved step.
        if self._training and self._stop.number:
            self._leave(trainer)

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._training:
            return
        self._between_steps = ends_step(trainer, batch_idx)
        # A stop among accumulated batches waits for their step, so that the last checkpoint is exact too.
        stop = trainer.should_stop or self._held_stop
        trainer.should_stop = stop and self._between_steps
        self._held_stop = stop and not self._between_steps
        self._state.epochs = trainer.current_epoch + 1
        self._ends_epoch = trainer.is_last_batch
        last_epoch = self._state.epochs == trainer.max_epochs
        self._out_of_steps = trainer.global_step == trainer.max_steps or (self._ends_epoch and last_epoch)
        # A step is saved after all that follows it, so that other callbacks' states are complete.
        if not self._ends_epoch and not validates_after_this_batch(trainer):
            self._save_if_due(trainer)

    def on_validation_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any, **__: Any) -> None:
        # WeightAveraging swaps the weights with their average for the pass, and a save now would mix the two up.
        averages = any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        if not self._training or averages or validates_on_sample(trainer) or not self._may_save(trainer):
            return
        self._stop.agree(trainer)
        if self._stop.number:
            self._state.owes_validation = True
            self._save(trainer)
            self._leave(trainer)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not self._training:
            return
        self._state.owes_validation = False
        self._note_score(trainer)
        if self._improved and not self._between_steps:
            self._write(trainer, [])  # The next step would change the weights that earned it.
        elif not self._ends_epoch:
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._training:
            self._save_if_due(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not self._training:
            return
        # The last step is saved here alone, after the export, so that a run with that file has nothing left to do.
        self._state.finished = self._out_of_steps or stopped_for_good(trainer)
        self._save(trainer)
        self._shards.wait()
        is_stopped = self._stop.agree(trainer, at_once=True)
        self._stop_listening(trainer)
        if is_stopped:
            self._leave(trainer)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        if self._training:
            self._stop_listening(trainer)

    def _stop_listening(self, trainer: L.Trainer) -> None:
        self._training = False
        self._shards.close()
        self._stop.release()
        share_sigterm(trainer, True)

    def _may_save(self, trainer: L.Trainer) -> bool:
        ending = self._out_of_steps or (trainer.should_stop and may_stop_early(trainer))
        return self._between_steps and not ending

    def _save_if_due(self, trainer: L.Trainer) -> None:
        if not self._may_save(trainer):
            return
        minutes = (time.monotonic() - self._saved_at) / 60
        by_time = self.every_n_minutes is not None and minutes >= self.every_n_minutes
        by_steps = self.every_n_steps is not None and trainer.global_step % self.every_n_steps == 0
        if self._stop.agree(trainer, by_time) or by_steps or self._improved:
            self._save(trainer)

    def _note_score(self, trainer: L.Trainer) -> None:
        if self.monitor is None or not trainer.global_step or validates_on_sample(trainer):
            return
        metrics = trainer.callback_metrics
        if self.monitor not in metrics:
            if self.monitor == _DEFAULT_MONITOR:
                return  # A module that is not ours.
            raise MetalmError(
                f"Checkpoints.monitor is {self.monitor!r}, which validation does not log."
                f"{suggestion(self.monitor, metrics)} Choose one of: {', '.join(sorted(metrics))}."
            )
        score = trainer.strategy.broadcast(float(metrics[self.monitor]))
        best = self._state.best
        is_better = best is None or (score < best if self.mode == "min" else score > best)
        if is_better and math.isfinite(score):
            self._state.best = score
            self._improved = True

    def _save(self, trainer: L.Trainer) -> None:
        for logger in trainer.loggers:
            logger.save()  # The steps up to here will not be logged again.
        self._write(trainer, [self._folder.at(trainer.global_step)])
        self.last_model_path = self._folder.at(trainer.global_step)
        self._saved_at = time.monotonic()
        self._stop.note_save()

    def _write(self, trainer: L.Trainer, paths: list[str]) -> None:
        """Write the run's state to `paths`. A new best goes first, since a step's checkpoint says that it exists."""
        best, strategy = self._folder.best, trainer.strategy
        if self._improved:
            self.best_model_path, self._improved = best, False
            # A folder cannot replace a file in one rename, so the file of a run's earlier settings stays a file.
            if self.sharded and not strategy.broadcast(os.path.isfile(best)):
                paths = [best, *paths]
            else:
                trainer.save_checkpoint(best, weights_only=False)
                may_link = trainer.is_global_zero and isinstance(strategy.checkpoint_io, AtomicCheckpointIO)
                if paths and not self.sharded and strategy.broadcast(may_link and self._folder.link_best(paths[0])):
                    paths = []
        prune = partial(self._folder.keep_last, self.keep_last)
        if paths and self.sharded:
            with strategy_traits(trainer).saving(partial(self._shards.start, paths=paths, then=prune)):
                trainer.save_checkpoint(paths[0], weights_only=False)
        elif paths:
            trainer.save_checkpoint(paths[0], weights_only=False)
        if trainer.is_global_zero and not self.sharded:
            prune()

    def _leave(self, trainer: L.Trainer) -> None:
        self._shards.wait()
        rank_zero_info(f"\nStopped at step {trainer.global_step}, and saved {self.last_model_path}")
        leave(trainer, self._stop.number)
