"""A module whose blocks get their weights late is the module that it would have been."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from lightning_modules.models.deferred import deferring
from metalm import CausalLM
from tests import tiny
from tests.batches import data_module
from tests.training import trainer


def block_bytes(module):
    blocks = getattr(module.model.base_model, "layers", None) or module.model.base_model.h
    return sum(weight.untyped_storage().nbytes() for weight in blocks.parameters())


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_a_pretrained_model_holds_no_block_until_it_is_used_and_then_is_the_same(name, tmp_path):
    folder = tiny.save_causal_lm(tmp_path / "float32", name)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False).save_pretrained(folder)
    data = data_module(tiny.records())
    plain = CausalLM(folder)
    with deferring():
        late = CausalLM(folder)
    for module in (plain, late):
        module.prepare(data.describe())
    assert block_bytes(late) < 200
    assert late.runner.isolates and late.runner.per_chunk == plain.runner.per_chunk and late._head is not None
    batch = next(iter(data.train_dataloader()))
    assert torch.equal(late(batch).each, plain(batch).each)
    torch.testing.assert_close(late.state_dict(), plain.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(dict(late.named_buffers()), dict(plain.named_buffers()), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_new_model_is_initialised_as_transformers_would_with_other_values_in_each_block(name):
    config = {"model_type": name, **tiny.CONFIGS[name], "vocab_size": 384, "bos_token_id": 0, "eos_token_id": 0}
    plain = CausalLM(config=config)
    with deferring():
        late = CausalLM(config=config)
    assert block_bytes(late) < 200
    state = late.state_dict()
    for path, weight in plain.state_dict().items():
        assert state[path].std().item() == pytest.approx(weight.std().item(), rel=0.15), path
        assert state[path].mean().item() == pytest.approx(weight.mean().item(), abs=0.005), path
        if ".0." in path and weight.ndim == 2:
            assert not torch.equal(state[path], state[path.replace(".0.", ".1.")])
    torch.testing.assert_close(dict(late.named_buffers()), dict(plain.named_buffers()), atol=0, rtol=0)
    assert len(list(late.parameters())) == len(list(plain.parameters()))


def test_it_trains_on_one_device_too(gpt2):
    with deferring():
        late = CausalLM(gpt2)
    plain = CausalLM(gpt2)
    for module in (plain, late):
        trainer(max_steps=1, limit_val_batches=0).fit(module, data_module(tiny.records()))
    torch.testing.assert_close(late.state_dict(), plain.state_dict())
