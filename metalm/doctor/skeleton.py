"""A workload's model with no data in its tensors: how many weights it has, and what its forward pass holds."""

import copy
import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_modules.models.cpu_kernels import fuse_llama_layers
from lightning_modules.models.loading import blocks, load_model, quiet_transformers
from lightning_modules.models.lora import add_adapters, plan_adapters
from lightning_modules.models.quantized import layers_to_quantize, quantized_bytes
from lightning_modules.models.vocabulary import vocabulary_weights
from metalm.doctor.workload import Workload

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Activations(NamedTuple):
    """Bytes that a forward pass keeps for the backward pass or, in prediction, the most that it holds at once."""

    whole: float
    checkpointed: float = 0  # With activation checkpointing: each block's input, and one block's activations.
    largest_block: float = 0


def skeleton_of(workload: Workload) -> "Skeleton":
    key = (repr(workload.lora), workload.dtype, workload.weights_dtype, workload.device_type)
    if key not in workload.skeletons:
        workload.skeletons[key] = Skeleton(workload)
    return workload.skeletons[key]


class Skeleton:
    """Built as the modules build their model, so it has their adapters and their replacements of layers.

    Attributes:
        is_traced: False once the model has proved impossible to run without data, and a formula stands in.
        weight_bytes: What all weights take, quantised or not.
        largest_quantized: The most weights in one quantised layer.
    """

    def __init__(self, workload: Workload) -> None:
        config = copy.deepcopy(workload.model_config)
        dtype = workload.dtype
        # A live module has switched to attention by chunk, which keeps no more than this does.
        config._attn_implementation = None
        with torch.device("meta"):
            self.model = load_model(workload.auto_class, config, dtype, workload.trust_remote_code)
            if getattr(config, "scale_decoder_outputs", True) is False:
                # T5 v1.1 and Flan-T5 have a head of their own, which transformers finds out only from the weights.
                self.model.lm_head.weight = nn.Parameter(torch.empty_like(self.model.lm_head.weight))
            quantized = layers_to_quantize(self.model).values() if workload.is_quantized else ()
            if workload.device_type == "cpu":
                fuse_llama_layers(self.model)
            if workload.lora:
                # Only the new tokens' rows train, but the whole gradient is made, so this errs on the safe side.
                grown = set(vocabulary_weights(self.model) if workload.adds_tokens else ())
                whole = [name for name, weight in self.model.named_parameters() if workload.is_new or weight in grown]
                add_adapters(self.model, workload.lora, plan_adapters(self.model, workload.lora, whole))
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        with self._mode:
            _make_fake(self.model)
        self.weights: list[nn.Parameter] = list(self.model.parameters())
        self.weight_count = sum(weight.numel() for weight in self.weights)
        saving = sum(layer.weight.nbytes - quantized_bytes(layer, workload.weights_dtype) for layer in quantized)
        self.weight_bytes = sum(weight.nbytes for weight in self.weights) - saving
        self.largest_quantized = max((each.weight.numel() for each in quantized), default=0)
        self.trained = [weight for weight in self.weights if weight.requires_grad]
        self.width = self.model.get_input_embeddings().weight.shape[1]
        self.blocks = list(blocks(self.model))
        self.is_traced = True
        self._traces: dict[tuple[object, ...], list[Activations]] = {}

    def activations(self, workload: Workload) -> Activations:
        """Of one batch. They are linear in the rows, so traces of two and of four serve every batch size."""
        key = (workload.precision, workload.seq_len, workload.target_len, workload.predicts)
        if key not in self._traces:
            self._traces[key] = [self._trace(workload, rows) or self._formula(workload, rows) for rows in (2, 4)]
        rows = workload.batch_size * (workload.beams if workload.predicts else 1)
        return Activations(*(two + (four - two) * (rows - 2) / 2 for two, four in zip(*self._traces[key], strict=True)))

    def _trace(self, workload: Workload, rows: int) -> Activations | None:
        if not self.is_traced:
            return None
        config = self.model.config
        length = workload.seq_len
        autocast = _AUTOCAST.get(workload.precision)
        with ExitStack() as stack:
            # torch logs a traceback for each operator that fails on fake tensors, before it raises.
            logger = logging.getLogger("torch._subclasses.fake_tensor")
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
            stack.enter_context(quiet_transformers(errors_only=True))
            # Give the fake CPU tensors the precision and the kernels that the device would use.
            stack.enter_context(self._mode)
            stack.enter_context(torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False))
            stack.enter_context(_KernelsOf(workload.device_type))
            if workload.device_type == "xla":
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))

            inputs: dict[str, Any] = {"input_ids": torch.zeros(rows, length, dtype=torch.long)}
            queries = 1 if config.is_encoder_decoder else length
            inputs["attention_mask"] = torch.zeros(rows, 1, queries, length, dtype=autocast or self.model.dtype)
            if config.is_encoder_decoder:
                inputs["decoder_input_ids"] = torch.zeros(rows, workload.target_len or length, dtype=torch.long)
            if hasattr(config, "use_cache"):
                inputs["use_cache"] = workload.predicts and self.model.can_generate()
            weights = {weight.untyped_storage()._cdata for weight in self.weights}
            try:
                return self._peak(inputs, weights) if workload.predicts else self._saved(inputs, weights)
            except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
                self.is_traced = False  # Routing to experts, for one, depends on the data.
                return None

    def _peak(self, inputs: dict[str, Any], weights: set[int]) -> Activations:
        with ExitStack() as stack, torch.no_grad(), _LiveTensors(weights) as live:
            stack.callback(self.model.train, self.model.training)
            self.model.eval().base_model(**inputs)
        return Activations(live.peak)

    def _saved(self, inputs: dict[str, Any], counted: set[int]) -> Activations:
        # Holding the tensors stops a freed storage's address from being taken for one that was counted.
        held: list[Tensor] = []
        by_block: dict[nn.Module | None, int] = dict.fromkeys([None, *self.blocks], 0)
        running: list[nn.Module | None] = [None]
        block_inputs = []

        def count(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            if storage._cdata not in counted:
                counted.add(storage._cdata)
                held.append(tensor)
                by_block[running[-1]] += storage.nbytes()
            return tensor.detach()

        def enter(block: nn.Module, args: tuple[Tensor, ...]) -> None:
            running.append(block)
            block_inputs.append(args[0].nbytes if args else 0)

        with ExitStack() as stack, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            for block in self.blocks:
                stack.enter_context(block.register_forward_pre_hook(enter))
                stack.enter_context(block.register_forward_hook(lambda *_: running.append(None)))
            self.model.base_model(**inputs)
        largest = max((by_block[block] for block in self.blocks), default=0)
        return Activations(sum(by_block.values()), by_block[None] + sum(block_inputs) + largest, largest)

    def _formula(self, workload: Workload, rows: int) -> Activations:
        """A gated block with fused attention keeps about twenty tensors as wide as the model."""
        size = 2 if workload.precision in _AUTOCAST else workload.dtype.itemsize
        hidden = rows * workload.seq_len * self.width * size
        layers = len(self.blocks)
        if workload.predicts:  # One block's tensors, and each block's keys and values.
            return Activations((20 + 2 * layers) * hidden)
        return Activations((20 * layers + 2) * hidden, (20 + layers + 2) * hidden, 20 * hidden)


def _make_fake(model: nn.Module) -> None:
    """Meta tensors become fake CPU ones, which unlike them follow autocast and choose an attention kernel."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for layer in model.modules():
        for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            if tensor not in fakes:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                fakes[tensor] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
            setattr(layer, name, fakes[tensor])


class _LiveTensors(TorchDispatchMode):
    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self.peak = 0
        self._weights = weights
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        output = func(*args, **(kwargs or {}))
        outputs = output if isinstance(output, tuple | list) else [output]
        for tensor in outputs:
            if isinstance(tensor, Tensor):
                self._count(tensor.untyped_storage())
        return output

    def _count(self, storage: Any) -> None:
        if storage._cdata not in self._weights and storage._cdata not in self._sizes:
            self._sizes[storage._cdata] = storage.nbytes()
            weakref.finalize(storage, self._sizes.pop, storage._cdata)
            self.peak = max(self.peak, sum(self._sizes.values()))


class _KernelsOf(TorchFunctionMode):
    """The fake tensors are the CPU's. This swaps in the CPU kernels that keep what another device's would."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and self.device_type != "cpu" and kwargs.get("training") and kwargs.get("p"):
            # A mask of bytes, where the CPU keeps one of floats.
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is functional.scaled_dot_product_attention and self.device_type == "cuda":
            # CUDA's fused attention keeps no square of scores even with dropout or a learned bias. The CPU's does.
            mask = kwargs.get("attn_mask")
            kwargs = kwargs | {"dropout_p": 0.0, "attn_mask": None if mask is None else mask.detach()}
        return func(*args, **kwargs)
