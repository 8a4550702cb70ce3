"""What every task shares: a transformers model, its settings, and its checkpoints and exports."""

import abc
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from datamodules.description import DataDescription, DescribedData, TakesDefaults
from datamodules.errors import MetalmError
from lightning_modules import devices
from lightning_modules.lightning_internals import attached_trainer, show_hparams_to_loggers
from lightning_modules.network import loading
from lightning_modules.network.embeddings import first_new_token, fit_vocabulary, vocabulary_size
from lightning_modules.network.generation import edited_settings, start_generation_config
from lightning_modules.network.lora import (
    Adapters,
    Lora,
    adapters_of_version_1,
    add_adapters,
    extend_new_tokens,
    plan_adapters,
    remove_adapters,
)
from lightning_modules.network.packed import first_position
from lightning_modules.training import checkpoint as checkpoints
from lightning_modules.training import frozen_weights, rebuilding
from lightning_modules.training.arguments import KeepsArguments, plain_values
from lightning_modules.training.export import Trained, write_export
from lightning_modules.training.hooks import always_runs
from lightning_modules.training.loop import SummedLossModule
from lightning_modules.training.settings import (
    require_quantized_run,
    require_same_settings,
    task_settings,
    warn_of_rounded_updates,
)
from lightning_modules.training.setup_optimizers import build_optimizer, build_scheduler, set_peak_rate
from lightning_modules.training.stock_callbacks import fit_stock_callbacks


