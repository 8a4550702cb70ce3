"""Frozen linear layers in 8 or 4 bits.

transformers and bitsandbytes quantise each weight as it is read, on the device. The layers here then restore one weight
at a time and multiply in the run's precision. bitsandbytes' own 8-bit layer casts its input to fp16, in which T5
overflows, and also rounds that input, so that no plain model would compute the same.
"""

import contextlib
import copy
import ctypes
import os
import platform
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from datamodules.errors import MetalmError, missing_extra
from lightning_modules.devices import autocast_dtype
from lightning_modules.models.loading import blocks, import_bitsandbytes, load_model, load_pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_NF4_BLOCK = 64  # Weights that share a scale.
_LARGEST_CODE = 127


class QuantizedLinear(nn.Linear):
    """`weight` holds the codes. They are always int8, the one integer type that T5 does not cast its input to.

    Attributes:
        transposed: Whether the plain model keeps this weight as [in, out], as GPT-2 does.
    """

    def __init__(self, layer: Any, quantization: str) -> None:
        """Take over the tensors of one of bitsandbytes' layers."""
        nn.Module.__init__(self)
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.quantization = quantization
        self.transposed = not issubclass(layer.source_cls, nn.Linear)
        scales = layer.weight.SCB if quantization == "int8" else layer.weight.quant_state.absmax
        # Parameters and not buffers, which DDP would broadcast at every step.
        self.weight = nn.Parameter(layer.weight.data.view(torch.int8), requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.bias = layer.bias

    def restored(self) -> Tensor:
        """The weight in float32, as [out, in]."""
        from bitsandbytes import functional

        if self.quantization == "int8":
            return self.weight.float().mul_(self.scales[:, None] / _LARGEST_CODE)
        # bitsandbytes' CPU kernel is wrong for rows that end inside a block, so each block is given as a row.
        shape = torch.Size([len(self.scales), _NF4_BLOCK])
        state = functional.QuantState(self.scales, shape, blocksize=_NF4_BLOCK, quant_type="nf4", dtype=torch.float32)
        return functional.dequantize_4bit(self.weight.view(torch.uint8), state).view(self.out_features, -1)

    def forward(self, hidden: Tensor) -> Tensor:
        dtype = autocast_dtype(hidden.device, default=hidden.dtype)
        output = _FrozenProduct.apply(hidden.to(dtype), self)
        return output if self.bias is None else output + self.bias.to(dtype)


class _FrozenProduct(torch.autograd.Function):
    """The backward pass restores the weight again, so that no float copy of it is kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return nn.functional.linear(hidden, layer.restored().to(hidden.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream @ ctx.layer.restored().to(upstream.dtype), None


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}


def layers_to_quantize(model: nn.Module) -> dict[str, Any]:
    """The linear layers of the blocks. Embeddings and heads stay as they are, and so do a mixture's fused experts."""
    in_blocks = {layer for block in blocks(model) for layer in block.modules()}
    layers = {name: layer for name, layer in model.named_modules() if layer in in_blocks}
    # A router is small and sensitive, and a state-space layer reads some of its weights without calling their layers.
    spared = tuple(f"{name}." for name, layer in layers.items() if hasattr(layer, "A_log"))
    return {
        name: layer
        for name, layer in layers.items()
        if _is_linear(layer)
        and layer.weight.numel() % _NF4_BLOCK == 0
        and not name.startswith(spared)
        and not re.search(r"router|\.gate$", name)
    }


def _is_linear(layer: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return type(layer) in (nn.Linear, Conv1D)


def quantized_bytes(layer: Any, quantization: str) -> float:
    """The bytes that a plain layer's weight would take once quantised, with its scales."""
    count = layer.weight.numel()
    if quantization == "nf4":
        return count / 2 + 4 * count / _NF4_BLOCK
    return count + 4 * (layer.out_features if isinstance(layer, nn.Linear) else layer.nf)


def load_quantized(
    auto_class: str,
    config: "PreTrainedConfig",
    name: str,
    quantization: str,
    trust_remote_code: bool,
    allow_pickle: bool,
) -> tuple["PreTrainedModel", list[str]]:
    """As `load_pretrained`. What is not quantised is float32."""
    with torch.device("meta"):
        plain = load_model(auto_class, copy.deepcopy(config), torch.float32, trust_remote_code)
    with _quantizing(plain, quantization) as options:
        model, missing = load_pretrained(
            auto_class, config, name, torch.float32, trust_remote_code, allow_pickle, **options
        )
    lacking = sorted(set(missing) & {f"{layer}.weight" for layer in layers_to_quantize(plain)})
    if lacking:
        raise MetalmError(
            f"{name} lacks {lacking[0]}, which could not train once it is quantised. "
            "Check model.config, or leave out model.weights_dtype."
        )
    _adopt_quantized_layers(model, quantization)
    return model.train(), missing


@contextlib.contextmanager
def _quantizing(plain: "PreTrainedModel", quantization: str) -> Iterator[dict[str, Any]]:
    """The options that make `from_pretrained` quantise a model like `plain`, which needs no weights."""
    from transformers import BitsAndBytesConfig, modeling_utils

    if not import_bitsandbytes():
        raise missing_extra(f"model.weights_dtype={quantization} needs bitsandbytes", "quantize")
    if getattr(plain.config, "quantization_config", None):
        raise MetalmError("This model's weights are quantised already. Name the plain model that it was made from.")
    chosen = layers_to_quantize(plain)
    if not chosen:
        raise MetalmError("This model has no layers that can be quantised. Leave out model.weights_dtype.")
    others = [name for name, layer in plain.named_modules() if name not in chosen and _is_linear(layer)]
    config = BitsAndBytesConfig(
        load_in_8bit=quantization == "int8",
        load_in_4bit=quantization == "nf4",
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=[f"{re.escape(name)}$" for name in others],
    )
    with contextlib.ExitStack() as changes:
        # transformers spares T5's `wo` layers for the sake of fp16. They are over a quarter of T5-11B's weights.
        classes = {cls for layer in plain.modules() for cls in type(layer).__mro__}
        for cls in classes:
            if vars(cls).get("_keep_in_fp32_modules"):
                changes.enter_context(_changed(cls, "_keep_in_fp32_modules", None))
        changes.enter_context(_changed(modeling_utils, "safe_open", _open_unmapped))
        changes.enter_context(register_module_parameter_registration_hook(_return_freed_memory))
        yield {"quantization_config": config, "device_map": {"": _own_device()}}


@contextlib.contextmanager
def _changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _open_unmapped(file: str, **options: Any) -> Any:
    """Linux refuses to map a file that is larger than the host's memory, and mapped pages stay until it is closed."""
    return safe_open(file, **options | {"backend": "pread"})


def _return_freed_memory(layer: nn.Module, name: str, weight: Tensor) -> None:
    """Each freed float weight leaves a gap between two small quantised ones, and glibc would keep all the gaps."""
    if platform.libc_ver()[0] == "glibc" and not weight.is_meta:
        ctypes.CDLL(None).malloc_trim(0)


def _adopt_quantized_layers(model: "PreTrainedModel", quantization: str) -> None:
    """Replace bitsandbytes' layers. To transformers and peft it is then a plain model, to move and to wrap."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear4bit | Linear8bitLt):
            model.set_submodule(name, QuantizedLinear(layer, quantization))
    marks = ("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_8bit", "is_loaded_in_4bit")
    for mark in (*marks, "hf_device_map"):
        vars(model).pop(mark, None)
    del model.config.quantization_config


def _own_device() -> str:
    """The model is loaded before any Trainer has chosen a device. This is the GPU that the Trainer would choose."""
    if not torch.cuda.is_available():
        return "cpu"
    rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", torch.cuda.current_device()))
    return f"cuda:{int(rank) % torch.cuda.device_count()}"
