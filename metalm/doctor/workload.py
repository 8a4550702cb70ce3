"""The settings of a run that decide its memory, read from a config or from a live Trainer."""

import json
import pydoc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import LightningModule, Trainer

from datamodules.errors import MetalmError
from datamodules.store.vocabulary import Vocabulary
from datamodules.tasks.spans.cutting import Corruption
from lightning_modules.devices import strategy_traits
from lightning_modules.models.loading import load_model_config
from lightning_modules.settings import QUANTIZATIONS, Lora
from metalm.accelerators.common import device_indices
from metalm.accelerators.selection import named_device_type, precision_name

_TRUE_PRECISION = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
# The model's settings that a `Workload` takes as they are.
_MODEL_SETTINGS = (
    "optimizer",
    "activation_checkpointing",
    "weights_dtype",
    "loss",
    "trust_remote_code",
    "beams",
    "save_frozen_weights",
    "allow_pickle",
    "compile",
)
_KEEP_LAST = 2
_CHECKPOINT_FILES = 2  # Beside those that are kept: the best, and the one being written.


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One run, as far as memory goes. Fields that are also settings have the setting's name."""

    model_config: Any
    auto_class: str = "AutoModelForCausalLM"
    device_type: str = "cuda"
    devices: int = 1  # Over all nodes.
    device_memory: float | None = None  # A GPU's size decides how many logits the loss computes at once.
    sharded: bool = False
    precision: str = "32-true"
    batch_size: int = 8
    accumulate_grad_batches: int = 1
    seq_len: int = 512
    target_len: int | None = None
    optimizer: str = "adamw"
    activation_checkpointing: bool = False
    lora: Lora | None = None
    is_new: bool = False  # Its weights start at random, so all of them train even under LoRA.
    adds_tokens: bool = False  # The embeddings then have a gradient even under LoRA.
    weights_dtype: str = "float32"
    loss: str = "chunked"
    trust_remote_code: bool = False
    allow_pickle: bool = False
    compile: bool = False
    predicts: bool = False  # Nothing is trained.
    beams: int = 1
    weights_from: str | None = None
    save_frozen_weights: bool = True
    checkpoint_files: int = _CHECKPOINT_FILES + _KEEP_LAST
    # `replace` passes this cache on, so that a run's variants build and trace the model only once.
    skeletons: dict[tuple[object, ...], Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_quantized(self) -> bool:
        return self.weights_dtype in QUANTIZATIONS

    @property
    def dtype(self) -> torch.dtype:
        """The type of the weights that are not quantised."""
        if self.is_quantized:
            return torch.float32
        return _TRUE_PRECISION.get(self.precision) or getattr(torch, self.weights_dtype)

    @property
    def shards(self) -> int:
        return self.devices if self.sharded else 1


def from_config(config: Mapping[str, Any], visible: Mapping[str, int], predicts: bool = False) -> Workload:
    """`config` is LightningCLI's, as nested dicts. `visible` counts this machine's devices by type."""
    trainer = config.get("trainer") or {}
    if not (config.get("model") and config.get("data")):
        raise MetalmError("The config needs a `model` and a `data` section, or there is nothing to estimate.")
    model = config["model"].get("init_args") or {}
    data = config["data"].get("init_args") or {}
    auto_class = getattr(pydoc.locate(config["model"]["class_path"]), "auto_class", None)
    if auto_class is None:
        raise MetalmError(f"There is no estimate for {config['model']['class_path']}. Name one of metalm's modules.")
    accelerator = trainer.get("accelerator", "auto")
    if not isinstance(accelerator, str):
        raise MetalmError("The estimate needs trainer.accelerator as a name: tpu, gpu, cpu, mlu or auto.")
    device_type = named_device_type(accelerator)
    devices = trainer.get("devices", "auto")
    # The config may be meant for another machine, so a stated count is believed.
    most = max(1, visible.get(device_type, 1)) if str(devices) in ("auto", "-1") else 2**16
    name = model.get("name_or_path") and str(model["name_or_path"])
    changes = model.get("config") or {}
    model_config = load_model_config(name, changes, bool(model.get("trust_remote_code")))
    settings = _shared_settings(model, data)
    tokenizer = data.get("tokenizer") or name
    if settings["is_new"] and "vocab_size" not in changes and tokenizer:
        model_config.vocab_size = Vocabulary(tokenizer, ()).size
    strategy_text = json.dumps(trainer.get("strategy"), default=str).lower()  # A name, or a class with its arguments.
    return Workload(
        model_config=model_config,
        auto_class=auto_class,
        device_type=device_type,
        devices=len(device_indices(devices, most, "device")) * trainer.get("num_nodes", 1),
        sharded="fsdp" in strategy_text or "shardedstrategy" in strategy_text,
        precision=precision_name(trainer.get("precision")),
        accumulate_grad_batches=trainer.get("accumulate_grad_batches", 1),
        adds_tokens=bool((data.get("metadata") or {}).get("special_tokens")),
        predicts=predicts,
        weights_from=None if settings["is_new"] else name,
        checkpoint_files=_checkpoint_files(trainer),
        **settings,
    )


def from_trainer(trainer: Trainer, module: LightningModule) -> Workload:
    task: Any = module
    data: Any = getattr(trainer, "datamodule", None)
    if not hasattr(task, "settings") or not hasattr(data, "seq_len"):
        raise MetalmError("The estimate needs one of metalm's modules and data modules.")
    strategy = trainer.strategy
    return Workload(
        model_config=task.model.config,
        auto_class=task.auto_class,
        device_type=strategy.root_device.type,
        devices=trainer.world_size * strategy_traits(trainer).devices_per_process,
        sharded=strategy_traits(trainer).shard_weights,
        precision=trainer.precision,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        adds_tokens=bool(task.description and task.description.added_tokens),
        predicts=trainer.state.fn not in (None, "fit"),
        **_shared_settings(task.settings, data.hparams),
    )


def _shared_settings(model: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: model[name] for name in _MODEL_SETTINGS if name in model}
    settings |= {name: data[name] for name in ("batch_size", "seq_len") if name in data}
    if not isinstance(settings.get("optimizer", ""), str):
        settings["optimizer"] = "adamw"  # Of a user's own optimizer, two moments for each weight are the best guess.
    settings["is_new"] = not model.get("pretrained", True) or bool(
        model.get("config") and not model.get("name_or_path")
    )
    settings["target_len"] = data.get("target_len")
    if "noise_density" in data:
        keyed = data["span_key"] is not None
        corruption = Corruption(data["noise_density"], data["mean_span_length"], keyed, data["seq_len"])
        settings["target_len"] = corruption.target_len
    lora = model.get("lora")
    settings["lora"] = Lora(**lora) if isinstance(lora, Mapping) else lora
    return settings


def _checkpoint_files(trainer: Mapping[str, Any]) -> int:
    for callback in trainer.get("callbacks") or ():
        if isinstance(callback, Mapping) and callback["class_path"].endswith(".Checkpoints"):
            return _CHECKPOINT_FILES + (callback.get("init_args") or {}).get("keep_last", _KEEP_LAST)
    return 0 if trainer.get("enable_checkpointing") is False else _CHECKPOINT_FILES + _KEEP_LAST
