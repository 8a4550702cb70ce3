"""Cross-entropy through a linear head, a block of tokens at a time, so that the full logits never exist."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from datamodules.batches import IGNORE
from lightning_modules.devices import needs_fixed_shapes, row_shards
from lightning_modules.network.new_weights import weight_in_use

# Logits per block. Fewer would spend the time on rereading the head and its gradient.
_LEAST_ROWS = 256
BLOCK_ON_CPU = 2**24
BLOCK_ELSEWHERE = 2**27


class Head(NamedTuple):
    """logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap), or without the cap."""

    layer: nn.Linear
    scale: float = 1.0
    cap: float | None = None

    def finish(self, raw: Tensor) -> Tensor:
        return raw * self.scale if self.cap is None else self.cap * torch.tanh(raw * (self.scale / self.cap))


class TokenLosses(NamedTuple):
    total: Tensor  # []: the differentiable sum, with any label smoothing.
    each: Tensor  # As the labels: the plain loss, 0 where ignored.
    correct: Tensor  # As the labels: whether the label has the highest logit.


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether its weights say all that it does. A layer with an adapter, or a pruned one, has to be called."""
    return type(layer) is nn.Linear and not prune.is_pruned(layer)


def head_loss(
    hidden: Tensor, head: Head, labels: Tensor, smoothing: float = 0.0, excluded: tuple[int, ...] = ()
) -> TokenLosses:
    """`hidden` is [..., features] and `labels` is [...]. The `excluded` tokens are taken out of the softmax."""
    flat, targets, index = hidden.flatten(0, -2), labels.flatten(), None
    if hidden.device.type == "cpu":
        # Elsewhere a shape that depends on the data would wait for the device, or recompile.
        index = (targets != IGNORE).nonzero()[:, 0]
        flat, targets = flat[index], targets[index]
    weight = weight_in_use(head.layer, "weight")
    bias = weight_in_use(head.layer, "bias")
    total, *per_token = _HeadLoss.apply(flat, weight, bias, targets, head, smoothing, excluded, torch.is_grad_enabled())
    if index is not None:
        per_token = [values.new_zeros(labels.numel()).index_copy(0, index, values) for values in per_token]
    return TokenLosses(total, *(values.view(labels.shape) for values in per_token))


def logits_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0, excluded: tuple[int, ...] = ()) -> TokenLosses:
    """The plain way, from a model's own logits."""
    flat, targets = logits.flatten(0, -2).float(), labels.flatten()
    if excluded:
        flat = flat.index_fill(1, torch.tensor(excluded, device=flat.device), -torch.inf)
    each = nn.functional.cross_entropy(flat, targets, reduction="none")
    smooth = (
        nn.functional.cross_entropy(flat, targets, reduction="sum", label_smoothing=smoothing) if smoothing else None
    )
    correct = flat.argmax(dim=1) == targets
    return TokenLosses(each.sum() if smooth is None else smooth, each.detach().view_as(labels), correct.view_as(labels))


def find_head(model: Any) -> Head | None:
    """The head of a causal model, if its logits are a function of the base model's output that `Head` can express."""
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(layer) is not nn.Linear or model.base_model is model:
        return None
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    head = Head(layer, scale, getattr(config, "final_logit_softcapping", None))
    seen: list[Tensor] = []

    def magnify(_: Any, inputs: tuple[Tensor], raw: Tensor) -> Tensor:
        # Large logits, so that a cap which the config does not mention shows.
        seen.extend([inputs[0], raw * (50 / raw.abs().max())])
        return seen[1].clone()

    was_training, ids = model.training, torch.arange(2, 6, device=model.device)[None]
    model.eval()
    with torch.no_grad(), layer.register_forward_hook(magnify):
        logits, hidden = model(input_ids=ids).logits, model.base_model(input_ids=ids)[0]
    model.train(was_training)
    if len(seen) != 2 or seen[0].shape != hidden.shape or seen[1].shape != logits.shape:
        return None
    tolerance = max(1e-4, 4 * torch.finfo(hidden.dtype).eps)
    pairs = ((seen[0], hidden), (head.finish(seen[1]), logits))
    return head if all(torch.allclose(a.float(), b.float(), tolerance, tolerance) for a, b in pairs) else None


