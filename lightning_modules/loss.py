"""Cross-entropy through a linear head, a block of tokens at a time, so that the full logits never exist."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from datamodules.batches import IGNORE
from lightning_modules.devices import autocast_dtype, needs_fixed_shapes, row_shards
from lightning_modules.models import cpu_kernels
from lightning_modules.models.probes import probing, replaced
from lightning_modules.models.vocabulary import weight_in_use

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LEAST_ROWS = 256  # Tokens per block. Fewer would spend the time on rereading the head and its gradient.
_MOST_ROWS_ON_CPU = 512  # More would only push a small vocabulary's logits out of the cache.
# Logits per block.
BLOCK_ON_CPU = 2**24
BLOCK_ELSEWHERE = 2**27
_LARGEST_BLOCK = 2**30  # Kernels index a larger one with 64 bits, which is slower.
_ALIGNMENT = 64
_FP16_GAIN = 2.0**14
_CUBLAS_WIDENS = torch.__version__ >= "2.8" and torch.version.hip is None


class Head(NamedTuple):
    """logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap), or without the cap."""

    layer: nn.Linear
    scale: float = 1.0
    cap: float | None = None
    compiled: bool = False  # Whether a GPU scores each block of logits through `torch.compile`.

    def finish(self, raw: Tensor) -> Tensor:
        """The logits, from the linear layer's output."""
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
    flat = hidden.flatten(0, -2)
    targets = labels.flatten()
    index = None
    if hidden.device.type == "cpu":
        # Elsewhere a shape that depends on the data would wait for the device, or recompile.
        index = (targets != IGNORE).nonzero()[:, 0]
        flat = flat[index]
        targets = targets[index]
    weight = weight_in_use(head.layer, "weight")
    bias = weight_in_use(head.layer, "bias")
    wants_gradients = torch.is_grad_enabled()
    total, each, correct = _HeadLoss.apply(flat, weight, bias, targets, head, smoothing, excluded, wants_gradients)
    if index is not None:
        each = each.new_zeros(labels.numel()).index_copy(0, index, each)
        correct = correct.new_zeros(labels.numel()).index_copy(0, index, correct)
    return TokenLosses(total, each.view(labels.shape), correct.view(labels.shape))


def logits_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0, excluded: tuple[int, ...] = ()) -> TokenLosses:
    """The plain way, from a model's own logits."""
    flat = logits.flatten(0, -2).float()
    targets = labels.flatten()
    if excluded:
        flat = flat.index_fill(1, torch.tensor(excluded, device=flat.device), -torch.inf)
    each = nn.functional.cross_entropy(flat, targets, reduction="none")
    if smoothing:
        total = nn.functional.cross_entropy(flat, targets, reduction="sum", label_smoothing=smoothing)
    else:
        total = each.sum()
    correct = flat.argmax(dim=1) == targets
    return TokenLosses(total, each.detach().view_as(labels), correct.view_as(labels))


def find_head(model: "PreTrainedModel") -> Head | None:
    """The head of a causal model, if its logits are a function of the base model's output that `Head` can express."""
    layer = model.get_output_embeddings()
    config = model.config.get_text_config()
    if type(layer) is not nn.Linear or model.base_model is model:
        return None
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    head = Head(layer, scale, getattr(config, "final_logit_softcapping", None))
    calls: list[tuple[Tensor, Tensor]] = []

    def magnify(_: Any, inputs: tuple[Tensor], raw: Tensor) -> Tensor:
        # Large logits, so that a cap which the config does not mention shows.
        magnified = raw * (50 / raw.abs().max())
        calls.append((inputs[0], magnified))
        return magnified.clone()

    was_training = model.training
    ids = torch.arange(2, 6, device=model.device)[None]
    model.eval()
    with torch.no_grad(), layer.register_forward_hook(magnify):
        logits = model(input_ids=ids).logits
        hidden = model.base_model(input_ids=ids)[0]
    model.train(was_training)
    if len(calls) != 1:
        return None
    layer_input, layer_output = calls[0]
    if layer_input.shape != hidden.shape or layer_output.shape != logits.shape:
        return None
    tolerance = max(1e-4, 4 * torch.finfo(hidden.dtype).eps)
    reads_hidden = torch.allclose(layer_input.float(), hidden.float(), tolerance, tolerance)
    gives_logits = torch.allclose(head.finish(layer_output).float(), logits.float(), tolerance, tolerance)
    return head if reads_hidden and gives_logits else None


