"""The commands that take a run's YAML."""

import contextlib
from collections.abc import Sequence
from typing import Any

import lightning as L
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from rich.console import Console

from callbacks.progress import RunRecord
from datamodules.batching.run import RunSettings
from datamodules.errors import MetalmError, printable
from datamodules.pipeline import preview
from lightning_modules.devices import strategy_traits
from metalm.models import load_checkpoint
from metalm.run_config import RunConfig, add_checkpoint_option, build_data, task_flags


def fit(arguments: Sequence[str]) -> None:
    config = RunConfig("fit", arguments, add_checkpoint_option)
    trainer = config.build("trainer")
    record = next(callback for callback in trainer.callbacks if isinstance(callback, RunRecord))
    record.config = config.dump()
    _run(config, trainer, "fit", config.build("data"))


def validate(arguments: Sequence[str]) -> None:
    _score("validate", arguments)


def test(arguments: Sequence[str]) -> None:
    _score("test", arguments)


def _score(method: str, arguments: Sequence[str]) -> None:
    config = RunConfig(method, [*task_flags(arguments), *arguments], add_checkpoint_option)
    _run(config, config.build("trainer"), method, build_data(config, arguments))


def inspect(arguments: Sequence[str]) -> None:
    def options(parser: LightningArgumentParser) -> None:
        add_checkpoint_option(parser)
        parser.add_argument("--rows", type=int, default=3, help="How many rows of the first split to show.")

    config = RunConfig("inspect", arguments, options)
    data = config.build("data")
    splits = [split for split in data.sources if data.pipeline.split(split) is not None]
    if not splits:
        raise MetalmError("There is no data. Set data.train.")
    settings = _run_settings(config.config.trainer)
    for split in splits:
        for note in data.pipeline.split(split).notes():
            print(printable(f"{split}: {note}"))
        rows = config.config.rows if split == splits[0] else 0
        Console().print(preview(data.pipeline, split, settings, rows))


def _run_settings(trainer: Any) -> RunSettings:
    """From the config alone, since its devices need not be on this machine. `auto` counts as one."""
    devices = trainer.devices
    if isinstance(devices, list):
        per_node = len(devices)
    elif str(devices).isdecimal():
        per_node = int(devices)
    else:
        per_node = 1
    return RunSettings(
        max_steps=trainer.max_steps if trainer.max_steps > 0 else None,
        max_epochs=trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None,
        max_tokens=trainer.max_tokens,
        devices=max(per_node, 1) * trainer.num_nodes,
        accumulation=((0, trainer.accumulate_grad_batches),),
        batches_per_epoch=trainer.limit_train_batches or 1.0,
    )


def _run(config: RunConfig, trainer: L.Trainer, method: str, data: Any) -> Any:
    settings = config.config
    names_no_model = not settings.model.init_args.get("name_or_path") and not settings.model.init_args.get("config")
    # A sharding strategy loads each block's weights only as it shards that block.
    defers_weights = strategy_traits(trainer).fills_blocks
    with trainer.init_module() if defers_weights else contextlib.nullcontext():
        if method != "fit" and settings.ckpt_path and names_no_model:
            model = load_checkpoint(settings.ckpt_path)
        else:
            model = config.build("model")
    try:
        return getattr(trainer, method)(model, datamodule=data, ckpt_path=settings.ckpt_path, weights_only=True)
    except MisconfigurationException as error:
        raise MetalmError(f"trainer: {error}") from error
