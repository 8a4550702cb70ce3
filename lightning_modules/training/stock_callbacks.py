"""What some of Lightning's own callbacks need from a module."""

from typing import Any

from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging, WeightAveraging

from datamodules.errors import MetalmError
from lightning_modules.devices import strategy_traits
from lightning_modules.lightning_internals import average_only_what_changes

# These replace the weights, also when training ends.
REPLACE_WEIGHTS = (WeightAveraging, StochasticWeightAveraging, ModelPruning)


def fit_stock_callbacks(trainer: Any) -> None:
    """For a module's `setup`, which follows the callbacks' own."""
    for callback in trainer.callbacks:
        if isinstance(callback, REPLACE_WEIGHTS) and strategy_traits(trainer).shard_weights:
            raise MetalmError(
                f"{type(callback).__name__} needs whole weights, and strategy=fsdp shards them. "
                "Remove the callback, or use another strategy."
            )
        if isinstance(callback, WeightAveraging):
            average_only_what_changes(callback)
