"""What lets a user's subclass keep Lightning's habits: its arguments are saved, and its hooks need no `super()`."""

import copy
import dataclasses
import enum
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import lightning as L
import numpy as np
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import nn

from datamodules.errors import MetalmError
from datamodules.lightning_internals import show_hparams_to_loggers
from datamodules.redaction import without_secrets

Hook = TypeVar("Hook", bound=Callable[..., Any])
Module = TypeVar("Module", bound=L.LightningModule)

# A subclass's constructor need not pass a config on, so `rebuild` leaves it on the instance, under this name.
SAVED_PART = "_saved_part"


def always_runs(hook: Hook) -> Hook:
    """Mark a hook that runs after a subclass's override, unless the override has called it.

    A callback could not stand in for these hooks. Lightning calls none before it loads a checkpoint's weights or when
    it saves weights alone, and the Tuner removes them all.
    """

    @functools.wraps(hook)
    def noting(self: L.LightningModule, *args: Any, **kwargs: Any) -> Any:
        _hooks_run(self).add(hook.__name__)
        return hook(self, *args, **kwargs)

    vars(noting)["always_runs"] = True
    return cast(Hook, noting)


def _hooks_run(module: L.LightningModule) -> set[str]:
    return vars(module).setdefault("hooks_run", set())


def keep_hooks(subclass: type, base: type) -> None:
    for name, hook in vars(base).items():
        if hasattr(hook, "always_runs") and getattr(subclass, name) is not hook:
            setattr(subclass, name, _followed_by(getattr(subclass, name), hook))


def _followed_by(override: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(override)
    def both(self: L.LightningModule, *args: Any, **kwargs: Any) -> Any:
        _hooks_run(self).discard(hook.__name__)
        result = override(self, *args, **kwargs)
        if hook.__name__ not in _hooks_run(self):
            hook(self, *args, **kwargs)
        return result

    return both


@dataclasses.dataclass(frozen=True)
class ConstructorCall:
    """How a module was made, so that a checkpoint can make it again, and a resumed run can be compared with it."""

    class_name: str  # Kept, because sharding replaces the class.
    passed_through: dict[str, str]  # For each argument that reached the task unchanged, the name of its setting.
    plain: dict[str, Any]  # The other arguments that a checkpoint can hold.
    unsaved: list[str]  # Objects and secrets, which `load_from_checkpoint` must be given again.
    identity: dict[str, Any]

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.plain and name in self.unsaved:
                self.unsaved.remove(name)
            self.plain.pop(name, None)
            self.identity.pop(f"model.{name}", None)

    def to_json(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        passed_through = {name: settings[setting] for name, setting in self.passed_through.items()}
        return {"class": self.class_name, "arguments": self.plain | passed_through, "unsaved": self.unsaved}


def keep_arguments(
    module: L.LightningModule, base: type, arguments: Mapping[str, Any], settings: Mapping[str, Any]
) -> ConstructorCall:
    """For the constructor of `base`: fill `hparams`. `settings` are the plain forms of the task's `arguments`."""
    frame = inspect.currentframe()
    assert frame is not None
    # Lightning lists the running constructors, innermost first. It would go on into those of a module that is making
    # this one, as a student makes its teacher.
    classes = type(module).__mro__
    constructors = [vars(cls)["__init__"] for cls in classes[: classes.index(base)] if "__init__" in vars(cls)]
    calls = collect_init_args(frame, [], classes=(type(module),))[1 : 1 + len(constructors)]
    outermost = list(inspect.signature(constructors[0]).parameters.values())[1:]
    named = [each.name for each in outermost if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if any(name not in calls[-1] for name in named):
        raise MetalmError(
            f"The arguments of {type(module).__name__} cannot be saved. "
            "Have each constructor call super().__init__(...), and not its base class by name."
        )
    every_argument = {name: value for call in calls for name, value in call.items()}
    for call in calls:
        module.hparams.update(plain_values(call))
    module.hparams.update(settings)
    show_hparams_to_loggers(module)
    # An argument that came through unchanged has a plain form among the settings, even if it is a whole model.
    passed_through = {}
    others = {}
    for name, value in calls[-1].items():
        setting = "name_or_path" if isinstance(value, nn.Module) else name
        if setting in arguments and value is arguments[setting]:
            passed_through[name] = setting
        else:
            others[name] = value
    plain = copy.deepcopy(plain_values(others))
    unsaved = [name for name in others if name not in plain] + _changed_secrets(plain, constructors)
    class_name = type(module).__qualname__
    identity = _call_identity(class_name, every_argument, settings)
    return ConstructorCall(class_name, passed_through, plain, unsaved, identity)


def _changed_secrets(arguments: Mapping[str, Any], constructors: list[Callable[..., None]]) -> list[str]:
    """The secrets whose defaults would stand in for them unnoticed. An empty default says that one is missing."""
    defaults = {
        name: parameter.default
        for constructor in reversed(constructors)
        for name, parameter in inspect.signature(constructor).parameters.items()
    }
    secrets = [name for name in arguments if name not in without_secrets(arguments)]
    return [name for name in secrets if defaults.get(name) not in (None, "", arguments[name])]


def rebuild(cls: type[Module], part: dict[str, Any], overrides: Mapping[str, Any]) -> Module:
    """A module with random weights of the saved shapes. `part` is the checkpoint's `metalm` part."""
    module: Any = cls.__new__(cls)
    vars(module)[SAVED_PART] = part
    module.__init__(**_arguments(cls, part, overrides))
    # An argument of a subclass's own may set the learning rate too.
    unrelated = module.settings.keys() - {"learning_rate", "optimizer"}
    if all(name in unrelated for name in overrides):
        module.hparams["learning_rate"] = part["settings"]["learning_rate"]  # `lr_find` may have set it since the call.
    return module


def _arguments(cls: type, part: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    call = part.get("constructor")
    accepted = inspect.signature(cls).parameters
    if call is not None and call["class"] == cls.__qualname__:
        arguments = dict(call["arguments"])
        required = [name for name, parameter in accepted.items() if _is_required(parameter) and name not in arguments]
        missing = [name for name in (*call["unsaved"], *required) if name not in overrides]
        if missing:
            raise MetalmError(
                f"A checkpoint holds no objects and no secrets, so it lacks the argument {missing[0]!r} of "
                f"{call['class']}. Pass it to load_from_checkpoint."
            )
    else:
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        arguments = {name: value for name, value in part["settings"].items() if takes_any or name in accepted}
    # Whether to run remote code is for the caller to say, never for the file.
    if "trust_remote_code" in arguments:
        arguments["trust_remote_code"] = False
    return arguments | dict(overrides)


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def _call_identity(class_name: str, arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A subclass and its own arguments as JSON values, for a resumed run to compare. The model's path may change."""
    of_subclass = {f"model.{name}": value for name, value in arguments.items() if name not in settings}
    described = json.loads(json.dumps(of_subclass, default=_described, skipkeys=True))
    identity = {name: value for name, value in described.items() if not value or value != settings["name_or_path"]}
    return {"model.class": class_name} | identity


def _described(value: object) -> object:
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
