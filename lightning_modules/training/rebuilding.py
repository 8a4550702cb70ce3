"""Make a module again from its checkpoint alone, through its own constructor, which may be a user's."""

import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from torch import nn

from datamodules.errors import MetalmError
from lightning_modules.network.embeddings import plain_name
from lightning_modules.network.merging import tied_names

# A subclass's constructor need not pass a config on, so what was saved reaches the base class this way.
_REBUILDING: ContextVar[tuple[type, dict[str, Any]] | None] = ContextVar("rebuilding", default=None)


def rebuild(kind: type, own: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    """A module with random weights of the saved shapes. `own` is the checkpoint's `metalm` part."""
    token = _REBUILDING.set((kind, own))
    try:
        module = kind(**_arguments(kind, own, overrides))
    finally:
        _REBUILDING.reset(token)
    # An argument of a subclass's own may set the rate too.
    unrelated_to_rate = module.settings.keys() - {"learning_rate", "optimizer"}
    if all(name in unrelated_to_rate for name in overrides):
        module.hparams["learning_rate"] = own["settings"]["learning_rate"]  # `lr_find` may have set it since the call.
    return module


def saved_part(kind: type) -> dict[str, Any] | None:
    """For a constructor: the `metalm` part of the checkpoint that it is being called for, if any."""
    found = _REBUILDING.get()
    if found is None:
        return None
    rebuilt_kind, own = found
    return own if rebuilt_kind is kind else None


def _arguments(kind: type, own: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    call = own.get("constructor")
    accepted = inspect.signature(kind).parameters
    if call is not None and call["class"] == kind.__qualname__:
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
        arguments = {name: value for name, value in own["settings"].items() if takes_any or name in accepted}
    # Whether to run remote code is for the caller to say, never for the file.
    if "trust_remote_code" in arguments:
        arguments["trust_remote_code"] = False
    return arguments | dict(overrides)


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def untie_what_differs(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Give a tied weight a parameter of its own if `state` has other values for it.

    T5's config always ties the head, although Flan-T5 has one of its own.
    """
    state = {plain_name(name): weight for name, weight in state.items()}
    for name, first in tied_names(module).items():
        if first in state and name in state and not state[first].equal(state[name]):
            weight = module.get_parameter(name)
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, nn.Parameter(weight.detach().clone(), weight.requires_grad))
