"""Step 2: train one run to its end, or carry on with it, and record that."""

import dataclasses
import hashlib
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import lightning as L
import torch
from jsonargparse import Namespace
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from callbacks.samples import DefaultSamples
from callbacks.throughput import flops_per_token
from datamodules.errors import Diverged, MetalmError
from datamodules.files import resolve_url
from lightning_modules.attention.packed import require_positions
from lightning_modules.base import TaskModule
from lightning_modules.saving.checkpoint import read_index
from metalm.accelerators.selection import named_device_type
from metalm.experiments import branching
from metalm.experiments.config import with_trainer_settings
from metalm.experiments.folders import BEGUN, FINISHED, Record
from metalm.experiments.planning import Run
from metalm.experiments.scoring import curve_loss, require_unchanged
from metalm.reports.report import model_text, versions
from metalm.runs.identity import config_identity

_CURVE = "_Curve"  # The key of `_RunWatcher` among a checkpoint's callbacks. Stored checkpoints depend on it.


def train(run: Run, others: Sequence[Run]) -> None:
    """Write the run's result.json. It may branch from one of the `others`, and saves where they branch from it."""
    rank_zero_info(f"Training {run.folder.name}")
    spec = run.arm.data.spec
    record = {
        "identity": dict(run.identity),
        **dataclasses.asdict(run.arm.pins),
        "held_out": spec.validation_fraction if spec.holds_out else 0.0,
        "curve_scoring": run.arm.curve_key,
    }
    relatives = branching.relatives(run, others)
    holders = relatives | {run: run.steps}
    saved = {step: holder for holder, shared in holders.items() for step in holder.folder.forks() if step <= shared}
    if not run.folder.checkpoints.steps():
        _begin(run, record, saved)
    waiting = {other: shared for other, shared in relatives.items() if not other.folder.has(FINISHED)}
    try:
        measured = _fit(run, _RunWatcher(run, waiting, saved))
    except Diverged as error:
        rank_zero_info(f"{run.folder.name} diverged. It is marked so, and the other runs go on.\n{error}")
        measured = {"diverged": True}
    else:
        measured["curve"] = _curve_before(measured["curve"][0][0], run, saved) + measured["curve"]
    begun = run.folder.read(BEGUN) or record
    if begun["curve_scoring"] != record["curve_scoring"]:
        record["curve_scoring"] = None  # Its earlier points were measured on other text.
    run.folder.write(FINISHED, record | {"branched": begun.get("branched"), "versions": versions()} | measured)


def _begin(run: Run, record: Record, saved: Mapping[int, Run]) -> None:
    """Give the run its first checkpoint, if it has one to start from."""
    branch_from = run.config.config.branch_from
    if saved:
        step = max(saved)
        source = saved[step]
        name = source.folder.name.split("/")[-2]
        rank_zero_info(f"It carries on from step {step} of {name}.")
        run.folder.write(BEGUN, record | {"branched": None if source is run else {"from": name, "step": step}})
        keeps_curve = (source.folder.record() or {}).get("curve_scoring") == record["curve_scoring"]
        branching.adopt_fork(run, source.folder.fork(step), dropped_state=None if keeps_curve else _CURVE)
    elif branch_from:
        step = branching.users_first_step(run, branch_from)
        run.folder.write(BEGUN, record | {"branched": {"from": branch_from, "step": step}})
        branching.adopt_users_checkpoint(run, branch_from)
    else:
        run.folder.write(BEGUN, record)


def _fit(run: Run, watcher: "_RunWatcher") -> Record:
    config = with_trainer_settings(run.config, **_trainer_settings(run))
    config.config.seed_everything = run.seed
    name_loggers(config.config.trainer.logger, run.folder.url, run.folder.name)
    trainer = config.build("trainer")
    # Nobody reads the samples of dozens of runs, and generating them is a noticeable share of a short one.
    trainer.callbacks = [watcher, *(each for each in trainer.callbacks if not isinstance(each, DefaultSamples))]
    data = run.data()
    data.validates_on = run.arm.curve_data
    module = config.build("model")
    _require_space_for_the_prefix(run, module)
    try:
        trainer.fit(module, data)
    finally:
        run.arm.curve_data.trainer = None  # The arm outlives the run, and would keep its weights in memory.
        # Lightning leaves W&B's run open, and the next logger would write into it.
        if "wandb" in sys.modules and any(isinstance(logger, WandbLogger) for logger in trainer.loggers):
            sys.modules["wandb"].finish()
    if not trainer.checkpoint_callbacks:  # Scoring reads the weights from there, now and at any later time.
        trainer.save_checkpoint(run.folder.checkpoints.at(trainer.global_step))
    trainer.strategy.barrier()

    # Read the curve from the checkpoint, because forked ranks hand nothing back but their weights.
    steps = run.folder.checkpoints.steps()[-1]
    curve = read_index(run.folder.checkpoints.at(steps))["callbacks"][_CURVE]["points"]
    text_tokens, last_loss = curve[-1]
    if not math.isfinite(last_loss):
        raise Diverged("Its last validation loss is not finite.")
    tokens = run.all_tokens(text_tokens, steps)
    return {
        "steps": steps,
        "curve": curve,
        "text_tokens": text_tokens,
        "tokens": tokens,
        "weights": _weights_besides_embeddings(module),
        "flops": tokens * flops_per_token(module),
        "model": model_text(module),
        "devices": f"{trainer.world_size} x {trainer.strategy.root_device.type}, {trainer.precision}",
    }


