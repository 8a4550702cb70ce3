"""Put Lightning's loop where a checkpoint's cursor says."""

from typing import Any

import lightning as L
from torch.optim.lr_scheduler import LambdaLR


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
        # A loop that is not restarting forgets the batches, and it agrees to restart only within an unfinished epoch.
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
            _refresh_rates(config.scheduler)


def _refresh_rates(scheduler: LambdaLR) -> None:
    """Give the optimizer the rates that the schedule now has for the coming step."""
    groups = scheduler.optimizer.param_groups
    for group, peak, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
        group["lr"] = peak * factor(scheduler.last_epoch)


def _set_count(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count
