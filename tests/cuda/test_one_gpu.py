"""Every task on a simulated GPU. A tensor on the wrong device, a wrong dtype or a needless wait fails its job."""

import contextlib
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import metalm
from tests import tiny, tiny_tasks
from tests.cuda import cases, jobs
from tests.cuda.simulation import simulator_environment
from tests.distributed.fits import fit
from tests.distributed.processes import run_jobs

pytestmark = pytest.mark.slow

_LATENT = {"kv_lora_rank": 8, "q_lora_rank": None, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
MODELS = {
    "dropout": ("gpt2", {"attn_pdrop": 0.1}),
    "windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "eager": ("gemma2", {}),
    "latent": ("deepseek_v3", tiny.CONFIGS["gpt_neox"] | _LATENT | {"num_key_value_heads": 2}),
}
# The model, the card, the precision, and the words that say which path it takes.
PATHS = [
    ("dropout", "A100", "bf16-mixed", "by the flash kernel"),
    ("dropout", "T4", "16-mixed", "The memory-efficient kernel does not apply: its dropout differs"),
    ("windows", "A100", "bf16-mixed", "by the flash kernel"),
    ("windows", "T4", "16-mixed", "by the memory-efficient kernel. The flash kernel does not apply"),
    ("eager", "A100", "bf16-mixed", "with a mask"),
    ("latent", "A100", "bf16-mixed", "by the flash kernel"),
]
# The same, with the kernel and whether activations are checkpointed.
COMPILED = [
    ("causal_lm", "A100", "bf16-mixed", "flash", False),
    ("causal_lm", "T4", "16-mixed", "efficient", True),
    ("dropout", "A100", "bf16-mixed", "flash", True),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


@pytest.fixture(scope="module")
def arguments(folder):
    tasks = {task: cases.of_task(folder, task) for task in cases.TASKS}
    (folder / "t5").mkdir()
    tasks["t5"] = tiny_tasks.arguments(folder / "t5", "text_to_text", batch_size=2)
    return tasks | {name: cases.causal(folder / name, kind, **config) for name, (kind, config) in MODELS.items()}


@pytest.fixture(scope="module")
def on_cpu(folder, arguments):
    with contextlib.chdir(folder):
        return {name: fit(**case, trainer={"accelerator": "cpu"}) for name, case in arguments.items()}


@pytest.fixture(scope="module")
def ran(folder, arguments):
    planned = {}

    def plan(name, case, card, precision, job=jobs.rehearse, **model):
        trainer = {"accelerator": "gpu", "devices": 1, "precision": precision}
        given = arguments[case] | {"model": arguments[case]["model"] | model}
        planned[name] = partial(job, name=name, card=card, trainer=trainer, **given)

    for task in cases.TASKS:
        for precision in cases.PRECISIONS:
            plan(f"{task}-{precision}", task, "A100", precision)
    for case, card, precision, _ in PATHS:
        plan(f"{case}-{card}", case, card, precision)
    for case, card, precision, _, lean in COMPILED:
        plan(f"compiled-{case}-{card}", case, card, precision, jobs.rehearse_compiled, activation_checkpointing=lean)
    plan("compiled-t5", "t5", "A100", "bf16-mixed", jobs.rehearse_compiled)
    plan("lean", "causal_lm", "A100", "bf16-mixed", activation_checkpointing=True, optimizer="muon")
    plan("lora", "causal_lm", "T4", "16-mixed", lora={"rank": 2})
    trainer = {"accelerator": "gpu", "devices": 1}
    planned["moved"] = partial(jobs.prepare_a_model_that_is_on_the_gpu, **arguments["causal_lm"], trainer=trainer)
    for steps in (2, 1000):
        trainer = {"accelerator": "gpu", "devices": 1, "precision": "16-mixed", "max_steps": steps}
        planned[f"overflow-{steps}"] = partial(jobs.overflow, **arguments["causal_lm"], trainer=trainer)
    return {name: result for name, (result,) in run_jobs(folder, planned, environment=simulator_environment()).items()}


@pytest.mark.parametrize("precision", cases.PRECISIONS)
@pytest.mark.parametrize("task", cases.TASKS)
def test_a_task_trains_and_validates_as_on_the_cpu_and_never_waits_in_an_unlogged_step(ran, on_cpu, task, precision):
    result = ran[f"{task}-{precision}"]
    assert result["device"] == "cuda:0"
    assert result["compute_dtype"] == cases.PRECISIONS[precision]
    assert result["watched"] == 2
    cases.assert_near(result, on_cpu[task], precision)


@pytest.mark.parametrize("precision", cases.PRECISIONS)
@pytest.mark.parametrize("task", cases.TASKS)
def test_the_checkpoint_and_the_export_hold_the_trained_weights(folder, ran, task, precision):
    trained = ran[f"{task}-{precision}"]["weights"]
    saved = torch.load(folder / f"{task}-{precision}.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(dict(saved), trained, atol=0, rtol=0)
    exported = load_file(folder / f"{task}-{precision}-export/model.safetensors")
    assert exported and all(torch.equal(weight, trained[f"model.{name}"]) for name, weight in exported.items())


@pytest.mark.parametrize("task", ["causal_lm", "masked_lm", "classification"])
def test_packed_rows_take_a_variable_length_kernel_in_every_precision(ran, task):
    assert "by the memory-efficient kernel" in ran[f"{task}-32-true"]["attention"]
    assert "by the flash kernel" in ran[f"{task}-bf16-mixed"]["attention"]
    assert "by the flash kernel" in ran[f"{task}-16-mixed"]["attention"]


@pytest.mark.parametrize(("case", "card", "precision", "words"), PATHS)
def test_a_model_takes_the_best_path_that_is_right_and_says_so(folder, ran, on_cpu, case, card, precision, words):
    result = ran[f"{case}-{card}"]
    assert words in result["attention"]
    assert f"Attention is {result['attention']}" in (folder / "output.log").read_text()
    if case == "dropout":
        assert result["metrics"]["val/loss"] == pytest.approx(on_cpu[case]["metrics"]["val/loss"], rel=0.01)
    else:
        cases.assert_near(result, on_cpu[case], precision)


@pytest.mark.parametrize(("case", "card", "kernel"), [(case, card, kernel) for case, card, _, kernel, _ in COMPILED])
def test_all_layers_and_batches_share_one_whole_graph_and_so_does_the_loss(ran, case, card, kernel):
    graphs = ran[f"compiled-{case}-{card}"]["graphs"]
    attends = [any(f"{kernel}_attention" in operator for operator in graph) for graph in graphs]
    # A layer and the loss: for training, for validation within the fit, and for `validate` in inference mode.
    # Under checkpointing, the first layer's input there still wants a gradient, which takes a graph of its own.
    scoring = [True, True, False] if (case, card) == ("causal_lm", "T4") else [True, False]
    assert attends == [True, False] + scoring * 2


def test_a_compiled_run_gives_the_numbers_of_the_cpu(ran, on_cpu):
    cases.assert_near(ran["compiled-causal_lm-A100"], on_cpu["causal_lm"], "bf16-mixed")
    cases.assert_near(ran["compiled-causal_lm-T4"], on_cpu["causal_lm"], "16-mixed")


def test_t5_is_compiled_whole_though_it_needs_more_graphs_than_torch_allows(ran, on_cpu):
    assert len(ran["compiled-t5"]["graphs"]) > 8
    cases.assert_near(ran["compiled-t5"], on_cpu["t5"], "bf16-mixed")


def test_muon_checkpointed_activations_and_lora_never_wait_either(folder, ran):
    assert ran["lean"]["watched"] == ran["lora"]["watched"] == 2
    torch.testing.assert_close(ran["lean"]["gradients"], ran["causal_lm-bf16-mixed"]["gradients"])
    assert metalm.CausalLM.load_from_checkpoint(folder / "lora.ckpt").adapters


def test_a_model_that_is_already_on_the_gpu_has_its_trials_without_tf32(ran):
    in_trials, in_training, path = ran["moved"]
    assert (in_trials, in_training) == ("highest", "high") and "within each chunk" in path


def test_a_run_whose_every_step_is_skipped_stops_or_says_so(ran):
    error, steps = ran["overflow-1000"]
    assert "overflowed fp16 in each of the last 40 steps" in error and steps == 40
    assert "overflowed fp16 in all 2 steps" in ran["overflow-2"][0]
