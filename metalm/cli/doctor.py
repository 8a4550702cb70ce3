"""The `metalm doctor` command."""

import dataclasses
import shutil
from collections import Counter
from collections.abc import Sequence
from typing import Any

from datamodules.errors import MetalmError
from metalm.doctor import environment
from metalm.doctor.environment import GIB, LABELS


def doctor(
    config: str | None = None,
    device_memory_gb: float | None = None,
    *,
    host_memory_gb: float | None = None,
    disk_gb: float | None = None,
    bf16: bool | None = None,
    predict: bool = False,
    overrides: Sequence[str] = (),
) -> None:
    """List versions and devices, and estimate whether a config fits in memory and on disk. No weights are loaded.

    Args:
        config: A YAML file or a recipe's name, to estimate the needs of.
        device_memory_gb: The memory of one device, such as 16. Without it, the sizes are those of this machine.
        host_memory_gb: The memory of the host, such as 12.
        disk_gb: The free disk.
        bf16: Whether the device computes in bfloat16. A T4 does not.
        predict: Estimate prediction instead of training.
        overrides: Changes to the config. The command takes them as `metalm fit` does: --model.lora.rank=8.
    """
    sizes = {"device_memory_gb": device_memory_gb, "host_memory_gb": host_memory_gb, "disk_gb": disk_gb}
    for name, size in sizes.items():
        if size is not None and (config is None or not size > 0):
            raise MetalmError(f"--{name} takes a size above 0, and needs --config to say what should fit.")
    if config is None and (predict or overrides):
        raise MetalmError("There is nothing to estimate. Give --config.")
    versions = environment.installed_versions()
    print("Versions")
    for package, version in versions.items():
        print(f"  {package:<18}{version or 'not installed'}")
    # Said before the rest is imported, which such a torch_xla can break.
    mismatch = environment.xla_mismatch(versions)
    if mismatch:
        print(f"\nProblem: {mismatch}", flush=True)

    devices = environment.find_devices()
    print("\nDevices")
    for device, count in Counter(devices).items():
        memory = "" if device.memory is None else f", {device.memory / GIB:.1f} GB"
        multiple = f"{count} x " if count > 1 else ""
        print(f"  {LABELS[device.device_type]}  {multiple}{device.name}{memory}")
    problems = environment.find_problems(versions, devices)
    for problem in problems:
        print(f"\nProblem: {problem}")
    if not problems and not mismatch:
        print("\nNo problems found with the installation.")
    if config is None:
        return

    # Imported here so that a broken transformers or Lightning does not stop the list of versions.
    from metalm.doctor.advice import Machine, needs, verdict
    from metalm.doctor.workload import from_config
    from metalm.run_config import load_config

    visible = Counter(device.device_type for device in devices)
    settings = load_config(config, overrides).as_dict()
    if device_memory_gb and host_memory_gb and settings["trainer"]["accelerator"] == "auto" and set(visible) == {"cpu"}:
        # Separate sizes for a device and its host describe some other machine, which has an accelerator.
        settings["trainer"]["accelerator"] = "gpu"
    workload = from_config(settings, visible, predict)
    known = {} if device_memory_gb else _this_machine(devices, workload.device_type, workload.devices)
    known |= {name.removesuffix("_gb"): size * GIB for name, size in sizes.items() if size}
    if bf16 is not None:
        known["has_bf16"] = bf16
    workload = dataclasses.replace(workload, device_memory=known.get("device_memory"))
    print("", *needs(workload), sep="\n")
    if "device_memory" not in known:
        print(f"No {LABELS[workload.device_type]} here says how much memory it has. Pass --device_memory_gb.")
        return
    if workload.device_type == "cpu" and host_memory_gb:
        known["device_memory"] = min(known["device_memory"], known["host_memory"] / workload.devices)
    print(*verdict(workload, Machine(**known)), sep="\n")


def _this_machine(devices: list[environment.Device], device_type: str, count: int) -> dict[str, Any]:
    sizes = [device.memory for device in devices if device.device_type == device_type and device.memory]
    if not sizes:
        return {}
    return {
        "device_memory": min(sizes) / (count if device_type == "cpu" else 1),
        "host_memory": environment.host_memory(),
        "disk": shutil.disk_usage(".").free,
        "has_bf16": environment.has_bf16(device_type),
    }
