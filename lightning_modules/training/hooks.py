"""Run metalm's hooks even if a subclass overrides them without `super()`, as is usual with Lightning's empty ones."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import lightning as L

Hook = TypeVar("Hook", bound=Callable[..., Any])

_MARKED_HOOKS: set[Callable[..., Any]] = set()


def always_runs(hook: Hook) -> Hook:
    """For a hook of a `KeepsHooks`. If an override does not call it, it runs after the override."""

    @functools.wraps(hook)
    def noting(self: "KeepsHooks", *args: Any, **kwargs: Any) -> Any:
        self._hooks_run.add(hook.__name__)
        return hook(self, *args, **kwargs)

    _MARKED_HOOKS.add(noting)
    return cast(Hook, noting)


class KeepsHooks(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self._hooks_run: set[str] = set()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        marked = {}
        for base in reversed(cls.__mro__):  # Base classes first, so that the most derived marked hook is kept.
            for member in vars(base).values():
                if inspect.isfunction(member) and member in _MARKED_HOOKS:
                    marked[member.__name__] = member
        for name, own in marked.items():
            override = getattr(cls, name)
            if override is not own:
                setattr(cls, name, _followed_by(own, override))


def _followed_by(own: Callable[..., Any], override: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(override)
    def both(self: KeepsHooks, *args: Any, **kwargs: Any) -> Any:
        self._hooks_run.discard(own.__name__)
        result = override(self, *args, **kwargs)
        if own.__name__ not in self._hooks_run:
            own(self, *args, **kwargs)
        return result

    return both
