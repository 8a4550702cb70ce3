"""Say what a workload needs, whether a machine has it, and what to change if not."""

from collections.abc import Iterator, Mapping

from lightning_modules.settings import QUANTIZATIONS
from metalm.doctor.advice import USABLE, Machine, advice, fits, smaller_run
from metalm.doctor.environment import LABELS
from metalm.doctor.host import disk_needed, host_memory_needed, may_be_pickled
from metalm.doctor.memory import GIB, Estimator
from metalm.doctor.workload import Workload


def needs(workload: Workload, estimator: Estimator) -> Iterator[str]:
    estimate = estimator(workload)
    skeleton = estimator.skeleton(workload)
    label = LABELS[workload.device_type]
    holder = "CPU process" if label == "CPU" else label
    trained = sum(weight.numel() for weight in skeleton.weights if weight.requires_grad)
    use = "predicting" if workload.predicts else f"{trained / 1e6:,.1f}M trained"
    yield (
        f"Memory per {holder}: {skeleton.weight_count / 1e6:,.1f}M weights in "
        f"{workload.weights_dtype}, {use}, {workload.batch_size} x {workload.seq_len} tokens, {workload.precision}"
    )
    yield estimate.table()
    if not skeleton.is_traced:
        yield "This model cannot be run without data, so its activations are a rough guess."
    yield f"Host memory: {_listed(host_memory_needed(workload, estimator))}"
    yield f"Disk: {_listed(disk_needed(workload, estimator))}"


def verdict(workload: Workload, machine: Machine, estimator: Estimator) -> Iterator[str]:
    yield from _refusals(workload, machine)
    if fits(workload, machine, estimator):
        yield f"It should fit in {machine.device_memory / GIB:.1f} GB."
    else:
        if estimator(workload).total > USABLE * machine.device_memory:
            yield f"It will not fit in {machine.device_memory / GIB:.1f} GB, of which {USABLE:.0%} can be counted on."
        if workload.device_type != "cpu" and not machine.has_host_memory_for(workload, estimator):
            yield f"It will not fit in the host's {machine.host_memory / GIB:.1f} GB."
            if may_be_pickled(workload):
                yield "Pickled weights are read whole. Name a copy in safetensors, and leave out model.allow_pickle."
        yield advice(workload, machine, estimator)
        # The checks below are for the advised settings, if there are any.
        workload = smaller_run(workload, machine, estimator) or workload
    if host_memory_needed(workload, estimator).get("exporting", 0) > USABLE * machine.host_memory:
        yield f"Exporting will not fit in the host's {machine.host_memory / GIB:.1f} GB. Do that elsewhere."
    yield from _disk_verdict(workload, machine, estimator)
    if faster := _faster_settings(workload, machine):
        yield f"For speed on a GPU, add {' '.join(faster)}"


def _faster_settings(workload: Workload, machine: Machine) -> list[str]:
    if workload.device_type != "cuda" or workload.predicts:
        return []
    settings = []
    if workload.precision == "32-true" and machine.has_bf16:
        settings.append("--trainer.precision=bf16-mixed")
    elif workload.precision == "32-true" and "t5" not in workload.model_config.model_type:
        settings.append("--trainer.precision=16-mixed")
    if not workload.compile and workload.weights_dtype not in QUANTIZATIONS:
        settings.append("--model.compile=true")
    return settings


def _refusals(workload: Workload, machine: Machine) -> Iterator[str]:
    if not machine.has_bf16 and ("bf16" in workload.precision or workload.weights_dtype == "bfloat16"):
        yield "Problem: this device has no bfloat16. Set trainer.precision=32-true, and model.weights_dtype to another."
    if workload.precision.startswith("16") and "t5" in workload.model_config.model_type:
        yield "Problem: T5 overflows in fp16, so this precision is refused. Set trainer.precision=32-true."
    if workload.weights_dtype in QUANTIZATIONS and not (workload.lora or workload.predicts):
        yield "Problem: quantised weights are frozen. Set model.lora.rank=8, or ask about --predict=true."


def _disk_verdict(workload: Workload, machine: Machine, estimator: Estimator) -> Iterator[str]:
    needed = disk_needed(workload, estimator)
    if sum(needed.values()) <= machine.disk:
        return
    yield f"The run needs {sum(needed.values()) / GIB:.1f} GB of disk, and there are {machine.disk / GIB:.1f}."
    if workload.lora and workload.save_frozen_weights and workload.weights_dtype not in QUANTIZATIONS:
        yield "--model.save_frozen_weights=false would leave only the adapters in each checkpoint."


def _listed(sizes: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {size / GIB:.2f} GB" for name, size in sizes.items())
