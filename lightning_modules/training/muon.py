"""Muon for the hidden matrices and AdamW for everything else, as one optimizer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim.adamw import adamw

from datamodules.errors import MetalmError
from lightning_modules.network.loading import blocks
from lightning_modules.training.xla_adamw import update_group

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


class Muon(torch.optim.Optimizer):
    """Groups marked `muon` follow their Nesterov momentum, made orthogonal. The others follow AdamW.

    It is one optimizer, so that schedules, clipping, loss scaling and checkpoints need know nothing of the two rules.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": 1e-8, "weight_decay": 0.0, "momentum": _MOMENTUM})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                if not weights:
                    continue
                if group["muon"]:
                    self._muon_step(group, weights)
                elif weights[0].device.type == "xla":
                    update_group(group, self.state)
                else:
                    self._adamw_step(group, weights)
        return loss

    def _muon_step(self, group: dict[str, Any], weights: list[Tensor]) -> None:
        rate: Any = float(group["lr"])
        decay: Any = 1 - rate * group["weight_decay"]
        if weights[0].device.type == "xla":
            # As Python numbers they would be written into the graph, which would then be compiled again and again.
            rate, decay = torch.tensor([rate, decay], dtype=torch.float32).to(weights[0].device).unbind()
        for batch in _same_shapes(weights):
            directions = torch.stack([self._direction(weight, group["momentum"]) for weight in batch])
            if isinstance(directions, DTensor):
                updates = _orthogonalise_shards(directions)
            else:
                updates = orthogonalise(directions)
            scale = _UPDATE_RMS * math.sqrt(max(directions.shape[-2:]))
            updates = updates.to(directions.dtype) * scale * rate
            for weight, update in zip(batch, updates.unbind(), strict=True):
                if group["weight_decay"]:
                    weight.mul_(decay)
                weight.sub_(update)

    def _direction(self, weight: Any, momentum: float) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(average, momentum)

    def _adamw_step(self, group: dict[str, Any], weights: list[Any]) -> None:
        fused = weights[0].device.type in ("cpu", "cuda")
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
            # The fused kernel wants the count on its device, and a checkpoint brings it back on the host.
            state["step"] = state["step"].to(weight.device if fused else "cpu")
        adamw(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=fused or None,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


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


def _same_shapes(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """Batches of weights of one shape, so that many small products become a few large ones."""
    by_shape = defaultdict(list)
    for weight in weights:
        by_shape[weight.shape, weight.dtype].append(weight)
    for alike in by_shape.values():
        first = alike[0]
        ranks = first.device_mesh.size() if isinstance(first, DTensor) else 1
        size = max(_ELEMENTS_AT_ONCE // first.numel(), ranks)
        for start in range(0, len(alike), size):
            yield alike[start : start + size]
