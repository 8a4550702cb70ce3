"""Train what is new in a model whose other weights are frozen: whole weights, and the rows of new tokens.

Both are kept in float32, whatever the frozen weights' type. While a layer runs, hooks show it the weight that it
expects. So it keeps its class, its own `forward` and its ties, and an adapter can wrap it as it would any other.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

ROWS = "_new_rows"  # `weight_new_rows` stands for some rows of `weight`, and likewise for a bias.


def train_whole(model: nn.Module, weights: Iterable[nn.Parameter]) -> None:
    trained = set(weights)
    frozen_types = {weight.dtype for weight in model.parameters() if weight not in trained and not weight.requires_grad}
    for weight in trained:
        weight.data = weight.data.float()
        weight.requires_grad_(True)
    if torch.bfloat16 in frozen_types:
        for layer in _owners(model, trained):
            _Overlay([layer], torch.bfloat16).attach(layer)


def train_rows(model: nn.Module, weights: Iterable[nn.Parameter], start: int, stop: int) -> None:
    """Rows `start` to `stop` of each weight become a parameter of their own, which is tied wherever the weight is."""
    rows = {weight: nn.Parameter(weight.detach()[start:stop].to(torch.float32, copy=True)) for weight in weights}
    layers = _owners(model, set(rows))
    for layer in layers:
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in rows:
                layer.register_parameter(name + ROWS, rows[weight])
        vars(layer)["first_new_row"] = start
        _Overlay([layer]).attach(layer)
    _Overlay(layers).attach(model)  # Some heads read the embedding's weight without calling it.


def merge_rows(model: nn.Module) -> None:
    """Undo `train_rows`, and keep the rows' values."""
    for layer in model.modules():
        for name, _ in list(layer.named_parameters(recurse=False)):
            if name.endswith(ROWS):
                weight_name = name.removesuffix(ROWS)
                with torch.no_grad():
                    getattr(layer, weight_name).copy_(weight_in_use(layer, weight_name))
                delattr(layer, name)


def weight_in_use(layer: nn.Module, name: str) -> Any:
    """A layer's `weight` or `bias`, with its new rows in place."""
    weight = getattr(layer, name)
    rows = getattr(layer, name + ROWS, None)
    if rows is None or name in vars(layer):
        return weight
    return _with_rows(weight, rows, vars(layer)["first_new_row"])


def state_with_rows(state: Mapping[str, Tensor], start: int) -> dict[str, Tensor]:
    """A state dict in which the new rows are part of their weights."""
    return {
        name: _with_rows(weight, state[name + ROWS], start) if name + ROWS in state else weight
        for name, weight in state.items()
        if not name.endswith(ROWS)
    }


def _with_rows(weight: Tensor, rows: Tensor, start: int) -> Tensor:
    return torch.cat([weight[:start], rows.to(weight.dtype), weight[start + len(rows) :]])


def _owners(model: nn.Module, weights: set[nn.Parameter]) -> list[nn.Module]:
    return [layer for layer in model.modules() if not weights.isdisjoint(layer.parameters(recurse=False))]


class _Overlay:
    """For the length of a call, hides the layers' parameters behind plain attributes that hold the weights in use."""

    def __init__(self, layers: list[nn.Module], dtype: torch.dtype | None = None) -> None:
        self._layers = layers
        self._dtype = dtype
        self._shown: list[tuple[nn.Module, str]] = []

    def attach(self, caller: nn.Module) -> None:
        caller.register_forward_pre_hook(self.show)
        caller.register_forward_hook(self.hide, always_call=True)

    def show(self, *_: Any) -> None:
        made: dict[Tensor, Tensor] = {}
        for layer in self._layers:
            for name, weight in layer.named_parameters(recurse=False):
                if name.endswith(ROWS) or name in vars(layer):
                    continue
                if weight not in made:
                    made[weight] = weight_in_use(layer, name).to(self._dtype or weight.dtype)
                if made[weight] is not weight:
                    vars(layer)[name] = made[weight]
                    self._shown.append((layer, name))

    def hide(self, *_: Any) -> None:
        while self._shown:
            layer, name = self._shown.pop()
            del vars(layer)[name]
