"""CUDA graphs, fused clipping and the attention kernels' layouts, on a simulated GPU."""

import contextlib
from functools import partial

import pytest
import torch

from tests.cuda import cases, graph_cases, graph_jobs, jobs
from tests.cuda.graph_cases import BF16, EAGER, REPLAYED
from tests.cuda.simulation import simulator_environment
from tests.distributed.fits import assert_same_end, fit
from tests.distributed.processes import run_jobs

pytestmark = pytest.mark.slow
OPTIMIZERS = ["adamw", "muon"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture(scope="module")
def arguments(folder):
    return graph_cases.models(folder)


def clipped(case, optimizer):
    return case | {"model": case["model"] | {"optimizer": optimizer, "max_grad_norm": 0.01}}


@pytest.fixture(scope="module")
def ran(folder, arguments):
    environment = simulator_environment()
    planned = graph_cases.plan(arguments, REPLAYED | EAGER, card="A100")
    planned["saved"] = partial(planned["dropout"], save="third.ckpt")
    planned["resumed"] = partial(planned["dropout"], resume="third.ckpt")
    planned["frozen"] = partial(graph_jobs.replay_a_python_number)
    planned["hopper"] = partial(planned["muon"], card="H100", trainer=BF16 | {"deterministic": False})
    planned["muon"] = partial(planned["muon"], card="H100")
    one = {"accelerator": "gpu", "devices": 1}
    planned["rows"] = partial(jobs.rehearse, name="rows", card="H100", **arguments["full"], trainer=one | BF16)
    planned["cudnn"] = partial(jobs.rehearse, name="cudnn", card="H100", **arguments["llama"], trainer=one | BF16)
    planned["place"] = partial(jobs.place_after_a_fit, **arguments["llama"], trainer=one)
    planned["three runs"] = partial(graph_jobs.compile_three_runs, **arguments["llama"], trainer=one | BF16)
    for optimizer in OPTIMIZERS:
        planned[f"clipped {optimizer}"] = partial(fit, **clipped(arguments["llama"], optimizer), trainer=one)
    planned["one rank"] = partial(planned["float32"], trainer={"strategy": "ddp"})  # Last, since its group stays.
    return {name: result for name, (result,) in run_jobs(folder, planned, environment=environment).items()}


def test_a_replay_reads_new_inputs_and_repeats_the_python_numbers_of_its_capture(ran):
    assert ran["frozen"] == (0, [10, 12], 1)


@pytest.mark.parametrize("name", REPLAYED)
def test_graphs_give_the_eager_weights_state_gradients_logs_and_draws(ran, name):
    graph_cases.assert_as_without_graphs(ran, name)


@pytest.mark.parametrize("name", EAGER)
def test_a_run_that_no_graph_can_hold_says_why_and_is_otherwise_unchanged(folder, ran, name):
    graph_cases.assert_as_without_graphs(ran, name)
    assert f"Steps run without CUDA graphs: {ran[name]['reason']}.\n" in (folder / "output.log").read_text()


def test_validating_and_compiling_make_no_further_graph(ran):
    assert ran["whole rows"]["graphs"] == ran["compiled"]["graphs"] == 2


def test_a_packed_run_is_compiled_for_its_own_shape_whatever_ran_before_and_only_once(ran):
    assert ran["three runs"] == [["int"], ["int"], []]


def test_a_run_with_graphs_and_dropout_resumes_to_the_bit(ran):
    assert ran["resumed"]["replays"] == 2 * (graph_jobs.STEPS - 3)
    for part in ("weights", "optimizer", "draws"):
        torch.testing.assert_close(ran["resumed"]["outcome"][part], ran["dropout"]["outcome"][part], atol=0, rtol=0)


@pytest.mark.parametrize("name", ["float32", "muon"])
def test_callbacks_see_gradients_unclipped_before_the_step_and_clipped_after_it(ran, name):
    outcome = ran[name]["outcome"]
    assert outcome["before clipping"].min() > 0.5
    torch.testing.assert_close(outcome["after clipping"], torch.full([graph_jobs.STEPS], 0.5), atol=1e-4, rtol=0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_clipping_inside_the_optimizer_trains_as_the_cpu_does(folder, arguments, ran, optimizer):
    with contextlib.chdir(folder):
        reference = fit(**clipped(arguments["llama"], optimizer), trainer={"accelerator": "cpu"})
    result = ran[f"clipped {optimizer}"]
    # On a GPU, Muon orthogonalises in bfloat16.
    assert_same_end(result, reference, tolerance=1e-5 if optimizer == "adamw" else 1e-3)


@pytest.mark.parametrize(("name", "model", "kernel"), [("rows", "full", "plain causal"), ("cudnn", "llama", "cuDNN")])
def test_hopper_takes_the_kernels_that_reach_cudnn(folder, arguments, ran, name, model, kernel):
    assert ran[name]["attention"] == f"within each chunk, by the {kernel} kernel."
    with contextlib.chdir(folder):
        cases.assert_near(ran[name], fit(**arguments[model], trainer={"accelerator": "cpu"}), "bf16-mixed")


def test_a_deterministic_run_keeps_to_the_flash_kernel(ran):
    assert "cuDNN" in ran["hopper"]["attention"] and ran["hopper"]["reason"] is None
    assert "flash" in ran["muon"]["attention"]


def test_a_process_group_stays_eager_and_prints_no_advice_about_syncing(folder, ran):
    assert ran["one rank"]["reason"] == "they are for a single process"
    assert "sync_dist" not in (folder / "output.log").read_text()


def test_after_a_fit_the_model_generates_on_its_gpu(ran):
    assert ran["place"] == ["cpu", "cuda:0", "cpu"]


def test_only_training_takes_tf32_and_the_process_gets_its_setting_back(ran):
    assert ran["float32"]["tf32"] == [[("training", True), ("validation", False)], "highest"]
