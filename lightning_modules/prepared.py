"""Hold a transformers model, and make it ready for its data: vocabulary, adapters and generation settings."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from datamodules.description import DataDescription, ModelDefaults, TakesDefaults
from datamodules.errors import MetalmError
from lightning_modules import devices
from lightning_modules.lightning_internals import attached_trainer
from lightning_modules.network.embeddings import first_new_token, fit_vocabulary, start_characters, vocabulary_size
from lightning_modules.network.generation import edited_settings, start_generation_config
from lightning_modules.network.loading import listed_weights
from lightning_modules.network.lora import Adapters, Lora, add_adapters, extend_new_tokens, plan_adapters
from lightning_modules.network.packed import first_position
from lightning_modules.training import frozen_weights, rebuilding
from lightning_modules.training.arguments import KeepsArguments
from lightning_modules.training.checkpoint import own_part, read_index
from lightning_modules.training.hooks import always_runs
from lightning_modules.training.loop import SummedLossModule
from lightning_modules.training.settings import task_settings


class PreparedModule(SummedLossModule, KeepsArguments, abc.ABC):
    """The part of a `TaskModule` that needs no Trainer. A task fills in `_adapt` and the methods after it."""

    task: ClassVar[str]
    auto_class: ClassVar[str]
    generates: ClassVar[bool] = False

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
        self._has_random_weights = bool(self._opened.new_weights or arguments.get("new_head"))
        self.register_load_state_dict_post_hook(_note_loaded)
        self._generation: dict[str, Any] = {}  # The settings of generation that the user chose.
        if self.generates:
            self._generation = start_generation_config(self._opened, settings, saved)
            self._generation_as_set = self.model.generation_config.to_diff_dict()
        self._prepared = False
        self._prepared_early = False  # Whether this run prepared the model ahead of `setup`, for its callbacks.
        self._compiled = False
        self._trains_own_weights = True  # Whether the optimizer also gets a subclass's weights outside `model`.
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

    def training_description(self) -> dict[str, Any] | None:
        """The data that this module was trained on, or that the export which it came from was."""
        return self.trained_on.to_dict() if self.trained_on else self._opened.description

    @property
    def _starts_from(self) -> str | None:
        """The run's checkpoint, which only metalm.Trainer tells before the data is set up."""
        return getattr(attached_trainer(self), "starts_from", None)

    def offer_defaults(self, data: Any, stage: str = "validate") -> None:
        """Let a data module use this model's tokenizer, classes and settings, or those of the run's checkpoint."""
        if not isinstance(data, TakesDefaults):
            return
        path = self._starts_from
        checkpoint = read_index(path) if path else {}
        trained_on = own_part(checkpoint)["description"] if path else self.training_description()
        latest = trained_on or (vars(self.description) if self.description else {})
        has_added_characters = latest.get("adds_characters", False)
        if not has_added_characters and getattr(data, "tokenizer", None) is not None:
            tokenizer = None
        elif path and (has_added_characters or stage != "fit"):
            tokenizer = DataDescription(**latest).load_tokenizer()
        else:
            tokenizer = self.default_tokenizer()
        defaults = ModelDefaults(
            stage=stage,
            tokenizer=tokenizer,
            has_added_characters=has_added_characters,
            labels=self.default_labels(),
            trained_on=trained_on,
            data_state=checkpoint.get(type(data).__qualname__, {}) if path else None,
        )
        data.use_defaults(defaults)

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

    def require_trained(self) -> None:
        """Refuse to answer from weights that start at random."""
        if self._has_random_weights:
            names = listed_weights(self._opened.new_weights or self._head_weights())
            raise MetalmError(
                f"These weights start at random, and have never been trained: {names}.\n"
                "Fit the model first, or give a trained one: its export as model.name_or_path, or its ckpt_path."
            )

    def _require_loaded(self) -> None:
        """By now the run's checkpoint has been loaded, if it has one."""
        path = self.trainer.ckpt_path
        if path is None:
            self.require_trained()
        elif not self._starts_from and self.trainer.state.fn != "fit" and self.description:
            saved = own_part(read_index(str(path)))["description"]
            if saved.get("adds_characters") and saved["vocab_size"] > self.description.vocab_size:
                raise MetalmError(
                    "The checkpoint's tokenizer has added characters, which this run lacks. "
                    "Use load_from_checkpoint, or metalm.Trainer, which reads the checkpoint first."
                )

    def _adapt(self, data: DataDescription) -> None:
        """Once, on the host and before any adapters: fit the model to the data."""
        size_is_given = "vocab_size" in (self.hparams["config"] or {})
        fit_vocabulary(self.model, data, exactly=self._opened.is_new and not size_is_given)

    def _check(self, data: DataDescription) -> None:
        """Before each run: refuse data that the model cannot take."""
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
        positions -= first_position(self.model)
        if positions > 0 and data.seq_len > positions:
            raise MetalmError(f"data.seq_len is {data.seq_len}, and the model has {positions} positions. Lower it.")

    def _head_weights(self) -> list[str]:
        """Names of pretrained weights that train under LoRA too."""
        return []

    def _generation_config(self, data: DataDescription) -> Any:
        """For a task that generates: the model's generation config, with this data's tokens and lengths."""
        return None

    def prepare(self, data: DataDescription) -> None:
        """Make the model ready for this data. A Trainer calls it, so it is only needed without one."""
        if data.task != self.task:
            raise MetalmError(
                f"The model is for the task {self.task} and the data for {data.task}. Change one of them."
            )
        trainer = attached_trainer(self)
        if trainer is None or trainer.state.fn == "fit":
            self._has_random_weights = False  # Without a Trainer, the user's own loop trains them.
        size = vocabulary_size(self.model)
        if not self._prepared:
            with self.deferred.standing_in(), devices.exact_products(self.model.device):
                self._adapt(data)
                if not self._opened.is_new:
                    start_characters(self.model, data, 0)
                if self.hparams["lora"]:
                    self._add_adapters(self.adapters or self._plan_adapters(data, size))
            self._prepared = True
        elif self.description and data.vocab_size > self.description.vocab_size:
            size = min(size, self.description.vocab_size)
            fit_vocabulary(self.model, data, exactly=False)
            start_characters(self.model, data, self.description.vocab_size)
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


def _note_loaded(module: PreparedModule, keys: Any) -> None:
    module._has_random_weights = False
