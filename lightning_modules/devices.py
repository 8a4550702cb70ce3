"""What differs by device. Modules and callbacks ask here instead of importing a device's library."""

import contextlib
import importlib.util
import os
import resource
import sys
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

if TYPE_CHECKING:
    from lightning import Trainer

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# TPU v2 to 7x. The vendor alone is not enough: a cloud machine's network card has it too.
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def count_tpu_chips() -> int:
    """Chips on the PCI bus. torch_xla can count them too, but importing it may ask the cloud's metadata server."""
    count = 0
    for folder in PCI_DEVICES.glob("*"):
        try:
            vendor = (folder / "vendor").read_text().strip()
            device = (folder / "device").read_text().strip()
        except OSError:
            continue
        if vendor == _GOOGLE and device in _TPU_CHIPS:
            count += 1
    return count


def torch_xla_is_installed() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


def skip_metadata_server(environment: MutableMapping[str, str] = os.environ) -> None:
    """On a host without a TPU, stop torch_xla from asking which kind of TPU it has.

    Every `lightning.Trainer` makes torch_xla ask, whatever its accelerator, and the request has no time-out.
    """
    if torch_xla_is_installed() and count_tpu_chips() == 0:
        environment.setdefault("TPU_SKIP_MDS_QUERY", "1")
        # Once told to skip, torch_xla parses this instead. Any valid type will do: it is multiplied by zero chips.
        environment.setdefault("TPU_ACCELERATOR_TYPE", "v4-8")


# At import, which comes before any Trainer that will run one of our modules, Lightning's own included.
skip_metadata_server()
if torch.__version__ < "2.10":
    # `deterministic` needs it, and an experiment sets that. Lightning sets it too late for a process that has already
    # multiplied on a GPU, since these releases read it only once.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


class StrategyTraits:
    """What the rest of metalm asks of a strategy. Ours derive from this, and Lightning's get these answers."""

    shard_weights = False  # Whether the weights are split over the devices.
    fills_blocks = False  # Whether it gives each deferred block its weights, as it shards that block.
    lends_shards = False  # Whether each rank can write its own shards of a checkpoint.

    @property
    def devices_per_process(self) -> int:
        """How many devices share each batch. A data module multiplies its batch size by this."""
        return 1

    @contextlib.contextmanager
    def saving(self, writer: Callable[[dict[str, Any]], None] | None = None) -> Iterator[None]:
        """`metalm.Trainer` saves a checkpoint inside this. Only a strategy that `lends_shards` takes a `writer`."""
        yield


def strategy_traits(trainer: "Trainer") -> StrategyTraits:
    return trainer.strategy if isinstance(trainer.strategy, StrategyTraits) else StrategyTraits()


def needs_fixed_shapes(device: torch.device) -> bool:
    """Whether each new tensor shape costs a compilation, and each read a wait for the device."""
    return device.type == "xla"


def cut_graph(device: torch.device) -> None:
    """End the traced graph on a lazy device, and start running it."""
    if device.type == "xla":
        import torch_xla

        torch_xla.sync()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device's queue, which on a GPU takes pinned memory."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def row_shards(device: torch.device) -> int:
    """How many devices share the rows of a batch that looks whole. More than one only under XLA's SPMD."""
    if device.type != "xla":
        return 1
    from torch_xla import runtime

    return int(runtime.global_runtime_device_count()) if runtime.is_spmd() else 1


def uses_whole_mesh() -> bool:
    """Whether this process has taken all XLA devices together, after which it cannot use one alone."""
    return "torch_xla.runtime" in sys.modules and bool(sys.modules["torch_xla.runtime"].is_spmd())


@contextlib.contextmanager
def exact_matmuls(device: torch.device) -> Iterator[None]:
    """Turn TF32 off for a while. A probe of a model on a GPU would take its rounding errors for a fault."""
    if device.type != "cuda" or not torch.backends.cuda.matmul.allow_tf32:
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def tf32_matmuls(device: torch.device) -> Iterator[None]:
    """Turn TF32 on for a while, unless the process has chosen a precision, which torch records from 2.9 on."""
    matmul = torch.backends.cuda.matmul
    records_choice = hasattr(matmul, "fp32_precision")
    if device.type != "cuda" or (matmul.fp32_precision != "none" if records_choice else matmul.allow_tf32):
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        if records_choice:
            matmul.fp32_precision = "none"


def autocast_dtype(device: torch.device, default: torch.dtype) -> torch.dtype:
    """The dtype that autocast computes in on this device, or `default` if autocast is off."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else default


def sum_dtype(device: torch.device) -> torch.dtype:
    """The widest float that the device really computes in, for long sums."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def checkpoint_activations(model: nn.Module, device: torch.device) -> None:
    """Make a transformers model recompute each layer's activations in the backward pass."""
    network: Any = model
    # transformers is renaming this method, and warns about the old name.
    enable = getattr(network, "activation_checkpointing_enable", None) or network.gradient_checkpointing_enable
    network.disable_input_require_grads()  # Enabling adds a hook each time.
    enable({"use_reentrant": False})
    if device.type == "xla":
        network._set_gradient_checkpointing(gradient_checkpointing_func=_recompute)


def _recompute(layer: Callable[..., Any], *inputs: Any) -> Any:
    # The inputs decide, because the model returns to the CPU after a fit.
    if not any(isinstance(value, Tensor) and value.device.type == "xla" for value in inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)
    # torch's version looks for a `torch.xla` that does not exist, and without the barrier in this one the compiler
    # would merge the two forward passes and keep the activations after all.
    from torch_xla.utils.checkpoint import checkpoint as xla_checkpoint

    return xla_checkpoint(layer, *inputs)


def xla_memory() -> dict[str, int]:
    """`bytes_used`, `peak_bytes_used` and `bytes_limit` of the XLA device. Empty under SPMD and on the CPU backend."""
    import torch_xla
    from torch_xla.core import xla_model

    try:
        return dict(xla_model.get_memory_info(torch_xla.device()))
    except RuntimeError:
        return {}


def reset_peak_memory(device: torch.device) -> None:
    """Where the device allows it, so that a second fit does not report the first one's peak."""
    if device.type in ("cuda", "mlu"):
        getattr(torch, device.type).reset_peak_memory_stats(device)


def keep_heap_between_steps(device: torch.device) -> None:
    """glibc gives free memory back once it is twice the largest block, of under 32 MB, that was ever freed.

    A small model would then fault all its activations in again at each step. This block is never written to.
    """
    if device.type == "cpu":
        torch.empty(30 * 2**20, dtype=torch.uint8)


def peak_memory(device: torch.device) -> int:
    """The most bytes in use so far: the device's, or this process's where the device keeps no count."""
    if device.type in ("cuda", "mlu"):
        return int(getattr(torch, device.type).max_memory_allocated(device))
    if device.type == "xla":
        peak = xla_memory().get("peak_bytes_used")
        if peak:
            return peak
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def readable(rows: Tensor) -> Tensor:
    """The same values, whole on each device of an XLA mesh.

    Reading a tensor that is split over the mesh compiles a graph each time. A sum across the split is never split.
    """
    if not needs_fixed_shapes(rows.device):
        return rows
    places = torch.arange(len(rows), device=rows.device)
    trailing_axes = [1] * (rows.ndim - 1)
    diagonal = (places[:, None] == places).view(len(rows), len(rows), *trailing_axes)
    return torch.where(diagonal, rows[None], torch.zeros_like(rows[None])).sum(dim=1)
