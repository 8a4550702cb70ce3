"""The operators that only CUDA has, with the limits and the result shapes that torch's sources give them.

Their derivatives are torch's own, so an argument that those drop is dropped here too.
"""

import contextlib
import itertools
from functools import partial

import torch

from simulated_cuda.graphs import call_kernel
from simulated_cuda.runtime import A100, card

_HALVES = (torch.float16, torch.bfloat16)
_ops = torch.ops.cuda_simulator
_library = torch.library.Library("aten", "IMPL")  # The kernels last only as long as this object.


def register():
    kernels = {
        "_flash_attention_forward": _flash,
        "_flash_attention_backward": _flash_backward,
        "_efficient_attention_forward": _efficient,
        "_efficient_attention_backward": _efficient_backward,
        "mm.dtype": _product,
        "addmm.dtype_out": _add_product,
        "_softmax": partial(_widened, torch.softmax),
        "_log_softmax": partial(_widened, torch.log_softmax),
        "_softmax_backward_data": partial(_narrowed, torch._softmax_backward_data),
        "_log_softmax_backward_data": partial(_narrowed, torch._log_softmax_backward_data),
    }
    for name, kernel in kernels.items():
        _library.impl(name, _as_kernel(kernel), "CUDA")


def _as_kernel(function):
    def kernel(*arguments, **options):
        for value in (*arguments, *options.values()):
            _require(not torch.is_tensor(value) or value.is_cuda or not value.ndim, "got a tensor on the CPU")
        with _may_wait(), torch.autocast("cuda", enabled=False):
            return function(*arguments, **options)

    return lambda *arguments, **options: call_kernel(kernel, arguments, options)


@contextlib.contextmanager
def _may_wait():
    before = _ops.refuse_waits(False)
    try:
        yield
    finally:
        _ops.refuse_waits(before)


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"A CUDA kernel {message}")


def _widened(function, scores, dim, half_to_float):
    return function(scores.cpu().float() if half_to_float else scores.cpu(), dim).to(scores.device)


def _narrowed(derivative, upstream, output, dim, input_dtype):
    return derivative(upstream.cpu(), output.cpu(), dim, output.dtype).to(output.device, input_dtype)


def _product(left, right, out_dtype):
    _require(left.dtype == right.dtype and left.dtype in _HALVES, "got a product that it cannot widen")
    _require(left.dtype == torch.float16 or card.capability >= A100, "needs Ampere for bfloat16")
    return (left.float() @ right.float()).to(out_dtype)


def _add_product(start, left, right, out_dtype, *, beta=1, alpha=1, out):
    return out.copy_(beta * start + alpha * _product(left, right, out_dtype))


def _attend(inputs, starts, longest, dropout, causal, scale, before, after, seed, upstream=None):
    """The output or, given its gradient, the inputs' gradients. `before` and `after` are a window's sides."""
    _require(starts.dtype == torch.int32, "needs int32 offsets")
    _require(all(tensor.stride(-1) == 1 for tensor in inputs), "needs a contiguous last dimension")
    _require(len({tensor.dtype for tensor in inputs}) == 1, "got several dtypes")
    like = inputs[0]
    bounds = starts.tolist()
    _require(bounds[0] == 0 and bounds[-1] == len(like), "would leave some of its output unwritten")
    query, key, value = [tensor.cpu().float().transpose(0, 1) for tensor in inputs]
    groups = len(query) // len(key)
    key, value = key.repeat_interleave(groups, dim=0), value.repeat_interleave(groups, dim=0)
    scale = scale or query.shape[2] ** -0.5

    allowed = torch.zeros(len(like), len(like), dtype=torch.bool)
    for start, stop in itertools.pairwise(bounds):
        _require(0 <= stop - start <= longest, "got a sequence that is longer than it was told")
        allowed[start:stop, start:stop] = True
    before, after = (None if side == -1 else side for side in (before, after))
    if causal or after is not None:
        allowed.tril_(0 if causal else after)
    if before is not None:
        allowed.triu_(-before)
    weights = (query @ key.mT * scale).masked_fill(~allowed, -torch.inf).softmax(dim=2)
    kept = (torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) >= dropout) / (1 - dropout)
    if upstream is None:
        return ((weights * kept) @ value).transpose(0, 1).contiguous().to(like)

    upstream = upstream.cpu().float().transpose(0, 1)
    of_weights = upstream @ value.mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(dim=2, keepdim=True)) * scale
    shared = [of_scores.mT @ query, (weights * kept).mT @ upstream]
    gradients = [of_scores @ key, *(gradient.unflatten(0, (-1, groups)).sum(dim=1) for gradient in shared)]
    return tuple(gradient.transpose(0, 1).contiguous().to(like) for gradient in gradients)


def _draw_seed(device, dropout):
    return int(torch.randint(2**31, (), device=device)) if dropout else 0


def _flash(query, key, value, starts, _, longest, __, dropout, causal, ___, *, scale=None, **window):
    _require(card.capability >= A100, "for flash attention needs Ampere or later")
    _require(query.dtype in _HALVES, "for flash attention needs fp16 or bf16")
    _require(query.shape[2] == value.shape[2] <= 256 and query.shape[2] % 8 == 0, "cannot take these widths")
    sides = window.get("window_size_left"), window.get("window_size_right")
    seed = _draw_seed(query.device, dropout)
    output = _attend((query, key, value), starts, longest, dropout, causal, scale, *sides, seed)
    sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    state = torch.tensor([seed, 0], dtype=torch.uint64).to(query.device)
    return output, sums, state, query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def _flash_backward(upstream, query, key, value, *saved, scale=None, window_size_left=None, window_size_right=None):
    _, _, starts, _, longest, _, dropout, causal, state, _ = saved
    sides = window_size_left, window_size_right
    return _attend((query, key, value), starts, longest, dropout, causal, scale, *sides, state.tolist()[0], upstream)


def _efficient(query, key, value, bias, starts, _, longest, __, dropout, mask_type, keeps_sums=False, **options):
    _require(len(query) == 1 and bias is None, "takes sequences of several lengths in one row")
    _require(query.shape[2] == key.shape[2], "for efficient attention has no grouped heads")
    _require(query.shape[3] % 8 == value.shape[3] % 8 == 0, "cannot take these widths")
    _require(query.dtype != torch.bfloat16 or card.capability >= A100, "needs Ampere for bfloat16")
    seed = _draw_seed(query.device, dropout)
    output = _attend((query[0], key[0], value[0]), starts, longest, dropout, *_mask(mask_type, **options), seed)
    sums = query.new_empty(len(starts) - 1, query.shape[2], -(-longest // 32) * 32 * keeps_sums, dtype=torch.float32)
    return output[None], sums, torch.tensor(seed), torch.tensor(0), longest, longest


def _efficient_backward(upstream, query, key, value, *saved, **options):
    _, _, starts, _, longest, _, sums, dropout, seed, _, mask_type, _ = saved
    _require(sums.numel(), "has no backward pass without the sums of its forward pass")
    inputs = query[0], key[0], value[0]
    # torch's forward pass offsets its draws by a key length of 0, and its backward pass by the real one.
    other_seed = int(seed) + 1
    gradients = _attend(inputs, starts, longest, dropout, *_mask(mask_type, **options), other_seed, upstream[0])
    return *(gradient[None] for gradient in gradients), None


def _mask(mask_type, scale=None, window_size=None):
    return mask_type == 1, scale, window_size and window_size - 1, None
