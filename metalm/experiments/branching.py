"""Train once what runs have in common, and carry on from there with the optimizer's state."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from callbacks.checkpointing.run_state import RunState
from callbacks.checkpointing.writers import AtomicCheckpointIO
from datamodules.description import SeenText
from datamodules.errors import MetalmError
from lightning_modules.optimizers import schedule_for
from lightning_modules.saving.checkpoint import own_part, read_checkpoint, read_index
from metalm.experiments.folders import first_rank_writes
from metalm.experiments.planning import Run

_SCHEDULE = ("schedule", "warmup_steps", "min_lr_ratio", "decay_fraction")
# Runs that differ only in these may share their first steps, until their stages or their learning rates diverge.
_MAY_DIVERGE_LATER = (
    *("data.stages", "data.metadata.cooldown", "trainer.max_steps", "trainer.max_epochs", "trainer.max_tokens"),
    *(f"model.{name}" for name in _SCHEDULE),
)
_LEAST_SHARE = 0.05  # A shorter beginning is not worth its checkpoint, or waiting for the run that saves it.
# A run that starts from a user's checkpoint takes these from its own config.
_FROM_THE_RUN = (*_SCHEDULE, "learning_rate", "max_grad_norm")
# The weights and the optimizer's state depend on these, so the run and the checkpoint must agree on them.
_MUST_MATCH = ("optimizer", "betas", "weight_decay", "config", "lora", "lr_scheduler")
# If these are unchanged, the run carries on from the checkpoint's position in the data.
_ORDER = ("data.seed", "data.seq_len", "data.rows", "data.buckets", "step.rows", "digest.text", "digest.chunks")


def relatives(run: Run, runs: Sequence[Run]) -> dict[Run, int]:
    """Those of the other runs whose first steps are this one's, each with the number of those steps."""
    shared = {other: shared_steps(run, other) for other in runs if other is not run and other.seed == run.seed}
    return {other: steps for other, steps in shared.items() if steps > _LEAST_SHARE * min(run.steps, other.steps)}


def shared_steps(one: Run, other: Run) -> int:
    """Each run keeps at least its last step to itself."""
    if dict(one.identity.without(*_MAY_DIVERGE_LATER)) != dict(other.identity.without(*_MAY_DIVERGE_LATER)):
        return 0
    if one.config.config.trainer.callbacks != other.config.config.trainer.callbacks:
        return 0
    stages = [_stages(one), _stages(other)]
    partings = (step for step in sorted({*stages[0], *stages[1]}) if _at(stages[0], step) != _at(stages[1], step))
    last = min(one.steps, other.steps) - 1
    steps = min(last, next(partings, last))
    models = [run.config.config.model.init_args for run in (one, other)]
    if one.steps == other.steps and all(models[0].get(name) == models[1].get(name) for name in _SCHEDULE):
        return steps
    # With a scheduler of the user's, or a subclass's own, the rates do not follow from these settings.
    if any(model.get("lr_scheduler") or None in map(model.get, _SCHEDULE) for model in models):
        return 0
    first, second = schedule_for(models[0], one.steps), schedule_for(models[1], other.steps)
    return next((step for step in range(steps) if first.factor(step) != second.factor(step)), steps)


def _stages(run: Run) -> dict[int, Any]:
    """The weights and the metadata of each stage, by its first step."""
    stages = run.arm.data.spec.stage_settings()
    starts = run.data().pipeline.run(run.run_settings).stage_starts if len(stages) > 1 else [0]
    return {
        start: (stage.weights, dataclasses.replace(stage.metadata, cooldown=0.0))
        for start, stage in zip(starts, stages, strict=True)
    }


def _at(stages: dict[int, Any], step: int) -> Any:
    return stages[max(start for start in stages if start <= step)]


def adopt_fork(run: Run, path: str, dropped_state: str | None) -> None:
    """Make another run's checkpoint the first of this one, which then resumes as any run does."""
    checkpoint = read_checkpoint(path)
    checkpoint["callbacks"].pop(dropped_state, None)
    _save_as_first(checkpoint, run, _SCHEDULE)


