"""`TaskModule`: what every task shares, and the one place where Lightning's hooks are implemented."""

import abc
import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import lightning as L
import torch
from lightning.fabric.utilities import AttributeDict
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from datamodules import lightning_internals as internals
from datamodules.batches import IGNORE, ClassificationBatch
from datamodules.description import DataDescription, DescribedData, ModelDefaults, TakesDefaults
from datamodules.errors import MetalmError
from datamodules.redaction import without_secrets
from lightning_modules import devices, optimizers, subclassing
from lightning_modules.attention.packed import require_positions
from lightning_modules.graphs import StepGraphs
from lightning_modules.metrics import Scoreboard, logs_now
from lightning_modules.models import cpu_kernels, loading, lora, vocabulary
from lightning_modules.models.generation import GenerationChoices
from lightning_modules.saving import checkpoint as checkpoints
from lightning_modules.saving.export import export_module
from lightning_modules.saving.history import RunHistory, open_with_base, put_back_frozen
from lightning_modules.saving.model_card import with_outcome
from lightning_modules.settings import Settings, check_run, fit_stock_callbacks, require_quantized_run
from lightning_modules.subclassing import always_runs


class TaskModule(L.LightningModule, abc.ABC):
    """A transformers model at `.model`, and how to train it. `Settings` describes the arguments."""

    task: ClassVar[str]
    auto_class: ClassVar[str]
    generates: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        subclassing.keep_hooks(cls, TaskModule)
        # A task's docstring ends with its own arguments. Append the shared ones, so that `help` shows them all.
        if TaskModule in cls.__bases__ and cls.__doc__ and Settings.__doc__:
            cls.__doc__ = cls.__doc__.rstrip() + Settings.__doc__.partition("Args:")[2]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` is the `locals()` of a task's constructor, which spells them all out for `help` and editors."""
        arguments = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        settings = Settings.from_arguments(arguments)
        saved = vars(self).pop(subclassing.SAVED_PART, None)  # Set when `load_from_checkpoint` calls the constructor.
        super().__init__()
        self._setting_names = list(settings)
        call = subclassing.keep_arguments(self, TaskModule, arguments, settings)
        self._factories = {name: arguments[name] for name in ("optimizer", "lr_scheduler")}
        self.scoreboard = Scoreboard(self._metric)
        self.cuda_graphs = StepGraphs()

        self._opened, base = open_with_base(self.auto_class, settings, arguments, saved)
        self._history = RunHistory(call, base)
        self.model = self._opened.model
        self.deferred = self._opened.deferred  # The blocks that get their weights as they are sharded, if any.
        self._has_random_weights = bool(self._opened.new_weights or arguments.get("new_head"))
        self.register_load_state_dict_post_hook(_note_loaded)
        self._generation = GenerationChoices(self._opened, settings, saved) if self.generates else None
        self.description: DataDescription | None = None
        self.trained_on: DataDescription | None = None  # Scoring other data does not change this one.
        self.adapters: lora.Adapters | None = None  # What trains under LoRA, once the model has met its data.
        self._prepared = False
        self._compiled = False
        self._learning_rate_was_set = False
        self._trains_own_weights = True  # Whether the optimizer also gets a subclass's weights outside `model`.
        # The batch and its hidden states, kept during a training step so that `extra_loss` can reuse them.
        self._batch: Any = None
        self._hidden: Tensor | None = None

    # What a task defines.

    @abc.abstractmethod
    def _metric(self) -> Metric:
        """A new metric, whose `compute` gives the numbers to log by name."""

    @abc.abstractmethod
    def _summed_loss(self, batch: Any, metric: Metric) -> Tensor:
        """Call `self(batch)`, update the metric, and give the loss summed over the batch's targets."""

    @abc.abstractmethod
    def _hidden_states(self, batch: Any) -> Tensor: ...

    def _step_shape(self, batch: Any) -> Hashable:
        """What a step takes from the host besides its tensors' shapes, or None if no CUDA graph can hold it."""
        return None

    def _adapt(self, data: DataDescription) -> None:
        """Once, on the host and before any adapters: fit the model to the data."""
        size_is_given = "vocab_size" in (self.settings.config or {})
        vocabulary.fit_vocabulary(self.model, data, exactly=self._opened.is_new and not size_is_given)

    def _check(self, data: DataDescription) -> None:
        """Before each run: refuse data that the model cannot take."""
        require_positions(self.model, data.seq_len)

    def _setup_run(self, stage: str) -> None:
        """The task's part of `setup`, once the model has been prepared."""

    def _check_checkpoint(self, part: Mapping[str, Any]) -> None:
        """Refuse a checkpoint whose weights would load but mean something else. `part` is its `metalm` part."""

    def _head_weights(self) -> list[str]:
        """Names of pretrained weights that train under LoRA too."""
        return []

    def _generation_settings(self, data: DataDescription) -> dict[str, Any]:
        """For a task that generates: this data's tokens and lengths, as settings of a `GenerationConfig`."""
        return {}

    def default_labels(self) -> list[str]:
        """What a data module without training data takes as its classes."""
        return []

    # Settings.

    @property
    def settings(self) -> Settings:
        """The task's arguments as they are in `hparams` now. Changing one there before a fit takes effect."""
        return Settings.from_json({name: self.hparams[name] for name in self._setting_names})

    @property
    def hparams_initial(self) -> Any:
        """What loggers are given: the values in use, so that a learning rate from `lr_find` shows."""
        return AttributeDict(without_secrets(self.hparams))

    @property
    def learning_rate(self) -> float | None:
        return self.hparams["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, learning_rate: float) -> None:
        self.hparams["learning_rate"] = float(learning_rate)
        self._learning_rate_was_set = True

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, frame: Any = None, logger: bool = True
    ) -> None:
        """As Lightning's, but the task's own settings stay as they are. Plain arguments are saved without it."""
        settings = self.settings
        ignored = [ignore] if isinstance(ignore, str) else list(ignore or ())
        self._history.call.forget(ignored)  # They may be secrets.
        if not args:
            ignored += [*settings, *self._history.call.passed_through]
        super().save_hyperparameters(*args, ignore=ignored, frame=frame, logger=logger)
        self.hparams.update(settings)

    # Meeting the data.

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer that goes with the model, with any markers that training added."""
        from transformers import AutoTokenizer

        source = self.default_tokenizer()
        if source is None:
            raise MetalmError("A model made from a config has no tokenizer until it has been given data.")
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False) if isinstance(source, str) else source

    def default_tokenizer(self) -> Any:
        """What a data module without a tokenizer uses: a tokenizer, its name, or None."""
        data = self.trained_on or self.description
        return data.load_tokenizer() if data else self._opened.tokenizer

    def training_description(self) -> dict[str, Any] | None:
        """The data that this module was trained on, or that the export which it came from was."""
        return self.trained_on.to_dict() if self.trained_on else self._opened.description

    def offer_defaults(self, data: object, stage: str = "validate") -> None:
        """Let a data module use this model's tokenizer, classes and settings, or those of the run's checkpoint."""
        if isinstance(data, TakesDefaults):
            offered = ModelDefaults(stage=stage, labels=self.default_labels(), trained_on=self.training_description())
            path = checkpoints.starts_from(self)
            defaults = checkpoints.complete_defaults(offered, data, path, self.description, self.default_tokenizer)
            data.use_defaults(defaults)

    def prepare(self, data: DataDescription) -> None:
        """Make the model ready for this data. A Trainer calls it, so it is only needed without one."""
        if data.task != self.task:
            raise MetalmError(
                f"The model is for the task {self.task} and the data for {data.task}. Change one of them."
            )
        trainer = internals.attached_trainer(self)
        if trainer is None or trainer.state.fn == "fit":
            self._has_random_weights = False  # Without a Trainer, the user's own loop trains them.
        if not self._prepared:
            pretrained_size = vocabulary.vocabulary_size(self.model)
            with self.deferred.standing_in(), devices.exact_matmuls(self.model.device):
                self._adapt(data)
                if not self._opened.is_new:
                    vocabulary.start_characters(self.model, data, 0)
                if options := self.settings.lora:
                    head = self._head_weights()
                    self._add_adapters(self.adapters or self._opened.plan_lora(options, data, pretrained_size, head))
            self._prepared = True
        elif self.description and data.vocab_size > self.description.vocab_size:
            new_tokens = vocabulary.add_later_tokens(self.model, data, self.description.vocab_size)
            if self.adapters and new_tokens:
                self.adapters = lora.extend_new_tokens(self.model, self.adapters, new_tokens)
        self._check(data)
        self.description = data
        if self._generation:
            self._generation.apply(self.model, self._generation_settings(data))

    def _add_adapters(self, adapters: lora.Adapters) -> None:
        assert self.settings.lora is not None
        lora.add_adapters(self.model, self.settings.lora, adapters)
        self.adapters = adapters

    def require_trained(self) -> None:
        """Refuse to answer from weights that start at random."""
        if self._has_random_weights:
            names = loading.listed_weights(self._opened.new_weights or self._head_weights())
            raise MetalmError(
                f"These weights start at random, and have never been trained: {names}.\n"
                "Fit the model first, or give a trained one: its export as model.name_or_path, or its ckpt_path."
            )

    @contextlib.contextmanager
    def on_run_device(self) -> Iterator[None]:
        """For a while, put the model back on the GPU of its last run. Lightning moves it to the host as a run ends."""
        trainer = internals.attached_trainer(self)
        device = trainer.strategy.root_device if trainer else self.device
        if device.type != "cuda" or self.model.device.type != "cpu":
            yield
            return
        move = torch.inference_mode(False)(self.to)  # Weights that were moved in inference mode could not train again.
        try:
            move(device)
            yield
        finally:
            move("cpu")

    # Setting up a run.

    @always_runs
    def configure_callbacks(self) -> list[L.Callback]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _PrepareFirst) for callback in callbacks):
            callbacks.insert(0, _PrepareFirst())  # A callback that this hook returned would go last.
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self.offer_defaults(data, self.trainer.state.fn or "fit")
        if isinstance(data, TakesDefaults):
            internals.show_hparams_to_loggers(data)
        return []

    def _prepare_for_trainer(self) -> None:
        require_quantized_run(self.settings, self.trainer)
        if not devices.strategy_traits(self.trainer).fills_blocks:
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

    @always_runs
    def setup(self, stage: str) -> None:
        if not self._prepared:
            self._prepare_for_trainer()
        self._learning_rate_was_set = False
        settings = self.settings
        check_run(settings, self.trainer, stage)
        self._setup_run(stage)
        if stage == "fit":
            self._history.start_fit(self.trainer, settings)
            fit_stock_callbacks(self.trainer)
        device = self.trainer.strategy.root_device
        if settings.activation_checkpointing:
            devices.checkpoint_activations(self.model, device)
        if settings.compile and not self._compiled:
            loading.compile_layers(self.model)
            self._compiled = True
        if device.type == "cpu" and not self._compiled:
            cpu_kernels.reroute_linear_layers(self.model)

    @always_runs
    def teardown(self, stage: str) -> None:
        # Not all of torch's tools can take a layer with its own `forward`.
        cpu_kernels.restore_linear_layers(self.model)

    def configure_optimizers(self) -> Any:
        trained = self if self._trains_own_weights else self.model
        return optimizers.configure(self.settings, self._factories, self.trainer, trained, self.model)

    # Training.

    @always_runs
    def on_fit_start(self) -> None:
        if self.training:
            self.model.train()  # A subclass's own layers keep their mode: a frozen teacher must stay in eval mode.
        else:
            self.train()  # The whole module was put in eval mode.

    @always_runs
    def on_train_start(self) -> None:
        optimizers.allocate_state(self.trainer.optimizers[0])
        devices.keep_heap_between_steps(self.device)
        self.cuda_graphs.start(self)
        if isinstance(optimizer := self.trainer.optimizers[0], optimizers.FusedOptimizer):
            optimizer.graphs = self.cuda_graphs
        self.scoreboard.start_training(self.global_step)
        if internals.is_finding_learning_rate(self.trainer):
            # The search has its own number of steps, which a run of one epoch would cut short.
            self._max_epochs = self.trainer.max_epochs
            internals.set_max_epochs(self.trainer, -1)
        optimizers.require_scheduler_steps(self.settings, self.trainer)
        if self._learning_rate_was_set:
            optimizers.set_peak_learning_rate(self.trainer, self.hparams["learning_rate"])
        self._history.restore_random_states(self.trainer)

    @always_runs
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Lightning frees the last step's gradients only after the forward pass, which is when memory is fullest.
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.trainer.optimizers[0].zero_grad()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        internals.log_at_global_step(self.trainer)  # Resumed at a validation, Lightning counts one too many.
        metric = self.scoreboard["train"]
        loss = None
        if self.cuda_graphs.reason is None:
            loss = self.cuda_graphs.loss(self, batch, self._step_shape(batch), self._training_loss, metric)
        if loss is None:
            loss = self._training_loss(batch, metric)
        self.scoreboard.note_loss(loss)
        return loss

    def _training_loss(self, batch: Any, metric: Metric) -> Tensor:
        self._batch = batch
        try:
            with self._compiling_for_one_shape():
                loss = self._summed_loss(batch, metric)
            extra = self.extra_loss(batch)
        finally:
            self._batch = self._hidden = None
        if extra is not None:
            targets = batch.scored if isinstance(batch, ClassificationBatch) else batch.labels != IGNORE
            loss = loss + extra * targets.sum()  # As a sum, it counts for nothing in a batch of filler rows.
        # Lightning averages over accumulated batches and over ranks. Undo both, and divide by the whole step's targets.
        return loss * (self.trainer.accumulate_grad_batches * self.trainer.world_size) / batch.step_targets.clamp(min=1)

    def _compiling_for_one_shape(self) -> contextlib.AbstractContextManager[Any]:
        """After a second shape, torch compiles for any shape, and those kernels are slower and round differently.

        A packed run has one shape, and its result must not depend on which runs its process has taken before.
        """
        if self._compiled and self.device.type == "cuda" and self.description and self.description.packed:
            return torch._dynamo.config.patch(automatic_dynamic_shapes=False)
        return contextlib.nullcontext()

    def extra_loss(self, batch: Any) -> Tensor | None:
        """For a subclass: a term to add to the training loss, as its mean over this batch.

        A step's batches are weighted by their targets, as in the task's own loss. Unlike `training_step`, it may
        use the weights of a sharded module.
        """
        return None

    def hidden_states(self, batch: Any) -> Tensor:
        """For `extra_loss`: the last layer's output, as [rows, length, features]. In a seq2seq model, the decoder's.

        Where the step's own loss was computed from them, they are not computed again.
        """
        if self._hidden is not None and batch is self._batch:
            return self._hidden
        return self._hidden_states(batch)

    def keep_hidden(self, hidden: Tensor) -> Tensor:
        if self._batch is not None:
            self._hidden = hidden
        return hidden

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        limit = self.settings.max_grad_norm if gradient_clip_val is None else gradient_clip_val
        # A subclass's hook may go on to read the gradients, and fp16's scaler may skip the update.
        is_overridden = type(self).configure_gradient_clipping is not TaskModule.configure_gradient_clipping
        has_scaler = optimizers.scales_loss(self.trainer)
        by_value = gradient_clip_algorithm == "value"
        norm = optimizers.clip_gradients(self.trainer, optimizer, limit, by_value, not (is_overridden or has_scaler))
        learning_rate = optimizer.param_groups[0]["lr"] or 0.0
        self.scoreboard.note_step(learning_rate, norm, may_overflow=has_scaler)

    @always_runs
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        devices.cut_graph(self.device)
        if logs_now(self.trainer, batch_idx) and not internals.is_finding_learning_rate(self.trainer):
            self.scoreboard.log_training(self.trainer)

    @always_runs
    def on_train_end(self) -> None:
        self.cuda_graphs.stop()
        if internals.is_finding_learning_rate(self.trainer):
            self.scoreboard.start_training(0)  # The search is meant to diverge, and its weights are thrown away.
            internals.set_max_epochs(self.trainer, self._max_epochs)
        elif self.trained_on:  # A later Trainer that only scores knows nothing of this run.
            self.trained_on = with_outcome(self.trained_on, self.trainer)
        self.scoreboard.end_training()

    # Validating, testing and predicting.

    @always_runs
    def on_validation_start(self) -> None:
        # Validating a new model shows where its training will start from.
        if not self._opened.is_new:
            self._require_loaded()

    @always_runs
    def on_test_start(self) -> None:
        self._require_loaded()

    @always_runs
    def on_predict_start(self) -> None:
        self._require_loaded()

    def _require_loaded(self) -> None:
        """By now the run's checkpoint has been loaded, if it has one."""
        if self.trainer.ckpt_path is None:
            self.require_trained()
        elif self.description:
            checkpoints.require_saved_characters(self, self.description)

    @always_runs
    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn == "fit":
            internals.log_at_global_step(self.trainer)  # Lightning would log this pass one step too early.
        loaders = self.trainer.val_dataloaders
        self.scoreboard.start_validation(list(loaders) if isinstance(loaders, Mapping) else ())

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        loaders = self.trainer.val_dataloaders
        set_name = list(loaders)[dataloader_idx] if isinstance(loaders, Mapping) else None
        self._evaluate(batch, self.scoreboard.for_validation(set_name))

    @always_runs
    def on_validation_epoch_end(self) -> None:
        self.scoreboard.log_evaluation(self, "val")

    @always_runs
    def on_test_epoch_start(self) -> None:
        self.scoreboard["test"].reset()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, self.scoreboard["test"])

    @always_runs
    def on_test_epoch_end(self) -> None:
        self.scoreboard.log_evaluation(self, "test")

    def _evaluate(self, batch: Any, metric: Metric) -> None:
        with self._compiling_for_one_shape():
            self._summed_loss(batch, metric)
        devices.cut_graph(self.device)

    # Checkpoints and exports.

    def _trained(self) -> checkpoints.Trained:
        data = self.trained_on or self.description
        if data is None:
            raise MetalmError("There is nothing to export yet. Fit the module, or call model.prepare(data.describe()).")
        self.scoreboard.require_finite()
        trained = checkpoints.Trained(self.model, self.auto_class, self.settings, self.adapters, data)
        if self._generation is None:
            return trained
        from_data = {} if data == self.description else self._generation_settings(data)
        config = self._generation.config_with(self.model, from_data)
        return dataclasses.replace(trained, generation_config=config, chosen_generation=self._generation.chosen)

    @always_runs
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._history.write(checkpoint, self, self._trained())

    @always_runs
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_checkpoint(checkpoints.own_part(checkpoint))
        self._history.follow(checkpoint, self, self.settings, self.task)
        if internals.attached_trainer(self) is not None:
            saved = checkpoints.saved_adapters(checkpoint, self.model, self._head_weights())
            if saved is not None and saved != self.adapters:
                lora.remove_adapters(self.model)
                self._add_adapters(saved)
            self._trains_own_weights = checkpoints.trains_own_weights(checkpoint, self, self.model)
        put_back_frozen(self, checkpoint, self._history.base)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, *, strict: bool | None = None, **overrides: Any
    ) -> Self:
        """Rebuild the model and its tokenizer from a checkpoint. `overrides` change the arguments.

        It needs nothing else, unless it left out the frozen weights.
        """
        overrides.pop("weights_only", None)  # Nothing but tensors and plain values is ever loaded.
        # A task itself can open a subclass's checkpoint, to score or export its model.
        checkpoint = checkpoints.read_for_task(checkpoint_path, cls.task, model_alone=TaskModule in cls.__bases__)
        with torch.random.fork_rng(devices=[]):
            module = subclassing.rebuild(cls, checkpoint["metalm"], overrides)
            checkpoints.untie_what_differs(module, checkpoint["state_dict"])
            module.adapters = checkpoints.saved_adapters(checkpoint, module.model, module._head_weights())
            module.trained_on = DataDescription(**checkpoint["metalm"]["description"])
            module.prepare(module.trained_on)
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
        export_module(self, self._trained(), str(folder), adapters)


class _PrepareFirst(L.Callback):
    """What the module must do before any other callback runs, or after an exception, for which it has no hook."""

    def __init__(self) -> None:
        self._during_batch = contextlib.ExitStack()

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        # Lightning runs `Callback.setup` before the module's. Add LoRA first, so that weight averaging sees it.
        if isinstance(pl_module, TaskModule):
            pl_module._prepare_for_trainer()

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if isinstance(pl_module, TaskModule):
            is_overridden = type(pl_module).configure_optimizers is not TaskModule.configure_optimizers
            pl_module._history.compare_optimizers(trainer, pl_module.settings, is_overridden)

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        # Only training takes TF32. Whatever is scored between its batches gets true float32.
        self._during_batch.enter_context(devices.tf32_matmuls(pl_module.device))

    def on_train_batch_end(self, *_: Any) -> None:
        self._during_batch.close()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._during_batch.close()  # A hook may end an epoch in the middle of a batch.

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._during_batch.close()
        if isinstance(pl_module, TaskModule):
            pl_module.cuda_graphs.stop()


def _note_loaded(module: TaskModule, keys: object) -> None:
    module._has_random_weights = False
