import pytest
import torch

from lightning_modules.attention.chunks import Chunks, _dropped, attend_in_bands, one_by_one


@pytest.fixture(autouse=True)
def _narrow_bands(monkeypatch):
    monkeypatch.setattr("lightning_modules.attention.chunks.BAND", 4)


def assert_same_with_gradients(outputs, inputs):
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), inputs, retain_graph=True) for out in outputs))


@pytest.mark.parametrize("key_heads", [6, 2, 1])
@pytest.mark.parametrize("causal", [True, False])
def test_it_equals_torchs_attention_on_each_chunk(causal, key_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(20, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (6, key_heads, key_heads)]
    chunks = Chunks.of([11, 1, 8], causal, torch.device("cpu"))
    banded = attend_in_bands(*inputs, chunks.lengths, causal, 0.3, 0.0)
    assert_same_with_gradients([banded, one_by_one(*inputs, chunks, 0.3, 0.0, None)], inputs)


@pytest.mark.parametrize("causal", [True, False])
def test_it_equals_plain_attention_with_the_same_weights_dropped(causal):
    torch.manual_seed(0)
    query, key, value = inputs = torch.randn(3, 2, 11, 11, dtype=torch.float64, requires_grad=True)

    def attend(value):
        torch.manual_seed(1)
        by_token = (tensor.transpose(0, 1) for tensor in (query, key, value))
        return attend_in_bands(*by_token, [11], causal, 0.3, 0.25).transpose(0, 1)

    # With the identity as its values, attention gives back its weights.
    kept = attend(torch.eye(11, dtype=torch.float64).expand(2, 11, 11)) > 0
    scores = 0.3 * query @ key.mT + (torch.full((11, 11), -torch.inf).triu(1) if causal else 0)
    assert_same_with_gradients([attend(value), (scores.softmax(dim=2) * kept / 0.75) @ value], inputs)


def test_it_drops_the_share_that_it_is_asked_to():
    torch.manual_seed(0)
    dropped = _dropped(torch.Size([100_000, 4]), 0.1).float()
    assert dropped.mean(dim=0).tolist() == pytest.approx([0.1] * 4, abs=0.004)
