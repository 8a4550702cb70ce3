"""What a data module reads from the Trainer that it is attached to."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import lightning as L
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from datamodules.errors import MetalmError
from datamodules.loader import Placement
from datamodules.planning.run import RunSettings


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
