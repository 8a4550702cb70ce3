"""Every use of Lightning's loops, and of a name that it keeps private. It is in the lowest package, for all to use.

`tests/lightning_modules/test_lightning_internals.py` fails when a release moves one, or when another file uses one.
pyproject.toml caps Lightning at the last release that passed it.
"""

import functools
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

import lightning as L
import torch
from lightning.fabric.connector import _convert_precision_to_unified_args
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.pytorch.callbacks import Timer, WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.tuner.lr_finder import _LRCallback
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR


class CheckpointsByPathAlone(_CheckpointConnector):
    """Under SLURM, Lightning would load any hpc_ckpt_N.ckpt in the root folder, whichever run wrote it."""

    _hpc_resume_path = None


def stop_as_at_sigterm(*_: object) -> None:
    signal.raise_signal(signal.SIGTERM)


class HookedTrainer(L.Trainer):
    """Lets a subclass wrap two parts of a run. Both happen inside each rank's own process."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._checkpoint_connector = CheckpointsByPathAlone(self)
        # Lightning's handler writes such a file in the middle of a step, where sharded ranks deadlock.
        self._signal_connector._slurm_sigusr_handler_fn = stop_as_at_sigterm  # type: ignore[method-assign, assignment]
        self._signal_connector._sigterm_notifier_fn = self.note_sigterm  # type: ignore[method-assign,assignment]

    def note_sigterm(self, number: int, frame: object) -> None:
        """As Lightning's handler, but without its broadcast, which would meet other ranks in another collective."""
        if not self.received_sigterm and self.strategy.launcher is not None:
            self.strategy.launcher.kill(number)
        self._signal_connector.received_sigterm = True

    @property
    def may_requeue(self) -> bool:
        """False under `SLURMEnvironment(auto_requeue=False)`."""
        return getattr(self._accelerator_connector.cluster_environment, "auto_requeue", True)

    def around_run(self, run: Callable[[Any], Any], model: L.LightningModule, ckpt_path: Any) -> Any:
        """`run(ckpt_path)` sets up, restores the checkpoint, runs the loop and tears down."""
        return run(ckpt_path)

    def around_loop(self, loop: Callable[[], Any]) -> Any:
        """`loop()` fits, scores or predicts. Everything has been set up and restored by now."""
        return loop()

    def fit_ckpt_path(self, ckpt_path: Any) -> str | None:
        """The path that `fit` will take `ckpt_path` for, which may be `last`."""
        connector = self._checkpoint_connector
        path = connector._select_ckpt_path(TrainerFn.FITTING, ckpt_path, model_provided=True, model_connected=True)
        return None if path is None else str(path)

    def _run(self, model: L.LightningModule, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        return self.around_run(functools.partial(super()._run, model, weights_only=weights_only), model, ckpt_path)

    def _run_stage(self) -> Any:
        return self.around_loop(super()._run_stage)


class UnseededCLI(LightningCLI):
    """Parsing a config leaves the random state as it is."""

    def _set_seed(self) -> None:
        pass


def attached_trainer(module: L.LightningModule) -> L.Trainer | None:
    """`module.trainer` raises an error when there is none."""
    return module._trainer


def show_hparams_to_loggers(module: Any) -> None:
    """Otherwise only `save_hyperparameters` does, which would keep a whole model among them."""
    module._log_hyperparams = True


def start_method(trainer: L.Trainer) -> str | None:
    """`fork` or `spawn` if the ranks are copies of this process, which then gets back only the weights."""
    return getattr(trainer.strategy.launcher, "_start_method", None)


def log_at_global_step(trainer: L.Trainer) -> None:
    """Set the step that `LightningModule.log` uses, which Lightning counts apart from the optimizer's steps."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def validates_after_this_batch(trainer: L.Trainer) -> bool:
    loop: Any = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def may_stop_early(trainer: L.Trainer) -> bool:
    """Whether `min_steps` and `min_epochs` have been reached."""
    return trainer.fit_loop._can_stop_early


def share_sigterm(trainer: L.Trainer, shares: bool) -> None:
    """Whether Lightning asks the first rank about SIGTERM before each batch, and waits on the device for the answer."""
    loop: Any = trainer.fit_loop.epoch_loop
    if shares:
        vars(loop).pop("_broadcast_sigterm_tensor", None)
    else:
        loop._broadcast_sigterm_tensor = lambda: None


class ValidationTiming(NamedTuple):
    """Lightning validates in every so many epochs, and within them by the clock if `seconds` is set."""

    epochs: int | None
    batches: int | float | None
    seconds: float | None


def swap_validation_timing(trainer: Any, timing: ValidationTiming) -> ValidationTiming:
    """Set when Lightning validates, and give the timing from before."""
    before = ValidationTiming(
        trainer.check_val_every_n_epoch, trainer.val_check_batch, trainer._val_check_time_interval
    )
    trainer.check_val_every_n_epoch, trainer.val_check_batch, trainer._val_check_time_interval = timing
    return before


def validate_now(trainer: L.Trainer) -> None:
    """One pass, from a hook between two training batches."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def forget_validation_loaders(trainer: L.Trainer) -> None:
    """The fit's next pass then asks the data module again."""
    trainer.fit_loop.epoch_loop.val_loop._combined_loader = None


def reload_validation(trainer: L.Trainer) -> int:
    """Ask the data module for the fit's validation loaders, and count their batches. Every rank must call it."""
    forget_validation_loaders(trainer)
    loop = trainer.fit_loop.epoch_loop.val_loop
    trainer.validating = True
    loop.setup_data()
    trainer.training = True
    return int(sum(loop.max_batches))


def set_max_steps(trainer: L.Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def set_max_epochs(trainer: L.Trainer, epochs: int | None) -> None:
    trainer.fit_loop.max_epochs = epochs


def batches_before_resuming(trainer: L.Trainer) -> int:
    """At the start of an epoch: how many of its batches an earlier process trained on."""
    loop = trainer.fit_loop.epoch_loop
    return loop.batch_progress.current.completed if loop.restarting else 0


def seek(trainer: L.Trainer, epoch: int, step: int, accumulation: int) -> None:
    """Put the fit loop at a step of an epoch.

    Lightning restores its counters as they were at the moment of saving, in batches. What they mean depends on which
    hook saved, and on the accumulation of that run. Setting them from the step gives one answer for every checkpoint.
    """
    fit: Any = trainer.fit_loop
    _set_count(fit.epoch_progress.total, epoch)
    _set_count(fit.epoch_progress.current, epoch)
    batches = fit.epoch_loop.batch_progress
    _set_count(batches.total, trainer.global_step * accumulation)
    _set_count(batches.current, step * accumulation)
    batches.is_last_batch = False
    validation = fit.epoch_loop.val_loop.batch_progress
    _set_count(validation.total, 0)
    _set_count(validation.current, 0)
    validation.is_last_batch = False
    if step:
        # Lightning resets the count of batches unless `restarting` is set, and its setter ignores True unless an epoch
        # is unfinished. So one is counted as started while it is set.
        fit.epoch_progress.current.started += 1
        fit.restarting = True
        fit.epoch_progress.current.started -= 1
    else:
        fit.on_iteration_done()
        fit.epoch_loop.restarting = False
    fit.epoch_loop.val_loop.restarting = False
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, LambdaLR):
            # The optimizer's state holds the next step's rate under the old schedule, and the run's length may be new.
            refresh_learning_rates(config.scheduler)


def _set_count(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count


def timer_seconds(timer: Timer) -> float | None:
    return timer._duration


def is_finding_learning_rate(trainer: Any) -> bool:
    return any(isinstance(callback, _LRCallback) for callback in trainer.callbacks)


def refresh_learning_rates(scheduler: LambdaLR) -> None:
    """Give the optimizer the learning rates that the schedule now has for the coming step."""
    groups = scheduler.optimizer.param_groups
    for group, peak, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
        group["lr"] = peak * factor(scheduler.last_epoch)


def reopen_tensorboard(logger: TensorBoardLogger, purge_step: int) -> None:
    """Start a new event file that hides what earlier ones hold from `purge_step` on."""
    logger.finalize("resumed")
    logger._experiment = None
    logger._kwargs["purge_step"] = purge_step


def close_csv(logger: CSVLogger) -> None:
    """Forget the writer and its unwritten rows. The next use of `logger.experiment` makes a new one."""
    logger._experiment = None


def average_only_what_changes(callback: WeightAveraging) -> None:
    """A moving average of a constant is rounded: the position id 7 becomes 6, and frozen bfloat16 weights drift."""
    average = callback._average_model
    if average is not None and average.avg_fn is not None:
        average.avg_fn = functools.partial(_average_if_changed, average.avg_fn)


def _average_if_changed(average: Callable[..., Tensor], old: Tensor, new: Tensor, count: Any) -> Tensor:
    return torch.where(old == new, old, average(old, new, count).to(old.dtype))


def unified_precision(precision: Any) -> str | None:
    """Lightning's current name for a precision, which has older spellings too. An unknown one is a ValueError."""
    return _convert_precision_to_unified_args(precision)


def run_pre_step_hooks(plugin: Any, module: L.LightningModule, optimizer: Any) -> None:
    """What a precision plugin does between the backward pass and the step: the hooks, and then clipping."""
    plugin._after_closure(module, optimizer)


def given_checkpoint_io(strategy: Strategy) -> Any:
    """The plugin, or None. The public property would make Lightning's default."""
    return strategy._checkpoint_io


def set_root_device(strategy: Any, device: torch.device) -> None:
    strategy._root_device = device


class HookedDDPStrategy(DDPStrategy):
    """DDP with the two steps opened up in which Lightning takes any accelerator for CUDA."""

    def join_process_group(self, backend: str) -> None:
        assert self.cluster_environment is not None
        _init_dist_connection(self.cluster_environment, backend, timeout=self._timeout)

    def wrap_model(self, model: nn.Module, options: dict[str, Any]) -> Any:
        """Give a DistributedDataParallel, made with these of the user's options."""
        return super()._setup_model(model)

    def _setup_model(self, model: nn.Module) -> Any:
        return self.wrap_model(model, self._ddp_kwargs)
