"""A model whose blocks get their weights one at a time, as they are sharded, so that no rank ever holds them all.

Until then a block's weights take no memory. The embeddings, the head and the buffers are real from the start.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from datamodules.errors import MetalmError
from lightning_modules.models.loading import blocks

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Source = Callable[[Sequence[str]], dict[str, Tensor]]  # From the names of one block's weights to their values.

# Lightning's `init_module` passes nothing to a module's constructor, so this is ambient, as its own meta device is.
# That device would not do as the signal: it would also empty the layers that a user's subclass adds.
_DEFERRING = ContextVar("deferring", default=False)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Modules that are made meanwhile defer their blocks."""
    token = _DEFERRING.set(True)
    try:
        yield
    finally:
        _DEFERRING.reset(token)


def is_deferring() -> bool:
    return _DEFERRING.get()


def is_placeholder(value: object) -> bool:
    return type(value) is Tensor and value.numel() > 1 and value.untyped_storage().nbytes() == value.element_size()


def _placeholder(like: Tensor, dtype: torch.dtype) -> Tensor:
    """One NaN, expanded to the shape. A meta tensor would not do: a parameter's `data` cannot go from meta to real."""
    return torch.full((), torch.nan, dtype=dtype).expand(like.shape)


class DeferredBlocks:
    """A block that is run, saved or loaded without having been sharded fills itself first."""

    def __init__(self, waiting: dict[nn.Module, dict[str, nn.Parameter]], source: Source) -> None:
        self._waiting = waiting
        self._source = source
        self._standing_in = False
        self._hooks = {
            block: [
                block.register_forward_pre_hook(self._on_use),
                block.register_state_dict_pre_hook(self._on_use),
                block.register_load_state_dict_pre_hook(self._on_use),
            ]
            for block in waiting
        }

    def _on_use(self, block: nn.Module, *_: Any) -> None:
        if not self._standing_in:
            self.fill(block)

    def value(self, weight: nn.Parameter) -> Tensor:
        """The value of any of the model's weights, without filling its block."""
        for weights in self._waiting.values():
            for name, candidate in weights.items():
                if candidate is weight:
                    return self._source(list(weights))[name]
        return weight

    def fill(self, part: nn.Module) -> None:
        """Give their weights to the blocks within any part of a module."""
        for block in [layer for layer in part.modules() if layer in self._waiting]:
            self._fill(block)

    def _fill(self, block: nn.Module) -> None:
        weights = self._waiting.pop(block)
        with torch.inference_mode(False):
            for name, value in self._source(list(weights)).items():
                weights[name].data = value.to(weights[name].device, weights[name].dtype)
        for hook in self._hooks.pop(block):
            hook.remove()
        if not self._waiting:
            self._source = _nothing  # It may keep files mapped.

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Meanwhile all blocks of one shape share the first one's values, so that probes can run the model."""
        shared: dict[Hashable, list[Tensor]] = {}
        for weights in self._waiting.values():
            signature = tuple((weight.shape, weight.dtype) for weight in weights.values())
            if signature not in shared:
                values = self._source(list(weights))
                shared[signature] = [values[name].to(weight.dtype) for name, weight in weights.items()]
            for weight, value in zip(weights.values(), shared[signature], strict=True):
                weight.data = value
        self._standing_in = True
        try:
            yield
        finally:
            self._standing_in = False
            for weights in self._waiting.values():
                for weight in weights.values():
                    weight.data = _placeholder(weight, weight.dtype)


def _nothing(names: Sequence[str]) -> dict[str, Tensor]:
    return {}


def nothing_deferred() -> DeferredBlocks:
    return DeferredBlocks({}, _nothing)


