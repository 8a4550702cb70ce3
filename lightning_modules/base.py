"""What every task shares: a transformers model, its settings, and its checkpoints and exports."""

import abc
import copy
import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import lightning as L
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn

from datamodules.description import DataDescription, DescribedData
from datamodules.errors import MetalmError
from lightning_modules import devices
from lightning_modules.lightning_internals import attached_trainer, average_only_what_changes
from lightning_modules.network import loading
from lightning_modules.network.lora import Lora, add_adapters
from lightning_modules.network.packed import first_position
from lightning_modules.training import checkpoint as checkpoints
from lightning_modules.training import rebuilding
from lightning_modules.training.export import write_export
from lightning_modules.training.loop import SummedLossModule
from lightning_modules.training.settings import (
    constructor_calls,
    plain_values,
    require_same_settings,
    task_settings,
    warn_of_rounded_updates,
)
from lightning_modules.training.setup_optimizers import build_optimizer, build_scheduler, set_peak_rate


class TaskModule(SummedLossModule, abc.ABC):
    """A transformers model at `.model`, and how to train it. `hparams` holds the arguments.

    Args:
        name_or_path: A Hub name, a local folder, or a transformers model that is already built.
        config: Changes to the model's config. With a `model_type` and no name, a new model.
        pretrained: Whether to load the weights, or only the shape.
        learning_rate: The peak of the schedule.
        weight_decay: On matrices. Biases, norms and embeddings have none.
        optimizer: `adamw`; `adafactor`, which keeps almost no state; `muon` for the hidden matrices, with AdamW
            for the rest; or any optimizer's class, or a function from parameter groups to an optimizer.
        betas: AdamW's.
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
        weights_dtype: `bfloat16` halves the frozen weights under LoRA.
        trust_remote_code: Run the code that comes with a model.
        allow_pickle: Load weights that are not safetensors.
    """

    task: ClassVar[str]
    auto_class: ClassVar[str]

    def __init_subclass__(cls) -> None:
        """Append the shared arguments to a task's docstring, which ends with its own, so that `help` shows them all."""
        if TaskModule in cls.__bases__ and cls.__doc__ and TaskModule.__doc__:
            cls.__doc__ = cls.__doc__.rstrip() + TaskModule.__doc__.partition("Args:")[2]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` is the `locals()` of a task's constructor, which spells them all out for `help` and editors."""
        arguments = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        settings = task_settings(arguments)
        super().__init__()
        self._setting_names = list(settings)
        self._factories = {name: arguments[name] for name in ("optimizer", "lr_scheduler")}
        self._keep_arguments(arguments, settings)
        self._lora = settings["lora"] and Lora(**settings["lora"])
        self.description: DataDescription | None = None
        self.trained_on: DataDescription | None = None  # Scoring other data does not change this one.
        loaded = loading.open_model(self.auto_class, arguments, rebuilding.saved_config(type(self)))
        self.model = loaded.model
        self._is_new = loaded.is_new
        self._prepared = False
        self._compiled = False
        self._trains_own_weights = True
        self._rate_set_since_setup = False
        self._random_states: dict[str, Tensor] | None = None

    def _keep_arguments(self, arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Put the settings and a subclass's own arguments into `hparams`, and note the call for rebuilding."""
        calls = constructor_calls(self)[1:]
        for call in calls:
            self.hparams.update(plain_values(call))
        self.hparams.update(settings)
        # An argument that came through unchanged has a plain form among the settings, even if it is a whole model.
        self._passed_through = {}
        for name, value in calls[-1].items():
            setting = "name_or_path" if isinstance(value, nn.Module) else name
            if setting in arguments and value is arguments[setting]:
                self._passed_through[name] = setting
        others = {name: value for name, value in calls[-1].items() if name not in self._passed_through}
        self._own_arguments = copy.deepcopy(plain_values(others))
        self._unsaved_arguments = [name for name in others if name not in self._own_arguments]

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, frame: Any = None, logger: bool = True
    ) -> None:
        """As Lightning's, but the task's own settings stay as they are. Plain arguments are saved without it."""
        settings = self.settings
        left_out = [ignore] if isinstance(ignore, str) else list(ignore or ())
        if not args:
            left_out += [*settings, *self._passed_through]
        caller = frame or inspect.currentframe().f_back  # type: ignore[union-attr]
        super().save_hyperparameters(*args, ignore=left_out, frame=caller, logger=logger)
        self.hparams.update(settings)

    @property
    def settings(self) -> dict[str, Any]:
        """The task's own arguments, as JSON values."""
        return {name: self.hparams[name] for name in self._setting_names}

    @property
    def hparams_initial(self) -> Any:
        """What loggers are given: the values in use, so that a rate from `lr_find` shows."""
        return copy.copy(self.hparams)

    @property
    def learning_rate(self) -> float | None:
        return self.hparams["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.hparams["learning_rate"] = float(rate)
        self._rate_set_since_setup = True

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer that goes with the model, with any markers that training added."""
        from transformers import AutoTokenizer

        found = self.default_tokenizer()
        if found is None:
            raise MetalmError("A model made from a config has no tokenizer until it has been given data.")
        return AutoTokenizer.from_pretrained(found, trust_remote_code=False) if isinstance(found, str) else found

    def default_tokenizer(self) -> Any:
        """What a data module without a tokenizer uses: a tokenizer, its name, or None."""
        known = self.trained_on or self.description
        return known.load_tokenizer() if known else self.hparams["name_or_path"]

    def default_labels(self) -> list[str]:
        """What a data module without training data takes as its classes."""
        return []

    def _adapt(self, data: DataDescription) -> None:
        """Once, on the host and before any adapters: fit the model to the data."""
        given = "vocab_size" in (self.hparams["config"] or {})
        loading.fit_vocabulary(self.model, data, exactly=self._is_new and not given)

    def _check(self, data: DataDescription) -> None:
        """Before each run: refuse data that the model cannot take."""
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
        positions -= first_position(self.model)
        if data.seq_len > positions > 0:
            raise MetalmError(f"data.seq_len is {data.seq_len}, and the model has {positions} positions. Lower it.")

    def _trained_beside_adapters(self, data: DataDescription) -> list[nn.Parameter]:
        """Weights that are new, and so cannot stay frozen under LoRA."""
        layers = (self.model.get_input_embeddings(), self.model.get_output_embeddings()) if data.added_tokens else ()
        return [layer.weight for layer in layers if layer is not None]

    def prepare(self, data: DataDescription) -> None:
        """Make the model ready for this data. A Trainer calls it, so it is only needed without one."""
        if data.task != self.task:
            raise MetalmError(
                f"The model is for the task {self.task} and the data for {data.task}. Change one of them."
            )
        if not self._prepared:
            self._adapt(data)
            if self._lora:
                add_adapters(self.model, self._lora, self._trained_beside_adapters(data))
            self._prepared = True
        elif data.vocab_size > self.model.get_input_embeddings().weight.shape[0]:
            loading.fit_vocabulary(self.model, data, exactly=False)
            for weight in self._trained_beside_adapters(data):
                weight.requires_grad_(True)
        self._check(data)
        self.description = data

    def configure_callbacks(self) -> list[L.Callback]:
        """Callbacks are set up before the module, and some copy or freeze it then. By then it must have its layers."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _PrepareFirst) for callback in callbacks):
            callbacks.insert(0, _PrepareFirst())  # Those that this hook returns go last.
        return []

    def setup(self, stage: str) -> None:
        device = self.trainer.strategy.root_device
        wanted = getattr(self.trainer.accelerator, "device_type", device.type)
        if wanted != device.type:
            raise MetalmError(
                f"The accelerator is {wanted}, but the strategy would run on {device}. Use metalm.Trainer."
            )
        self._prepare_for_trainer()
        self._rate_set_since_setup = False
        if stage == "fit":
            warn_of_rounded_updates(self.hparams)
            for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, WeightAveraging):
                    average_only_what_changes(callback)
        if self.hparams["activation_checkpointing"]:
            devices.checkpoint_activations(self.model, device)
        if self.hparams["compile"] and devices.needs_fixed_shapes(device):
            raise MetalmError("XLA compiles by itself. Set model.compile=false.")
        if self.hparams["compile"] and not self._compiled:
            loading.compile_layers(self.model)
            self._compiled = True

    def _prepare_for_trainer(self) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        description = data.describe() if isinstance(data, DescribedData) else self.description
        if description is None:
            raise MetalmError(
                "Pass the data module itself to the Trainer, or first call model.prepare(data.describe())."
            )
        if isinstance(data, DescribedData):
            self.prepare(description)
        if self.trainer.state.fn == "fit":
            self.trained_on = description

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(
            self, self if self._trains_own_weights else self.model, self._factories["optimizer"]
        )
        if optimizer.param_groups[0]["lr"] is None:  # Adafactor can choose its own rates.
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": build_scheduler(self, optimizer, self._factories["lr_scheduler"]),
        }

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._rate_set_since_setup:
            set_peak_rate(self.trainer, self.hparams["learning_rate"])
        if self._random_states:
            checkpoints.restore_random_states(self, self._random_states)
            self._random_states = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._scores.require_finite()
        data = self.trained_on or self.description
        assert data is not None
        passed_through = {name: self.hparams[setting] for name, setting in self._passed_through.items()}
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain_values(self.hparams)
        checkpoint["metalm"] = {
            "format_version": checkpoints.FORMAT_VERSION,
            "settings": self.settings,
            "constructor": {
                "class": type(self).__qualname__,
                "arguments": self._own_arguments | passed_through,
                "unsaved": self._unsaved_arguments,
            },
            "model_config": json.loads(self.model.config.to_json_string(use_diff=False)),
            "description": data.to_dict(),
            "random_states": checkpoints.random_states(self),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        own = checkpoints.own_part(checkpoint)
        trainer = attached_trainer(self)
        if trainer is None:
            return
        if trainer.state.fn != "fit":
            if own["settings"]["lora"] != self.hparams["lora"] or own["description"]["task"] != self.task:
                raise MetalmError(
                    "The checkpoint has another task or model.lora. Use the config of the run that saved it."
                )
            return
        checkpoints.require_same_data(self, checkpoint)
        require_same_settings(own["settings"], self.settings)
        self._trains_own_weights = checkpoints.trains_own_weights(self, checkpoint)
        self._random_states = own["random_states"]

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, *, strict: bool | None = None, **overrides: Any
    ) -> Self:
        """Rebuild the model and its tokenizer from the checkpoint alone. `overrides` change the arguments."""
        overrides.pop("weights_only", None)  # Nothing but tensors and plain values is ever loaded.
        checkpoint = checkpoints.read_checkpoint(checkpoint_path)
        own = checkpoints.own_part(checkpoint)
        data = DataDescription(**own["description"])
        if data.task != cls.task:
            raise MetalmError(f"{checkpoint_path} is for the task {data.task}, not {cls.task}. Use that task's module.")
        with torch.random.fork_rng(devices=[]):
            with rebuilding.building_from(cls, own["model_config"]):
                module = cls(**rebuilding.constructor_arguments(cls, own, overrides))
            module.prepare(data)
        module.trained_on = data
        if overrides.keys() <= module.settings.keys() - {"learning_rate", "optimizer"}:
            module.hparams["learning_rate"] = own["settings"]["learning_rate"]  # It may have been found by `lr_find`.
        module.on_load_checkpoint(checkpoint)
        state = checkpoint["state_dict"]
        if TaskModule in cls.__bases__:  # A task itself can open a subclass's checkpoint, to score or export its model.
            state = {name: weight for name, weight in state.items() if name.startswith("model.")}
        if rebuilding.untie_what_differs(module, state):
            module.model.config.tie_word_embeddings = False
        module.load_state_dict(state, strict=module.strict_loading if strict is None else strict)
        return module.to(map_location or "cpu")

    def export(self, folder: str | Path) -> None:
        """Write safetensors, the tokenizer and the metadata format to a folder that plain transformers loads.

        During a run on several ranks, every rank must call it.
        """
        if self.description is None:
            raise MetalmError("There is nothing to export yet. Fit the module, or call model.prepare(data.describe()).")
        self._scores.require_finite()
        trainer = attached_trainer(self)
        running = trainer is not None and trainer.strategy.lightning_module is self
        state = trainer.strategy.lightning_module_state_dict() if trainer and running else self.state_dict()
        if trainer is None or trainer.is_global_zero:
            own = {name.removeprefix("model."): weight for name, weight in state.items() if name.startswith("model.")}
            write_export(self.model, own, self._lora, self.trained_on or self.description, str(folder))


class _PrepareFirst(L.Callback):
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if isinstance(pl_module, TaskModule):
            pl_module._prepare_for_trainer()
