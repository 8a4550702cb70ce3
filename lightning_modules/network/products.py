"""Float32 matrix products on AMD processors with AVX-512, where torch's oneDNN is twice as fast as its default, MKL.

The choice depends on the processor and the shapes, never on a timing, so a resumed run reaches the same weights.
oneDNN compiles a kernel for each shape, in about 5 ms and 0.7 MB, so the number of tokens is rounded up.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

ROW_STEP = 64
_SIZES_PER_DOUBLING = 8
_LEAST_ROWS = 128
_LEAST_WIDTH = 64
_SLAB_ROWS = 4096  # oneDNN cannot write into given memory, and a large fresh result costs a page fault for every 4 kB.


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


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` by oneDNN, for shapes that do not vary."""
    if not right.T.is_contiguous():
        right = right.contiguous()  # With gaps between its rows, it would get a kernel that is 1,000 times slower.
    bias = None if bias is None else bias.contiguous()  # It would be read as if it were.
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def write_product(result: Tensor, left: Tensor, right: Tensor) -> Tensor:
    for slab, rows in zip(result.split(_SLAB_ROWS), left.split(_SLAB_ROWS), strict=True):
        slab.copy_(product(rows, right))
    return result


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    for slab, rows in zip(total.split(_SLAB_ROWS), left.split(_SLAB_ROWS), strict=True):
        slab.add_(product(rows, right))


def long_product(left: Tensor, right: Tensor) -> Tensor:
    """For a long inner side. A transposed `left` is then copied a slab at a time."""
    total = left.new_zeros(len(left), right.shape[1])
    for columns, rows in zip(left.split(_SLAB_ROWS, dim=1), right.split(_SLAB_ROWS), strict=True):
        total.add_(_over_rows(columns.T, rows))
    return total


def _over_rows(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`. oneDNN needs a transposed copy of one side, so a much narrower one is chosen."""
    if left.shape[1] > 2 * right.shape[1]:
        return product(right.T, left).T.contiguous()
    return product(left.T, right)


def project(hidden: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`hidden @ matrix + bias` by the faster library, for any number of tokens. It is for use inside a Function."""
    rows = hidden.shape[:-1].numel()
    if torch.is_grad_enabled() or not suits_onednn(rows, matrix):
        return nn.functional.linear(hidden, matrix.T, bias)
    output = product(_rounded(hidden), matrix, bias)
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
