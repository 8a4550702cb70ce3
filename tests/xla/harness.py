"""Run any module on XLA and on the CPU, and check the fixed-shape guarantee from torch_xla's own counters.

A new task needs only this:

    def build():
        return MyModule(folder), MyDataModule(...)

    run, reference = fit_on_both(build, max_steps=10)
    assert_fixed_shapes(run)
    assert_same_losses(run, reference)
"""

import argparse
import calendar
import difflib
import inspect
import math
import os
import random
import re
import statistics
import zipfile
from collections import defaultdict
from dataclasses import dataclass

import lightning
import pytest
import torch

import metalm

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def counters():
    """Compilations, reads by the host, and fallbacks so far. Independent of the product's own report."""
    from torch_xla.debug import metrics

    compilations, reads = ((metrics.metric_data(name) or [0])[0] for name in ("CompileTime", "TransferFromDeviceTime"))
    # The exception is `Tensor.item()`, which is one of the reads.
    names = [name for name in metrics.counter_names() if name.startswith("aten::") and "_local_scalar" not in name]
    return compilations, reads, {name: metrics.counter_value(name) for name in names}


def forget_graphs():
    """A graph left by an earlier test would hide a late compilation. The cache cannot be cleared, only crowded out."""
    import torch_xla

    for size in range(int(os.environ["XLA_COMPILATION_CACHE_SIZE"])):
        pending = torch.zeros(size + 2).to("xla") + 1
        torch_xla.sync()
        del pending


@dataclass
class Batch:
    """One batch, and everything up to the start of the next."""

    phase: str
    step: int
    shape: tuple
    logged: bool
    loss: torch.Tensor | None = None
    ends_epoch: bool = False
    compilations: int = 0
    reads: int = 0


class Run(lightning.Callback):
    """Records each batch of a run, without touching the device until the run is over."""

    def __init__(self):
        self.batches = []
        self.validations = []
        self.fallbacks = set()
        self._counters = None

    def _open(self, trainer, phase, batch):
        self._close(trainer)
        shape = tuple(tuple(field.shape) for field in batch if isinstance(field, torch.Tensor))
        step = trainer.global_step + 1
        logged = step % trainer.log_every_n_steps == 0 or step == trainer.max_steps
        self.batches.append(Batch(phase, trainer.global_step, shape, logged, ends_epoch=trainer.is_last_batch))

    def _close(self, trainer):
        if trainer.strategy.root_device.type != "xla":
            return
        before, self._counters = self._counters, counters()
        if before:
            self.batches[-1].compilations += self._counters[0] - before[0]
            self.batches[-1].reads += self._counters[1] - before[1]
            self.fallbacks |= {name for name, count in self._counters[2].items() if count != before[2].get(name)}

    def on_train_batch_start(self, trainer, module, batch, index):
        self._open(trainer, "train", batch)

    def on_validation_start(self, trainer, module):
        if self.batches:
            self.batches[-1].logged = True  # The step gets a point of `val/loss`, and Lightning measures the loaders.

    def on_validation_batch_start(self, trainer, module, batch, index, dataloader_idx=0):
        self._open(trainer, "validation", batch)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.batches[-1].loss = outputs["loss"]

    def on_validation_end(self, trainer, module):
        self.validations.append({k: v for k, v in trainer.callback_metrics.items() if k.startswith("val/")})

    def on_train_end(self, trainer, module):
        self._close(trainer)

    @property
    def training(self):
        return [batch for batch in self.batches if batch.phase == "train"]

    @property
    def losses(self):
        return [batch.loss.item() for batch in self.training]

    @property
    def compilations(self):
        return sum(batch.compilations for batch in self.batches)


def stock_trainer(accelerator="xla", devices=1, strategy="auto", precision=None, plugins=(), **settings):
    """`lightning.Trainer`, with our classes for XLA."""
    from metalm.accelerators.xla import xla_arguments

    arguments = {"accelerator": "cpu", "precision": precision, "plugins": []}
    if accelerator != "cpu":
        arguments = xla_arguments(accelerator, devices, strategy, precision)
    arguments["plugins"] += plugins
    return lightning.Trainer(**arguments, **(QUIET | settings))


