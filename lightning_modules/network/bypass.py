"""Run one part of a transformers model, without knowing how that model puts its parts together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_modules.network.head_loss import Head, TokenLosses, head_loss, is_plain_linear, logits_loss


@contextlib.contextmanager
def replaced(layer: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """For a while, `layer` computes `forward` instead."""
    own = vars(layer).get("forward")
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if own is not None:
            layer.forward = own


def gather(hidden: Tensor, columns: Tensor) -> Tensor:
    """From [rows, length, features] and [rows, slots] to [rows, slots, features]."""
    return hidden.gather(1, columns[:, :, None].expand(-1, -1, hidden.shape[-1]))


def run_head(model: Any, hidden: Tensor) -> Tensor:
    """The logits that `model` would give if its base model had put out `hidden`, [rows, length, features]."""
    from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions as Output

    # BERT keeps the first layer of its classification head inside the base model.
    pooler = getattr(model.base_model, "pooler", None)
    output = Output(last_hidden_state=hidden, pooler_output=None if pooler is None else pooler(hidden))
    with replaced(model.base_model, lambda *_, **__: output):
        return model(input_ids=torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)).logits


class VocabularyLoss:
    """The loss of a model that ends in a linear layer over the vocabulary, without full logits where that is possible.

    Args:
        trial: Runs the model on any input, and gives its logits.
        compiled: Whether a GPU scores each block of logits through `torch.compile`.
    """

    def __init__(self, model: Any, trial: Callable[[], Tensor], compiled: bool) -> None:
        self._compiled = compiled
        self.is_chunked = False
        layer = model.get_output_embeddings()
        if type(layer) is not nn.Linear:
            return
        # Chunking is right only if the layer's output is the logits. So have it give known values, and see that they
        # come back unchanged. A gradient reveals a later weight that changes nothing yet, such as a bias of zeros.
        marked = torch.linspace(-50, 50, layer.out_features, dtype=model.dtype, device=model.device)[None, None]
        with on_trial(model), torch.inference_mode(False), torch.enable_grad(), replaced(layer, lambda _: marked):
            logits = trial()
            self.is_chunked = torch.equal(logits, marked) and not logits.requires_grad

    def __call__(
        self, model: Any, run: Callable[[], Tensor], labels: Tensor, smoothing: float, excluded: tuple[int, ...] = ()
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


@contextlib.contextmanager
def on_trial(model: nn.Module) -> Iterator[None]:
    """Run a block without dropout or gradients. An error from the model ends the block, and is not raised."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), contextlib.suppress(ValueError, TypeError, RuntimeError, IndexError, AttributeError):
            yield
    finally:
        model.train(was_training)


def trial_ids(device: torch.device) -> Tensor:
    """One row of five arbitrary tokens, for a trial: a small forward pass that shows how a model behaves."""
    return torch.arange(5, 10, device=device)[None]


def head_reads(model: Any, column: int, per_token: bool) -> bool:
    """Whether `run_head` on one column gives the model's own logits: for that column, or for the whole row."""
    ids = trial_ids(model.device)
    with on_trial(model):
        whole = model(input_ids=ids).logits.float()
        if per_token:
            whole = whole[:, column, None]
        hidden = model.base_model(input_ids=ids)[0]
        alone = run_head(model, hidden[:, column, None]).float()
        rounding = max(64 * torch.finfo(torch.float32).eps, 4 * torch.finfo(model.dtype).eps) * float(whole.abs().max())
        return whole.shape == alone.shape and float((whole - alone).abs().max()) <= max(rounding, 1e-6)
    return False
