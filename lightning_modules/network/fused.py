"""Equivalents of transformers' layers that make fewer tensors, and keep fewer for the backward pass.

The layers keep their class and their weights' names. Outside float32 training on the CPU, a Llama's run their own code.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from lightning_modules.network import products

# The families whose norm and MLP are Llama's to the letter.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Granite")
_LEAST_DIVISOR = 1e-12  # `_RMSNorm` divides by the layer's weight, so none may be nearer to zero.


def fuse_gelu(model: nn.Module) -> None:
    """transformers spells GPT-2's activation as eight operations, and keeps most of their results."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(parent, name, nn.GELU("tanh"))


def fuse_llama_layers(model: nn.Module) -> None:
    for layer in model.modules():
        kind = type(layer)
        if not kind.__module__.startswith("transformers.models."):
            continue  # A model's remote code may give the same name to something else.
        if kind.__name__ in (f"{family}RMSNorm" for family in _FAMILIES):
            layer.forward = functools.partial(_norm, layer)
        elif kind.__name__ in (f"{family}MLP" for family in _FAMILIES) and "SiLU" in type(layer.act_fn).__name__:
            layer.forward = functools.partial(_mlp, layer)


def reroute_linear_layers(model: nn.Module) -> None:
    """For a run on the CPU: have oneDNN make their products, if it is the faster library on this processor."""
    from transformers.pytorch_utils import Conv1D

    if not products.onednn_is_faster():
        return
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer):
            layer.forward = functools.partial(_linear, layer)


def restore_linear_layers(model: nn.Module) -> None:
    _restore(model, _linear)


def unfuse_layers(model: nn.Module) -> None:
    """A compiler tells these functions apart by identity, so it would compile each layer anew, and give up at eight."""
    _restore(model, _norm, _mlp, _linear)


def _restore(model: nn.Module, *functions: Callable[..., Tensor]) -> None:
    for layer in model.modules():
        if getattr(vars(layer).get("forward"), "func", None) in functions:
            del layer.forward


def _applies(hidden: Tensor) -> bool:
    plain_cpu = hidden.is_cpu and hidden.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def _linear(layer: Any, input: Tensor) -> Tensor:
    if type(input) is not Tensor or not products.suits_onednn(input.shape[:-1].numel(), layer.weight):
        return type(layer).forward(layer, input)
    matrix = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
    return products.Projection.apply(input, matrix, layer.bias)


def _norm(layer: Any, hidden: Tensor) -> Tensor:
    # A fake weight, in a memory estimate, has no values to look at.
    if _applies(hidden) and (isinstance(hidden, FakeTensor) or layer.weight.abs().min() > _LEAST_DIVISOR):
        return _RMSNorm.apply(hidden, layer.weight, layer.variance_epsilon)
    return type(layer).forward(layer, hidden)


def _mlp(layer: Any, hidden: Tensor) -> Tensor:
    down = layer.down_proj
    # An adapter or a hook needs the layer to be called.
    is_bare = type(down) is nn.Linear and down.bias is None and not (down._forward_hooks or down._forward_pre_hooks)
    if is_bare and _applies(hidden):
        return _GatedProjection.apply(layer.gate_proj(hidden), layer.up_proj(hidden), down.weight)
    return type(layer).forward(layer, hidden)


class _RMSNorm(torch.autograd.Function):
    """It keeps its output, which the next layer keeps anyway, and divides by the weight to get back to the input."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
        scale = squares.div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        output = (hidden * scale).mul_(weight)
        ctx.save_for_backward(output, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        output, weight, scale = ctx.saved_tensors
        product = upstream * output
        grad_weight = product.flatten(0, -2).sum(dim=0) / weight
        along = product.mean(dim=-1, keepdim=True)
        grad_hidden = torch.mul(output, -along, out=product).div_(weight).addcmul_(upstream, weight).mul_(scale)
        return grad_hidden, grad_weight, None


class _GatedProjection(torch.autograd.Function):
    """`(silu(gate) * up) @ weight.T`. The activation and the product are made again, which halves what is kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return products.project(nn.functional.silu(gate).mul_(up), weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        gate, up, weight = ctx.saved_tensors
        activated = nn.functional.silu(gate)
        product = activated * up
        grad_weight = products.matrix_gradient(product, upstream, weight.T).T if ctx.needs_input_grad[2] else None
        grad_product = products.project_over(product, upstream, weight)
        grad_up = activated.mul_(grad_product)
        grad_gate = torch.ops.aten.silu_backward(grad_product.mul_(up), gate, grad_input=grad_product)
        return grad_gate, grad_up, grad_weight
