"""Lightning's private names: they are where we expect them, and only one file of ours uses them."""

import ast
import importlib
import re
import tomllib
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import Timer, WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from packaging.requirements import Requirement

from tests.training import trainer

ROOT = Path(__file__).parents[2]
INTERNALS = ROOT / "datamodules/lightning_internals.py"
PACKAGES = ("metalm", "callbacks", "lightning_modules", "datamodules")


def launcher():
    return trainer(L.Trainer, devices=2, strategy="ddp_spawn").strategy.launcher


# For each name, a function that gives what should have it.
OWNERS = {
    "_convert_precision_to_unified_args": lambda: importlib.import_module("lightning.fabric.connector"),
    "_init_dist_connection": lambda: importlib.import_module("lightning.fabric.utilities.distributed"),
    "_LRCallback": lambda: importlib.import_module("lightning.pytorch.tuner.lr_finder"),
    "_run": lambda: L.Trainer,
    "_run_stage": lambda: L.Trainer,
    "_val_check_time_interval": lambda: trainer(L.Trainer),
    "_checkpoint_connector": lambda: trainer(L.Trainer),
    "_select_ckpt_path": lambda: trainer(L.Trainer)._checkpoint_connector,
    "_CheckpointConnector": lambda: importlib.import_module(
        "lightning.pytorch.trainer.connectors.checkpoint_connector"
    ),
    "_signal_connector": lambda: trainer(L.Trainer),
    "_slurm_sigusr_handler_fn": lambda: trainer(L.Trainer)._signal_connector,
    "_sigterm_notifier_fn": lambda: trainer(L.Trainer)._signal_connector,
    "_accelerator_connector": lambda: trainer(L.Trainer),
    "_set_seed": lambda: LightningCLI,
    "_trainer": L.LightningModule,
    "_log_hyperparams": L.LightningModule,
    "_start_method": launcher,
    "_can_stop_early": lambda: trainer(L.Trainer).fit_loop,
    "_data_fetcher": lambda: trainer(L.Trainer).fit_loop,
    "_restarting": lambda: trainer(L.Trainer).fit_loop,
    "_batches_that_stepped": lambda: trainer(L.Trainer).fit_loop.epoch_loop,
    "_should_check_val_fx": lambda: trainer(L.Trainer).fit_loop.epoch_loop,
    "_broadcast_sigterm_tensor": lambda: trainer(L.Trainer).fit_loop.epoch_loop,
    "_combined_loader": lambda: trainer(L.Trainer).fit_loop.epoch_loop.val_loop,
    "_duration": Timer,
    "_experiment": lambda: CSVLogger("."),
    "_kwargs": lambda: TensorBoardLogger("."),
    "_average_model": WeightAveraging,
    "_after_closure": Precision,
    "_checkpoint_io": SingleDeviceStrategy,
    "_root_device": SingleDeviceStrategy,
    "_timeout": DDPStrategy,
    "_ddp_kwargs": DDPStrategy,
    "_setup_model": DDPStrategy,
}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def private_names(path):
    """Those that a file imports from Lightning, reads or sets on an object, or defines as a method."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "lightning":
            names |= {alias.name for alias in node.names} | set(node.module.split("."))
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            names |= {method.name for method in node.body if isinstance(method, ast.FunctionDef)}
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "setattr", "hasattr"):
            names.add(getattr(node.args[1], "value", None))
    return set(filter(is_private, names))


@pytest.mark.parametrize("name", sorted(private_names(INTERNALS)))
def test_lightning_still_has_the_private_name(name):
    assert name in OWNERS, f"Say in OWNERS where Lightning keeps {name}."
    try:
        found = hasattr(OWNERS[name](), name)
    except ImportError:
        found = False
    assert found, f"Lightning {L.__version__} has moved or removed {name}. Mend its use in {INTERNALS.name}."


def test_no_other_file_uses_one():
    """A name counts as Lightning's if its source has it, and ours never defines it."""
    theirs = set()
    for path in Path(L.__file__).parent.rglob("*.py"):
        theirs |= set(re.findall(r"(?:def |class |self\.)(_[A-Za-z]\w*)", path.read_text()))
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py") if path != INTERNALS]
    definition = r"(?:def |self\.|^    )(_[A-Za-z]\w*)(?=\(self|\(cls|\(\w+: |\($|:| =|,)"
    ours = {name for path in paths for name in re.findall(definition, path.read_text(), re.MULTILINE)}
    suspects = (theirs - ours) | (set(OWNERS) - {"_run"})
    used = {str(path.relative_to(ROOT)): sorted(private_names(path) & suspects) for path in paths}
    assert not {path: names for path, names in used.items() if names}, f"Move these to {INTERNALS.name}."


def test_no_other_file_touches_the_fit_loop():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    assert [path for path in paths if "fit_loop" in path.read_text()] == [INTERNALS]


def test_the_requirement_stops_at_a_release():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (lightning,) = (Requirement(line) for line in dependencies if line.startswith("lightning"))
    assert L.__version__ in lightning.specifier
    assert "<=" in {limit.operator for limit in lightning.specifier}
