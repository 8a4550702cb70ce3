"""From a module's settings to its optimizer and its learning-rate schedule."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from datamodules.description import DescribedData
from datamodules.errors import MetalmError
from datamodules.lightning_internals import is_finding_learning_rate, refresh_learning_rates
from lightning_modules.graphs import StepGraphs
from lightning_modules.models.loading import blocks
from lightning_modules.settings import ScheduleName, Settings, find_factory

_FUSING = ("cpu", "cuda")  # The devices that have a fused AdamW.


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
            # Its learning rate was meant for the step that has just been taken.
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
    if type(optimizer) not in (AdamW, torch.optim.AdamW):
        return
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if type(weight) is nn.Parameter and weight.is_cpu and not optimizer.state.get(weight):
                optimizer.state[weight] = _new_adamw_state(weight)


def clip_gradients(trainer: L.Trainer, optimizer: Optimizer, limit: float, by_value: bool, may_defer: bool) -> Tensor:
    """Clip, unless `limit` is 0, and give the norm from before.

    With `may_defer`, nothing reads the gradients before the update, so a fused kernel may clip them as it reads them.
    """
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    by_norm = limit and not by_value
    wrapper: Any = trainer.strategy.model
    if hasattr(wrapper, "clip_grad_norm_"):  # Lightning's own FSDP, whose gradients are flat shards.
        norm = wrapper.clip_grad_norm_(limit if by_norm else math.inf)
    else:
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        if by_norm and may_defer and isinstance(optimizer, FusedOptimizer) and optimizer.takes_tensors:
            optimizer.divisor = ((norm.float() + 1e-6) / limit).clamp(min=1)
        # On the CPU, a norm within the limit saves a pass over the gradients. Elsewhere, reading it would cost more.
        elif by_norm and (not norm.is_cpu or norm > limit):
            nn.utils.clip_grads_with_norm_(weights, limit, norm)
    if limit and by_value:
        nn.utils.clip_grad_value_(weights, limit)
    return norm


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
    # Lightning's plugin lets a fused optimizer unscale fp16 gradients, too late for clipping. With any other
    # optimizer, the scaler reads from the device at each step whether to skip it.
    may_fuse = not scales_loss(trainer) or getattr(trainer.precision_plugin, "unscales_first", False)
    fused = may_fuse and device.type in _FUSING
    return AdamW(groups, lr=learning_rate, betas=betas, fused=fused or None)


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
    name = type(optimizer).__name__
    decays = "weight_decay" in optimizer.defaults and optimizer.param_groups[0]["weight_decay"] == decay
    if must_decay and not decays:
        raise MetalmError(f"This {name} takes no weight decay from its groups. Leave model.weight_decay out.")
    if settings.betas is not None and len(optimizer.defaults.get("betas", ())) != len(settings.betas):
        raise MetalmError(f"{name} takes no such betas. Leave model.betas out.")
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
            refresh_learning_rates(scheduler)


# The optimizers that a setting names.


class FusedOptimizer(Optimizer):
    """Updates many weights in each call, and never reads from the device. A group marked `muon` follows Muon's rule,
    and any other AdamW's.

    On a GPU the numbers that change from step to step are passed as tensors, so that a CUDA graph can hold the update.
    The groups keep plain learning rates, for schedulers, loggers and checkpoints.
    """

    divisor: Tensor | None = None  # The next step first divides the gradients by this, which clips them.
    graphs: StepGraphs | None = None

    @property
    def _is_fused(self) -> bool:
        """This run's device and scaler decide, not those of a run whose groups were loaded."""
        return bool(self.defaults.get("fused", True)) and self.param_groups[0]["params"][0].device.type in _FUSING

    @property
    def takes_tensors(self) -> bool:
        weight = self.param_groups[0]["params"][0]
        is_plain = not isinstance(weight, DTensor) and weight.dtype != torch.float64
        return self._is_fused and weight.is_cuda and is_plain

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            weights = [weight for group in self.param_groups for weight in self._with_state(group)]
            scalars = [group["lr"] for group in self.param_groups]
            if self.takes_tensors and weights:
                scalars = [weights[0].new_full((), rate, dtype=torch.float32) for rate in scalars]
                scalars += [] if self.divisor is None else [self.divisor]
                self.divisor = None
                if self.graphs and self.graphs.update(self, weights, scalars):
                    return loss
            self.update(*scalars)
        return loss

    def _with_state(self, group: dict[str, Any]) -> list[Tensor]:
        """The group's weights that have gradients, each with its state ready."""
        weights = _with_gradients(group)
        is_fused = self._is_fused
        for weight in weights:
            state = self.state[weight]
            if not state and group.get("muon"):
                state["momentum_buffer"] = torch.zeros_like(weight)
            elif not state:
                state.update(_new_adamw_state(weight))
            if "step" in state:  # The fused kernel wants the count on its device. Elsewhere reading it would wait.
                state["step"] = state["step"].to(weight.device if is_fused else "cpu")
        return weights

    def update(self, *scalars: Any) -> None:
        """`scalars` are each group's learning rate, and then the gradients' divisor if they have one."""
        divisor = scalars[-1] if len(scalars) > len(self.param_groups) else None
        for group, learning_rate in zip(self.param_groups, scalars, strict=False):
            weights = _with_gradients(group)
            states = [self.state[weight] for weight in weights]
            if not weights:
                continue
            if group.get("muon"):
                _muon_update(group, weights, self.state, learning_rate, divisor)
            elif weights[0].device.type == "xla":
                _adamw_update_on_xla(group, weights, states)
            else:
                adamw(
                    weights,
                    [weight.grad for weight in weights],
                    [state["exp_avg"] for state in states],
                    [state["exp_avg_sq"] for state in states],
                    [],
                    [state["step"] for state in states],
                    fused=self._is_fused or None,
                    grad_scale=divisor,
                    found_inf=getattr(self, "found_inf", None),  # fp16's scaler sets it, to skip the step.
                    amsgrad=False,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    lr=learning_rate,
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    maximize=False,
                )


