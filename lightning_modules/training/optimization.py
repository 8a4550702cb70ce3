"""Optimizers, their decay groups, and learning-rate schedules."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import lightning as L
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

OptimizerName = Literal["adamw", "adafactor", "muon"]
ScheduleName = Literal["linear", "cosine", "constant", "wsd", "inverse_sqrt"]


@dataclass(frozen=True)
class Schedule:
    """The share of the peak learning rate at each step, counted from 0."""

    name: ScheduleName
    total: int
    warmup: int
    floor: float
    decay_fraction: float

    def factor(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.name == "constant":
            return 1.0
        if self.name == "inverse_sqrt":
            return max(self.floor, math.sqrt(max(self.warmup, 1) / (step + 1)))
        start = self.warmup
        if self.name == "wsd":
            start = max(start, self.total - round(self.decay_fraction * self.total))
        done = min(max(step - start, 0) / max(self.total - start, 1), 1.0)
        left = (1 + math.cos(math.pi * done)) / 2 if self.name == "cosine" else 1 - done
        return self.floor + (1 - self.floor) * left


class ScheduledLR(LambdaLR):
    """Follows a `Schedule`, also for parameter groups that a fine-tuning callback adds on the way."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        # A function and not the bound method, whose object LambdaLR would put into checkpoints.
        super().__init__(optimizer, lambda step: schedule.factor(step))

    def get_lr(self) -> Any:
        factor = self.lr_lambdas[0]
        for group in self.optimizer.param_groups[len(self.base_lrs) :]:
            # Its rate was meant for the step that has just been taken.
            group["initial_lr"] = group["lr"] / (factor(self.last_epoch - 1) or 1)
            self.base_lrs.append(group["initial_lr"])
            self.lr_lambdas.append(factor)
        return super().get_lr()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.lr_lambdas = self.lr_lambdas[:1] * len(self.base_lrs)


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Matrices decay. Biases, norm scales and embeddings do not, since decay would erase rare tokens."""
    embeddings = {
        id(weight) for layer in model.modules() if isinstance(layer, nn.Embedding) for weight in layer.parameters()
    }
    decayed = []
    undecayed = []
    for weight in model.parameters():
        if not weight.requires_grad:
            continue
        if weight.ndim >= 2 and id(weight) not in embeddings:
            decayed.append(weight)
        else:
            undecayed.append(weight)
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def scales_loss(trainer: L.Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Make AdamW's moments now, on the CPU. Made after a step, they would lie scattered over the heap for good."""
    if type(optimizer) is not torch.optim.AdamW:
        return
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if type(weight) is nn.Parameter and weight.is_cpu and not optimizer.state.get(weight):
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[weight] = {"step": torch.zeros((), dtype=torch.float32), **moments}


def clip_gradients(trainer: L.Trainer, optimizer: torch.optim.Optimizer, limit: float, by_value: bool) -> torch.Tensor:
    """Clip, unless `limit` is 0, and give the norm from before."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    wrapper: Any = trainer.strategy.model
    if hasattr(wrapper, "clip_grad_norm_"):  # Lightning's own FSDP, whose gradients are flat shards.
        norm = wrapper.clip_grad_norm_(limit if limit and not by_value else math.inf)
    else:
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if hasattr(norm, "full_tensor"):
            norm = norm.full_tensor()
        # On the CPU, a norm within the limit saves a pass over the gradients. Elsewhere, reading it would cost more.
        if limit and not by_value and (norm.device.type != "cpu" or norm > limit):
            nn.utils.clip_grads_with_norm_(weights, limit, norm)
    if limit and by_value:
        nn.utils.clip_grad_value_(weights, limit)
    return norm
