"""For the owner of a TPU, GPU or MLU: `pytest -m hardware`. It takes a few minutes and downloads nothing.

METALM_HARDWARE names the accelerator where there are several kinds, or `xla` to rehearse on XLA's CPU backend.
"""

import contextlib
import math
import os
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from lightning_modules.attention.gpu import varlen_prefers_cudnn
from metalm.accelerators.mlu import MLUAccelerator
from metalm.accelerators.runtimes import count_tpu_chips
from tests import tiny
from tests.cuda import cases, graph_cases
from tests.cuda.jobs import errors_of_large_loss_blocks, rehearse
from tests.distributed.fits import fit
from tests.distributed.processes import launch, run_jobs

pytestmark = pytest.mark.hardware

DEVICE_TYPES = {"gpu": "cuda", "mlu": "mlu", "tpu": "xla", "xla": "xla"}
DTYPES = {"bf16-mixed": "torch.bfloat16", "16-mixed": "torch.float16"}


@pytest.fixture(scope="module")
def machine():
    """The accelerator's name, and how many there are."""
    counts = {
        "tpu": count_tpu_chips,
        "gpu": torch.cuda.device_count,
        "mlu": lambda: MLUAccelerator.auto_device_count() if MLUAccelerator.is_available() else 0,
    }
    name = os.environ.get("METALM_HARDWARE") or next((name for name, count in counts.items() if count()), None)
    if name is None:
        pytest.skip("This machine has no TPU, GPU or MLU.")
    return name, int(os.environ.get("CPU_NUM_DEVICES", 1)) if name == "xla" else counts[name]()


@pytest.fixture(scope="module")
def environment(machine):
    # The suite's defaults hold torch_xla to its CPU backend, which a host with a TPU has to undo.
    on_tpu = machine[0] == "tpu" and count_tpu_chips()
    return {"PJRT_DEVICE": "TPU", "TPU_SKIP_MDS_QUERY": None, "TPU_ACCELERATOR_TYPE": None} if on_tpu else {}


@pytest.fixture(scope="module")
def precisions(machine):
    name = machine[0]
    if name in ("tpu", "xla"):
        return ["bf16-mixed"]
    has_bf16 = torch.cuda.get_device_capability() >= (8, 0) if name == "gpu" else torch.mlu.is_bf16_supported()
    return ["16-mixed", "bf16-mixed"] if has_bf16 else ["16-mixed"]


