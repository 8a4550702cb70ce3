"""Cross-entropy and its gradient for one block of a head's products, in two forms that give the same numbers.

One reuses memory, for eager runs. The other writes to nothing, so that a compiler can fuse it into a few kernels.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from datamodules.batches import IGNORE
from lightning_modules.devices import needs_fixed_shapes


class Rule(NamedTuple):
    """How a block is scored. `scale` and `cap` turn products into logits, as in `head_loss.Head`."""

    vocabulary: int  # Any columns after these are padding, and hold zeros.
    scale: float
    cap: float | None
    smoothing: float
    excluded: tuple[int, ...]
    gain: float  # The gradients are multiplied by this.
    wants_gradient: bool
    wants_bias_gradient: bool


class Scored(NamedTuple):
    """A block's losses, as in `head_loss.TokenLosses`, and the gradients of their `total`."""

    total: Tensor
    each: Tensor
    correct: Tensor
    gradient: Tensor | None = None  # With the products' shape and dtype.
    bias_gradient: Tensor | None = None


def score_in_place(products: Tensor, bias: Tensor | None, targets: Tensor, rule: Rule) -> Scored:
    """`products` is [tokens, columns], and is written over."""
    sum_dtype = torch.promote_types(products.dtype, torch.float32)
    unpadded = products if products.shape[1] == rule.vocabulary else products[:, : rule.vocabulary]
    logits, slope = _finish_in_place(unpadded.to(sum_dtype), bias, rule)
    if rule.excluded:
        logits.index_fill_(1, torch.tensor(rule.excluded, device=logits.device), -torch.inf)
    is_target = (targets != IGNORE).to(sum_dtype)
    column = targets.clamp(min=0)[:, None]
    max_logit = logits.amax(dim=1)
    target_logit = logits.gather(1, column)[:, 0]
    mean = logits.mean(dim=1) if rule.smoothing else target_logit
    sums = logits.sub_(max_logit[:, None]).exp_().sum(dim=1)
    each = (sums.log() + max_logit - target_logit) * is_target
    total = (each + rule.smoothing * (target_logit - mean) * is_target).sum()
    correct = (target_logit == max_logit) & (targets != IGNORE)
    if not rule.wants_gradient:
        return Scored(total, each, correct)

    # The softmax minus the target distribution, in the logits' own memory.
    gains = is_target[:, None] * rule.gain
    gradient = logits.mul_(gains / sums[:, None]).scatter_add_(1, column, (rule.smoothing - 1) * gains)
    if rule.smoothing:
        gradient.sub_((rule.smoothing / rule.vocabulary) * gains)
    if slope is not None:
        gradient.mul_(slope)
    bias_gradient = gradient.sum(dim=0) if rule.wants_bias_gradient else None
    if needs_fixed_shapes(products.device):
        return Scored(total, each, correct, gradient.to(products.dtype), bias_gradient)
    unpadded.copy_(gradient)
    return Scored(total, each, correct, products, bias_gradient)


def _finish_in_place(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor | float | None]:
    """The logits after the bias, the scale and the cap, and their derivative."""
    if bias is not None:
        logits.add_(bias)
    if rule.cap is not None:
        tanh = logits.mul_(rule.scale / rule.cap).tanh_()
        slope = tanh.square().neg_().add_(1).mul_(rule.scale)  # scale * (1 - tanh^2)
        return tanh.mul_(rule.cap), slope
    if rule.scale == 1:
        return logits, None
    return logits.mul_(rule.scale), rule.scale


def score_compiled(products: Tensor, bias: Tensor | None, targets: Tensor, rule: Rule) -> Scored:
    """As `score_in_place`, without excluded tokens. A shorter last block uses the same graph."""
    for tensor in (products, targets):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compiled()(products, None if bias is None else bias.detach(), targets, rule)


@functools.cache
def _compiled() -> Callable[..., Scored]:
    return torch.compile(_score)


def _score(products: Tensor, bias: Tensor | None, targets: Tensor, rule: Rule) -> Scored:
    columns = torch.arange(products.shape[1], device=products.device)
    is_token = columns < rule.vocabulary
    raw = products.to(torch.promote_types(products.dtype, torch.float32))
    if bias is not None:
        raw = raw + nn.functional.pad(bias, (0, len(columns) - rule.vocabulary))
    logits = raw * rule.scale if rule.cap is None else rule.cap * torch.tanh(raw * (rule.scale / rule.cap))
    is_target = (targets != IGNORE).to(logits.dtype)
    target_logit = logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    mean = logits.sum(dim=1) / rule.vocabulary if rule.smoothing else target_logit
    masked = logits.where(is_token, -torch.inf)
    max_logit = masked.amax(dim=1)
    normaliser = (masked - max_logit[:, None]).exp().sum(dim=1).log() + max_logit
    each = (normaliser - target_logit) * is_target
    total = (each + rule.smoothing * (target_logit - mean) * is_target).sum()
    correct = (target_logit == max_logit) & (targets != IGNORE)
    if not rule.wants_gradient:
        return Scored(total, each, correct)

    one_hot = columns == targets[:, None]
    target_distribution = one_hot * (1 - rule.smoothing) + is_token * (rule.smoothing / rule.vocabulary)
    slope = rule.scale if rule.cap is None else rule.scale * (1 - (logits / rule.cap).square())
    softmax = (masked - normaliser[:, None]).exp()
    gradient = (softmax - target_distribution) * (is_target[:, None] * rule.gain) * slope
    bias_gradient = gradient.sum(dim=0)[: rule.vocabulary] if rule.wants_bias_gradient else None
    return Scored(total, each, correct, gradient.to(products.dtype), bias_gradient)
