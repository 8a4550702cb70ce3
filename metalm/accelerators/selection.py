"""Turn the Trainer's device settings into Lightning's arguments, or refuse. Nothing here falls back."""

import sys
from collections.abc import Iterable
from typing import Any, cast

import torch
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import ClusterEnvironment, Precision
from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from datamodules.errors import MetalmError
from datamodules.lightning_internals import HookedDDPStrategy, unified_precision
from metalm.accelerators.common import AutocastPrecision, Devices, MixedName, device_indices
from metalm.accelerators.launchers import check_process_count, launched_per_node
from metalm.accelerators.mlu import MLUAccelerator, MLUDDPStrategy, MLUPrecision, SingleMLUStrategy, require_mlu_bf16

_DEVICE_TYPES = {"tpu": "xla", "xla": "xla", "gpu": "cuda", "cuda": "cuda", "cpu": "cpu", "mlu": "mlu"}


class CUDADDPStrategy(HookedDDPStrategy):
    """Lightning wraps the model on a side stream, and torch then warns that gradients are accumulated on that one."""

    def wrap_model(self, model: nn.Module, options: dict[str, Any]) -> DistributedDataParallel:
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **options)


def device_arguments(
    accelerator: str | Accelerator = "auto",
    devices: Devices = "auto",
    strategy: str | Strategy = "auto",
    precision: str | int | None = None,
    num_nodes: int = 1,
    plugins: Any = None,
) -> dict[str, Any]:
    """The keyword arguments that make `lightning.Trainer` run where and how these settings say.

    Args:
        accelerator: tpu, xla, gpu, cpu, mlu or auto. An object is passed on.
        devices: A count per node, a list of indices, or auto.
        strategy: auto, ddp or fsdp. An object, or another of Lightning's names, is passed on.
        precision: One of Lightning's names. The default is 32-true.
        num_nodes: The number of machines.
        plugins: One Lightning plugin or several. They are kept.

    Raises:
        MetalmError: The device is missing, or cannot run this strategy or precision.
    """
    plugins = _as_list(plugins)
    arguments: dict[str, Any] = {
        "accelerator": accelerator,
        "devices": devices,
        "strategy": strategy,
        "precision": precision,
        "num_nodes": num_nodes,
        "plugins": plugins,
    }
    if num_nodes < 1:
        raise MetalmError(f"trainer.num_nodes={num_nodes} is not valid. Set it to 1 or more.")
    device_type = _device_type(accelerator, strategy)
    if device_type is None:
        return arguments
    if device_type == "xla":
        return _with_xla(arguments)

    arguments["accelerator"] = _accelerator(device_type, accelerator)
    own_launcher = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if devices == "auto" and not own_launcher:
        devices = launched_per_node(device_type, num_nodes) or devices
    indices = _indices(device_type, devices)
    arguments["devices"] = len(indices) if device_type == "cpu" else indices
    if isinstance(strategy, str):
        if not own_launcher:
            check_process_count(len(indices), num_nodes)
        arguments["strategy"] = _strategy(device_type, strategy.lower(), indices, num_nodes)

    name = precision_name(precision)
    _check_precision(device_type, name, indices)
    if name in ("16-mixed", "bf16-mixed") and not _brings_its_own_precision(arguments["strategy"]):
        if any(isinstance(plugin, Precision) for plugin in plugins):
            raise MetalmError(f"trainer.precision={name} and a precision plugin are both set. Remove one of them.")
        mixed = cast(MixedName, name)
        plugins.append(MLUPrecision(mixed) if device_type == "mlu" else AutocastPrecision(mixed, device_type))
        arguments["precision"] = None
    return arguments


def _as_list(plugins: Any) -> list[Any]:
    if plugins is None:
        return []
    return list(plugins) if isinstance(plugins, Iterable) else [plugins]


def automatic_device_type() -> str:
    """What `accelerator=auto` means on this machine."""
    from metalm.accelerators.runtimes import tpu_is_available

    if tpu_is_available():
        return "xla"
    if CUDAAccelerator.is_available():
        return "cuda"
    return "mlu" if MLUAccelerator.is_available() else "cpu"


def named_device_type(accelerator: str) -> str:
    """The torch device type for an accelerator's name, whether or not this machine has one."""
    if accelerator == "auto":
        return automatic_device_type()
    if accelerator not in _DEVICE_TYPES:
        raise MetalmError(f"trainer.accelerator={accelerator} is not known. Choose tpu, gpu, cpu, mlu, xla or auto.")
    return _DEVICE_TYPES[accelerator]


def _device_type(accelerator: str | Accelerator, strategy: str | Strategy) -> str | None:
    """None where the caller's objects have settled the device, and there is nothing to add."""
    if isinstance(accelerator, Accelerator):
        known = {MLUAccelerator: "mlu", CUDAAccelerator: "cuda", CPUAccelerator: "cpu"}
        return next((name for base, name in known.items() if isinstance(accelerator, base)), None)
    if isinstance(strategy, Strategy) and accelerator == "auto":
        if strategy.accelerator is not None:
            return None
        if isinstance(strategy, SingleMLUStrategy | MLUDDPStrategy):
            return "mlu"
    return named_device_type(accelerator)


