"""Any optimizer and scheduler, from Python and from YAML."""

import functools
from pathlib import Path

import pytest
import torch
import yaml
from torch.optim import SGD, Adam, lr_scheduler

from metalm import CausalLM, Checkpoints, MetalmError
from metalm.cli.main import main
from metalm.run_config import RunConfig
from tests import tiny
from tests.lightning_modules.runs import Seen, changed, small_data, weights_of
from tests.training import trainer

MOMENTUM = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "momentum": 0.9}}
HALVING = {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 1, "gamma": 0.5}}
STEP_LR = functools.partial(lr_scheduler.StepLR, step_size=1, gamma=0.5)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (MOMENTUM, HALVING),
        (functools.partial(SGD, lr=0.1, momentum=0.9), STEP_LR),
        (lambda weights: SGD(weights, lr=0.1, momentum=0.9), lambda optimizer: STEP_LR(optimizer)),
    ],
    ids=["mapping", "partial", "function"],
)
def test_they_are_used_and_resumed(gpt2, optimizer, scheduler):
    def fit(name, **options):
        module = CausalLM(gpt2, optimizer=optimizer, lr_scheduler=scheduler, lr_scheduler_interval="step")
        seen = Seen()
        run = trainer(max_steps=3, run_name=name, enable_checkpointing=True, callbacks=[seen, Checkpoints(2)])
        run.fit(module, small_data(), **options)
        assert type(run.optimizers[0]) is SGD
        assert run.optimizers[0].defaults["momentum"] == 0.9
        return module, seen.rates

    whole, rates = fit("whole")
    assert rates == [0.1, 0.05, 0.025]
    resumed, rates = fit("resumed", ckpt_path="runs/whole/checkpoints/step-00000002.ckpt")
    assert rates == [0.025]
    assert not changed(weights_of(whole), resumed)
    assert not changed(weights_of(whole), CausalLM.load_from_checkpoint("runs/whole/checkpoints/step-00000003.ckpt"))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["model", "top", "flags"])
def test_a_config_names_them_as_lightning_cli_does(gpt2, tmp_path, where):
    train = tiny.write_jsonl(tmp_path / "train.jsonl", tiny.records())
    pair = {"optimizer": MOMENTUM, "lr_scheduler": HALVING}
    config = {
        "model": {"name_or_path": gpt2, "lr_scheduler_interval": "step"} | (pair if where == "model" else {}),
        "data": {"train": train, "seq_len": 64},
        "trainer": {"max_steps": 2, "run_name": "own", "accelerator": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config | (pair if where == "top" else {})))
    flags = "--optimizer torch.optim.SGD --optimizer.lr 0.1 --optimizer.momentum 0.9"
    flags += " --lr_scheduler StepLR --lr_scheduler.step_size 1 --lr_scheduler.gamma 0.5"
    main(["fit", "--config", "run.yaml", *(flags.split() if where == "flags" else ())])
    main(["fit", "--config", "runs/own/config.yaml", "--trainer.max_steps", "3"])
    checkpoint = torch.load("runs/own/checkpoints/step-00000003.ckpt", weights_only=True)
    group = checkpoint["optimizer_states"][0]["param_groups"][0]
    assert (group["lr"], group["momentum"]) == (0.0125, 0.9)
    assert checkpoint["metalm"]["settings"]["optimizer"]["init_args"]["momentum"] == 0.9


def test_the_built_in_schedule_scales_ones_own_optimizer(gpt2):
    module = CausalLM(gpt2, optimizer=SGD, learning_rate=0.1, warmup_steps=2, schedule="constant")
    trainer(max_steps=3, callbacks=(seen := Seen())).fit(module, small_data())
    assert seen.rates == [0.05, 0.1, 0.1]


