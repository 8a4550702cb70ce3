"""Lightning's Trainer, with our device selection and defaults."""

import logging
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import fsspec
import lightning as L
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from callbacks.checkpointing.checkpoints import Checkpoints
from callbacks.checkpointing.stopping import StopPredicting, leave
from callbacks.checkpointing.writers import use_atomic_io
from callbacks.progress import Progress, ProgressLines, RunRecord, can_redraw
from callbacks.schedule import FinalValidation, TokenBudget
from callbacks.throughput import Throughput
from callbacks.xla_report import XLAReport
from datamodules.base import DataModule
from datamodules.errors import MetalmError, made_safe, require_at_least
from datamodules.files import explaining_disks, resolve_url
from datamodules.lightning_internals import HookedTrainer, attached_trainer, start_method
from lightning_modules.base import TaskModule
from lightning_modules.devices import strategy_traits, uses_whole_mesh
from metalm.accelerators.launchers import launched_nodes
from metalm.accelerators.selection import device_arguments
from metalm.endings import ending_with_the_first_rank, explaining_deaths, interruptible
from metalm.runs.logs import BucketLogger, RunLogger, Uploading
from metalm.runs.resuming import RunKeeper, saves_checkpoints

_PLACEMENT = ("accelerator", "devices", "strategy", "precision", "num_nodes")


