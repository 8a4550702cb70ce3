"""A module's settings, and the runs that cannot honour them."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, get_args

from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from datamodules.errors import MetalmError, require_at_least, require_choice
from lightning_modules.devices import needs_fixed_shapes, strategy_traits
from lightning_modules.network.lora import Lora
from lightning_modules.network.quantized import QUANTIZATIONS
from lightning_modules.training.factories import OPTIMIZER_DEFAULTS, describe_factory, settings_beside
from lightning_modules.training.optimization import OptimizerName, ScheduleName

WeightsDtype = Literal["float32", "bfloat16", "int8", "nf4"]

_NOT_NEGATIVE = ("learning_rate", "weight_decay", "warmup_steps", "min_lr_ratio", "decay_fraction", "max_grad_norm")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Settings(Mapping[str, Any]):
    """A task's arguments. As a mapping, it gives them as the JSON values that loggers and checkpoints hold.

    Args:
        name_or_path: A Hub name, a folder with a model or with peft adapters, or a transformers model that is built.
        config: Changes to the model's config. With a `model_type` and no name, a new model.
        pretrained: Whether to load the weights, or only the shape.
        learning_rate: The peak of the schedule. By default 5e-5, or what your own optimizer was given.
        weight_decay: By default 0.01, or your own optimizer's. Biases, norms and embeddings have none.
        optimizer: `adamw`; `adafactor`, which keeps almost no state; `muon` for the hidden matrices, with AdamW
            for the rest; or any optimizer's class, or a function from parameter groups to an optimizer.
        betas: By default (0.9, 0.999), or your own optimizer's.
        schedule: What follows the warm-up. `wsd` holds the peak, then falls over the last `decay_fraction` of the run.
        warmup_steps: Optimizer steps, or below 1 a share of the run.
        min_lr_ratio: Where the schedule ends, as a share of the peak.
        decay_fraction: See `schedule`.
        lr_scheduler: Any scheduler's class, or a function from an optimizer to a scheduler. It replaces `schedule`
            and the warm-up.
        lr_scheduler_interval: Whether `lr_scheduler` is stepped after each `epoch` or each `step`.
        max_grad_norm: Clip gradients to this norm, unless the Trainer sets its own. 0 turns clipping off.
        activation_checkpointing: Recompute activations in the backward pass: less memory, about a third more time.
        lora: Train low-rank adapters instead of the weights.
        compile: Run the layers through `torch.compile`.
        weights_dtype: Of frozen weights, for prediction or under LoRA. `bfloat16` halves them. `int8` and `nf4`
            quantise the layers to 8 and 4 bits, with bitsandbytes.
        save_frozen_weights: If false, a checkpoint under LoRA holds only what trains, and names the pretrained model.
            Quantised weights are never saved.
        trust_remote_code: Run the code that comes with a model.
        allow_pickle: Load weights that are not safetensors.
    """

    name_or_path: str | None
    of_task: dict[str, Any]  # The arguments that this task alone has.
    config: dict[str, Any] | None
    pretrained: bool
    learning_rate: float | None
    weight_decay: float | None
    optimizer: OptimizerName | dict[str, Any]  # A user's own is as `describe_factory` gives it.
    betas: list[float] | None
    schedule: ScheduleName
    warmup_steps: float
    min_lr_ratio: float
    decay_fraction: float
    lr_scheduler: dict[str, Any] | None
    lr_scheduler_interval: Literal["epoch", "step"]
    max_grad_norm: float
    activation_checkpointing: bool
    lora: Lora | None
    compile: bool
    weights_dtype: WeightsDtype
    save_frozen_weights: bool
    trust_remote_code: bool
    allow_pickle: bool

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        return cls.from_json(_checked_json(arguments))

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        shared = {name: value for name, value in values.items() if name in cls.__dataclass_fields__}
        of_task = {name: value for name, value in values.items() if name not in shared}
        if isinstance(shared["lora"], Mapping):
            shared["lora"] = Lora(**shared["lora"])
        return cls(of_task=of_task, **shared)

    def __iter__(self) -> Iterator[str]:
        for name in vars(self):
            yield from self.of_task if name == "of_task" else [name]

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        value = self.of_task[name] if name in self.of_task else vars(self)[name]
        return dataclasses.asdict(value) if isinstance(value, Lora) else value

    @property
    def is_quantized(self) -> bool:
        return self.weights_dtype in QUANTIZATIONS


def _checked_json(arguments: Mapping[str, Any]) -> dict[str, Any]:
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


def require_quantized_run(settings: Settings, trainer: Trainer) -> None:
    """Refuse what would have to train, cast or shard quantised weights."""
    if not settings.is_quantized:
        return
    setting = f"model.weights_dtype={settings.weights_dtype}"
    if trainer.state.fn == "fit" and settings.lora is None:
        raise MetalmError(f"With {setting} the weights are frozen. Set model.lora to train adapters on them.")
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        raise MetalmError(f"{setting} runs on GPUs and CPUs only. Set it to bfloat16 on this device.")
    if strategy_traits(trainer).shard_weights:
        raise MetalmError(f"With {setting} the weights cannot be sharded. Set trainer.strategy=ddp.")
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise MetalmError(
            f"trainer.precision={trainer.precision} would cast the scales of {setting}. Use 32-true or a mixed one."
        )


def check_run(settings: Settings, trainer: Trainer, stage: str) -> None:
    """Refuse a device or a precision that does not go with these settings."""
    device = trainer.strategy.root_device
    wanted = getattr(trainer.accelerator, "device_type", device.type)
    if wanted != device.type:
        raise MetalmError(f"The accelerator is {wanted}, but the strategy would run on {device}. Use metalm.Trainer.")
    if stage == "fit":
        _check_rounding(settings, trainer.precision)
    if settings.compile and needs_fixed_shapes(device):
        raise MetalmError("XLA compiles by itself. Set model.compile=false.")


def _check_rounding(settings: Settings, precision: str) -> None:
    """Only `bf16-true` asks for weights that train in bfloat16."""
    if settings.lora is not None and precision == "bf16-true":
        rank_zero_warn(
            "trainer.precision=bf16-true also makes the adapters bfloat16, and small updates are lost to rounding. "
            "Set model.weights_dtype=bfloat16 and trainer.precision=bf16-mixed, which take as little memory."
        )
    if settings.weights_dtype == "bfloat16" and settings.lora is None and precision != "bf16-true":
        raise MetalmError(
            "model.weights_dtype=bfloat16 is for the frozen weights under LoRA. Here all weights would train, and "
            "small updates be lost to rounding. Leave it at float32, and set trainer.precision=bf16-mixed."
        )
