"""From a module's settings to what `configure_optimizers` returns."""

import inspect
from collections.abc import Mapping
from typing import Any, cast

import lightning as L
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from datamodules.description import DescribedData
from datamodules.errors import MetalmError
from lightning_modules.lightning_internals import is_finding_learning_rate, refresh_rates
from lightning_modules.training.factories import find_factory
from lightning_modules.training.muon import muon_groups
from lightning_modules.training.optimization import (
    OptimizerName,
    Schedule,
    ScheduledLR,
    decay_groups,
    make_optimizer,
    scales_loss,
)


def build_optimizer(module: Any, trained: nn.Module, given: Any) -> Optimizer:
    """An optimizer for the weights of `trained`. `given` is the module's `optimizer` argument, as it was passed."""
    settings = module.hparams
    if not isinstance(settings["optimizer"], str):
        return _users_optimizer(settings, trained, given)
    groups = decay_groups(trained, settings["weight_decay"])
    if settings["optimizer"] == "muon":
        groups = muon_groups(module.model, groups)
    # Lightning's plugin lets a fused optimizer unscale fp16 gradients, too late for clipping. With any other
    # optimizer, the scaler reads from the device at each step whether to skip it.
    may_fuse = not scales_loss(module.trainer) or getattr(module.trainer.precision_plugin, "unscales_first", False)
    name = cast(OptimizerName, settings["optimizer"])
    return make_optimizer(name, groups, settings["learning_rate"], tuple(settings["betas"]), may_fuse)


def _users_optimizer(settings: Mapping[str, Any], trained: nn.Module, given: Any) -> Optimizer:
    factory = find_factory("model.optimizer", given, settings["optimizer"], Optimizer)
    rate = settings["learning_rate"]
    decay = settings["weight_decay"]
    groups = decay_groups(trained, 1.0 if decay is None else decay)
    if decay is None and groups[0]["weight_decay"]:
        del groups[0]["weight_decay"]  # The optimizer's own applies.
    must_decay = bool(groups[0].get("weight_decay"))
    if "callable" in settings["optimizer"]:
        optimizer = factory(groups)
    elif "weight_decay" in inspect.signature(factory).parameters:
        optimizer = factory(groups, lr=rate)
    else:  # Such an optimizer may take one group alone, as L-BFGS does.
        optimizer = factory([{"params": [weight for group in groups for weight in group["params"]]}], lr=rate)
    kind = type(optimizer).__name__
    decays = "weight_decay" in optimizer.defaults and optimizer.param_groups[0]["weight_decay"] == decay
    if must_decay and not decays:
        raise MetalmError(f"This {kind} takes no weight decay from its groups. Leave model.weight_decay out.")
    if settings["betas"] is not None and len(optimizer.defaults.get("betas", ())) != len(settings["betas"]):
        raise MetalmError(f"{kind} takes no such betas. Leave model.betas out.")
    for group in optimizer.param_groups:
        if rate is not None and "callable" in settings["optimizer"]:
            group["lr"] = rate
        if settings["betas"] is not None:
            group["betas"] = tuple(settings["betas"])
    return optimizer


def build_scheduler(module: L.LightningModule, optimizer: Optimizer, given: Any) -> dict[str, Any]:
    """Lightning's `lr_scheduler` mapping. `given` is the module's `lr_scheduler` argument, as it was passed."""
    settings = module.hparams
    if settings["lr_scheduler"] is None:
        return {"scheduler": ScheduledLR(optimizer, _schedule(settings, module.trainer)), "interval": "step"}
    factory = find_factory("model.lr_scheduler", given, settings["lr_scheduler"], LRScheduler)
    scheduler = factory(optimizer)
    config = {"scheduler": scheduler, "interval": settings["lr_scheduler_interval"]}
    if isinstance(scheduler, ReduceLROnPlateau):
        config["monitor"] = getattr(scheduler, "monitor", "val/loss")
    return config


def require_scheduler_steps(settings: Mapping[str, Any], trainer: Any) -> None:
    """At the start of a new run, when its length is known: refuse a scheduler that would never change a rate."""
    if settings["lr_scheduler"] is None or settings["lr_scheduler_interval"] != "epoch":
        return
    is_real_run = not (trainer.global_step or trainer.fast_dev_run or is_finding_learning_rate(trainer))
    batches = trainer.max_steps * trainer.accumulate_grad_batches
    if is_real_run and (trainer.max_epochs == 1 or 0 < batches <= trainer.num_training_batches):
        raise MetalmError(
            "model.lr_scheduler is stepped after each epoch, and this run ends with its first. "
            "To step it with the optimizer, set model.lr_scheduler_interval=step."
        )


def _schedule(settings: Mapping[str, Any], trainer: Any) -> Schedule:
    total = 0
    if 0 < settings["warmup_steps"] < 1 or settings["schedule"] not in ("constant", "inverse_sqrt"):
        data = trainer.datamodule
        total = data.total_steps() if isinstance(data, DescribedData) else int(trainer.estimated_stepping_batches)
    return schedule_for(settings, total)


def schedule_for(settings: Mapping[str, Any], total: int) -> Schedule:
    """The schedule that a module's settings give a run of `total` steps."""
    warmup = settings["warmup_steps"]
    if warmup < 1:
        warmup *= total
    return Schedule(settings["schedule"], total, round(warmup), settings["min_lr_ratio"], settings["decay_fraction"])


def set_peak_rate(trainer: L.Trainer, rate: float) -> None:
    """Change the rate that the running schedule scales. `LearningRateFinder` sets only the next step's."""
    for config in trainer.lr_scheduler_configs:
        scheduler: Any = config.scheduler
        for group in scheduler.optimizer.param_groups:
            group["lr"] = group["initial_lr"] = rate
        scheduler.base_lrs = [rate] * len(scheduler.optimizer.param_groups)
        if isinstance(scheduler, LambdaLR):
            refresh_rates(scheduler)
