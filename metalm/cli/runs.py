"""The commands that take a run's YAML."""

import contextlib
from collections.abc import Sequence
from typing import Any

import lightning as L
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from rich.console import Console

from callbacks.progress import RunRecord
from datamodules.base import DataModule
from datamodules.batching.run import RunSettings
from datamodules.errors import MetalmError, printable
from datamodules.pipeline import preview
from lightning_modules.devices import strategy_traits
from metalm.experiments.config import ExperimentConfig, Options, add_options, options_of
from metalm.experiments.tokenizer import tokenizer_for
from metalm.models import load_checkpoint
from metalm.run_config import RunConfig, add_checkpoint_option, build_data, task_flags


def fit(arguments: Sequence[str]) -> None:
    config = RunConfig("fit", arguments, _options)
    _use_trained_tokenizer(config)
    trainer = config.build("trainer")
    record = next(callback for callback in trainer.callbacks if isinstance(callback, RunRecord))
    record.config = config.dump()
    _run(config, trainer, "fit", config.build("data"))
    scores = [
        f"{name.removeprefix('val/')}={float(value):.4g}"
        for name, value in trainer.callback_metrics.items()
        if name.startswith("val/") and not name.endswith("/tokens")
    ]
    if scores and trainer.is_global_zero:
        print(f"Last validation: {', '.join(scores)}")


def validate(arguments: Sequence[str]) -> None:
    _score("validate", arguments)


def test(arguments: Sequence[str]) -> None:
    _score("test", arguments)


def _score(method: str, arguments: Sequence[str]) -> None:
    config = RunConfig(method, [*task_flags(arguments), *arguments], _options)
    if not config.config.ckpt_path:  # A checkpoint has its tokenizer.
        _use_trained_tokenizer(config)
    _run(config, config.build("trainer"), method, build_data(config, arguments))


def _options(parser: LightningArgumentParser) -> None:
    add_checkpoint_option(parser)
    text = "Train a tokenizer of this size on the training text, in trainer.default_root_dir."
    parser.add_argument("--train_tokenizer", type=int | None, default=None, help=text)


def _use_trained_tokenizer(config: RunConfig) -> None:
    """The run's saved config then names the tokenizer's folder, so every other command takes that config."""
    size = config.config.pop("train_tokenizer")
    if size is not None:
        root = str(config.config.trainer.default_root_dir)
        config.config.data.init_args.tokenizer = str(tokenizer_for(config.build("data").spec, size, [config], root))


def inspect(arguments: Sequence[str]) -> None:
    """An experiment's YAML gives the data of each arm, as it is cut and packed for them all."""

    def options(parser: LightningArgumentParser) -> None:
        add_checkpoint_option(parser)
        add_options(parser)
        parser.add_argument("--rows", type=int, default=3, help="How many rows of the first split to show.")

    config = RunConfig("inspect", arguments, options)
    rows = config.config.rows
    if options_of(config) == Options(train_tokenizer=config.config.train_tokenizer):
        _use_trained_tokenizer(config)
        _show(config.build("data"), config, rows)
        return
    from metalm.experiments.planning import Plan  # It imports the evaluation, which `fit` has no need of.

    plan = Plan(ExperimentConfig(config))
    for setting in plan.config.settings:
        for arm, (run, *_) in plan.setting(setting, {}).arms.items():
            print(printable(f"\nThe arm {arm}{setting and f' in {setting}'}"))
            _show(run.data(), run.config, rows)


def _show(data: DataModule, config: RunConfig, rows: int) -> None:
    splits = [split for split in data.sources if data.pipeline.split(split) is not None]
    if not splits:
        raise MetalmError("There is no data. Set data.train.")
    settings = _run_settings(config.config.trainer)
    for split in splits:
        for note in data.pipeline.required_split(split).notes():
            print(printable(f"{split}: {note}"))
        Console().print(preview(data.pipeline, split, settings, rows if split == splits[0] else 0))


def _run_settings(trainer: Namespace) -> RunSettings:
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


def _run(config: RunConfig, trainer: L.Trainer, method: str, data: DataModule) -> Any:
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
