"""New tokens' rows, a subclass's own weights and their average come out of two ranks as they do out of one."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from safetensors.torch import load_file

import metalm
from tests import tiny
from tests.distributed.processes import needs_fsdp, run_jobs
from tests.training import trainer

pytestmark = [needs_fsdp, pytest.mark.slow]
MARKERS = {"keys": ["source"], "prefix_end": "<go>", "special_tokens": ["<go>"]}
CASES = {
    "float32": {},
    "bfloat16": {"weights_dtype": "bfloat16"},
    "averaged": {"averaged": True},
}


class Probed(metalm.CausalLM):
    def __init__(self, name_or_path, **settings):
        super().__init__(name_or_path, **settings)
        self.probe = torch.nn.Linear(32, 1)

    def extra_loss(self, batch):
        return self.probe(self.hidden_states(batch)[:, :2].float()).square().mean()


def fit(base, train, export, devices=1, strategy="auto", averaged=False, **settings):
    """The trained weights, or the refusal."""
    torch.manual_seed(0)
    sgd = {"optimizer": torch.optim.SGD, "learning_rate": 0.5, "warmup_steps": 0}
    module = Probed(base, lora={"rank": 2}, **sgd, **settings)
    data = metalm.MetadataDataModule(train, seq_len=32, batch_size=4 // devices, metadata=MARKERS, cache_dir="cache")
    callbacks = [metalm.Export(export), *[EMAWeightAveraging(decay=0.5)] * averaged]
    run = trainer(max_steps=2, limit_val_batches=0, devices=devices, strategy=strategy, callbacks=callbacks)
    try:
        run.fit(module, data)
    except metalm.MetalmError as error:
        return str(error)
    state = run.strategy.lightning_module_state_dict()
    return {name: weight.clone() for name, weight in state.items() if not weight.is_meta}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trains")


@pytest.fixture(scope="module")
def job(folder, gpt2):
    return partial(fit, base=gpt2, train=tiny.write_jsonl(folder / "train.jsonl", tiny.records()))


@pytest.fixture(scope="module")
def ranks(folder, job):
    jobs = {
        f"{strategy}-{name}": partial(job, export=f"{strategy}-{name}", devices=2, strategy=strategy, **settings)
        for strategy in ("ddp", "fsdp")
        for name, settings in CASES.items()
    }
    return run_jobs(folder, jobs)


@pytest.mark.parametrize("name", ["ddp-float32", "ddp-bfloat16", "ddp-averaged", "fsdp-float32", "fsdp-bfloat16"])
def test_two_ranks_train_and_export_what_one_does(name, folder, job, ranks):
    case = name.partition("-")[2]
    tolerance = {"atol": 5e-3 if case == "bfloat16" else 1e-5, "rtol": 0}
    torch.testing.assert_close(ranks[name][0], job(export="alone", **CASES[case]), **tolerance)
    exports = (load_file(path) for path in (folder / name / "model.safetensors", "alone/model.safetensors"))
    torch.testing.assert_close(*exports, **tolerance)


def test_averaging_sharded_weights_is_refused(ranks):
    assert "EMAWeightAveraging needs whole weights" in ranks["fsdp-averaged"][0]
