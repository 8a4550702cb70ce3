"""The parts of the GPU path that can be checked on CPU tensors."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from datamodules.batches import IGNORE
from lightning_modules import loss
from lightning_modules.attention import gpu
from lightning_modules.attention.chunks import Chunks, Heads, one_by_one
from lightning_modules.attention.packed import PackedRunner, chunk_starts
from lightning_modules.loss import Head, head_loss

CPU = torch.device("cpu")


def fp16_and_exact_gradients(layer, hidden, labels):
    with torch.autocast("cpu", torch.float16):
        ours = head_loss(hidden, Head(layer), labels).total
    exact = cross_entropy(layer(hidden), labels, reduction="sum")
    return [torch.autograd.grad(loss / len(labels), layer.weight)[0] for loss in (ours, exact)]


def test_in_fp16_the_heads_gradient_does_not_overflow_over_many_tokens():
    layer = torch.nn.Linear(4, 8, bias=False)
    torch.nn.init.zeros_(layer.weight)
    ours, exact = fp16_and_exact_gradients(layer, torch.full((512, 4), 300.0), torch.zeros(512, dtype=torch.long))
    torch.testing.assert_close(ours, exact, rtol=1e-3, atol=0)


def test_in_fp16_an_unlikely_token_still_gets_its_gradient():
    layer = torch.nn.Linear(1, 3, bias=False)
    layer.weight.data = torch.tensor([[0.0], [0.0], [-18.0]])  # A probability of 8e-9, which is 0 in fp16.
    ours, exact = fp16_and_exact_gradients(layer, torch.ones(4, 1), torch.zeros(4, dtype=torch.long))
    torch.testing.assert_close(ours, exact, rtol=1e-2, atol=0)


def block(rows, dtype):
    torch.manual_seed(rows)
    products = torch.nn.functional.pad(3 * torch.randn(rows, 50), (0, 14)).to(dtype)
    return products, torch.randint(50, (rows,)).index_fill(0, torch.tensor([1]), IGNORE)


@pytest.mark.parametrize(("scale", "cap", "smoothing"), [(1.0, None, 0.0), (0.5, None, 0.1), (2.0, 3.0, 0.1)])
@pytest.mark.parametrize("score", [loss._score, loss.score_in_place])
def test_both_forms_of_a_block_give_cross_entropy_over_a_padded_vocabulary(score, scale, cap, smoothing):
    products, targets = block(9, torch.float32)
    bias = torch.randn(50)
    given = [tensor.clone().requires_grad_() for tensor in (products, bias)]
    logits = Head(None, scale, cap).finish(given[0][:, :50] + given[1])
    total = cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    each = cross_entropy(logits, targets, reduction="none")
    expected = total, each, logits.argmax(dim=1) == targets, *torch.autograd.grad(4 * total, given)
    rule = loss.Rule(50, scale, cap, smoothing, (), 4.0, True, True)
    torch.testing.assert_close(tuple(score(products, bias, targets, rule)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_compiled_block_is_a_few_kernels_for_any_number_of_rows():
    from torch._inductor import config, metrics

    torch.compiler.reset()
    metrics.reset()
    rule = loss.Rule(50, 1.0, None, 0.0, (), 1.0, True, False)
    uncached = {"fx_graph_cache": False, "compile_threads": 1, "cpp_cache_precompile_headers": False}
    with config.patch(uncached), torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (32, 9):
            products, targets = block(rows, torch.bfloat16)
            compiled = loss.score_compiled(products, None, targets, rule)
            torch.testing.assert_close(compiled, loss.score_in_place(products, None, targets, rule))
    assert 0 < metrics.generated_kernel_count <= 6


def leaky(query, key, value, chunks, *settings):
    return one_by_one(query, key, value, Chunks.of([len(query)], chunks.causal, CPU), *settings)


def without_window(*arguments):
    return one_by_one(*arguments[:-1], None)


def forgetful(*arguments):
    """Its backward pass drops other weights than its forward pass did."""
    first, second = one_by_one(*arguments), one_by_one(*arguments)
    return first.detach() + second - second.detach()


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (one_by_one, None),
        (leaky, "its results differ"),
        (without_window, "its results differ"),
        (forgetful, "its dropout differs"),
        (gpu.flash, "torch cannot run it on this card for heads of width 8"),
    ],
)
def test_a_kernel_is_used_only_if_it_gives_the_plain_result(kernel, reason):
    before = torch.get_rng_state()
    found = gpu.failure(kernel, CPU, torch.float32, Heads(4, 2, 8, 6, 4096), causal=True, dropout=True)
    assert found is None if reason is None else reason in found
    assert torch.equal(torch.get_rng_state(), before)


def test_a_batch_of_one_shape_keeps_each_rows_padding_as_a_chunk():
    segments = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0], [1] * 8, [1, 1, 0, 0, 0, 0, 0, 0], [0] * 8, [0] * 8])
    assert chunk_starts(segments, slots=10).diff().tolist() == [3, 4, 1, 8, 2, 6, 8, 8, 0, 0]


@pytest.mark.parametrize(
    ("rows", "slots", "longest"),
    [
        ([[1024], [900]], 0, 1024),
        ([[24, 1000], [10]], 8, 1024),
        ([[16] * 64, [16] * 64], 128, 128),
        ([[16] * 64, [16] * 63], 128, 128),
        ([[16] * 64, [300] + [16] * 45], 128, 512),
        ([[16] * 64, [16]], 128, 1024),
    ],
)
def test_many_short_chunks_get_a_short_bound_that_still_holds_each_chunk_and_the_padding(rows, slots, longest):
    info = SimpleNamespace(lengths=np.concatenate(rows), row_lengths=np.array([sum(row) for row in rows]))
    batch = SimpleNamespace(input_ids=torch.empty(2, 1024), info=info)
    assert PackedRunner.chunk_bounds(SimpleNamespace(causal=True), batch) == (slots, longest)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
def test_a_plain_heads_block_has_an_exact_loss_and_rounds_its_gradient_once(dtype, tolerance):
    products, targets = block(9, dtype)
    products[0, targets[0]] = 16  # Its probability rounds to 1 in bfloat16, and its gradient is not 0.
    exact = products.double().requires_grad_()
    each = cross_entropy(exact[:, :50], targets, reduction="none")
    scored = loss.score_plain(products, None, targets, loss.Rule(50, 1.0, None, 0.0, (), 4.0, True, False))
    torch.testing.assert_close(scored.each, each.float())
    assert torch.equal(scored.correct, exact[:, :50].argmax(dim=1) == targets)
    (gradient,) = torch.autograd.grad(4 * each.sum(), exact)
    torch.testing.assert_close(scored.gradient.double(), gradient, atol=1e-6, rtol=tolerance)


def test_a_gpus_loss_block_follows_the_size_of_the_card():
    sizes = [loss.block_logits("cuda", gigabytes * 2**30) for gigabytes in (8, 16, 64, 256)]
    assert sizes == [2**27, 2**27, 2**29, 2**30]
