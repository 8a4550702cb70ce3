"""Estimate what a run needs of one device's memory, of its host's, and of the disk, without loading any weights."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from lightning_modules.loss import block_logits
from lightning_modules.optimizers import hidden_matrices
from lightning_modules.saving.export import SHARD_BYTES
from metalm.doctor.environment import GIB
from metalm.doctor.skeleton import Skeleton, skeleton_of
from metalm.doctor.workload import Workload

DEVICES_PER_NODE = 8
# Python with torch, transformers and Lightning loaded, as measured. A build with CUDA loads its libraries too.
_RUNTIME_ON_CPU = (0.9 if torch.backends.cuda.is_built() else 0.6) * GIB
# Allowances for an accelerator's context, kernels and workspaces, and for its libraries on the host.
_RUNTIME_ON_DEVICE = 0.5 * GIB
_RUNTIME_ON_HOST = 2 * GIB
_LARGEST_ON_HEAP = 32 * 2**20
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


class Estimate(NamedTuple):
    """Bytes on one device. Gradients and activations add up when batches are accumulated, and otherwise overlap."""

    weights: float
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    workspace: float = 0  # The loss's logits, the optimizer's temporaries, and layers gathered from their shards.
    runtime: float = 0

    @property
    def total(self) -> float:
        return sum(self)

    def table(self) -> str:
        rows = self._asdict() | {"total": self.total}
        return "\n".join(f"  {name:<12}{size / GIB:>8.2f} GB" for name, size in rows.items() if size)


def state_bytes(workload: Workload) -> Estimate:
    """What one device holds whatever the batch. No trace is needed for this."""
    skeleton = skeleton_of(workload)
    weights = skeleton.weight_bytes / workload.shards
    if workload.predicts:
        return Estimate(weights)
    gradients = sum(weight.nbytes for weight in skeleton.trained) / workload.shards
    if workload.optimizer == "adamw":
        return Estimate(weights, gradients, 2 * gradients)
    if workload.optimizer == "muon":  # One moment for a hidden matrix, and AdamW's two for the rest.
        hidden = sum(weight.nbytes for weight in hidden_matrices(skeleton.model) if weight.requires_grad)
        return Estimate(weights, gradients, 2 * gradients - hidden / workload.shards)
    # Adafactor keeps a float32 for each row and each column of a matrix, which is too little to divide by ranks.
    factors = (math.prod(weight.shape[:-2]) * (sum(weight.shape[-2:]) or 1) for weight in skeleton.trained)
    return Estimate(weights, gradients, 4 * sum(factors))


def estimate_memory(workload: Workload) -> Estimate:
    """The peak on one device."""
    skeleton = skeleton_of(workload)
    traced = skeleton.activations(workload)
    is_checkpointed = workload.activation_checkpointing and not workload.predicts
    activations = traced.checkpointed if is_checkpointed else traced.whole
    # A quantised layer's weight in float32, and again in 16 bits or as a backend's own temporary.
    dequantized = 2 * 4 * skeleton.largest_quantized
    if workload.predicts:
        workspace = _loss(workload, skeleton) + dequantized + _gathered(workload, skeleton)
    else:
        # The backward pass through a block makes gradients of about half the size of what that block kept.
        in_backward = traced.largest_block / 2 + dequantized
        during_step = max(_loss(workload, skeleton), in_backward) + _gathered(workload, skeleton)
        # The activations are gone by the time the optimizer runs.
        workspace = max(during_step, _optimizer_temporaries(workload, skeleton) - activations)
    runtime = _RUNTIME_ON_CPU if workload.device_type == "cpu" else _RUNTIME_ON_DEVICE
    # malloc keeps the gaps that freed tensors leave between live ones. Larger tensors get pages of their own.
    if workload.device_type == "cpu" and 4 * workload.batch_size * workload.seq_len * skeleton.width < _LARGEST_ON_HEAP:
        runtime += activations / 2  # Measured at between none and all of the activations' size.
    return state_bytes(workload)._replace(activations=activations, workspace=workspace, runtime=runtime)


def _loss(workload: Workload, skeleton: Skeleton) -> float:
    head = skeleton.model.get_output_embeddings()
    if head is None:
        return 0
    logits = workload.batch_size * (workload.target_len or workload.seq_len) * head.weight.shape[0]
    block = min(logits, block_logits(workload.device_type, workload.device_memory))
    if workload.predicts:
        return 4 * block  # What scoring holds at once. Generation holds fewer.
    if workload.loss == "full":
        return 3 * 4 * logits  # The log-softmax and two gradients, in float32.
    # In 16 bits a block also exists as float32, and, except on CUDA, again as a 16-bit gradient.
    in_16_bits = "16" in workload.precision or workload.weights_dtype == "bfloat16"
    logit_bytes = (6 if workload.device_type == "cuda" else 8) if in_16_bits else 4
    head_gradient = 4 * head.weight.numel() if head.weight.requires_grad else 0
    head_cast = 2 * head.weight.numel() if workload.precision.endswith("mixed") else 0
    return block * logit_bytes + head_gradient + head_cast


def _optimizer_temporaries(workload: Workload, skeleton: Skeleton) -> float:
    if workload.optimizer == "adafactor":
        # It updates one tensor at a time, in float32.
        return 3 * 4 * max(weight.numel() for weight in skeleton.trained) / workload.shards
    # With a loss scaler AdamW is not fused, and takes the root of all its second moments at once.
    unfused = workload.precision == "16-mixed" or workload.device_type == "mlu"
    return sum(weight.nbytes for weight in skeleton.trained) / workload.shards if unfused else 0


def _gathered(workload: Workload, skeleton: Skeleton) -> float:
    """FSDP holds the root and a block whole, with their gradients, and the next block as it arrives."""
    if workload.shards == 1:
        return 0
    sizes = [sum(weight.nbytes for weight in block.parameters()) for block in skeleton.blocks]
    root = sum(weight.nbytes for weight in skeleton.weights) - sum(sizes)
    largest_block = max(sizes, default=0)
    gathered = root + largest_block
    gradients = 0 if workload.lora else gathered
    return gathered + gradients + largest_block


def host_memory_needed(workload: Workload) -> dict[str, float]:
    """Bytes on one node, to run and, after training, to export."""
    skeleton = skeleton_of(workload)
    # A tensor is read whole, and may be copied to change its type and to transpose it.
    temporaries = 3 * 4 * max(weight.numel() for weight in skeleton.weights)
    # Lightning brings the weights and the optimizer's state to the host when the run ends.
    if workload.device_type == "cpu":
        per_process = estimate_memory(workload).total
    elif workload.is_quantized:  # It is loaded straight to the device.
        per_process = _RUNTIME_ON_HOST + temporaries + state_bytes(workload).total
    else:  # Each process loads the whole model here.
        per_process = _RUNTIME_ON_HOST + max(skeleton.weight_bytes, state_bytes(workload).total)
    if may_be_pickled(workload):
        per_process = max(per_process, _RUNTIME_ON_HOST + _stored_bytes(workload))
    running = per_process * (1 if workload.device_type == "xla" else min(workload.devices, DEVICES_PER_NODE))
    if workload.predicts:
        return {"running": running}
    merged = 4 * skeleton.weight_count if workload.lora else 0  # Adapters are merged into a float32 copy.
    return {"running": running, "exporting": running + (SHARD_BYTES + temporaries if workload.is_quantized else merged)}


def disk_needed(workload: Workload) -> dict[str, float]:
    """Bytes, without the token store, which depends on the data."""
    skeleton = skeleton_of(workload)
    needed: dict[str, float] = {"download": _stored_bytes(workload) if _must_download(workload.weights_from) else 0}
    if workload.predicts:
        return needed
    state = state_bytes(workload)
    # The trained weights are as large as their gradients.
    weights = state.weights if workload.save_frozen_weights and not workload.is_quantized else state.gradients
    checkpoint = (weights + state.optimizer) * workload.shards
    export = 4 * skeleton.weight_count if workload.lora else skeleton.weight_bytes
    return needed | {"checkpoints": workload.checkpoint_files * checkpoint, "export": export}


def may_be_pickled(workload: Workload) -> bool:
    """Whether the weights may be in a pickle, which is read whole. Safetensors are read one weight at a time."""
    name = workload.weights_from
    return name is not None and workload.allow_pickle and not any(Path(name, file).exists() for file in _WEIGHT_FILES)


def _stored_bytes(workload: Workload) -> int:
    stored_dtype = getattr(workload.model_config, "dtype", None)
    return skeleton_of(workload).weight_count * getattr(stored_dtype, "itemsize", 4)


def _must_download(name: str | None) -> bool:
    if name is None or Path(name).exists():
        return False
    try:
        return not any(isinstance(try_to_load_from_cache(name, file), str) for file in _WEIGHT_FILES)
    except HFValidationError:
        return True