@pytest.fixture(scope="module")
def run(gpt2):
    # 48 rows a step divide among most numbers of devices.
    data = {"train": tiny.records(200), "validation": tiny.records(9, seed=1), "batch_size": 48}
    return partial(fit, model={"name_or_path": gpt2}, data=data)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, machine, run):
    with contextlib.chdir(tmp_path_factory.mktemp("cpu")):
        return run(trainer={"accelerator": "cpu"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("one")


@pytest.fixture(scope="module")
def on_one(folder, machine, environment, precisions, run):
    one, model = {"accelerator": machine[0], "devices": 1}, run.keywords["model"]
    jobs = {
        "32-true": partial(run, trainer=one, save="run.ckpt", export="export"),
        "resumed": partial(run, trainer=one, resume="run.ckpt"),
        "checkpointed": partial(run, trainer=one, model=model | {"activation_checkpointing": True}),
        **{precision: partial(run, trainer=one | {"precision": precision}) for precision in precisions},
    }
    return {name: result for name, (result,) in run_jobs(folder, jobs, environment=environment).items()}


def assert_near_cpu(result, on_cpu):
    # Loose enough for TF32, and for a TPU, which multiplies float32 in bfloat16.
    assert result["metrics"]["val/tokens"] == on_cpu["metrics"]["val/tokens"]
    assert result["metrics"]["val/loss"] == pytest.approx(on_cpu["metrics"]["val/loss"], abs=0.01)
    ours, theirs = (torch.cat([g.flatten() for g in run["gradients"].values()]) for run in (result, on_cpu))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("name", ["32-true", "checkpointed"])
def test_a_fit_runs_on_the_device_and_matches_the_cpu(machine, on_one, on_cpu, name):
    result = on_one[name]
    assert result["device"].startswith(DEVICE_TYPES[machine[0]])
    assert result["tied"] and result["tied_afterwards"]
    assert_near_cpu(result, on_cpu)


@pytest.mark.parametrize("precision", DTYPES)
def test_mixed_precision_computes_in_16_bits(on_one, on_cpu, precision):
    if precision not in on_one:
        pytest.skip(f"This device has no {precision}.")
    result = on_one[precision]
    assert result["compute_dtype"] == DTYPES[precision]
    assert precision != "16-mixed" or math.isfinite(result["loss_scale"])
    assert_near_cpu(result, on_cpu)


def test_a_resumed_run_ends_where_the_unbroken_one_did(on_one):
    assert on_one["resumed"]["metrics"] == pytest.approx(on_one["32-true"]["metrics"], rel=1e-4)


def test_the_checkpoint_and_the_export_load_on_the_cpu(folder, on_one):
    assert torch.load(folder / "run.ckpt", map_location="cpu", weights_only=True)["global_step"] == 2
    exported = AutoModelForCausalLM.from_pretrained(folder / "export", use_kernels=False).state_dict()
    trained = {name.removeprefix("model."): weight for name, weight in on_one["32-true"]["weights"].items()}
    torch.testing.assert_close(dict(exported), trained, atol=0, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_all_devices_together_match_the_cpu(tmp_path, machine, environment, run, on_cpu, strategy):
    name, count = machine
    if count < 2 or 48 % count or (name, strategy) == ("mlu", "fsdp"):
        pytest.skip(f"{strategy} is not tested on {count} x {name}.")
    data = run.keywords["data"] | {"batch_size": 48 // count}
    job = partial(run, data=data, trainer={"accelerator": name, "strategy": strategy})
    assert_near_cpu(run_jobs(tmp_path, {"all": job}, environment=environment)["all"][0], on_cpu)


def test_a_gpu_attends_within_chunks_and_never_waits_in_an_unlogged_step(tmp_path, machine, precisions):
    if machine[0] != "gpu":
        pytest.skip("These paths are a GPU's.")
    case = cases.causal(tmp_path / "model", "qwen2", use_sliding_window=True, sliding_window=6, max_window_layers=1)
    one = {"accelerator": "gpu", "devices": 1}
    fastest = one | {"precision": precisions[-1]}
    jobs = {
        "float32": partial(rehearse, name="float32", **case, trainer=one),
        "mixed": partial(rehearse, name="mixed", **case, trainer=fastest),
        "compiled": partial(
            rehearse, name="compiled", **case | {"model": case["model"] | {"compile": True}}, trainer=fastest
        ),
    }
    reference = fit(**case, trainer={"accelerator": "cpu"})
    for (result,) in run_jobs(tmp_path, jobs).values():
        assert "within each chunk" in result["attention"]
        cases.assert_near(result, reference, "bf16-mixed")


def test_the_flash_kernel_passes_its_trial_with_dropout(tmp_path, machine, precisions):
    if machine[0] != "gpu" or "bf16-mixed" not in precisions:
        pytest.skip("It needs Ampere or later.")
    case = cases.causal(tmp_path / "model", "gpt2", attn_pdrop=0.1)
    trainer = {"accelerator": "gpu", "devices": 1, "precision": "bf16-mixed"}
    (result,) = run_jobs(tmp_path, {"dropout": partial(rehearse, name="dropout", **case, trainer=trainer)})["dropout"]
    assert "by the flash kernel" in result["attention"]


@pytest.fixture(scope="module")
def ampere(machine, precisions):
    if machine[0] != "gpu" or "bf16-mixed" not in precisions:
        pytest.skip("It needs a GPU of Ampere or later.")


@pytest.fixture(scope="module")
def with_and_without_graphs(tmp_path_factory, ampere):
    folder = tmp_path_factory.mktemp("graphs")
    planned = graph_cases.plan(graph_cases.models(folder), graph_cases.REPLAYED | graph_cases.EAGER)
    return {name: result for name, (result,) in run_jobs(folder, planned).items()}


@pytest.mark.parametrize("name", graph_cases.REPLAYED | graph_cases.EAGER)
def test_a_run_is_the_same_to_the_bit_with_cuda_graphs_and_after_giving_them_up(with_and_without_graphs, name):
    graph_cases.assert_as_without_graphs(with_and_without_graphs, name)


def test_only_training_takes_tf32(with_and_without_graphs):
    assert with_and_without_graphs["float32"]["tf32"] == [[("training", True), ("validation", False)], "highest"]


def test_the_fused_optimizers_clip_to_the_limit(with_and_without_graphs):
    for name in ("float32", "muon"):
        norms = with_and_without_graphs[name]["outcome"]["after clipping"]
        torch.testing.assert_close(norms, torch.full_like(norms, 0.5), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["full", "llama"])
def test_whole_rows_and_packed_ones_take_the_fastest_kernel_that_torch_has_for_the_card(tmp_path, ampere, model):
    case = graph_cases.models(tmp_path)[model]
    trainer = {"accelerator": "gpu", "devices": 1, "precision": "bf16-mixed"}
    (result,) = run_jobs(tmp_path, {"run": partial(rehearse, name="run", **case, trainer=trainer)})["run"]
    packed = "cuDNN" if varlen_prefers_cudnn(torch.device("cuda", 0)) else "flash"
    assert result["attention"] == f"within each chunk, by the {'plain causal' if model == 'full' else packed} kernel."
    cases.assert_near(result, fit(**case, trainer={"accelerator": "cpu"}), "bf16-mixed")


def test_the_loss_is_right_over_several_blocks_of_the_cards_own_size(tmp_path, ampere):
    (errors,) = run_jobs(tmp_path, {"blocks": partial(errors_of_large_loss_blocks)})["blocks"]
    assert max(errors) < 0.01


def test_the_doctor_finds_the_device_and_no_problem(tmp_path, machine, environment):
    report = launch(tmp_path, ["-m", "metalm", "doctor"], environment=environment)
    assert "No problems found" in report
    assert machine[0] == "xla" or f"  {machine[0].upper()}  " in report
