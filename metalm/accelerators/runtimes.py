"""Finding and starting torch_xla and torch_mlu, without waiting on the network.

This needs no Lightning, so that the doctor works where Lightning does not.
"""

import importlib.metadata
import importlib.util
import os
from types import ModuleType

import torch

from datamodules.errors import MetalmError, missing_extra
from datamodules.store.cache import cache_folder
from lightning_modules.devices import count_tpu_chips, skip_metadata_server, torch_xla_is_installed

_SEVERAL_HOSTS = "This TPU slice spans several hosts, which is not supported. Use a slice with one host."


def tpu_is_available() -> bool:
    """Whether this host has a TPU that torch_xla would use. Imports nothing and makes no network request."""
    return torch_xla_is_installed() and os.environ.get("PJRT_DEVICE", "TPU") == "TPU" and count_tpu_chips() > 0


def require_torch_xla() -> None:
    """Import torch_xla, or say what is wrong with the installation or the environment."""
    if not torch_xla_is_installed():
        raise missing_extra(f"TPU and XLA runs need torch_xla, and this Python has {installed_versions()}", "xla")
    for name in ("XLA_USE_BF16", "XLA_USE_F16", "XLA_USE_FP16", "XLA_DOWNCAST_BF16"):
        if os.environ.get(name, "0").lower() not in ("", "0", "false"):
            raise MetalmError(
                f"{name} rounds every float32 tensor, metric sums included. Unset it and use precision=bf16-mixed."
            )
    skip_metadata_server()
    try:
        import torch_xla  # noqa: F401
    except ImportError as error:
        raise MetalmError(
            f"torch_xla does not load beside torch {torch.__version__} ({error}). It needs the torch release of its "
            "own number and a shared libpython; `metalm doctor` shows the versions."
        ) from error


def count_devices() -> int:
    """The devices of the PJRT backend. This starts the runtime, but leaves the choice of SPMD open."""
    require_torch_xla()
    from torch_xla import runtime

    if runtime.device_type() == "TPU":
        _require_one_host()
        # So that a resumed run compiles nothing again. The CPU backend cannot read back what it writes there.
        os.environ.setdefault("XLA_PERSISTENT_CACHE_PATH", str(cache_folder(None) / "xla"))
    try:
        count = runtime.addressable_runtime_device_count()
    except (RuntimeError, OSError) as error:
        raise MetalmError(
            f"XLA's {runtime.device_type()} backend did not start ({str(error).strip().splitlines()[0]}). A TPU needs "
            "pip install 'torch_xla[tpu]' and no other process using it; PJRT_DEVICE=CPU rehearses without one. "
            f"This Python has {installed_versions()}."
        ) from error
    if runtime.process_count() > 1:
        raise MetalmError(_SEVERAL_HOSTS)
    return int(count)


def _require_one_host() -> None:
    """Before the runtime starts, since it would wait for the other hosts for ever."""
    from torch_xla._internal import tpu

    if os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":
        return  # This tells libtpu to use one host of a slice by itself.
    try:
        hosts = tpu.num_tpu_workers()
    except (OSError, IndexError):
        return  # A notebook service may not describe its slice. The runtime's own count is checked too.
    if hosts > 1:
        raise MetalmError(_SEVERAL_HOSTS)


def installed_versions() -> str:
    """The versions of torch, torch_xla and libtpu, for an error message. None of them is imported for this."""
    versions = []
    for name in ("torch", "torch_xla", "libtpu"):
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"no {name}")
    return ", ".join(versions)


def claim(devices: list[torch.device]) -> torch.device:
    """Put the runtime in the mode that `devices` need, and return the device that tensors go to."""
    import torch_xla
    from torch_xla import runtime

    spmd = len(devices) > 1
    if spmd != runtime.is_spmd():
        # The mode belongs to the process. One device under SPMD would quietly repeat its work on all the others.
        if not spmd or torch_xla._XLAC._xla_get_spmd_config_is_locked():
            used = "one XLA device" if spmd else "all XLA devices together"
            raise MetalmError(
                f"This process has already used {used}, and torch_xla cannot switch. "
                f"Start a new process (in a notebook, restart the kernel) for devices={len(devices)}."
            )
        runtime.use_spmd()
    return torch_xla.device(devices[0].index)


def torch_mlu_is_installed() -> bool:
    return importlib.util.find_spec("torch_mlu") is not None


def mlu_backend() -> ModuleType:
    """Import torch_mlu, and return the `torch.mlu` module that the import creates."""
    if not torch_mlu_is_installed():
        raise MetalmError(
            f"An MLU needs torch_mlu: install the build for torch {torch.__version__} from Cambricon's SDK. "
            "The public source releases are for a torch older than metalm supports."
        )
    # The default check starts the driver, after which a forked process cannot use the device.
    os.environ.setdefault("PYTORCH_CNDEV_BASED_MLU_CHECK", "1")
    try:
        import torch_mlu  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise MetalmError(
            f"torch_mlu does not load with torch {torch.__version__} ({cause}). "
            "Install the build made for this torch, or set trainer.accelerator=cpu."
        ) from error
    return torch.mlu  # type: ignore[attr-defined]