def fit(build, trainer=stock_trainer, accelerator="xla", callbacks=(), ckpt_path=None, seed=0, **settings):
    """Fit the module and the data that `build()` returns. The run has them as `.module`, `.data` and `.trainer`."""
    torch.manual_seed(seed)
    run = Run()
    run.module, run.data = build()
    run.trainer = trainer(accelerator=accelerator, callbacks=[run, *callbacks], **(QUIET | {"devices": 1} | settings))
    run.trainer.fit(run.module, run.data, ckpt_path=ckpt_path)
    return run


def fit_on_both(build, devices=1, strategy="auto", callbacks=(), **settings):
    """The same fit under `metalm.Trainer`, on XLA with late compilations fatal, and on the CPU.

    The CPU's batches are as large as all the devices' together.
    """

    def build_for_cpu():
        module, data = build()
        data.batch_size *= devices
        return module, data

    stock_trainer(devices=devices)  # Chooses the mode of the process, before any tensor does.
    forget_graphs()
    on_xla = {"devices": devices, "strategy": strategy, "callbacks": [metalm.XLAReport("fail"), *callbacks]}
    return fit(build, metalm.Trainer, **on_xla, **settings), fit(build_for_cpu, metalm.Trainer, "cpu", **settings)


def late_compilations(run):
    """Batches that compiled after their shape's first two optimizer steps, or first two validation batches."""
    uses, late = defaultdict(set), []
    for position, batch in enumerate(run.batches):
        seen = uses[batch.phase, batch.shape]
        seen.add(batch.step if batch.phase == "train" else position)
        if batch.compilations and len(seen) > 2:
            late.append(batch)
    return late


def assert_fixed_shapes(run):
    assert late_compilations(run) == []
    assert run.fallbacks == set()
    quiet = [batch for batch in run.training if not batch.logged and not batch.ends_epoch]
    assert quiet
    assert [batch for batch in quiet if batch.reads] == []


def assert_same_losses(run, reference, tolerance=1e-4):
    assert run.losses == pytest.approx(reference.losses, abs=tolerance)
    assert len(run.validations) == len(reference.validations)
    for ours, theirs in zip(run.validations, reference.validations, strict=True):
        assert float(ours["val/loss"]) == pytest.approx(float(theirs["val/loss"]), abs=tolerance)


def assert_same_weights(module, reference, tolerance=1e-4):
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=tolerance, rtol=0)


class Probe(lightning.Callback):
    """Calls `look(trainer, module)` at the end of training, while the model is still on the device."""

    def __init__(self, look):
        self.look = look

    def on_train_end(self, trainer, module):
        self.seen = self.look(trainer, module)


def prose(count):
    """Real English of mixed length, with a title and a source: the docstrings of the standard library."""
    records = [
        {"text": " ".join(text.split())[:300], "title": name, "source": module.__name__}
        for module in (argparse, calendar, difflib, inspect, statistics)
        for name, value in sorted(vars(module).items())
        if inspect.isfunction(value) and (text := inspect.getdoc(value))
    ]
    random.Random(0).shuffle(records)
    assert len(records) >= count
    return records[:count]


def load_portable(path):
    """Load a checkpoint, after checking that it names no XLA device or class."""
    with zipfile.ZipFile(path) as archive:
        (index,) = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
    for sign in (b"torch_xla", b"xla:", b"_rebuild_device_tensor"):
        assert sign not in index
    return torch.load(path, weights_only=True)


def share(tensor):
    """The part of a tensor that one device of the mesh holds, from the sharding that XLA reports for it."""
    import torch_xla

    tiles = re.search(r"devices=\[([\d,]+)\]", torch_xla._XLAC._get_xla_sharding_spec(tensor))
    return 1 / math.prod(map(int, tiles[1].split(","))) if tiles else 1.0
