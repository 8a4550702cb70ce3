import lightning
import pytest
import torch

from datamodules.errors import MetalmError
from lightning_modules.devices import _TPU_CHIPS
from metalm import PJRTAccelerator, PJRTStrategy
from metalm.accelerators import runtimes as xla_runtime
from metalm.accelerators.runtimes import tpu_is_available
from metalm.accelerators.xla import xla_arguments
from tests.xla.harness import QUIET, stock_trainer
from tests.xla.plain import PlainLM, batches

TPU_V4, NETWORK_CARD, OTHER_VENDOR = ("0x1ae0", "0x005e"), ("0x1ae0", "0x0042"), ("0x8086", "0x005e")


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Replace the PCI bus with a folder, and return a function that adds a card to it."""
    bus = tmp_path / "pci"
    monkeypatch.setattr("lightning_modules.devices.PCI_DEVICES", bus)

    def add(card):
        (slot := bus / "-".join(card)).mkdir(parents=True)
        (slot / "vendor").write_text(card[0] + "\n")
        (slot / "device").write_text(card[1] + "\n")

    return add


def test_a_tpu_is_found_by_vendor_and_device(plug_in, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    plug_in(NETWORK_CARD)
    plug_in(OTHER_VENDOR)
    assert not tpu_is_available()
    plug_in(TPU_V4)
    assert tpu_is_available()


def test_we_know_every_chip_that_torch_xla_knows():
    from torch_xla._internal import tpu

    assert set(tpu._TPU_PCI_DEVICE_IDS) <= _TPU_CHIPS


def test_a_tpu_host_set_to_another_backend_is_not_a_tpu_run(plug_in):
    plug_in(TPU_V4)
    assert not tpu_is_available()
    with pytest.raises(MetalmError, match=r"PJRT_DEVICE=CPU\. Set PJRT_DEVICE=TPU"):
        xla_arguments("tpu", 1, "auto", None)


def test_without_a_tpu_a_trainer_does_not_ask_the_metadata_server(plug_in, monkeypatch):
    from lightning.fabric.accelerators import XLAAccelerator
    from torch_xla._internal import tpu

    monkeypatch.setattr(tpu, "_get_metadata", lambda key: pytest.fail(f"asked for {key}"))
    xla_runtime.skip_metadata_server(settings := {})
    for name in ("TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE"):
        monkeypatch.setenv(name, settings[name])
    XLAAccelerator.is_available.cache_clear()
    XLAAccelerator.auto_device_count.cache_clear()
    lightning.Trainer(accelerator="cpu", **QUIET)


def test_a_real_tpu_keeps_its_metadata_server(plug_in):
    plug_in(TPU_V4)
    xla_runtime.skip_metadata_server(settings := {})
    assert settings == {}


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"accelerator": "tpu"}, "no TPU.*accelerator=xla and PJRT_DEVICE=CPU"),
        ({"devices": 3}, "devices=1 or devices=auto"),
        ({"devices": 0}, "devices=1 or devices=auto"),
        ({"devices": [1]}, "devices=1 or devices=auto"),
        ({"strategy": "deepspeed"}, "Use auto or ddp"),
        ({"strategy": "fsdp"}, "needs several devices"),
        ({"precision": "16-mixed"}, "Use bf16-mixed"),
        ({"precision": "64-true"}, "Use bf16-mixed"),
        ({"num_nodes": 2}, "num_nodes=1"),
    ],
)
def test_what_cannot_be_honoured_is_one_line_with_a_remedy(plug_in, settings, remedy):
    with pytest.raises(MetalmError, match=remedy) as caught:
        stock_trainer(**settings)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("devices", "indices"),
    [("auto", [0, 1, 2, 3]), (-1, [0, 1, 2, 3]), ("4", [0, 1, 2, 3]), (1, [0]), ([1], [1]), ("2,", [2])],
)
def test_devices_are_one_or_all(monkeypatch, devices, indices):
    monkeypatch.setattr(xla_runtime, "count_devices", lambda: 4)
    assert PJRTAccelerator.parse_devices(devices) == indices


@pytest.mark.parametrize("devices", [2, [0, 1], [4], "many"])
def test_part_of_a_host_is_refused(monkeypatch, devices):
    monkeypatch.setattr(xla_runtime, "count_devices", lambda: 4)
    with pytest.raises(MetalmError, match="XLA has 4 here"):
        PJRTAccelerator.parse_devices(devices)


def test_a_slice_of_several_hosts_is_refused(monkeypatch):
    monkeypatch.setattr("torch_xla.runtime.process_count", lambda: 4)
    with pytest.raises(MetalmError, match="several hosts"):
        stock_trainer()


def test_a_mesh_after_one_device_asks_for_a_new_process(monkeypatch):
    torch.zeros(1).to("xla")
    monkeypatch.setattr(xla_runtime, "count_devices", lambda: 2)
    with pytest.raises(MetalmError, match="Start a new process"):
        stock_trainer(devices=2)


def test_without_torch_xla_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(xla_runtime, "torch_xla_is_installed", lambda: False)
    with pytest.raises(MetalmError, match=r"pip install '\.\[xla\]'"):
        stock_trainer()


def test_the_variable_that_rounds_float32_is_refused(monkeypatch):
    monkeypatch.setenv("XLA_USE_BF16", "1")
    with pytest.raises(MetalmError, match="Unset it"):
        xla_runtime.require_torch_xla()


def test_the_accelerator_and_the_strategy_insist_on_each_other(gpt2):
    with pytest.raises(MetalmError, match="Pass accelerator=PJRTAccelerator"):
        lightning.Trainer(accelerator="cpu", strategy=PJRTStrategy())
    with pytest.raises(MetalmError, match="Pass strategy=PJRTStrategy"):
        lightning.Trainer(accelerator=PJRTAccelerator(), max_steps=1, **QUIET).fit(PlainLM(gpt2), batches())
