"""G10: a device, precision or strategy is honoured or refused. CUDA is faked here; MLUs are in tests/mlu."""

import os
import sys

import lightning
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import Precision, TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from datamodules.errors import MetalmError
from metalm.accelerators import runtimes as runtime
from metalm.accelerators import xla
from metalm.accelerators.common import AutocastPrecision, device_indices, map_tensors
from metalm.accelerators.fsdp import ShardedStrategy
from metalm.accelerators.mlu import MLUAccelerator
from metalm.accelerators.runtimes import torch_mlu_is_installed
from metalm.accelerators.selection import device_arguments
from tests.distributed.processes import needs_fsdp

TORCHRUN = {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
SBATCH = {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "fit"}
SRUN = SBATCH | {"SLURM_STEP_NUM_TASKS": "4"}

without_torch_mlu = pytest.mark.skipif(torch_mlu_is_installed(), reason="torch_mlu is installed")


def trainer(**settings):
    return lightning.Trainer(**device_arguments(**settings), logger=False)


def refusal(**settings):
    with pytest.raises(MetalmError) as error:
        device_arguments(**settings)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.fixture(autouse=True)
def _a_machine_with_only_a_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(runtime, "tpu_is_available", lambda: False)
    monkeypatch.setattr(MLUAccelerator, "is_available", staticmethod(lambda: False))
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")})


@pytest.fixture
def two_gpus(monkeypatch):
    """GPU 0 has bfloat16, and GPU 1 does not."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: [(8, 0), (7, 5)][index])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: ["A100", "Tesla T4"][index])


def test_auto_takes_one_cpu_process_when_there_is_nothing_else():
    chosen = trainer()
    assert (chosen.strategy.root_device.type, chosen.world_size, chosen.precision) == ("cpu", 1, "32-true")
    assert torch.get_float32_matmul_precision() == "highest"


def test_auto_takes_every_gpu_and_leaves_the_precision_of_the_process_alone(two_gpus):
    arguments = device_arguments()
    assert (arguments["accelerator"], arguments["devices"]) == ("cuda", [0, 1])
    assert isinstance(arguments["strategy"], DDPStrategy)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_auto_prefers_a_tpu_and_keeps_the_callers_plugins(two_gpus, monkeypatch):
    monkeypatch.setattr(runtime, "tpu_is_available", lambda: True)
    monkeypatch.setattr(xla, "xla_arguments", lambda *settings: {"accelerator": settings, "plugins": ["xla's"]})
    arguments = device_arguments(precision="bf16-mixed", plugins=["mine"])
    assert arguments["accelerator"] == ("tpu", "auto", "auto", "bf16-mixed")
    assert arguments["plugins"] == ["mine", "xla's"]


def test_a_notebook_takes_one_gpu_unless_told_otherwise(two_gpus, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert device_arguments()["devices"] == [0]
    assert device_arguments(devices=2)["strategy"] == "auto"  # Lightning then forks.


@pytest.mark.parametrize(
    ("settings", "kind", "ranks"),
    [
        ({"devices": 2}, DDPStrategy, 2),
        ({"devices": "2", "num_nodes": 3}, DDPStrategy, 6),
        ({"strategy": "ddp"}, DDPStrategy, 1),
        pytest.param({"devices": 2, "strategy": "fsdp"}, ShardedStrategy, 2, marks=needs_fsdp),
        ({"devices": 2, "strategy": "ddp_find_unused_parameters_true"}, DDPStrategy, 2),
    ],
)
def test_cpu_ranks_get_the_strategy_they_ask_for(settings, kind, ranks):
    chosen = trainer(accelerator="cpu", **settings)
    assert (type(chosen.strategy), chosen.world_size) == (kind, ranks)


def test_sharding_is_refused_on_a_torch_that_is_too_old(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    assert "needs torch 2.9" in refusal(accelerator="cpu", devices=2, strategy="fsdp")


def test_objects_are_passed_on():
    accelerator, strategy, plugin = CPUAccelerator(), DDPStrategy(), TorchCheckpointIO()
    chosen = trainer(accelerator=accelerator, strategy=strategy, plugins=plugin)
    assert (chosen.accelerator, chosen.strategy, chosen.strategy.checkpoint_io) == (accelerator, strategy, plugin)
    assert trainer(strategy=DDPStrategy(accelerator=accelerator)).accelerator is accelerator


@pytest.mark.parametrize("accelerator", ["cpu", CPUAccelerator()])
def test_mixed_precision_casts_on_the_chosen_device(accelerator):
    # Given an accelerator object, Lightning itself would autocast for CUDA.
    with trainer(accelerator=accelerator, precision="bf16-mixed").precision_plugin.forward_context():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"accelerator": "gpu"}, "set trainer.accelerator=cpu"),
        ({"accelerator": CUDAAccelerator()}, "set trainer.accelerator=cpu"),
        ({"accelerator": "npu"}, "Choose tpu, gpu, cpu, mlu"),
        ({"accelerator": "tpu", "num_nodes": 2}, "Set trainer.num_nodes=1"),
        ({"precision": "16-mixed"}, "Set trainer.precision=bf16-mixed"),
        ({"precision": "transformer-engine"}, "Set trainer.precision=bf16-mixed"),
        ({"precision": "fp8"}, "Choose 32-true"),
        ({"precision": "bf16-mixed", "plugins": [Precision()]}, "Remove one"),
        ({"strategy": "zero3"}, "Choose auto, ddp or fsdp"),
        ({"devices": 0}, "1 or more"),
        ({"devices": [0, 1]}, "a number of processes"),
        ({"num_nodes": 0}, "1 or more"),
        pytest.param({"accelerator": "mlu"}, "needs torch_mlu: install", marks=without_torch_mlu),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_one_line(settings, remedy):
    assert remedy in refusal(**settings)


def test_a_torch_mlu_that_does_not_load_is_explained(tmp_path, monkeypatch):
    (tmp_path / "torch_mlu.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_mlu", raising=False)
    assert "undefined symbol: _ZN3c10). Install the build made for this torch" in refusal(accelerator="mlu")


def test_more_gpus_than_there_are_is_refused(two_gpus):
    assert "Set trainer.devices=2" in refusal(accelerator="gpu", devices=3)


def test_bf16_is_refused_on_a_gpu_that_would_emulate_it(two_gpus):
    assert "Tesla T4 can only emulate" in refusal(accelerator="gpu", devices=2, precision="bf16-mixed")
    (plugin,) = device_arguments("gpu", devices=1, precision="bf16-mixed")["plugins"]
    assert (plugin.device, plugin.precision) == ("cuda", "bf16-mixed")


@pytest.mark.parametrize(
    ("devices", "expected"),
    [("auto", [0, 1, 2]), (-1, [0, 1, 2]), (2, [0, 1]), ("2", [0, 1]), ("2,", [2]), ("0, 2", [0, 2]), ([2, 1], [2, 1])],
)
def test_devices_are_read_in_lightnings_spellings(devices, expected):
    assert device_indices(devices, 3, "GPU") == expected


@pytest.mark.parametrize("devices", [0, -2, "two", [], [1, 1], [-1], [3], None])
def test_impossible_devices_are_refused(devices):
    with pytest.raises(MetalmError, match=r"trainer\.devices="):
        device_indices(devices, 3, "GPU")


@pytest.mark.parametrize(
    ("variables", "remedy"), [(TORCHRUN, "trainer.devices=2 and trainer.num_nodes=2"), (SRUN, "one task per device")]
)
def test_launched_processes_are_not_left_to_train_alone(variables, remedy):
    os.environ.update(variables)
    assert remedy in refusal(devices=1)
    assert device_arguments(num_nodes=2)["devices"] == 2
    assert device_arguments(devices=1, plugins=LightningEnvironment())["strategy"] == "auto"


def test_a_batch_script_may_run_one_process_but_not_half_of_its_tasks():
    os.environ.update(SBATCH)
    assert device_arguments()["devices"] == 1
    assert "srun --nodes=1 --ntasks-per-node=2" in refusal(devices=2)


def test_fp16_gradients_are_unscaled_and_clipped_under_a_fused_optimizer():
    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(2))

        def training_step(self, batch):
            return (self.weight * batch).sum()

        def on_before_optimizer_step(self, optimizer):
            self.gradient = self.weight.grad.tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0, fused=True)

    line = Line()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    arguments = device_arguments(plugins=AutocastPrecision("16-mixed", "cpu"))
    batches = torch.utils.data.DataLoader([torch.tensor([3.0, 4.0])])
    lightning.Trainer(**arguments, **quiet, max_steps=1, gradient_clip_val=1.0).fit(line, batches)
    assert line.gradient == [3.0, 4.0]
    assert line.weight.tolist() == pytest.approx([-0.6, -0.8])


def test_converting_a_checkpoint_keeps_ties_and_leaves_the_original():
    weight = torch.arange(4.0)
    original = {"embedding": weight.detach(), "rest": [weight.detach(), (weight[:2], "text")]}
    converted = map_tensors(original, torch.neg)
    assert converted["embedding"] is converted["rest"][0]
    assert converted["rest"][1][0].tolist() == [0, -1] and converted["rest"][1][1] == "text"
    assert original["embedding"].tolist() == [0, 1, 2, 3]
