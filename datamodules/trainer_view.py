"""What a data module reads from its Trainer, and how its cursor follows the fit loop and is kept in checkpoints."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import lightning as L
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from datamodules.batching.loader import Loader, Placement
from datamodules.batching.packing import Cursor
from datamodules.batching.run import RunPlan, RunSettings
from datamodules.errors import MetalmError
from datamodules.identity import RunIdentity
from datamodules.lightning_internals import seek
from datamodules.pipeline import Pipeline
from datamodules.spec import ORDER, DataSpec
from datamodules.upgrading import FORMAT_VERSION


@runtime_checkable
class EndsByTokens(Protocol):
    """A Trainer with a budget of text tokens."""

    max_tokens: float | None


@runtime_checkable
class DrivesSeveralDevices(Protocol):
    """A strategy in which one process feeds several devices."""

    @property
    def devices_per_process(self) -> int: ...


def run_settings(trainer: Any) -> RunSettings:
    accumulation: tuple[tuple[int, int], ...] = ((0, trainer.accumulate_grad_batches),)
    for callback in trainer.callbacks:
        if isinstance(callback, GradientAccumulationScheduler):
            accumulation = tuple(sorted(callback.scheduling.items()))
    return RunSettings(
        max_steps=_limit(trainer.max_steps),
        max_epochs=_limit(trainer.max_epochs),
        max_tokens=token_budget(trainer),
        devices=device_count(trainer),
        accumulation=accumulation,
        batches_per_epoch=trainer.limit_train_batches,
        repeats_first_epoch=trainer.overfit_batches > 0,
    )


def token_budget(trainer: L.Trainer) -> float | None:
    return trainer.max_tokens if isinstance(trainer, EndsByTokens) else None


def validates_on_sample(trainer: Any) -> bool:
    """Whether the pass under way scores only a part of the validation data, for a point on the curve."""
    return getattr(trainer.datamodule, "validation_share", 1.0) < 1


def device_count(trainer: L.Trainer | None) -> int:
    if trainer is None:
        return 1
    if isinstance(trainer.strategy, DrivesSeveralDevices):
        return trainer.world_size * trainer.strategy.devices_per_process
    return trainer.world_size


def placement(trainer: L.Trainer | None, workers: int) -> Placement:
    if trainer is None:
        return Placement(workers=workers)
    device_type = trainer.strategy.root_device.type
    pin_for = device_type if device_type in ("cuda", "mlu") else ""
    return Placement(rank=trainer.global_rank, ranks=trainer.world_size, workers=workers, pin_for=pin_for)


def on_first_rank(trainer: L.Trainer, function: Callable[[], Any]) -> Any:
    """Every rank gets the first one's result, or its error. All must call this together."""
    result = None
    if trainer.is_global_zero:
        try:
            result = function()
        except MetalmError as error:
            result = error
    result = trainer.strategy.broadcast(result)
    if isinstance(result, MetalmError):
        raise result
    return result


def _limit(value: int | None) -> int | None:
    return None if value is None or value < 0 else value


class FitProgress:
    """The loader that a Trainer is training on, and where the next one starts."""

    def __init__(self) -> None:
        self.loader: Loader | None = None
        self._pipeline: weakref.ref[Pipeline] | None = None  # The loader's.
        self._identity: RunIdentity | None = None
        self._resumed: Cursor | None = None
        self._before_loader = Cursor()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipeline": None}

    def begin(self, trainer: L.Trainer) -> None:
        """A Trainer that has taken steps carries on from its last loader."""
        self._resumed = None
        if not trainer.global_step:
            self.loader = None

    def resume(self, cursor: Cursor) -> None:
        self._resumed = cursor
        self.loader = None

    def cursor(self, trainer: L.Trainer) -> Cursor:
        if self.loader is not None and not self.loader.has_begun:
            return self._before_loader  # The run may have ended, and the loader been asked for only to be looked at.
        known = None if self.loader is None else self.loader.cursor_after(trainer.global_step)
        return known or self._resumed or Cursor(epoch=trainer.current_epoch, steps=trainer.global_step)

    def running_loader(self, trainer: L.Trainer, pipeline: Pipeline) -> Loader | None:
        """A callback may ask for the loader too, and must not take the place of the one that is being read."""
        if self.loader is None or self._pipeline is None or self._pipeline() is not pipeline:
            return None
        awaits_seek = self._resumed is not None and not self.loader.has_begun
        return self.loader if self.loader.start.epoch == trainer.current_epoch and not awaits_seek else None

    def new_loader(
        self,
        trainer: L.Trainer,
        pipeline: Pipeline,
        settings: RunSettings,
        placement: Placement,
        identity: RunIdentity | None,
    ) -> Loader:
        start = self.cursor(trainer)
        self._before_loader = start
        has_moved_on = self.loader is not None and self.loader.has_begun
        if self._resumed is None or has_moved_on:
            start = pipeline.run(settings).start_of_epoch(start, trainer.current_epoch)
            if identity != self._identity:
                # The data has changed, so the positions in its sources no longer apply.
                start = dataclasses.replace(start, streams={})
            self._resumed = None
        # A schedule may ask for the loader before Lightning has restored its own counters.
        elif trainer.global_step or not start.steps:
            start = dataclasses.replace(start, steps=trainer.global_step)
            self._before_loader = start
            seek(trainer, start.epoch, start.step, settings.accumulated(start.epoch))
            self._resumed = None
        self.loader = pipeline.train_loader(settings, placement, start)
        self._pipeline = weakref.ref(pipeline)
        self._identity = identity
        return self.loader


# The data module's part of a checkpoint.


def saved_state(cursor: Cursor, spec: DataSpec, identity: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: getattr(spec, name) for name in spec.kept_on_resume}
    return {
        "format_version": FORMAT_VERSION,
        "position": [cursor.epoch, cursor.step],
        "cursor": {"steps": cursor.steps, "text_tokens": cursor.text_tokens, "streams": dict(cursor.streams)},
        "order": spec.order,
        **({"kept": kept} if kept else {}),
        "identity": dict(identity),
    }


def settled_settings(state: Mapping[str, Any]) -> dict[str, Any]:
    """The spec's fields that the saved run settled when it began."""
    order = state.get("order", ORDER)  # A subclass may have filed our state under a key of its own.
    if order > ORDER:
        raise MetalmError(f"Cannot resume: the checkpoint follows data order {order}. Upgrade metalm to resume it.")
    return {"order": order, **state.get("kept", {})}


def saved_cursor(state: Mapping[str, Any], run: RunPlan) -> Cursor:
    epoch, step = state["position"]
    if "cursor" not in state:
        return run.cursor_at(epoch, step)
    return Cursor(epoch=epoch, step=step, **state["cursor"])
