"""What a run needs beside its device: the host's memory, and disk."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from lightning_modules.saving.export import SHARD_BYTES
from lightning_modules.settings import QUANTIZATIONS
from metalm.doctor.memory import GIB, Estimator, state_bytes
from metalm.doctor.workload import Workload

DEVICES_PER_NODE = 8
# An allowance for Python, torch and a device's libraries. It was not measured with a device.
_RUNTIME = 2 * GIB
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


def host_memory_needed(workload: Workload, estimator: Estimator) -> dict[str, float]:
    """Bytes on one node, to run and, after training, to export."""
    skeleton = estimator.skeleton(workload)
    processes = 1 if workload.device_type == "xla" else min(workload.devices, DEVICES_PER_NODE)
    # A tensor is read whole, and may be copied to change its type and to transpose it.
    temporaries = 3 * 4 * max(weight.numel() for weight in skeleton.weights)
    is_quantized = workload.weights_dtype in QUANTIZATIONS
    if workload.device_type == "cpu":
        per_process = estimator(workload).total
    elif is_quantized:
        # A quantised model is loaded straight to the device, but Lightning brings it to the host when the run ends.
        per_process = _RUNTIME + temporaries + sum(state_bytes(workload, skeleton))
    else:
        # Each process loads the whole model here, and Lightning brings its state back when the run ends.
        per_process = _RUNTIME + max(skeleton.weight_bytes, sum(state_bytes(workload, skeleton)))
    if may_be_pickled(workload):
        per_process = max(per_process, _RUNTIME + _stored_bytes(workload, estimator))
    running = processes * per_process
    if workload.predicts:
        return {"running": running}
    if is_quantized:
        copies = SHARD_BYTES + temporaries
    elif workload.lora:
        copies = 4 * skeleton.weight_count  # Adapters are merged into a float32 copy.
    else:
        copies = 0
    return {"running": running, "exporting": running + copies}


def disk_needed(workload: Workload, estimator: Estimator) -> dict[str, float]:
    """Bytes, without the token store, which depends on the data."""
    skeleton = estimator.skeleton(workload)
    download = _stored_bytes(workload, estimator)
    needed: dict[str, float] = {"download": download if _must_download(workload.weights_from) else 0}
    if workload.predicts:
        return needed
    state = state_bytes(workload, skeleton)
    if workload.save_frozen_weights and workload.weights_dtype not in QUANTIZATIONS:
        weights: float = skeleton.weight_bytes
    else:
        weights = state.gradients * workload.shards  # The trained weights, which are as large as their gradients.
    checkpoint = weights + state.optimizer * workload.shards
    export = 4 * skeleton.weight_count if workload.lora else skeleton.weight_bytes
    return needed | {"checkpoints": workload.checkpoint_files * checkpoint, "export": export}


def may_be_pickled(workload: Workload) -> bool:
    """Whether the weights may be in a pickle, which is read whole. Safetensors are read one weight at a time."""
    name = workload.weights_from
    return name is not None and workload.allow_pickle and not any(Path(name, file).exists() for file in _WEIGHT_FILES)


def _stored_bytes(workload: Workload, estimator: Estimator) -> int:
    stored_dtype = getattr(workload.model_config, "dtype", None)
    return estimator.skeleton(workload).weight_count * getattr(stored_dtype, "itemsize", 4)


def _must_download(name: str | None) -> bool:
    if name is None or Path(name).exists():
        return False
    try:
        return not any(isinstance(try_to_load_from_cache(name, file), str) for file in _WEIGHT_FILES)
    except HFValidationError:
        return True
