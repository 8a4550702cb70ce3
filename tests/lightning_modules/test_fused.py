import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_modules.models import cpu_kernels
from metalm import CausalLM
from tests import tiny
from tests.batches import data_module
from tests.training import trainer

IDS = torch.arange(24).view(2, 12)


def models(family="llama"):
    """transformers' own model, and a fused copy."""
    torch.manual_seed(0)
    settings = tiny.CONFIGS["llama"] | {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings, initializer_range=0.2))
    for weight in plain.parameters():
        if weight.ndim == 1:
            torch.nn.init.normal_(weight)
    cpu_kernels.fuse_llama_layers(ours := copy.deepcopy(plain))
    return plain, ours


def loss_and_gradients(model):
    loss = model(IDS, labels=IDS).loss
    return [loss, *torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])]


def kept_bytes(model):
    sizes = {}

    def keep(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.base_model(IDS)
    return sum(sizes.values())


@pytest.mark.parametrize("family", cpu_kernels._FAMILIES)
def test_the_loss_and_the_gradients_are_transformers_own_and_less_is_kept(family):
    plain, ours = models(family.lower())
    torch.testing.assert_close(loss_and_gradients(ours), loss_and_gradients(plain), atol=2e-5, rtol=1e-4)
    assert kept_bytes(ours) < kept_bytes(plain)


def test_the_backward_pass_of_an_mlp_allocates_only_its_two_wide_gradients():
    mlp = models()[1].model.layers[0].mlp
    tokens = 7
    output = mlp(torch.randn(1, tokens, mlp.hidden_size)).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        output.backward()
    events = profile.profiler.kineto_results.events()
    assert [event.nbytes() for event in events].count(4 * tokens * mlp.intermediate_size) == 2


@pytest.mark.parametrize("small", [0.0, 1e-30, 1e-9])
def test_a_norm_weight_near_zero_gets_the_right_gradient(small):
    both = models()
    for model in both:
        model.model.norm.weight.data[3] = small
    torch.testing.assert_close(*map(loss_and_gradients, both), atol=2e-5, rtol=1e-4)


def test_a_hook_on_a_fused_layer_is_still_called():
    both = models()
    for model in both:
        model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, inputs, output: -output)
    torch.testing.assert_close(*map(loss_and_gradients, both), atol=2e-5, rtol=1e-4)


def test_a_copy_uses_its_own_weights():
    plain, ours = models()
    other = copy.deepcopy(ours)
    ours.model.norm.weight.data.zero_()
    torch.testing.assert_close(other(IDS).logits, plain(IDS).logits)


def test_a_fit_ends_with_the_weights_of_one_without_the_fast_paths(tmp_path, monkeypatch):
    folder = tiny.save_causal_lm(tmp_path / "llama", "llama")

    def weights():
        module = CausalLM(folder, learning_rate=1e-3)
        trainer(max_steps=3, accumulate_grad_batches=2).fit(module, data_module(tiny.records()))
        return module.state_dict()

    with monkeypatch.context() as patch:
        patch.setattr("lightning_modules.attention.chunks._bands_are_faster", lambda *_: True)
        fast = weights()
    fast_paths = (
        "models.opening.fuse_llama_layers",
        "optimizers.allocate_state",
        "base.TaskModule.on_train_batch_start",
    )
    for name in fast_paths:
        monkeypatch.setattr(f"lightning_modules.{name}", lambda *_: None)
    torch.testing.assert_close(fast, weights(), atol=1e-5, rtol=0)
