"""Versions, devices, and the ways in which they can fail to match."""

import os
import platform
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
import torch

from datamodules.errors import MetalmError
from lightning_modules.devices import xla_memory
from metalm.accelerators.runtimes import (
    count_tpu_chips,
    mlu_backend,
    require_torch_xla,
    torch_mlu_is_installed,
    tpu_is_available,
)

GIB = 2**30
LABELS = {"cpu": "CPU", "cuda": "GPU", "mlu": "MLU", "xla": "TPU"}
PACKAGES = (
    "lightning-metalm",
    "torch",
    "lightning",
    "transformers",
    "tokenizers",
    "datasets",
    "peft",
    "bitsandbytes",
    "torch_xla",
    "libtpu",
    "torch_mlu",
)
# A container's limit, under cgroups v2 and v1.
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Device:
    device_type: str
    name: str
    memory: int | None  # In bytes, where the device says.


def installed_versions() -> dict[str, str | None]:
    """Read from the packages' metadata, because importing a mismatched torch_xla can crash the process."""
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def find_devices() -> list[Device]:
    """The CPU first, then every accelerator."""
    devices = [Device("cpu", f"{os.cpu_count()} cores", host_memory())]
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        devices.append(Device("cuda", properties.name, properties.total_memory))
    if torch_mlu_is_installed() and _mlu_problem() is None:
        mlu = mlu_backend()
        for index in range(mlu.device_count()):
            devices.append(Device("mlu", mlu.get_device_name(index), mlu.mem_get_info(index)[1]))
    if chips := count_tpu_chips():
        devices += [Device("xla", "TPU chip", _tpu_memory())] * chips
    return devices


def device_memory(device: torch.device, ranks_per_node: int) -> int | None:
    """The bytes that one rank has on a device that it is already using."""
    if device.type == "cpu":
        return host_memory() // ranks_per_node
    if device.type == "xla":
        return xla_memory().get("bytes_limit")
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return mlu_backend().mem_get_info(device)[1] if device.type == "mlu" else None


def has_bf16(device_type: str) -> bool:
    """Whether this machine's device of that type computes in bfloat16. Older GPUs, such as the T4, only emulate it."""
    if device_type != "cuda" or not torch.cuda.is_available():
        return True
    major, _minor = torch.cuda.get_device_capability()
    return major >= 8


def host_memory() -> int:
    limits = [path.read_text().strip() for path in _MEMORY_LIMITS if os.access(path, os.R_OK)]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def find_problems(versions: Mapping[str, str | None], devices: list[Device]) -> list[str]:
    """Each device that is here and cannot be used, with the remedy."""
    present = {device.device_type for device in devices}
    problems: list[str | None] = []
    if "xla" in present and versions.get("torch_xla") is None:
        problems.append("There is a TPU, but no torch_xla. In a clone of metalm: pip install '.[xla]' 'torch_xla[tpu]'")
    elif "xla" in present and versions.get("libtpu") is None:
        problems.append("There is a TPU, but torch_xla cannot use it without libtpu. Run: pip install 'torch_xla[tpu]'")
    if "cuda" not in present and shutil.which("nvidia-smi"):
        problems.append(
            "There is an NVIDIA driver, but torch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            if torch.backends.cuda.is_built()
            else "There is an NVIDIA driver, but this torch was built without CUDA. Install a CUDA build of torch."
        )
    if torch_mlu_is_installed() or shutil.which("cnmon"):
        problems.append(_mlu_problem())
    return [problem for problem in problems if problem]


def xla_mismatch(versions: Mapping[str, str | None]) -> str | None:
    """Explain why this torch_xla cannot work with this torch, if it cannot."""
    torch_version = versions.get("torch")
    xla_version = versions.get("torch_xla")
    if torch_version is None or xla_version is None:
        return None
    release = ".".join(xla_version.split(".")[:2])
    if torch_version.split(".")[:2] == release.split("."):
        return None
    return (
        f"torch_xla {xla_version} is compiled against torch {release}, but torch is {torch_version}. Importing it "
        "fails with an undefined symbol, and Lightning imports it for every Trainer, on any device. "
        f"Run pip install 'torch=={release}.*', or pip uninstall torch_xla."
    )


def _mlu_problem() -> str | None:
    try:
        mlu_backend()
    except MetalmError as error:
        return str(error)
    return None


def _tpu_memory() -> int | None:
    if not tpu_is_available() or xla_mismatch(installed_versions()):
        return None
    try:
        require_torch_xla()
        return xla_memory().get("bytes_limit")
    except (MetalmError, RuntimeError):
        # A TPU serves one process at a time, and a run may be holding it.
        return None
