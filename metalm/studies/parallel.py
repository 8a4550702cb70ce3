"""Run an experiment's runs side by side, on this machine or on a Dask cluster.

Each run gets a process of its own. Runs that shared one would share its random generators and its signals.
"""

import contextlib
import dataclasses
import json
import os
import queue
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import fsspec
from lightning.pytorch.utilities import rank_zero_info

from datamodules.errors import MetalmError
from datamodules.store.executors import dask_client

_LINES_SHOWN = 12


@dataclass(frozen=True)
class Job:
    """One arm and seed, as a process that can be started anywhere that sees the same folders."""

    arguments: list[str]
    arm: str
    seed: int
    identity: str  # A digest. The process must find the same data and settings as the one that sent it.
    directory: str
    log: str
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def run(self) -> tuple[str, int]:
        return self.arm, self.seed


def run_jobs(jobs: Sequence[Job], after: Mapping[tuple[str, int], tuple[str, int]], pool: Any) -> None:
    """`after` gives the run that a branch waits for. `pool.submit(job)` gives a future."""
    waiting = list(jobs)
    running: dict[Future, Job] = {}
    while waiting or running:
        unfinished = {job.run for job in (*waiting, *running.values())}
        for job in [job for job in waiting if after.get(job.run) not in unfinished]:
            waiting.remove(job)
            running[pool.submit(job)] = job
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            job = running.pop(future)
            future.result()
            done = len(jobs) - len(waiting) - len(running)
            rank_zero_info(f"Arm {job.arm}, seed {job.seed} is done ({done} of {len(jobs)}).")


class LocalPool:
    """One run at a time for each of `environments`, which give the runs their cores or devices."""

    def __init__(self, environments: Sequence[dict[str, str]]) -> None:
        self._threads = ThreadPoolExecutor(len(environments))
        self._free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        for environment in environments:
            self._free.put(environment | {"PYTHONPATH": os.pathsep.join(sys.path)})
        # Each run has the read end as its stdin, and stops when the write end closes.
        self._read_end, self._write_end = os.pipe()

    def submit(self, job: Job) -> Future:
        return self._threads.submit(self._run, job)

    def close(self) -> None:
        """Runs that are under way save a checkpoint and stop."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        os.close(self._write_end)
        self._threads.shutdown()
        os.close(self._read_end)

    def _run(self, job: Job) -> None:
        environment = self._free.get()
        try:
            launch(dataclasses.replace(job, environment=environment), self._read_end)
        finally:
            self._free.put(environment)


class DaskPool:
    """One run at a time for each thread of the cluster's workers."""

    def __init__(self, address: str) -> None:
        self._client = dask_client(address)
        if not self._client.nthreads():
            rank_zero_info(f"The scheduler at {address} has no workers yet. The runs wait for them.")
        self._executor = self._client.get_executor(pure=False)

    def submit(self, job: Job) -> Future:
        return self._executor.submit(launch, job)

    def close(self) -> None:
        """Runs that are under way go on to their end, and their results are found next time."""
        self._executor.shutdown(wait=False)
        self._client.close()


def local_environments(workers: int, device_type: str, devices_per_run: int, devices: int) -> list[dict[str, str]]:
    """Share this machine among the workers."""
    cores_per_process = max(_usable_cores() // (workers * devices_per_run), 1)
    threads = {"OMP_NUM_THREADS": str(cores_per_process)}
    if device_type == "cpu":
        return [threads] * workers
    if device_type == "xla":
        raise MetalmError("One process takes all of a machine's XLA devices. Set workers=1, or use a scheduler.")
    if workers * devices_per_run > devices:
        raise MetalmError(
            f"{workers} workers with {devices_per_run} devices each need more than the {devices} here. "
            "Lower workers, or set trainer.devices to the count for one run."
        )
    variable = f"{device_type.upper()}_VISIBLE_DEVICES"
    visible = os.environ[variable].split(",") if variable in os.environ else list(map(str, range(devices)))
    shares = [visible[worker * devices_per_run : (worker + 1) * devices_per_run] for worker in range(workers)]
    return [threads | {variable: ",".join(share)} for share in shares]


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def launch(job: Job, lifeline: int | None = None) -> None:
    """Run a job to its end. It stops early if this process dies, or the write end of the pipe `lifeline` closes."""
    if not os.path.isdir(job.directory):
        raise MetalmError(f"A worker has no folder {job.directory}. Every machine must see the same files.")
    with (
        _job_file(job) as job_file,
        _log_file(job.log) as log,
        subprocess.Popen(
            [sys.executable, "-m", "metalm.studies.worker", job_file],
            cwd=job.directory,
            env=os.environ | job.environment,
            stdin=subprocess.PIPE if lifeline is None else lifeline,
            stdout=log,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        status = process.wait()
        if status:
            log.seek(0)
            ending = "\n".join(log.read().decode(errors="replace").splitlines()[-_LINES_SHOWN:])
            raise MetalmError(
                f"Arm {job.arm}, seed {job.seed} ended with status {status}. Its output is in {job.log}, and ends:\n"
                f"{ending}\nMend that and run the experiment again. Finished runs are kept."
            )


@contextlib.contextmanager
def _job_file(job: Job) -> Iterator[str]:
    """The arguments may hold whole records, which is more than a command line takes."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({name: getattr(job, name) for name in ("arguments", "arm", "seed", "identity")}, file)
        file.flush()
        yield file.name


@contextlib.contextmanager
def _log_file(url: str) -> Iterator[Any]:
    """A process can write only to a local file, so a bucket gets a copy at the end."""
    filesystem, path = fsspec.core.url_to_fs(url)
    filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    if "://" not in url:
        with open(path, "a+b") as file:
            yield file
        return
    with tempfile.NamedTemporaryFile("a+b") as file:
        try:
            yield file
        finally:
            filesystem.put_file(file.name, path)
