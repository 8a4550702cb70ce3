"""A module's arguments: checked, and turned into the plain values that loggers and checkpoints can hold."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal, get_args

from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from datamodules.errors import MetalmError, require_at_least, require_choice
from lightning_modules.network.lora import Lora
from lightning_modules.network.quantized import QUANTIZATIONS
from lightning_modules.training.factories import OPTIMIZER_DEFAULTS, describe_factory, settings_beside
from lightning_modules.training.optimization import OptimizerName, ScheduleName

WeightsDtype = Literal["float32", "bfloat16", "int8", "nf4"]

_NOT_NEGATIVE = ("learning_rate", "weight_decay", "warmup_steps", "min_lr_ratio", "decay_fraction", "max_grad_norm")


def task_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Check the arguments of a task's constructor, and give them as JSON values."""
    settings = dict(arguments)
    if isinstance(settings["optimizer"], str):
        require_choice("model.optimizer", settings["optimizer"], get_args(OptimizerName))
        settings |= {name: value for name, value in OPTIMIZER_DEFAULTS.items() if settings[name] is None}
        if settings["optimizer"] == "adafactor" and tuple(settings["betas"]) != OPTIMIZER_DEFAULTS["betas"]:
            raise MetalmError("model.optimizer=adafactor has no betas. Leave model.betas out.")
    else:
        settings |= settings_beside(settings["optimizer"], settings)
    if settings["lr_scheduler"] is not None:
        settings["lr_scheduler"] = describe_factory("model.lr_scheduler", settings["lr_scheduler"])
    for name in _NOT_NEGATIVE:
        if settings[name] is not None:
            require_at_least(f"model.{name}", settings[name], 0)
    require_choice("model.schedule", settings["schedule"], get_args(ScheduleName))
    require_choice("model.lr_scheduler_interval", settings["lr_scheduler_interval"], ("epoch", "step"))
    require_choice("model.weights_dtype", settings["weights_dtype"], get_args(WeightsDtype))
    _require_saved_base(arguments)
    if settings["lora"] is not None:
        lora = Lora(**settings["lora"]) if isinstance(settings["lora"], Mapping) else settings["lora"]
        settings["lora"] = dataclasses.asdict(lora)
    if isinstance(settings["name_or_path"], nn.Module):
        settings["name_or_path"] = getattr(settings["name_or_path"], "name_or_path", None) or None
    return json.loads(json.dumps(settings, default=str))


def _require_saved_base(arguments: Mapping[str, Any]) -> None:
    """Weights are quantised as they are read, and a checkpoint can only leave out what it can read again."""
    source = arguments["name_or_path"]
    is_saved = source is not None and not isinstance(source, nn.Module) and arguments["pretrained"]
    remedy = "needs a pretrained model by its Hub name or its folder. Set model.name_or_path to one."
    if arguments["weights_dtype"] in QUANTIZATIONS and not is_saved:
        raise MetalmError(f"model.weights_dtype={arguments['weights_dtype']} {remedy}")
    if not arguments["save_frozen_weights"] and not is_saved:
        raise MetalmError(f"model.save_frozen_weights=false {remedy}")
    if not arguments["save_frozen_weights"] and arguments["lora"] is None:
        raise MetalmError("model.save_frozen_weights=false is for LoRA. Set model.lora, or leave it out.")


def require_quantized_run(settings: Mapping[str, Any], trainer: Trainer) -> None:
    """Refuse what would have to train, cast or shard quantised weights."""
    if settings["weights_dtype"] not in QUANTIZATIONS:
        return
    setting = f"model.weights_dtype={settings['weights_dtype']}"
    if trainer.state.fn == "fit" and settings["lora"] is None:
        raise MetalmError(f"With {setting} the weights are frozen. Set model.lora to train adapters on them.")
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        raise MetalmError(f"{setting} runs on GPUs and CPUs only. Set it to bfloat16 on this device.")
    if getattr(trainer.strategy, "shard_weights", False):
        raise MetalmError(f"With {setting} the weights cannot be sharded. Set trainer.strategy=ddp.")
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise MetalmError(
            f"trainer.precision={trainer.precision} would cast the scales of {setting}. Use 32-true or a mixed one."
        )


def check_rounding(settings: Mapping[str, Any], precision: str) -> None:
    """For a fit. Only `bf16-true` asks for weights that train in bfloat16."""
    if settings["lora"] is not None and precision == "bf16-true":
        rank_zero_warn(
            "trainer.precision=bf16-true also makes the adapters bfloat16, and small updates are lost to rounding. "
            "Set model.weights_dtype=bfloat16 and trainer.precision=bf16-mixed, which take as little memory."
        )
    if settings["weights_dtype"] == "bfloat16" and settings["lora"] is None and precision != "bf16-true":
        raise MetalmError(
            "model.weights_dtype=bfloat16 is for the frozen weights under LoRA. Here all weights would train, and "
            "small updates be lost to rounding. Leave it at float32, and set trainer.precision=bf16-mixed."
        )