class VocabularyLoss:
    """The loss of a model that ends in a linear layer over the vocabulary, without full logits where that is possible.

    Args:
        probe: Runs the model on any input, and gives its logits.
        compiled: Whether a GPU scores each block of logits through `torch.compile`.
    """

    def __init__(self, model: "PreTrainedModel", probe: Callable[[], Tensor], compiled: bool) -> None:
        self._compiled = compiled
        self.is_chunked = False
        layer = model.get_output_embeddings()
        if type(layer) is not nn.Linear:
            return
        # Chunking is right only if the layer's output is the logits. So have it give known values, and see that they
        # come back unchanged. A gradient reveals a later weight that changes nothing yet, such as a bias of zeros.
        marked = torch.linspace(-50, 50, layer.out_features, dtype=model.dtype, device=model.device)[None, None]
        with probing(model), torch.inference_mode(False), torch.enable_grad(), replaced(layer, lambda _: marked):
            logits = probe()
            self.is_chunked = torch.equal(logits, marked) and not logits.requires_grad

    def __call__(
        self,
        model: "PreTrainedModel",
        run: Callable[[], Tensor],
        labels: Tensor,
        smoothing: float,
        excluded: tuple[int, ...] = (),
    ) -> TokenLosses:
        """`run` gives the model's logits for the `labels`."""
        layer = model.get_output_embeddings()
        if not self.is_chunked or not is_plain_linear(layer):
            return logits_loss(run(), labels, smoothing, excluded)
        seen = []

        def keep(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden.new_zeros(1, 1, layer.out_features)

        with replaced(layer, keep):
            run()
        return head_loss(seen[0], Head(layer, compiled=self._compiled), labels, smoothing, excluded)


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
        device = hidden.device
        vocabulary = weight.shape[0]
        compute_dtype = autocast_dtype(device, default=weight.dtype)
        sum_dtype = torch.promote_types(compute_dtype, torch.float32)
        block_tokens = _block_tokens(device, vocabulary)
        by_onednn = cpu_kernels.suits_onednn(len(hidden), weight)
        tokens = len(labels)
        if by_onednn:
            fillers = -tokens % cpu_kernels.ROW_STEP
            hidden = nn.functional.pad(hidden, (0, 0, 0, fillers))
            labels = nn.functional.pad(labels, (0, fillers), value=IGNORE)
        wants_hidden, wants_weight, wants_bias = (wants_gradients and needed for needed in ctx.needs_input_grad[:3])
        # A GPU's fast matmuls need rows that start at aligned addresses, which GPT-2's 50,257 logits do not give.
        padding = -vocabulary % _ALIGNMENT if device.type == "cuda" else 0
        columns = vocabulary + padding
        bias_gradient = weight.new_zeros(vocabulary, dtype=sum_dtype) if wants_bias else None
        buffer = None
        if not needs_fixed_shapes(device):
            # All blocks share one buffer, since fresh memory of this size costs a page fault for every 4 kB.
            buffer = hidden.new_empty(min(block_tokens, len(hidden)) * columns, dtype=compute_dtype)
        # Most probabilities are too small for fp16, and the loss is not scaled yet. `backward` divides the gain out.
        gain = _FP16_GAIN / max(abs(head.scale), 1) if compute_dtype == torch.float16 else 1.0
        rule = Rule(
            vocabulary=vocabulary,
            scale=head.scale,
            cap=head.cap,
            smoothing=smoothing,
            excluded=excluded,
            gain=gain,
            wants_gradient=wants_hidden or wants_weight or wants_bias,
            wants_bias_gradient=wants_bias,
        )
        score = score_in_place
        if device.type == "cuda" and not excluded:
            is_plain = bias is None and head.scale == 1 and head.cap is None and not smoothing
            score = score_compiled if head.compiled else score_plain if is_plain else score_in_place
        multiply = cpu_kernels.long_matmul if by_onednn else _wide_matmul
        add_matmul = cpu_kernels.add_matmul if by_onednn else _add_matmul
        totals = []
        each = []
        correct = []
        hidden_gradients = []
        shards = math.gcd(row_shards(device), len(labels))

        with torch.autocast(device.type, enabled=False):
            matrix = weight.to(compute_dtype)
            if padding:
                matrix = nn.functional.pad(matrix, (0, 0, 0, padding))
            weight_gradient = torch.zeros_like(matrix, dtype=sum_dtype) if wants_weight else None
            for block, targets in zip(
                _split(hidden.to(compute_dtype), block_tokens, shards),
                _split(labels, block_tokens, shards),
                strict=True,
            ):
                raw = block @ matrix.T if buffer is None else _matmul_in(buffer, block, matrix, by_onednn)
                scored = score(raw, bias, targets, rule)
                totals.append(scored.total)
                each.append(scored.each)
                correct.append(scored.correct)
                if scored.gradient is None:
                    continue
                hidden_gradients.append(multiply(scored.gradient, matrix))
                if bias_gradient is not None and scored.bias_gradient is not None:
                    bias_gradient.add_(scored.bias_gradient)
                if weight_gradient is not None:
                    add_matmul(weight_gradient, scored.gradient.T, block)

        hidden_gradient = _join(hidden_gradients, shards)[:tokens].to(sum_dtype) if wants_hidden else None
        if weight_gradient is not None and padding:
            weight_gradient = weight_gradient[:vocabulary]
        ctx.gradients = (hidden_gradient, weight_gradient, bias_gradient)
        ctx.gain = gain
        total = torch.stack(totals).sum()
        token_losses = _join(each, shards)[:tokens]
        is_correct = _join(correct, shards)[:tokens]
        ctx.mark_non_differentiable(token_losses, is_correct)
        return total, token_losses, is_correct

    @staticmethod
    def backward(ctx: Any, factor: Tensor, *_: Any) -> tuple[Any, ...]:
        # Scaled in place and handed over, so that the head's gradient exists once.
        gradients = ctx.gradients
        ctx.gradients = None
        if ctx.gain != 1:
            factor = factor / ctx.gain
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(factor)
        return *gradients, None, None, None, None, None


def block_logits(device_type: str, capacity: float | None) -> int:
    """How many logits a block has. Each block rereads the head and its gradient, so a GPU takes a few large ones.

    The size follows the card's `capacity` in bytes, and not what is free, so that equal runs sum in the same order.
    """
    if device_type == "cuda" and capacity:
        return min(max(int(capacity) // 128, BLOCK_ELSEWHERE), _LARGEST_BLOCK)
    return BLOCK_ON_CPU if device_type == "cpu" else BLOCK_ELSEWHERE


def _block_tokens(device: torch.device, vocabulary: int) -> int:
    if device.type != "cpu":
        capacity = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        return max(_LEAST_ROWS, block_logits(device.type, capacity) // vocabulary // 16 * 16)
    fitting = BLOCK_ON_CPU // vocabulary // cpu_kernels.ROW_STEP * cpu_kernels.ROW_STEP
    return max(_LEAST_ROWS, min(fitting, _MOST_ROWS_ON_CPU))


def _matmul_in(buffer: Tensor, block: Tensor, matrix: Tensor, by_onednn: bool) -> Tensor:
    memory = buffer[: len(block) * len(matrix)]
    if by_onednn:
        return cpu_kernels.write_matmul(memory.view(len(matrix), len(block)), matrix, block.T).T
    if block.is_cpu:  # Its matmul is about a fifth faster with the long side first.
        return torch.mm(matrix, block.T, out=memory.view(len(matrix), len(block))).T
    return torch.mm(block, matrix.T, out=memory.view(len(block), len(matrix)))


def _has_wide_matmuls(tensor: Tensor) -> bool:
    """Whether the device multiplies 16-bit matrices into a float32 result."""
    return tensor.is_cuda and tensor.element_size() == 2 and _CUBLAS_WIDENS


def _wide_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A matmul that is never summed in fp16, where it could overflow whatever the scale of the loss."""
    if _has_wide_matmuls(left):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float() if left.dtype == torch.float16 else left @ right


def _add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if _has_wide_matmuls(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    elif left.dtype == total.dtype and not needs_fixed_shapes(total.device):
        total.addmm_(left, right)
    else:
        total.add_(_wide_matmul(left, right))


def _split(tokens: Tensor, size: int, shards: int) -> list[Tensor]:
    """Blocks of `size` tokens from each device's share. Consecutive tokens would have to move between devices."""
    by_shard = tokens.unflatten(0, (shards, len(tokens) // shards))
    return [block.flatten(0, 1) for block in by_shard.split(size, dim=1)]


def _join(blocks: list[Tensor], shards: int) -> Tensor:
    """Undo `_split`."""
    by_shard = [block.unflatten(0, (shards, len(block) // shards)) for block in blocks]
    return torch.cat(by_shard, dim=1).flatten(0, 1)


# One block's cross-entropy and gradient, in three forms that give the same numbers. Two reuse memory, for eager runs.
# The third writes to nothing, so that a compiler can fuse it into a few kernels.


class Rule(NamedTuple):
    """How a block is scored. `scale` and `cap` finish the raw logits, as in `Head`."""

    vocabulary: int  # Any columns after these are padding, and hold zeros.
    scale: float
    cap: float | None
    smoothing: float
    excluded: tuple[int, ...]
    gain: float  # The gradients are multiplied by this.
    wants_gradient: bool
    wants_bias_gradient: bool


class Scored(NamedTuple):
    """A block's losses, as in `TokenLosses`, and the gradients of their `total`."""

    total: Tensor
    each: Tensor
    correct: Tensor
    gradient: Tensor | None = None  # With the raw logits' shape and dtype.
    bias_gradient: Tensor | None = None


def score_in_place(raw_logits: Tensor, bias: Tensor | None, targets: Tensor, rule: Rule) -> Scored:
    """`raw_logits` is [tokens, columns], and is written over."""
    sum_dtype = torch.promote_types(raw_logits.dtype, torch.float32)
    unpadded = raw_logits if raw_logits.shape[1] == rule.vocabulary else raw_logits[:, : rule.vocabulary]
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
    if needs_fixed_shapes(raw_logits.device):
        return Scored(total, each, correct, gradient.to(raw_logits.dtype), bias_gradient)
    unpadded.copy_(gradient)
    return Scored(total, each, correct, raw_logits, bias_gradient)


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


def score_plain(raw_logits: Tensor, bias: Tensor | None, targets: Tensor, rule: Rule) -> Scored:
    """As `score_in_place`, where the raw logits are final. On a GPU the time goes on passes over the block, so each
    change of dtype is part of another pass.
    """
    logits = raw_logits[:, : rule.vocabulary]
    sum_dtype = torch.promote_types(logits.dtype, torch.float32)
    is_target = targets != IGNORE
    column = targets.clamp(min=0)
    max_logit = logits.amax(dim=1).to(sum_dtype)
    below_max = logits.gather(1, column[:, None])[:, 0] - max_logit
    shifted = logits.sub_(max_logit[:, None]) if logits.dtype == sum_dtype else logits - max_logit[:, None]
    sums = shifted.exp_().sum(dim=1)
    each = (sums.log() - below_max) * is_target
    correct = (below_max == 0) & is_target
    if not rule.wants_gradient:
        return Scored(each.sum(), each, correct)
    gains = is_target.to(sum_dtype) * rule.gain
    torch.mul(shifted, (gains / sums)[:, None], out=logits)
    at_target = gains * torch.expm1(-each)  # The target's probability minus 1, before any rounding to 16 bits.
    raw_logits[torch.arange(len(column), device=column.device), column] = at_target.to(logits.dtype)
    return Scored(each.sum(), each, correct, raw_logits)


def score_compiled(raw_logits: Tensor, bias: Tensor | None, targets: Tensor, rule: Rule) -> Scored:
    """As `score_in_place`, without excluded tokens. A shorter last block uses the same graph."""
    for tensor in (raw_logits, targets):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compiled()(raw_logits, None if bias is None else bias.detach(), targets, rule)


@functools.cache
def _compiled() -> Callable[..., Scored]:
    return torch.compile(_score)


def _score(raw_logits: Tensor, bias: Tensor | None, targets: Tensor, rule: Rule) -> Scored:
    columns = torch.arange(raw_logits.shape[1], device=raw_logits.device)
    is_token = columns < rule.vocabulary
    raw = raw_logits.to(torch.promote_types(raw_logits.dtype, torch.float32))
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
    return Scored(total, each, correct, gradient.to(raw_logits.dtype), bias_gradient)
