"""The steps of a run, as every task takes them: one gradient however a step is split, and few reads from the device."""

import abc
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from datamodules.batches import IGNORE, ClassificationBatch
from lightning_modules import devices
from lightning_modules.lightning_internals import is_finding_learning_rate, log_at_global_step
from lightning_modules.training.hooks import KeepsHooks, always_runs
from lightning_modules.training.logging import logs_now
from lightning_modules.training.optimization import allocate_state, clip_gradients, scales_loss
from lightning_modules.training.scoreboard import Scoreboard


class SummedLossModule(KeepsHooks, abc.ABC):
    """Trains and scores a loss that is a sum over a batch's targets. It knows nothing of transformers."""

    def __init__(self) -> None:
        super().__init__()
        self.scoreboard = Scoreboard(self._metric)
        # The batch and its hidden states, kept during a training step so that `extra_loss` can reuse them.
        self._batch: Any = None
        self._hidden: Tensor | None = None

    @abc.abstractmethod
    def _metric(self, stage: str) -> Metric:
        """A metric whose `compute` gives the figures of `train`, `val` or `test` by name, as numbers."""

    @abc.abstractmethod
    def _summed_loss(self, batch: Any, metric: Metric) -> Tensor:
        """Call `self(batch)`, update the metric, and give the loss summed over the batch's targets."""

    def extra_loss(self, batch: Any) -> Tensor | None:
        """For a subclass: a term to add to the training loss, as its mean over this batch.

        A step's batches are weighted by their targets, as in the task's own loss. Unlike `training_step`, it may
        use the weights of a sharded module.
        """
        return None

    def hidden_states(self, batch: Any) -> Tensor:
        """For `extra_loss`: the last layer's output, as [rows, length, features]. In a seq2seq model, the decoder's.

        Where the step's own loss was computed from them, they are not computed again.
        """
        if self._hidden is not None and batch is self._batch:
            return self._hidden
        return self._hidden_states(batch)

    def keep_hidden(self, hidden: Tensor) -> Tensor:
        if self._batch is not None:
            self._hidden = hidden
        return hidden

    @abc.abstractmethod
    def _hidden_states(self, batch: Any) -> Tensor: ...

    @always_runs
    def on_train_start(self) -> None:
        allocate_state(self.trainer.optimizers[0])
        devices.keep_heap_between_steps(self.device)
        self.scoreboard.start_training(self.global_step)
        if is_finding_learning_rate(self.trainer):
            # The search has its own number of steps, which a run of one epoch would cut short.
            self._max_epochs = self.trainer.max_epochs
            self.trainer.fit_loop.max_epochs = -1

    @always_runs
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Lightning frees the last step's gradients only after the forward pass, which is when memory is fullest.
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.trainer.optimizers[0].zero_grad()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        log_at_global_step(self.trainer)  # After a resume at a validation point, Lightning counts one too many.
        self._batch = batch
        try:
            loss = self._summed_loss(batch, self.scoreboard["train"])
            extra = self.extra_loss(batch)
        finally:
            self._batch = self._hidden = None
        self.scoreboard.note_loss(loss)
        if extra is not None:
            loss = loss + extra * _target_count(batch)  # As a sum, it counts for nothing in a batch of filler rows.
        # Lightning averages over accumulated batches and over ranks. Undo both, and divide by the whole step's targets.
        return loss * (self.trainer.accumulate_grad_batches * self.trainer.world_size) / batch.step_targets.clamp(min=1)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        limit = self.hparams["max_grad_norm"] if gradient_clip_val is None else gradient_clip_val
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = clip_gradients(self.trainer.strategy.model, weights, limit, by_value=gradient_clip_algorithm == "value")
        self.scoreboard.note_step(optimizer.param_groups[0]["lr"] or 0.0, norm, may_overflow=scales_loss(self.trainer))

    @always_runs
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        devices.cut_graph(self.device)
        if logs_now(self.trainer, batch_idx) and not is_finding_learning_rate(self.trainer):
            self.scoreboard.log_training(self.trainer)

    @always_runs
    def on_train_end(self) -> None:
        if is_finding_learning_rate(self.trainer):
            self.scoreboard.start_training(0)  # The search is meant to diverge, and its weights are thrown away.
            self.trainer.fit_loop.max_epochs = self._max_epochs
        self.scoreboard.end_training()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        loaders = self.trainer.val_dataloaders
        set_name = list(loaders)[dataloader_idx] if isinstance(loaders, Mapping) else None
        with self.scoreboard.also_for(set_name):
            self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, "test")

    def _evaluate(self, batch: Any, stage: str) -> None:
        self._summed_loss(batch, self.scoreboard[stage])
        devices.cut_graph(self.device)

    @always_runs
    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn == "fit":
            log_at_global_step(self.trainer)  # Lightning would log this pass one step before the training figures.
        loaders = self.trainer.val_dataloaders
        self.scoreboard.start_validation(list(loaders) if isinstance(loaders, Mapping) else ())

    @always_runs
    def on_test_epoch_start(self) -> None:
        self.scoreboard["test"].reset()

    @always_runs
    def on_validation_epoch_end(self) -> None:
        self.scoreboard.log_evaluation(self, "val")

    @always_runs
    def on_test_epoch_end(self) -> None:
        self.scoreboard.log_evaluation(self, "test")


def _target_count(batch: Any) -> Tensor:
    """This batch's part of `step_targets`."""
    return (batch.scored if isinstance(batch, ClassificationBatch) else batch.labels != IGNORE).sum()
