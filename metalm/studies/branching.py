"""Train once what runs have in common, and carry on from there with the optimizer's state."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import lightning as L

from callbacks.checkpointing.run_state import RunState
from callbacks.checkpointing.writers import AtomicCheckpointIO
from datamodules.base import StageStart
from datamodules.description import SeenText
from datamodules.errors import MetalmError
from datamodules.upgrading import FORMAT_VERSION
from lightning_modules.optimizers import schedule_for
from lightning_modules.saving.checkpoint import own_part, read_checkpoint
from metalm.studies.curves import CURVE_STATE
from metalm.studies.run_folder import wait_for_ranks, writes_files
from metalm.studies.runs import Run

_SCHEDULE = ("schedule", "warmup_steps", "min_lr_ratio", "decay_fraction")
# Runs that differ only in these may share their first steps, until their stages or their learning rates diverge.
_MAY_DIVERGE_LATER = (
    "data.stages",
    "data.metadata.cooldown",
    "trainer.max_steps",
    *(f"model.{name}" for name in _SCHEDULE),
)
# A run that starts from a user's checkpoint takes these from its own config.
_FROM_THE_RUN = (*_SCHEDULE, "learning_rate", "max_grad_norm")
# The weights and the optimizer's state depend on these, so the run and the checkpoint must agree on them.
_MUST_MATCH = ("optimizer", "betas", "weight_decay", "config", "lora", "lr_scheduler")
# If these, the text and the chunks are unchanged, the run carries on from the checkpoint's position in the data.
_ORDER = ("data.seed", "data.seq_len", "data.rows", "data.buckets", "step.rows")
_TEXT = "digest.text"
_CHUNKS = "digest.chunks"


def shared_steps(one: Run, other: Run) -> int:
    """How many first steps two runs have in common. Each keeps at least its last step to itself."""
    differing = {change.key for change in one.identity.diff(other.identity)}
    if not differing <= set(_MAY_DIVERGE_LATER):
        return 0
    if one.config.config.trainer.callbacks != other.config.config.trainer.callbacks:
        return 0
    steps = min(one.steps, other.steps) - 1
    steps = min(steps, _first_step_in_different_stages(one.data.stage_starts(), other.data.stage_starts(), steps))
    one_model = one.config.config.model.init_args
    other_model = other.config.config.model.init_args
    if one.steps == other.steps and all(one_model.get(name) == other_model.get(name) for name in _SCHEDULE):
        return steps
    if not (_has_known_schedule(one_model) and _has_known_schedule(other_model)):
        return 0
    one_schedule = schedule_for(one_model, one.steps)
    other_schedule = schedule_for(other_model, other.steps)
    for step in range(steps):
        if one_schedule.factor(step) != other_schedule.factor(step):
            return step
    return steps


def _has_known_schedule(model: Any) -> bool:
    """Whether the learning rate at each step follows from these settings alone."""
    return not model.get("lr_scheduler") and all(model.get(name) is not None for name in _SCHEDULE)


def _first_step_in_different_stages(one: list[StageStart], other: list[StageStart], limit: int) -> int:
    starts = sorted({stage.first_step for stage in (*one, *other)})
    return next((step for step in starts if _stage_at(one, step) != _stage_at(other, step)), limit)


def _stage_at(stages: list[StageStart], step: int) -> tuple[Any, Any]:
    stage = [stage for stage in stages if stage.first_step <= step][-1]
    return stage.weights, dataclasses.replace(stage.metadata, cooldown=0.0)


class Forks(L.Callback):
    """Saves a checkpoint at each step where another run will leave this one."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        self._paths = dict(paths)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        # Saved at the start of the next step, so that the checkpoint includes the last step's validation.
        if trainer.global_step in self._paths:
            trainer.save_checkpoint(self._paths.pop(trainer.global_step), weights_only=False)


def adopt_fork(run: Run, path: str, keeps_curve: bool) -> None:
    """Make another run's checkpoint the first of this one, which then resumes as any run does."""
    checkpoint = read_checkpoint(path)
    _take_settings(checkpoint, run, _SCHEDULE)
    checkpoint[_data_key(run)]["identity"] = dict(run.data.identity())
    if not keeps_curve:
        checkpoint["callbacks"].pop(CURVE_STATE, None)
    _save_as_first(checkpoint, run)


