"""Agree with torchrun and SLURM on the number of processes.

Lightning does not compare them when it is set to one device, so each process would train alone on all the data and
write over the others' files.
"""

import os

from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from datamodules.errors import MetalmError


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
