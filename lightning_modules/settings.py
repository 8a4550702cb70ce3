"""A module's settings, and the runs that cannot honour them."""

import dataclasses
import functools
import inspect
import json
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Self, get_args

from lightning import Trainer
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.lightning_internals import average_only_what_changes
from lightning_modules.devices import needs_fixed_shapes, strategy_traits

OptimizerName = Literal["adamw", "adafactor", "muon"]
ScheduleName = Literal["linear", "cosine", "constant", "wsd", "inverse_sqrt"]
WeightsDtype = Literal["float32", "bfloat16", "int8", "nf4"]
QUANTIZATIONS = ("int8", "nf4")

_NOT_NEGATIVE = ("learning_rate", "weight_decay", "warmup_steps", "min_lr_ratio", "decay_fraction", "max_grad_norm")
# These replace the weights, also when training ends.
REPLACE_WEIGHTS = (WeightAveraging, StochasticWeightAveraging, ModelPruning)
# What None stands for under our own optimizers.
OPTIMIZER_DEFAULTS: dict[str, Any] = {"learning_rate": 5e-5, "weight_decay": 0.01, "betas": (0.9, 0.999)}
_OPTIONS = {"learning_rate": "lr", "weight_decay": "weight_decay", "betas": "betas"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lora:
    """Train low-rank adapters and freeze the rest. An export has them merged into the weights.

    Example:
        ```python
        model = metalm.CausalLM("distilbert/distilgpt2", lora=metalm.Lora(rank=16))
        ```

    Args:
        rank: The adapters' rank.
        alpha: An adapter's output is scaled by alpha / rank.
        dropout: Dropout on an adapter's input. Fused experts have none.
        targets: Names of the layers, or of fused experts' weights, to adapt. The default is every linear layer but
            the head, and a mixture's experts.
    """

    rank: int = 8
    alpha: float = 16.0
    dropout: float = 0.0
    targets: list[str] | None = None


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
        settings |= _settings_beside(settings["optimizer"], settings)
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


def fit_stock_callbacks(trainer: Any) -> None:
    """Refuse or adjust Lightning's callbacks that replace the weights. Call it after their `setup`."""
    for callback in trainer.callbacks:
        if isinstance(callback, REPLACE_WEIGHTS) and strategy_traits(trainer).shard_weights:
            raise MetalmError(
                f"{type(callback).__name__} needs whole weights, and strategy=fsdp shards them. "
                "Remove the callback, or use another strategy."
            )
        if isinstance(callback, WeightAveraging):
            average_only_what_changes(callback)


# A user's own optimizer or scheduler: a class, a `functools.partial`, any callable, or a `class_path` mapping.


def describe_factory(setting: str, factory: Any) -> dict[str, Any]:
    """Give its `class_path` and `init_args`, or the name of a `callable` where those cannot be told.

    >>> import torch
    >>> describe_factory("model.optimizer", functools.partial(torch.optim.SGD, momentum=0.9))
    {'class_path': 'torch.optim.sgd.SGD', 'init_args': {'momentum': 0.9}}
    """
    if isinstance(factory, Mapping) and "class_path" in factory:
        return {"class_path": factory["class_path"], "init_args": dict(factory.get("init_args") or {})}
    if isinstance(factory, Mapping) and "callable" in factory:
        return dict(factory)
    if not callable(factory):
        raise MetalmError(f"{setting} is {factory!r}. Give a class, a function, or a class_path with init_args.")
    cls, options = _class_and_options(factory)
    if cls is None or not _is_json(options):
        named = cls or factory
        return {"callable": getattr(named, "__qualname__", type(named).__qualname__)}
    return {"class_path": f"{cls.__module__}.{cls.__qualname__}", "init_args": options}


def _settings_beside(optimizer: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a user's optimizer, and move its `lr` to `learning_rate`, the one place that loggers and `lr_find` know.

    A setting that stays None is left to the optimizer.
    """
    described = describe_factory("model.optimizer", optimizer)
    if "callable" in described:
        return {"optimizer": described}
    options = described["init_args"]
    for name, option in _OPTIONS.items():
        if settings[name] is None or option not in options:
            continue
        value = options.pop(option)
        if not (_are_equal(value, settings[name]) or _was_filled_in(optimizer, option, value)):
            raise MetalmError(
                f"model.{name} is {settings[name]}, and the optimizer's own {option} is {value}. Leave one of them out."
            )
    learning_rate = settings["learning_rate"]
    if learning_rate is None:
        learning_rate = options.pop("lr", OPTIMIZER_DEFAULTS["learning_rate"])
    return {"optimizer": described, "learning_rate": learning_rate}


def _was_filled_in(optimizer: Any, option: str, value: Any) -> bool:
    """jsonargparse gives an optimizer every default of its class, as if the user had."""
    if not _is_from_config(optimizer):
        return False
    parameter = inspect.signature(optimizer.args[-1]).parameters.get(option)
    return parameter is not None and _are_equal(value, parameter.default)


def _are_equal(one: Any, other: Any) -> bool:
    return list(one) == list(other) if {type(one), type(other)} == {list, tuple} else one == other


def find_factory(setting: str, factory: Any, described: Mapping[str, Any], base: type) -> Callable[..., Any]:
    """The callable itself, or else the class that a config or a checkpoint names, which must derive from `base`."""
    if "callable" in described:
        if not callable(factory):
            raise MetalmError(
                f"{setting} was the function {described['callable']}, which a checkpoint cannot hold. "
                "Pass it to load_from_checkpoint again."
            )
        return factory
    try:
        cls = _class_and_options(factory)[0] or pkgutil.resolve_name(described["class_path"])
    except (ImportError, AttributeError, ValueError) as error:
        raise MetalmError(f"{setting}: cannot import {described['class_path']}. Check its class_path.") from error
    if not (inspect.isclass(cls) and issubclass(cls, base)):
        raise MetalmError(
            f"{setting}: {described['class_path']} does not derive from {base.__name__}. Name a class that does."
        )
    return functools.partial(cls, **described["init_args"])


def _class_and_options(factory: Any) -> tuple[type | None, dict[str, Any]]:
    if inspect.isclass(factory):
        return factory, {}
    if not isinstance(factory, functools.partial):
        return None, {}
    if inspect.isclass(factory.func) and not factory.args:
        return factory.func, dict(factory.keywords)
    if _is_from_config(factory):
        return factory.args[-1], dict(factory.keywords)
    return None, {}


def _is_from_config(factory: Any) -> bool:
    """jsonargparse gives the class to a function of its own, which instantiates it."""
    if not (isinstance(factory, functools.partial) and factory.args):
        return False
    return str(getattr(factory.func, "__module__", "")).startswith("jsonargparse") and inspect.isclass(factory.args[-1])


def _is_json(options: Mapping[str, Any]) -> bool:
    try:
        json.dumps(options)
    except TypeError:
        return False
    return True
