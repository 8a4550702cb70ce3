"""Jobs that run beside the simulated MLU. Most pair stock Lightning's mistake with what metalm does instead."""

import os

import lightning
import torch
from lightning.pytorch.callbacks import Callback, DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

import metalm
from datamodules.errors import MetalmError
from metalm.accelerators.mlu import MLUAccelerator, MLUDDPStrategy, MLUPrecision, SingleMLUStrategy
from metalm.accelerators.runtimes import mlu_backend
from metalm.doctor import environment
from tests.distributed.fits import QUIET, fit


class Line(lightning.LightningModule):
    """One weight, whose gradient is the batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        self.log("rank", torch.tensor(float(self.global_rank)), sync_dist=True)
        return (self.weight * batch).sum()

    def validation_step(self, batch):
        torch.rand(1, device=self.device)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def _fit_line(trainer, gradients=(1.0, 1.0)):
    line, batches = Line(), DataLoader(torch.tensor(gradients))
    trainer.fit(line, batches, batches)
    return line


def _error(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except MetalmError as error:
        return str(error)
    return "no error"


def _stock(**settings):
    return lightning.Trainer(**QUIET | {"accelerator": MLUAccelerator(), "max_epochs": 1} | settings)


def fit_under_stock_trainer(model, data, trainer, plugin=False):
    """With our accelerator and strategy, and the precision as a name or as our plugin."""
    objects = {"accelerator": MLUAccelerator()}
    objects["strategy"] = SingleMLUStrategy() if trainer["devices"] == 1 else MLUDDPStrategy()
    if plugin:
        objects |= {"plugins": [MLUPrecision(trainer["precision"])], "precision": None}
    return fit(model, data, trainer | objects, make_trainer=lightning.Trainer)


def refusals():
    mlu = mlu_backend()
    on_mlu = SingleDeviceStrategy("mlu:0")
    errors = {
        "stock_single": _error(_fit_line, _stock(devices=1)),
        "stock_precision": _error(_fit_line, _stock(devices=1, strategy=on_mlu, precision="bf16-mixed")),
        "stock_float64": _error(_fit_line, _stock(devices=1, strategy=SingleMLUStrategy(), precision="64-true")),
        "three_devices": _error(metalm.Trainer, accelerator="mlu", devices=3),
        "float64": _error(metalm.Trainer, accelerator="mlu", precision="64-true"),
        "fsdp": _error(metalm.Trainer, accelerator="mlu", strategy="fsdp"),
    }
    supported, mlu.is_bf16_supported = mlu.is_bf16_supported, lambda: False
    errors["bf16"] = _error(metalm.Trainer, accelerator="mlu", precision="bf16-mixed")
    mlu.is_bf16_supported = supported
    os.environ["MLU_VISIBLE_DEVICES"] = ""
    errors["hidden"] = _error(metalm.Trainer, accelerator="mlu")
    errors["auto_when_hidden"] = metalm.Trainer(**QUIET).strategy.root_device.type
    del os.environ["MLU_VISIBLE_DEVICES"]
    return errors


def stock_ddp_refusal():
    return _error(_fit_line, _stock(devices=2))


def overflow():
    """The first gradient overflows once it is scaled, and the second does not."""
    trainer = metalm.Trainer(**QUIET, accelerator="mlu", devices=1, precision="16-mixed", max_epochs=1)
    line = _fit_line(trainer, (1e36, 3.0))
    return {"weight": line.weight.item(), "scale": trainer.precision_plugin.scaler.get_scale()}


def first_draws():
    """The first random number of training, with and without a sanity check that draws some."""

    class Draw(Callback):
        def on_train_start(self, trainer, module):
            draws.append(torch.rand(1, device=module.device).item())

    draws = []
    for steps in (0, 2):
        lightning.seed_everything(0)
        _fit_line(_stock(devices=1, strategy=SingleMLUStrategy(), num_sanity_val_steps=steps, callbacks=[Draw()]))
    return draws


def statistics():
    held = torch.zeros(250_000, device="mlu:0")
    logger = CSVLogger("statistics")
    settings = {"logger": logger, "callbacks": [DeviceStatsMonitor()], "log_every_n_steps": 1}
    _fit_line(_stock(devices=1, strategy=SingleMLUStrategy(), **settings))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return {"csv": file.read(), "held": held.nbytes}


def logged_mean():
    trainer = _stock(devices=2, strategy=MLUDDPStrategy())
    _fit_line(trainer)
    on_host = torch.tensor([1.0 + trainer.global_rank])
    return {"logged": trainer.callback_metrics["rank"].item(), "reduced": trainer.strategy.reduce(on_host).tolist()}


def pinned_batches(model, data):
    class Look(Callback):
        def on_train_start(self, trainer, module):
            pinned.append(next(iter(trainer.train_dataloader)).input_ids.is_pinned())

    pinned = []
    trainer = metalm.Trainer(**QUIET, accelerator="mlu", devices=1, max_steps=1, callbacks=[Look()])
    trainer.fit(metalm.CausalLM(**model), metalm.MetadataDataModule(**data, seq_len=32))
    return pinned


def out_of_memory(model, data):
    with mlu_backend().limited_memory(500_000):
        return _error(fit, model, data, {"accelerator": "mlu", "devices": 1})


def surroundings():
    devices = [(device.device_type, device.memory) for device in environment.find_devices()]
    return {"devices": devices, "fork_safe": os.environ.get("PYTORCH_CNDEV_BASED_MLU_CHECK")}


def simulator_checks():
    """The strictness that the other tests rely on."""
    mlu_backend()
    first, second, failures = torch.ones(2, device="mlu:0"), torch.ones(2, device="mlu:1"), []
    for other in (second, torch.ones(2)):
        try:
            first + other
        except RuntimeError as error:
            failures.append(str(error))
    host_state = torch.get_rng_state()
    torch.rand(1, device="mlu:0")
    return {
        "failures": failures,
        "own_generator": torch.equal(host_state, torch.get_rng_state()),
        "float64": (torch.ones((), dtype=torch.float64, device="mlu:0") + 2**-30).item(),
    }
