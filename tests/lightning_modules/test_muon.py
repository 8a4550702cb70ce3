import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import metalm
from lightning_modules.optimizers import Muon, decay_groups, muon_groups, orthogonalise
from tests import tiny, tiny_tasks
from tests.batches import data_module
from tests.training import trainer


def plain_newton_schulz(matrix):
    """On the singular values, where the iteration is a scalar polynomial."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize(("shape", "tolerance"), [((3, 5, 9), 1e-4), ((2, 2, 9, 5), 1e-4), ((1, 256, 300), 2e-2)])
def test_each_matrix_of_a_batch_is_orthogonalised_alone(shape, tolerance):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-9
    expected = torch.stack([plain_newton_schulz(matrix) for matrix in matrices.flatten(0, -3)]).reshape(shape)
    torch.testing.assert_close(orthogonalise(matrices).float(), expected, atol=tolerance, rtol=0)
    assert not orthogonalise(torch.zeros(shape)).any()


def test_hidden_matrices_follow_a_plain_muon_and_the_rest_torchs_adamw():
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(shape)) for shape in [(4, 6), (4, 6), (6, 4), (7, 4)]]
    *matrices, embedding = plain = copy.deepcopy(ours)
    groups = [{"params": ours[:3], "muon": True, "weight_decay": 0.1}, {"params": ours[3:], "muon": False}]
    optimizer = Muon(groups, lr=0.01, betas=(0.9, 0.95))
    adamw = torch.optim.AdamW([embedding], lr=0.01, betas=(0.9, 0.95), weight_decay=0)
    sums = [torch.zeros_like(matrix) for matrix in matrices]
    for _ in range(5):
        for own, other in zip(ours, plain, strict=True):
            own.grad = other.grad = torch.randn_like(own)
        optimizer.step()
        adamw.step()
        for matrix, total in zip(matrices, sums, strict=True):
            total.mul_(0.95).add_(matrix.grad)
            update = plain_newton_schulz(matrix.grad + 0.95 * total) * 0.2 * 6**0.5
            matrix.data = matrix.data * (1 - 0.01 * 0.1) - 0.01 * update
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=0)


def hidden_names(model):
    groups = muon_groups(model, decay_groups(model, 0.1))
    hidden = {id(weight) for group in groups if group["muon"] for weight in group["params"]}
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))
    names = [name.removesuffix(".weight") for name, weight in model.named_parameters() if id(weight) in hidden]
    return {name.rpartition(".")[2] for name in names}


def test_embeddings_heads_and_vectors_are_left_to_adamw(gpt2):
    assert hidden_names(metalm.CausalLM(gpt2, config={"tie_word_embeddings": False}, pretrained=False).model) == {
        "c_attn",
        "c_proj",
        "c_fc",
    }
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    mixture = hidden_names(metalm.CausalLM(config={"model_type": "mixtral"} | sizes | heads).model)
    assert mixture >= {"q_proj"}
    assert mixture & {"gate_up_proj", "w1"}  # transformers 5 stacks the experts.
    assert not mixture & {"lm_head", "embed_tokens"}


@pytest.mark.parametrize("task", ["causal_lm", *tiny_tasks.TASKS])
def test_every_task_trains_every_weight_and_resumes_exactly(task, gpt2, tmp_path):
    arguments = None if task == "causal_lm" else tiny_tasks.arguments(tmp_path, task)

    def build():
        settings = {"optimizer": "muon", "learning_rate": 1e-2}
        if arguments is None:
            return metalm.CausalLM(gpt2, **settings), data_module(tiny.records(8), ["url"])
        return tiny_tasks.build(arguments["task"], arguments["model"] | settings, arguments["data"])

    whole, data = build()
    before = copy.deepcopy(dict(whole.model.base_model.named_parameters()))
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer(callbacks=[saver], enable_checkpointing=True, max_steps=4, limit_val_batches=0).fit(whole, data)
    after = dict(whole.model.base_model.named_parameters())
    assert not [name for name, weight in before.items() if weight.ndim == 2 and torch.equal(weight, after[name])]
    resumed, data = build()
    trainer(max_steps=4, limit_val_batches=0).fit(resumed, data, ckpt_path="step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
