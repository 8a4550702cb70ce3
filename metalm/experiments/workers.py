"""Complete an experiment's runs: in this process, side by side on this machine, or on a Dask cluster.

Each thread of an executor, local or Dask's, keeps one worker. That is a process which imports and plans once, and then
takes run after run. No two workers share a pool, so one that dies takes only its own run with it.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    FIRST_EXCEPTION,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import loky
import torch
from lightning.pytorch.utilities import rank_zero_only

from datamodules.errors import MetalmError, log
from datamodules.files import InUse, make_folder, write_file
from datamodules.metadata.formats import is_custom
from datamodules.store import executors
from metalm.accelerators.common import Devices, device_indices
from metalm.accelerators.launchers import LaunchedProcess, launched_process, without_launcher
from metalm.accelerators.selection import named_device_type
from metalm.doctor.advice import runs_per_device
from metalm.doctor.environment import device_memory, host_memory
from metalm.endings import exiting_at_signals, requeuing

_LINES_SHOWN = 12
_RETRY_SECONDS = 2
_IDLE_SECONDS = 600  # After this, a worker whose experiment has vanished gives its device back.
_HOST_BYTES = 3 * 2**30  # An allowance for a worker's Python, torch and device libraries.

Config = Mapping[str, Any]  # A run's settings, as nested dicts.


@dataclass(frozen=True)
class Job:
    """The training and scoring of one run."""

    name: str
    work: Callable[[Any], None]  # It takes the experiment's plan, is idempotent, and holds the run's lock.
    log: str  # The URL for a worker's output.
    after: str | None = None  # The name of the job that this one branches from.
    is_done: bool = False
    cost: float = 1


@dataclass(frozen=True)
class Share:
    """Which of an experiment's runs are this process's, where several processes divide them."""

    index: int = 0
    count: int = 1
    launched: LaunchedProcess = field(default_factory=LaunchedProcess)
    is_a_rank: bool = False  # A launcher started this process as one rank of every run.

    def of(self, jobs: Sequence[Job]) -> list[Job]:
        """Families of runs are dealt out in turn, so that a branch stays with the run that it leaves."""
        parents = {job.name: job.after for job in jobs}

        def root(name: str) -> str:
            parent = parents[name]
            return root(parent) if parent is not None and parent in parents else name

        roots = list(dict.fromkeys(map(root, parents)))[self.index :: self.count]
        return [job for job in jobs if root(job.name) in roots]


@contextlib.contextmanager
def share_of_this_process(
    workers: int | None, scheduler: str | None, part: str | None, devices: Devices = "auto", num_nodes: int = 1
) -> Iterator[Share]:
    """Enter this before any Trainer is made. Under SLURM, the job is requeued if a signal stops the experiment.

    A launcher's processes are the ranks of every run, unless there are workers or a run takes one device. Then they
    divide the runs, as the jobs of an array do.
    """
    index, count = executors.parse_part(part) if part else (0, 1)
    launched = launched_process()
    is_divided = bool(scheduler) or (workers or 1) > 1 or (str(devices) == "1" and num_nodes == 1)
    with requeuing(is_a_rank=not is_divided), without_launcher() if is_divided else contextlib.nullcontext():
        if is_divided:
            yield Share(index * launched.count + launched.index, count * launched.count, launched)
        else:
            yield Share(index, count, is_a_rank=launched.count > 1)


@dataclass(frozen=True)
class _Setup:
    """What a thread on any machine needs to start a worker."""

    experiment: str  # Tells this experiment's workers from another's on the same cluster.
    reopen: Callable[[], Any]
    directory: str
    device_type: str
    devices: Devices  # A run's `trainer.devices`.
    count: int | None = None  # The number of workers of this process. On Dask, the cluster says.
    launched: LaunchedProcess = field(default_factory=LaunchedProcess)

    @property
    def visible_devices(self) -> list[str]:
        """In one order for all Dask workers of a machine, though dask-cuda gives each another."""
        names = os.environ.get(self.variable)
        count = getattr(torch, self.device_type).device_count()
        return sorted(names.split(",")[:count]) if names else list(map(str, range(count)))

    @property
    def variable(self) -> str:
        return f"{self.device_type.upper()}_VISIBLE_DEVICES"

    @property
    def ranks(self) -> int:
        if self.device_type in ("cpu", "xla"):
            return int(str(self.devices)) if self.device_type == "cpu" and str(self.devices).isdecimal() else 1
        return len(device_indices(self.devices, len(self.visible_devices), "device"))

    @property
    def is_placed(self) -> bool:
        """Whether we choose a worker's devices. A list of them in `trainer.devices` holds for every worker."""
        is_list = isinstance(self.devices, list | tuple) or "," in str(self.devices)
        return self.device_type in ("cuda", "mlu") and not is_list

    def environment(self, slot: int, count: int) -> dict[str, str]:
        """The cores and devices of one among `count` workers. They take the devices in turn."""
        environment = {"OMP_NUM_THREADS": str(max(loky.cpu_count() // (count * self.ranks), 1))}
        if self.is_placed:
            visible = self.visible_devices
            first = slot % (len(visible) // self.ranks) * self.ranks
            environment[self.variable] = ",".join(visible[first : first + self.ranks])
        return environment


def _worker_count(setup: _Setup, count: int | None, configs: Sequence[Config]) -> int:
    """The number that was asked for, if the machine can hold it. The default is as many as fit on its GPUs."""
    if setup.device_type == "xla" and (count or 1) > 1:
        raise MetalmError("One process takes all of a machine's XLA devices. Set workers=1, or use a scheduler.")
    if setup.device_type in ("cpu", "xla"):
        return count or 1
    devices = len(setup.visible_devices) if setup.is_placed else setup.ranks
    neighbours = setup.launched.local_count
    # Runs with several ranks share no device, since their collectives could block each other.
    if count and setup.ranks > 1 and count * neighbours * setup.ranks > devices:
        raise MetalmError(
            f"{count * neighbours} workers with {setup.ranks} devices each need more than the {devices} here. "
            "Lower workers, or set trainer.devices to the count for one run."
        )
    if count or setup.device_type != "cuda" or setup.ranks > 1 or not all(map(_is_portable, configs)):
        return count or 1
    memory = min(device_memory(torch.device("cuda", index), 1) or 0 for index in range(len(setup.visible_devices)))
    try:
        # The estimate leaves out CUDA graphs, which may hold as much again.
        per_device = max(min(runs_per_device(config, memory / 2) for config in configs), 1)
    except MetalmError:  # There is no estimate for a module of the user's.
        per_device = 1
    fitting = min(per_device * devices, host_memory() // _HOST_BYTES) // neighbours
    return max(min(fitting, loky.cpu_count()), 1)


def _is_portable(config: Config) -> bool:
    """Whether another process could build this run. It lacks what a script or a notebook has defined."""
    metadata = (config["data"].get("init_args") or {}).get("metadata") or {}
    return "__main__." not in repr(config) and not any(map(is_custom, metadata.get("keys") or ()))


class Workers:
    """Completes jobs with `plan` in this process, or in workers, which each call `reopen` once for their own plan.

    When this is left, runs that are under way save a checkpoint and stop.
    """

    def __init__(
        self,
        plan: Any,
        reopen: Callable[[], Any],
        configs: Sequence[Config],
        count: int | None = None,
        scheduler: str | None = None,
        share: Share | None = None,
    ) -> None:
        self._plan = plan
        self._configs = configs
        self._count = count
        self._scheduler = scheduler
        self._share = share or Share()
        trainer = configs[0]["trainer"]
        accelerator = trainer.get("accelerator", "auto")
        device_type = named_device_type(accelerator) if isinstance(accelerator, str) else "cpu"
        self._setup = _Setup(uuid.uuid4().hex, reopen, os.getcwd(), device_type, trainer.get("devices", "auto"))
        self._stack = contextlib.ExitStack()
        self._progress = _Progress()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @functools.cached_property
    def _executor(self) -> Executor | None:
        """None where jobs run in this process. It is made at the first job, so a finished experiment starts nothing."""
        if self._scheduler:
            client = self._stack.enter_context(executors.dask_client(self._scheduler))
            if not client.nthreads():
                log.info("The scheduler at %s has no workers yet. The runs wait for them.", self._scheduler)
            executor = client.get_executor(pure=False)
            self._stack.callback(client.run, _dismiss, self._setup.experiment, on_error="ignore")
            self._stack.callback(executor.shutdown, wait=False)
            return executor
        if self._share.is_a_rank:
            return None
        setup = replace(self._setup, launched=self._share.launched)
        count = _worker_count(setup, self._count, self._configs)
        if count == 1 and not (setup.is_placed and setup.launched.local_count > 1):
            return None
        log.info("Up to %d runs go at a time. Each writes to output.log in its folder.", count)
        self._setup = replace(setup, count=count)
        threads = self._stack.enter_context(ThreadPoolExecutor(count))
        self._stack.callback(_dismiss, setup.experiment)
        return threads

    def complete(self, jobs: Sequence[Job], needed_by_all: bool = False, later: Sequence[Job] = ()) -> None:
        """Complete this process's share of the jobs. In workers, one that fails does not stop the others.

        With `needed_by_all`, go on to the other shares' jobs, and wait for those that other processes have begun.
        `later` stands for the jobs of the next call, so that the progress counts the whole experiment.
        """
        share = self._share.of(jobs)
        others = [job for job in jobs if job not in share] if needed_by_all else []
        waiting = [job for job in (*share, *others) if not job.is_done]
        self._progress.done += len(share) + len(others) - len(waiting)
        self._progress.left = [*waiting, *self._share.of(later)]
        running: dict[Future[None], Job] = {}
        failures = []
        while waiting or running:
            unfinished = {job.name for job in (*waiting, *running.values())}
            ready = [job for job in waiting if job.after not in unfinished]
            # No more are handed out than can run, or a branch would queue behind the runs of all later seeds.
            at_once = (self._setup.count or len(jobs)) if self._executor else 1
            for job in ready[: at_once - len(running)]:
                waiting.remove(job)
                running[self._submit(job)] = job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, error = running.pop(future), future.exception()
                if error is None:
                    self._progress.note(job)
                elif isinstance(error, InUse) and others:
                    time.sleep(_RETRY_SECONDS)
                    waiting.append(job)
                elif self._executor is None:
                    raise error
                else:
                    log.warning("%s failed. The other runs go on.", job.name)
                    failures.append((job.name, error))
        if failures:
            names = ", ".join(name for name, _ in failures)
            raise MetalmError(
                f"{failures[0][1]}\nThese runs failed: {names}. Mend that and run the experiment again. "
                "Finished runs are kept."
            )

    def _submit(self, job: Job) -> Future[None]:
        if self._executor:
            return self._executor.submit(_hand_to_a_worker, job, self._setup)
        future: Future[None] = Future()
        try:
            job.work(self._plan)
            future.set_result(None)
        except InUse as error:
            future.set_exception(error)
        return future


@dataclass
class _Progress:
    done: int = 0
    left: list[Job] = field(default_factory=list)
    spent: float = 0.0  # The cost of the jobs that were completed since it began.
    began: float = field(default_factory=time.monotonic)

    def note(self, job: Job) -> None:
        self.done += 1
        self.left.remove(job)
        self.spent += job.cost
        minutes = (time.monotonic() - self.began) / 60 * sum(each.cost for each in self.left) / (self.spent or 1)
        ending = f", about {math.ceil(minutes)} min left" if self.left else ""
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            log.info("%s is done: run %d of %d%s.", job.name, self.done, self.done + len(self.left), ending)


# The rest of this file runs in the executor's threads, and then in the workers.

_workers: dict[str, dict[int, "_Worker"]] = {}  # By experiment, and by thread.
_dismissed: set[str] = set()
_hiring = threading.Lock()


def _hand_to_a_worker(job: Job, setup: _Setup) -> None:
    if not os.path.isdir(setup.directory):
        raise MetalmError(f"A worker has no folder {setup.directory}. Every machine must see the same files.")
    first_slot, count = (setup.launched.local_index * setup.count, setup.count) if setup.count else _slots_on_dask()
    with _hiring:
        if setup.experiment in _dismissed:
            return
        workers = _workers.setdefault(setup.experiment, {})
        if threading.get_ident() not in workers:
            workers[threading.get_ident()] = _Worker(setup, setup.environment(first_slot + len(workers), count))
    with _local_log(job.log) as path:
        error = workers[threading.get_ident()].complete(job, path)
        if isinstance(error, InUse):
            raise error
        if error:
            died = ": its process died, perhaps for lack of memory" if isinstance(error, BrokenExecutor) else ""
            ending = "\n".join(path.read_text(errors="replace").splitlines()[-_LINES_SHOWN:])
            raise MetalmError(f"{job.name} failed{died}. Its output is in {job.log}, and ends:\n{ending}")


def _slots_on_dask() -> tuple[int, int]:
    """The number of this Dask worker's first thread among all on its machine, and how many those are."""
    from distributed import get_client, get_worker
    from distributed.comm import get_address_host

    # Python lets no daemon have children, lest they outlive it. Ours end when it does.
    multiprocessing.current_process().daemon = False
    here = get_worker().address
    threads = get_client().nthreads()
    neighbours = [address for address in threads if get_address_host(address) == get_address_host(here)]
    return sum(threads[address] for address in neighbours if address < here), sum(map(threads.get, neighbours))


def _dismiss(experiment: str) -> None:
    with _hiring:
        _dismissed.add(experiment)
        for worker in _workers.pop(experiment, {}).values():
            worker.stop()


@contextlib.contextmanager
def _local_log(url: str) -> Iterator[Path]:
    """A process can write only to a local file, so a bucket gets a copy at the end."""
    if "://" not in url:
        make_folder(os.path.dirname(url))
        Path(url).touch()
        yield Path(url).absolute()
        return
    with tempfile.NamedTemporaryFile() as file:
        try:
            yield Path(file.name)
        finally:
            write_file(url, file.read())


class _Worker:
    """A process for each rank of a run. They are started anew after a failure, which may have spoilt their state."""

    def __init__(self, setup: _Setup, environment: dict[str, str]) -> None:
        self._setup = setup
        # loky would take a run's memory for a leak, and replace the process.
        self._environment = environment | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
        self._ranks: list[tuple[loky.ProcessPoolExecutor, dict[str, str]]] = []
        self._busy: dict[Future[None], int] = {}  # The id of the process that has each future.

    def complete(self, job: Job, log_path: Path) -> BaseException | None:
        try:
            with executors.signals_blocked(*executors.PARENTS_SIGNALS):
                self._ranks = self._ranks or [
                    (executors.process_pool(1, self._environment, _save_and_end, _IDLE_SECONDS), variables)
                    for variables in _rank_variables(self._setup.ranks)
                ]
                asked = [pool.submit(os.getpid) for pool, _ in self._ranks]
            pids = [future.result() for future in asked]
            with _hiring:
                if self._setup.experiment in _dismissed:
                    raise CancelledError
                self._busy = {
                    pool.submit(_work, job, self._setup, log_path, variables): pid
                    for (pool, variables), pid in zip(self._ranks, pids, strict=True)
                }
            for future in wait(self._busy, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException as error:
            if not (isinstance(error, InUse) and len(self._ranks) == 1):
                self.stop(kill=True)
            return error
        return None

    def stop(self, kill: bool = False) -> None:
        """Without `kill`, a run that is under way saves a checkpoint first."""
        for future, pid in self._busy.items():
            if not future.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL if kill else signal.SIGTERM)
        ranks, self._ranks = self._ranks, []
        for pool, _ in ranks:
            pool.shutdown(wait=kill, kill_workers=kill)


def _rank_variables(ranks: int) -> list[dict[str, str]]:
    """What torchrun would tell each rank. Lightning then starts none itself, by running the command again."""
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    shared |= {
        "TORCHELASTIC_RUN_ID": "none",
        "GROUP_RANK": "0",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


_plans: list[Any] = []  # A worker's one plan, once it has been made.
_working = threading.Lock()


def _work(job: Job, setup: _Setup, log_path: Path, rank_variables: Mapping[str, str]) -> None:
    os.chdir(setup.directory)
    with log_path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with _working, exiting_at_signals(), without_launcher():
        os.environ.update(rank_variables)
        rank_zero_only.rank = int(rank_variables.get("RANK", 0))  # type: ignore[attr-defined]
        try:
            if not _plans:
                _plans.append(setup.reopen())
            job.work(_plans[0])
        except Exception as error:
            if not isinstance(error, InUse):
                print(f"metalm: {error}" if isinstance(error, MetalmError) else traceback.format_exc(), file=sys.stderr)
            raise
        finally:
            sys.stdout.flush()


def _save_and_end() -> None:
    """SIGTERM has a run save a checkpoint."""
    os.kill(os.getpid(), signal.SIGTERM)
    with _working:
        executors.exit_at_once()
