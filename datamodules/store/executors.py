"""Run jobs in other processes, of this machine or of a Dask cluster, and end those processes when their parent dies."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING

import loky
from tqdm.auto import tqdm

from datamodules.errors import MetalmError, missing_extra
from datamodules.redaction import without_secrets

if TYPE_CHECKING:
    from distributed import Client

# Starting workers takes about as long as preparing this much.
WORKERS_FROM_BYTES = 16 << 20
# A terminal or a scheduler sends these to every process of a job, but only the parent acts on them.
PARENTS_SIGNALS = (signal.SIGINT, signal.SIGUSR1)
_CONNECT_SECONDS = 30


def parse_part(text: str) -> tuple[int, int]:
    """A job's index and the size of its array. Schedulers count from 0 or from 1, so parts 0 and N are the same.

    >>> parse_part("3/16"), parse_part("16/16")
    ((3, 16), (0, 16))
    """
    numbers = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
    if not numbers or int(numbers[1]) > int(numbers[2]):
        raise MetalmError(f"--part is {text!r}. Give this job's number and the number of jobs, as in 3/16.")
    return int(numbers[1]) % int(numbers[2]), int(numbers[2])


def is_worth_workers(sizes: Sequence[int]) -> bool:
    may_have_children = not multiprocessing.current_process().daemon
    return len(sizes) > 1 and sum(sizes) >= WORKERS_FROM_BYTES and loky.cpu_count() > 1 and may_have_children


def process_pool(
    workers: int, environment: Mapping[str, str], end: Callable[[], None], idle_seconds: float | None = None
) -> loky.ProcessPoolExecutor:
    """New interpreters, which call `end` if this process dies. Submit to them with `PARENTS_SIGNALS` blocked.

    loky's workers do not run the caller's script, so it needs no `__main__` guard.
    """
    return loky.ProcessPoolExecutor(
        workers, timeout=idle_seconds, initializer=_set_up_worker, initargs=(os.getpid(), end), env=dict(environment)
    )


def _set_up_worker(parent: int, end: Callable[[], None]) -> None:
    for number in PARENTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    multiprocessing.set_start_method(None, force=True)  # A DataLoader does not know loky's.
    # tqdm's own lock is a semaphore, which Python reports as leaked if a worker is killed.
    tqdm.set_lock(threading.RLock())
    watch_parent(parent, end)


@contextlib.contextmanager
def local_executor(jobs: int) -> Iterator[Executor]:
    cores = loky.cpu_count()
    workers = min(cores, jobs)
    pool = process_pool(workers, {"RAYON_NUM_THREADS": str(cores // workers), "OMP_NUM_THREADS": "1"}, exit_at_once)
    try:
        yield pool
    except concurrent.futures.BrokenExecutor as error:
        raise MetalmError(
            "A process that prepares the data was killed, perhaps for lack of memory. Finished shards are kept.\n"
            "Run it again, or on fewer cores by setting LOKY_MAX_CPU_COUNT."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def dask_client(address: str) -> "Client":
    try:
        from distributed import Client
    except ImportError:
        raise missing_extra("--scheduler needs Dask", "dask") from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MetalmError(
            f"No Dask scheduler answers at {without_secrets(address)}. Give its address, as tcp://HOST:PORT."
        ) from error


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    with dask_client(address) as client:
        from distributed import KilledWorker

        try:
            yield client.get_executor(pure=False)
        except KilledWorker as error:
            raise MetalmError(
                "Several Dask workers died on one shard, perhaps for lack of memory. Finished shards are kept.\n"
                "Give each worker more memory, and run it again."
            ) from error


def run_all(executor: Executor, jobs: Sequence[Callable[[], None]], activity: str) -> None:
    """At an error, jobs that have begun are finished, so that their work is kept. The first job's error is raised."""
    with signals_blocked(*PARENTS_SIGNALS):  # Workers start here.
        futures = [executor.submit(job) for job in jobs]
    finished = concurrent.futures.as_completed(futures)
    for future in tqdm(finished, activity, len(futures), unit=" shards", delay=2, leave=False, disable=None):
        if future.exception() is not None:
            break
    # Ctrl-C cancels nothing, and leaves that to the executor's end: loky fails to kill a pool with cancelled jobs.
    begun = [future for future in futures if not future.cancel()]
    concurrent.futures.wait(begun)
    for future in begun:
        future.result()


@contextlib.contextmanager
def signals_blocked(*numbers: int) -> Iterator[None]:
    """Processes that start here inherit the block, so that none of these signals reaches one before it is ready."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def watch_parent(parent: int, end: Callable[[], None]) -> Callable[[], None]:
    """Call `end` if the process `parent` dies, until the function that this returns is called."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if os.getppid() != parent:
                return end()

    threading.Thread(target=watch, daemon=True).start()
    return done.set


def exit_at_once(message: str = "") -> None:
    with contextlib.suppress(OSError):
        os.write(2, message.encode())
    os._exit(1)
