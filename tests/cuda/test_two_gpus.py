"""Two ranks on simulated GPUs, whose process group refuses CPU tensors as NCCL does."""

import contextlib
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.cuda import cases, jobs
from tests.cuda.simulation import simulator_environment
from tests.distributed.fits import fit
from tests.distributed.processes import run_jobs

pytestmark = pytest.mark.slow
RUNS = [
    *((task, "ddp", "bf16-mixed") for task in cases.TASKS),
    ("causal_lm", "fsdp", "bf16-mixed"),
    ("causal_lm", "fsdp", "16-mixed"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpus")


@pytest.fixture(scope="module")
def arguments(folder):
    # DDP's compiler would split a layer only if its weights are over 1 MB.
    wide = cases.causal(folder / "wide", "llama", intermediate_size=4096)
    return {task: cases.of_task(folder, task) for task in cases.TASKS} | {"wide": wide}


@pytest.fixture(scope="module")
def ranks(folder, arguments):
    def on_two(task, strategy="ddp", precision="32-true"):
        trainer = {"accelerator": "gpu", "devices": 2, "strategy": strategy, "precision": precision}
        return arguments[task] | {"data": arguments[task]["data"] | {"batch_size": 1}, "trainer": trainer}

    planned = {
        "-".join(run): partial(jobs.rehearse, name="-".join(run), deferred=run[1] == "fsdp", **on_two(*run))
        for run in RUNS
    }
    for strategy in ("ddp", "fsdp"):
        name = f"compiled-{strategy}"
        case = on_two("wide", strategy, "bf16-mixed")
        case["model"] = case["model"] | {"activation_checkpointing": strategy == "fsdp"}
        planned[name] = partial(jobs.rehearse_compiled, name=name, deferred=strategy == "fsdp", **case)
    planned["interrupted"] = partial(jobs.save_after_interruption, **on_two("causal_lm"))
    planned["alone"] = partial(jobs.export_on_the_first_rank_alone, **on_two("causal_lm"))
    planned["shards"] = partial(jobs.save_shards_and_resume, **on_two("causal_lm", "fsdp", "bf16-mixed"))
    planned["stopped"] = partial(jobs.stop_at_a_signal, **on_two("causal_lm"))
    return run_jobs(folder, planned, environment=simulator_environment())


@pytest.mark.parametrize("run", RUNS, ids="-".join)
def test_two_gpus_train_as_the_cpu_does_without_waiting_and_then_save_and_export(folder, arguments, ranks, run):
    task, _, precision = run
    name = "-".join(run)
    first, second = ranks[name]
    assert (first["device"], second["device"], first["backend"]) == ("cuda:0", "cuda:1", "simulated_nccl")
    assert first["watched"] == 1 and first["metrics"] == second["metrics"]
    with contextlib.chdir(folder):
        cases.assert_near(first, fit(**arguments[task], trainer={"accelerator": "cpu"}), precision)
    saved = torch.load(folder / f"{name}.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(dict(saved), first["weights"], atol=0, rtol=0)
    exported = load_file(folder / f"{name}-export/model.safetensors")
    assert exported and all(torch.equal(weight, saved[f"model.{path}"]) for path, weight in exported.items())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_gpu_recipes_compile_each_layer_as_one_graph(folder, arguments, ranks, strategy):
    first, _ = ranks[f"compiled-{strategy}"]
    attends = [any("flash_attention" in operator for operator in graph) for graph in first["graphs"]]
    # A layer and the loss for training, and then those for scoring, as on one GPU. FSDP has no inference mode.
    assert attends == [True, False] + ([True, True, False] if strategy == "fsdp" else [True, False] * 2)
    with contextlib.chdir(folder):
        cases.assert_near(first, fit(**arguments["wide"], trainer={"accelerator": "cpu"}), "bf16-mixed")


def test_an_interrupted_fit_can_be_saved_and_exported_from_the_host(folder, ranks):
    assert ranks["interrupted"] == ["cpu", "cpu"]
    assert torch.load(folder / "interrupted.ckpt", weights_only=True)["global_step"] == 2
    assert load_file(folder / "interrupted-export/model.safetensors")


def test_after_a_ddp_fit_the_first_rank_may_export_alone(folder, ranks):
    assert load_file(folder / "alone-export/model.safetensors")


def test_shards_on_gpus_are_saved_and_resumed(ranks):
    unbroken, resumed = ranks["shards"][0]
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


def test_a_signal_to_one_rank_stops_both_a_step_later_with_a_checkpoint(folder, ranks):
    assert ranks["stopped"] == [3, 3]
    assert [path.name for path in folder.glob("runs/stopped/checkpoints/*")] == ["step-00000003.ckpt"]