def _with_xla(arguments: dict[str, Any]) -> dict[str, Any]:
    from metalm.accelerators.xla import xla_arguments

    if arguments["num_nodes"] != 1:
        raise MetalmError("XLA runs on the chips of one host. Set trainer.num_nodes=1.")
    name = "tpu" if arguments["accelerator"] == "auto" else arguments["accelerator"]
    chosen = xla_arguments(name, arguments["devices"], arguments["strategy"], arguments["precision"])
    plugins = [*arguments["plugins"], *(chosen.get("plugins") or [])]
    return {"num_nodes": 1, **chosen, "plugins": plugins}


def _accelerator(device_type: str, asked: str | Accelerator) -> str | Accelerator:
    if device_type == "cuda" and not CUDAAccelerator.is_available():
        if not torch.backends.cuda.is_built():
            raise MetalmError(
                f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch, "
                "or set trainer.accelerator=cpu."
            )
        raise MetalmError(
            "torch finds no GPU. Check the driver with nvidia-smi, check CUDA_VISIBLE_DEVICES, "
            "or set trainer.accelerator=cpu."
        )
    if isinstance(asked, Accelerator):
        return asked
    return MLUAccelerator() if device_type == "mlu" else device_type


def _indices(device_type: str, devices: Devices) -> list[int]:
    if device_type == "mlu":
        return device_indices(devices, MLUAccelerator.auto_device_count(), "MLU")
    if device_type == "cuda":
        # A notebook has to fork to use several GPUs, so Lightning takes one unless it is told a number.
        if devices == "auto" and _in_notebook():
            devices = 1
        return device_indices(devices, torch.cuda.device_count(), "GPU")
    if devices == "auto":
        return [0]
    if not str(devices).isdecimal() or int(str(devices)) < 1:
        raise MetalmError(f"On CPU, trainer.devices is a number of processes, not {devices!r}. Set it to 1 or more.")
    return list(range(int(str(devices))))


def _strategy(device_type: str, name: str, indices: list[int], num_nodes: int) -> str | Strategy:
    alone = name == "auto" and len(indices) * num_nodes == 1
    if device_type == "mlu":
        if name not in ("auto", "ddp", "ddp_find_unused_parameters_true"):
            raise MetalmError(f"trainer.strategy={name} is not available on an MLU. Set it to auto or ddp.")
        if alone:
            return SingleMLUStrategy(indices[0])
        return MLUDDPStrategy(find_unused_parameters=name == "ddp_find_unused_parameters_true")
    if name == "fsdp":
        # Imported here because DTensor takes a noticeable time to load.
        from metalm.accelerators.fsdp import ShardedStrategy

        return ShardedStrategy()
    if alone or (name == "auto" and _in_notebook()):
        return "auto"
    if name in ("auto", "ddp"):
        # Without the view, DDP keeps a second copy of every gradient.
        return (CUDADDPStrategy if device_type == "cuda" else DDPStrategy)(gradient_as_bucket_view=True)
    if name not in StrategyRegistry:
        raise MetalmError(f"trainer.strategy={name} is not known. Choose auto, ddp or fsdp.")
    return name


def precision_name(precision: str | int | None) -> str:
    """Lightning's current name for a precision, which has older spellings too."""
    try:
        return unified_precision(precision) or "32-true"
    except ValueError:
        raise MetalmError(
            f"trainer.precision={precision} is not known. Choose 32-true, bf16-mixed, 16-mixed or bf16-true."
        ) from None


def _check_precision(device_type: str, name: str, indices: list[int]) -> None:
    if device_type == "cpu" and name == "16-mixed":
        raise MetalmError(
            "On CPU, Lightning would swap 16-mixed for bf16. Set trainer.precision=bf16-mixed or 32-true."
        )
    if device_type != "cuda" and name.startswith("transformer-engine"):
        raise MetalmError(f"{name} needs an NVIDIA GPU. Set trainer.precision=bf16-mixed or 32-true.")
    if device_type == "mlu" and name == "64-true":
        raise MetalmError("An MLU computes float64 as float32. Set trainer.precision=32-true.")
    if device_type == "mlu" and name.startswith("bf16"):
        require_mlu_bf16()
    # Asking for the capability starts CUDA, after which a notebook could not fork its ranks.
    will_fork = _in_notebook() and len(indices) > 1
    if device_type == "cuda" and name.startswith("bf16") and not will_fork:
        for index in indices:
            if torch.cuda.get_device_capability(index) < (8, 0):
                raise MetalmError(
                    f"{torch.cuda.get_device_name(index)} can only emulate bfloat16. "
                    "Set trainer.precision=16-mixed or 32-true."
                )


def _brings_its_own_precision(strategy: str | Strategy) -> bool:
    """DeepSpeed and Lightning's own FSDP build their plugin from the precision's name."""
    if isinstance(strategy, str):
        return strategy.startswith(("deepspeed", "fsdp"))
    lineage = {base.__name__ for base in type(strategy).__mro__}
    return bool(lineage & {"DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy"})


def _in_notebook() -> bool:
    # The test by which Lightning decides that it is in an interactive session.
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)
