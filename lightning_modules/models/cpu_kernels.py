"""Faster equivalents of transformers' layers, which make fewer tensors, and keep fewer for the backward pass.

The layers keep their class and their weights' names. Outside float32 training on the CPU, a Llama's run their own code.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# The families whose norm and MLP are Llama's to the letter.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Granite")
_LEAST_DIVISOR = 1e-12  # `_RMSNorm` divides by the layer's weight, so none may be nearer to zero.
ROW_STEP = 64
_SIZES_PER_DOUBLING = 8
_LEAST_ROWS = 128
_LEAST_WIDTH = 64
_SLAB_ROWS = 4096  # oneDNN cannot write into given memory, and a large fresh result costs a page fault for every 4 kB.


def fuse_gelu(model: nn.Module) -> None:
    """transformers spells GPT-2's activation as eight operations, and keeps most of their results."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(parent, name, nn.GELU("tanh"))


def fuse_llama_layers(model: nn.Module) -> None:
    for layer in model.modules():
        layer_class = type(layer)
        if not layer_class.__module__.startswith("transformers.models."):
            continue  # A model's remote code may give the same name to something else.
        if layer_class.__name__ in (f"{family}RMSNorm" for family in _FAMILIES):
            layer.forward = functools.partial(_norm, layer)
        elif layer_class.__name__ in (f"{family}MLP" for family in _FAMILIES) and "SiLU" in type(layer.act_fn).__name__:
            layer.forward = functools.partial(_mlp, layer)


def reroute_linear_layers(model: nn.Module) -> None:
    """For a run on the CPU: have oneDNN do their matmuls, if it is the faster library on this processor."""
    from transformers.pytorch_utils import Conv1D

    if not onednn_is_faster():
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
    if type(input) is not Tensor or not suits_onednn(input.shape[:-1].numel(), layer.weight):
        return type(layer).forward(layer, input)
    matrix = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
    return Projection.apply(input, matrix, layer.bias)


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
        return project(nn.functional.silu(gate).mul_(up), weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        gate, up, weight = ctx.saved_tensors
        activated = nn.functional.silu(gate)
        product = activated * up
        grad_weight = matrix_gradient(product, upstream, weight.T).T if ctx.needs_input_grad[2] else None
        grad_product = project_over(product, upstream, weight)
        grad_up = activated.mul_(grad_product)
        grad_gate = torch.ops.aten.silu_backward(grad_product.mul_(up), gate, grad_input=grad_product)
        return grad_gate, grad_up, grad_weight


# Float32 matmuls on AMD processors with AVX-512, where torch's oneDNN is twice as fast as its default, MKL.
#
# The choice depends on the processor and the shapes, never on a timing, so a resumed run reaches the same weights.
# oneDNN compiles a kernel for each shape, in about 5 ms and 0.7 MB, so the number of tokens is rounded up.


@functools.cache
def onednn_is_faster() -> bool:
    """Only AMD has SSE4a. An older torch does not describe the processor, and keeps to MKL."""
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(has_both and features.get("sse4a") and features.get("avx512_f"))


def suits_onednn(rows: int, weight: Tensor) -> bool:
    """Whether oneDNN should multiply this many tokens by this weight."""
    if torch.compiler.is_compiling() or not weight.is_cpu or not onednn_is_faster():
        return False
    # A tracer, a counter of operations and torch.func all need the operations that they know.
    if torch.jit.is_tracing() or is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active():
        return False
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
    is_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = rows >= _LEAST_ROWS and min(weight.shape) >= _LEAST_WIDTH
    return is_plain and is_float32 and is_large and bool(torch.backends.mkldnn.enabled)


def rounded_rows(rows: int) -> int:
    step = max(ROW_STEP, 2 ** rows.bit_length() // (2 * _SIZES_PER_DOUBLING))
    return rows + -rows % step


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` by oneDNN, for shapes that do not vary."""
    if not right.T.is_contiguous():
        right = right.contiguous()  # With gaps between its rows, it would get a kernel that is 1,000 times slower.
    bias = None if bias is None else bias.contiguous()  # It would be read as if it were.
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def write_matmul(result: Tensor, left: Tensor, right: Tensor) -> Tensor:
    for slab, rows in zip(result.split(_SLAB_ROWS), left.split(_SLAB_ROWS), strict=True):
        slab.copy_(matmul(rows, right))
    return result


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    for slab, rows in zip(total.split(_SLAB_ROWS), left.split(_SLAB_ROWS), strict=True):
        slab.add_(matmul(rows, right))


def long_matmul(left: Tensor, right: Tensor) -> Tensor:
    """For a long inner side. A transposed `left` is then copied a slab at a time."""
    total = left.new_zeros(len(left), right.shape[1])
    for columns, rows in zip(left.split(_SLAB_ROWS, dim=1), right.split(_SLAB_ROWS), strict=True):
        total.add_(_over_rows(columns.T, rows))
    return total


def _over_rows(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`. oneDNN needs a transposed copy of one side, so a much narrower one is chosen."""
    if left.shape[1] > 2 * right.shape[1]:
        return matmul(right.T, left).T.contiguous()
    return matmul(left.T, right)


def project(hidden: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`hidden @ matrix + bias` by the faster library, for any number of tokens. It is for use inside a Function."""
    rows = hidden.shape[:-1].numel()
    if torch.is_grad_enabled() or not suits_onednn(rows, matrix):
        return nn.functional.linear(hidden, matrix.T, bias)
    output = matmul(_rounded(hidden), matrix, bias)
    # Autograd would not let the next layer write to a slice that a Function returns.
    return output.resize_(*hidden.shape[:-1], matrix.shape[1])


def project_over(spare: Tensor, hidden: Tensor, matrix: Tensor) -> Tensor:
    """`project`, in `spare`'s memory where the library allows. A fresh result would leave another gap in the heap."""
    if suits_onednn(hidden.shape[:-1].numel(), matrix):
        return project(hidden, matrix)
    return torch.matmul(hidden, matrix, out=spare)


def matrix_gradient(hidden: Tensor, upstream: Tensor, matrix: Tensor) -> Tensor:
    """The gradient of `project`'s matrix, in that matrix's layout."""
    if not matrix.is_contiguous():
        return _summed_over_tokens(upstream, hidden, matrix).T
    return _summed_over_tokens(hidden, upstream, matrix)


def _summed_over_tokens(left: Tensor, right: Tensor, matrix: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not suits_onednn(left.shape[:-1].numel(), matrix):
        return left.flatten(0, -2).T @ right.flatten(0, -2)
    return _over_rows(_rounded(left), _rounded(right))


def _rounded(hidden: Tensor) -> Tensor:
    """As [tokens, features], with tokens of zeros at the end."""
    flat = hidden.flatten(0, -2)
    extra = rounded_rows(len(flat)) - len(flat)
    return torch.cat([flat, flat.new_zeros(extra, flat.shape[1])]) if extra else flat


class Projection(torch.autograd.Function):
    """`project`, with its gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, matrix)
        return project(hidden, matrix, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, matrix = ctx.saved_tensors
        wants_hidden, wants_matrix, wants_bias = ctx.needs_input_grad
        return (
            project(upstream, matrix.T) if wants_hidden else None,
            matrix_gradient(hidden, upstream, matrix) if wants_matrix else None,
            upstream.flatten(0, -2).sum(dim=0) if wants_bias else None,
        )
