"""G15 for the model: a named run carries on only with the weights, arguments and optimizer that it began with."""

import dataclasses
import functools
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.optim import SGD, Adam, lr_scheduler

from metalm import CausalLM, MetalmError
from tests.lightning_modules.runs import Seen, small_data
from tests.training import trainer


@dataclasses.dataclass
class Shape:
    power: int


class Penalised(CausalLM):
    def __init__(self, base, strength=0.0, shape=None, api_token=None, note="", **settings):
        super().__init__(base, **settings)
        self.save_hyperparameters(ignore="note")


class Derived(Penalised):
    def __init__(self, base, **settings):
        super().__init__(base, **settings)


def fit(module, steps=1, name="run"):
    """The steps that were taken."""
    seen = Seen()
    run = trainer(max_steps=steps, run_name=name, enable_checkpointing=True, limit_val_batches=0, callbacks=seen)
    run.fit(module, small_data())
    return len(seen.rates)


def as_released(name="run", **settings):
    """Make a run's checkpoint like those that had no record of their model's files or their optimizer."""
    (path,) = Path(f"runs/{name}/checkpoints").glob("*.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    own = checkpoint["metalm"]
    del own["origin"], own["identity"]
    own["format_version"] = 2
    own["settings"] |= settings
    own["constructor"]["arguments"] |= settings
    torch.save(checkpoint, path)
    return path


@pytest.fixture
def exports(gpt2):
    """Two models that differ in one value alone, in folders of the same name."""
    for name in "ab":
        shutil.copytree(gpt2, f"{name}/export")
    other = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    other.transformer.wte.weight.data[-1, -1] += 1e-4
    other.save_pretrained("b/export")


def test_another_base_model_is_refused_and_a_moved_one_is_not(exports):
    fit(CausalLM("a/export"))
    with pytest.raises(MetalmError, match=r"name_or_path is 'b/export', whose files are not those of 'a/export'"):
        fit(CausalLM("b/export"))
    shutil.move("a/export", "renamed")
    assert fit(CausalLM("renamed"), 2) == 1
    shutil.copy("b/export/model.safetensors", "renamed")
    with pytest.raises(MetalmError, match="whose files are not those"):
        fit(CausalLM("renamed"), 3)


def test_a_released_run_goes_by_the_last_parts_of_its_models_path(exports):
    fit(CausalLM("a/export"))
    as_released()
    with pytest.raises(MetalmError, match="name_or_path was 'a/export' and is 'b/export'"):
        fit(CausalLM("b/export"))
    shutil.move("a", "elsewhere/a")
    assert fit(CausalLM("elsewhere/a/export"), 2) == 1


def test_a_run_that_began_with_loaded_weights_refuses_those_of_another_checkpoint(gpt2):
    def loaded(name, step):
        return CausalLM.load_from_checkpoint(f"runs/{name}/checkpoints/step-{step:08d}.ckpt")

    fit(CausalLM(gpt2), 1, "short")
    fit(CausalLM(gpt2), 2, "long")
    fit(loaded("short", 1))
    with pytest.raises(MetalmError, match="loaded from another checkpoint"):
        fit(loaded("long", 2))
    assert fit(loaded("short", 1), 2) == 1
    assert fit(loaded("run", 2), 3) == 1
    assert fit(CausalLM(gpt2), 4) == 1


@pytest.mark.parametrize("kind", [Penalised, Derived])
def test_a_subclass_with_another_argument_is_refused(gpt2, kind):
    fit(kind(gpt2, shape=Shape(2)))
    with pytest.raises(MetalmError, match=r"model\.strength was 0\.0 and is 3"):
        fit(kind(gpt2, strength=3, shape=Shape(2)))
    with pytest.raises(MetalmError, match=r"model\.shape was \{'power': 2\} and is \{'power': 4\}"):
        fit(kind(gpt2, shape=Shape(4)))
    with pytest.raises(MetalmError, match=f"class was '{kind.__name__}' and is 'CausalLM'"):
        fit(CausalLM(gpt2))


def test_a_secret_an_ignored_argument_and_the_models_place_may_change(gpt2):
    fit(Penalised(gpt2, api_token="first", note="first"))
    moved = shutil.copytree(gpt2, "moved")
    assert fit(Penalised(moved, strength=0, api_token="second", note="second", compile=False), 2) == 1


def test_a_released_run_of_a_subclass_is_compared_without_the_secret_that_it_holds(gpt2):
    fit(Penalised(gpt2))
    checkpoint = torch.load(path := as_released(), weights_only=True)
    checkpoint["metalm"]["constructor"]["arguments"]["api_token"] = "old-secret"
    torch.save(checkpoint, path)
    with pytest.raises(MetalmError, match=r"model\.strength was"):
        fit(Penalised(gpt2, strength=1.0))
    assert fit(Penalised(gpt2, api_token="new-secret"), 2) == 1
    assert b"-secret" not in path.with_name("step-00000002.ckpt").read_bytes()


def made_by_functions(base, kind=SGD, step_size=1, **options):
    return CausalLM(
        base,
        optimizer=lambda groups: kind(groups, **{"lr": 0.1} | options),
        lr_scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, step_size),
        lr_scheduler_interval="step",
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.001}, r"optimizer's lr was 0\.1 and is 0\.001"),
        ({"momentum": 0.5}, r"optimizer's momentum was 0 and is 0\.5"),
        ({"kind": Adam}, "optimizer was 'SGD' and is 'Adam'"),
        ({"step_size": 5}, "scheduler's step_size was 1 and is 5"),
    ],
)
def test_a_function_that_makes_another_optimizer_or_scheduler_is_refused(gpt2, change, message):
    fit(made_by_functions(gpt2))
    with pytest.raises(MetalmError, match=message):
        fit(made_by_functions(gpt2, **change))
    assert fit(made_by_functions(gpt2), 2) == 1


def test_an_edited_configure_optimizers_is_refused(gpt2):
    class Own(CausalLM):
        rate = 0.1

        def configure_optimizers(self):
            return SGD(self.parameters(), lr=self.rate)

    fit(Own(gpt2))
    assert fit(Own(gpt2), 2) == 1
    Own.rate = 0.2
    with pytest.raises(MetalmError, match=r"lr was 0\.1 and is 0\.2"):
        fit(Own(gpt2), 2)


def test_a_released_run_with_an_optimizer_of_ones_own_resumes_and_loads(gpt2):
    ignored_then = {"weight_decay": 0.01, "betas": [0.9, 0.999]}
    fit(made_by_functions(gpt2))
    as_released(**ignored_then)
    with pytest.raises(MetalmError, match=r"lr was 0\.1 and is 0\.5"):
        fit(made_by_functions(gpt2, lr=0.5))
    assert fit(made_by_functions(gpt2), 2) == 1
    fit(CausalLM(gpt2, optimizer=functools.partial(SGD, lr=0.1, weight_decay=0.3)), name="class")
    assert fit(CausalLM.load_from_checkpoint(as_released("class", **ignored_then)), 2, "class") == 1


def test_a_released_run_resumes_once_its_misspelt_lora_target_is_removed(gpt2):
    module = CausalLM(gpt2, lora={"targets": ["c_fc", "c_attn"]})
    fit(module)
    as_released(lora=module.hparams.lora | {"targets": ["c_fc", "c_attn", "c_prj"]})
    with pytest.raises(MetalmError, match=r"model\.lora was"):
        fit(CausalLM(gpt2, lora={"targets": ["c_fc"]}))
    assert fit(CausalLM(gpt2, lora={"targets": ["c_fc", "c_attn"]}), 2) == 1
