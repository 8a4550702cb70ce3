"""Name the settings that would make a run fit in its machine's memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning import LightningModule, Trainer

from lightning_modules.settings import QUANTIZATIONS, Lora
from metalm.doctor.environment import device_memory, has_bf16
from metalm.doctor.host import DEVICES_PER_NODE, host_memory_needed
from metalm.doctor.memory import GIB, Estimator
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

    def has_host_memory_for(self, workload: Workload, estimator: Estimator) -> bool:
        if workload.device_type == "cpu" or self.host_memory == math.inf:
            return True
        return host_memory_needed(workload, estimator)["running"] <= USABLE * self.host_memory


def fits(workload: Workload, machine: Machine, estimator: Estimator) -> bool:
    if not machine.has_host_memory_for(workload, estimator):
        return False
    return estimator(workload).total <= USABLE * machine.device_memory


def runs_per_device(config: Mapping[str, Any], device_memory: float) -> int:
    """How many runs of a config, given as nested dicts, fit side by side in so many bytes. It may be none."""
    return int(USABLE * device_memory // Estimator()(from_config(config, {})).total)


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
        workload = from_trainer(trainer, module)
        estimator = Estimator()
        estimate = estimator(workload)
        capacity: float | None = device_memory(device, trainer.num_devices)
        work = "Predicting" if workload.predicts else "Training"
        lines = [f"{device} ran out of memory. {work} needs about this much on each device:", estimate.table()]
        if capacity is None or estimate.total <= USABLE * capacity:
            if capacity is not None:
                lines.append(f"That should fit in {capacity / GIB:.1f} GB, so check for other processes that use it.")
            # The run has just failed, so advise as if only 80% of the estimate were usable.
            capacity = 0.8 * estimate.total / USABLE
        machine = Machine(capacity, has_bf16=has_bf16(device.type))
        lines.append(advice(workload, machine, estimator))
        return "\n".join(lines)
    except Exception:
        return f"{device} ran out of memory. {_GENERAL_ADVICE}"


def advice(workload: Workload, machine: Machine, estimator: Estimator) -> str:
    """For a workload that does not fit the machine: what would, on these devices and on more."""
    here = smaller_run(workload, machine, estimator)
    options = {"These settings would fit": here}
    if here is None:
        options["The fewest devices that would do"] = on_more_devices(workload, machine, estimator, drastic=True)
    # More devices are worth naming only where they spare a change to what is learned.
    if not any(option and _learns_the_same(option, workload) for option in options.values()):
        title = "With more devices, and no change to the model or its training"
        options[title] = on_more_devices(workload, machine, estimator, drastic=False)
    lines = []
    if here is None:
        lines.append(f"No settings make this model fit in {machine.device_memory / GIB:.1f} GB on these devices.")
    for title, option in options.items():
        if option is not None:
            size = f"{option.devices} x {estimator(option).total / GIB:.1f} GB"
            lines += [f"{title} (about {size}):", f"  {flags(workload, option)}"]
    if not any(options.values()):
        lines.append("Choose a smaller model.")
    return "\n".join(lines)


def smaller_run(workload: Workload, machine: Machine, estimator: Estimator) -> Workload | None:
    """The mildest change that fits the same devices. Rows get shorter only when nothing else helps."""
    seq_len = workload.seq_len
    while True:
        variants = _variants(replace(workload, seq_len=seq_len), machine, drastic=True)
        fitting = _first_that_fits(variants, machine, estimator)
        seq_len //= 2
        if fitting is not None or seq_len < _SHORTEST_SEQ_LEN:
            return fitting


def on_more_devices(workload: Workload, machine: Machine, estimator: Estimator, drastic: bool) -> Workload | None:
    """The fewest devices, in powers of two, that the run fits when it is sharded."""
    # CPU ranks share one memory, and neither MLUs nor quantised weights can be sharded.
    if workload.device_type in ("cpu", "mlu") or workload.weights_dtype in QUANTIZATIONS:
        return None
    most = DEVICES_PER_NODE if workload.device_type == "xla" else _MOST_DEVICES  # XLA runs on one host.
    counts = (2**power for power in range(workload.devices.bit_length(), most.bit_length()))
    wider = (replace(workload, devices=count, sharded=True) for count in counts)
    machine = replace(machine, host_memory=math.inf)  # It would be another host.
    variants = (variant for run in wider for variant in _variants(run, machine, drastic))
    return _first_that_fits(variants, machine, estimator)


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


def _learns_the_same(one: Workload, other: Workload) -> bool:
    return (
        one.optimizer == other.optimizer
        and one.lora == other.lora
        and one.seq_len == other.seq_len
        and (one.weights_dtype in QUANTIZATIONS) == (other.weights_dtype in QUANTIZATIONS)
    )


def _variants(workload: Workload, machine: Machine, drastic: bool) -> Iterator[Workload]:
    """Mildest first. Only the `drastic` changes alter the model or what it learns."""
    if workload.loss == "full":
        workload = replace(workload, loss="chunked")
    # Every combination of the mild changes, starting with none.
    mild_changes: list[dict[str, Any]] = [{}]
    if workload.devices > 1 and not workload.sharded and workload.device_type != "mlu":
        mild_changes.append({"sharded": True})
    if not workload.activation_checkpointing and not workload.predicts:
        mild_changes += [change | {"activation_checkpointing": True} for change in mild_changes]
    drastic_changes: list[dict[str, Any]] = [{}]
    if drastic:
        drastic_changes += _drastic_changes(workload, machine)
    for drastic_change in drastic_changes:
        for mild_change in mild_changes:
            variant = replace(workload, **drastic_change, **mild_change)
            if not (variant.sharded and variant.weights_dtype in QUANTIZATIONS):
                yield variant


def _drastic_changes(workload: Workload, machine: Machine) -> list[dict[str, Any]]:
    dtypes = ["bfloat16"] if machine.has_bf16 else []
    if workload.device_type in ("cpu", "cuda") and workload.precision not in ("bf16-true", "16-true"):
        dtypes += QUANTIZATIONS
    if workload.predicts:
        return [{"weights_dtype": dtype} for dtype in dtypes]
    lora = workload.lora or Lora()
    return [{"optimizer": "adafactor"}, {"lora": lora}, *({"lora": lora, "weights_dtype": dtype} for dtype in dtypes)]


def _first_that_fits(variants: Iterator[Workload], machine: Machine, estimator: Estimator) -> Workload | None:
    for variant in variants:
        if estimator.floor(variant) > USABLE * machine.device_memory:
            continue
        if not machine.has_host_memory_for(variant, estimator):
            continue
        # Divisors only, so that accumulation restores the same rows per step.
        divisors = [number for number in range(1, variant.batch_size + 1) if variant.batch_size % number == 0]
        for divisor in divisors:
            batch_size = variant.batch_size // divisor
            accumulation = variant.accumulate_grad_batches
            if not variant.predicts:
                accumulation *= divisor
            candidate = replace(variant, batch_size=batch_size, accumulate_grad_batches=accumulation)
            if fits(candidate, machine, estimator):
                return candidate
    return None
