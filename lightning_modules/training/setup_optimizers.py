"""From a module's settings to what `configure_optimizers` returns."""

import inspect
from collections.abc import Mapping
from typing import Any

import lightning as L
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from datamodules.description import DescribedData
from datamodules.errors import MetalmError
from lightning_modules.lightning_internals import is_finding_learning_rate, refresh_rates
from lightning_modules.training.factories import find_factory
from lightning_modules.training.muon import Muon, muon_groups
from lightning_modules.training.optimization import Schedule, ScheduledLR, decay_groups, scales_loss
from lightning_modules.training.settings import Settings
from lightning_modules.training.xla_adamw import XLAAdamW


def configure(
    settings: Settings, factories: Mapping[str, Any], trainer: L.Trainer, trained: nn.Module, model: nn.Module
) -> Optimizer | dict[str, Any]:
    """An optimizer for the weights of `trained`, which is `model` or holds it, and its scheduler.

    `factories` has the module's `optimizer` and `lr_scheduler` arguments, as they were passed.
    """
    if isinstance(settings.optimizer, str):
        optimizer = _named_optimizer(settings, trainer, trained, model)
    else:
        optimizer = _users_optimizer(settings, trained, factories["optimizer"])
    if optimizer.param_groups[0]["lr"] is None:  # Adafactor can choose its own learning rates.
        return optimizer
    return {"optimizer": optimizer, "lr_scheduler": _scheduler(settings, trainer, optimizer, factories["lr_scheduler"])}


def _named_optimizer(settings: Settings, trainer: L.Trainer, trained: nn.Module, model: nn.Module) -> Optimizer:
    learning_rate = settings["learning_rate"]
    betas = tuple(settings["betas"])
    groups = decay_groups(trained, settings["weight_decay"])
    device = groups[0]["params"][0].device
    if settings.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        # As T5 was fine-tuned: our schedule sets the learning rate.
        return Adafactor(groups, lr=learning_rate, relative_step=False, scale_parameter=False)
    if settings.optimizer == "muon":
        return Muon(muon_groups(model, groups), learning_rate, betas)
    if device.type == "xla":
        return XLAAdamW(groups, lr=learning_rate, betas=betas)
    # Lightning's plugin lets a fused optimizer unscale fp16 gradients, too late for clipping. With any other
    # optimizer, the scaler reads from the device at each step whether to skip it.
    may_fuse = not scales_loss(trainer) or getattr(trainer.precision_plugin, "unscales_first", False)
    fused = may_fuse and device.type in ("cpu", "cuda")
    optimizer = AdamW(groups, lr=learning_rate, betas=betas, fused=fused or None)
    optimizer.register_load_state_dict_pre_hook(_keep_kernel)
    return optimizer


def _keep_kernel(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Whether to fuse depends on this run's device and scaler, not on those of the run that saved the state."""
    groups = [group | {"fused": optimizer.defaults["fused"]} for group in saved["param_groups"]]
    return saved | {"param_groups": groups}


def _users_optimizer(settings: Settings, trained: nn.Module, argument: Any) -> Optimizer:
    factory = find_factory("model.optimizer", argument, settings["optimizer"], Optimizer)
    learning_rate = settings.learning_rate
    decay = settings.weight_decay
    groups = decay_groups(trained, 1.0 if decay is None else decay)
    if decay is None and groups[0]["weight_decay"]:
        del groups[0]["weight_decay"]  # The optimizer's own applies.
    must_decay = bool(groups[0].get("weight_decay"))
    if "callable" in settings.optimizer:
        optimizer = factory(groups)
    elif "weight_decay" in inspect.signature(factory).parameters:
        optimizer = factory(groups, lr=learning_rate)
    else:  # Such an optimizer may take one group alone, as L-BFGS does.
        optimizer = factory([{"params": [weight for group in groups for weight in group["params"]]}], lr=learning_rate)
    kind = type(optimizer).__name__
    decays = "weight_decay" in optimizer.defaults and optimizer.param_groups[0]["weight_decay"] == decay
    if must_decay and not decays:
        raise MetalmError(f"This {kind} takes no weight decay from its groups. Leave model.weight_decay out.")
    if settings.betas is not None and len(optimizer.defaults.get("betas", ())) != len(settings.betas):
        raise MetalmError(f"{kind} takes no such betas. Leave model.betas out.")
    for group in optimizer.param_groups:
        if learning_rate is not None and "callable" in settings.optimizer:
            group["lr"] = learning_rate
        if settings.betas is not None:
            group["betas"] = tuple(settings.betas)
    return optimizer


def _scheduler(settings: Settings, trainer: L.Trainer, optimizer: Optimizer, argument: Any) -> dict[str, Any]:
    """Lightning's `lr_scheduler` mapping."""
    if settings.lr_scheduler is None:
        return {"scheduler": ScheduledLR(optimizer, _schedule(settings, trainer)), "interval": "step"}
    factory = find_factory("model.lr_scheduler", argument, settings.lr_scheduler, LRScheduler)
    scheduler = factory(optimizer)
    config = {"scheduler": scheduler, "interval": settings.lr_scheduler_interval}
    if isinstance(scheduler, ReduceLROnPlateau):
        config["monitor"] = getattr(scheduler, "monitor", "val/loss")
    return config


def require_scheduler_steps(settings: Settings, trainer: Any) -> None:
    """At the start of a new run, when its length is known: refuse a scheduler that would never be stepped."""
    if settings.lr_scheduler is None or settings.lr_scheduler_interval != "epoch":
        return
    is_real_run = not (trainer.global_step or trainer.fast_dev_run or is_finding_learning_rate(trainer))
    batches = trainer.max_steps * trainer.accumulate_grad_batches
    if is_real_run and (trainer.max_epochs == 1 or 0 < batches <= trainer.num_training_batches):
        raise MetalmError(
            "model.lr_scheduler is stepped after each epoch, and this run ends with its first. "
            "To step it with the optimizer, set model.lr_scheduler_interval=step."
        )


def _schedule(settings: Settings, trainer: Any) -> Schedule:
    total = 0
    if 0 < settings.warmup_steps < 1 or settings.schedule not in ("constant", "inverse_sqrt"):
        data = trainer.datamodule
        total = data.total_steps() if isinstance(data, DescribedData) else int(trainer.estimated_stepping_batches)
    return schedule_for(settings, total)


def schedule_for(settings: Mapping[str, Any], total: int) -> Schedule:
    """The schedule that a module's settings give a run of `total` steps."""
    warmup = settings["warmup_steps"]
    if warmup < 1:
        warmup *= total
    return Schedule(settings["schedule"], total, round(warmup), settings["min_lr_ratio"], settings["decay_fraction"])


def set_peak_learning_rate(trainer: L.Trainer, learning_rate: float) -> None:
    """Change the learning rate that the running schedule scales. `LearningRateFinder` sets only the next step's."""
    for config in trainer.lr_scheduler_configs:
        scheduler: Any = config.scheduler
        for group in scheduler.optimizer.param_groups:
            group["lr"] = group["initial_lr"] = learning_rate
        scheduler.base_lrs = [learning_rate] * len(scheduler.optimizer.param_groups)
        if isinstance(scheduler, LambdaLR):
            refresh_rates(scheduler)
