"""Write a module to checkpoints and exports, and read it back."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from datamodules.description import DataDescription
from datamodules.errors import MetalmError
from lightning_modules.lightning_internals import attached_trainer
from lightning_modules.network.lora import Adapters, adapters_of_version_1, remove_adapters
from lightning_modules.prepared import PreparedModule
from lightning_modules.training import checkpoint as checkpoints
from lightning_modules.training import frozen_weights, rebuilding
from lightning_modules.training.arguments import plain_values
from lightning_modules.training.export import Trained, write_export
from lightning_modules.training.hooks import always_runs


class SavedModule(PreparedModule):
    """The part of a `TaskModule` that saves, loads and exports it."""

    _is_task: ClassVar[bool]  # True of `CausalLM` and its like, and false of their subclasses.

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
            "adapters": None if self.adapters is None else dataclasses.asdict(self.adapters),
            "description": data.to_dict(),
            "random_states": checkpoints.random_states(self),
        }
        if self.generates:
            checkpoint["metalm"]["generation_config"] = json.loads(self._trained_generation_config().to_json_string())
            checkpoint["metalm"]["generation"] = self._generation
        if self._base and frozen_weights.are_left_out(self.hparams):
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
        if cls._is_task:  # A task itself can open a subclass's checkpoint, to score or export its model.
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
        if trainer is not None and trainer.strategy.lightning_module is self:
            state = trainer.strategy.lightning_module_state_dict()
        else:
            state = self.state_dict()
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
