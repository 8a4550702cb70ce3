"""The loss alone, and the machine's matrix-product rate."""

import statistics

import psutil
import torch

from benchmarks.suite.measure import Bench, Result, now, peak
from lightning_modules.loss import Head, head_loss
from lightning_modules.models.cpu_kernels import matmul

_TOKENS, _VOCABULARY, _WIDTH = 4096, 128_000, 256


def loss(bench: Bench, chunked: bool) -> Result:
    """The memory is what the pass needs beyond the head's weights and their gradient."""
    layer = torch.nn.Linear(_WIDTH, _VOCABULARY, bias=False, device=bench.device)
    hidden = torch.randn(_TOKENS, _WIDTH, device=bench.device, requires_grad=True)
    labels = torch.randint(_VOCABULARY, (_TOKENS,), device=bench.device)
    before = torch.cuda.memory_allocated() if bench.device == "cuda" else psutil.Process().memory_info().rss
    for rows in (8, _TOKENS):  # The first is a warm-up.
        layer.zero_grad()
        start = now(bench)
        if chunked:
            head_loss(hidden[:rows], Head(layer), labels[:rows]).total.backward()
        else:
            torch.nn.functional.cross_entropy(layer(hidden[:rows]), labels[:rows], reduction="sum").backward()
    return Result(_TOKENS / (now(bench) - start), peak(bench) - before - layer.weight.nbytes)


def matrix_product(bench: Bench, by_onednn: bool = False) -> Result:
    """GFLOP/s of large products, kept up for as long as a training step takes on a CPU."""
    torch.set_float32_matmul_precision("high" if bench.device == "cuda" else "highest")
    size, dtype = (
        8192 if bench.device == "cuda" else 2048,
        torch.bfloat16 if "bf16" in bench.precision else torch.float32,
    )
    matrix, seconds = torch.randn(size, size, device=bench.device, dtype=dtype), []
    multiply = matmul if by_onednn and bench.device == "cpu" else torch.mm
    while sum(seconds[1:]) < 10:
        start = now(bench)
        multiply(matrix, matrix)
        seconds.append(now(bench) - start)
    rates = [2 * size**3 / taken / 1e9 for taken in (statistics.mean(seconds[1:]), min(seconds))]
    return Result(rates[0], remark=f"{rates[1]:,.0f} at best")
