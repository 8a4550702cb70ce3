"""Say what a run needs, whether a machine has it, and which settings would make it fit."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning import LightningModule, Trainer

from lightning_modules.causal_lm import CausalLM
from lightning_modules.settings import QUANTIZATIONS, Lora
from metalm.doctor.environment import GIB, LABELS, device_memory, has_bf16
from metalm.doctor.memory import (
    DEVICES_PER_NODE,
    disk_needed,
    estimate_memory,
    host_memory_needed,
    may_be_pickled,
    state_bytes,
)
from metalm.doctor.skeleton import skeleton_of
from metalm.doctor.workload import Workload, from_config, from_trainer

# Allocators fragment, so the last of a device's memory cannot be counted on.
USABLE = 0.9
_SHORTEST_SEQ_LEN = 128
_MOST_DEVICES = 256
_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
_GENERAL_ADVICE = (
    "Lower data.batch_size and raise trainer.accumulate_grad_batches to match, or set "
    "model.activation_checkpointing=true, model.optimizer=adafactor or model.lora.rank=8."
)


@dataclass(frozen=True)
class Machine:
    """Sizes in bytes. One that is not known is infinite."""

    device_memory: float
    host_memory: float = math.inf
    disk: float = math.inf
    has_bf16: bool = True

    def device_holds(self, workload: Workload) -> bool:
        # The state alone often settles it, and needs no trace.
        return all(
            estimate(workload).total <= USABLE * self.device_memory for estimate in (state_bytes, estimate_memory)
        )

    def host_holds(self, workload: Workload) -> bool:
        return workload.device_type == "cpu" or host_memory_needed(workload)["running"] <= USABLE * self.host_memory


def runs_per_device(config: Mapping[str, Any], device_memory: float) -> int:
    """How many runs of a config, given as nested dicts, fit side by side in so many bytes. It may be none."""
    workload = replace(from_config(config, {}), device_memory=device_memory)
    return int(USABLE * device_memory // estimate_memory(workload).total)


def needs(workload: Workload) -> Iterator[str]:
    table = estimate_memory(workload).table()
    skeleton = skeleton_of(workload)
    holder = "CPU process" if workload.device_type == "cpu" else LABELS[workload.device_type]
    use = "predicting" if workload.predicts else f"{sum(map(torch.numel, skeleton.trained)) / 1e6:,.1f}M trained"
    yield (
        f"Memory per {holder}: {skeleton.weight_count / 1e6:,.1f}M weights in "
        f"{workload.weights_dtype}, {use}, {workload.batch_size} x {workload.seq_len} tokens, {workload.precision}"
    )
    yield table
    if not skeleton.is_traced:
        yield "This model cannot be run without data, so its activations are a rough guess."
    for title, sizes in (("Host memory", host_memory_needed(workload)), ("Disk", disk_needed(workload))):
        yield f"{title}: " + ", ".join(f"{name} {size / GIB:.2f} GB" for name, size in sizes.items())


def verdict(workload: Workload, machine: Machine) -> Iterator[str]:
    is_t5 = "t5" in workload.model_config.model_type
    if not machine.has_bf16 and ("bf16" in workload.precision or workload.weights_dtype == "bfloat16"):
        yield "Problem: this device has no bfloat16. Set trainer.precision=32-true, and model.weights_dtype to another."
    if workload.precision.startswith("16") and is_t5:
        yield "Problem: T5 overflows in fp16, so this precision is refused. Set trainer.precision=32-true."
    if workload.is_quantized and not (workload.lora or workload.predicts):
        yield "Problem: quantised weights are frozen. Set model.lora.rank=8, or ask about --predict=true."

    if not machine.device_holds(workload):
        yield f"It will not fit in {machine.device_memory / GIB:.1f} GB, of which {USABLE:.0%} can be counted on."
    if not machine.host_holds(workload):
        yield f"It will not fit in the host's {machine.host_memory / GIB:.1f} GB."
        if may_be_pickled(workload):
            yield "Pickled weights are read whole. Name a copy in safetensors, and leave out model.allow_pickle."
    if machine.device_holds(workload) and machine.host_holds(workload):
        yield f"It should fit in {machine.device_memory / GIB:.1f} GB."
    else:
        yield from _advice(workload, machine)
        workload = smaller_run(workload, machine) or workload  # The checks below are for the advised settings.

    if host_memory_needed(workload).get("exporting", 0) > USABLE * machine.host_memory:
        yield f"Exporting will not fit in the host's {machine.host_memory / GIB:.1f} GB. Do that elsewhere."
    if (disk := sum(disk_needed(workload).values())) > machine.disk:
        yield f"The run needs {disk / GIB:.1f} GB of disk, and there are {machine.disk / GIB:.1f}."
        if workload.lora and workload.save_frozen_weights and not workload.is_quantized:
            yield "--model.save_frozen_weights=false would leave only the adapters in each checkpoint."

    faster = []
    if workload.precision == "32-true" and (machine.has_bf16 or not is_t5):
        faster.append(f"--trainer.precision={'bf16' if machine.has_bf16 else '16'}-mixed")
    # Only a causal model's batches have one shape. T5 was seen to compile for longer than it trained.
    if workload.auto_class == CausalLM.auto_class and not workload.compile and not workload.is_quantized:
        faster.append("--model.compile=true")
    if faster and workload.device_type == "cuda" and not workload.predicts:
        yield f"For speed on a GPU, add {' '.join(faster)}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device, or the host, refused an allocation. Each backend has its own way to say so."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if type(error) not in (RuntimeError, ValueError, getattr(torch, "AcceleratorError", None)):  # Older torch lacks it.
        return False
    return "RESOURCE_EXHAUSTED" in str(error) or any(message in str(error).lower() for message in _MESSAGES)


def out_of_memory_advice(trainer: Trainer, module: LightningModule) -> str:
    """What `metalm doctor` would say of this run. It never raises, because it is called in place of an error."""
    device = trainer.strategy.root_device
    try:
        capacity: float | None = device_memory(device, trainer.num_devices)
        workload = replace(from_trainer(trainer, module), device_memory=capacity)
        estimate = estimate_memory(workload)
        work = "Predicting" if workload.predicts else "Training"
        lines = [f"{device} ran out of memory. {work} needs about this much on each device:", estimate.table()]
        if capacity is None or estimate.total <= USABLE * capacity:
            if capacity is not None:
                lines.append(f"That should fit in {capacity / GIB:.1f} GB, so check for other processes that use it.")
            # The run has just failed, so advise as if only 80% of the estimate were usable.
            capacity = 0.8 * estimate.total / USABLE
        return "\n".join([*lines, *_advice(workload, Machine(capacity, has_bf16=has_bf16(device.type)))])
    except Exception:
        return f"{device} ran out of memory. {_GENERAL_ADVICE}"


def _advice(workload: Workload, machine: Machine) -> Iterator[str]:
    """For a workload that does not fit the machine: what would, on these devices and on more."""
    here = smaller_run(workload, machine)
    options = {"These settings would fit": here}
    if here is None:
        yield f"No settings make this model fit in {machine.device_memory / GIB:.1f} GB on these devices."
        options["The fewest devices that would do"] = _on_more_devices(workload, machine, drastic=True)
    # More devices are worth naming only where they spare a change to what is learned.
    if not any(option and _learning(option) == _learning(workload) for option in options.values()):
        title = "With more devices, and no change to the model or its training"
        options[title] = _on_more_devices(workload, machine, drastic=False)
    for title, option in options.items():
        if option is not None:
            yield f"{title} (about {option.devices} x {estimate_memory(option).total / GIB:.1f} GB):"
            yield f"  {flags(workload, option)}"
    if not any(options.values()):
        yield "Choose a smaller model."


def _learning(workload: Workload) -> tuple[object, ...]:
    return workload.optimizer, workload.lora, workload.seq_len, workload.is_quantized


def smaller_run(workload: Workload, machine: Machine) -> Workload | None:
    """The mildest change that fits the same devices. Rows get shorter only when nothing else helps."""
    fitting = next(_fitting_variants(workload, machine, drastic=True), None)
    if fitting is not None or workload.seq_len // 2 < _SHORTEST_SEQ_LEN:
        return fitting
    return smaller_run(replace(workload, seq_len=workload.seq_len // 2), machine)


def _on_more_devices(workload: Workload, machine: Machine, drastic: bool) -> Workload | None:
    """The fewest devices, in powers of two, that the run fits when it is sharded."""
    # CPU ranks share one memory, and neither MLUs nor quantised weights can be sharded.
    if workload.device_type in ("cpu", "mlu") or workload.is_quantized:
        return None
    most = DEVICES_PER_NODE if workload.device_type == "xla" else _MOST_DEVICES  # XLA runs on one host.
    counts = (2**power for power in range(workload.devices.bit_length(), most.bit_length()))
    wider = (replace(workload, devices=count, sharded=True) for count in counts)
    machine = replace(machine, host_memory=math.inf)  # It would be another host.
    return next((variant for run in wider for variant in _fitting_variants(run, machine, drastic)), None)


def _fitting_variants(workload: Workload, machine: Machine, drastic: bool) -> Iterator[Workload]:
    """Mildest first. Only the `drastic` changes alter the model or what it learns."""
    # Every combination of the mild changes. The chunked loss has no drawback, so all have it.
    mild: list[dict[str, Any]] = [{"loss": "chunked"}]
    if workload.devices > 1 and not workload.sharded and workload.device_type != "mlu":
        mild += [change | {"sharded": True} for change in mild]
    if not workload.activation_checkpointing and not workload.predicts:
        mild += [change | {"activation_checkpointing": True} for change in mild]
    # Divisors only, so that accumulation restores the same rows per step.
    divisors = [number for number in range(1, workload.batch_size + 1) if workload.batch_size % number == 0]
    changes = [{}, *_drastic_changes(workload, machine)] if drastic else [{}]
    for change, mild_change, divisor in itertools.product(changes, mild, divisors):
        variant = replace(
            workload,
            batch_size=workload.batch_size // divisor,
            accumulate_grad_batches=workload.accumulate_grad_batches * (1 if workload.predicts else divisor),
            **change | mild_change,
        )
        if (
            not (variant.sharded and variant.is_quantized)
            and machine.host_holds(variant)
            and machine.device_holds(variant)
        ):
            yield variant


def _drastic_changes(workload: Workload, machine: Machine) -> list[dict[str, Any]]:
    dtypes = ["bfloat16"] if machine.has_bf16 else []
    if workload.device_type in ("cpu", "cuda") and workload.precision not in ("bf16-true", "16-true"):
        dtypes += QUANTIZATIONS
    if workload.predicts:
        return [{"weights_dtype": dtype} for dtype in dtypes]
    if workload.is_new:  # Nothing of it can be frozen.
        return [{"optimizer": "adafactor"}]
    lora = workload.lora or Lora()
    return [{"optimizer": "adafactor"}, {"lora": lora}, *({"lora": lora, "weights_dtype": dtype} for dtype in dtypes)]


def flags(before: Workload, after: Workload) -> str:
    """The command-line overrides that turn one workload into the other."""
    per_node = min(after.devices, DEVICES_PER_NODE)
    settings = {
        "batch_size": f"--data.batch_size={after.batch_size}",
        "accumulate_grad_batches": f"--trainer.accumulate_grad_batches={after.accumulate_grad_batches}",
        "loss": "--model.loss=chunked",
        "activation_checkpointing": "--model.activation_checkpointing=true",
        "sharded": "--trainer.strategy=fsdp",
        "devices": f"--trainer.devices={per_node} --trainer.num_nodes={after.devices // per_node}",
        "optimizer": f"--model.optimizer={after.optimizer}",
        "lora": f"--model.lora.rank={after.lora.rank if after.lora else None}",
        "weights_dtype": f"--model.weights_dtype={after.weights_dtype}",
        "seq_len": f"--data.seq_len={after.seq_len}",
    }
    return " ".join(flag for name, flag in settings.items() if getattr(before, name) != getattr(after, name))