def adopt_users_checkpoint(run: Run, path: str) -> None:
    """As `adopt_fork`, for a checkpoint that may have had other data and another learning rate."""
    checkpoint = read_checkpoint(path)
    _take_settings(checkpoint, run, _FROM_THE_RUN)
    rate = own_part(checkpoint)["settings"]["learning_rate"]
    for scheduler in checkpoint["lr_schedulers"]:
        scheduler["base_lrs"] = [rate] * len(scheduler["base_lrs"])
    for group in checkpoint["optimizer_states"][0]["param_groups"]:
        group["initial_lr"] = rate
    state = checkpoint[_data_key(run)]
    identity = run.data.identity()
    in_order = all(state["identity"].get(key) == identity.get(key) for key in (*_ORDER, _TEXT, _CHUNKS))
    if not in_order or state.get("order", 1) != run.data.spec.order:
        # The count of tokens carries on, so that every seed's curve has the same axis.
        cursor = {"steps": checkpoint["global_step"], "text_tokens": state.get("cursor", {}).get("text_tokens", 0)}
        state = {"position": [0, 0], "cursor": cursor, "order": run.data.spec.order}
    checkpoint[_data_key(run)] = state | {"identity": dict(identity), "format_version": FORMAT_VERSION}
    checkpoint["callbacks"] = {}  # Their state belongs to the old run, such as how long early stopping has waited.
    _save_as_first(checkpoint, run)


def users_first_step(run: Run, path: str, scored_shares: Mapping[str, float]) -> int:
    """The step of a user's checkpoint. Raises if this run cannot carry on from it.

    `scored_shares` has the part of each training source that the experiment is scored on.
    """
    checkpoint = read_checkpoint(path)
    own = own_part(checkpoint)
    state = checkpoint.get(_data_key(run))
    if not state or not checkpoint.get("optimizer_states"):
        raise MetalmError(
            f"branch_from: {path} has no optimizer state, or is for another task. "
            "To start from its weights alone, export it and give the folder as model.name_or_path."
        )
    step = checkpoint["global_step"]
    if run.config.config.trainer.max_steps <= step:
        raise MetalmError(f"branch_from: {path} is at step {step}. Set trainer.max_steps above that: it counts from 0.")
    identity = run.data.identity()
    if state["identity"]["digest.tokenizer"] != identity["digest.tokenizer"]:
        raise MetalmError(f"branch_from: {path} has another tokenizer. Give its data.tokenizer and special_tokens.")
    for name, was in own["settings"].items():
        now = run.identity.get(f"model.{name}", was)
        if name in _MUST_MATCH and _differs(was, now):
            raise MetalmError(
                f"branch_from: {path} has model.{name} = {was!r}, and the arm {run.arm} has {now!r}. "
                "The weights and the optimizer's state go with the first, so use that."
            )
    # A checkpoint does not list the documents that it trained on, so go by the share that it held out.
    seen = SeenText.of(own["description"])
    if any(seen.unseen_share(source) < share for source, share in scored_shares.items()):
        held_out = min(map(seen.unseen_share, scored_shares))
        lower = f", or lower data.validation_fraction to {held_out}" if held_out else ""
        raise MetalmError(
            f"branch_from: {path} may have trained on documents that this experiment holds out. "
            f"Set data.validation{lower}."
        )
    return step


def _differs(was: Any, now: Any) -> bool:
    if isinstance(was, dict) and isinstance(now, dict) and "class_path" in now:
        # A config and a checkpoint write a class and its arguments differently. They are compared on resuming.
        return False
    return was != now


def _take_settings(checkpoint: dict[str, Any], run: Run, names: tuple[str, ...]) -> None:
    model = run.config.config.model.init_args
    own_part(checkpoint)["settings"] |= {name: model[name] for name in names if model.get(name) is not None}


def _data_key(run: Run) -> str:
    return type(run.data).__qualname__


def _save_as_first(checkpoint: dict[str, Any], run: Run) -> None:
    RunState.forget(checkpoint)
    wait_for_ranks()
    if writes_files():
        AtomicCheckpointIO().save_checkpoint(checkpoint, run.folder.checkpoints.at(checkpoint["global_step"]))
    wait_for_ranks()
