"""The `metalm doctor` command."""

from collections import Counter

from datamodules.errors import MetalmError
from metalm.doctor import environment

_LABELS = {"cpu": "CPU", "cuda": "GPU", "mlu": "MLU", "xla": "TPU"}
_GIB = 2**30


def doctor(config: str | None = None, device_memory_gb: float | None = None) -> None:
    """List versions and devices, and estimate whether a config fits in memory. No weights are loaded.

    Args:
        config: A YAML file or a recipe's name, to estimate the memory of.
        device_memory_gb: The memory of one device, such as 16. The default is that of the device found here.
    """
    if device_memory_gb is not None and (config is None or not device_memory_gb > 0):
        raise MetalmError("--device_memory_gb takes a size above 0, and needs --config to say what should fit.")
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
        memory = "" if device.memory is None else f", {device.memory / _GIB:.1f} GB"
        print(f"  {_LABELS[device.device_type]}  {f'{count} x ' if count > 1 else ''}{device.name}{memory}")
    problems = environment.find_problems(versions, devices)
    for problem in problems:
        print(f"\nProblem: {problem}")
    if not problems and not mismatch:
        print("\nNo problems found with the installation.")
    if config is not None:
        print(f"\n{_memory_report(config, devices, device_memory_gb)}")


def _memory_report(config: str, devices: list[environment.Device], device_memory_gb: float | None) -> str:
    # Imported here so that a broken transformers or Lightning does not stop the list of versions.
    from metalm.doctor.advice import USABLE, advice
    from metalm.doctor.memory import Estimator
    from metalm.doctor.workload import from_config
    from metalm.run_config.parser import load_config

    workload = from_config(load_config(config).as_dict(), Counter(device.device_type for device in devices))
    estimator = Estimator()
    estimate, skeleton = estimator(workload), estimator.skeleton(workload)
    weights = sum(weight.numel() for weight in skeleton.weights)
    trained = sum(weight.numel() for weight in skeleton.weights if weight.requires_grad)
    label = _LABELS[workload.device_type]
    lines = [
        f"Memory per {label}{' process' if label == 'CPU' else ''}: {weights / 1e6:,.1f}M weights, "
        f"{trained / 1e6:,.1f}M trained, {workload.batch_size} x {workload.seq_len} tokens, {workload.precision}",
        estimate.table(),
    ]
    if not skeleton.is_traced:
        lines.append("This model cannot be run without data, so its activations are a rough guess.")

    found = [device.memory for device in devices if device.device_type == workload.device_type and device.memory]
    if device_memory_gb is not None:
        capacity = device_memory_gb * _GIB
    elif found:
        capacity = min(found) / (workload.devices if workload.device_type == "cpu" else 1)
    else:
        return "\n".join([*lines, f"No {label} here says how much memory it has. Pass --device_memory_gb."])
    if estimate.total <= USABLE * capacity:
        return "\n".join([*lines, f"It should fit in {capacity / _GIB:.1f} GB."])
    verdict = f"It will not fit in {capacity / _GIB:.1f} GB, of which {USABLE:.0%} can be counted on."
    return "\n".join([*lines, verdict, advice(workload, capacity, estimator)])