def _trainer_settings(run: Run) -> dict[str, Any]:
    trainer = run.config.config.trainer
    root, _, name = run.folder.url.rpartition("/")
    settings = {"default_root_dir": root, "run_name": name, "limit_val_batches": run.arm.curve_limit}
    if trainer.val_check_interval is None:
        # Rounded up, since the last step is always validated and gives the last point.
        steps = run.steps // run.options.curve_points + 1
        settings |= {"val_check_interval": steps * trainer.accumulate_grad_batches, "check_val_every_n_epoch": None}
    is_on_a_gpu = isinstance(trainer.accelerator, str) and named_device_type(trainer.accelerator) == "cuda"
    if trainer.deterministic is None and is_on_a_gpu:
        settings["deterministic"] = True  # Otherwise two equal runs differ by as much as a small effect.
        # Filling each new tensor would cost a kernel, and nothing here reads one before it is written.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return settings


def _require_space_for_the_prefix(run: Run, module: TaskModule) -> None:
    """An arm that was added later may have longer examples. Rotary positions go on, and a table of them ends."""
    pipelines = {"train": run.arm.data.pipeline} | {
        split: run.arm.scoring.as_intended.pipeline for split, _ in run.scorings
    }
    longest = max(pipeline.longest_example(split) for split, pipeline in pipelines.items())
    if longest > run.arm.data.seq_len and not getattr(module.model.config.get_text_config(), "rope_parameters", None):
        try:
            require_positions(module.model, longest)
        except MetalmError as error:
            raise MetalmError(
                f"The arm {run.arm.name} has more metadata than this experiment's chunks have space for, so it needs "
                f"{longest} positions, which the model lacks. Give the experiment a new name, to cut them for all arms."
            ) from error


def _weights_besides_embeddings(module: TaskModule) -> int:
    tables = [layer for layer in module.modules() if isinstance(layer, nn.Embedding)]
    tables += filter(None, [module.model.get_output_embeddings()])
    embeddings = {weight for table in tables for weight in table.parameters()}
    return sum(weight.numel() for weight in module.parameters() if weight not in embeddings)


class _RunWatcher(L.Callback):
    """Checks what the run trains on, keeps its curve in its checkpoints, and saves where other runs leave it.

    A run that leaves this one may be validated under another condition. It then gets a checkpoint at each point of the
    shared beginning too, and measures those points itself.
    """

    state_key = _CURVE

    def __init__(self, run: Run, branches: Mapping[Run, int], saved: Mapping[int, Run]) -> None:
        self._identity = run.identity
        self._config = run.config.config
        self._folder = run.folder
        self._points: list[list[float]] = []
        self._saved = set(saved)
        self._forks = set(branches.values())
        other_curves = [steps for other, steps in branches.items() if other.arm.curve_key != run.arm.curve_key]
        self._forks_at_points_until = max(other_curves, default=0)

    def on_fit_start(self, trainer: Any, pl_module: L.LightningModule) -> None:
        require_unchanged(self._identity, config_identity(self._config) | trainer.datamodule.identity())

    def on_validation_end(self, trainer: Any, pl_module: L.LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        tokens = trainer.datamodule.cursor.text_tokens
        earlier = [point for point in self._points if point[0] < tokens]
        self._points = [*earlier, [tokens, float(trainer.callback_metrics["val/loss"])]]

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        # Saved at the start of the next step, so that the checkpoint includes the last step's validation.
        step = trainer.global_step
        is_wanted = step in self._forks or (
            step <= self._forks_at_points_until and _is_point(trainer.datamodule.cursor.text_tokens, self._points)
        )
        if is_wanted and step not in self._saved:
            self._saved.add(step)
            trainer.save_checkpoint(self._folder.fork(step), weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"points": self._points}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._points = list(state_dict["points"])


def _is_point(text_tokens: int, curve: Sequence[Sequence[float]]) -> bool:
    return bool(curve) and curve[-1][0] == text_tokens


def _curve_before(first_tokens: float, run: Run, saved: Mapping[int, Run]) -> list[list[float]]:
    """The points that a run lacks because it branched from one that was validated under another condition."""
    points = []
    for step, holder in sorted(saved.items()):
        checkpoint = read_index(holder.folder.fork(step))
        tokens = checkpoint[branching.data_key(run)]["cursor"]["text_tokens"]
        if tokens < first_tokens and _is_point(tokens, checkpoint["callbacks"][_CURVE]["points"]):
            points.append([tokens, curve_loss(run, holder.folder.fork(step))])
    return points


def name_loggers(loggers: Any, url: str, name: str) -> None:
    """Make the run `name`, at `url`, a run of its own in `trainer.logger`. Loggers differ in what they call a name."""
    experiment = url.removesuffix(f"/{name}").rpartition("/")[2]
    arm, _, seed = name.rpartition("/")
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        options: Any = logger.get("init_args", {}) if isinstance(logger, Namespace) else {}
        if "run_name" in options:  # MLflow
            options.run_name = f"{options.run_name or experiment}/{name}"
            if "run_id" in options:
                options.run_id = None
        elif "version" in options and "id" not in options:  # A folder for each name and version: CSV, TensorBoard.
            stem = experiment if options.get("name") in (None, "", "lightning_logs") else options.name
            options.name, options.version = f"{stem}/{arm}", seed
        elif "name" in options:  # Weights & Biases, Comet, Neptune
            group = f"{options.name or experiment}/{arm}"
            options.name = f"{group}/{seed}"
            if "id" in options:  # W&B averages the runs of a group, and resumes a run whose id it knows.
                _, root = resolve_url(url.removesuffix(f"/{name}"))
                unique_name = f"{options.id or options.version}{root}{options.name}"
                options.id, options.version = hashlib.sha256(unique_name.encode()).hexdigest()[:16], None
                if "group" in options:
                    options.group = options.group or group
                else:
                    logger.dict_kwargs = {"group": group} | (logger.get("dict_kwargs") or {})
