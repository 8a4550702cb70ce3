"""Run a transformers model on a tiny input, or run one part of it, without knowing how it is put together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@contextlib.contextmanager
def replaced(layer: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """For a while, `layer` computes `forward` instead."""
    earlier = vars(layer).get("forward")
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if earlier is not None:
            layer.forward = earlier


def gather(hidden: Tensor, columns: Tensor) -> Tensor:
    """From [rows, length, features] and [rows, slots] to [rows, slots, features]."""
    return hidden.gather(1, columns[:, :, None].expand(-1, -1, hidden.shape[-1]))


def run_head(model: "PreTrainedModel", hidden: Tensor) -> Tensor:
    """The logits that `model` would give if its base model had put out `hidden`, [rows, length, features]."""
    from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions as Output

    # BERT keeps the first layer of its classification head inside the base model.
    pooler = getattr(model.base_model, "pooler", None)
    output = Output(last_hidden_state=hidden, pooler_output=None if pooler is None else pooler(hidden))
    with replaced(model.base_model, lambda *_, **__: output):
        return model(input_ids=torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)).logits


@contextlib.contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Run a block without dropout or gradients. An error from the model ends the block, and is not raised."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), contextlib.suppress(ValueError, TypeError, RuntimeError, IndexError, AttributeError):
            yield
    finally:
        model.train(was_training)


def probe_ids(device: torch.device) -> Tensor:
    """One row of five arbitrary tokens, for a probe: a small forward pass that shows how a model behaves."""
    return torch.arange(5, 10, device=device)[None]


def head_reads(model: "PreTrainedModel", column: int, per_token: bool) -> bool:
    """Whether `run_head` on one column gives the model's own logits: for that column, or for the whole row."""
    ids = probe_ids(model.device)
    with probing(model):
        whole = model(input_ids=ids).logits.float()
        if per_token:
            whole = whole[:, column, None]
        hidden = model.base_model(input_ids=ids)[0]
        alone = run_head(model, hidden[:, column, None]).float()
        rounding = max(64 * torch.finfo(torch.float32).eps, 4 * torch.finfo(model.dtype).eps) * float(whole.abs().max())
        return whole.shape == alone.shape and float((whole - alone).abs().max()) <= max(rounding, 1e-6)
    return False
