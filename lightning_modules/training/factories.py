"""A user's own optimizer or scheduler: a class, a `functools.partial`, any callable, or a `class_path` mapping."""

import functools
import inspect
import json
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from datamodules.errors import MetalmError

DEFAULT_LEARNING_RATE = 5e-5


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


def take_learning_rate(optimizer: dict[str, Any], learning_rate: float | None) -> float | None:
    """Move a described optimizer's `lr` to `learning_rate`, the one place that loggers and `lr_find` know.

    None stands for a rate that only the user's function knows.
    """
    if "callable" in optimizer:
        return None if learning_rate == DEFAULT_LEARNING_RATE else learning_rate
    own = optimizer["init_args"].pop("lr", learning_rate)
    if learning_rate not in (own, DEFAULT_LEARNING_RATE):
        rank_zero_info(f"The optimizer's own lr, {own}, replaces model.learning_rate, {learning_rate}.")
    return own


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
    # jsonargparse gives the class to a function of its own, which instantiates it.
    if len(given.args) == 1 and inspect.isclass(given.args[0]):
        return given.args[0], dict(given.keywords)
    return None, {}


def _is_json(options: Mapping[str, Any]) -> bool:
    try:
        json.dumps(options)
    except TypeError:
        return False
    return True
