"""Agree with torchrun and SLURM on the number of processes.

Lightning does not compare them when it is set to one device, so each process would train alone on all the data and
write over the others' files.
"""

import contextlib
import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities import rank_zero_only

from datamodules.errors import MetalmError

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_LAUNCHER_PREFIXES = ("SLURM_", "TORCHELASTIC_", "MASTER_", "PMI_", "PMIX_", "OMPI_COMM_")


@dataclass(frozen=True)
class LaunchedProcess:
    """This process among those that a launcher started."""

    index: int = 0
    count: int = 1
    local_index: int = 0
    local_count: int = 1  # How many of them see this one's devices.


def launched_process() -> LaunchedProcess:
    if TorchElasticEnvironment.detect():
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return LaunchedProcess(*(int(os.environ[name]) for name in names))
    if not _inside_srun():
        return LaunchedProcess()
    index, tasks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    if "SLURM_GPUS_PER_TASK" in os.environ:
        return LaunchedProcess(index, tasks)
    return LaunchedProcess(index, tasks, int(os.environ["SLURM_LOCALID"]), math.ceil(tasks / launched_nodes()))


@contextlib.contextmanager
def without_launcher() -> Iterator[None]:
    """Hide the launcher's variables, so that Lightning takes this process and its children for no rank of a run."""
    names = [name for name in os.environ if name in _RANK_VARIABLES or name.startswith(_LAUNCHER_PREFIXES)]
    hidden = {name: os.environ.pop(name) for name in names}
    warnings.filterwarnings("ignore", "The `srun` command is available")  # Lightning's hint that it was not used.
    rank = rank_zero_only.rank  # type: ignore[attr-defined]
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    try:
        yield
    finally:
        os.environ.update(hidden)
        rank_zero_only.rank = rank  # type: ignore[attr-defined]


def launched_per_node(device_type: str, num_nodes: int) -> int | None:
    """How many processes a launcher started on this node, where that is what `devices=auto` should mean."""
    if TorchElasticEnvironment.detect():
        return int(os.environ["LOCAL_WORLD_SIZE"])
    # SLURM hands out accelerators apart from tasks, and one that is left without a task should be an error.
    if device_type == "cpu" and _inside_srun():
        return max(1, int(os.environ["SLURM_NTASKS"]) // num_nodes)
    return None


def launched_nodes() -> int:
    """How many nodes a launcher started processes on. 0 without a launcher."""
    if TorchElasticEnvironment.detect():
        return int(os.environ["WORLD_SIZE"]) // int(os.environ["LOCAL_WORLD_SIZE"])
    return int(os.environ.get("SLURM_NNODES", 1)) if _inside_srun() else 0


def check_process_count(devices: int, num_nodes: int) -> None:
    """Refuse a Trainer whose ranks are not the processes that the launcher started."""
    wanted = devices * num_nodes
    settings = f"trainer.devices={devices} and trainer.num_nodes={num_nodes} make {wanted}"
    if TorchElasticEnvironment.detect():
        started = int(os.environ["WORLD_SIZE"])
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        if started != wanted:
            raise MetalmError(
                f"torchrun started {started} processes, but {settings}. "
                f"Set trainer.devices={per_node} and trainer.num_nodes={started // per_node}."
            )
    elif SLURMEnvironment.detect() and (wanted > 1 or _inside_srun()):
        tasks = int(os.environ["SLURM_NTASKS"])
        if tasks != wanted:
            raise MetalmError(
                f"The SLURM job has {tasks} task(s), but {settings}. Start one task per device, with "
                f"srun --nodes={num_nodes} --ntasks-per-node={devices}, or change the two settings."
            )


def _inside_srun() -> bool:
    # A batch script sees SLURM_NTASKS too, and may well run a single process of its own.
    return SLURMEnvironment.detect() and "SLURM_STEP_NUM_TASKS" in os.environ
