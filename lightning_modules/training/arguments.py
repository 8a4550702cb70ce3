"""A module's arguments as `hparams`, with those of a user's subclass, and the call that would make it again."""

import copy
import dataclasses
import enum
import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
from lightning.fabric.utilities import AttributeDict
from torch import nn

from datamodules.redaction import without_secrets
from lightning_modules.lightning_internals import show_hparams_to_loggers


class KeepsArguments(L.LightningModule):
    """`hparams` holds the settings that are in use. Changing one there before a fit takes effect."""

    def keep_arguments(self, arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Call it from a constructor. `settings` are the plain forms of the task's `arguments`."""
        calls = _constructor_calls(self)[1:]  # The innermost is the base class's, which only passes `arguments` here.
        outermost = calls[-1]
        for call in calls:
            self.hparams.update(plain_values(call))
        self.hparams.update(settings)
        show_hparams_to_loggers(self)
        self._setting_names = list(settings)
        every_argument = {name: value for call in calls for name, value in call.items()}
        self._class_name = type(self).__qualname__  # Sharding replaces the class.
        self.call_identity = call_identity(self._class_name, every_argument, settings)
        self._rate_was_set = False
        # An argument that came through unchanged has a plain form among the settings, even if it is a whole model.
        self._passed_through = {}
        for name, value in outermost.items():
            setting = "name_or_path" if isinstance(value, nn.Module) else name
            if setting in arguments and value is arguments[setting]:
                self._passed_through[name] = setting
        others = {name: value for name, value in outermost.items() if name not in self._passed_through}
        self._own_arguments = copy.deepcopy(plain_values(others))
        self._unsaved_arguments = [name for name in others if name not in self._own_arguments]

    def constructor_call(self) -> dict[str, Any]:
        passed_through = {name: self.hparams[setting] for name, setting in self._passed_through.items()}
        return {
            "class": self._class_name,
            "arguments": self._own_arguments | passed_through,
            "unsaved": self._unsaved_arguments,
        }

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, frame: Any = None, logger: bool = True
    ) -> None:
        """As Lightning's, but the task's own settings stay as they are. Plain arguments are saved without it."""
        settings = self.settings
        left_out = [ignore] if isinstance(ignore, str) else list(ignore or ())
        for name in left_out:  # It may be a secret.
            self._own_arguments.pop(name, None)
            self.call_identity.pop(f"model.{name}", None)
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
        return AttributeDict(without_secrets(self.hparams))

    @property
    def learning_rate(self) -> float | None:
        return self.hparams["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.hparams["learning_rate"] = float(rate)
        self._rate_was_set = True


def call_identity(class_name: str, arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A subclass and its own arguments as JSON values, for a resumed run to compare. The model's path may change."""
    own = {f"model.{name}": value for name, value in arguments.items() if name not in settings}
    described = json.loads(json.dumps(own, default=_described, skipkeys=True))
    identity = {name: value for name, value in described.items() if not value or value != settings["name_or_path"]}
    return {"the model's class": class_name} | identity


def _described(value: Any) -> Any:
    """Most objects are known by their class alone: their attributes may be secrets, or differ in each process."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Path | enum.Enum):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    return getattr(value, "__qualname__", type(value).__qualname__)


def _constructor_calls(instance: object) -> list[dict[str, Any]]:
    """The arguments of each `__init__` that is now running on `instance`, with the outermost call last."""
    calls = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            found = inspect.getargvalues(frame)
            if found.args and found.locals.get(found.args[0]) is instance:
                named = {name: found.locals[name] for name in found.args[1:] if name in found.locals}
                calls.append(named | found.locals.get(found.keywords or "", {}))
        frame = frame.f_back
    return calls


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a checkpoint can hold without pickled objects. A path becomes its text."""
    converted = {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}
    return {name: value for name, value in converted.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(_is_plain(key) and _is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(_is_plain(item) for item in value)
    return value is None or type(value) in (bool, int, float, str)
