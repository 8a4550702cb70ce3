"""Run many jobs in one set of processes, because starting a process costs far more than a tiny fit.

A job is `functools.partial(function, **json_values)`, where the function can be imported and returns plain data and
tensors. Every rank runs every job, in order, in the same folder:

    results = run_jobs(folder, {"ddp": partial(fit, ..., trainer={"accelerator": "cpu", "devices": 2})})
    first_rank, second_rank = results["ddp"]
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.9", reason="sharding needs torch 2.9")
WORKER = ["-m", "tests.distributed.processes"]


def run_jobs(folder, jobs, launcher="lightning", environment=None, status=0):
    """Return, for each job's name, what it returned on each rank. `launcher` is as in `launch`."""
    described = {name: [job.func.__module__, job.func.__name__, job.keywords] for name, job in jobs.items()}
    (folder / "jobs.json").write_text(json.dumps(described, default=str))
    launch(folder, WORKER, launcher, environment, status=status)
    return {
        name: [torch.load(path, weights_only=True) for path in sorted(folder.glob(f"{name}.rank*.pt"))] for name in jobs
    }


def launch(folder, arguments, launcher="lightning", environment=None, timeout=550, status=0):
    """Run `python ARGUMENTS` on loopback, and return the output. Another `status` or a hang fails the test.

    `lightning` starts one process and leaves the rest to the Trainer. `torchrun` starts two ranks on one node. `nodes`
    and `slurm` start two nodes with one rank each, by hand and with srun's variables. A None in `environment`
    unsets that variable.
    """
    port = _free_port()
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"} | (environment or {})
    shared = {name: value for name, value in shared.items() if value is not None}
    shared["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), shared.get("PYTHONPATH")]))
    if launcher == "torchrun":
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        arguments = ["-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *arguments]
    per_process = {
        "lightning": [{}],
        "torchrun": [{}],
        "nodes": [{"NODE_RANK": str(node)} for node in range(2)],
        "slurm": [_srun_variables(node) for node in range(2)],
    }[launcher]
    log = folder / "output.log"
    with log.open("w") as output:
        options = {"cwd": folder, "stdout": output, "stderr": subprocess.STDOUT, "start_new_session": True}
        processes = [subprocess.Popen([sys.executable, *arguments], env=shared | own, **options) for own in per_process]
        codes = _wait(processes, timeout)
    assert codes == [status] * len(processes), f"Exit codes {codes} (None: still running)\n{log.read_text()[-6000:]}"
    return log.read_text()


def _wait(processes, timeout):
    deadline = time.monotonic() + timeout
    try:
        while True:
            codes = [process.poll() for process in processes]
            if None not in codes or any(codes) or time.monotonic() > deadline:
                return codes
            time.sleep(0.1)
    finally:
        # Each leads a group of its own, which holds the ranks that it started.
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def _srun_variables(node):
    job = {"JOB_ID": 1, "JOB_NAME": "fit", "NODELIST": "127.0.0.1", "NNODES": 2, "NTASKS": 2, "NTASKS_PER_NODE": 1}
    task = {"STEP_NUM_TASKS": 2, "NODEID": node, "PROCID": node, "LOCALID": 0}
    return {f"SLURM_{name}": str(value) for name, value in (job | task).items()}


def _work():
    for name, (module, function, keywords) in json.loads(Path("jobs.json").read_text()).items():
        print(f"Job {name}", flush=True)
        result = getattr(importlib.import_module(module), function)(**keywords)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        torch.save(result, f"{name}.rank{rank}.pt")
    if torch.distributed.is_initialized():
        # Rank 0 must not exit before the others have written their results.
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _work()
