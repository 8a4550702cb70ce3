"""Estimate the peak memory of training or of predicting on one device, without loading any weights."""

import math
from dataclasses import astuple, dataclass, fields
from typing import Any, NamedTuple

from torch import nn

from lightning_modules.loss import BLOCK_ELSEWHERE, BLOCK_ON_CPU
from lightning_modules.optimizers import hidden_matrices
from metalm.doctor.skeleton import Skeleton, weights_dtype
from metalm.doctor.workload import Workload

GIB = 2**30
# Python with torch, transformers and Lightning loaded, as measured. For an accelerator, an allowance for its context,
# kernels and library workspaces.
_RUNTIME_ON_CPU = 0.6 * GIB
_RUNTIME_ELSEWHERE = 0.5 * GIB
_LARGEST_ON_HEAP = 32 * 2**20


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device. Gradients and activations add up when batches are accumulated, and otherwise overlap."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    workspace: float  # The loss's logits, the optimizer's temporaries, and layers gathered from their shards.
    runtime: float

    @property
    def total(self) -> float:
        return sum(astuple(self))

    def table(self) -> str:
        rows = [(field.name, getattr(self, field.name)) for field in fields(self)] + [("total", self.total)]
        return "\n".join(f"  {name:<12}{size / GIB:>8.2f} GB" for name, size in rows if size)


class StateBytes(NamedTuple):
    """What one device holds whatever the batch."""

    weights: float
    gradients: float
    optimizer: float


class Estimator:
    """Estimates for variants of one model's run. It keeps the skeletons, so later ones are quick."""

    def __init__(self) -> None:
        self._skeletons: dict[tuple[Any, ...], Skeleton] = {}

    def skeleton(self, workload: Workload) -> Skeleton:
        key = (repr(workload.lora), weights_dtype(workload), workload.weights_dtype, workload.device_type)
        if key not in self._skeletons:
            self._skeletons[key] = Skeleton(workload)
        return self._skeletons[key]

    def floor(self, workload: Workload) -> float:
        """What the run needs whatever its batch. No trace is needed for this."""
        return sum(state_bytes(workload, self.skeleton(workload))) + _runtime(workload)

    def __call__(self, workload: Workload) -> Estimate:
        skeleton = self.skeleton(workload)
        # A quantised layer's weight in float32, and again in 16 bits or as a backend's own temporary.
        dequantized = 2 * 4 * skeleton.largest_quantized
        if workload.predicts:
            activations = skeleton.peak_in_prediction(workload)
            workspace = _prediction_logits(workload, skeleton) + dequantized + _gathered(workload, skeleton)
            runtime = _runtime(workload) + _heap_gaps(workload, skeleton, activations)
            return Estimate(*state_bytes(workload, skeleton), activations, workspace, runtime)
        saved = skeleton.saved(workload)
        # The backward pass through a block makes gradients of about half the size of what that block kept.
        in_backward = saved.largest_block / 2
        if workload.activation_checkpointing:
            activations = saved.elsewhere + saved.block_inputs + saved.largest_block
        else:
            activations = saved.elsewhere + saved.in_blocks
        during_step = max(_loss(workload, skeleton), in_backward + dequantized) + _gathered(workload, skeleton)
        # The activations are gone by the time the optimizer runs.
        workspace = max(during_step, _optimizer_temporaries(workload, skeleton) - activations)
        runtime = _runtime(workload) + _heap_gaps(workload, skeleton, activations)
        return Estimate(*state_bytes(workload, skeleton), activations, workspace, runtime)


def _runtime(workload: Workload) -> float:
    return _RUNTIME_ON_CPU if workload.device_type == "cpu" else _RUNTIME_ELSEWHERE


def _heap_gaps(workload: Workload, skeleton: Skeleton, activations: float) -> float:
    """malloc keeps the gaps that freed tensors leave between live ones. Larger tensors get pages of their own."""
    width = skeleton.model.get_input_embeddings().weight.shape[1]
    hidden_state_bytes = 4 * workload.batch_size * workload.seq_len * width
    on_heap = workload.device_type == "cpu" and hidden_state_bytes < _LARGEST_ON_HEAP
    # Measured at between none and all of the activations' size.
    return activations / 2 if on_heap else 0


def _trained(skeleton: Skeleton) -> list[nn.Parameter]:
    return [weight for weight in skeleton.weights if weight.requires_grad]


def state_bytes(workload: Workload, skeleton: Skeleton) -> StateBytes:
    weights = skeleton.weight_bytes / workload.shards
    if workload.predicts:
        return StateBytes(weights, gradients=0, optimizer=0)
    gradients = sum(weight.nbytes for weight in _trained(skeleton)) / workload.shards
    if workload.optimizer == "adamw":
        return StateBytes(weights, gradients, optimizer=2 * gradients)
    if workload.optimizer == "muon":  # One moment for a hidden matrix, and AdamW's two for the rest.
        hidden = sum(weight.nbytes for weight in hidden_matrices(skeleton.model) if weight.requires_grad)
        return StateBytes(weights, gradients, optimizer=2 * gradients - hidden / workload.shards)
    # Adafactor keeps a float32 for each row and each column of a matrix, which is too little to divide by ranks.
    factors = (
        math.prod(weight.shape[:-2]) * sum(weight.shape[-2:]) if weight.ndim else 1 for weight in _trained(skeleton)
    )
    return StateBytes(weights, gradients, optimizer=4 * sum(factors))


def _loss(workload: Workload, skeleton: Skeleton) -> float:
    head = skeleton.model.get_output_embeddings()
    if head is None:
        return 0
    vocabulary = head.weight.shape[0]
    logits = workload.batch_size * (workload.target_len or workload.seq_len) * vocabulary
    if workload.loss == "full":
        return 3 * 4 * logits  # The log-softmax and two gradients, in float32.
    block = min(logits, BLOCK_ON_CPU if workload.device_type == "cpu" else BLOCK_ELSEWHERE)
    # In 16 bits a block also exists as float32, and again as a 16-bit gradient.
    in_16_bits = "16" in workload.precision or workload.weights_dtype == "bfloat16"
    head_gradient = 4 * head.weight.numel() if head.weight.requires_grad else 0
    head_cast = 2 * head.weight.numel() if workload.precision.endswith("mixed") else 0
    return block * (8 if in_16_bits else 4) + head_gradient + head_cast


def _prediction_logits(workload: Workload, skeleton: Skeleton) -> float:
    """The bytes of one block of logits, which is what scoring holds at once. Generation holds fewer."""
    head = skeleton.model.get_output_embeddings()
    if head is None:
        return 0
    logits = workload.batch_size * (workload.target_len or workload.seq_len) * head.weight.shape[0]
    return 4 * min(logits, BLOCK_ON_CPU if workload.device_type == "cpu" else BLOCK_ELSEWHERE)


def _optimizer_temporaries(workload: Workload, skeleton: Skeleton) -> float:
    trained = _trained(skeleton)
    if workload.optimizer == "adafactor":
        # It updates one tensor at a time, in float32.
        return 3 * 4 * max(weight.numel() for weight in trained) / workload.shards
    # With a loss scaler AdamW is not fused, and takes the root of all its second moments at once.
    unfused = workload.precision == "16-mixed" or workload.device_type == "mlu"
    return sum(weight.nbytes for weight in trained) / workload.shards if unfused else 0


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