class TaskModule(SummedLossModule, KeepsArguments, abc.ABC):
    """A transformers model at `.model`, and how to train it. `hparams` holds the arguments.

    Args:
        name_or_path: A Hub name, a folder with a model or with peft adapters, or a transformers model that is built.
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
        weights_dtype: Of frozen weights, for prediction or under LoRA. `bfloat16` halves them. `int8` and `nf4`
            quantise the layers to 8 and 4 bits, with bitsandbytes.
        save_frozen_weights: If false, a checkpoint under LoRA holds only what trains, and names the pretrained model.
            Quantised weights are never saved.
        trust_remote_code: Run the code that comes with a model.
        allow_pickle: Load weights that are not safetensors.
    """

    task: ClassVar[str]
    auto_class: ClassVar[str]
    generates: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """Append the shared arguments to a task's docstring, which ends with its own, so that `help` shows them all."""
        super().__init_subclass__()
        if TaskModule in cls.__bases__ and cls.__doc__ and TaskModule.__doc__:
            cls.__doc__ = cls.__doc__.rstrip() + TaskModule.__doc__.partition("Args:")[2]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` is the `locals()` of a task's constructor, which spells them all out for `help` and editors."""
        arguments = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        settings = task_settings(arguments)
        super().__init__()
        self.keep_arguments(arguments, settings)
        self._factories = {name: arguments[name] for name in ("optimizer", "lr_scheduler")}
        saved = rebuilding.saved_part(type(self))
        self._opened, self._base = frozen_weights.open_with_base(self.auto_class, arguments, saved)
        self.model = self._opened.model
        self.deferred = self._opened.deferred  # The blocks that get their weights as they are sharded, if any.
        self.description: DataDescription | None = None
        self.trained_on: DataDescription | None = None  # Scoring other data does not change this one.
        self.adapters: Adapters | None = None  # What trains under LoRA, once the model has met its data.
        self._generation: dict[str, Any] = {}  # The settings of generation that the user chose.
        if self.generates:
            self._generation = start_generation_config(self._opened, settings, saved)
            self._generation_as_set = self.model.generation_config.to_diff_dict()
        self._prepared = False
        self._prepared_early = False  # For the run that is being set up.
        self._compiled = False
        self._trains_own_weights = True
        self._random_states: dict[str, Tensor] | None = None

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
        return known.load_tokenizer() if known else self._opened.tokenizer

    def default_labels(self) -> list[str]:
        """What a data module without training data takes as its classes."""
        return []

    def _adapt(self, data: DataDescription) -> None:
        """Once, on the host and before any adapters: fit the model to the data."""
        given = "vocab_size" in (self.hparams["config"] or {})
        fit_vocabulary(self.model, data, exactly=self._opened.is_new and not given)

    def _check(self, data: DataDescription) -> None:
        """Before each run: refuse data that the model cannot take."""
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
        positions -= first_position(self.model)
        if data.seq_len > positions > 0:
            raise MetalmError(f"data.seq_len is {data.seq_len}, and the model has {positions} positions. Lower it.")

    def _head_weights(self) -> list[str]:
        """Names of pretrained weights that train under LoRA too."""
        return []

    def _generation_config(self, data: DataDescription) -> Any:
        """For a task that generates: the model's generation config, in step with this data."""
        return None

    def prepare(self, data: DataDescription) -> None:
        """Make the model ready for this data. A Trainer calls it, so it is only needed without one."""
        if data.task != self.task:
            raise MetalmError(
                f"The model is for the task {self.task} and the data for {data.task}. Change one of them."
            )
        size = vocabulary_size(self.model)
        if not self._prepared:
            with self.deferred.standing_in(), devices.exact_products(self.model.device):
                self._adapt(data)
                if self.hparams["lora"]:
                    self._add_adapters(self.adapters or self._plan_adapters(data, size))
            self._prepared = True
        elif self.description and data.vocab_size > self.description.vocab_size:
            size = min(size, self.description.vocab_size)
            fit_vocabulary(self.model, data, exactly=False)
            new_tokens = range(size, min(data.vocab_size, vocabulary_size(self.model)))
            if self.adapters and new_tokens:
                self.adapters = extend_new_tokens(self.model, self.adapters, new_tokens)
        self._check(data)
        self.description = data
        if self.generates:
            self._note_generation_edits()
            self.model.generation_config = self._generation_config(data)
            self._generation_as_set = self.model.generation_config.to_diff_dict()

    def _note_generation_edits(self) -> None:
        """A change to `model.generation_config`, as transformers' users make it, counts as the user's choice."""
        self._generation |= edited_settings(self._generation_as_set, self.model.generation_config, self._generation)

    def _plan_adapters(self, data: DataDescription, pretrained_size: int) -> Adapters:
        if self._opened.is_new:
            rank_zero_warn("The model is new, so all its weights train, and model.lora saves nothing. Leave it out.")
        first = first_new_token(data, pretrained_size, self._opened.tokenizer)
        new_tokens = range(first, min(data.vocab_size, vocabulary_size(self.model)))
        whole = [*self._opened.new_weights, *self._head_weights()]
        return plan_adapters(self.model, Lora(**self.hparams["lora"]), whole, new_tokens)

    def _add_adapters(self, adapters: Adapters) -> None:
        add_adapters(self.model, Lora(**self.hparams["lora"]), adapters)
        self.adapters = adapters

    @always_runs
    def configure_callbacks(self) -> list[L.Callback]:
        """Callbacks are set up before the module, and some copy or freeze it then. By then it must have its layers."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _PrepareFirst) for callback in callbacks):
            callbacks.insert(0, _PrepareFirst())  # Those that this hook returns go last.
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self.offer_defaults(data)
        if isinstance(data, TakesDefaults):
            show_hparams_to_loggers(data)
        return []

    def offer_defaults(self, data: Any) -> None:
        """Let a data module that names no tokenizer, or no classes, use the model's."""
        if isinstance(data, TakesDefaults):
            needs_tokenizer = getattr(data, "tokenizer", None) is None
            data.use_defaults(self.default_tokenizer() if needs_tokenizer else None, self.default_labels())

    @always_runs
    def setup(self, stage: str) -> None:
        device = self.trainer.strategy.root_device
        wanted = getattr(self.trainer.accelerator, "device_type", device.type)
        if wanted != device.type:
            raise MetalmError(
                f"The accelerator is {wanted}, but the strategy would run on {device}. Use metalm.Trainer."
            )
        if not self._prepared_early:
            self._prepare_for_trainer()
        self._prepared_early = False
        self._rate_was_set = False
        if stage == "fit":
            warn_of_rounded_updates(self.hparams, self.trainer.precision)
            fit_stock_callbacks(self.trainer)
        if self.hparams["activation_checkpointing"]:
            devices.checkpoint_activations(self.model, device)
        if self.hparams["compile"] and devices.needs_fixed_shapes(device):
            raise MetalmError("XLA compiles by itself. Set model.compile=false.")
        if self.hparams["compile"] and not self._compiled:
            loading.compile_layers(self.model)
            self._compiled = True

    def _prepare_for_trainer(self) -> None:
        require_quantized_run(self.hparams, self.trainer)
        if not getattr(self.trainer.strategy, "fills_blocks", False):
            self.deferred.fill(self)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        description = data.describe() if isinstance(data, DescribedData) else self.description
        if description is None:
            raise MetalmError(
                "Pass the data module itself to the Trainer, or first call model.prepare(data.describe())."
            )
        if self.trainer.state.fn == "fit":
            self.trained_on = description
        self.prepare(description)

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

    @always_runs
    def on_fit_start(self) -> None:
        # A subclass's own layers keep their mode, as a frozen teacher must, unless the whole module was switched.
        (self.model if self.training else self).train()

    @always_runs
    def on_train_start(self) -> None:
        super().on_train_start()
        if self._rate_was_set:
            set_peak_rate(self.trainer, self.hparams["learning_rate"])
        if self._random_states:
            checkpoints.restore_random_states(self, self._random_states)
            self._random_states = None

    @always_runs
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.scoreboard.require_finite()
        data = self.trained_on or self.description
        assert data is not None
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = plain_values(self.hparams)
        checkpoint["metalm"] = {
            "format_version": checkpoints.FORMAT_VERSION,
            "settings": self.settings,
            "constructor": self.constructor_call(),
            "model_config": json.loads(self.model.config.to_json_string(use_diff=False)),
            "adapters": self.adapters and dataclasses.asdict(self.adapters),
            "description": data.to_dict(),
            "random_states": checkpoints.random_states(self),
        }
        if self.generates:
            checkpoint["metalm"]["generation_config"] = json.loads(self._trained_generation_config().to_json_string())
            checkpoint["metalm"]["generation"] = self._generation
        if self._base and frozen_weights.leaves_them_out(self.hparams):
            frozen_weights.leave_out(self, checkpoint, self._base)

    def _trained_generation_config(self) -> Any:
        self._note_generation_edits()
        if self.trained_on is None or self.trained_on == self.description:
            return self.model.generation_config
        return self._generation_config(self.trained_on)

    @always_runs
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        own = checkpoints.own_part(checkpoint)
        trainer = attached_trainer(self)
        if trainer is not None:
            self._follow_checkpoint(checkpoint, own, resuming=trainer.state.fn == "fit")
        frozen_weights.put_back(self, checkpoint, self._base)

    def _follow_checkpoint(self, checkpoint: dict[str, Any], own: dict[str, Any], resuming: bool) -> None:
        if resuming:
            checkpoints.require_same_data(self, checkpoint)
            require_same_settings(own["settings"], self.settings)
            self._random_states = own["random_states"]
        elif own["settings"]["lora"] != self.hparams["lora"] or own["description"]["task"] != self.task:
            raise MetalmError("The checkpoint has another task or model.lora. Use the config of the run that saved it.")
        saved = self._saved_adapters(checkpoint)
        if saved is not None and saved != self.adapters:
            remove_adapters(self.model)
            self._add_adapters(saved)
        self._trains_own_weights = checkpoints.trains_own_weights(self, checkpoint)

    def _saved_adapters(self, checkpoint: Mapping[str, Any]) -> Adapters | None:
        own = checkpoint["metalm"]
        if own["settings"]["lora"] is None:
            return None
        if "adapters" in own:
            return Adapters(**own["adapters"])
        return adapters_of_version_1(self.model, checkpoint, self._head_weights())

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, *, strict: bool | None = None, **overrides: Any
    ) -> Self:
        """Rebuild the model and its tokenizer from a checkpoint. `overrides` change the arguments.

        It needs nothing else, unless it left out the frozen weights.
        """
        overrides.pop("weights_only", None)  # Nothing but tensors and plain values is ever loaded.
        checkpoint = checkpoints.read_checkpoint(checkpoint_path, needed=["state_dict"])
        own = checkpoints.own_part(checkpoint)
        data = DataDescription(**own["description"])
        if data.task != cls.task:
            raise MetalmError(f"{checkpoint_path} is for the task {data.task}, not {cls.task}. Use that task's module.")
        state = checkpoint["state_dict"]
        if TaskModule in cls.__bases__:  # A task itself can open a subclass's checkpoint, to score or export its model.
            state = {name: weight for name, weight in state.items() if name.startswith("model.")}
            checkpoint["state_dict"] = state
        with torch.random.fork_rng(devices=[]):
            module = rebuilding.rebuild(cls, own, overrides)
            rebuilding.untie_what_differs(module, state)
            module.adapters = module._saved_adapters(checkpoint)
            module.trained_on = data
            module.prepare(data)
            module.configure_model()
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading if strict is None else strict)
        # A quantised model was loaded straight to its device, and may not fit the host.
        return module.to(map_location or module.model.device)

    def export(self, folder: str | Path, adapters: bool = False) -> None:
        """Write the model, its tokenizer and a model card to a folder that plain transformers loads.

        During a run on several ranks, every rank must call it.

        Args:
            folder: A new or empty folder, or an earlier export.
            adapters: Write what LoRA trained as a peft folder, instead of merging it into the model.
        """
        data = self.trained_on or self.description
        if data is None:
            raise MetalmError("There is nothing to export yet. Fit the module, or call model.prepare(data.describe()).")
        self.scoreboard.require_finite()
        trainer = attached_trainer(self)
        running = trainer is not None and trainer.strategy.lightning_module is self
        state = trainer.strategy.lightning_module_state_dict() if trainer and running else self.state_dict()
        if trainer is not None and not trainer.is_global_zero:
            return
        trained = Trained(
            model=self.model,
            auto_class=self.auto_class,
            state={name.removeprefix("model."): weight for name, weight in state.items() if name.startswith("model.")},
            settings=self.settings,
            adapters=self.adapters,
            generation_config=self._trained_generation_config() if self.generates else None,
            chosen_generation=self._generation,
            data=data,
        )
        write_export(trained, str(folder), adapters)


class _PrepareFirst(L.Callback):
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if isinstance(pl_module, TaskModule):
            pl_module._prepare_for_trainer()
            pl_module._prepared_early = True
