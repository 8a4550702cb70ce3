import lightning as L
import pytest
import torch

from datamodules.batches import Kind
from lightning_modules.metrics import LanguageModelMetrics
from lightning_modules.optimizers import Schedule, decay_groups
from metalm import CausalLM
from tests import tiny
from tests.batches import data_module, epoch_batches
from tests.training import trainer


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 1, 2 / 3, 1 / 3]),
        ("inverse_sqrt", [0.5, 1, (2 / 3) ** 0.5, 0.5**0.5, 0.4**0.5, (1 / 3) ** 0.5]),
    ],
)
def test_schedules(name, expected):
    schedule = Schedule(name, total=6, warmup=2, floor=0, decay_fraction=0.5)
    assert [schedule.factor(step) for step in range(6)] == pytest.approx(expected, abs=1e-6)


def test_only_matrices_decay(gpt2):
    model = CausalLM(gpt2).model
    decayed, spared = decay_groups(model, 0.1)
    names = {id(weight): name for name, weight in model.named_parameters()}
    assert {names[id(weight)].split(".")[-2] for weight in decayed["params"]} == {"c_attn", "c_proj", "c_fc"}
    assert (decayed["weight_decay"], spared["weight_decay"]) == (0.1, 0)
    assert len(decayed["params"]) + len(spared["params"]) == len(names)


def test_perplexity_weights_tokens_not_batches():
    metric = LanguageModelMetrics()
    metric.update(torch.tensor([4.0, 99.0]), torch.tensor([True, False]), torch.tensor([1]))
    metric.update(torch.ones(9), torch.ones(9, dtype=torch.bool), torch.tensor([1]))
    assert metric.compute()["perplexity"] == pytest.approx(3.669297)  # exp(1.3), not exp(2.5)


class Steps(L.Callback):
    def __init__(self):
        self.rates, self.norms, self.prefixes = [], [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        self.prefixes.append(bool((batch.kinds == Kind.PREFIX).any()))

    def on_train_batch_end(self, trainer, module, *_):
        self.norms.append(torch.nn.utils.get_total_norm([weight.grad for weight in module.parameters()]).item())


def test_the_schedule_spans_epochs_of_different_length_and_gradients_are_clipped(gpt2):
    data = data_module(tiny.records(20, max_words=5), ["url"], {"probability": 0.5}, batch_size=1)
    assert len({len(epoch_batches(data, epoch)) for epoch in range(4)}) > 1
    run = trainer(max_epochs=4, callbacks=(seen := Steps()))
    run.fit(CausalLM(gpt2, learning_rate=1e-3, warmup_steps=0, max_grad_norm=0.01), data)
    steps = len(seen.rates)
    assert steps == sum(len(epoch_batches(data, epoch)) for epoch in range(4))
    assert seen.rates == pytest.approx([1e-3 * (1 - step / steps) for step in range(steps)])
    assert seen.norms == pytest.approx([0.01] * steps, rel=1e-3)
    assert run.optimizers[0].defaults["fused"]


def test_the_cooldown_starts_on_the_exact_step_with_prefetching_workers(gpt2):
    data = data_module(tiny.records(8), ["title"], {"cooldown": 0.25}, num_workers=1)
    trainer(max_steps=12, callbacks=(seen := Steps())).fit(CausalLM(gpt2), data)
    assert seen.prefixes == [True] * 9 + [False] * 3


def test_the_stock_trainer_reaches_the_same_weights(gpt2):
    ours, stock = CausalLM(gpt2), CausalLM(gpt2)
    trainer(max_epochs=2).fit(ours, data_module(tiny.records(8), ["url"], {"probability": 0.5}))
    trainer(L.Trainer, max_epochs=2).fit(stock, data_module(tiny.records(8), ["url"], {"probability": 0.5}))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)