def adopt_users_checkpoint(run: Run, path: str) -> None:
    """As `adopt_fork`, for a checkpoint that may have had other data and another learning rate."""
    checkpoint = read_checkpoint(path)
    rate = run.identity.get("model.learning_rate")
    if rate is not None:
        for scheduler in checkpoint["lr_schedulers"]:
            scheduler["base_lrs"] = [rate] * len(scheduler["base_lrs"])
        for group in checkpoint["optimizer_states"][0]["param_groups"]:
            group["initial_lr"] = rate
    state = checkpoint[data_key(run)]
    order = run.arm.pins.order
    # Orders 3 and 4 differ only in the values that `shuffled` writes.
    is_same_order = min(state["order"], 3) == min(order, 3)
    if not is_same_order or any(state["identity"].get(key) != run.identity.get(key) for key in _ORDER):
        # The count of tokens carries on, so that every seed's curve has the same axis.
        cursor = {"steps": checkpoint["global_step"], "text_tokens": state.get("cursor", {}).get("text_tokens", 0)}
        state |= {"position": [0, 0], "cursor": cursor, "kept": {}}
    state["order"] = order
    checkpoint["callbacks"] = {}  # Their state belongs to the old run, such as how long early stopping has waited.
    _save_as_first(checkpoint, run, _FROM_THE_RUN)


def users_first_step(run: Run, path: str) -> int:
    """The step of a user's checkpoint. Raises if this run cannot carry on from it."""
    checkpoint = read_index(path)
    stored = own_part(checkpoint)
    state = checkpoint.get(data_key(run))
    if not state or not checkpoint.get("optimizer_states"):
        raise MetalmError(
            f"branch_from: {path} has no optimizer state, or is for another task. "
            "To start from its weights alone, export it and give the folder as model.name_or_path."
        )
    step = checkpoint["global_step"]
    if run.config.config.trainer.max_steps <= step:
        raise MetalmError(f"branch_from: {path} is at step {step}. Set trainer.max_steps above that: it counts from 0.")
    if state["identity"]["digest.tokenizer"] != run.identity["digest.tokenizer"]:
        raise MetalmError(f"branch_from: {path} has another tokenizer. Give its data.tokenizer and special_tokens.")
    for name in _MUST_MATCH:
        was, now = stored["settings"].get(name), run.identity.get(f"model.{name}")
        # A config and a checkpoint write a class and its arguments differently. They are compared on resuming.
        is_class = isinstance(was, dict) and isinstance(now, dict) and "class_path" in now
        if name in stored["settings"] and f"model.{name}" in run.identity and was != now and not is_class:
            raise MetalmError(
                f"branch_from: {path} has model.{name} = {was!r}, and the arm {run.arm.name} has {now!r}. "
                "The weights and the optimizer's state go with the first, so use that."
            )
    # A checkpoint does not list the documents that it trained on, so go by the share that it held out.
    seen = SeenText.of(stored["description"])
    scored = run.arm.scoring.as_intended
    shares = scored.pipeline.held_out_shares()
    if any(seen.unseen_share(source) < min(share, scored.validation_fraction) for source, share in shares.items()):
        held_out = min(map(seen.unseen_share, shares))
        lower = f", or lower data.validation_fraction to {held_out}" if held_out else ""
        raise MetalmError(
            f"branch_from: {path} may have trained on documents that this experiment holds out. "
            f"Set data.validation{lower}."
        )
    return step


def data_key(run: Run) -> str:
    """Where Lightning keeps the data module's state in a checkpoint."""
    return type(run.arm.data).__qualname__


def _save_as_first(checkpoint: dict[str, Any], run: Run, taken_from_the_run: Sequence[str]) -> None:
    settings = {name: run.identity.get(f"model.{name}") for name in taken_from_the_run}
    own_part(checkpoint)["settings"] |= {name: value for name, value in settings.items() if value is not None}
    checkpoint[data_key(run)]["identity"] = dict(run.data().pipeline.identity(run.run_settings))
    RunState.forget(checkpoint)
    with first_rank_writes() as writes:
        if writes:
            AtomicCheckpointIO().save_checkpoint(checkpoint, run.folder.checkpoints.at(checkpoint["global_step"]))