def defer_loaded(model: "PreTrainedModel", dtype: torch.dtype) -> DeferredBlocks:
    """`model` was loaded in its files' dtype, so its weights are mapped from them. It takes `dtype` instead."""
    stored_dtype = model.dtype
    waiting = _block_weights(model)
    mapped = {name: weight.data for weights in waiting.values() for name, weight in weights.items()}
    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            weight.data = _placeholder(weight, dtype) if name in mapped else weight.data.to(dtype)
    if stored_dtype != dtype:
        _convert_buffers(model, stored_dtype, dtype)
    model.config.dtype = dtype
    return DeferredBlocks(waiting, partial(_look_up, mapped))


def _look_up(values: dict[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    return {name: values[name] for name in names}


def _convert_buffers(model: "PreTrainedModel", stored_dtype: torch.dtype, dtype: torch.dtype) -> None:
    """Cast the buffers. Those that the files lack, such as Gemma's embedding scale, were rounded and are made again."""
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers()):
        if buffer.dtype == stored_dtype:
            path, _, attribute = name.rpartition(".")
            layer = model.get_submodule(path)
            setattr(layer, attribute, buffer.to(dtype))
            if name not in stored:
                _mark_initialised([layer], False)
    _mark_initialised(list(model.parameters()), True)
    model.initialize_weights()


def defer_new(build: Callable[[], "PreTrainedModel"]) -> tuple["PreTrainedModel", DeferredBlocks]:
    """`build` makes a model with random weights. Here it does so on the meta device."""
    with torch.device("meta"):
        model = build()
    waiting = _block_weights(model)
    deferred = {name for weights in waiting.values() for name in weights}
    for name, buffer in list(model.named_buffers()):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.zeros_like(buffer, device="cpu"))
    _initialise(model, [name for name, _ in model.named_parameters() if name not in deferred])
    for weights in waiting.values():
        for weight in weights.values():
            _set_data(weight, _placeholder(weight, weight.dtype))
    with torch.device("meta"):
        twin = build()
    seed = int(torch.randint(2**31, ()))
    return model, DeferredBlocks(waiting, partial(_draw, twin, seed))


def _draw(twin: "PreTrainedModel", seed: int, names: Sequence[str]) -> dict[str, Tensor]:
    """The model's own initialisation, on a twin in which only these weights are real. Every rank draws the same."""
    weights = dict(twin.named_parameters())
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed + list(weights).index(names[0]))
        _initialise(twin, names)
    values = {name: weights[name].data for name in names}
    for name in names:
        _set_data(weights[name], torch.empty_like(weights[name], device="meta"))
    return values


def _initialise(model: "PreTrainedModel", names: Sequence[str]) -> None:
    weights = dict(model.named_parameters())
    for name in names:
        _set_data(weights[name], torch.full_like(weights[name], torch.nan, device="cpu"))
    _mark_initialised(list(model.modules()), False)
    model.initialize_weights()
    for name in names:
        if weights[name].isnan().any():
            raise MetalmError(
                f"This {model.config.model_type} model sets {name} only in its constructor, so it cannot be built a "
                "block at a time. Save a new model with save_pretrained, and give that folder as model.name_or_path."
            )


def _mark_initialised(parts: Sequence[nn.Module | Tensor], value: bool) -> None:
    """transformers' `initialize_weights` passes over the layers and the tensors that have this mark."""
    for part in parts:
        vars(part)["_is_hf_initialized"] = value


def _set_data(weight: nn.Parameter, value: Tensor) -> None:
    torch.utils.swap_tensors(weight, nn.Parameter(value, weight.requires_grad))


def _block_weights(model: nn.Module) -> dict[nn.Module, dict[str, nn.Parameter]]:
    """Each block's weights by name. Tied weights are left out, since they are sharded with the rest of the model."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    names = {weight: name for name, weight in model.named_parameters()}
    deferrable = {weight for weight in names if uses[weight] == 1 and weight.is_floating_point() and weight.numel() > 1}
    by_block = {
        block: {names[weight]: weight for weight in block.parameters() if weight in deferrable}
        for block in blocks(model)
    }
    return {block: weights for block, weights in by_block.items() if weights}
