"""Move and convert tensors so that tied ones stay tied."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from lightning.pytorch.utilities import find_shared_parameters, set_shared_parameters
from torch import Tensor, nn

from lightning_modules.saving.archive import tensor_identity


def map_tensors(state: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Copy nested dicts, lists and tuples with each tensor converted. Tied tensors are converted once and stay tied.

    >>> import torch
    >>> map_tensors({"step": 3, "moments": [torch.ones(1)]}, torch.neg)
    {'step': 3, 'moments': [tensor([-1.])]}
    """
    converted: dict[Hashable, Tensor] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            key = tensor_identity(value)
            if key not in converted:
                converted[key] = convert(value)
            return converted[key]
        if isinstance(value, dict):
            # A shallow copy keeps the dict's class and a state dict's `_metadata`.
            result = copy.copy(value)
            result.update({name: visit(item) for name, item in value.items()})
            return result
        if type(value) in (list, tuple):
            return type(value)(visit(item) for item in value)
        return value

    return visit(state)


@contextlib.contextmanager
def keeping_ties(module: nn.Module | None) -> Iterator[None]:
    """A move to or from XLA or an MLU makes a new parameter for each name, so tied weights come apart."""
    tied = [] if module is None else find_shared_parameters(module)
    try:
        yield
    finally:
        if module is not None:
            set_shared_parameters(module, tied)
