"""The same two ranks, started as a cluster would start them."""

import contextlib
import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.distributed.fits import LEARNING_RATE, assert_same_run, fit
from tests.distributed.processes import launch, needs_fsdp, run_jobs

pytestmark = [needs_fsdp, pytest.mark.slow]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {
        "train": tiny.write_jsonl(folder / "train.jsonl", tiny.records(9)),
        "validation": tiny.write_jsonl(folder / "validation.jsonl", tiny.records(5, seed=1)),
        "batch_size": 2,
    }


@pytest.fixture(scope="module")
def alone(tmp_path_factory, gpt2, data):
    with contextlib.chdir(tmp_path_factory.mktemp("alone")):
        return fit({"name_or_path": gpt2}, data | {"batch_size": 4}, {"accelerator": "cpu"})


@pytest.mark.parametrize("launcher", ["nodes", "slurm"])
def test_two_nodes_match_one_process(tmp_path, gpt2, data, alone, launcher):
    run = partial(fit, model={"name_or_path": gpt2}, data=data)
    jobs = {
        strategy: partial(run, trainer={"accelerator": "cpu", "num_nodes": 2, "strategy": strategy})
        for strategy in ("auto", "fsdp")
    }
    results = run_jobs(tmp_path, jobs, launcher)
    for first, second in results.values():
        assert_same_run(first, alone)
        assert second["metrics"] == first["metrics"]
        assert sorted(first["validated"] + second["validated"]) == sorted(alone["validated"])
    # The nodes share a cache here, as they would on a network file system.
    assert sorted(store for rank in results["auto"] for store in rank["stores_built"]) == sorted(alone["stores_built"])


def test_metalm_fit_under_torchrun_shards_checkpoints_and_exports(tmp_path, gpt2, data, alone):
    config = {
        "model": {"init_args": {"name_or_path": gpt2, "learning_rate": LEARNING_RATE, "warmup_steps": 0}},
        "data": {"init_args": data | {"seq_len": 32}},
        # No count of devices: it comes from torchrun.
        "trainer": {
            "accelerator": "cpu",
            "strategy": "fsdp",
            "max_steps": 4,
            "callbacks": [{"class_path": "metalm.Export", "init_args": {"folder": "export"}}],
        },
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    launch(tmp_path, ["-m", "metalm", "fit", "--config", "run.yaml"], "torchrun")

    exported = load_file(tmp_path / "export/model.safetensors")
    expected = {name: alone["weights"][f"model.{name}"] for name in exported}
    torch.testing.assert_close(exported, expected, atol=1e-4, rtol=0)
    (run,) = (path for path in (tmp_path / "runs").iterdir() if path.is_dir())
    checkpoints = [torch.load(path, weights_only=True) for path in run.rglob("*.ckpt")]
    last = max(checkpoints, key=lambda checkpoint: checkpoint["global_step"])
    torch.testing.assert_close(dict(last["state_dict"]), alone["weights"], atol=1e-4, rtol=0)
