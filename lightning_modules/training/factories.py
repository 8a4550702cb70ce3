"""A user's own optimizer or scheduler: a class, a `functools.partial`, any callable, or a `class_path` mapping."""

import functools
import inspect
import json
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from datamodules.errors import MetalmError

# What None stands for under our own optimizers.
OPTIMIZER_DEFAULTS: dict[str, Any] = {"learning_rate": 5e-5, "weight_decay": 0.01, "betas": (0.9, 0.999)}
_OPTIONS = {"learning_rate": "lr", "weight_decay": "weight_decay", "betas": "betas"}


def describe_factory(setting: str, given: Any) -> dict[str, Any]:
    """Give its `class_path` and `init_args`, or the name of a `callable` where those cannot be told.

    >>> import torch
    >>> describe_factory("model.optimizer", functools.partial(torch.optim.SGD, momentum=0.9))
    {'class_path': 'torch.optim.sgd.SGD', 'init_args': {'momentum': 0.9}}
    """
    if isinstance(given, Mapping) and "class_path" in given:
        return {"class_path": given["class_path"], "init_args": dict(given.get("init_args") or {})}
    if isinstance(given, Mapping) and "callable" in given:
        return dict(given)
    if not callable(given):
        raise MetalmError(f"{setting} is {given!r}. Give a class, a function, or a class_path with init_args.")
    kind, options = _class_and_options(given)
    if kind is None or not _is_json(options):
        named = kind or given
        return {"callable": getattr(named, "__qualname__", type(named).__qualname__)}
    return {"class_path": f"{kind.__module__}.{kind.__qualname__}", "init_args": options}


def settings_beside(optimizer: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a user's optimizer, and move its `lr` to `learning_rate`, the one place that loggers and `lr_find` know.

    A setting that stays None is left to the optimizer.
    """
    described = describe_factory("model.optimizer", optimizer)
    if "callable" in described:
        return {"optimizer": described}
    options = described["init_args"]
    for name, option in _OPTIONS.items():
        if settings[name] is None or option not in options:
            continue
        value = options.pop(option)
        if not (_are_equal(value, settings[name]) or _was_filled_in(optimizer, option, value)):
            raise MetalmError(
                f"model.{name} is {settings[name]}, and the optimizer's own {option} is {value}. Leave one of them out."
            )
    rate = settings["learning_rate"]
    if rate is None:
        rate = options.pop("lr", OPTIMIZER_DEFAULTS["learning_rate"])
    return {"optimizer": described, "learning_rate": rate}


def _was_filled_in(optimizer: Any, option: str, value: Any) -> bool:
    """jsonargparse gives an optimizer every default of its class, as if the user had."""
    if not _is_from_config(optimizer):
        return False
    parameter = inspect.signature(optimizer.args[-1]).parameters.get(option)
    return parameter is not None and _are_equal(value, parameter.default)


def _are_equal(one: Any, other: Any) -> bool:
    return list(one) == list(other) if {type(one), type(other)} == {list, tuple} else one == other


def find_factory(setting: str, given: Any, described: Mapping[str, Any], base: type) -> Callable[..., Any]:
    """The callable itself, or else the class that a config or a checkpoint names, which must derive from `base`."""
    if "callable" in described:
        if not callable(given):
            raise MetalmError(
                f"{setting} was the function {described['callable']}, which a checkpoint cannot hold. "
                "Pass it to load_from_checkpoint again."
            )
        return given
    try:
        kind = _class_and_options(given)[0] or pkgutil.resolve_name(described["class_path"])
    except (ImportError, AttributeError, ValueError) as error:
        raise MetalmError(f"{setting}: cannot import {described['class_path']}. Check its class_path.") from error
    if not (inspect.isclass(kind) and issubclass(kind, base)):
        raise MetalmError(
            f"{setting}: {described['class_path']} does not derive from {base.__name__}. Name a class that does."
        )
    return functools.partial(kind, **described["init_args"])


def _class_and_options(given: Any) -> tuple[type | None, dict[str, Any]]:
    if inspect.isclass(given):
        return given, {}
    if not isinstance(given, functools.partial):
        return None, {}
    if inspect.isclass(given.func) and not given.args:
        return given.func, dict(given.keywords)
    if _is_from_config(given):
        return given.args[-1], dict(given.keywords)
    return None, {}


def _is_from_config(given: Any) -> bool:
    """jsonargparse gives the class to a function of its own, which instantiates it."""
    if not (isinstance(given, functools.partial) and given.args):
        return False
    return str(getattr(given.func, "__module__", "")).startswith("jsonargparse") and inspect.isclass(given.args[-1])


def _is_json(options: Mapping[str, Any]) -> bool:
    try:
        json.dumps(options)
    except TypeError:
        return False
    return True
