"""What every task shares: its arguments, and how a Trainer sets it up."""

import dataclasses
import functools
from typing import Any

import lightning as L

from datamodules.description import DescribedData, TakesDefaults
from datamodules.errors import MetalmError
from datamodules.redaction import without_secrets
from lightning_modules import devices
from lightning_modules.lightning_internals import attached_trainer, show_hparams_to_loggers
from lightning_modules.network import fused, loading
from lightning_modules.saved import SavedModule
from lightning_modules.training import checkpoint as checkpoints
from lightning_modules.training import same_run
from lightning_modules.training.hooks import always_runs
from lightning_modules.training.settings import check_rounding, require_quantized_run
from lightning_modules.training.setup_optimizers import (
    build_optimizer,
    build_scheduler,
    require_scheduler_steps,
    set_peak_rate,
)
from lightning_modules.training.stock_callbacks import fit_stock_callbacks


class TaskModule(SavedModule):
    """A transformers model at `.model`, and how to train it. `hparams` holds the arguments.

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

    _built: dict[str, Any] | None = None  # The optimizers of this fit, if a user's code made them.
    _resumed: dict[str, Any] | None = None  # The identity of the run that this fit carries on.

    def __init_subclass__(cls) -> None:
        """Append the shared arguments to a task's docstring, which ends with its own, so that `help` shows them all."""
        super().__init_subclass__()
        cls._is_task = TaskModule in cls.__bases__
        if cls._is_task and cls.__doc__ and TaskModule.__doc__:
            cls.__doc__ = cls.__doc__.rstrip() + TaskModule.__doc__.partition("Args:")[2]

    @always_runs
    def configure_callbacks(self) -> list[L.Callback]:
        """Callbacks are set up before the module, and some copy or freeze it then. By then it must have its layers."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _PrepareFirst) for callback in callbacks):
            callbacks.insert(0, _PrepareFirst())  # Those that this hook returns go last.
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self.offer_defaults(data, self.trainer.state.fn or "fit")
        if isinstance(data, TakesDefaults):
            show_hparams_to_loggers(data)
        return []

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
            self._resumed = None
            if self.trainer.checkpoint_callbacks:
                _ = self._origin  # Read now, since an export may have replaced the files by the first save.
            check_rounding(self.hparams, self.trainer.precision)
            fit_stock_callbacks(self.trainer)
        if self.hparams["activation_checkpointing"]:
            devices.checkpoint_activations(self.model, device)
        if self.hparams["compile"] and devices.needs_fixed_shapes(device):
            raise MetalmError("XLA compiles by itself. Set model.compile=false.")
        if self.hparams["compile"] and not self._compiled:
            loading.compile_layers(self.model)
            self._compiled = True
        if device.type == "cpu" and not self._compiled:
            fused.reroute_linear_layers(self.model)

    @always_runs
    def teardown(self, stage: str) -> None:
        fused.restore_linear_layers(self.model)  # Not all of torch's tools can take a layer with its own `forward`.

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
        trained = self if self._trains_own_weights else self.model
        optimizer = build_optimizer(self, trained, self._factories["optimizer"])
        if optimizer.param_groups[0]["lr"] is None:  # Adafactor can choose its own rates.
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": build_scheduler(self, optimizer, self._factories["lr_scheduler"]),
        }

    @functools.cached_property
    def _origin(self) -> same_run.Origin:
        return same_run.Origin.of_named_model(self.settings)

    @always_runs
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        own = checkpoint["metalm"]
        own["origin"] = dataclasses.asdict(self._origin)
        own["identity"] = self.call_identity | (self._built or {})
        own |= {name: without_secrets(own[name]) for name in ("settings", "constructor", "identity")}
        for name in (self.CHECKPOINT_HYPER_PARAMS_KEY, L.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY):
            if name in checkpoint:
                checkpoint[name] = without_secrets(checkpoint[name])

    @always_runs
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        own = checkpoints.own_part(checkpoint)
        trainer = attached_trainer(self)
        if trainer is None:
            self._origin = same_run.Origin.of_loaded(checkpoint)
        elif trainer.state.fn == "fit":
            self._origin = same_run.require_same_model(checkpoint, self, self._origin)
            same_run.require_unchanged(own["identity"], self.call_identity)
            self._resumed = own["identity"]
        super().on_load_checkpoint(checkpoint)

    def _compare_optimizers(self) -> None:
        """The checkpoint's state is about to replace whatever rates and options they were built with."""
        is_overridden = type(self).configure_optimizers is not TaskModule.configure_optimizers
        is_users = is_overridden or not isinstance(self.hparams["optimizer"], str) or self.hparams["lr_scheduler"]
        self._built = same_run.optimizers_as_built(self.trainer) if is_users else {}
        same_run.require_unchanged(self._resumed or {}, self._built)

    @always_runs
    def on_fit_start(self) -> None:
        if self.training:
            self.model.train()  # A subclass's own layers keep their mode: a frozen teacher must stay in eval mode.
        else:
            self.train()  # The whole module was put in eval mode.

    @always_runs
    def on_train_start(self) -> None:
        super().on_train_start()
        require_scheduler_steps(self.hparams, self.trainer)
        if self._rate_was_set:
            set_peak_rate(self.trainer, self.hparams["learning_rate"])
        if self._random_states:
            checkpoints.restore_random_states(self, self._random_states)
            self._random_states = None


class _PrepareFirst(L.Callback):
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if isinstance(pl_module, TaskModule):
            pl_module._prepare_for_trainer()
            pl_module._prepared_early = True

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if isinstance(pl_module, TaskModule):
            pl_module._compare_optimizers()
