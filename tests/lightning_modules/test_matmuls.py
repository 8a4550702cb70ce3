import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

from datamodules.batches import IGNORE
from lightning_modules.loss import Head, head_loss, logits_loss
from lightning_modules.models import cpu_kernels
from metalm import CausalLM
from tests import tiny
from tests.batches import data_module
from tests.training import trainer

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def shapes(monkeypatch):
    """Takes oneDNN on any processor, and collects the shapes of its matmuls."""
    seen = []
    product = cpu_kernels.matmul

    def noting(left, right, bias=None):
        seen.append((*left.shape, right.shape[1]))
        return product(left, right, bias)

    torch.manual_seed(0)
    monkeypatch.setattr(cpu_kernels, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu_kernels, "matmul", noting)
    return seen


def rerouted(plain):
    cpu_kernels.reroute_linear_layers(layer := copy.deepcopy(plain))
    return layer


def output_and_gradients(layer, hidden):
    output = layer(hidden).add_(1)  # Some models add their residual in place.
    trained = [tensor for tensor in (hidden, *layer.parameters()) if tensor.requires_grad]
    return [output, *torch.autograd.grad(output.sin().sum(), trained)]


@pytest.mark.parametrize("tokens", [(128,), (3, 67), (2, 5, 131)])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(70, 200),
        lambda: nn.Linear(70, 64, bias=False),
        lambda: nn.Linear(70, 64).requires_grad_(False),
        lambda: Conv1D(200, 70),
    ],
)
def test_a_layer_gives_its_own_output_and_gradients(build, tokens, shapes):
    plain = build()
    hidden = torch.randn(*tokens, 90)[..., :70].requires_grad_()
    ours = output_and_gradients(rerouted(plain), hidden)
    assert len(shapes) == 2 + plain.weight.requires_grad
    torch.testing.assert_close(ours, output_and_gradients(plain, hidden), **CLOSE)


def test_a_gradient_of_a_gradient_is_right():
    def penalty_gradient(layer):
        (slope,) = torch.autograd.grad(layer(hidden).sin().sum(), hidden, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    plain = nn.Linear(64, 64)
    hidden = torch.randn(130, 64, requires_grad=True)
    torch.testing.assert_close(penalty_gradient(rerouted(plain)), penalty_gradient(plain), **CLOSE)


def test_batches_of_many_sizes_share_a_few_kernels(shapes):
    layer = rerouted(nn.Linear(64, 64))
    for tokens in range(1025, 2049, 7):
        assert len(layer(torch.zeros(tokens, 64))) == tokens
    assert len(set(shapes)) == 8


def test_a_bias_that_is_a_view_is_read_as_one():
    plain = nn.Linear(64, 64)
    plain.bias = nn.Parameter(torch.randn(64, 2)[:, 0])
    hidden = torch.randn(128, 64)
    expected = plain(hidden)
    cpu_kernels.reroute_linear_layers(plain)
    torch.testing.assert_close(plain(hidden), expected, **CLOSE)


def test_an_input_of_the_wrong_width_is_an_error():
    with pytest.raises(RuntimeError):
        rerouted(nn.Linear(64, 64))(torch.zeros(128, 65))


def test_torchs_other_ways_to_run_a_layer_get_its_own_code(shapes, monkeypatch):
    plain = nn.Linear(64, 64)
    layer = rerouted(plain)
    hidden = torch.randn(128, 64)
    with FlopCounterMode(display=False) as counter:
        layer(hidden)
    assert counter.get_total_flops() == 2 * 128 * 64 * 64
    with torch.autocast("cpu"):
        assert layer(hidden).dtype == torch.bfloat16
    assert torch.equal(torch.func.vmap(layer)(hidden[None]), torch.func.vmap(plain)(hidden[None]))
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(hidden), plain(hidden))
    assert copy.deepcopy(layer).double()(hidden.double()).dtype == torch.float64
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert torch.equal(layer(hidden), plain(hidden))
    assert not shapes


@pytest.mark.parametrize(("vocabulary", "smoothing"), [(100, 0.0), (4097, 0.1), (9000, 0.0)])
def test_the_loss_is_that_of_full_logits(vocabulary, smoothing, shapes):
    layer = nn.Linear(64, vocabulary)
    hidden = torch.randn(2, 350, 64, requires_grad=True)
    labels = layer(hidden).argmax(dim=2).where(torch.rand(2, 350) < 0.5, 7)
    labels[:, ::9] = IGNORE

    def with_gradients(losses):
        return [*losses, *torch.autograd.grad(losses.total, [hidden, *layer.parameters()])]

    ours = with_gradients(head_loss(hidden, Head(layer), labels, smoothing))
    assert shapes
    torch.testing.assert_close(ours, with_gradients(logits_loss(layer(hidden), labels, smoothing)), **CLOSE)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("gpt2", {}), ("llama", {"activation_checkpointing": True}), ("llama", {"lora": {"rank": 8}})],
)
def test_a_fit_repeats_exactly_and_ends_with_the_weights_of_one_by_mkl(family, settings, shapes, tmp_path, monkeypatch):
    folder = tiny.save_causal_lm(tmp_path / family, family)
    monkeypatch.setattr(cpu_kernels, "_LEAST_ROWS", 2)
    monkeypatch.setattr(cpu_kernels, "_LEAST_WIDTH", 2)

    def weights():
        torch.manual_seed(0)
        module = CausalLM(folder, learning_rate=0.1, optimizer=torch.optim.SGD, **settings)
        trainer(max_steps=3).fit(module, data_module(tiny.records()))
        assert not any("forward" in vars(layer) for layer in module.modules() if type(layer) in (nn.Linear, Conv1D))
        return module.state_dict()

    fast = weights()
    assert len(shapes) > 60
    torch.testing.assert_close(fast, weights(), atol=0, rtol=0)
    monkeypatch.setattr(cpu_kernels, "onednn_is_faster", lambda: False)
    torch.testing.assert_close(fast, weights(), atol=1e-6, rtol=0)
