"""Stand-ins for SLURM's commands, and for what sbatch and srun do with the manual's job files."""

import os
import re
import socket
import subprocess
from functools import partial
from pathlib import Path

from tests.faults.processes import Child

_MANUAL = Path(__file__).parents[2] / "docs/clusters.md"


def variables(task=0, tasks=1):
    """Those that srun gives one of a step's tasks."""
    shared = {"NTASKS": tasks, "STEP_NUM_TASKS": tasks, "NTASKS_PER_NODE": tasks, "NNODES": 1, "NODEID": 0}
    own = {"PROCID": task, "LOCALID": task, "JOB_ID": 7, "JOB_NAME": "job", "NODELIST": "127.0.0.1"}
    return {f"SLURM_{name}": str(value) for name, value in (shared | own).items()}


def install(monkeypatch, state="RUNNING None", scontrol='echo "$@" >> scontrol.log'):
    """`state` is the job's state and reason. srun only prints its command, which `sbatch` then starts."""
    Path("bin").mkdir(exist_ok=True)
    for name, line in {"scontrol": scontrol, "squeue": f"echo {state}", "srun": 'printf "%s\\n" "$@"'}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{line}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")


def requests():
    return Path("scontrol.log").read_text().splitlines() if Path("scontrol.log").exists() else []


def sbatch(name, command):
    """Start the manual's job of this name. Each task calls `command` with metalm's arguments."""
    scripts = re.findall(r"```sbatch\n(.*?)```", _MANUAL.read_text(), re.DOTALL)
    (script,) = (script for script in scripts if f"--job-name={name}\n" in script)
    options = dict(re.findall(r"#SBATCH --([\w-]+)=(.*)", script))
    assert options["signal"].startswith("USR1@")
    tasks = int(options["ntasks-per-node"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        jobs = [{"MASTER_PORT": str(listener.getsockname()[1]), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}]
    if "array" in options:
        first, last = map(int, options["array"].split("-"))
        array = {"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_COUNT": str(last - first + 1)}
        jobs = [array | {"SLURM_ARRAY_TASK_ID": str(index)} for index in range(first, last + 1)]
    children = []
    for job in jobs:
        environment = os.environ | job | variables(0, tasks)
        program, *arguments = subprocess.check_output(["bash", "-c", script], env=environment, text=True).splitlines()
        assert program == "metalm"
        children += [Child(partial(command, arguments), job | variables(task, tasks)) for task in range(tasks)]
    return children
