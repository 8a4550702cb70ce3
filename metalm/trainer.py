"""Lightning's Trainer, with our device selection and defaults."""

import logging
import re
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import lightning as L
import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from callbacks.checkpointing.checkpoints import Checkpoints
from callbacks.checkpointing.stopping import StopScoring, leave
from callbacks.checkpointing.writers import use_atomic_io
from callbacks.progress import Progress, ProgressLines, RunRecord, can_redraw
from callbacks.samples import DefaultSamples
from callbacks.schedule import TokenBudget, ValidationSchedule
from callbacks.throughput import Throughput
from callbacks.xla_report import XLAReport
from datamodules.base import DataModule
from datamodules.errors import MetalmError, made_safe, require_at_least
from datamodules.files import explaining_disks, make_folder, resolve_url
from datamodules.lightning_internals import HookedTrainer, attached_trainer, start_method
from lightning_modules.base import TaskModule
from lightning_modules.devices import strategy_traits, uses_whole_mesh
from metalm.accelerators.launchers import launched_nodes
from metalm.accelerators.selection import device_arguments
from metalm.endings import ending_with_the_first_rank, exiting_at_signals, explaining_deaths, interruptible, requeuing
from metalm.runs.logs import BucketLogger, Uploading, default_logger, is_bucket
from metalm.runs.resuming import RunKeeper, saves_checkpoints

_PLACEMENT = ("accelerator", "devices", "strategy", "precision", "num_nodes")
# These are on by default here, and Lightning refuses `barebones` beside them.
_BAREBONES = {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 0}
_HARMLESS_WARNINGS = (
    # The last step of a run is always logged.
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    # A run without validation data.
    r"Total length of `list` across ranks is zero",
    # Lightning's own use of torch's pytree.
    r".*isinstance\(treespec, LeafSpec\)",
)
# Lightning's advertisements, its echoes of the user's settings, and what a run's first lines say more plainly.
_NOTICES = re.compile(
    r"Tip:|[GT]PU available: |You are using a CUDA device|LOCAL_RANK: |Automatic Mixed Precision|was configured so"
    r"|Initializing distributed|All distributed processes registered|`Trainer.fit` stopped: `max_"
    r"|(Restoring states|Restored all states|Loaded model weights) from the checkpoint"
)
_LIGHTNING_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.distributed",
)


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
        check_val_every_n_epoch: Validate in every so many epochs. Without it or `val_check_interval`, a run with a
            logger validates before its first step and about ten more times, in about a tenth of its work.
        val_check_interval: As Lightning's. Alone, a whole number counts batches across epochs, which differ in length.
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
        _quieten()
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
        super().__init__(**_with_our_defaults(options, self._keeper.name))
        # The schedule must see a stop that any callback asks for, Lightning's `Timer` too, and precede those that save.
        schedule = ValidationSchedule(val_check_interval is None and check_val_every_n_epoch is None)
        self.callbacks: list[L.Callback] = [*self.callbacks, schedule]
        self.callbacks.sort(key=lambda callback: isinstance(callback, Checkpoint))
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
            make_folder(self._unnamed_folder)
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
        can_carry_on = self._keeper.name is not None and saves_checkpoints(self)
        with (
            requeuing(can_carry_on) if self.may_requeue else exiting_at_signals(),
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

    def _prepare_before_forking(self, model: L.LightningModule, data: object, ckpt_path: str | Path | None) -> None:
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

    def around_run(self, run: Callable[[Any], Any], model: L.LightningModule, ckpt_path: str | Path | None) -> Any:
        if start_method(self) == "fork":
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and a rank would wait for them for ever.
        with self._keeper.starting(self, model, str(ckpt_path) if ckpt_path else None) as start:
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


def _with_our_defaults(arguments: Mapping[str, Any], run_name: str | None) -> dict[str, Any]:
    """The arguments for `lightning.Trainer`, with our logger, callbacks and length."""
    options = dict(arguments)
    if options["barebones"]:
        options |= _BAREBONES
    elif options["logger"] is None or options["logger"] is True:
        options["logger"] = default_logger(options["default_root_dir"], run_name)
    elif type(options["logger"]) is TensorBoardLogger and is_bucket(options["logger"].save_dir):
        raise MetalmError("A TensorBoardLogger loses points in a bucket. Leave trainer.logger out, and ours is used.")
    if options["check_val_every_n_epoch"] is None and not isinstance(options["val_check_interval"], int):
        options["check_val_every_n_epoch"] = 1
    has_token_budget = options.pop("max_tokens") is not None
    if options["max_epochs"] is None and options["max_steps"] < 0:
        options["max_epochs"] = -1 if has_token_budget else max(options["min_epochs"] or 1, 1)
    options["callbacks"] = _callbacks(options)
    return options


def _callbacks(options: Mapping[str, Any]) -> list[L.Callback]:
    """The user's, and those of ours that they do not replace."""
    users = [options["callbacks"]] if isinstance(options["callbacks"], L.Callback) else list(options["callbacks"] or ())
    # The samples are taken before `Throughput` restarts its clock after a validation.
    ours: list[L.Callback] = [DefaultSamples(), Throughput(), RunRecord(), StopScoring()]
    if getattr(options["accelerator"], "device_type", None) == "xla":
        ours.append(XLAReport())
    if isinstance(options["logger"], BucketLogger):
        ours.append(Uploading())
    if options["enable_checkpointing"]:
        ours.append(Checkpoints())
    if options["enable_progress_bar"] and not any(isinstance(callback, ProgressBar) for callback in users):
        ours.append(Progress() if can_redraw() else ProgressLines())
    kept = [default for default in ours if not any(isinstance(callback, type(default)) for callback in users)]
    # TokenBudget comes first, since the others must know a run's last step when that step begins.
    return [TokenBudget(), *users, *kept]


def _quieten() -> None:
    for message in _HARMLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    for name in _LIGHTNING_LOGGERS:
        logging.getLogger(name).addFilter(_is_not_a_notice)
        logging.getLogger(name).addFilter(made_safe)  # Lightning names a file by its whole URL.


def _is_not_a_notice(record: logging.LogRecord) -> bool:
    return not _NOTICES.search(record.getMessage())