def test_a_plateau_scheduler_follows_the_validation_loss(gpt2):
    never_better = functools.partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.9)
    module = CausalLM(gpt2, learning_rate=1e-3, lr_scheduler=never_better)
    trainer(max_epochs=3, limit_train_batches=1, callbacks=(seen := Seen())).fit(module, small_data())
    assert seen.rates == [1e-3, 1e-3, 5e-4]


def test_an_optimizer_with_a_closure_lowers_the_loss(gpt2):
    module = CausalLM(gpt2, optimizer=functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=3), warmup_steps=0)
    run = trainer(max_steps=2)
    before = run.validate(module, small_data(), verbose=False)[0]["val/loss"]
    run.fit(module, small_data())
    assert run.validate(module, small_data(), verbose=False)[0]["val/loss"] < before


def test_a_class_that_is_no_optimizer_is_refused(gpt2):
    with pytest.raises(MetalmError, match="does not derive from Optimizer"):
        trainer(max_steps=1).fit(CausalLM(gpt2, optimizer={"class_path": "collections.Counter"}), small_data())


def first_group(module):
    run = trainer(max_steps=1, limit_val_batches=0)
    run.fit(module, small_data())
    group = run.optimizers[0].param_groups[0]
    return group["initial_lr"], group["weight_decay"], tuple(group["betas"])


@pytest.mark.parametrize("optimizer", [Adam, lambda groups: Adam(groups, 0.1, (0.5, 0.6), weight_decay=0.3)])
@pytest.mark.parametrize("given", [(5e-5, 0.01, (0.9, 0.999)), (1e-3, 0.0, (0.8, 0.95))], ids=["usual", "other"])
def test_settings_that_are_given_beside_it_take_effect(gpt2, optimizer, given):
    rate, decay, betas = given
    assert (
        first_group(CausalLM(gpt2, optimizer=optimizer, learning_rate=rate, weight_decay=decay, betas=betas)) == given
    )


def test_settings_that_are_not_given_are_the_optimizers_own(gpt2):
    own = functools.partial(Adam, lr=0.1, betas=(0.5, 0.6), weight_decay=0.3)
    for optimizer in (own, lambda groups: own(groups)):
        assert first_group(CausalLM(gpt2, optimizer=optimizer)) == (0.1, 0.3, (0.5, 0.6))
    assert first_group(CausalLM(gpt2)) == (5e-5, 0.01, (0.9, 0.999))


def test_a_setting_in_a_config_replaces_a_default_of_the_optimizers_class(gpt2):
    flags = ["--model.name_or_path", gpt2, "--optimizer", "torch.optim.Adam", "--optimizer.betas", "[0.5,0.6]"]
    flags += ["--model.learning_rate", "5e-5", "--model.weight_decay", "0.01"]
    assert first_group(RunConfig("fit", flags).build("model")) == (5e-5, 0.01, (0.5, 0.6))
    with pytest.raises(MetalmError, match="Leave one of them out"):
        RunConfig("fit", [*flags, "--optimizer.lr", "0.1"]).build("model")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": functools.partial(SGD, lr=0.001), "learning_rate": 5e-5}, r"own lr is 0\.001"),
        ({"optimizer": functools.partial(SGD, weight_decay=0.2), "weight_decay": 0.01}, "own weight_decay is"),
        ({"optimizer": SGD, "betas": (0.9, 0.999)}, "SGD takes no such betas"),
        ({"optimizer": "adafactor", "betas": (0.9, 0.95)}, "adafactor has no betas"),
        ({"optimizer": torch.optim.LBFGS, "weight_decay": 0.01}, "LBFGS takes no weight decay"),
        ({"optimizer": lambda groups: SGD(groups[0]["params"]), "weight_decay": 0.01}, "SGD takes no weight decay"),
        ({"lr_scheduler": STEP_LR}, "lr_scheduler_interval=step"),
        ({"weights_dtype": "bfloat16"}, "lost to rounding"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(gpt2, settings, message):
    with pytest.raises(MetalmError, match=message):
        trainer(max_steps=2).fit(CausalLM(gpt2, **settings), small_data())
