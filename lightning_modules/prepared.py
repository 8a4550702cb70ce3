"""Hold a transformers model, and make it ready for its data: vocabulary, adapters and generation settings."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from datamodules.description import DataDescription, TakesDefaults
from datamodules.errors import MetalmError
from lightning_modules import devices
from lightning_modules.network.embeddings import first_new_token, fit_vocabulary, vocabulary_size
from lightning_modules.network.generation import edited_settings, start_generation_config
from lightning_modules.network.lora import Adapters, Lora, add_adapters, extend_new_tokens, plan_adapters
from lightning_modules.network.packed import first_position
from lightning_modules.training import frozen_weights, rebuilding
from lightning_modules.training.arguments import KeepsArguments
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
        self.starts_from: str | None = None  # The checkpoint that metalm.Trainer is about to load.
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

    def offer_defaults(self, data: Any, stage: str = "validate") -> None:
        """Let a data module that names no tokenizer, or no classes, use the model's."""
        if isinstance(data, TakesDefaults):
            needs_tokenizer = getattr(data, "tokenizer", None) is None
            data.use_defaults(self.default_tokenizer() if needs_tokenizer else None, self.default_labels())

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
