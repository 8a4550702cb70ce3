"""A user's subclass, and a model that the user has built."""

import csv
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import metalm
from metalm import CausalLM, Checkpoints, MetalmError
from metalm.cli.main import main
from tests import tiny, tiny_tasks
from tests.lightning_modules.runs import changed, small_data, weights_of
from tests.training import trainer


class WithProbe(CausalLM):
    def __init__(self, name_or_path: str, probe_weight: float = 0.1, width: int = 2, **settings):
        super().__init__(name_or_path, **settings)
        self.probe = nn.Linear(self.model.config.hidden_size, width)
        self.target = nn.Parameter(torch.ones(()))

    def extra_loss(self, batch):
        loss = (self.probe(self.hidden_states(batch)) - self.target).square().mean()
        self.log("probe", loss, on_step=True, on_epoch=True)
        return self.hparams.probe_weight * loss


class SavesItsArguments(CausalLM):
    def __init__(self, base, scale, token="", criterion=None):
        super().__init__(base, learning_rate=1e-2)
        self.save_hyperparameters(ignore=["token", "criterion"])
        self.scale = nn.Parameter(torch.tensor(scale))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.scale.square()


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_own_parameters_and_arguments_go_through_fit_resume_and_loading(gpt2, lora):
    def fit(name, **options):
        torch.manual_seed(0)
        module = WithProbe(gpt2, probe_weight=0.5, width=3, learning_rate=1e-2, lora=lora)
        start = module.probe.weight.detach().clone()
        saving = {"enable_checkpointing": True, "callbacks": Checkpoints(every_n_steps=2)}
        trainer(max_steps=4, run_name=name, **saving).fit(module, small_data(), **options)
        assert not torch.equal(module.probe.weight, start)
        return module

    whole = fit("whole")
    assert whole.target != 1
    resumed = fit("resumed", ckpt_path="runs/whole/checkpoints/step-00000002.ckpt")
    assert not changed(weights_of(whole), resumed)
    loaded = WithProbe.load_from_checkpoint("runs/whole/checkpoints/step-00000004.ckpt")
    assert (loaded.hparams.probe_weight, loaded.hparams.width, loaded.hparams.learning_rate) == (0.5, 3, 1e-2)
    assert not changed(weights_of(whole), loaded)
    task_alone = CausalLM.load_from_checkpoint("runs/whole/checkpoints/step-00000004.ckpt")
    assert not changed(weights_of(whole), task_alone)