class Trainer(HookedTrainer):
    """Lightning's Trainer. The arguments that are not described here mean what they do there.

    Example:
        ```python
        trainer = metalm.Trainer(max_steps=100, run_name="first")
        trainer.fit(metalm.CausalLM("distilbert/distilgpt2"), metalm.MetadataDataModule("train.jsonl", seq_len=128))
        ```

    Args:
        accelerator: tpu, gpu, cpu, mlu, xla or auto. A missing device is an error.
        devices: A count per node, a list of indices, or auto.
        strategy: auto, ddp or fsdp.
        precision: 32-true, bf16-mixed, 16-mixed or bf16-true.
        num_nodes: The number of machines.
        plugins: Lightning plugins.
        run_name: The run's folder, inside `default_root_dir`. A named run carries on from its newest checkpoint.
            Without a name, each run gets a new folder.
        default_root_dir: Where runs are kept.
        max_epochs: Stop after this many epochs. Without `max_steps` or `max_tokens`, the default is one.
        max_steps: Stop after this many optimizer steps.
        max_tokens: Stop with the step that reaches this many text tokens. Metadata and padding do not count.
        logger: TensorBoard, in the run's folder, unless you give your own or false.
        callbacks: Added to ours. One of the same class as ours replaces it.
        log_every_n_steps: How often figures are read from the device and logged.
        check_val_every_n_epoch: Validate in every so many epochs. The default is each one; a whole number in
            `val_check_interval` then counts batches across epochs, which differ in length.
        num_sanity_val_steps: Validation batches to run before training.
        enable_checkpointing: Whether to save checkpoints. `metalm.Checkpoints` in `callbacks` says when.
        enable_progress_bar: Whether to show progress.
        enable_model_summary: Whether to print a table of the layers.
    """

    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        devices: list[int] | str | int = "auto",
        strategy: str | Strategy = "auto",
        precision: str | int | None = None,
        num_nodes: int = 1,
        plugins: Any = None,
        run_name: str | None = None,
        default_root_dir: str | Path = "runs",
        max_epochs: int | None = None,
        max_steps: int = -1,
        max_tokens: int | float | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: list[L.Callback] | L.Callback | None = None,
        log_every_n_steps: int = 10,
        check_val_every_n_epoch: int | None = None,
        num_sanity_val_steps: int = 0,
        enable_checkpointing: bool = True,
        enable_progress_bar: bool = True,
        enable_model_summary: bool = False,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        val_check_interval: int | float | str | timedelta | dict[str, int] | None = None,
        max_time: str | timedelta | dict[str, int] | None = None,
        min_epochs: int | None = None,
        min_steps: int | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        fast_dev_run: int | bool = False,
        deterministic: bool | Literal["warn"] | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        enable_autolog_hparams: bool = True,
        model_registry: str | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__", "run_name")}
        quieten()
        if max_tokens is not None:
            require_at_least("trainer.max_tokens", max_tokens, 1)
        self.max_tokens = max_tokens
        self._keeper = RunKeeper(None if run_name is None else str(run_name))
        resolve_url(str(default_root_dir))
        self.configured_seed: int | None = None  # A config's `seed_everything`, which resuming may not change.
        # The checkpoint of the run under way. Lightning loads it only after the data, which needs its tokenizer.
        self.starts_from: str | None = None
        self._unnamed_folder: str | None = None
        self._placement: dict[str, Any] | None = None
        if isinstance(accelerator, str) and isinstance(strategy, str) and not plugins:
            self._placement = {name: options[name] for name in _PLACEMENT}
        for name in (*_PLACEMENT, "plugins"):
            del options[name]
        options |= device_arguments(accelerator, devices, strategy, precision, num_nodes, plugins)
        super().__init__(**with_our_defaults(options, self._keeper.name))
        use_atomic_io(self)

    @property
    def log_dir(self) -> str | None:
        """The run's folder, whatever the logger. Every rank must ask."""
        if self._keeper.name is not None:
            return f"{self.default_root_dir.rstrip('/')}/{self._keeper.name}"
        if isinstance(self.logger, TensorBoardLogger | CSVLogger) or not saves_checkpoints(self):
            return super().log_dir
        if self._unnamed_folder is None and self.is_global_zero:
            self._unnamed_folder = TensorBoardLogger(self.default_root_dir, name="").log_dir
            filesystem, path = fsspec.core.url_to_fs(self._unnamed_folder)
            filesystem.makedirs(path, exist_ok=True)
        return self.strategy.broadcast(self._unnamed_folder)

    def fit(
        self,
        model: L.LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: L.LightningDataModule | None = None,
        ckpt_path: str | Path | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """As Lightning's, but a named or interrupted run carries on, and Ctrl-C raises KeyboardInterrupt."""
        with (
            explaining_disks(self.default_root_dir, " Earlier checkpoints are intact."),
            self._keeper.holding_the_name(self),
        ):
            self._prepare_before_forking(model, datamodule or train_dataloaders, ckpt_path)
            with interruptible(), ending_with_the_first_rank(self.strategy), explaining_deaths():
                super().fit(model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, weights_only)

    validate = interruptible()(L.Trainer.validate)
    test = interruptible()(L.Trainer.test)
    predict = interruptible()(L.Trainer.predict)

    @property
    def _forks(self) -> bool:
        """Whether the ranks are copies of this process, which gets back only the weights."""
        return start_method(self) is not None

    def _prepare_before_forking(self, model: L.LightningModule, data: Any, ckpt_path: Any) -> None:
        """Adapters and added tokens must exist here too, or their trained weights would have nowhere to go."""
        if self._forks and isinstance(model, TaskModule) and isinstance(data, DataModule):
            self.strategy.connect(model)
            model.trainer = data.trainer = self
            self.starts_from = self._keeper.start_of_fit(self, model, self.fit_ckpt_path(ckpt_path)).path
            model.offer_defaults(data, "fit")
            self.starts_from = None
            model.prepare(data.describe())
            model.trained_on = model.description

    def save_checkpoint(
        self, filepath: str | Path, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        with strategy_traits(self).saving():
            super().save_checkpoint(filepath, bool(weights_only), storage_options)

    def around_run(self, run: Callable[[Any], Any], model: L.LightningModule, ckpt_path: Any) -> Any:
        if start_method(self) == "fork":
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and a rank would wait for them for ever.
        with self._keeper.starting(self, model, ckpt_path and str(ckpt_path)) as start:
            self.starts_from = start
            try:
                result = run(start)
            except SIGTERMException:  # Lightning's, which has the exit status 0.
                leave(self, signal.SIGTERM)
            except (RuntimeError, MemoryError, ValueError) as error:
                from metalm.doctor.advice import is_out_of_memory, out_of_memory_advice

                if isinstance(error, MetalmError) or not is_out_of_memory(error):
                    raise
                raise MetalmError(out_of_memory_advice(self, model)) from error
            finally:
                self.starts_from = None
            if self.received_sigterm:  # Lightning misses a signal that comes after the last batch.
                leave(self, signal.SIGTERM)
        return result

    def around_loop(self, loop: Callable[[], Any]) -> Any:
        return self._keeper.run_loop(self, loop)


def scoring_trainer(module: TaskModule, **options: Any) -> Trainer:
    """A Trainer that writes nothing, on the devices that `module` last ran on. An XLA process can use no others."""
    last = attached_trainer(module)
    placement: dict[str, Any]
    if isinstance(last, Trainer) and last._placement:
        placement = dict(last._placement)
        if last._forks:
            placement |= {"devices": 1, "strategy": "auto"}
    elif uses_whole_mesh():
        placement = {"accelerator": "xla"}
    elif nodes := launched_nodes():
        placement = {"num_nodes": nodes}
    else:
        placement = {"devices": 1}
    return Trainer(**placement, logger=False, enable_checkpointing=False, **options)


# What we add to Lightning's arguments: a logger, callbacks and a length.

# These are on by default here, and Lightning refuses `barebones` beside them.
_BAREBONES = {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 0}


def with_our_defaults(given: Mapping[str, Any], run_name: str | None) -> dict[str, Any]:
    """The arguments for `lightning.Trainer`."""
    options = dict(given)
    if options["barebones"]:
        options |= _BAREBONES
    elif options["logger"] is None or options["logger"] is True:
        root = options["default_root_dir"]
        kind = BucketLogger if _is_bucket(root) else RunLogger
        options["logger"] = kind(root, name="", version=run_name, default_hp_metric=False)
    elif type(options["logger"]) is TensorBoardLogger and _is_bucket(options["logger"].save_dir):
        raise MetalmError("A TensorBoardLogger loses points in a bucket. Leave trainer.logger out, and ours is used.")
    if options["check_val_every_n_epoch"] is None and not isinstance(options["val_check_interval"], int):
        options["check_val_every_n_epoch"] = 1
    has_token_budget = options.pop("max_tokens") is not None
    if options["max_epochs"] is None and options["max_steps"] < 0:
        options["max_epochs"] = -1 if has_token_budget else max(options["min_epochs"] or 1, 1)
    options["callbacks"] = _callbacks(options)
    return options


def _is_bucket(root: Any) -> bool:
    return not isinstance(resolve_url(str(root))[0], LocalFileSystem)


def _callbacks(options: Mapping[str, Any]) -> list[L.Callback]:
    """The user's, and those of ours that they do not replace."""
    given = options["callbacks"]
    given = [given] if isinstance(given, L.Callback) else list(given or ())
    ours: list[L.Callback] = [Throughput(), RunRecord(), FinalValidation(), StopPredicting()]
    if getattr(options["accelerator"], "device_type", None) == "xla":
        ours.append(XLAReport())
    if isinstance(options["logger"], BucketLogger):
        ours.append(Uploading())
    if options["enable_checkpointing"]:
        ours.append(Checkpoints())
    if options["enable_progress_bar"] and not any(isinstance(callback, ProgressBar) for callback in given):
        ours.append(Progress() if can_redraw() else ProgressLines())
    kept = [own for own in ours if not any(isinstance(callback, type(own)) for callback in given)]
    # TokenBudget comes first, since the others must know a run's last step when the run begins.
    return [TokenBudget(), *given, *kept]


# Silence what our dependencies say about a healthy run. Each entry says why it does not apply.

_HARMLESS = (
    # The last step of a run is always logged.
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    # A run without validation data.
    r"Total length of `list` across ranks is zero",
    # Lightning's own use of torch's pytree.
    r".*isinstance\(treespec, LeafSpec\)",
)
# Advertisements, devices that were not asked for, and a line that lands in the middle of the progress bar.
_NOISE = ("Tip:", "available: False", "`Trainer.fit` stopped: `max_")


def _is_not_noise(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _NOISE)


def quieten() -> None:
    for message in _HARMLESS:
        warnings.filterwarnings("ignore", message)
    notices = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    notices.addFilter(_is_not_noise)
    notices.addFilter(made_safe)  # Lightning names a checkpoint by its whole URL.