class _HeadLoss(torch.autograd.Function):
    """The gradients are made in the forward pass, while a block's logits exist. That saves computing them twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        head: Head,
        smoothing: float,
        excluded: tuple[int, ...],
        wants_gradients: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        device, vocabulary = hidden.device, weight.shape[0]
        low = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
        high = torch.promote_types(low, torch.float32)
        size = max(_LEAST_ROWS, (BLOCK_ON_CPU if device.type == "cpu" else BLOCK_ELSEWHERE) // vocabulary // 16 * 16)
        wanted = [wants_gradients and needed for needed in ctx.needs_input_grad[:3]]
        weight_gradient = torch.zeros_like(weight, dtype=high) if wanted[1] else None
        bias_gradient = weight.new_zeros(vocabulary, dtype=high) if wanted[2] else None
        # A fresh block of this size costs a page fault for every 4 kB of it.
        buffer = (
            None if needs_fixed_shapes(device) else hidden.new_empty(min(size, len(hidden)) * vocabulary, dtype=low)
        )
        totals, each, correct, hidden_gradients = [], [], [], []
        shards = math.gcd(row_shards(device), len(labels))

        with torch.autocast(device.type, enabled=False):
            matrix = weight.to(low)
            for block, targets in zip(_split(hidden.to(low), size, shards), _split(labels, size, shards), strict=True):
                logits = block @ matrix.T if buffer is None else _product_in(buffer, block, matrix)
                logits, slope = _finish(logits.to(high), bias, head)
                if excluded:
                    logits.index_fill_(1, torch.tensor(excluded, device=device), -torch.inf)
                counts, column = (targets != IGNORE).to(high), targets.clamp(min=0)[:, None]
                top, picked = logits.amax(dim=1), logits.gather(1, column)[:, 0]
                mean = logits.mean(dim=1) if smoothing else picked
                sums = logits.sub_(top[:, None]).exp_().sum(dim=1)
                each.append((sums.log() + top - picked) * counts)
                totals.append((each[-1] + smoothing * (picked - mean) * counts).sum())
                correct.append((picked == top) & (targets != IGNORE))
                if not any(wanted):
                    continue
                # The softmax minus the target distribution, in the logits' own memory.
                gradient = logits.mul_((counts / sums)[:, None]).scatter_add_(
                    1, column, (smoothing - 1) * counts[:, None]
                )
                if smoothing:
                    gradient.sub_((smoothing / vocabulary) * counts[:, None])
                if slope is not None:
                    gradient.mul_(slope)
                if bias_gradient is not None:
                    bias_gradient.add_(gradient.sum(dim=0))
                gradient = gradient.to(low)
                hidden_gradients.append(gradient @ matrix)
                if weight_gradient is not None and low == high and buffer is not None:
                    weight_gradient.addmm_(gradient.T, block)
                elif weight_gradient is not None:
                    weight_gradient.add_(gradient.T @ block)

        hidden_gradient = _join(hidden_gradients, shards).to(high) if wanted[0] else None
        ctx.gradients = (hidden_gradient, weight_gradient, bias_gradient)
        outputs = torch.stack(totals).sum(), _join(each, shards), _join(correct, shards)
        ctx.mark_non_differentiable(*outputs[1:])
        return outputs

    @staticmethod
    def backward(ctx: Any, factor: Tensor, *_: Any) -> tuple[Any, ...]:
        # Scaled in place and handed over, so that the head's gradient exists once.
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), *[None] * 5


def _product_in(buffer: Tensor, block: Tensor, matrix: Tensor) -> Tensor:
    memory = buffer[: len(block) * len(matrix)]
    if block.is_cpu:  # Its matrix product is about a fifth faster with the long side first.
        return torch.mm(matrix, block.T, out=memory.view(len(matrix), len(block))).T
    return torch.mm(block, matrix.T, out=memory.view(len(block), len(matrix)))


def _split(tokens: Tensor, size: int, shards: int) -> list[Tensor]:
    """Blocks of `size` tokens from each device's share. Consecutive tokens would have to move between devices."""
    return [block.flatten(0, 1) for block in tokens.unflatten(0, (shards, len(tokens) // shards)).split(size, dim=1)]


def _join(blocks: list[Tensor], shards: int) -> Tensor:
    return torch.cat([block.unflatten(0, (shards, len(block) // shards)) for block in blocks], dim=1).flatten(0, 1)


def _finish(logits: Tensor, bias: Tensor | None, head: Head) -> tuple[Tensor, Tensor | float | None]:
    """`Head.finish` in place, and its derivative."""
    if bias is not None:
        logits.add_(bias)
    if head.cap is not None:
        slope = logits.mul_(head.scale / head.cap).tanh_().square().neg_().add_(1).mul_(head.scale)
        return logits.mul_(head.cap), slope
    return (logits, None) if head.scale == 1 else (logits.mul_(head.scale), head.scale)