def test_the_extra_term_has_the_gradient_of_a_plain_sum(gpt2):
    module = WithProbe(gpt2, probe_weight=0.5, optimizer=torch.optim.SGD, learning_rate=1.0, max_grad_norm=0)
    module.hparams.update(warmup_steps=0, weight_decay=0)
    data = small_data(train=tiny.records(1), rows="longest", tokenizer=gpt2, seq_len=128)
    ids = next(iter(data.train_dataloader()))
    ids = ids.input_ids[:1]
    plain = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    seen = []
    module.extra_loss = lambda batch: 0.5 * (seen.append(1) or module.hidden_states(batch)[0, :3].square().mean())
    trainer(max_steps=1, limit_val_batches=0).fit(module, data)
    length = int(next(iter(data.train_dataloader())).segment_ids[0].count_nonzero())
    output = plain(ids[:, :length], labels=ids[:, :length], output_hidden_states=True)
    (output.loss + 0.5 * output.hidden_states[-1][0, :3].square().mean()).backward()
    assert seen == [1]
    for name, weight in plain.named_parameters():
        torch.testing.assert_close(module.model.get_parameter(name), weight - weight.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("task", tiny_tasks.TASKS)
def test_every_task_gives_its_hidden_states_to_an_extra_term(task, tmp_path):
    settings = tiny_tasks.arguments(tmp_path, task)

    class Probed(getattr(metalm, settings["task"][0])):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.probe = nn.Linear(32, 1)

        def extra_loss(self, batch):
            return self.probe(self.hidden_states(batch)).square().mean()

    module = Probed(**settings["model"])
    before = weights_of(module)
    trainer(max_steps=1, limit_val_batches=0).fit(module, tiny_tasks.build(**settings)[1])
    assert {"probe.weight", "probe.bias"} <= changed(before, module)


@pytest.mark.parametrize("kind", [metalm.Trainer, L.Trainer])
def test_save_hyperparameters_and_a_training_step_of_ones_own(gpt2, kind):
    module = SavesItsArguments(gpt2, 2.0, token="a secret", criterion=nn.MSELoss())
    run = trainer(kind, max_steps=2)
    run.fit(module, small_data())
    run.save_checkpoint("last.ckpt")
    assert module.scale < 2
    assert b"a secret" not in Path("last.ckpt").read_bytes()
    with pytest.raises(MetalmError, match="lacks the argument 'criterion'"):
        SavesItsArguments.load_from_checkpoint("last.ckpt")
    loaded = SavesItsArguments.load_from_checkpoint("last.ckpt", criterion=None)
    assert loaded.hparams.scale == 2.0
    assert not changed(weights_of(module), loaded)


@pytest.mark.slow
def test_a_subclass_is_configured_on_the_command_line(gpt2, tmp_path):
    train = tiny.write_jsonl(tmp_path / "train.jsonl", tiny.records())
    flags = f"--model.name_or_path {gpt2} --model.width 5 --model.learning_rate 0.01 --data.train {train}"
    run = "--data.seq_len 64 --trainer.max_steps 1 --trainer.run_name probe --trainer.accelerator cpu"
    main(["fit", "--model", f"{__name__}.WithProbe", *flags.split(), *run.split()])
    loaded = WithProbe.load_from_checkpoint("runs/probe/checkpoints/step-00000001.ckpt")
    assert (loaded.probe.out_features, loaded.learning_rate) == (5, 0.01)


def test_a_built_model_trains_in_place_as_one_loaded_by_name(gpt2):
    built = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    by_name, module = CausalLM(gpt2, learning_rate=1e-2), CausalLM(built, learning_rate=1e-2)
    for each in (by_name, module):
        trainer(max_steps=2).fit(each, small_data())
    assert module.model is built
    assert not changed(weights_of(by_name), module)


def test_a_model_built_from_a_config_keeps_its_frozen_weights_and_loads_from_its_checkpoint():
    config = transformers.AutoConfig.for_model("llama", vocab_size=len(tiny.tokenizer()), **tiny.CONFIGS["llama"])
    built = transformers.AutoModelForCausalLM.from_config(config)
    built.model.layers[0].requires_grad_(False)
    module = CausalLM(built, learning_rate=1e-2)
    before = weights_of(module)
    run = trainer(max_steps=2)
    run.fit(module, small_data(tokenizer=tiny.tokenizer()))
    assert changed(before, module) == {name for name in before if ".layers.0." not in name}
    run.save_checkpoint("last.ckpt")
    loaded = CausalLM.load_from_checkpoint("last.ckpt")
    assert not changed(weights_of(module), loaded)
    loaded.export("export")
    assert not changed(weights_of(built), transformers.AutoModelForCausalLM.from_pretrained("export"))


def test_a_built_model_for_another_task_is_refused(gpt2):
    with pytest.raises(MetalmError, match="Build it with AutoModelForCausalLM"):
        CausalLM(transformers.AutoModel.from_pretrained(gpt2))


def test_a_layer_that_the_config_does_not_describe_is_not_lost_in_silence(gpt2):
    module = CausalLM(gpt2)
    module.model.transformer.ln_f = nn.Sequential(module.model.transformer.ln_f, nn.Linear(32, 32))
    trainer(max_steps=1).fit(module, small_data())
    with pytest.raises(MetalmError, match=r"transformer\.ln_f\..* is not what its config describes"):
        module.export("export")


def test_hooks_need_no_call_to_super(gpt2):
    called = []
    hooks = ["setup", "configure_callbacks", "on_train_batch_end", "on_validation_epoch_end", "on_save_checkpoint"]
    noting = {name: lambda *_, name=name, **__: called.append(name) for name in hooks}
    kind = type("Overriding", (type("Mixin", (), noting), CausalLM), {})
    run = trainer(max_steps=1)
    run.fit(kind(gpt2), small_data())
    run.save_checkpoint("last.ckpt")
    assert sorted(called) == sorted(hooks)
    assert {"train/loss", "val/loss"} <= set(run.callback_metrics)
    assert not changed(weights_of(run.lightning_module), kind.load_from_checkpoint("last.ckpt"))


def test_a_hook_that_calls_super_runs_ours_once(gpt2):
    class Calling(CausalLM):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            super().on_train_batch_end(outputs, batch, batch_idx)

    run = trainer(max_steps=1, limit_val_batches=0, logger=CSVLogger("logs"))
    run.fit(Calling(gpt2), small_data())
    with open(f"{run.logger.log_dir}/metrics.csv") as file:
        assert sum(bool(row["train/learning_rate"]) for row in csv.DictReader(file)) == 1


def test_steps_of_ones_own_log_no_figures_of_ours_and_a_teacher_stays_in_eval_mode(gpt2):
    class Student(CausalLM):
        def __init__(self, name_or_path):
            super().__init__(name_or_path)
            self.teacher = transformers.AutoModelForCausalLM.from_pretrained(name_or_path).requires_grad_(False)

        def configure_model(self):
            self.scale = getattr(self, "scale", nn.Parameter(torch.ones(())))

        def training_step(self, batch, batch_idx):
            assert self.model.training and not self.teacher.training
            return (self.model(batch.input_ids).logits - 2 * self.scale * self.teacher(batch.input_ids).logits).std()

        def validation_step(self, batch, batch_idx):
            self.log("gap", 1.0, batch_size=1)

    run = trainer(max_steps=1)
    run.fit(Student(gpt2), small_data())
    assert "gap" in run.callback_metrics
    assert not {"train/loss", "val/loss"} & set(run.callback_metrics)
    run.save_checkpoint("last.ckpt")
    assert Student.load_from_checkpoint("last.ckpt").scale < 1


@pytest.mark.parametrize("task", tiny_tasks.TASKS)
@pytest.mark.parametrize(("examples", "limit"), [(5, None), (8, 5)], ids=["short epoch", "limited"])
def test_the_extra_term_weighs_the_same_in_a_short_last_step(task, examples, limit, tmp_path):
    settings = tiny_tasks.arguments(
        tmp_path, task, train=tiny_tasks.examples(examples), batch_size=1, rows="max_length"
    )
    gradients = []

    class Pulled(getattr(metalm, settings["task"][0])):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.offset = nn.Parameter(torch.zeros(()))

        def extra_loss(self, batch):
            return 3 * self.offset

        def on_before_optimizer_step(self, optimizer):
            gradients.append(self.offset.grad.item())

    run = trainer(max_epochs=1, accumulate_grad_batches=4, limit_train_batches=limit, limit_val_batches=0)
    run.fit(Pulled(**settings["model"]), tiny_tasks.build(**settings)[1])
    assert gradients == pytest.approx([3, 3])


def test_an_argument_named_as_a_secret_is_kept_in_memory_alone(gpt2):
    class Notifying(CausalLM):
        def __init__(self, api_token, **settings):
            super().__init__(**settings)

    module = Notifying("a secret", name_or_path=gpt2)
    run = trainer(max_steps=1)
    run.fit(module, small_data())
    run.save_checkpoint("last.ckpt")
    assert module.hparams.api_token == "a secret"
    with pytest.raises(MetalmError, match="lacks the argument 'api_token'"):
        Notifying.load_from_checkpoint("last.ckpt")
    assert Notifying.load_from_checkpoint("last.ckpt", api_token="renewed").hparams.api_token == "renewed"


def test_a_secret_is_not_replaced_by_its_default_in_silence(gpt2):
    class Asking(CausalLM):
        def __init__(self, answer_token="Yes", **settings):
            super().__init__(**settings)

    for answer in ("Yes", "Oui"):
        run = trainer(max_steps=1, limit_val_batches=0)
        run.fit(Asking(answer, name_or_path=gpt2), small_data())
        run.save_checkpoint(f"{answer}.ckpt")
    assert Asking.load_from_checkpoint("Yes.ckpt").hparams.answer_token == "Yes"
    with pytest.raises(MetalmError, match="lacks the argument 'answer_token'"):
        Asking.load_from_checkpoint("Oui.ckpt")
    assert Asking.load_from_checkpoint("Oui.ckpt", answer_token="Oui").hparams.answer_token == "Oui"


def test_each_constructor_gives_its_arguments_to_its_own_module(gpt2):
    class Student(WithProbe):
        def __init__(self, name_or_path, temperature=2.0):
            teacher = CausalLM(name_or_path)
            super().__init__(name_or_path, probe_weight=0.9)
            self.teacher = teacher

    student = Student(gpt2)
    assert (student.hparams.temperature, student.hparams.probe_weight, student.hparams.width) == (2.0, 0.9, 2)
    assert student.teacher.hparams == CausalLM(gpt2).hparams


def test_a_constructor_whose_arguments_would_be_lost_is_refused(gpt2):
    class ByName(CausalLM):
        def __init__(self, name_or_path, strength=1.0):
            CausalLM.__init__(self, name_or_path)

    with pytest.raises(MetalmError, match=r"arguments of ByName cannot be saved.*super\(\)"):
        ByName(gpt2, strength=2.0)