class AdamW(FusedOptimizer, torch.optim.AdamW):
    """Its groups, its state and its checkpoints are those of torch's AdamW."""


class Muon(FusedOptimizer):
    """Groups marked `muon` follow their Nesterov momentum, made orthogonal. The others follow AdamW.

    It is one optimizer, so that schedules, clipping, loss scaling and checkpoints need know nothing of the two rules.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": 1e-8, "weight_decay": 0.0, "momentum": _MOMENTUM})


def _with_gradients(group: dict[str, Any]) -> list[Any]:
    return [weight for weight in group["params"] if weight.grad is not None]


def _new_adamw_state(weight: Tensor) -> dict[str, Tensor]:
    moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.zeros((), dtype=torch.float32), **moments}


def _adamw_update_on_xla(group: dict[str, Any], weights: list[Any], states: list[dict[str, Tensor]]) -> None:
    """One XLA graph for the whole run.

    torch passes the learning rate and the bias corrections as Python numbers. torch_xla writes a 0 or a 1 into the
    graph and merges equal numbers, so a new graph is compiled whenever one of them meets another, hundreds of steps
    in. `capturable=True` divides by the learning rate, which is 0 at the start of a warm-up.
    """
    learning_rate = float(group["lr"])
    beta1, beta2 = group["betas"]
    factors: dict[int, tuple[Tensor, ...]] = {}
    for weight, state in zip(weights, states, strict=True):
        state["step"] = state["step"] + 1
        step = int(state["step"])
        if step not in factors:
            decay = 1 - learning_rate * group["weight_decay"]
            factors[step] = _sent([decay, learning_rate / (1 - beta1**step), (1 - beta2**step) ** 0.5], weight.device)
        kept, step_size, correction = factors[step]
        mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(weight.grad, weight.grad, value=1 - beta2)
        weight.mul_(kept).sub_(step_size * mean / (square.sqrt() / correction + group["eps"]))


def _sent(numbers: list[float], device: torch.device) -> tuple[Tensor, ...]:
    """As Python numbers they would be written into XLA's graph, which would then be compiled again and again."""
    return torch.tensor(numbers, dtype=torch.float32).to(device).unbind()


# Muon's rule, for the hidden matrices.


_MOMENTUM = 0.95
# Five rounds of this quintic take every singular value that is not tiny to between about 0.7 and 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5
# The root mean square of a typical AdamW update. Scaled to it, Muon shares AdamW's learning rate and weight decay.
_UPDATE_RMS = 0.2
# Limits the memory that one batch of matrices takes while it is orthogonalised.
_ELEMENTS_AT_ONCE = 2**24
# On smaller matrices, converting to bfloat16 costs a CPU about as much as it saves.
_LEAST_ROWS_FOR_BFLOAT16 = 256


