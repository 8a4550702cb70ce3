"""Make a module again from its checkpoint alone, through its own constructor, which may be a user's."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import nn

from datamodules.errors import MetalmError

# A subclass's constructor need not pass a config on, so the saved one reaches the base class this way.
_SAVED_CONFIG: ContextVar[tuple[type, dict[str, Any]] | None] = ContextVar("saved_config", default=None)


@contextlib.contextmanager
def building_from(kind: type, model_config: dict[str, Any]) -> Iterator[None]:
    """In this block, a module of exactly this class builds its model from `model_config` and loads no weights."""
    token = _SAVED_CONFIG.set((kind, model_config))
    try:
        yield
    finally:
        _SAVED_CONFIG.reset(token)


def saved_config(kind: type) -> dict[str, Any] | None:
    found = _SAVED_CONFIG.get()
    return found[1] if found is not None and found[0] is kind else None


def constructor_arguments(kind: type, own: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What to call `kind` with. `own` is the checkpoint's `metalm` part."""
    call = own.get("constructor")
    if call is not None and call["class"] == kind.__qualname__:
        arguments = dict(call["arguments"])
        missing = [name for name in call["unsaved"] if name not in overrides]
        if missing:
            raise MetalmError(
                f"A checkpoint holds plain values only, so it lacks the argument {missing[0]!r} of {call['class']}. "
                "Pass it to load_from_checkpoint."
            )
    else:
        accepted = inspect.signature(kind).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        arguments = {name: value for name, value in own["settings"].items() if takes_any or name in accepted}
    # Whether to run remote code is for the caller to say, never for the file.
    if "trust_remote_code" in arguments:
        arguments["trust_remote_code"] = False
    return arguments | dict(overrides)


def untie_what_differs(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Give a tied weight a parameter of its own if `state` has other values for it, and say whether any had.

    T5's config always ties the head, although Flan-T5 has one of its own.
    """
    first_names: dict[nn.Parameter, str] = {}
    untied = False
    for name, weight in list(module.named_parameters(remove_duplicate=False)):
        first = first_names.setdefault(weight, name)
        if first != name and first in state and name in state and not state[first].equal(state[name]):
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            untied = True
    return untied
