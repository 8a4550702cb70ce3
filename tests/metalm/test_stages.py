"""Mixtures, stages and token budgets under a Trainer, and Lightning's ways of cutting an epoch."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import CSVLogger

import metalm
from datamodules.batching import packing
from datamodules.batching import run as planning
from tests import tiny, tiny_tasks
from tests.batches import data_module
from tests.faults import runs
from tests.faults.runs import At, Crash, Diary, assert_same_weights, crash, fit
from tests.training import Gradients, trainer

MIXTURE = {"logs": {"source": tiny.records(14), "weight": 3}, "notes": {"source": tiny.records(6, 5, 10)}}
STAGES = [{"share": 0.5}, {"share": 0.5, "weights": {"notes": 1}, "metadata": {"probability": 0}}]
METADATA = {"keys": ["title"], "probability": 0.7}
staged = partial(runs.documents, train=None, mixture=MIXTURE, stages=STAGES, metadata=METADATA)


class Tokens(L.Callback):
    def __init__(self):
        self.each, self.logged = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.each.append(batch.info.text_tokens)
        self.logged.append(int(trainer.callback_metrics.get("train/text_tokens", 0)))


def gradients(gpt2, data, *callbacks, **options):
    kept = Gradients()
    module = metalm.CausalLM(gpt2, learning_rate=1e-9, max_grad_norm=0)
    trainer(callbacks=[kept, *callbacks], limit_val_batches=0, **options).fit(module, data)
    return kept.steps


@pytest.mark.parametrize(("step", "workers"), [(4, 0), (8, 0), (12, 1)])
def test_a_crash_before_at_or_in_the_last_stage_resumes_exactly(step, workers):
    data = partial(staged, num_workers=workers)
    unbroken = fit(expected := Diary(), data=data, run_name="unbroken")
    saving = partial(metalm.Checkpoints, every_n_steps=1)
    with pytest.raises(Crash):
        fit(Diary(), saving(), At(step, crash), data=data)
    assert_same_weights(fit(diary := Diary(), saving(), data=data, seed=1), unbroken)
    assert diary.state_dict() == expected.state_dict()


def test_stages_leave_the_schedule_alone():
    fit(with_stages := Diary(), data=staged)
    fit(without := Diary(), run_name="plain")
    assert with_stages.rates == without.rates


@pytest.mark.parametrize("changes", [{"stages": None}, {"mixture": MIXTURE | {"notes": MIXTURE["logs"]}}])
def test_other_weights_or_stages_cannot_resume(changes):
    fit(data=staged, max_steps=2)
    with pytest.raises(metalm.MetalmError, match=f"Cannot resume: data.{next(iter(changes))} was"):
        fit(data=partial(staged, **changes))


def test_one_batch_and_accumulation_give_one_gradient_in_every_stage(gpt2):
    whole = gradients(gpt2, staged(batch_size=4), max_steps=4)
    torch.testing.assert_close(gradients(gpt2, staged(batch_size=1), max_steps=4, accumulate_grad_batches=4), whole)


@pytest.mark.parametrize("data", [runs.documents, staged])
@pytest.mark.parametrize("is_walked", [True, False])
def test_a_run_ends_with_the_step_that_reaches_its_tokens(data, is_walked, monkeypatch):
    monkeypatch.setattr(planning, "_ROWS_WALKED", 10_000 * is_walked)
    fit(tokens := Tokens(), diary := Diary(), data=data, max_steps=-1, max_tokens=1500)
    steps = len(tokens.each) // 2
    assert sum(tokens.each[:-2]) < 1500 <= sum(tokens.each)
    assert tokens.logged[1::2] == [sum(tokens.each[: 2 * step + 2]) for step in range(steps)]
    assert diary.validations[-1][0] == steps
    if is_walked:
        fit(by_steps := Diary(), data=data, max_steps=steps, run_name="steps")
        assert diary.rates == by_steps.rates


def test_a_budget_of_tokens_resumes_finishes_and_can_be_raised():
    budget = {"data": staged, "max_steps": -1, "max_tokens": 1500}
    unbroken = fit(run_name="unbroken", **budget)
    with pytest.raises(Crash):
        fit(metalm.Checkpoints(every_n_steps=2), At(8, crash), **budget)
    assert_same_weights(fit(seed=1, **budget), unbroken)
    fit(again := Tokens(), **budget)
    assert again.each == []
    fit(more := Tokens(), **budget | {"max_tokens": 2000})
    assert more.logged[-3] < 2000 <= more.logged[-1]


def test_named_validation_sets_are_logged_apart_and_together(gpt2):
    sets = {"news": tiny.records(5, 1), "notes": tiny.records(9, 2, 10)}

    def figures(validation):
        return trainer().validate(metalm.CausalLM(gpt2), data_module(None, validation=validation), verbose=False)[0]

    named, together = figures(sets), figures(sets["news"] + sets["notes"])
    for figure in ("loss", "tokens", "bits_per_byte"):
        assert named[f"val/{figure}"] == pytest.approx(together[f"val/{figure}"])
    for name, records in sets.items():
        assert named[f"val/{name}/loss"] == pytest.approx(figures(records)["val/loss"])


@pytest.mark.parametrize("task", tiny_tasks.TASKS)
def test_every_task_logs_its_figures_for_each_named_set(task, tmp_path):
    given = tiny_tasks.arguments(tmp_path, task)
    sets = {"a": tiny_tasks.examples(6, seed=1), "b": tiny_tasks.examples(4, seed=2)}

    def figures(validation):
        torch.manual_seed(0)
        module, data = tiny_tasks.build(given["task"], given["model"], given["data"] | {"validation": validation})
        return trainer().validate(module, data, verbose=False)[0]

    named = figures(sets)
    alone = figures({"b": sets["b"]})
    for name in (name for name in alone if name.startswith("val/b/")):
        assert named[name] == pytest.approx(alone[name.replace("/b/", "/")], nan_ok=True)
    assert named["val/a/loss"] != named["val/b/loss"]


def test_an_accumulation_scheduler_gives_the_gradient_of_the_larger_batch(gpt2):
    records = tiny.records(12)
    scheduled = gradients(
        gpt2, data_module(records, batch_size=1), GradientAccumulationScheduler({0: 4, 1: 2}), max_epochs=2
    )
    four = gradients(gpt2, data_module(records, batch_size=4), max_epochs=1)
    two = gradients(gpt2, data_module(records, batch_size=2), max_epochs=2)
    torch.testing.assert_close(scheduled[: len(four)], four)
    torch.testing.assert_close(scheduled[len(four) :], two[len(four) - len(scheduled) :])


def test_a_run_with_an_accumulation_scheduler_resumes_exactly():
    def scheduled(*callbacks, **options):
        return fit(GradientAccumulationScheduler({0: 1, 1: 3}), *callbacks, accumulate_grad_batches=1, **options)

    unbroken = scheduled(run_name="unbroken")
    with pytest.raises(Crash):
        scheduled(metalm.Checkpoints(every_n_steps=1), At(13, crash))
    assert_same_weights(scheduled(seed=1), unbroken)


def test_a_step_that_is_cut_short_is_the_mean_of_what_it_has(gpt2):
    data = partial(data_module, tiny.records(12), batch_size=2)
    cut = gradients(gpt2, data(), accumulate_grad_batches=4, limit_train_batches=5)
    torch.testing.assert_close(cut[1], gradients(gpt2, data(), max_steps=5)[4])


def test_overfitting_repeats_its_batches():
    fit(diary := Diary(), data=partial(runs.documents, metadata=METADATA), overfit_batches=2, max_steps=3)
    assert diary.batches == diary.batches[:2] * 3


def test_a_short_run_plans_only_the_epochs_that_it_needs(monkeypatch):
    plans, real = [], packing.plan_epoch
    monkeypatch.setattr(packing, "plan_epoch", lambda *arguments: plans.append(1) or real(*arguments))
    fit(max_steps=2, max_epochs=100, limit_val_batches=0, logger=False)
    assert len(plans) == 1


def test_the_datas_settings_reach_the_logger(tmp_path):
    fit(data=staged, logger=CSVLogger(tmp_path, version=0), max_steps=2)
    logged = (tmp_path / "lightning_logs/version_0/hparams.yaml").read_text()
    assert "seq_len: 64" in logged and "share: 0.5" in logged and "ferry" not in logged


class Peek(L.Callback):
    def on_train_start(self, trainer, module):
        assert len(trainer.datamodule.train_dataloader())

    on_train_epoch_end = on_train_end = on_train_start


@pytest.mark.parametrize("make", [runs.documents, staged])
def test_looking_at_the_loader_during_or_after_a_fit_moves_nothing(make):
    states = []
    for callbacks in ([], [Peek()]):
        data = make()
        runs.trainer(*callbacks, run_name=None, max_steps=30, max_tokens=1500).fit(runs.causal_lm(), data)
        if callbacks:
            next(iter(data.train_dataloader()))
        states.append(data.state_dict())
    assert states[0] == states[1]


def test_a_schedule_that_asks_for_the_loader_does_not_spoil_a_resume():
    class Asking(metalm.CausalLM):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches and len(self.trainer.datamodule.train_dataloader())
            return super().configure_optimizers()

    model = partial(Asking, config=runs.causal_lm().settings["config"], learning_rate=1e-2)
    unbroken = fit(model=model, run_name="unbroken")
    for step in (3, 9):
        with pytest.raises(Crash):
            fit(metalm.Checkpoints(every_n_steps=1), At(step, crash), model=model)
    assert_same_weights(fit(model=model, seed=1), unbroken)


def test_a_mixture_whose_settings_change_between_two_fits_starts_its_sources_again():
    data, module = staged(stages=None, seq_len=16), runs.causal_lm()
    runner = trainer(max_steps=25, callbacks=[tokens := Tokens()])
    runner.fit(module, data)
    data.seq_len = 128
    runner.fit_loop.epoch_loop.max_steps = 28
    runner.fit(module, data)
    assert (data.cursor.steps, data.cursor.text_tokens) == (28, sum(tokens.each))


def test_a_data_module_is_rebuilt_from_a_checkpoint_with_any_changes(gpt2, tmp_path):
    source = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.records())
    runner = trainer(max_steps=2)
    runner.fit(metalm.CausalLM(gpt2), metalm.MetadataDataModule(source, seq_len=32, metadata={"keys": ["url"]}))
    runner.save_checkpoint("a.ckpt")
    data = metalm.MetadataDataModule.load_from_checkpoint("a.ckpt", train=tiny.records(5), tokenizer=gpt2)
    assert (data.seq_len, data.metadata.keys) == (32, ["url"])
    assert next(iter(data.train_dataloader())) and data.cursor.steps == 1
