"""A workload's model with no weights in it: how many it has, and what its forward pass keeps."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from lightning_modules.models.cpu_kernels import fuse_llama_layers
from lightning_modules.models.loading import blocks, load_model, quiet_transformers
from lightning_modules.models.lora import add_adapters, plan_adapters
from lightning_modules.models.quantized import layers_to_quantize, quantized_bytes
from lightning_modules.models.vocabulary import vocabulary_weights
from lightning_modules.settings import QUANTIZATIONS
from metalm.doctor.tracing import Saved, peak_without_gradients, trace
from metalm.doctor.workload import Workload

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_TRUE_PRECISION = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}


def weights_dtype(workload: Workload) -> torch.dtype:
    """The type of the weights that are not quantised."""
    if workload.weights_dtype in QUANTIZATIONS:
        return torch.float32
    return _TRUE_PRECISION.get(workload.precision) or getattr(torch, workload.weights_dtype)


class Skeleton:
    """Built as the modules build their model, so it has their adapters and their replacements of layers.

    Attributes:
        is_traced: False once the model has proved impossible to run without data, and a formula stands in.
        weight_bytes: What all weights take, quantised or not.
        largest_quantized: The most weights in one quantised layer.
    """

    def __init__(self, workload: Workload) -> None:
        config = copy.deepcopy(workload.model_config)
        dtype = weights_dtype(workload)
        # A live module has switched to attention by chunk, which keeps no more than this does.
        config._attn_implementation = None
        with torch.device("meta"):
            self.model = load_model(workload.auto_class, config, dtype, workload.trust_remote_code)
            if getattr(config, "scale_decoder_outputs", True) is False:
                # T5 v1.1 and Flan-T5 have a head of their own, which transformers finds out only from the weights.
                self.model.lm_head.weight = nn.Parameter(torch.empty_like(self.model.lm_head.weight))
            quantized = layers_to_quantize(self.model).values() if workload.weights_dtype in QUANTIZATIONS else ()
            if workload.device_type == "cpu":
                fuse_llama_layers(self.model)
            if workload.lora:
                # Only the new tokens' rows train, but the whole gradient is made, so this errs on the safe side.
                grown = set(vocabulary_weights(self.model) if workload.adds_tokens else ())
                whole = [name for name, weight in self.model.named_parameters() if weight in grown]
                add_adapters(self.model, workload.lora, plan_adapters(self.model, workload.lora, whole))
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        with self._mode:
            _make_fake(self.model)
        self.weights: list[nn.Parameter] = list(self.model.parameters())
        self.weight_count = sum(weight.numel() for weight in self.weights)
        saving = sum(layer.weight.nbytes - quantized_bytes(layer, workload.weights_dtype) for layer in quantized)
        self.weight_bytes = sum(weight.nbytes for weight in self.weights) - saving
        self.largest_quantized = max((each.weight.numel() for each in quantized), default=0)
        self._peaks: dict[tuple[Any, ...], list[float]] = {}
        self.blocks = list(blocks(self.model))
        self.is_traced = True
        self._traces: dict[tuple[Any, ...], Saved] = {}

    def saved(self, workload: Workload) -> Saved:
        """What one batch keeps. It is linear in the rows, so two traces serve every batch size."""
        two_rows = astuple(self._saved(workload, rows=2))
        four_rows = astuple(self._saved(workload, rows=4))
        sizes = [_extrapolate(two, four, workload.batch_size) for two, four in zip(two_rows, four_rows, strict=True)]
        return Saved(*sizes)

    def _saved(self, workload: Workload, rows: int) -> Saved:
        key = (workload.device_type, workload.precision, workload.seq_len, workload.target_len, rows)
        if key not in self._traces:
            self._traces[key] = self._trace(workload, rows) or self._formula(workload, rows)
        return self._traces[key]

    def peak_in_prediction(self, workload: Workload) -> float:
        """The most that a batch holds at once, with the keys and values that generation keeps."""
        key = (workload.device_type, workload.precision, workload.seq_len, workload.target_len)
        if key not in self._peaks:
            self._peaks[key] = [self._peak(workload, rows) for rows in (2, 4)]
        two, four = self._peaks[key]
        return _extrapolate(two, four, workload.batch_size * workload.beams)

    def _peak(self, workload: Workload, rows: int) -> float:
        formula = self._formula(workload, rows)
        found = self._run(peak_without_gradients, workload, rows, cache=self.model.can_generate())
        return found or formula.largest_block + 2 * formula.block_inputs

    def _trace(self, workload: Workload, rows: int) -> Saved | None:
        return self._run(trace, workload, rows, cache=False)

    def _run(self, tracer: Callable[..., Any], workload: Workload, rows: int, cache: bool) -> Any:
        if not self.is_traced:
            return None
        config = self.model.config
        length = workload.seq_len
        autocast = _AUTOCAST.get(workload.precision)
        try:
            with self._mode, _quiet():
                inputs: dict[str, Any] = {"input_ids": torch.zeros(rows, length, dtype=torch.long)}
                queries = 1 if config.is_encoder_decoder else length
                inputs["attention_mask"] = torch.zeros(rows, 1, queries, length, dtype=autocast or self.model.dtype)
                if config.is_encoder_decoder:
                    inputs["decoder_input_ids"] = torch.zeros(rows, workload.target_len or length, dtype=torch.long)
                if hasattr(config, "use_cache"):
                    inputs["use_cache"] = cache
                return tracer(self.model.base_model, inputs, workload.device_type, autocast, self.model)
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            # Routing to experts, for one, depends on the data.
            self.is_traced = False
            return None

    def _formula(self, workload: Workload, rows: int) -> Saved:
        """A gated block with fused attention keeps about twenty tensors as wide as the model."""
        width = self.model.get_input_embeddings().weight.shape[1]
        size = 2 if workload.precision in _AUTOCAST else weights_dtype(workload).itemsize
        hidden = rows * workload.seq_len * width * size
        layers = len(self.blocks)
        return Saved(
            in_blocks=20 * hidden * layers,
            largest_block=20 * hidden,
            block_inputs=hidden * layers,
            elsewhere=2 * hidden,
        )


def _extrapolate(at_two_rows: float, at_four_rows: float, rows: int) -> float:
    return at_two_rows + (at_four_rows - at_two_rows) * (rows - 2) / 2


def _make_fake(model: nn.Module) -> None:
    """Meta tensors become fake CPU ones, which unlike them follow autocast and choose an attention kernel."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for layer in model.modules():
        for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            if tensor not in fakes:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                fakes[tensor] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
            setattr(layer, name, fakes[tensor])


@contextmanager
def _quiet() -> Iterator[None]:
    # torch logs a traceback for each operator that fails on fake tensors, before it raises.
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with quiet_transformers(errors_only=True):
            yield
    finally:
        logger.disabled = was_disabled