def muon_groups(model: nn.Module, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split each parameter group into its hidden matrices, which are marked `muon`, and the rest."""
    hidden = {id(weight) for weight in hidden_matrices(model) if weight.requires_grad}
    if not hidden:
        raise MetalmError(
            "model.optimizer=muon found no matrix to train in the model's layers. "
            "Use adamw; or, to shard the model, use strategy=fsdp, which keeps the matrices' shapes."
        )
    split = []
    for group in groups:
        for is_hidden in (True, False):
            weights = [weight for weight in group["params"] if (id(weight) in hidden) == is_hidden]
            if weights:
                split.append(group | {"params": weights, "muon": is_hidden})
    return split


def hidden_matrices(model: nn.Module) -> Iterator[Tensor]:
    """The linear maps inside the model's layers. A mixture keeps those of its experts stacked in one tensor."""
    from transformers.pytorch_utils import Conv1D

    for block in blocks(model):
        for layer in block.modules():
            if isinstance(layer, nn.Linear | Conv1D) and layer.weight.ndim == 2:
                yield layer.weight
            elif "Experts" in type(layer).__name__:
                yield from (weight for weight in layer.parameters(recurse=False) if weight.ndim == 3)


def _muon_update(
    group: dict[str, Any], weights: list[Any], states: Any, learning_rate: Any, divisor: Tensor | None
) -> None:
    kept = 1 - learning_rate * group["weight_decay"]
    if weights[0].device.type == "xla":
        learning_rate, kept = _sent([learning_rate, kept], weights[0].device)
    if divisor is not None:
        torch._foreach_div_([weight.grad for weight in weights], divisor)
    if group["weight_decay"]:
        torch._foreach_mul_(weights, kept)
    for batch in _same_shapes(weights):
        gradients = [weight.grad for weight in batch]
        averages = [states[weight]["momentum_buffer"] for weight in batch]
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        directions = torch.stack(gradients).lerp_(torch.stack(averages), group["momentum"])
        updates = _orthogonalise_shards(directions) if isinstance(directions, DTensor) else orthogonalise(directions)
        scale = _UPDATE_RMS * math.sqrt(max(directions.shape[-2:]))
        updates = (updates.to(directions.dtype) * (scale * learning_rate)).contiguous()
        torch._foreach_sub_(batch, updates.unbind())


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration over the last two dimensions: the same singular vectors, with singular values near 1."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    wide = matrices.mT if is_tall else matrices
    norms = torch.linalg.vector_norm(wide, dim=(-2, -1), keepdim=True, dtype=torch.float32)
    current = (wide / norms.clamp(min=1e-20)).to(_working_dtype(wide)).flatten(0, -3)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ROUNDS):
        gram = current @ current.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        current = torch.baddbmm(current, polynomial, current, beta=linear)
    result = current.reshape(wide.shape)
    return result.mT if is_tall else result


def _working_dtype(matrices: Tensor) -> torch.dtype:
    """bfloat16 is precise enough, but only where the hardware has it is it faster. Elsewhere it is far slower."""
    if matrices.is_cuda:
        is_faster = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    elif matrices.is_cpu:
        is_faster = matrices.shape[-2] >= _LEAST_ROWS_FOR_BFLOAT16 and torch.cpu._is_avx512_bf16_supported()
    else:
        is_faster = False
    return torch.bfloat16 if is_faster else torch.float32


def _orthogonalise_shards(directions: DTensor) -> Tensor:
    """A matrix must be whole to be orthogonalised. The ranks gather the batch, and each works on a share of it."""
    mesh = directions.device_mesh
    whole = directions.full_tensor()
    matrices = whole.flatten(0, -3)
    fillers = -len(matrices) % mesh.size()  # So that every rank gets as many matrices.
    padded = nn.functional.pad(matrices, (0, 0, 0, 0, 0, fillers))
    everywhere = [Shard(0)] * mesh.ndim
    share = distribute_tensor(padded, mesh, everywhere, src_data_rank=None).to_local()
    done = DTensor.from_local(orthogonalise(share).contiguous(), mesh, everywhere).full_tensor()
    updates = done[: len(matrices)].reshape(whole.shape)
    return distribute_tensor(updates, mesh, directions.placements, src_data_rank=None)


def _same_shapes(weights: list[Tensor]) -> Iterator[list[Any]]:
    """Batches of weights of one shape, so that many small matmuls become a few large ones."""
    by_shape = defaultdict(list)
    for weight in weights:
        by_shape[weight.shape, weight.dtype].append(weight)
    for alike in by_shape.values():
        first = alike[0]
        ranks = first.device_mesh.size() if isinstance(first, DTensor) else 1
        size = max(_ELEMENTS_AT_ONCE // first.numel(), ranks)
        for start in range(0, len(alike), size):
            yield alike[start : start + size]
